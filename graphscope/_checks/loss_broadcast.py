"""On the way to the loss, broadcasting pairs each sample with every other.

## What it finds

This check reports two tensors whose shapes differ only by an axis of size 1, such as `[N, 1]` and
`[N]`, or `[B, 1, H, W]` and `[B, H, W]`, if they are broadcast to a larger shape that is then
summed or averaged. The tensors may meet in a loss function such as `mse_loss`, in plain arithmetic,
in a target that is computed under `no_grad`, or in the `log_prob` of a distribution.

The check also reports a mask or per-sample weight that multiplies a loss which has already been
reduced to its mean. The finding is a warning if the mask then cancels out, through a mean or a
division by its own sum. Otherwise it is a note.

## Why it matters

torch raises no error, and the loss falls. But each prediction is compared with all the targets in
the batch, so the best that the model can do is to predict their mean.

## Broken

```python
model = nn.Linear(4, 1)
prediction, target = model(torch.randn(8, 4)), torch.randn(8)
error = prediction - target  # <-
error.square().mean().backward()
```

## Fixed

```python
model = nn.Linear(4, 1)
prediction, target = model(torch.randn(8, 4)), torch.randn(8)
error = prediction.squeeze(1) - target
error.square().mean().backward()
```

## When it can be wrong

graphscope assumes that a pairwise loss is deliberate if the expression adds the axis itself, as in
`a[:, None] - b`, or if both sides are the same tensor. It assumes the same if the pairs are
combined with a mask or a matrix of their own shape, or with anything else that distinguishes the
two axes. Any other pairwise loss is reported. To avoid that, add the axis in the expression that
uses it.
"""

from __future__ import annotations

import ast
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis
from graphscope._facts import losses, operations
from graphscope._facts.flow import Op, Shape
from graphscope._facts.graph import OpGraph
from graphscope._facts.losses import LossFacts
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._source import files

KIND = Kind("loss-broadcast", rank=64)

_JOINS = (
    (operations.ARITHMETIC - operations.POOLS)
    | operations.DISTANCES
    | operations.named("""
    kl_div dist xlogy gaussian_nll_loss poisson_nll_loss multilabel_soft_margin_loss
    hinge_embedding_loss
""")
)
_VIEWS = operations.SAME_NUMBERS | {"getitem"}
# Operations that broadcast, in addition to those that torch tags as pointwise.
_ON_EACH = (
    operations.DISTANCES
    | operations.named("rdiv log_sigmoid")
    | operations.SAME_NUMBERS - operations.named("t T mT transpose")
)
_LINEAR = operations.SAME_NUMBERS | operations.ADDS | operations.NEGATES | {"mean"}
_AVERAGES = {"sum", "mean", "nanmean", "norm", "linalg_norm", "linalg_vector_norm"}


class _Crossing(NamedTuple):
    """The shapes that an operation broadcast against each other."""

    short: Shape
    long: Shape

    @property
    def result(self) -> Shape:
        pairs = itertools.zip_longest(reversed(self.short), reversed(self.long), fillvalue=1)
        return tuple(map(max, pairs))[::-1]


def check(analysis: Analysis) -> Iterator[Claim]:
    for graph in analysis.graphs:
        yield from (_too_late(analysis, each) for each in _late_weights(graph))
        suspects = {
            op: crossing
            for op in graph.tail
            if (crossing := _crossing(analysis, graph, op)) and not _is_meant(graph, op)
        }
        spread = set(graph.descendants(suspects))  # the values that owe their shape to a suspect
        lines = set()
        for op, crossing in suspects.items():
            line = op.site and op.site.place
            if line not in lines:  # the first iteration of a loop stands for all of them
                lines.add(line)
                if _is_only_averaged(analysis, graph, op, spread) and not _is_harmless(graph, op):
                    yield _claim(analysis, graph, op, crossing)


def _crossing(analysis: Analysis, graph: OpGraph, op: Op) -> _Crossing | None:
    shapes: list[Shape] = []
    if op.site and op.name == "broadcast_tensors":
        shapes = list(analysis.section(LossFacts).crossed.get(op.site, ()))
    elif op.name in _JOINS and not graph.is_layer(op):
        shapes = [parent.shape for parent in graph.inputs(op) if parent.shape is not None]
        shapes = shapes[:2] if op.name in operations.LOSSES else shapes  # the input and the target
    if len(shapes) == 2 and losses.are_crossed(*shapes):
        return _Crossing(*sorted(shapes, key=len))
    return None


def _is_meant(graph: OpGraph, op: Op) -> bool:
    if op.name in operations.DISTANCES and not op.shape:
        return False  # torch itself warns of it
    parents = [each for each in graph.inputs(op) if not each.is_data]
    if len(parents) == 2:
        first, second = (set(graph.origins(parent, _VIEWS)) for parent in parents)
        if first & second:
            return True  # each against each other
        long = max(parents, key=lambda parent: len(parent.shape or ()))
        if all(parent.leaves for parent in parents) and _added_axis(graph, long, op):
            return True
    found = files.find(op.site.place) if op.site else None
    return found is not None and any(map(_spells_axis, _operands(found[1])))


def _added_axis(graph: OpGraph, view: Op, user: Op) -> bool:
    """Whether the function that broadcasts the value has itself given it another axis."""
    if not (view.name in _VIEWS and view.site and user.site):
        return False
    here, there = view.site.place, user.site.place
    grew = any(len(each.shape or ()) < len(view.shape or ()) for each in graph.inputs(view))
    return grew and (here.file, here.function) == (there.file, there.function)


def _operands(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.BinOp(left=left, right=right):
            return [left, right]
        case ast.Call(func=ast.Attribute(attr="sub" | "add" | "mul" | "div", value=owner)):
            return [owner, *node.args]
        case ast.Call() if files.called_name(node) != "log_prob":  # there it is the classic slip
            return node.args
    return []


def _spells_axis(node: ast.expr) -> bool:
    match node:
        case ast.Subscript(slice=ast.Tuple(elts=[_, *rest])):
            return any(ast.unparse(each).rpartition(".")[2] in ("None", "newaxis") for each in rest)
        case ast.Call(func=ast.Attribute(attr="view" | "reshape"), args=[_, *sizes]):
            return "1" in map(ast.unparse, sizes)
    return files.called_name(node) == "unsqueeze"


def _in_distribution(op: Op) -> bool:
    return bool(op.site and op.site.torch_frame and "distributions" in op.site.torch_frame.file)


def _uses_of_pairs(graph: OpGraph, start: Op) -> Iterator[tuple[Op, Op]]:
    """Each non-scalar value on the way to the loss, paired with each operation that uses it."""
    tail = set(graph.tail)
    for op in graph.descendants([start], lambda each: each in tail and _size(each.shape) > 1):
        if op in tail and _size(op.shape) > 1:
            yield from ((op, user) for user in graph.users(op) if user in tail)


def _is_only_averaged(analysis: Analysis, graph: OpGraph, start: Op, spread: set[Op]) -> bool:
    """Whether the pairs are only averaged, so that nothing suggests that they are intended."""
    on_each = _ON_EACH | analysis.facts.flow.pointwise
    for op, user in _uses_of_pairs(graph, start):
        size = _size(op.shape)
        others = [each.shape for each in graph.inputs(user) if each not in spread]
        if _in_distribution(user) or user.name in _AVERAGES:
            continue
        if size < _size(start.shape) and not _in_distribution(start):
            if user.name not in operations.ARITHMETIC | operations.SELECTS:
                return False  # for example, the logarithm of a sum over the pairs
        elif user.name not in on_each or any(_size(shape) >= size for shape in others):
            return False
        elif _size(user.shape) < size and user.name not in operations.DISTANCES:
            return False  # for example, selecting the nearest pair
    return True


def _is_harmless(graph: OpGraph, start: Op) -> bool:
    """Whether broadcasting is harmless: `a[i] + b[j]` and `a[i] + b[i]` have the same mean."""

    def is_linear(op: Op) -> bool:
        tensors = sum(_size(each.shape) > 1 for each in graph.inputs(op))
        return op.name in _LINEAR or (op.name in ("mul", "div") and tensors == 1)

    return is_linear(start) and all(is_linear(user) for _, user in _uses_of_pairs(graph, start))


def _size(shape: Shape | None) -> int:
    return math.prod(shape or ())


def _claim(analysis: Analysis, graph: OpGraph, op: Op, crossing: _Crossing) -> Claim:
    long, short, result = (str(list(s)) for s in (crossing.long, crossing.short, crossing.result))
    line = op.site.place[:2] if op.site else None
    return Claim(
        KIND,
        Severity.WARNING,
        f"shapes {long} and {short} broadcast to {result} on the way to the loss: "
        "each sample is paired with every other, and the pairs are averaged",
        site=op.site,
        label=f"this makes {result}",
        fix="give both the same shape, with squeeze or unsqueeze",
        spans=[
            (parent.site, f"{list(parent.shape or ())} is made here")
            for parent in graph.inputs(op)
            if parent.site and parent.site.place[:2] != line and not parent.is_data
        ],
        parameters=analysis.parameter_names(op.leaves),
        marks=[(op, f"broadcast to {result}")],
    )


def _too_late(analysis: Analysis, late: LateWeights) -> Claim:
    is_function = late.reduction.name in operations.LOSSES
    fix = 'pass reduction="none"' if is_function else "take the mean after the product"
    return Claim(
        KIND,
        Severity.WARNING if late.cancel else Severity.NOTE,
        f"the loss is already a scalar when {analysis.names.value(late.weights, 'a mask')} "
        f"{list(late.weights.shape or ())} multiplies it, so all elements get the same weight",
        site=late.reduction.site,
        label="reduced to a scalar here",
        fix=fix
        if late.cancel
        else f"nothing, if it is meant to weight the whole batch; otherwise {fix}",
        spans=[(late.product.site, "weighted here, too late")],
        parameters=analysis.parameter_names(late.product.leaves),
        marks=[(late.product, "weighted after the mean")],
    )


# A mask or weights for each sample, applied to a loss that is already one number.

_SAME = operations.SAME_NUMBERS


class LateWeights(NamedTuple):
    """`product` multiplies the result of `reduction` by `weights`."""

    reduction: Op
    product: Op
    weights: Op
    cancel: bool  # the product is averaged, or divided by their sum


def _late_weights(graph: OpGraph) -> Iterator[LateWeights]:
    for product in graph.tail:
        operands = sorted(graph.inputs(product), key=lambda each: _size(each.shape))
        if product.name not in operations.MULTIPLIES or len(operands) != 2:
            continue
        number, weights = operands
        (reduction, *_) = graph.origins(number, _SAME | {"neg"})
        is_loss = reduction.name in operations.LOSSES | {"mean"} and _size(reduction.shape) == 1
        if is_loss and number.leaves and not weights.leaves and _size(weights.shape) > 1:
            sizes = itertools.accumulate(graph.inputs(reduction)[0].shape or (), operator.mul)
            targets = (_size(each.shape) for each in graph.inputs(reduction)[1:2])
            if _size(weights.shape) in (*sizes, *targets):
                yield LateWeights(reduction, product, weights, _cancel(graph, product, weights))


def _cancel(graph: OpGraph, product: Op, weights: Op) -> bool:
    def own_count(divisor: Op) -> bool:
        # Look through a clamp or an epsilon, but not through a sum with other batches' counts.
        behind = graph.ancestors(
            [divisor], lambda op: _size(op.shape) == 1 and len(op.parents) == 1
        )
        whole = [op for op in behind if _size(op.shape) > 1]
        return any(graph.origins(op, _SAME) == graph.origins(weights, _SAME) for op in whole)

    for user in graph.users(product):
        quotients = (op for op in graph.users(user) if op.name in operations.DIVIDES)
        if user.name == "mean" or any(own_count(graph.inputs(op)[-1]) for op in quotients):
            return True
    return False
