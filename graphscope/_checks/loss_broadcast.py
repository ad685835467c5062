"""On the way to the loss, broadcasting pairs each sample with every other.

## What it finds

Two tensors that differ only by an axis of size 1, such as `[N, 1]` and `[N]`, or `[B, 1, H, W]`
and `[B, H, W]`, whose result has an axis more than was meant and is then summed or averaged. They
may meet in `mse_loss` and its kin, in plain arithmetic, in a target that is computed under
`no_grad`, or in a distribution and its `log_prob`.

## Why it matters

Nothing raises, and the loss falls. But each prediction is compared with all the targets in the
batch, so the best that the model can do is to predict their mean.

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

A pairwise loss is taken as meant if the expression makes the axis itself, as in `a[:, None] - b`;
if both sides are the same tensor; or if the pairs meet a mask or a matrix of their own shape, or
anything that tells the two axes apart. Any other is reported: write the axis where it is used.
"""

from __future__ import annotations

import ast
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.losses import LossGraph, graphs
from graphscope._facts import losses, operations
from graphscope._facts.flow import Op, Shape
from graphscope._facts.losses import LossFacts
from graphscope._report.claims import Claim
from graphscope._report.finding import Severity
from graphscope._report.kinds import Kind
from graphscope._source import files

KIND = Kind("loss-broadcast", rank=64, sign="×")
RESTS_ON = (LossFacts,)

_JOINS = (operations.ARITHMETIC | operations.DISTANCES | {"subtract", "multiply", "kl_div"}) - {
    "sum",
    "mean",
}
_VIEWS = operations.SAME_NUMBERS | {"getitem"}
_ON_EACH = (
    operations.ELEMENTWISE
    | operations.DISTANCES
    | operations.SAME_NUMBERS - {"t", "T", "mT", "transpose"}
)
_LINEAR = operations.SAME_NUMBERS | {"add", "sub", "rsub", "neg", "mean"}
_AVERAGES = {"sum", "mean", "nanmean", "norm", "vector_norm"}


class _Crossing(NamedTuple):
    """The shapes that an operation broadcast against each other."""

    short: Shape
    long: Shape

    @property
    def result(self) -> Shape:
        pairs = itertools.zip_longest(reversed(self.short), reversed(self.long), fillvalue=1)
        return tuple(map(max, pairs))[::-1]


def check(analysis: Analysis) -> Iterator[Claim]:
    for graph in graphs(analysis):
        suspects = {
            op: crossing
            for op in graph.tail
            if (crossing := _crossing(analysis, graph, op)) and not _is_meant(graph, op)
        }
        spread = _spread(graph, suspects)
        lines = set()
        for op, crossing in suspects.items():
            line = op.site and op.site.place
            if line not in lines:  # a loop's turns are alike, and the first speaks for them
                lines.add(line)
                if _is_only_averaged(graph, op, spread) and not _is_harmless(graph, op):
                    yield _claim(analysis, graph, op, crossing)


def _crossing(analysis: Analysis, graph: LossGraph, op: Op) -> _Crossing | None:
    shapes: list[Shape] = []
    if op.site and (op.name == "broadcast_tensors" or (op.name in _JOINS and not op.leaves)):
        shapes = list(analysis.facts.section(LossFacts).crossed.get(op.site, ()))
    elif op.name in _JOINS and graph.is_plain(op):
        known = (*(parent.shape for parent in graph.parents(op)), op.data)
        shapes = [shape for shape in known if shape is not None]
    if len(shapes) == 2 and losses.are_crossed(*shapes):
        return _Crossing(*sorted(shapes, key=len))
    return None


def _is_meant(graph: LossGraph, op: Op) -> bool:
    if op.name in operations.DISTANCES and not op.shape:
        return False  # torch itself warns of it
    parents = graph.parents(op)
    if len(parents) == 2:
        first, second = (set(graph.origins(parent, _VIEWS)) for parent in parents)
        if first & second:
            return True  # each against each other
        long = max(parents, key=lambda parent: len(parent.shape or ()))
        if all(parent.leaves for parent in parents) and _added_axis(graph, long, op):
            return True
    found = files.find(op.site.place) if op.site else None
    return found is not None and any(map(_spells_axis, _operands(found[1])))


def _added_axis(graph: LossGraph, view: Op, user: Op) -> bool:
    """Whether the function that broadcasts the value has itself given it another axis."""
    if not (view.name in _VIEWS and view.site and user.site):
        return False
    here, there = view.site.place, user.site.place
    grew = any(len(each.shape or ()) < len(view.shape or ()) for each in graph.parents(view))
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


def _spread(graph: LossGraph, suspects: dict[Op, _Crossing]) -> set[Op]:
    """The values that owe their shape to a suspect."""
    spread = set(suspects)
    for op in graph.tail:
        if not spread.isdisjoint(graph.parents(op)):
            spread.add(op)
    return spread


def _is_only_averaged(graph: LossGraph, start: Op, spread: set[Op]) -> bool:
    """Whether nothing on its way to the loss shows that the pairs are wanted."""
    todo, seen = [start], {start}
    for op in todo:
        size = _size(op.shape)
        for user in graph.users.get(op, ()) if size > 1 else ():
            others = [each.shape for each in graph.parents(user) if each not in spread]
            if _in_distribution(user) or user.name in _AVERAGES:
                pass
            elif size < _size(start.shape) and not _in_distribution(start):
                if user.name not in operations.ARITHMETIC | operations.SELECTS:
                    return False  # as the logarithm of a sum over the pairs
            elif user.name not in _ON_EACH or any(_size(s) >= size for s in (*others, user.data)):
                return False
            elif _size(user.shape) < size and user.name not in operations.DISTANCES:
                return False  # as the nearest of them
            if user not in seen:
                seen.add(user)
                todo.append(user)
    return True


def _is_harmless(graph: LossGraph, start: Op) -> bool:
    """The mean of all the sums `a[i] + b[j]` is that of `a[i] + b[i]`."""
    todo, seen = [start], {start}
    for op in todo:
        operands = (*(parent.shape for parent in graph.parents(op)), op.data)
        scales = op.name in ("mul", "div") and sum(_size(shape) > 1 for shape in operands) == 1
        if not (scales or op.name in _LINEAR):
            return False
        fresh = set(graph.users.get(op, ())) - seen if _size(op.shape) > 1 else set()
        seen |= fresh
        todo += fresh
    return True


def _size(shape: Shape | None) -> int:
    return math.prod(shape or ())


def _claim(analysis: Analysis, graph: LossGraph, op: Op, crossing: _Crossing) -> Claim:
    long, short, result = (str(list(s)) for s in (crossing.long, crossing.short, crossing.result))
    line = op.site.place[:2] if op.site else None
    return Claim(
        KIND,
        Severity.WARNING,
        f"shapes {long} and {short} broadcast to {result} on the way to the loss: "
        "each sample is paired with every other, and the pairs are averaged",
        op.site,
        f"this makes {result}",
        "give both the same shape, with squeeze or unsqueeze",
        [
            (parent.site, f"{list(parent.shape or ())} is made here")
            for parent in graph.parents(op)
            if parent.site and parent.site.place[:2] != line
        ],
        analysis.parameter_names(op.leaves),
        marks=[(op, f"broadcast to {result}")],
    )
