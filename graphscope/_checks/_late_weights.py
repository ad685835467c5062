"""A mask or weights for each sample, applied to a loss that is already one number."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._facts.graph import OpGraph

_SAME = operations.SAME_NUMBERS


class LateWeights(NamedTuple):
    """`product` multiplies the result of `reduction` by `weights`."""

    reduction: Op
    product: Op
    weights: Op
    cancel: bool  # the product is averaged, or divided by their sum


def late_weights(graph: OpGraph) -> Iterator[LateWeights]:
    for product in graph.tail:
        operands = sorted(graph.inputs(product), key=_size)
        if product.name not in operations.MULTIPLIES or len(operands) != 2:
            continue
        number, weights = operands
        (reduction, *_) = graph.origins(number, _SAME | {"neg"})
        is_loss = reduction.name in operations.LOSSES | {"mean"} and _size(reduction) == 1
        if is_loss and number.leaves and not weights.leaves and _size(weights) > 1:
            sizes = itertools.accumulate(graph.inputs(reduction)[0].shape or (), operator.mul)
            targets = (_size(each) for each in graph.inputs(reduction)[1:2])
            if _size(weights) in (*sizes, *targets):
                yield LateWeights(reduction, product, weights, _cancel(graph, product, weights))


def _cancel(graph: OpGraph, product: Op, weights: Op) -> bool:
    def own_count(divisor: Op) -> bool:
        # Through a clamp or an epsilon, but not through a sum with other batches' counts.
        behind = graph.ancestors([divisor], lambda op: _size(op) == 1 and len(op.parents) == 1)
        whole = [op for op in behind if _size(op) > 1]
        return any(graph.origins(op, _SAME) == graph.origins(weights, _SAME) for op in whole)

    for user in graph.users(product):
        quotients = (op for op in graph.users(user) if op.name in operations.DIVIDES)
        if user.name == "mean" or any(own_count(graph.inputs(op)[-1]) for op in quotients):
            return True
    return False


def _size(op: Op) -> int:
    return math.prod(op.shape or ())
