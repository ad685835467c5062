"""A sheet as a rich table of ASCII. Names break at their dots, and never inside a word."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from graphscope._render.sheets import Cell, Sheet, sparkline
from graphscope._report.names import printable

_BAR = 10
_UNBROKEN = 18  # a column that is no wider never wraps: it holds numbers or short names
_RULED = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


def table(sheet: Sheet) -> RenderableType:
    rows = [[*map(_words, row)] for row in sheet.rows]
    grid = Table(box=_RULED, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading, column in zip(sheet.headings, zip(*rows, strict=True), strict=False):
        grid.add_column(heading, no_wrap=max(map(cell_len, column)) <= _UNBROKEN, overflow="fold")
    for row in rows:
        grid.add_row(*map(Dotted, row))
    return Group(*[grid] * bool(rows), *(Dotted(printable(each)) for each in sheet.remarks))


def _words(cell: Cell) -> str:
    bar = " " * bool(cell.text) + "#" * round(cell.bar * _BAR) if cell.bar else ""
    words = cell.text.replace("\n", " ") + bar + sparkline(cell.spark, "_.-~^")
    return printable("\n".join(filter(None, (cell.code, words))))


@dataclass
class Dotted:
    """Text that may also break after the dots of a long name. rich breaks only at spaces."""

    words: str

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, Text(self.words))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        line = ""
        for word in re.findall(r"\n| *\S+", self.words):
            fits = cell_len(word.lstrip()) <= options.max_width
            for piece in [word] if fits else re.split(r"(?<=\.)(?=[^\W\d]|\{)", word):
                if piece == "\n" or (line and cell_len(line + piece) > options.max_width):
                    yield Text(line, overflow="fold")
                    line, piece = "", piece.lstrip()
                line += piece
        yield Text(line, overflow="fold")
