"""The picture, as a `graphviz.Digraph`."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

import graphviz

from graphscope._render import focus, labels, layout, wording
from graphscope._render.focus import View
from graphscope._render.folding import Arrow, Box, Flow, flow_of, hidden_cuts
from graphscope._render.labels import INK, MUTED, RED, Labeller, row, table, tooltip
from graphscope._report import headline
from graphscope._report.finding import is_alarm, line_of
from graphscope._report.graph import Node, Role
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
    return _Drawing(focus.full(report) if view == "full" else focus.focus(report)).finish()


class _Drawing:
    """One picture on its way into DOT."""

    def __init__(self, view: View) -> None:
        self._view, self._picture = view, view.picture
        self._report = report = view.tree.report
        self._graph = report.graph
        # With no backward, a gradient that a parameter holds is none of this block's.
        rows = {each.name: each for each in report.parameters if report.steps}
        self._prefix = wording.shared_prefix(each.name for each in report.parameters)
        self._labels = {box: Labeller(view, box, rows, self._prefix) for box in view.picture.boxes}
        self._names = {box: f"n{number}" for number, box in enumerate(view.picture.boxes)}
        self._alarms = [(n, f) for n, f in enumerate(report.findings) if is_alarm(f)]
        self._count = len(view.picture.boxes)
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
        cuts = hidden_cuts(self._graph, self._picture)
        for box, labeller in self._labels.items():
            self._dot.node(self._names[box], labeller.label(cuts[box]), **self._look(labeller))
        for arrow in self._picture.arrows:
            self._arrow(arrow)
        for owner, user in self._ties():
            look = {"dir": "none", "constraint": "false", "color": _GREY}
            label, tip = table([row("tied", MUTED)]), "these modules share a parameter"
            self._dot.edge(self._names[owner], self._names[user], label, tooltip=tip, **look)
        self._call_outs()
        if not self._view.is_detailed:  # the full view has a box for each piece of data
            self._inputs()
        self._dot.attr(label=table(self._legend()), labelloc="b")
        return self._dot

    def _ties(self) -> list[tuple[Box, Box]]:
        """Pairs of boxes, of different modules, that read one parameter."""
        readers: defaultdict[Node, dict[str, Box]] = defaultdict(dict)
        for box, labeller in self._labels.items():
            for user in box.nodes if labeller.call else ():
                for parameter in self._view.tree.parameters([user]):
                    readers[parameter].setdefault(user.module, box)
        pairs = (pair for each in readers.values() for pair in itertools.pairwise(each.values()))
        return list(dict.fromkeys((one, other) for one, other in pairs if one is not other))

    def _marked(self, number: int) -> list[Box]:
        return [box for box in self._labels if _bears(box, number)]

    def _named(self, number: int) -> list[Box]:
        """The boxes that hold a finding's parameters."""
        return [box for box, labeller in self._labels.items() if number in labeller.findings]

    def _look(self, box: Labeller) -> dict[str, str]:
        look = {"color": INK, "fillcolor": "white"}
        if box.is_marked:
            colour = labels.colour_of(self._report.findings[box.last.marks[0].finding])
            look = {"color": colour, "fillcolor": "#fff5f2", "penwidth": "2.5", "style": "filled"}
        elif box.missing_grads and box.findings:
            look = {"color": RED, "fillcolor": "#fdeeee", "style": "rounded,filled,dashed"}
        elif box.has_grad:
            look["fillcolor"] = "#eef7f0" if box.is_sound else "#fff7e0"
        elif not box.flows:
            look = {"color": _GREY, "fillcolor": "#f3f4f6"}
        if box.losses:
            look["peripheries"] = "2"
        return look | {"tooltip": box.tooltip()}

    def _arrow(self, arrow: Arrow) -> None:
        flow, findings = flow_of(self._graph, arrow.edges), self._report.findings
        cut = next((head for _, head in arrow.edges if head.cut and flow is Flow.CUT), None)
        words = [row(f" {arrow.label}", MUTED)] * bool(arrow.label)
        if cut and any(self._report.kind_of(findings[m.finding]).severs for m in cut.marks):
            colour = labels.colour_of(findings[cut.marks[0].finding])
            words.append(row(f"  cut by {cut.cut}", colour, 11, bold=True))
            words.append(row(f"  {cut.location or ''}", colour))
            look = {"style": "dashed", "color": colour, "penwidth": "2.5"}
        elif cut:
            words.append(row(f" {cut.cut}", MUTED))
            look = {"style": "dashed", "color": MUTED}
        elif flow is Flow.FLOWS:
            look = {"color": INK, "penwidth": "1.5"}
        else:
            look = {"style": "dotted", "color": MUTED, "arrowhead": "empty"}
        state = f"the gradient stops at {cut.cut}" if cut else "no gradient flows back"
        state = "the gradient flows back" if flow is Flow.FLOWS else state
        tail, head = self._labels[arrow.tail], self._labels[arrow.head]
        look["tooltip"] = tooltip(f"{tail.name} to {head.name}: {state}")
        if arrow.leads_back:
            look["constraint"] = "false"
        ends = self._names[arrow.tail], self._names[arrow.head]
        self._dot.edge(*ends, table(words) if words else None, **look)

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
        marked = (box.nodes[-1] for box in self._marked(number) if self._labels[box].is_marked)
        return any(not wanted or line_of(node.location) == line_of(wanted) for node in marked)

    def _inputs(self) -> None:
        """Only for a box that nothing else feeds. Data elsewhere may be a buffer or a mask."""
        forward = (each for each in self._picture.arrows if not each.leads_back)
        fed = {each.head for each in forward if self._labels[each.tail].operations}
        for box, labeller in self._labels.items():
            first = labeller.operations[:1] if box not in fed else []
            data = next((each for n in first for each in n.inputs if each.role is Role.DATA), None)
            # What a module made or holds for itself is no input of it.
            while data and labeller.call and self._is_own(data, box):
                data = next(iter(data.inputs), None)
            if data and data.shape is not None and self._count < _MOST_BOXES:
                name, words = f"input{self._count}", data.variable or "input"
                label = table([row(f"{words} {shape_text(data.shape)}", MUTED)])
                tip = {"tooltip": "plain data, which needs no gradient"}
                self._dot.node(name, label, shape="plain", style="", **tip)
                self._dot.edge(name, self._names[box], color=_GREY, arrowhead="empty", **tip)
                self._count += 1

    def _is_own(self, data: Node, box: Box) -> bool:
        calls = (f"c{number}" for number in self._graph.enclosing_calls(data))
        return box.pieces[0].item in calls or bool(data.module and data.call is None)

    def _legend(self) -> Iterator[str]:
        report, graph = self._report, self._graph
        yield row(" ", size=6)
        for line in labels.wrapped(headline.headline(report), _LEGEND_WIDTH):
            yield row(line, size=11, bold=True)
        for number, finding in self._alarms[:8]:
            where = f" at {finding.location}" if finding.location else ""
            yield row(f"{labels.tag(report, number)}{where}", labels.colour_of(finding), bold=True)
        if len(self._alarms) > 8:
            yield row(f"and {len(self._alarms) - 8} more", MUTED)
        remarks = [
            "Arrows carry data to the loss, which has a double border.",
            "Solid: the gradient flows back. Dotted: it does not. Dashed: a cut. Grey: an input.",
        ]
        if any(each.label for each in self._picture.arrows):
            remarks.append(
                "Next: from one layer or turn to the next. Each, some: all or several of them."
            )
        if self._prefix:
            remarks.append(f"All names begin with {self._prefix}")
        if graph.step and report.stepped:
            later = f", and the norms of step {report.steps:,}" * (graph.step < report.steps)
            remarks.append(f"The graph is of step {graph.step:,}{later}.")
        if graph.left_out:
            remarks.append(f"The step's first {graph.left_out:,} operations did not fit.")
        yield from (row(each, MUTED) for each in [*remarks, self._view.remark] if each)


def _bears(box: Box, finding: int) -> bool:
    return any(mark.finding == finding for node in box.nodes for mark in node.marks)
