"""Finding, in a graph whose loss is not finite, the operation that began it."""

from __future__ import annotations

from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._facts.non_finite import NonFiniteOrigin, Stage
from graphscope._record.events import Backward
from graphscope._record.intercept import compat, nodes, norms
from graphscope._record.state.shared import State

_FINITE, _INFINITE, _NAN = range(3)


def first_non_finite(state: State, backward: Backward) -> NonFiniteOrigin | None:
    """Go by what the graph has saved, which is most values that matter, and costs nothing before.

    None if nothing that it saved can be read, as under checkpointing.
    """
    visits = [visit for visit in nodes.walk(backward.nodes, state.flow.key) if visit.op]
    maker = {node: op for node, op, _ in visits if op}
    singular = {op.id for node, op in maker.items() if nodes.name_of(node) in operations.SINGULAR}
    saved: list[tuple[Op, bool]] = []  # whose value it is, or who uses it if it is a leaf
    readings = []
    for node, user in maker.items() if state.saves.may_read_slots() else ():
        for edge, _ in nodes.pin(node):
            if type(edge) is compat.AccumulateGrad:
                saved.append((user, True))
                readings.append(norms.norm(edge.variable))
        for tensor in compat.unpacked_tensors(node):
            made = nodes.node_of(tensor) if tensor.requires_grad else None
            if made is not None and (op := state.flow.op_of(made)):
                saved.append((op, False))
                readings.append(norms.norm(tensor))
    if not saved:
        return None
    levels: dict[int, int] = {}
    for (op, is_leaf), size in sorted(
        zip(saved, norms.resolve(readings), strict=True),
        key=lambda pair: (pair[0][0].id, not pair[0][1]),
    ):
        level = norms.badness(size)
        if is_leaf and level and not any(levels.values()):
            return NonFiniteOrigin(Stage.WEIGHT, op.site, op)
        if not is_leaf and size is not None:
            levels[op.id] = max(levels.get(op.id, _FINITE), level)
    root = backward.root
    levels[root.id] = _NAN
    ops = {op.id: op for op in maker.values()} | {root.id: root}
    spoilt = [
        op
        for op in _back_to_finite(root, ops, levels)
        if levels.get(op.id, _FINITE) > (op.name in operations.KEEPS_MASK)
    ]
    first = min(spoilt, key=lambda op: op.id)
    # Values that nothing saved lie between it and the last finite ones. One of those may be it.
    unknown = [op for op in _back_to_finite(first, ops, levels) if op.id in singular]
    first = max(unknown, key=lambda op: op.id, default=first)
    return NonFiniteOrigin(Stage.FORWARD, first.site, first)


def _back_to_finite(start: Op, ops: dict[int, Op], levels: dict[int, int]) -> list[Op]:
    found, seen = [start], {start.id}
    for op in found:
        for parent in op.parents:
            if parent in ops and parent not in seen and levels.get(parent) != _FINITE:
                seen.add(parent)
                found.append(ops[parent])
    return found
