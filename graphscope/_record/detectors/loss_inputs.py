"""The values and the shapes that go into loss functions."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from graphscope._facts import losses, operations
from graphscope._facts.losses import InputRange, LossCall, LossFacts, NotProbabilities
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, errors, norms, tensors
from graphscope._record.intercept.norms import DeferredScalar
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_SAMPLES = 2  # a head that starts at zero shows its range at the second step
_NOT_MEASURED = operations.TAKES_LOGITS - {"cross_entropy"}  # the graph says enough of these
_CLASSES_LAST = ("kl_div", "ctc_loss")


class LossInputs(Detector):
    """Measures the first inputs of each loss function that is on the graph."""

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
        call.times += 1
        if call.times > _SAMPLES or op.name in _NOT_MEASURED:
            return
        call.log_target = bool(event.invocation.kwargs.get("log_target"))
        measured = event.operands[: 2 if op.name == "kl_div" else 1]
        axis = -1 if op.name in _CLASSES_LAST or measured[0].dim() < 2 else 1

        def note(numbers: Numbers) -> None:
            call.input, call.target = _values(numbers[:4]), _values(numbers[4:])

        self.later([reading for tensor in measured for reading in _measure(tensor, axis)], note)

    @on(events.FirstComputed)
    def first(self, event: events.FirstComputed) -> None:
        """Off the graph, as for a target, an `Op` does not say what shape its plain data had."""
        if event.op and not event.op.leaves and event.op.name in operations.ARITHMETIC:
            self.broadcast(event)

    @on(events.Computed, ["broadcast_tensors"])
    def broadcast(self, event: events.Computed) -> None:
        site = event.invocation.call.site
        shapes = [tensors.shape_of(operand) for operand in event.operands]
        if site.via == "Categorical.log_prob":  # it has put the classes' axis on both
            shapes = [shape[:-1] for shape in shapes]
        for pair in itertools.pairwise(shapes):
            if losses.are_crossed(*pair):
                self._own.crossed[site] = pair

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
