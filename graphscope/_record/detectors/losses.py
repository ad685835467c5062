"""The inputs and the targets of loss functions."""

from __future__ import annotations

import itertools
from types import EllipsisType

import torch
from torch import Tensor

from graphscope._facts import losses, operations
from graphscope._facts.flow import Op, Shape
from graphscope._facts.losses import (
    ColumnFacts,
    IgnoredTargets,
    InputRange,
    LossCall,
    LossFacts,
    NotProbabilities,
    TargetFacts,
    TargetRows,
)
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, errors, norms, tensors
from graphscope._record.intercept.norms import DeferredScalar
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_NOT_MEASURED = operations.TAKES_LOGITS - {"cross_entropy"}  # the graph says enough of these
_CLASSES_LAST = ("kl_div", "ctc_loss")


class LossInputs(Detector):
    """Measures the inputs of each loss function that is on the graph, in every pass."""

    doing = "measuring the input of a loss"
    writes = (LossFacts, NotProbabilities)
    _refused: NotProbabilities | None = None

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(LossFacts)

    @on(events.Computed, operations.TAKES_LOGITS | operations.TAKES_LOG_PROBABILITIES)
    def computed(self, event: events.Computed) -> None:
        op, source = event.op, event.sources[0]
        if op is None or source is None or not op.leaves:
            return
        call = self._own.calls.setdefault((op.site, source.site), LossCall())
        if op.name in _NOT_MEASURED or not self.is_due(call):
            return
        call.log_target = bool(event.invocation.kwargs.get("log_target"))
        measured = event.operands[: 2 if op.name == "kl_div" else 1]
        axis = -1 if op.name in _CLASSES_LAST or measured[0].dim() < 2 else 1

        def note(numbers: Numbers) -> None:
            call.input, call.target = _values(numbers[:4]), _values(numbers[4:])

        self.after_device_sync(
            [reading for tensor in measured for reading in _measure(tensor, axis)], note
        )

    @on(events.Computed, ["broadcast_tensors"])
    def broadcast(self, event: events.Computed) -> None:
        site = event.invocation.call.site
        shapes = [tensors.shape_of(operand) for operand in event.operands]
        if site.via == "Categorical.log_prob":  # it has put the classes' axis on both
            shapes = [shape[:-1] for shape in shapes]
        for pair in itertools.pairwise(shapes):
            if losses.are_crossed(*pair):
                self._own.crossed[site] = pair

    @on(events.FirstCalled, ["binary_cross_entropy"])
    def called(self, event: events.FirstCalled) -> None:
        """On CUDA a bad input is a device-side assert, after which nothing can be read."""
        scores, source = event.operands[0], event.sources[0]
        if scores.is_cpu or (source and source.name in operations.GIVES_PROBABILITIES):
            return
        low, high = norms.resolve(norms.extremes(scores)) or (None, None)
        if low is not None and high is not None and (low < 0 or high > 1):
            self.report(NotProbabilities(event.invocation.call.site, source), source)

    @on(events.Refused)
    def refused(self, event: events.Refused) -> None:
        if isinstance(event.error, RuntimeError) and errors.NOT_PROBABILITIES in str(event.error):
            self._refused = NotProbabilities(event.site, event.sources[0])

    @on(events.Crashed)
    def crashed(self, event: events.Crashed) -> None:
        if self._refused and errors.NOT_PROBABILITIES in str(event.error):
            self.report(self._refused, self._refused.source)
            self._refused = None


def _measure(tensor: Tensor, classes: int) -> list[DeferredScalar]:
    values = norms.values_of(tensor)
    if values is None or not (values.numel() and values.dim() and values.is_floating_point()):
        return [None] * 4
    with compat.no_dispatch():
        row = values.movedim(classes, -1)[(0,) * (values.dim() - 1)].float()
        numbers = (*torch.aminmax(values), row.sum(), row.exp().sum())
    return [norms.number(each) for each in numbers]


def _values(numbers: Numbers) -> InputRange | None:
    known = [number for number in numbers if number is not None]
    return InputRange(*known) if len(known) == 4 else None


_OFF_ONE = 0.05  # in a sum of probabilities, which half precision and label smoothing blur


class Targets(Detector):
    """Looks at class indices until one counts, and at soft targets in every pass."""

    doing = "measuring the targets of a loss"
    writes = (TargetFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(TargetFacts)

    @on(events.Computed, ["cross_entropy", "nll_loss", "kl_div"])
    def loss(self, event: events.Computed) -> None:
        op, options = event.op, event.invocation.kwargs
        if not (op and op.leaves and len(event.operands) > 1) or options.get("log_target"):
            return
        target = event.operands[1]
        if target.is_floating_point():
            self._soft(op, target, -1 if op.name == "kl_div" else min(1, target.dim() - 1))
        else:
            self._indices(op, target, options.get("ignore_index", -100))

    @on(events.FirstComputed)
    def written_out(self, event: events.FirstComputed) -> None:
        """`target * logits.log_softmax(-1)`."""
        op, pairs = event.op, list(zip(event.operands, event.sources, strict=False))
        if (
            op
            and op.name == "mul"
            and any(s and s.leaves and s.name == "log_softmax" for _, s in pairs)
        ):
            for tensor, _ in pairs:
                if not tensor.requires_grad and tensor.shape == op.shape:
                    self._soft(op, tensor, -1)

    def _indices(self, op: Op, target: Tensor, index: int) -> None:
        ignored = self._own.ignored.setdefault(op.site, IgnoredTargets(op, index))
        values = None if ignored.ended else norms.values_of(target)
        if values is None or not values.numel():
            return

        def came(numbers: Numbers) -> None:
            ignored.ended |= numbers[0] != 0
            ignored.times += not ignored.ended

        with compat.no_dispatch():
            self.after_device_sync([norms.number((values != index).any().float())], came)

    def _soft(self, op: Op, target: Tensor, axis: int) -> None:
        values = norms.values_of(target) if self.is_due(op.site) else None
        if values is None or values.dim() < 2 or not values.numel():
            return
        made = self.state.op_of_tensor(target, op.site) if op.site else None
        made = made or self.state.op_of_data(target)

        def came(numbers: Numbers) -> None:
            lowest, whole, empty, short = (number or 0.0 for number in numbers)
            if lowest >= 0 and whole < 1:
                self._own.rows.setdefault(op.site, TargetRows(op, made, whole, empty, short))

        with compat.no_dispatch():
            sums = values.sum(axis, dtype=torch.float32)
            kinds = (sums - 1).abs() < _OFF_ONE, sums == 0, (sums > 0) & (sums <= 1 - _OFF_ONE)
            readings = [values.min(), *(each.float().mean() for each in kinds)]
            self.after_device_sync([norms.number(each.float()) for each in readings], came)


class Columns(Detector):
    """Follows the integers and slices with which the last axis of a layer's result is indexed."""

    doing = "following the columns of an output"
    writes = (ColumnFacts,)

    @on(events.Computed, ["getitem"])
    def indexed(self, event: events.Computed) -> None:
        layer = event.sources[0]
        if not (event.op and event.op.leaves and layer and layer.name == "linear" and layer.shape):
            return
        taken = self.facts.section(ColumnFacts).taken
        columns = _columns(event.invocation.args[1], layer.shape)
        taken.setdefault((layer.site, layer.module), set()).add(columns)


def _columns(index: object, shape: Shape) -> range:
    """All of them, unless the index says otherwise in plain numbers."""
    every = range(shape[-1])
    if type(index) is not tuple or not all(
        type(each) in (int, slice, EllipsisType) for each in index
    ):
        return every
    if len(index) < len(shape) and Ellipsis not in index:
        return every
    match index[-1]:
        case int(at):
            return every[at:][:1]
        case slice() as part if not any(
            isinstance(n, Tensor) for n in (part.start, part.stop, part.step)
        ):
            return every[part]
    return every
