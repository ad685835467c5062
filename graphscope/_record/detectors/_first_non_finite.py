"""Finding, in a graph whose loss is not finite, the operation that began it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._facts.graph import walk
from graphscope._facts.non_finite import NonFiniteOrigin, OriginKind
from graphscope._record.intercept import compat, nodes, norms
from graphscope._record.intercept.compat import Node
from graphscope._record.view import View

_FINITE, _INFINITE, _NAN = range(3)
_WEIGHT, _INSIDE, _RESULT = range(3)


class _Value(NamedTuple):
    """A tensor of the graph, with what it is to which operation."""

    op: Op
    role: int
    norm: norms.DeferredScalar


def saved_results(
    state: View, graph: dict[Op, list[Node]]
) -> list[tuple[Op, norms.DeferredScalar]]:
    """The norms of the modules' results that the graph has saved, for one turn of each loop."""
    turns = {(op.site, op.module): own for op, own in graph.items()}
    saved = (
        (state.op_of_node(node), tensor)
        for own in (turns.values() if state.may_read_slots() else ())
        for user in own
        for tensor in compat.unpacked_tensors(user)
        if tensor.requires_grad and (node := nodes.node_of(tensor)) is not None
    )
    results = [(op, norms.norm(tensor)) for op, tensor in saved if op and op.call]
    return sorted(results, key=lambda pair: pair[0].id)


def first_non_finite(state: View, root: Op, ends: Sequence[Tensor]) -> NonFiniteOrigin | None:
    """Find the first NaN or infinity among the tensors that the graph has saved.

    Those are most of the values that matter, and a healthy step pays nothing for them. `ends` are
    the tensors that `root` stands for. The result is None if no saved tensor can be read, as under
    checkpointing.
    """
    last = {node: end for end in ends if (node := nodes.node_of(end)) is not None}
    key = state.key
    maker = {node: op for node, op, _ in nodes.walk(last, key) if op}
    singular = {
        op.id
        for node, op in maker.items()
        if key in node.metadata and nodes.name_of(node) in operations.SINGULAR_NODES
    }
    found = _read_slots(maker, key) if state.may_read_slots() else ()
    saved = sorted(found, key=lambda each: (each.op.id, each.role))
    if not saved:
        return None
    saved += [
        _Value(maker[node], _RESULT, norms.norm(end)) for node, end in last.items() if node in maker
    ]
    levels: dict[int, int] = {}
    for (op, role, _), size in zip(
        saved, norms.resolve([each.norm for each in saved]), strict=True
    ):
        level = norms.badness(size)
        if role == _WEIGHT and level and not any(levels.values()):
            return NonFiniteOrigin(OriginKind.WEIGHT, op.site, op, level)
        # Inside an operation, a finite value says nothing of its result, and a mask is infinite.
        if (role == _RESULT and size is not None) or (role == _INSIDE and level == _NAN):
            levels[op.id] = max(levels.get(op.id, _FINITE), level)
    levels[root.id] = levels.get(root.id) or _NAN
    ops = {op.id: op for op in maker.values()} | {root.id: root}
    non_finite = [
        op
        for op in _back_to_finite(root, ops, levels)
        if levels.get(op.id, _FINITE) > (op.name in operations.GIVES_LOG_PROBABILITIES)
    ]
    first = min(non_finite, key=lambda op: op.id, default=root)
    # Values that nothing saved lie between it and the last finite ones. One of those may be it.
    between = _back_to_finite(first, ops, levels)
    unknown = [op for op in between if op.id in singular and not _divides_by_a_number(op)]
    if not unknown and levels.get(first.id) == _INFINITE:  # any arithmetic can overflow float16
        unknown = [
            op for op in between if op.dtype == "float16" and op.name not in operations.SELECTS
        ]
    first = max(unknown, key=lambda op: op.id, default=first)
    return NonFiniteOrigin(OriginKind.FORWARD, first.site, first, levels.get(first.id, _FINITE))


def _divides_by_a_number(op: Op) -> bool:
    """Whether it divides by a plain number, such as a count, which can only pass a NaN on."""
    return op.name in operations.DIVIDES and len(op.parents) == 1


def _read_slots(maker: dict[Node, Op], key: object) -> Iterator[_Value]:
    for node, user in maker.items():
        for edge, _ in nodes.pin(node):
            if type(edge) is compat.AccumulateGrad:
                yield _Value(user, _WEIGHT, norms.norm(edge.variable))
        for tensor in compat.unpacked_tensors(node):
            made = nodes.node_of(tensor) if tensor.requires_grad else None
            if made is not None and made in maker:
                role = _RESULT if key in made.metadata else _INSIDE
                yield _Value(maker[made], role, norms.norm(tensor))


def _back_to_finite(start: Op, ops: dict[int, Op], levels: dict[int, int]) -> list[Op]:
    def inputs(op: Op) -> list[Op]:
        return [ops[each] for each in op.parents if each in ops and levels.get(each) != _FINITE]

    return list(walk([start], inputs))
