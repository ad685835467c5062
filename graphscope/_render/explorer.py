"""All that the page's script needs, as JSON: the items, each level's boxes, and their places."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from rich.cells import cell_len

from graphscope._facts.stats import Stats
from graphscope._render import layout, sheets, wording
from graphscope._render.levels import TOP, Levels, Slot, item_of
from graphscope._report.graph import Node, Role
from graphscope._report.names import counted, numbered, printable, shape_text, shortened, size_text
from graphscope._report.report import FROZEN, LossCurve, Report, familiar, variable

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
        self._plans: dict[layout.LayoutRequest, int] = {}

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
        plan = layout.LayoutRequest(tuple(map(_size, boxes)), tuple(joins))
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


# What the page knows of each node and each call: its box's words, its details, its colours.

_MOST_PARAMETERS = 12
_HISTORY = 40  # points


class Items(dict[str, dict[str, Any]]):
    """By item, as JSON. What is empty is left out, which keeps the page small."""

    def __init__(self, report: Report, levels: Levels) -> None:
        self._report, self._graph, self._levels = report, report.graph, levels
        self._rows = {row.name: row for row in report.parameters}
        self._layers = {row.name: row for row in report.layers}
        self._leading = set(self._graph.ancestors(node for node in self._graph if node.is_loss))
        for node in self._graph:
            self._add(item_of(node), node, self._of_node(node))
        for number, output in self._graph.outputs.items():
            self._add(f"c{number}", output, self._of_call(f"c{number}"))
        self[TOP] = {"name": "whole step", "kind": wording.graph_caption(self._graph)}

    def _of_node(self, node: Node) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "name": wording.node_name(self._report, node),
            "kind": node.role.value if node.role in (Role.PARAMETER, Role.LEAF) else node.name,
            "role": "loss" if node.is_loss else node.role.value,
            "at": node.where,
            "inputs": [item_of(each) for each in node.inputs],
            "users": [item_of(each) for each in node.users],
            "leads": node in self._leading,
            "saved": sum(each.size for each in node.saved),
            "facts": {
                "grad_fn": node.grad_fn,
                "cut by": node.cut,
                "saves": "\n".join(wording.saved(node)),
            },
        }
        if row := self._rows.get(node.name) if node.role is Role.PARAMETER else None:
            heights = sheets.spark([row.history], stretches=_HISTORY)
            entry["history"] = [None if math.isnan(each) else round(each, 2) for each in heights]
            ends = dict.fromkeys((*row.history[:1], *row.history[-1:]))
            course = ", ".join(f"{norm:.3g} at step {step:,}" for step, norm in ends)
            entry["course"] = "; ".join(filter(None, (course, row.reason)))
            entry["facts"] = {"optimizer": row.optimizer, "lr": _number(row.lr)}
        return entry

    def _of_call(self, item: str) -> dict[str, Any]:
        call, slots = self._levels.calls[item], self._levels[item].slots
        kind, layer = self._graph.modules.get(call.module, ""), self._layers.get(call.module)
        name = familiar(self._report, call.module) or variable(self._report).removesuffix(".")
        return {
            "name": name or kind,
            "kind": kind,
            "role": "module",
            "at": call.where,
            "inputs": [slot.item for slot in slots if slot.side == "from"],
            "users": [slot.item for slot in slots if slot.side == "to"],
            "saved": layer and layer.saved,
            "facts": {"saves": layer and layer.saved and f"{size_text(layer.saved)} in all calls"},
        }

    def _add(self, item: str, output: Node, entry: dict[str, Any]) -> None:
        nodes, findings = self._levels.nodes[item], self._report.findings
        read = {n.name: n for e in nodes for n in (e, *e.inputs) if n.role is Role.PARAMETER}
        rows = [self._rows[name] for name in read if name in self._rows]
        missing = [row for row in rows if row.reason not in (None, FROZEN)]
        norms = [row.norm for row in rows if row.norm is not None and not row.reason]
        norm = math.hypot(*norms) if norms else None
        # Not the largest update: that of a bias which starts at zero would swamp the weights'.
        call = self._levels.calls.get(item)
        largest = max(rows, key=lambda row: math.prod(row.shape), default=None)
        whole = self._layers.get(call.module) if call else largest
        update = whole.update if whole else None
        shape = "" if output.shape is None else shape_text(output.shape)
        flows = any(node.id in self._graph.on_gradient_path for node in nodes)
        marks = sorted({mark.finding for node in nodes for mark in node.marks})
        agreement = {None: "", True: "has an equal", False: "has no equal"}[output.agrees]
        states = {
            "off": not flows,
            "missing": bool(missing) and not norms,
            "differs": output.agrees is False,
        }
        entry["facts"] = {
            "shape": f"{shape} {output.dtype or ''}".strip(),
            **entry["facts"],
            "value": _stats(output.value, output),
            "its gradient": _stats(output.grad, output),
            "reference": agreement,
            "parameters": counted(len(rows), "tensor") if len(rows) > 1 else "",
            "no gradient": counted(len(missing), "parameter") if missing else "",
            "gradient norm": _number(norm),
            "update": _number(update),
        }
        measures = {
            "gradient norm": 0 if states["missing"] else norm,
            "update": 0 if states["missing"] else update,
            "saved memory": entry.pop("saved") or None,
            "output size": None if output.shape is None else math.prod(output.shape) or None,
            "output std": output.value.std if output.value and output.shape else None,
            "output's gradient": output.grad.norm if output.grad else None,
        }
        entry |= {
            "shape": shape if output.shape != () else wording.brief(output.value, ()) or "scalar",
            "parent": self._levels.parent[item],
            "states": [state for state, holds in states.items() if holds],
            "marks": [[n + 1, findings[n].kind, findings[n].severity.value] for n in marks],
            "notes": [mark.text for mark in output.marks],
            "parameters": [item_of(node) for node in read.values()][:_MOST_PARAMETERS],
            "facts": {name: words for name, words in entry["facts"].items() if words},
            "measures": dict(_finite(measures)),
        }
        self[item] = {k: value for k, value in entry.items() if value or k == "at"}


def _finite(measures: dict[str, float | None]) -> Iterable[tuple[str, float]]:
    """JSON has no NaN, and a log scale no zero: the page colours both alike."""
    for name, value in measures.items():
        if value is not None:
            yield name, float(f"{value:.3g}") if math.isfinite(value) else 0


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _stats(stats: Stats | None, node: Node) -> str:
    words = wording.brief(stats, node.shape)
    if stats and node.shape and stats.non_finite < 1:
        return f"{words}\nmean {stats.mean:.3g}, norm {stats.norm:.3g}"
    return words
