"""Autograd's nodes: what is stored on them, and how to walk them safely."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from graphscope._facts import graph as graphs
from graphscope._facts.flow import Op
from graphscope._record.intercept import compat
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.tensors import is_plain

PINNED = "graphscope.next_functions"
_SUFFIX = re.compile(r"Backward\d*$")


def pin(node: Node) -> tuple[tuple[Node, int], ...]:
    """Return the node's edges, and store them on it.

    Once Python has seen a node, freeing it recurses, and a graph 40,000 deep overflows the C
    stack. Edges held in a Python container are freed by the interpreter, which unrolls that.
    """
    edges: tuple[tuple[Node, int], ...] = node.next_functions
    node.metadata[PINNED] = edges
    return edges


def edges(node: Node) -> list[Node]:
    """The nodes that feed this one."""
    return [each for each, _ in pin(node) if each is not None]


def inputs(node: Node) -> list[Node]:
    """The same without those of leaves."""
    return [n for n, _ in pin(node) if n is not None and type(n) is not compat.AccumulateGrad]


def node_of(tensor: Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that was modified where torch forbids it
        base = compat.base_of(tensor)
        return None if base is None else base.grad_fn


def name_of(node: Node) -> str:
    """`Tanh` for `TanhBackward0`."""
    return _SUFFIX.sub("", node.name().rpartition("::")[2])


class Visit(NamedTuple):
    """A node that a walk has come to, and the operation that used its result."""

    node: Node
    op: Op | None  # that made it; a node inside a composite operation inherits it
    consumer: Op | None


def walk(
    roots: Iterable[Node], key: object, enter: Callable[[Op], bool] = lambda op: True
) -> Iterator[Visit]:
    """Visit each node behind the roots once, nearest first."""
    todo = deque(Visit(root, root.metadata.get(key), None) for root in roots)
    seen = {visit.node for visit in todo}
    while todo:
        visit = todo.popleft()
        if visit.op and not enter(visit.op):
            continue
        yield visit
        for node in inputs(visit.node):
            if node not in seen:
                seen.add(node)
                op = node.metadata.get(key, visit.op)
                placed = visit.op is not None and visit.op.site is not None and op is not visit.op
                todo.append(Visit(node, op, visit.op if placed else visit.consumer))


def by_op(roots: Iterable[Node], key: object) -> dict[Op, list[Node]]:
    """Each operation's nodes: `walk` at a third of the cost, which a recurrence would feel."""
    graph: defaultdict[Any, list[Node]] = defaultdict(list)
    todo = [(root, None) for root in roots]
    seen = {None, *(root for root, _ in todo)}
    for node, outer in todo:
        metadata = node.metadata
        op = metadata.get(key, outer)
        graph[op].append(node)
        for edge, _ in metadata.get(PINNED) or pin(node):
            if edge not in seen and type(edge) is not compat.AccumulateGrad:
                seen.add(edge)
                todo.append((edge, op))
    graph.pop(None, None)
    return graph


def own_nodes(last: Node, key: object) -> Iterator[Node]:
    """The nodes of the operation that ended in this one. Call it before that has its Op."""
    return graphs.walk([last], lambda node: [n for n in inputs(node) if key not in n.metadata])


def fitted(gradient: Tensor, node: Node, slot: int) -> Tensor:
    """What the engine does between two nodes: it sums over broadcast axes, and casts."""
    expected = compat.gradients_expected_by(node)[slot]
    if expected.is_nested_tensor or not is_plain(gradient):
        return gradient
    if gradient.shape != tuple(expected.shape):
        gradient = gradient.sum_to_size(expected.shape)
    if gradient.is_complex() and not expected.dtype.is_complex:
        gradient = gradient.real
    return gradient.to(expected.device, expected.dtype)
