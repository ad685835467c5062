"""The diagnosis in a notebook's cell. Drawings are images: an untrusted one strips inline SVG."""

from __future__ import annotations

import base64
import re
import sys
import traceback
from collections.abc import Iterable
from html import escape
from typing import Any

from graphscope._render import dot, heat_map, html, layout, page, plots, sheets, terminal
from graphscope._render.plots import Chart
from graphscope._report.report import Report

_LEAST_SCALE = 1.1  # pixels for each of Graphviz's points, at which the smallest text has 11
_SHORT = 20  # nodes, whose table need not be folded away
_MOST_LAYERS = 24  # in the heat map
# A frame takes its theme from its `color-scheme`. Notebooks announce theirs in different ways, but
# each of them has light text when it is dark.
_ON_LOAD = """
    this.style.height = "640px";
    this.nextSibling.hidden = true;
    const follow = () => {
      const green = getComputedStyle(this).color.match(/[0-9.]+/g)[1];
      this.style.colorScheme = green > 127 ? "dark" : "light";
    };
    const timer = setInterval(() => (this.isConnected ? follow() : clearInterval(timer)), 500);
    follow();
"""

_announced: list[Any] = []  # IPython's handles


def is_running() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def cell_number() -> int:
    return int(sys.modules["IPython"].get_ipython().execution_count)


def is_showing_result() -> bool:
    """Whether IPython is showing a cell's last expression, and not an argument of `display`."""
    hook = sys.modules["IPython"].core.displayhook.DisplayHook.__call__.__code__
    return any(frame.f_code is hook for frame, _ in traceback.walk_stack(sys._getframe()))


def announce(line: str) -> None:
    """Show an error while the cell still runs."""
    from IPython.display import display

    content = {"text/plain": line, "text/html": f"<p>{html.prose(line)}</p>"}
    _announced.append(display(content, raw=True, display_id=True))


def show(diagnosis: dict[str, str]) -> None:
    """The diagnosis has each error that was announced, so those lines are taken away."""
    from IPython.display import display

    display(diagnosis, raw=True)
    while _announced:
        _announced.pop().update({"text/plain": "", "text/html": ""}, raw=True)


def bundle(report: Report, *, notes: bool = False) -> dict[str, str]:
    charts = heat_map.table(report, _MOST_LAYERS) + _images(plots.every(report))
    drawings = _picture(report)
    if drawings and not report.alarms:
        drawings = html.folded("The graph", drawings)
    drawings += charts and html.folded("Plots", charts)
    return {
        "text/plain": terminal.plain(terminal.diagnosis(report, notes=notes, in_notebook=True)),
        "text/html": html.diagnosis(report, notes=notes, picture=drawings),
    }


def graph(report: Report) -> str:
    """The page in a frame, which replaces the picture only if the notebook lets scripts run."""
    frame = (
        f'<iframe title="The graph" sandbox="allow-scripts" srcdoc="{escape(page.build(report))}" '
        f'style="width:100%;height:0;border:0" onload="{escape(_ON_LOAD)}"></iframe>'
    )
    is_short = len(report.graph) <= _SHORT
    table = html.folded("As a table", html.sheet(sheets.operations(report)), is_open=is_short)
    return f"<div>{frame}<div>{_picture(report)}</div>{table}</div>"


def history(report: Report) -> str:
    return heat_map.table(report, _MOST_LAYERS) + over_steps(report)


def over_steps(report: Report) -> str:
    return _images(plots.over_steps(report))


def by_depth(report: Report) -> str:
    return _images(plots.by_depth(report))


def _images(charts: Iterable[Chart]) -> str:
    style = "display:inline-block;margin:0 6px 6px 0"
    return "".join(_image(chart.svg().encode(), chart.title, style) for chart in charts)


def _picture(report: Report) -> str:
    if not report.graph.nodes:
        return ""
    try:
        svg = layout.run(dot.draw(report, "focus").source, "svg")
    except layout.LayoutError as error:
        return f"<p><b>No picture:</b> {html.text(str(error))}</p>"
    # It shrinks to fit for as long as it can be read, and scrolls after that.
    points = int(re.findall(rb'<svg width="(\d+)', svg)[0])
    style = f"max-width:100%;min-width:{points * _LEAST_SCALE:.0f}px"
    image = _image(svg, "The graph, with each finding marked", style)
    return f'<div style="overflow-x:auto">{image}</div>'


def _image(svg: bytes, description: str, style: str) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<img src="{source}" alt="{escape(description)}" style="{style}">'
