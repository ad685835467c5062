"""The diagnosis and the tables as HTML that reads with no style sheet, on light and on dark.

An untrusted notebook strips `<style>` and keeps inline styles. Text keeps the page's own colour;
emphasis is a translucent tint, or white on a solid badge.
"""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator

from graphscope._render import peak_sheet, sheets, state_table, wording
from graphscope._render.sheets import Cell, Sheet
from graphscope._render.wording import Excerpt
from graphscope._report import headline
from graphscope._report.finding import Finding, Severity
from graphscope._report.names import printable
from graphscope._report.report import Report

_BADGES = {Severity.ERROR: "#c62828", Severity.WARNING: "#9a5b00", Severity.NOTE: "#45637a"}
_RED, _GREEN, _GREY = "rgba(229,57,53,0.25)", "rgba(67,160,71,0.25)", "rgba(128,128,128,0.13)"
_CELL = "text-align:left;vertical-align:top;padding:4px 8px"
_BAR = "display:inline-block;background-color:#5b8fd6;height:9px"
_LINE = 200  # characters of a source line
_WRAPS = 24  # characters, from which a cell may take several lines
_MOST_GROUPS = 24
_EDIT_TINTS = {"-": _RED, "+": _GREEN}


def text(words: str) -> str:
    """Escaped, with a dollar kept from starting a formula in a notebook."""
    return html.escape(printable(words)).replace("$", "<span>$</span>")


def prose(words: str) -> str:
    """What is in backticks is code, and a long name may break after a dot."""
    code = re.sub(r"`([^`]+)`", r"<code>\1</code>", text(words))
    return re.sub(r"(?<=\w{3})\.(?!py\b)(?=[A-Za-z_])", ".<wbr>", code)


def folded(summary: str, content: str, *, is_open: bool = False) -> str:
    return f"<details{' open' * is_open}><summary>{summary}</summary>{content}</details>"


def diagnosis(report: Report, *, notes: bool = False, picture: str = "") -> str:
    """For a notebook: a row for each finding, which opens to its source lines and its fix."""

    def table(findings: list[tuple[int, Finding]]) -> str:
        rows = []
        for number, each in findings:
            what = folded(message(each), body(report, number), is_open=len(findings) <= 2)
            cells = (number, f"{title(each)}<br>{text(str(each.location or ''))}", what)
            rows.append("".join(f'<td style="{_CELL}">{cell}</td>' for cell in cells))
        return _table(("#", "finding", "what happened"), rows)

    listed = wording.listed(report, notes=notes)
    parts = [f"<p><b>graphscope: {prose(headline.headline(report))}</b></p>"]
    parts += [f"<p>{prose(each)}</p>" for each in headline.details(report)]
    parts += [sheet(state_table.states(report)), table(listed)]
    parts.append(sheet(peak_sheet.in_diagnosis(report)))
    for number, each in enumerate(report.findings, 1):
        if (number, each) not in listed:
            summary = f"{title(each)} {text(str(each.location or ''))} {message(each)}"
            parts.append(folded(summary, body(report, number)))
    parts += gaps(report)
    if advice := headline.advice(report):
        parts.append(f"<p><b>Next:</b> {prose(advice)}</p>")
    parts.append(picture)
    return f'<div class="graphscope tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def gaps(report: Report) -> list[str]:
    return [f"<p><b>Not checked:</b> {prose(gap)}</p>" for gap in report.gaps]


def title(finding: Finding) -> str:
    style = f"background-color:{_BADGES[finding.severity]};color:#ffffff;padding:1px 6px"
    badge = f'<span style="{style};border-radius:4px">{finding.severity}</span>'
    return f'<b style="white-space:nowrap">{badge} {text(finding.kind)}</b>'


def message(finding: Finding) -> str:
    return prose(finding.message + wording.repeats(finding))


def body(report: Report, number: int) -> str:
    """All of a finding but its sentence. `number` counts from 1."""
    finding = report.findings[number - 1]
    excerpts = "".join(_block(_source(each)) for each in wording.excerpts(finding))
    parts = [f'<div class="excerpts">{excerpts}</div>']
    if finding.parameters:
        names = prose(wording.suffering(report, finding, limit=_MOST_GROUPS))
        parts.append(f"<p><b>Parameters:</b> {names}</p>")
    if finding.fix:
        parts.append(f"<p><b>Fix:</b> {prose(finding.fix)}</p>")
    if edit := report.edits.get(number - 1):
        parts.append(_block([f"<i>{wording.UNTRIED}</i>", *map(_edited, edit.splitlines())]))
    return "".join(parts)


def _block(lines: Iterable[str]) -> str:
    style = f"background-color:{_GREY};margin:6px 0;padding:6px 8px;white-space:pre-wrap"
    return f'<pre style="{style}">' + "\n".join(lines) + "</pre>"


def _tinted(words: str, colour: str) -> str:
    return f'<span style="background-color:{colour}">{text(words)}</span>'


def _edited(line: str) -> str:
    tint = _EDIT_TINTS.get(line[:1])
    return _tinted(line, tint) if tint else f'<span style="opacity:0.65">{text(line)}</span>'


def _source(excerpt: Excerpt) -> Iterator[str]:
    """Lines may wrap here, so a tint marks the place, where a terminal has carets below it."""
    yield f"<i>{text(excerpt.heading)}</i>"
    digits = max(len(str(place.line)) for place, _ in excerpt.lines)
    for place, primary in excerpt.lines:
        code, start, end = wording.window(place, _LINE, wording.indent_of(place))
        marked = _tinted(code[start:end], _RED if primary else "rgba(66,133,244,0.2)")
        line = text(code[:start]) + marked + text(code[end:]) if code else "(source not available)"
        yield f"{place.line:>{digits}} │ {line}"
        if place.label:
            tag = "b" if primary else "i"
            yield f"{'':>{digits}} └ <{tag}>{text(place.label.replace('`', ''))}</{tag}>"


def _table(headings: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(f'<th style="{_CELL}">{heading}</th>' for heading in headings)
    below = "".join(f"<tr>{row}</tr>" for row in rows)
    content = f"<thead><tr>{head}</tr></thead><tbody>{below}</tbody>"
    return below and f'<table style="margin:6px 0;table-layout:auto">{content}</table>'


def sheet(sheet: Sheet) -> str:
    table = _table(sheet.headings, ("".join(map(_cell, row)) for row in sheet.rows))
    below = "".join(f"<p>{prose(remark)}</p>" for remark in sheet.remarks)
    return (table or below) and f'<div class="tex2jax_ignore mathjax_ignore">{table}{below}</div>'


def _cell(cell: Cell) -> str:
    is_short = len(cell.text + cell.code) < _WRAPS
    content = (text if is_short else prose)(cell.text) + sheets.sparkline(cell.spark, "▁▂▃▄▅▆▇█")
    if cell.bar is not None:
        content = f'<span style="{_BAR};width:{cell.bar * 80:.0f}px"></span> {content}'
    if cell.code:
        content = f"<code>{text(cell.code)}</code><br>{content}"
    value = "" if cell.value is None else f' data-value="{cell.value:.6g}"'
    value += f' data-link="{html.escape(printable(cell.link))}"' if cell.link else ""
    return f'<td style="{_CELL}{";white-space:nowrap" * is_short}"{value}>{content}</td>'
