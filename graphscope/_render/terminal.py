"""The diagnosis as a rich table with source excerpts, or as plain text."""

from __future__ import annotations

import io
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table
from rich.text import Text

from graphscope._render import wording
from graphscope._render.wording import Excerpt, printable
from graphscope._report.finding import Finding, Severity
from graphscope._report.names import counted, shape_text
from graphscope._report.report import Report
from graphscope._report.rows import ParameterRow

_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
_PLAIN_WIDTH = 100
_ROOMY = 120  # columns at which each part of a finding gets its own


def show(report: Report, *, notes: bool = False) -> None:
    emit(diagnosis(report, notes=notes))


def emit(renderable: RenderableType) -> None:
    """Print in colour on a terminal, and as plain text anywhere else."""
    console = Console(force_jupyter=False)
    if console.is_terminal:
        with console.capture() as capture:
            console.print(renderable)
        text = capture.get()
    else:
        text = plain(renderable) + "\n"
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not encoding.lower().startswith("utf"):
        text = (
            text.translate(str.maketrans("│─", "|-")).encode(encoding, "replace").decode(encoding)
        )
    print(text, end="", flush=True)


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


def diagnosis(report: Report, *, notes: bool = False) -> RenderableType:
    findings = wording.listed(report, notes=notes)
    rank = f" (rank {report.rank.rank})" if report.rank and report.rank.size > 1 else ""
    style = "bold" if report.alarms or not report.steps else "bold green"
    parts: list[RenderableType] = [_labelled(f"graphscope{rank}:", _text(report.headline, style))]
    if findings:
        parts += ["", _Overview(report, findings)]
    for number, finding in findings:
        parts += ["", *_detail(report, number, finding)]
    remarks = [_labelled("gap:", _text(gap)) for gap in report.gaps]
    if hidden := len(report.findings) - len(findings):
        hint = f"{counted(hidden, 'note')} not shown; t.show(notes=True) or --notes lists them"
        remarks.append(_text(hint, "dim"))
    return Group(*parts, *([""] if findings and remarks else []), *remarks)


def _labelled(label: str, body: Text, style: str = "dim") -> RenderableType:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(Text(label, style), body)
    return grid


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    return table


@dataclass
class _Overview:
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


def _detail(report: Report, number: int, finding: Finding) -> Iterator[RenderableType]:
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
        yield _text(f"  {wording.UNTRIED}:", "dim")
        for line in edit.splitlines():
            yield _labelled(
                f"    {line[:1]}", _text(line[1:], "red" if line[:1] == "-" else "green")
            )


@dataclass
class _Source:
    excerpt: Excerpt
    style: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield _text(f"  {self.excerpt.heading}", "dim")
        digits = max(len(str(place.line)) for place, _ in self.excerpt.lines)
        indent, room = wording.common_indent(self.excerpt), max(options.max_width - digits - 5, 20)
        blank, shown = f"  {'':>{digits}} │ ", None
        for place, primary in self.excerpt.lines:
            code, start, end = wording.window(place, room, indent)
            if (place.line, code) != shown:
                gutter = Text(f"  {place.line:>{digits}} │ ", "dim")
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


def parameter_table(rows: Iterable[ParameterRow]) -> RenderableType:
    table = _table("parameter", "shape", "steps", "last norm, or why none")
    for row in rows:
        cells = (row.name, shape_text(row.shape), str(row.steps), wording.norm_text(row))
        table.add_row(*map(_text, cells))
    return table
