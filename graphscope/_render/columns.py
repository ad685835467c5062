"""A sheet as ASCII text in 80 columns. Lines break at spaces and dots, and never inside a word."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator

from rich.cells import cell_len

from graphscope._render.sheets import Cell, Sheet
from graphscope._report.names import printable

WIDTH = 80
_GAP = 2
_BAR = 10
_LEAST = 28  # columns that a last cell of prose keeps for itself
_LEVELS = "_.-~^"


def text(sheet: Sheet) -> str:
    lines = []
    if sheet.rows:
        rows = [list(sheet.headings), *([*map(_words, row)] for row in sheet.rows)]
        starts = _starts(rows)
        head, below = list(_lines(rows[0], starts)), list[str]()
        for cells, row in zip(sheet.rows, rows[1:], strict=True):
            below += [*_lines(row, starts), *(f"    {cell.code}" for cell in cells if cell.code)]
        lines = [*head, "-" * min(max(map(cell_len, head + below)), WIDTH), *below]
    for remark in sheet.remarks:
        lines += _wrapped(printable(remark), WIDTH, indent=2)
    return "\n".join(lines)


def sparkline(heights: Iterable[float], levels: str = _LEVELS) -> str:
    top = len(levels) - 1
    return "".join("!" if math.isnan(height) else levels[round(height * top)] for height in heights)


def _words(cell: Cell) -> str:
    if cell.bar is None:
        return printable(cell.text).replace("\n", " ") + sparkline(cell.spark)
    bar = "#" * round(cell.bar * _BAR)
    return f"{cell.text:>4} {bar}" if cell.text else bar


def _starts(rows: list[list[str]]) -> list[int]:
    """Where each column begins. The names in the first get the room that the others leave."""
    count = len(rows[0])
    widths = [
        max(cell_len(row[at]) for row in rows if at < len(row) - 1 or len(row) == count)
        for at in range(count)
    ]
    widths[-1] = min(widths[-1], _LEAST)
    starts = [0]
    for width in widths[:-1]:
        starts.append(starts[-1] + width + _GAP)
    # A short row's last cell runs on to the margin, so it too needs room.
    end = max(starts[len(row) - 1] + min(cell_len(row[-1]), _LEAST) for row in rows)
    excess = min(max(end - WIDTH, 0), widths[0] - len(rows[0][0]))
    return [0, *(start - excess for start in starts[1:])]


def _lines(row: list[str], starts: list[int]) -> Iterator[str]:
    """A name that is too long for its column stands above its numbers."""
    *above, line = _wrapped(row[0], WIDTH, indent=2)
    yield from above
    for start, words in zip(starts[1:], row[1:], strict=False):
        if words and cell_len(line) + _GAP > start:
            yield line
            line = ""
        for number, part in enumerate(_wrapped(words, WIDTH - start) if words else ()):
            if number:
                yield line
                line = ""
            line += " " * (start - cell_len(line)) + part
    yield line


def _wrapped(words: str, width: int, indent: int = 0) -> list[str]:
    lines = [""]
    for word in re.findall(r" *[^ ]+", words):
        fits = cell_len(word.lstrip()) <= width - indent
        for piece in [word] if fits else re.split(r"(?<=\.)(?=[^\W\d])", word):
            if lines[-1] and cell_len(lines[-1] + piece) > width:
                lines.append(" " * indent + piece.lstrip())
            else:
                lines[-1] += piece
    return lines
