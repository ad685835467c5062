"""The diagnosis in a terminal: each finding with its source lines, in colour or as plain text."""

from __future__ import annotations

import io
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.measure import Measurement
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from graphscope._render import peak_sheet, state_table, streams, wording
from graphscope._render.sheets import Cell, Sheet, sparkline
from graphscope._render.wording import Excerpt
from graphscope._report import headline
from graphscope._report.finding import Finding, Severity
from graphscope._report.names import printable
from graphscope._report.report import Report, Verdict

_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
_EDIT_STYLES = {"-": "red", "+": "green"}
_PLAIN_WIDTH = 80
_FEW = 2  # findings, which need no table to be found in


def show(report: Report, *, notes: bool = False) -> None:
    emit(diagnosis(report, notes=notes))


def emit(renderable: RenderableType) -> None:
    """Print in colour on a terminal, and as plain text anywhere else."""

    def text_for(stream: TextIO) -> str:
        console = Console(file=stream, force_jupyter=False)
        # The classic console of Windows would show the escape codes as text.
        if not console.is_terminal or console.legacy_windows:
            return plain(renderable) + "\n"
        with console.capture() as capture:
            console.print(renderable)
        return capture.get()

    streams.write(text_for)


def plain(renderable: RenderableType) -> str:
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=_PLAIN_WIDTH,
        color_system=None,
        force_jupyter=False,
        legacy_windows=False,
    )
    console.print(renderable)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def _text(words: str, style: str = "") -> Text:
    return Text(printable(words), style, overflow="fold")


def diagnosis(report: Report, *, notes: bool = False, in_notebook: bool = False) -> RenderableType:
    findings = wording.listed(report, notes=notes)
    rank = f" (rank {report.rank.rank})" if report.rank and report.rank.size > 1 else ""
    style = "bold green" if report.verdict is Verdict.CLEAN else "bold"
    parts = [_labelled(f"graphscope{rank}:", _text(headline.headline(report), style))]
    parts += map(_text, headline.details(report))
    if (table := state_table.states(report)).rows:
        parts += ["", Padding(AsciiTable(table), (0, 0, 0, 2))]
    if len(findings) > _FEW:
        parts += ["", AsciiTable(_index(report, findings))]
    for number, finding in findings:
        label = f"{number}. " * (len(findings) > 1) + f"{finding.severity}[{finding.kind}]"
        parts += ["", *_detail(report, finding, label)]
        if edit := report.edits.get(number - 1):
            heading = wording.edit_heading(report, finding, in_notebook=in_notebook)
            parts += [_labelled(" ", _text(f"{heading}:", "dim")), *map(_edited, edit.splitlines())]
    if (table := peak_sheet.in_diagnosis(report)).headings:
        parts += ["", AsciiTable(table)]
    remarks: list[RenderableType] = [*map(_Note, wording.brief_notes(report, notes=notes))]
    if remarks:
        how = "t.show(notes=True)" if report.way_in == "python" else "--notes"
        remarks.append(_text(f"{how} shows each note in full.", "dim"))
    remarks += [_labelled("not checked:", _text(gap)) for gap in report.gaps]
    if advice := headline.advice(report):
        remarks.append(_labelled("next:", _text(advice)))
    return Group(*parts, *([""] if (findings or table.rows) and remarks else []), *remarks)


@dataclass
class _Note:
    """A note in one line: its place, and as many words of its message as fit."""

    finding: Finding

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        where = f"{self.finding.location}: " if self.finding.location else ""
        room = max(options.max_width - cell_len(f"note: {where}"), 20)
        words = textwrap.shorten(
            printable(self.finding.message), room, placeholder=" ...", break_on_hyphens=False
        )
        yield Text.assemble(("note: ", _STYLES[Severity.NOTE]), where, words)


def _labelled(label: str, body: RenderableType, style: str = "dim") -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True, overflow="crop")
    grid.add_column(overflow="fold")
    grid.add_row(Text(label, style), body)
    return grid


def _index(report: Report, findings: list[tuple[int, Finding]]) -> Sheet:
    """It leaves each finding's sentence to the finding, so that nothing is said twice."""
    rows = [
        (number, each.severity, each.kind, each.location or "", wording.suffering(report, each, 2))
        for number, each in findings
    ]
    cells = [[Cell(str(entry)) for entry in row] for row in rows]
    return Sheet(("#", "severity", "kind", "where", "parameters"), cells)


def _detail(report: Report, finding: Finding, label: str) -> Iterator[RenderableType]:
    style = _STYLES[finding.severity]
    message = _text(finding.message + wording.repeats(finding), "bold")
    yield Text(" ", overflow="fold").join([_text(label, style), message])
    for excerpt in wording.excerpts(finding):
        yield ""
        yield _Source(excerpt, style)
    yield ""
    if finding.parameters:
        names = printable(wording.suffering(report, finding, limit=8))
        yield _labelled("  parameters:", Dotted(names))
    if finding.fix:
        yield _labelled("  fix:", _text(finding.fix), "bold green")


def _edited(line: str) -> RenderableType:
    sign = line[:1] if line[:1] in _EDIT_STYLES else " "
    return _labelled(f"    {sign}", _text(line.removeprefix(sign), _EDIT_STYLES.get(sign, "dim")))


@dataclass
class _Source:
    """An excerpt with its underlines, cut to the width that rich gives it."""

    excerpt: Excerpt
    style: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield _text(f"  {self.excerpt.heading}", "dim")
        digits = max(len(str(place.line)) for place, _ in self.excerpt.lines)
        known = [place for place, _ in self.excerpt.lines if place.source.strip()]
        indent = min(map(wording.indent_of, known), default=0)
        room = max(options.max_width - digits - 5, 20)
        blank, shown = f"  {'':>{digits}} | ", None
        for place, primary in self.excerpt.lines:
            code, start, end = wording.window(place, room, indent)
            if (place.line, code) != shown:
                gutter = Text(f"  {place.line:>{digits}} | ", "dim")
                yield Text.assemble(gutter, code or Text("(source not available)", "dim"))
            shown = (place.line, code)
            style = self.style if primary else "cyan"
            lead = " " * cell_len(code[:start])
            underline = lead + ("^" if primary else "-") * cell_len(code[start:end])
            label = printable(place.label)
            if len(underline) + 1 + cell_len(label) <= room:
                rows = [f"{underline} {label}" if underline else label]
            else:
                lead = lead[: max(room - cell_len(label), 0)]
                rows = [underline, *(lead + row.plain for row in Text(label).wrap(console, room))]
            yield from (Text.assemble((blank, "dim"), (row.rstrip(), style)) for row in rows)


# A sheet as a rich table of ASCII. Names break at their dots, and never inside a word.

_BAR = 10
_GAP = 2
_ROOMY = 20  # columns. Wider cells wrap before narrower ones do.
_BREAK = re.compile(r"(?<=\.)(?=[^\W\d]|\{)|(?<=\d\.\.)(?=[^{}]*$)")  # in `a.b` and `1..2`
_RULED = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)


@dataclass
class AsciiTable:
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
    below = [
        max(cell_len(line) for c in column[1:] for line in c.split("\n")) for column in columns
    ]
    headings_wrap = list(map(max, below, longest))
    roomy = [max(each, _ROOMY) for each in longest]
    for least in (headings_wrap, roomy, longest, [1] * len(widths)):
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
