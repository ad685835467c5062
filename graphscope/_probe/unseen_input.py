"""What is done to a batch before its first trained layer, where no gradient can follow it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator

from graphscope._facts import operations
from graphscope._facts.flow import Op, Shape
from graphscope._facts.graph import OpGraph


def may_mix_samples(graph: OpGraph, entries: Iterable[Op]) -> Iterator[Op]:
    """The operations before these entries that could move values from one sample to another."""

    def is_of_the_batch(op: Op) -> bool:
        """What comes before the batch is stacked or drawn works on samples, or on a data set."""
        rows = {(each.shape or ())[:1] for each in (op, *graph.inputs(op)[:1])}
        draws = op.name in operations.PICKS | operations.SLICES and len(rows) > 1
        return not (op.leaves or draws or op.name in operations.STACKS)

    data = (each for entry in entries for each in graph.inputs(entry) if not each.leaves)
    for op in graph.ancestors(data, is_of_the_batch):
        if op.site and op.sees_data and is_of_the_batch(op) and _may_mix(graph, op):
            yield op


def _may_mix(graph: OpGraph, op: Op) -> bool:
    operand = next(iter(graph.inputs(op)), None)
    if operand is None or not operand.shape or op.shape is None:
        return False
    if op.name in operations.REGROUPS:
        origin = graph.origins(op, operations.REGROUPS)[0]
        return _scrambles(origin.shape or (), op.shape)
    pools_rows = op.name in operations.POOLS and op.shape[:1] != operand.shape[:1]
    return pools_rows or op.name in operations.SEQUENCE_LAYERS | operations.ATTENDS


def _scrambles(before: Shape, after: Shape) -> bool:
    """Whether a reshape changes the first axis, and does more than merge or split axes."""
    borders = [set(itertools.accumulate(each, operator.mul)) - {1} for each in (before, after)]
    return before[:1] != after[:1] and not (borders[0] <= borders[1] or borders[1] <= borders[0])
