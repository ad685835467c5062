"""The diagnosis as HTML that reads with no style sheet, on light and on dark.

An untrusted notebook strips `<style>` and keeps inline styles. Text keeps the page's own colour;
emphasis is a translucent tint, or white on a solid badge.
"""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator

from graphscope._render import columns, sheets, wording
from graphscope._render.sheets import Cell, Sheet
from graphscope._render.wording import Excerpt
from graphscope._report.finding import Finding, Severity, is_alarm
from graphscope._report.headline import headline
from graphscope._report.names import counted
from graphscope._report.report import Report

_BADGES = {Severity.ERROR: "#c62828", Severity.WARNING: "#9a5b00", Severity.NOTE: "#45637a"}
_RED, _GREEN, _GREY = "rgba(229,57,53,0.25)", "rgba(67,160,71,0.25)", "rgba(128,128,128,0.13)"
_CELL = "text-align:left;vertical-align:top;padding:4px 8px"
_BAR = "display:inline-block;background-color:#5b8fd6;height:9px"
_LINE = 76  # characters of source, which fit beside the picture
_WRAPS = 24  # characters, from which a cell may take several lines
_MOST_GROUPS = 24
_EDIT_TINTS = {"-": _RED, "+": _GREEN}
_BLOCKS = "▁▂▃▄▅▆▇█"


def text(words: str) -> str:
    """Escaped, with a dollar kept from starting a formula in a notebook."""
    return html.escape(wording.printable(words)).replace("$", "<span>$</span>")


def _prose(words: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", text(words))


def _badge(finding: Finding) -> str:
    style = f"background-color:{_BADGES[finding.severity]};color:#ffffff;padding:1px 6px"
    return f'<b style="{style};white-space:nowrap">{finding.severity}</b>'


def _table(headings: Iterable[str], rows: Iterable[str]) -> str:
    head = "".join(f'<th style="{_CELL}">{heading}</th>' for heading in headings)
    content = f"<thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody>"
    table = f'<table style="margin:6px 0;table-layout:auto">{content}</table>'
    return f'<div style="overflow-x:auto">{table}</div>'


def diagnosis(report: Report, *, notes: bool = False, picture: str = "") -> str:
    findings = wording.listed(report, notes=notes)
    parts = [f"<p><b>graphscope: {text(headline(report))}</b></p>"]
    if advice := wording.advice(report):
        parts.append(f"<p>{_prose(advice)}</p>")
    if findings:
        rows = (_overview(report, number, finding) for number, finding in findings)
        parts.append(_table(("#", "severity, kind, where", "what", "parameters"), rows))
    parts += [_detail(report, number, finding) for number, finding in findings]
    if report.out_of_memory and report.memory:
        parts.append(sheet(sheets.memory(report)))
    parts += [f"<p><b>Gap:</b> {_prose(gap)}</p>" for gap in report.gaps]
    parts.append(picture)
    shown = {number for number, _ in findings}
    rest = [(n, f) for n, f in enumerate(report.findings, 1) if n not in shown and not is_alarm(f)]
    if rest:
        parts.append(folded(counted(len(rest), "note"), "".join(_detail(report, *r) for r in rest)))
    return f'<div class="graphscope tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"


def _overview(report: Report, number: int, finding: Finding) -> str:
    where = text(str(finding.location or "unknown"))
    kind = f'<b style="white-space:nowrap">{text(finding.kind)}</b>'
    cells = [
        str(number),
        f'{_badge(finding)} {kind}<br><span style="white-space:nowrap">{where}</span>',
        _prose(finding.message),
        _names(wording.suffering(report, finding)),
    ]
    content = "".join(f'<td style="{_CELL}">{cell}</td>' for cell in cells)
    return f'<tr data-finding="{number}">{content}</tr>'


def _names(names: str) -> str:
    """A line may break after a dot, so that no column is as wide as its longest name."""
    return re.sub(r"\.(?=[A-Za-z_])", ".<wbr>", _prose(names))


def _detail(report: Report, number: int, finding: Finding) -> str:
    message = _prose(finding.message + wording.repeats(finding))
    parts = [f"<p><b>{number}.</b> {_badge(finding)} <b>{text(finding.kind)}</b>: {message}</p>"]
    parts += [_block(_source(excerpt)) for excerpt in wording.excerpts(finding)]
    if names := finding.parameters:
        summary = _names(wording.suffering(report, finding, limit=_MOST_GROUPS))
        parts.append(folded(f"<b>Parameters:</b> {summary}", _block(map(text, names))))
    parts.append(f"<p><b>Fix:</b> {_prose(finding.fix)}</p>")
    if edit := report.edits.get(number - 1):
        parts.append(_block([f"<i>{wording.UNTRIED}</i>", *map(_edited, edit.splitlines())]))
    style = f"border-left:3px solid {_BADGES[finding.severity]};padding-left:10px;margin:12px 0"
    return f'<div data-finding="{number}" style="{style}">{"".join(parts)}</div>'


def _block(lines: Iterable[str]) -> str:
    style = f"background-color:{_GREY};margin:6px 0;padding:6px 8px;white-space:pre;overflow-x:auto"
    return f'<pre style="{style}">' + "\n".join(lines) + "</pre>"


def _tinted(words: str, colour: str) -> str:
    return f'<span style="background-color:{colour}">{text(words)}</span>'


def _edited(line: str) -> str:
    tint = _EDIT_TINTS.get(line[:1])
    return _tinted(line, tint) if tint else f'<span style="opacity:0.65">{text(line)}</span>'


def _source(excerpt: Excerpt) -> Iterator[str]:
    yield f"<i>{text(excerpt.heading)}</i>"
    digits = max(len(str(place.line)) for place, _ in excerpt.lines)
    indent, shown = wording.common_indent(excerpt), None
    for place, primary in excerpt.lines:
        code, start, end = wording.window(place, _LINE, indent)
        if (place.line, code) != shown:
            marked = _tinted(code[start:end], _RED) if primary else text(code[start:end])
            body = (
                text(code[:start]) + marked + text(code[end:]) if code else "(source not available)"
            )
            yield f"{place.line:>{digits}} │ {body}"
        shown = (place.line, code)
        words, sign = place.label.replace("`", ""), "^" if primary else "-"
        is_late = start + len(words) > _LINE and start > len(words)
        label = f"{words} {sign}".rjust(start + 1) if is_late else f"{' ' * start}{sign} {words}"
        tag = "b" if primary else "i"
        yield f"{'':>{digits}} │ <{tag}>{text(label)}</{tag}>"


def sheet(sheet: Sheet) -> str:
    def row(cells: list[Cell]) -> str:
        spans = [*[1] * (len(cells) - 1), len(sheet.headings) - len(cells) + 1]
        return f"<tr>{''.join(map(_cell, cells, spans))}</tr>"

    table = _table(sheet.headings, map(row, sheet.rows)) if sheet.rows else ""
    remarks = "".join(f"<p>{_names(remark)}</p>" for remark in sheet.remarks)
    return f'<div class="tex2jax_ignore mathjax_ignore">{table}{remarks}</div>'


def _cell(cell: Cell, span: int) -> str:
    is_short = len(cell.text + cell.code) < _WRAPS
    content = (_prose if is_short else _names)(cell.text) + columns.sparkline(cell.spark, _BLOCKS)
    if cell.bar is not None:
        content = f'<span style="{_BAR};width:{cell.bar * 80:.0f}px"></span> {content}'
    if cell.code:
        content += f"{'<br>' * bool(content)}<code>{text(cell.code)}</code>"
    attributes = f' colspan="{span}"' if span > 1 else ""
    attributes += "" if cell.value is None else f' data-value="{cell.value}"'
    return f'<td style="{_CELL}{";white-space:nowrap" * is_short}"{attributes}>{content}</td>'
