"""Values that leave a reentrant checkpoint by another way than its result."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis, once
from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._facts.graph import OpGraph


class SideExit(NamedTuple):
    """`value` is on the graph in the recompute, but `user` got the copy that has no graph."""

    value: Op
    user: Op


@once
def side_exits(analysis: Analysis) -> list[SideExit]:
    """Those whose user would have sent a gradient back, had there been no checkpoint."""
    found = {each.value.site: each for graph in analysis.graphs for each in _side_exits(graph)}
    return list(found.values())


def _side_exits(graph: OpGraph) -> Iterator[SideExit]:
    for value in graph.by_id.values():
        if value.checkpoint is None or not value.leaves:
            continue
        for user in graph.users(value):
            is_outside = user.checkpoint is not value.checkpoint and user.returns is None
            if is_outside and _leads_to_loss(graph, user):
                yield SideExit(value, user)


def _leads_to_loss(graph: OpGraph, start: Op) -> bool:
    """A detach on the way had no graph to cut, but it shows that no gradient was wanted."""

    def would_pass_gradient(op: Op) -> bool:
        is_float = "float" in op.dtype or "complex" in op.dtype
        return is_float and not (op.leaves or op.gradless or op.name in operations.EXPLICIT_CUTS)

    onward = graph.descendants([start], would_pass_gradient)
    return any(op.leaves and op in graph.upstream for op in onward)
