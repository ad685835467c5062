"""A sheet as a rich table of ASCII. Names break at their dots, and never inside a word."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from graphscope._render.sheets import Cell, Sheet, sparkline
from graphscope._report.names import printable

_BAR = 10
_GAP = 2
_ROOMY = 20  # columns. Wider cells wrap before narrower ones do.
_BREAK = re.compile(r"(?<=\.)(?=[^\W\d]|\{)|(?<=\d\.\.)(?=[^{}]*$)")  # in `a.b` and `1..2`
_RULED = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


@dataclass
class Columns:
    """rich asks it to draw itself, once it knows the width."""

    sheet: Sheet

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        headings, rows = self.sheet.headings, [[*map(_words, row)] for row in self.sheet.rows]
        if rows:
            table = Table(box=_RULED, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
            widths = _widths([*zip(headings, *rows, strict=True)], options.max_width)
            for heading, width in zip(headings, widths, strict=True):
                table.add_column(heading, width=width, overflow="fold")
            for row in rows:
                table.add_row(*map(Dotted, row))
            yield table
        yield from (Dotted(printable(remark)) for remark in self.sheet.remarks)


def _widths(columns: list[tuple[str, ...]], room: int) -> list[int]:
    """rich would narrow all alike, and so break the words of some."""
    widths = [max(cell_len(line) for c in column for line in c.split("\n")) for column in columns]
    words = [[part for w in " ".join(c).split() for part in _BREAK.split(w)] for c in columns]
    longest = [max(map(cell_len, each)) for each in words]
    for least in ([max(each, _ROOMY) for each in longest], longest, [1] * len(widths)):
        for _ in range(sum(widths) + _GAP * (len(widths) - 1) - room):
            spare, at = max((width - least[at], at) for at, width in enumerate(widths))
            widths[at] -= spare > 0
    return widths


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
            for piece in [word] if fits else _BREAK.split(word):
                if piece == "\n" or (line and cell_len(line + piece) > options.max_width):
                    yield Text(line, overflow="fold")
                    line, piece = "", piece.lstrip()
                line += piece
        yield Text(line, overflow="fold")
