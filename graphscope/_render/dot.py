"""The picture, as a `graphviz.Digraph`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

import graphviz

from graphscope._render import folding, labels, layout, wording
from graphscope._render.labels import INK, MUTED, RED, Labeller, row, table, tooltip
from graphscope._render.picture import Box, Edge, Picture, Sort
from graphscope._report import headline
from graphscope._report.finding import is_alarm
from graphscope._report.graph import Role
from graphscope._report.names import shape_text
from graphscope._report.report import Report

VIEWS = ("focus", "full")
_MOST_BOXES = 40
_MAX_CALL_OUTS = 5
_MAX_POINTERS = 3
_LEGEND_WIDTH = 72
_GREY = "#9aa3ad"


def draw(report: Report, view: str) -> graphviz.Digraph:
    if view not in VIEWS:
        raise ValueError(f"view must be 'focus' or 'full', not {view!r}")
    picture = folding.full(report) if view == "full" else folding.focus(report)
    return _Drawing(report, picture, detailed=view == "full" and not picture.remark).finish()


class _Drawing:
    """One picture on its way into DOT."""

    def __init__(self, report: Report, picture: Picture, *, detailed: bool) -> None:
        self._report = report
        self._graph = report.graph
        self._picture = picture
        self._detailed = detailed
        self._labeller = Labeller(report, picture, detailed=detailed)
        self._names = {box: f"n{number}" for number, box in enumerate(picture.boxes)}
        self._edges = picture.edges(report.graph)
        self._alarms = [(n, f) for n, f in enumerate(report.findings) if is_alarm(f)]
        self._count = len(picture.boxes)
        # On a card of its own colour, the picture reads on any page.
        self._dot = layout.Digraph(
            "graphscope",
            graph_attr={
                "bgcolor": "white",
                "tooltip": tooltip(headline.headline(report)),
                "pad": "0.2",
                "ranksep": "0.3",
                "nodesep": "0.3",
                "fontname": "Arial",
            },
            node_attr={
                "shape": "box",
                "style": "rounded,filled",
                "fontname": "Arial",
                "margin": "0.16,0.04",
                "height": "0.3",
            },
            edge_attr={"fontname": "Arial", "arrowsize": "0.7"},
        )

    def finish(self) -> graphviz.Digraph:
        for box in self._picture.boxes:
            self._dot.node(self._names[box], self._labeller.label(box), **self._look(box))
        for (tail, head), edge in self._edges.items():
            self._edge(tail, head, edge)
        for owner, user in self._picture.ties():
            look = {"dir": "none", "constraint": "false", "color": _GREY}
            label, tip = table([row("tied", MUTED)]), "these modules share a parameter"
            self._dot.edge(self._names[owner], self._names[user], label, tooltip=tip, **look)
        self._call_outs()
        if not self._detailed:  # the full view has a box for each piece of data
            self._inputs()
        self._dot.attr(label=table(self._legend()), labelloc="b")
        return self._dot

    def _marked(self, number: int) -> list[Box]:
        return [box for box in self._picture.boxes if _bears(box, number)]

    def _named(self, number: int) -> list[Box]:
        """The boxes that hold a finding's parameters."""
        return [box for box in self._picture.boxes if number in self._labeller.findings(box)]

    def _look(self, box: Box) -> dict[str, str]:
        flowing = any(node.id in self._graph.on_gradient_path for node in box.nodes)
        look = (
            {"color": INK, "fillcolor": "white"}
            if flowing
            else {"color": _GREY, "fillcolor": "#f3f4f6"}
        )
        if box.sort is Sort.MARKED:
            colour = labels.colour_of(self._report.findings[box.nodes[-1].marks[0].finding])
            look = {"color": colour, "fillcolor": "#fff5f2", "penwidth": "2.5", "style": "filled"}
        elif self._labeller.missing_grads(box) and self._labeller.findings(box):
            look = {"color": RED, "fillcolor": "#fdeeee", "style": "rounded,filled,dashed"}
        elif flowing and self._labeller.has_grad(box):
            look["fillcolor"] = "#eef7f0" if self._labeller.is_sound(box) else "#fff7e0"
        if any(node.is_loss for node in box.nodes):
            look["peripheries"] = "2"
        return look | {"tooltip": self._labeller.tooltip(box)}

    def _edge(self, tail: Box, head: Box, edge: Edge) -> None:
        cut = edge.cut
        if cut and any(
            self._report.kind_of(self._report.findings[m.finding]).severs for m in cut.marks
        ):
            colour = labels.colour_of(self._report.findings[cut.marks[0].finding])
            place = cut.location
            words = [
                row(f"  cut by {cut.cut}", colour, 11, bold=True),
                row(f"  {place or ''}", colour),
            ]
            look = {"style": "dashed", "color": colour, "penwidth": "2.5", "label": table(words)}
        elif edge.flows:
            look = {"color": INK, "penwidth": "1.5"}
        elif cut:
            look = {
                "style": "dashed",
                "color": MUTED,
                "label": table([row(cut.cut or "", MUTED)]),
            }
        else:
            look = {"style": "dotted", "color": MUTED, "arrowhead": "empty"}
        state = f"the gradient stops at {cut.cut}" if cut else "no gradient flows back"
        state = "the gradient flows back" if edge.flows else state
        look["tooltip"] = tooltip(
            f"{self._labeller.name(tail)} to {self._labeller.name(head)}: {state}"
        )
        if _start(head) < _start(tail) and head.operations:
            look["constraint"] = "false"  # a loop's way back
        self._dot.edge(self._names[tail], self._names[head], **look)

    def _call_outs(self) -> None:
        """A box for each finding whose line is not an operation of the graph."""
        unplaced = [(n, f) for n, f in self._alarms if not self._is_placed(n)]
        for number, finding in unplaced[:_MAX_CALL_OUTS]:
            name, colour = f"finding{number + 1}", labels.colour_of(finding)
            look = {"color": colour, "tooltip": tooltip(finding.message)}
            own = {"fillcolor": "#fff5f2", "penwidth": "2.5"}
            label = labels.call_out(self._report, number)
            self._dot.node(name, label, style="filled", **look | own)
            self._count += 1
            for box in (self._marked(number) or self._named(number))[:_MAX_POINTERS]:
                self._dot.edge(name, self._names[box], arrowhead="dot", **look)

    def _is_placed(self, number: int) -> bool:
        wanted = self._report.findings[number].location
        marked = (box.nodes[-1] for box in self._marked(number) if box.sort is Sort.MARKED)
        return any(not wanted or wording.same_line(node.location, wanted) for node in marked)

    def _inputs(self) -> None:
        """Only for a box that nothing else feeds. Data elsewhere may be a buffer or a mask."""
        with_input = {h for t, h in self._edges if t.operations and _start(t) < _start(h)}
        for box in self._picture.boxes:
            operands = box.operations[0].inputs if box.operations and box not in with_input else ()
            data = next((each for each in operands if each.role is Role.DATA), None)
            # What a module made or holds for itself is no input of it.
            while data and box.call and f"{data.module}.".startswith(f"{box.call.module}."):
                data = next(iter(data.inputs), None)
            if data and data.shape is not None and self._count < _MOST_BOXES:
                name, words = f"input{self._count}", data.variable or "input"
                label = table([row(f"{words} {shape_text(data.shape)}", MUTED)])
                tip = {"tooltip": "plain data, which needs no gradient"}
                self._dot.node(name, label, shape="plain", style="", **tip)
                self._dot.edge(name, self._names[box], color=_GREY, arrowhead="empty", **tip)
                self._count += 1

    def _legend(self) -> Iterator[str]:
        yield row(" ", size=6)
        for line in textwrap.wrap(headline.headline(self._report), _LEGEND_WIDTH):
            yield row(line, size=11, bold=True)
        for number, finding in self._alarms[:8]:
            where = f" at {finding.location}" if finding.location else ""
            yield row(
                f"{labels.tag(self._report, number)}{where}", labels.colour_of(finding), bold=True
            )
        if len(self._alarms) > 8:
            yield row(f"and {len(self._alarms) - 8} more", MUTED)
        yield row("Arrows carry data to the loss, which has a double border.", MUTED)
        yield row(
            "Solid: the gradient flows back. Dotted: it does not. Dashed: a cut. Grey: an input.",
            MUTED,
        )
        if self._graph.step and self._graph.step < self._report.steps:
            yield row(f"The graph is of step {self._graph.step:,}. Norms are the latest.", MUTED)
        if self._graph.left_out:
            yield row(f"The step's first {self._graph.left_out:,} operations did not fit.", MUTED)
        for line in textwrap.wrap(self._picture.remark, _LEGEND_WIDTH):
            yield row(line, MUTED)


def _bears(box: Box, finding: int) -> bool:
    return any(mark.finding == finding for mark in box.nodes[-1].marks)


def _start(box: Box) -> int:
    return (box.operations or box.nodes)[0].id
