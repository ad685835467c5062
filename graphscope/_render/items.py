"""What the page knows of each node and each call: its box's words, its details, its colours."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from graphscope._facts.stats import Stats
from graphscope._render import sheets, wording
from graphscope._render.levels import TOP, Levels, item_of
from graphscope._report.familiar import familiar, variable
from graphscope._report.graph import Node, Role
from graphscope._report.names import counted, shape_text, size_text
from graphscope._report.report import Report
from graphscope._report.rows import FROZEN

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
