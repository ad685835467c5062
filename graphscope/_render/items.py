"""What the page knows of each node and each call: its name, its details and its colours."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from graphscope._facts.history import ParameterState
from graphscope._facts.stats import Stats
from graphscope._render import sheets, wording
from graphscope._render.calls import TOP, item_of
from graphscope._render.levels import Levels
from graphscope._report import outputs
from graphscope._report.graph import Node, Role
from graphscope._report.names import counted, shape_text, size_text
from graphscope._report.report import ParameterRow

_MOST_PARAMETERS = 12
_HISTORY = 40  # points
_AGREEMENT = {
    None: "",
    True: "agrees with the reference",
    False: "matches no value in the reference",
}


class Items(dict[str, dict[str, Any]]):
    """By item, as JSON. What is empty is left out, which keeps the page small."""

    def __init__(self, levels: Levels) -> None:
        self._levels, self._tree = levels, levels.tree
        self._report, self._graph = levels.tree.report, levels.tree.graph
        self._rows = {row.name: row for row in self._report.parameters}
        self._layers = {row.name: row for row in self._report.layers}
        for node in self._graph:
            self._add(item_of(node), self._of_node(node))
        for item in levels.keys() - {TOP}:
            self._add(item, self._of_module(item))
        self[TOP] = {"name": "whole step", "kind": wording.graph_caption(self._graph)}

    def _of_node(self, node: Node) -> dict[str, Any]:
        entry: dict[str, Any] = {
            "name": wording.node_name(self._report, node),
            "kind": node.role.value if node.role in (Role.PARAMETER, Role.LEAF) else node.name,
            "role": node.role.value,
            "at": node.where,
            "inputs": [item_of(each) for each in node.inputs],
            "users": [item_of(each) for each in node.users],
            "leads": node in self._graph.upstream_of_loss,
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
            since = f" since step {row.since:,}" if row.since else ""
            entry["facts"] = {
                "state": row.state.value + since,
                "optimizer": row.optimizer,
                "lr": _figure(row.lr, row.step),
            }
        return entry

    def _of_module(self, item: str) -> dict[str, Any]:
        path, call = self._tree.module(item) or "", self._tree.calls.get(item)
        layer, pieces = self._layers.get(path) if call else None, self._levels[item].pieces
        return {
            "name": wording.module_name(self._report, path),
            "kind": self._graph.modules.get(path, ""),
            "role": "module",
            "at": call and call.where,
            "inputs": [piece.item for piece in pieces if piece.port == "from"],
            "users": [piece.item for piece in pieces if piece.port == "to"],
            "saved": layer and layer.saved,
            "facts": {
                "saves": layer and layer.saved and f"{size_text(layer.saved)} in all calls",
                "cuts inside": "\n".join(wording.cuts(self._graph, self._tree.nodes[item])),
            },
        }

    def _add(self, item: str, entry: dict[str, Any]) -> None:
        tree, findings = self._tree, self._report.findings
        nodes, output = tree.nodes[item], tree.output(item)
        parameters = tree.parameters(nodes)
        rows = [self._rows[each.name] for each in parameters if each.name in self._rows]
        missing = [row for row in rows if row.state is ParameterState.NO_GRADIENT]
        norms = [row.norm for row in rows if row.norm is not None and not row.reason]
        norm, update = math.hypot(*norms) if norms else None, self._update(item, rows)
        step = max((row.step or 0 for row in rows), default=0)
        has_output = item not in tree.unused
        shape = shape_text(output.shape) if has_output and output.shape is not None else ""
        marks = sorted({mark.finding for node in nodes for mark in node.marks})
        losses = [wording.loss_title(self._report, node) for node in nodes if node.is_loss]
        states = {
            "off": not any(node.id in self._graph.on_gradient_path for node in nodes),
            "missing": bool(missing) and not norms,
            "differs": output.agrees is False,
            "loss": bool(losses),
        }
        entry["facts"] = {
            "shape": f"{shape} {output.dtype}".strip() if has_output else "",
            **entry["facts"],
            "value": self._stats(output.value, output),
            "its gradient": self._stats(output.grad, output),
            "reference": _AGREEMENT[output.agrees],
            "parameters": counted(len(rows), "tensor") if len(rows) > 1 else "",
            "no gradient": counted(len(missing), "parameter") if missing else "",
            "gradient norm": _figure(norm, step),
            "update / weight": _figure(update, step),
        }
        measures = {
            "gradient norm": 0 if states["missing"] else norm,
            "update": 0 if states["missing"] else update,
            "saved memory": entry.pop("saved") or None,
            **(_output_measures(output, nodes) if has_output else {}),
        }
        entry |= {
            "shape": shape if shape != "[]" else wording.brief(output.value, ()) or "scalar",
            "parent": tree.parent[item],
            "states": [state for state, holds in states.items() if holds],
            "marks": [[n + 1, findings[n].kind, findings[n].severity.value] for n in marks],
            "losses": list(dict.fromkeys(losses)),
            "notes": [mark.text for mark in output.marks],
            "parameters": [item_of(node) for node in parameters][:_MOST_PARAMETERS],
            "facts": {name: words for name, words in entry["facts"].items() if words},
            "measures": dict(_finite(measures)),
        }
        self[item] = {key: value for key, value in entry.items() if value or key == "at"}

    def _update(self, item: str, rows: list[ParameterRow]) -> float | None:
        """Not the largest update: that of a bias which starts at zero would swamp the weights'."""
        path = self._tree.module(item)
        largest = max(rows, key=lambda row: math.prod(row.shape), default=None)
        whole = largest if path is None else self._layers.get(path)
        return whole.update if whole else None

    def _stats(self, stats: Stats | None, node: Node) -> str:
        words = wording.brief(stats, node.shape)
        if stats and node.shape and stats.non_finite < 1:
            words += f"\nmean {stats.mean:.3g}, norm {stats.norm:.3g}"
        return words + _in_step(self._graph.step) * bool(words)


def _output_measures(output: Node, nodes: list[Node]) -> dict[str, float | None]:
    """A module shows the worst of what is inside it, because its output would hide a dead ReLU."""
    activations = [node for node in nodes if node.name in outputs.ACTIVATIONS]
    values = [node.value for node in nodes if node.value]
    zeros = [node.value.zeros for node in (*activations, output) if node.value]
    return {
        "output size": None if output.shape is None else math.prod(output.shape) or None,
        "output std": output.value.std if output.value and output.shape else None,
        "output's gradient": output.grad.norm if output.grad else None,
        "zeros": max(zeros, default=None),
        "non-finite values": max((each.non_finite for each in values), default=None),
    }


def _finite(measures: dict[str, float | None]) -> Iterator[tuple[str, float]]:
    """JSON has no NaN, and a log scale no zero: the page colours both alike."""
    for name, value in measures.items():
        if value is not None:
            yield name, float(f"{value:.3g}") if math.isfinite(value) else 0


def _figure(value: float | None, step: int | None) -> str:
    return "" if value is None else f"{value:.3g}{_in_step(step)}"


def _in_step(step: int | None) -> str:
    return f" (step {step:,})" if step else ""
