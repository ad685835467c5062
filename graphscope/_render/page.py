"""One self-contained HTML file, to attach to a bug report."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape
from importlib import resources

from graphscope._render import html, layout, plots, sheets
from graphscope._report.names import printable
from graphscope._report.report import Report

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
<main>{diagnosis}<div id="plots">{plots}</div>{tables}</main>
<figure>
  <nav>
    <button id="in" aria-label="Zoom in">+</button>
    <button id="out" aria-label="Zoom out">&minus;</button>
    <button id="fit">Fit</button>
    <span>Drag or use the arrow keys to pan; scroll, + or &minus; to zoom; Esc to go back.</span>
  </nav>
  <div id="graph" tabindex="0" role="group" aria-label="The graph">{graph}</div>
</figure>
<script>{script}</script>
</html>
"""
_TABLE = """<section id="{name}">
<h2>{heading} <input type="search" placeholder="Filter" aria-label="Filter {name}"></h2>{table}
</section>"""


def build(report: Report, source: str) -> str:
    try:
        svg = layout.run(source, "svg").decode()
        graph = svg[svg.index("<svg") :]
    except layout.LayoutError as error:
        graph = f"<p>{html.text(str(error))}</p><pre>{html.text(source)}</pre>"
    assets = resources.files(__package__)
    return _PAGE.format(
        title=escape(printable(_title(report))),
        style=assets.joinpath("page.css").read_text(encoding="utf-8"),
        script=assets.joinpath("page.js").read_text(encoding="utf-8"),
        diagnosis=html.diagnosis(report),
        plots="".join(chart.svg() for chart in plots.every(report)),
        tables="".join(_tables(report)),
        graph=graph,
    )


def _title(report: Report) -> str:
    return f"{report.program} - graphscope" if report.program else "graphscope"


def _tables(report: Report) -> Iterator[str]:
    """With every row, since here they can be filtered and sorted."""
    for name, make in sheets.BY_NAME.items():
        if (sheet := make(report, fold=False)).rows:
            heading = f"{name.title()} ({len(sheet.rows):,})"
            yield _TABLE.format(name=name, heading=heading, table=html.sheet(sheet))
