"""One self-contained HTML file, in which to explore a report. Its parts are in `web/`."""

from __future__ import annotations

import json
from html import escape
from importlib import resources
from string import Template

from graphscope._render import explorer, html, layout, plots, sheets
from graphscope._report import headline
from graphscope._report.names import printable
from graphscope._report.report import Report

_STYLES = ("page.css", "graph.css")
_SCRIPTS = ("dom.js", "tables.js", "colours.js", "drawing.js", "details.js", "navigation.js")
_TABLES = (sheets.parameters, sheets.layers, sheets.outputs, sheets.terms, sheets.memory)


def build(report: Report) -> str:
    remarks = html.gaps(report)
    try:
        data = explorer.data(report)
    except layout.LayoutError as error:
        data = {"items": {}, "levels": {}, "findings": [], "losses": []}
        remarks.insert(0, f"<p><b>No picture:</b> {html.prose(str(error))}</p>")
    # Tables have every row here, since they can be filtered and sorted.
    tables = {make.__name__: make(report, fold=False) for make in _TABLES}
    sections = {"plots": "".join(chart.svg() for chart in plots.every(report))}
    sections |= {name: html.sheet(sheet) for name, sheet in tables.items() if sheet.rows}
    return Template(_read("page.html")).substitute(
        program=escape(printable(report.program or "report")),
        verdict=report.verdict,
        headline=html.prose(". ".join([headline.headline(report), *headline.details(report)])),
        layout="diff" * bool(report.comparison and report.findings),
        findings="".join(_finding(report, n + 1) for n in range(len(report.findings))),
        remarks="".join(remarks),
        sections="".join(
            f'<section id="{name}"><h2>{name.title()}</h2>{content}</section>'
            for name, content in sections.items()
            if content
        ),
        # Escaped, so that no name or source line can end the script element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=_read(*_STYLES),
        script=_read(*_SCRIPTS),
    )


def _finding(report: Report, number: int) -> str:
    finding = report.findings[number - 1]
    title = (
        f"{number} {html.title(finding)} <small>{html.text(str(finding.location or ''))}</small>"
    )
    button = f"<button><span>{title}</span>{html.message(finding)}</button>"
    return f'<article class="finding">{button}<div>{html.body(report, number)}</div></article>'


def _read(*names: str) -> str:
    folder = resources.files(__package__) / "web"
    return "\n".join((folder / name).read_text(encoding="utf-8") for name in names)
