"""The diagnosis as a rich table with source excerpts, or as plain text."""

from __future__ import annotations

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from graphscope._render import columns, sheets, streams, wording
from graphscope._render.wording import Excerpt
from graphscope._report.finding import Finding, Severity
from graphscope._report.headline import headline
from graphscope._report.names import counted, printable
from graphscope._report.report import Report, Verdict

_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
_EDIT_STYLES = {"-": "red", "+": "green"}
_RULED = box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
_PLAIN_WIDTH = 100
_ROOMY = 120  # columns at which each part of a finding gets its own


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
    parts: list[RenderableType] = [_labelled(f"graphscope{rank}:", _text(headline(report), style))]
    if advice := wording.advice(report):
        parts.append(_text(advice))
    if findings:
        parts += ["", _Overview(report, findings)]
    for number, finding in findings:
        parts += ["", *_detail(report, number, finding, in_notebook=in_notebook)]
    if report.out_of_memory and report.memory:
        parts += ["", _text(columns.text(sheets.memory(report)))]
    remarks = [_labelled("gap:", _text(gap)) for gap in report.gaps]
    if hidden := len(report.findings) - len(findings):
        hint = f"{counted(hidden, 'note')} not shown; t.show(notes=True) or --notes lists them"
        remarks.append(_text(hint, "dim"))
    return Group(*parts, *([""] if findings and remarks else []), *remarks)


def _labelled(label: str, body: Text, style: str = "dim") -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True, overflow="crop")
    grid.add_column(overflow="fold")
    grid.add_row(Text(label, style), body)
    return grid


def _table(*headings: str) -> Table:
    table = Table(box=_RULED, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


@dataclass
class _Overview:
    """The table of findings. rich asks it to draw itself, once it knows the width."""

    report: Report
    findings: list[tuple[int, Finding]]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        roomy = options.max_width >= _ROOMY
        headings = ("severity", "kind", "where") if roomy else ("severity, kind, where",)
        table = _table("#", *headings, "what", "parameters")
        table.leading = 0 if roomy else 1
        table.columns[-1].max_width = options.max_width // 4
        for column in table.columns[: 1 + len(headings)]:
            column.no_wrap, column.max_width = True, 32
        for number, finding in self.findings:
            cells = [
                _text(finding.severity, _STYLES[finding.severity]),
                _text(finding.kind, "bold"),
                _text(_tail(str(finding.location or "unknown"), 32)),
            ]
            if not roomy:
                cells = [Text("\n").join(cells)]
            names = wording.suffering(self.report, finding, limit=2)
            table.add_row(str(number), *cells, _text(finding.message), _text(names))
        yield table


def _tail(text: str, width: int) -> str:
    return text if len(text) <= width else "..." + text[3 - width :]


def _detail(
    report: Report, number: int, finding: Finding, *, in_notebook: bool
) -> Iterator[RenderableType]:
    style = _STYLES[finding.severity]
    message = _text(finding.message + wording.repeats(finding), "bold")
    yield _labelled(printable(f"{number}. {finding.severity}[{finding.kind}]"), message, style)
    for excerpt in wording.excerpts(finding):
        yield ""
        yield _Source(excerpt, style)
    yield ""
    if finding.parameters:
        yield _labelled("  parameters:", _text(wording.suffering(report, finding, limit=8)))
    yield _labelled("  fix:", _text(finding.fix), "bold green")
    if edit := report.edits.get(number - 1):
        yield _text(f"  {wording.edit_heading(finding, in_notebook=in_notebook)}:", "dim")
        for line in edit.splitlines():
            sign = line[:1] if line[:1] in _EDIT_STYLES else " "
            code = _text(line.removeprefix(sign), _EDIT_STYLES.get(sign, "dim"))
            yield _labelled(f"    {sign}", code)


@dataclass
class _Source:
    """An excerpt with its underlines, cut to the width that rich gives it."""

    excerpt: Excerpt
    style: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield _text(f"  {self.excerpt.heading}", "dim")
        digits = max(len(str(place.line)) for place, _ in self.excerpt.lines)
        indent, room = wording.common_indent(self.excerpt), max(options.max_width - digits - 5, 20)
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
