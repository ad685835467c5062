"""The diagnosis in a terminal: each finding with its source lines, in colour or as plain text."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from graphscope._render import columns, sheets, streams, wording
from graphscope._render.sheets import Cell, Sheet
from graphscope._render.wording import Excerpt
from graphscope._report import headline
from graphscope._report.finding import Finding, Severity
from graphscope._report.names import counted, printable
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
        if not console.is_terminal:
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
    if len(findings) > _FEW:
        parts += ["", columns.Columns(_index(report, findings))]
    for number, finding in findings:
        label = f"{number}. " * (len(findings) > 1) + f"{finding.severity}[{finding.kind}]"
        parts += ["", *_detail(report, finding, label)]
        if edit := report.edits.get(number - 1):
            heading = wording.edit_heading(report, finding, in_notebook=in_notebook)
            parts += [_labelled(" ", _text(f"{heading}:", "dim")), *map(_edited, edit.splitlines())]
    if report.out_of_memory and report.memory:
        parts += ["", columns.Columns(sheets.memory(report))]
    remarks = [_labelled("not checked:", _text(gap)) for gap in report.gaps]
    if hidden := len(report.findings) - len(findings):
        how = "t.show(notes=True)" if report.way_in == "python" else "--notes"
        remarks.append(_text(f"{counted(hidden, 'note')} not shown: {how}", "dim"))
    if advice := headline.advice(report):
        remarks.append(_labelled("next:", _text(advice)))
    return Group(*parts, *([""] if findings and remarks else []), *remarks)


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
        yield _labelled("  parameters:", columns.Dotted(names))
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
