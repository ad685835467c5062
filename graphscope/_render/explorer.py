"""All that the page's script needs, as JSON: the items, each level's boxes, and their places."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

from rich.cells import cell_len

from graphscope._render import folding, layout, wording
from graphscope._render.calls import TOP, CallTree, item_of
from graphscope._render.focus import DOMINANT
from graphscope._render.folding import Arrow, Box, Flow
from graphscope._render.items import Items
from graphscope._render.levels import Levels
from graphscope._report import outputs
from graphscope._report.finding import line_of
from graphscope._report.graph import Node, Role
from graphscope._report.names import prefixes, printable, shortened
from graphscope._report.report import LossCurve, Report, familiar, variable

_WIDEST = 36  # characters in a box
_LINE = 16  # pixels
_SPARSE = 12  # boxes
_CROWDED = 120  # boxes in a level


def data(report: Report) -> dict[str, Any]:
    return _Explorer(report).data()


class _Explorer:
    """Puts levels, items and layouts together."""

    def __init__(self, report: Report) -> None:
        self._report, self._graph = report, report.graph
        self._tree = CallTree(report, report.graph)
        self._levels = Levels(self._tree)
        self._items = Items(self._levels)
        self._boxes = {
            item: folding.fold(self._tree, level.pieces, level.links, _CROWDED)
            for item, level in self._levels.items()
        }
        # Graphviz is given the sizes of the boxes and no words, so like layers share a layout.
        self._plans: dict[layout.LayoutRequest, int] = {}

    def data(self) -> dict[str, Any]:
        levels = {level: self._level(level) for level in self._boxes}
        places = ((str(each), printable(each.source.strip())) for each in self._graph.locations)
        return {
            "items": self._items,
            "levels": levels,
            "layouts": layout.arrange(self._plans),
            "lines": list(places),
            "findings": [self._finding(n) for n in range(len(self._report.findings))],
            "losses": [[loss.name, self._trained_by(loss)] for loss in self._report.losses],
            "targets": self._targets(),
            "start": self._start(),
            "step": self._graph.step,
            "prefix": variable(self._report),
        }

    def _level(self, level: str) -> dict[str, Any]:
        boxes = self._boxes[level]
        drawing = self._drawing(level, boxes)
        if any(len(box.pieces) > 1 for box in boxes):
            pieces, links = self._levels[level].pieces, self._levels[level].links
            drawing["unfolded"] = self._drawing(level, folding.unfolded(boxes, pieces, links))
        return drawing

    def _drawing(self, level: str, boxes: list[Box]) -> dict[str, Any]:
        picture = folding.connect(boxes, self._levels[level].links)
        arrows, cuts = picture.arrows, folding.hidden_cuts(self._graph, picture)
        numbers = {box: number for number, box in enumerate(boxes)}
        ends = [(numbers[each.tail], numbers[each.head]) for each in arrows]
        labels = [self._box(level, box, has_cut=bool(cuts[box])) for box in boxes]
        backward = (pair for pair, each in zip(ends, arrows, strict=True) if each.leads_back)
        plan = layout.LayoutRequest(tuple(map(_size, labels)), tuple(ends), frozenset(backward))
        return {
            "boxes": labels,
            "edges": [[*at, self._look(a), a.label] for at, a in zip(ends, arrows, strict=True)],
            "layout": self._plans.setdefault(plan, len(self._plans)),
        }

    def _look(self, arrow: Arrow) -> str:
        flow = folding.flow_of(self._graph, arrow.edges)
        is_blamed = flow is Flow.CUT and any(head.cut and head.marks for _, head in arrow.edges)
        return "cut blamed" if is_blamed else flow.value

    def _box(self, level: str, box: Box, *, has_cut: bool) -> dict[str, Any]:
        pieces, port = box.pieces, box.pieces[0].port
        entries, module = [self._items[each.item] for each in pieces], self._tree.module(level)
        inside = f"{familiar(self._report, module)}." if module else ""
        names = [self._items[each.via or each.item]["name"].removeprefix(inside) for each in pieces]
        shapes = dict.fromkeys(each.get("shape", "") for each in (entries[0], entries[-1]))
        title, below = (
            wording.run_name(names, limit=1),
            [entries[0].get("kind"), " to ".join(shapes)],
        )
        if port:
            title, below = f"{port} {shortened(title, 24)}", below[1:] if port == "from" else []
        elif not any(node.users for node in pieces[0].nodes) and self._tree.held >= {*box.nodes}:
            below = ["not used in this step"]
        elif title.isdigit():  # in a Sequential, the class says more than the index
            title, below = f"{title}: {below[0]}", below[1:]
        if len(pieces) > 1:
            below.append(f"×{len(pieces):,}")
        if has_cut and not port:
            below.append("cut inside")
        marks = [[f"{n} {kind}", severity] for n, kind, severity in entries[0].get("marks", [])]
        losses = [[shortened(name, _WIDEST), "loss"] for name in entries[0].get("losses", [])]
        return {
            "members": [each.item for each in pieces],
            "port": port,
            "title": shortened(title, _WIDEST),
            "below": " · ".join(each for each in below if each and each != title),
            "banners": [] if port else [*marks[:3], *losses[:2]],
        }

    def _parameters(self, names: Collection[str]) -> list[Node]:
        wanted = set(names)
        return [n for n in self._graph if n.role is Role.PARAMETER and n.name in wanted]

    def _finding(self, number: int) -> dict[str, Any]:
        """Where the page goes for a finding, and what it lights: its marks and its parameters."""
        finding = self._report.findings[number]
        marked = [n for n in self._graph if any(mark.finding == number for mark in n.marks)]
        held = self._parameters(finding.parameters)
        between = set(self._graph.descendants(held)).intersection(self._graph.ancestors(marked))
        lit = [*marked, *held, *(user for node in held for user in node.users)]
        selected = None
        if marked:
            blamed = (n for n in marked if line_of(n.location) == line_of(finding.location))
            selected = item_of(next(blamed, marked[0]))
        elif held:  # the innermost item that has them all, or else the first that has some
            trails = [self._tree.trail(item_of(node)) for node in held]
            shared = sum(len(set(items)) == 1 for items in zip(*trails, strict=False))
            is_layer = shared > 1 and len(trails[0]) <= shared + 1
            selected = trails[0][shared - 1 if is_layer else shared]
        level = self._tree.parent[selected] if selected else self._start()
        return {
            "lit": sorted(map(item_of, between.union(lit))),
            "level": level,
            "selected": selected,
        }

    def _trained_by(self, loss: LossCurve) -> list[str]:
        """Its parameters, and what reads them on the way to it. Others may pass its gradient on."""
        losses = [node for node in self._graph if node.is_loss]
        ends = [node for node in losses if loss.name in (node.variable, *node.aliases)]
        path = set(self._graph.ancestors(ends or losses, lambda node: node.live))
        readers = [u for n in self._parameters(loss.trains) for u in n.users if u in path]
        return [item_of(node) for node in (*ends, *readers, *self._parameters(loss.trains))]

    def _targets(self) -> dict[str, str]:
        """The item that a table's row links to, by the name or the line in the row."""
        tree, graph = self._tree, self._graph
        targets = {str(node.location): item_of(node) for node in graph if node.location}
        for item in reversed(self._boxes):
            if path := tree.module(item):  # a ModuleList is found by its first member
                targets |= dict.fromkeys([*prefixes(path), path], item)
        targets |= {path: item for item in reversed(self._boxes) if (path := tree.module(item))}
        for name, nodes in outputs.by_layer(graph).items():
            if node := outputs.worst(nodes):
                trail = tree.trail(item_of(node))
                targets[name] = next((i for i in trail if tree.module(i) == name), trail[-1])
        return targets | {n.name: item_of(n) for n in graph if n.role is Role.PARAMETER}

    def _start(self) -> str:
        """A level that is only a model and a loss says nothing, so the page opens the model."""
        level, tree = TOP, self._tree
        while level in self._boxes:
            boxes = [box for box in self._boxes[level] if not box.pieces[0].port]
            sizes: Counter[str] = Counter()
            first_calls: dict[str, str] = {}
            for piece in (each for box in boxes for each in box.pieces):
                if call := tree.calls.get(piece.item):
                    sizes[first_calls.setdefault(call.module, piece.item)] += len(piece.nodes)
            largest, size = next(iter(sizes.most_common(1)), (level, 0))
            is_busy = sum(any(node.live for node in box.nodes) for box in boxes) > _SPARSE
            is_layer = not any(each.item in tree.calls for each in self._levels[largest].pieces)
            if size <= DOMINANT * len(tree.nodes[level]) or is_busy or is_layer:
                break
            level = largest
        return level


def _size(box: dict[str, Any]) -> tuple[int, int]:
    """In pixels, for the fonts of `graph.css`."""
    texts = [box["title"], *(words for words, _ in box["banners"])]
    width = max(max(map(cell_len, texts)) * 7.8 + 52, len(box["below"]) * 6.2 + 24)
    lines = 1 + bool(box["below"]) + len(box["banners"]) + (len(box["members"]) > 1)
    return 16 * math.ceil(width / 16), 10 + _LINE * lines
