"""Reading an autograd graph: its paths, its loss terms, and where an earlier window begins."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from graphscope._facts import operations
from graphscope._record.intercept import compat
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.nodes import edges, fitted, name_of

_MAX_TERMS = 16
_JOINS_TERMS = operations.ADDS | operations.STACKS


def paths(roots: Iterable[Node], nodes: list[Node]) -> Counter[int]:
    """How many paths lead to each leaf, by its id. An edit that opens one makes it more."""
    to_node, to_leaf = Counter(roots), Counter[int]()
    for node in nodes:
        for each in edges(node):
            to_node[each] += to_node[node]
        if hasattr(node, "variable"):
            to_leaf[id(node.variable)] += to_node[node]
    return to_leaf


def terms(loss: Tensor, gradient: Tensor) -> list[tuple[GradientEdge, Tensor]]:
    """The addends of a loss, each with the gradient that it gets from above.

    A measured run has no recorder, so this reads autograd's nodes, by the same table of operations.
    """
    found: list[tuple[GradientEdge, Tensor]] = []
    queue = deque([(torch.autograd.graph.get_gradient_edge(loss), gradient)])
    while queue:
        edge, seed = queue.popleft()
        node: Node = edge.node
        name, count = name_of(node).lower(), len(edges(node))
        divisible = name in _JOINS_TERMS or (name in operations.LINEAR and count == 1)
        if not divisible or len(found) + len(queue) + count > _MAX_TERMS:
            found.append((edge, seed))
            continue
        with torch.no_grad():
            passed = node(seed)  # a direct call fires no hook and frees nothing
            parts = passed if isinstance(passed, tuple) else (passed,)
            for (below, number), part in zip(node.next_functions, parts, strict=True):
                if below is not None and part is not None:
                    queue.append((GradientEdge(below, number), fitted(part, below, number)))
    return found


def earlier_window(nodes: list[Node], is_spent: Callable[[Node], bool], since: int) -> set[Node]:
    """The spent nodes, and those that were built on them before the sequence number `since`."""
    earlier = set()
    for node in reversed(nodes):
        old = compat.sequence_number_of(node) < since  # never a leaf's node, which has the highest
        if old and (is_spent(node) or any(each in earlier for each in edges(node))):
            earlier.add(node)
    return earlier
