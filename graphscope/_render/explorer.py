"""All that the page's script needs, as JSON: the items, each level's boxes, and their places."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any

from rich.cells import cell_len

from graphscope._render import layout, wording
from graphscope._render.items import Items
from graphscope._render.levels import TOP, Levels, Slot, item_of
from graphscope._report.familiar import familiar, variable
from graphscope._report.graph import Node, Role
from graphscope._report.names import numbered, printable, shortened
from graphscope._report.report import Report
from graphscope._report.rows import LossCurve

_WIDEST = 36  # characters in a box
_LINE = 16  # pixels
_DOMINANT = 0.6  # of a level's nodes: a call that holds so many is what the user came to see
_SPARSE = 12  # boxes


def data(report: Report) -> dict[str, Any]:
    return _Explorer(report).data()


class _Explorer:
    """Puts levels, items and layouts together."""

    def __init__(self, report: Report) -> None:
        self._report, self._graph = report, report.graph
        self._levels = Levels(report.graph)
        self._items = Items(report, self._levels)
        # Graphviz is given the sizes of the boxes and no words, so like layers share a layout.
        self._plans: dict[layout.Plan, int] = {}

    def data(self) -> dict[str, Any]:
        levels = {level: self._level(level) for level in self._levels}
        places = ((str(each), printable(each.source.strip())) for each in self._graph.locations)
        return {
            "items": self._items,
            "levels": levels,
            "layouts": layout.arrange(self._plans),
            "lines": list(places),
            "findings": [self._finding(n) for n in range(len(self._report.findings))],
            "losses": [[loss.name, self._trained_by(loss)] for loss in self._report.losses],
            "start": self._start(),
            "prefix": variable(self._report),
        }

    def _level(self, level: str) -> dict[str, Any]:
        groups = self._levels.boxes(level, self._traits)
        boxes = [self._box(level, slots) for slots in groups]
        box_of = {slot: number for number, slots in enumerate(groups) for slot in slots}
        joins: defaultdict[tuple[int, int], list[tuple[Node, Node]]] = defaultdict(list)
        for (tail, head), pairs in self._levels[level].edges.items():
            if box_of[tail] != box_of[head]:
                joins[box_of[tail], box_of[head]] += pairs
        plan = layout.Plan(tuple(map(_size, boxes)), tuple(joins))
        return {
            "boxes": boxes,
            "edges": [[*ends, self._flow(pairs)] for ends, pairs in joins.items()],
            "layout": self._plans.setdefault(plan, len(self._plans)),
        }

    def _traits(self, item: str) -> Hashable:
        """A layer that is built otherwise, or that has a fault, is left out of a run."""
        entry = self._items[item]
        return len(self._levels.nodes[item]), str([entry.get(k) for k in ("states", "marks")])

    def _flow(self, pairs: list[tuple[Node, Node]]) -> str:
        path = self._graph.on_gradient_path
        if any(tail.id in path and head.id in path for tail, head in pairs):
            return "flows"
        cuts = [head for tail, head in pairs if head.cut and tail.live]
        return "cut blamed" if any(cut.marks for cut in cuts) else "cut" if cuts else "off"

    def _box(self, level: str, slots: list[Slot]) -> dict[str, Any]:
        entries, side = [self._items[slot.item] for slot in slots], slots[0].side
        first, call = entries[0], self._levels.calls.get(level)
        inside = f"{familiar(self._report, call.module)}." if call else ""
        names = [self._items[slot.via or slot.item]["name"].removeprefix(inside) for slot in slots]
        title, below = numbered(names, limit=1), [first["kind"], entries[-1].get("shape")]
        if side == "idle":
            module = familiar(self._report, self._levels.idle_module(slots[0].item))
            title, below = module.removeprefix(inside), ["not used in this step"]
        elif side:
            title, below = f"{side} {shortened(title, 24)}", below[1:] if side == "from" else []
        elif title.isdigit():  # in a Sequential, the class says more than the index
            title, below = f"{title}: {first['kind']}", below[1:]
        if len(slots) > 1 and not side:
            below.append(f"×{len(slots):,}")
        marks = [] if side in ("from", "to") else first.get("marks", [])
        return {
            "members": [slot.item for slot in slots],
            "side": side,
            "title": shortened(title, _WIDEST),
            "below": " · ".join(each for each in below if each and each != title),
            "banners": [[f"{number} {kind}", severity] for number, kind, severity in marks[:3]],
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
        items = sorted(map(item_of, between.union(lit)))
        if marked:
            blamed = (node for node in marked if wording.same_line(node.location, finding.location))
            selected = item_of(next(blamed, marked[0]))
            return {"lit": items, "level": self._levels.parent[selected], "selected": selected}
        trails = (self._levels.trail(item_of(node))[:-1] for node in held)
        shared = [levels[0] for levels in zip(*trails, strict=False) if len(set(levels)) == 1]
        return {"lit": items, "level": shared[-1] if shared else self._start(), "selected": None}

    def _trained_by(self, loss: LossCurve) -> list[str]:
        """Its parameters, and what reads them on the way to it. Others may pass its gradient on."""
        losses = [node for node in self._graph if node.is_loss]
        ends = [node for node in losses if node.variable == loss.name]
        path = set(self._graph.ancestors(ends or losses, lambda node: node.live))
        readers = [u for n in self._parameters(loss.trains) for u in n.users if u in path]
        return [item_of(node) for node in (*ends, *readers, *self._parameters(loss.trains))]

    def _start(self) -> str:
        """A level that is only a model and a loss says nothing, so the page opens the model."""
        level, nodes = TOP, self._levels.nodes
        while level in self._levels:
            slots = [slot.item for slot in self._levels[level].slots if not slot.side]
            largest = max(slots, key=lambda item: len(nodes[item]), default=level)
            is_most = len(nodes[largest]) > _DOMINANT * len(nodes[level]) > 1
            is_busy = sum(any(node.live for node in nodes[item]) for item in slots) > _SPARSE
            if largest == level or not is_most or is_busy or largest not in self._levels:
                break
            level = largest
        return level


def _size(box: dict[str, Any]) -> tuple[int, int]:
    """In pixels, for the fonts of `graph.css`."""
    texts = [box["title"], *(words for words, _ in box["banners"])]
    width = max(max(map(cell_len, texts)) * 7.8 + 52, len(box["below"]) * 6.2 + 24)
    lines = 1 + bool(box["below"]) + len(box["banners"]) + (len(box["members"]) > 1)
    return 16 * math.ceil(width / 16), 10 + _LINE * lines
