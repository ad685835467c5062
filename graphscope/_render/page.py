"""One self-contained HTML file, in which to explore a report. Its parts are in `web/`."""

from __future__ import annotations

import json
from html import escape
from importlib import resources
from string import Template

from graphscope._render import explorer, heat_map, html, layout, peak_sheet, plots, sheets
from graphscope._render.state_table import states
from graphscope._report import headline
from graphscope._report.names import printable
from graphscope._report.report import Report

_STYLES = ("page.css", "graph.css")
_SCRIPTS = (
    "dom.js",
    "tables.js",
    "colours.js",
    "legend.js",
    "drawing.js",
    "details.js",
    "search.js",
    "navigation.js",
)
_TABLES = (
    sheets.distances,
    sheets.parameters,
    sheets.history,
    sheets.layers,
    sheets.outputs,
    sheets.terms,
    sheets.memory,
    peak_sheet.peak,
)
_MOST_LAYERS = 150  # in the heat map


def build(report: Report) -> str:
    remarks = html.gaps(report)
    try:
        data = explorer.data(report)
    except layout.LayoutError as error:
        data = {"items": {}, "levels": {}, "findings": [], "losses": [], "targets": {}}
        remarks.insert(0, f"<p><b>No picture:</b> {html.prose(str(error))}</p>")
    # Tables have every row here, since they can be filtered and sorted.
    tables = {make.__name__: make(report, fold=False) for make in _TABLES}
    charts = "".join(chart.svg() for chart in plots.every(report))
    sections = {"plots": heat_map.table(report, _MOST_LAYERS) + charts}
    sections |= {name: html.sheet(sheet) for name, sheet in tables.items() if sheet.rows}
    sentences = [headline.headline(report).removesuffix(".") + ".", *headline.details(report)]
    table = states(report)
    return Template(_read("page.html")).substitute(
        program=escape(printable(report.program or "report")),
        verdict=report.verdict,
        headline=html.prose(" ".join(sentences)),
        layout="diff" * bool(report.comparison and report.findings),
        states=f'<div id="states">{html.sheet(table)}</div>' if table.rows else "",
        findings="".join(_finding(report, n + 1) for n in range(len(report.findings))),
        remarks="".join(remarks),
        sections="".join(
            f'<section id="{name}"><h2>{name.title()}</h2>{content}</section>'
            for name, content in sections.items()
            if content
        ),
        environment=html.text(
            " \u00b7 ".join(f"{name} {value}" for name, value in report.environment.items())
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
