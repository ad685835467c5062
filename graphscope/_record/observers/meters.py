"""Measuring the loss and the gradients once, for all the detectors that go by them."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import Tensor

from graphscope._facts import gaps
from graphscope._facts.chain import Loss, Range
from graphscope._facts.flow import LeafSet, union
from graphscope._facts.history import Row
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.events import Backward, Moment, Update
from graphscope._record.intercept import compat, norms
from graphscope._record.intercept.norms import DeferredScalar
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_FIRST_PASSES = 16  # backward passes that count as the first step, in a loop that has no update


class GradMeter:
    """`Backwards` and `Updates` call it. Its events come when the numbers do, in their order.

    A gradient is measured where the update uses it. Only one that no optimizer is known to
    apply is measured as it arrives too.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._read: dict[Leaf, DeferredScalar] = {}  # as the program read them, to update by hand
        self._unclipped: dict[Leaf, DeferredScalar] | None = None  # since the last backward
        self._unclipped_scale: DeferredScalar = 1.0
        self._loss: Loss | None = None
        self._zero: LeafSet = 0  # when they were last applied
        self._ranges: defaultdict[object, Range] = defaultdict(Range)
        self.may_wait = True  # for the device before a backward: the step itself does not

    def loss(self, this: Backward) -> None:
        scale = self._state.grads.scale if this.loss.scaled else 1.0
        self.measure_loss(this.loss, this.outputs, scale, is_loss=this.is_loss)

    def measure_loss(
        self, loss: Loss, outputs: list[Tensor], scale: DeferredScalar, *, is_loss: bool
    ) -> None:
        state, self._loss, self._unclipped = self._state, loss, None
        self._read.clear()
        state.schedule.note_call(loss.backward)
        state.scalars.is_capturing = any(map(norms.is_capturing, outputs))
        are_scalars = all(output.numel() == 1 for output in outputs)
        values = [norms.number(each) if are_scalars else norms.norm(each) for each in outputs]
        came = functools.partial(self._loss_came, loss, are_scalars, is_loss)
        state.scalars.later([*values, scale], came)
        state.scalars.before_backward(may_wait=self.may_wait)

    def _loss_came(self, loss: Loss, are_scalars: bool, is_loss: bool, numbers: Numbers) -> None:
        """Several scalars count as their sum. Of a larger tensor only a NaN means anything."""
        loss.scale = numbers.pop() or 1.0
        total = None if None in numbers else sum(filter(None, numbers), 0.0) / loss.scale
        loss.value = total if are_scalars or (total and math.isnan(total)) else None
        if loss.value is not None and is_loss:
            usual = self._ranges[loss.lines]
            # One line may compute several losses in each step, as for tasks of different scales.
            if not self._state.facts.clock.updates and loss.step <= _FIRST_PASSES:
                usual.include(loss.value)
            usual.add(loss.step, loss.value)
            loss.left_range = usual.left
        self._state.bus.emit(events.LossMeasured(loss))

    def arrived(self, arrivals: list[tuple[Leaf, DeferredScalar]], *, accumulates: bool) -> None:
        moment = Moment.ARRIVED if accumulates else Moment.RETURNED
        self._emit(moment, {leaf: norm for leaf, norm in arrivals if not leaf.is_applied})
        for leaf, _ in arrivals:
            if leaf.waiting > leaf.most_waiting + 2:  # its updates have stopped
                leaf.is_applied = False

    def read(self, leaf: Leaf, gradient: Tensor) -> None:
        if leaf not in self._read:
            (self._read[leaf],) = self._norms([leaf], [gradient]).values()

    def _norms(self, leaves: list[Leaf], gradients: list[Tensor]) -> dict[Leaf, DeferredScalar]:
        if self._state.bus.wants(events.GradientSeen):
            for leaf, gradient in zip(leaves, gradients, strict=True):
                self._state.bus.emit(events.GradientSeen(leaf, gradient))
        return dict(zip(leaves, norms.norms(gradients), strict=True))

    def clipping(self, scale: DeferredScalar = 1.0) -> None:
        """A clip is about to change the gradients, so this is the last chance to see their size.

        `scale` is a loss scaler's factor in them, for a step whose calls are not intercepted.
        """
        if self._unclipped is None:
            state = self._state
            filled = {leaf: p.grad for p, leaf in self._parameters() if p.grad is not None}
            self._unclipped = dict(zip(filled, norms.norms(list(filled.values())), strict=True))
            self._unclipped_scale = state.grads.scale if state.grads.scaled else scale

    def _parameters(self, *, all_known: bool = False) -> list[tuple[Tensor, Leaf]]:
        """Those that the optimizers hold. With none, the program updates its modules by hand."""
        state = self._state
        found = state.optimizers.all_held()
        if all_known or not found:
            known = (p for m, _ in state.modules for p in compat.own_parameters(m).values())
            found += [(p, leaf) for p in known if (leaf := state.leaves.find(p))]
        return found

    def changed(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves if self._read else ():
            self._read.pop(leaf, None)

    def is_skipped(self, update: Update) -> bool:
        """Whether a fused optimizer will skip this step. Reading `found_inf` is its one sync."""
        found = getattr(update.optimizer, "found_inf", None)
        self.may_wait = not isinstance(found, Tensor)
        if not isinstance(found, Tensor):
            return False
        answer: Numbers = []
        self._state.scalars.later([norms.number(found)], answer.extend)
        self._state.scalars.flush()
        return any(answer)

    def applying(self, update: Update, *, is_over: bool = False) -> None:
        """Best before the update, which may change `.grad`."""
        if update.optimizer is None:
            read = {leaf: self._read[leaf] for _, leaf in update.held if leaf in self._read}
            self._emit(Moment.APPLIED, read, update.row)
            return
        old = self._state.facts.grads.ever_filled & ~update.unapplied
        leaves, gradients, row = [], [], update.row
        for parameter, leaf in update.held:
            gradient = parameter.grad
            if gradient is not None and not (old and leaf.bit & old):
                leaves.append(leaf)
                gradients.append(gradient)
            elif parameter.requires_grad:
                row.missing |= leaf.bit
            else:
                row.frozen |= leaf.bit
        # A fused optimizer divides the gradients by this, in place.
        scale = None if is_over else getattr(update.optimizer, "grad_scale", None)
        divisor = norms.number(scale) if isinstance(scale, Tensor) else 1.0
        self._emit(Moment.APPLIED, self._norms(leaves, gradients), row, divisor)

    def left_over(self) -> None:
        """What is in `.grad` when a report is made, and has not been applied."""
        state = self._state
        is_needed = state.grads.unapplied or state.scalars.is_capturing
        parameters = self._parameters(all_known=True) if is_needed else []
        state.scalars.is_capturing = any(norms.is_capturing(p) for p, _ in parameters)
        waiting = {
            leaf: parameter.grad
            for parameter, leaf in parameters
            if leaf.bit & state.grads.unapplied & ~state.grads.scaled and parameter.grad is not None
        }
        self._emit(Moment.LEFT, self._norms(list(waiting), list(waiting.values())))

    def _emit(
        self,
        moment: Moment,
        readings: Mapping[Leaf, DeferredScalar],
        row: Row | None = None,
        divisor: DeferredScalar = 1.0,
    ) -> None:
        missing = row.missing if row else 0
        if not (readings or missing):
            return
        if self._state.scalars.is_capturing:
            self._state.facts.gap(gaps.CAPTURED)
            return
        clock = self._state.clock
        step = clock.step if moment is Moment.APPLIED else clock.step_or_pass
        event = events.GradientsMeasured(moment, step, clock.tick(), {}, missing, self._loss)
        if row and self._unclipped and readings.keys() <= self._unclipped.keys():
            before = [*map(self._unclipped.get, readings), self._unclipped_scale]
            self._state.scalars.later(before, functools.partial(_unclipped_came, row))
        came = functools.partial(self._came, event, list(readings), row)
        self._state.scalars.later([*readings.values(), divisor], came)

    def _came(
        self, event: events.GradientsMeasured, leaves: list[Leaf], row: Row | None, numbers: Numbers
    ) -> None:
        factor = numbers.pop() or 1.0
        if event.loss and event.moment is Moment.ARRIVED:
            factor = event.loss.scale
        if factor != 1:
            numbers = [number and number / factor for number in numbers]
        event.norms.update(zip(leaves, numbers, strict=True))
        if 0 in numbers:
            event.zero = union(leaf.bit for leaf, norm in event.norms.items() if norm == 0)
        if not math.isfinite(sum(filter(None, numbers))):
            event.non_finite = union(
                leaf.bit for leaf, n in event.norms.items() if norms.badness(n)
            )
        if row and leaves:
            row.norms = {leaf.index: norm for leaf, norm in event.norms.items()}
            usual = self._ranges[leaves[0]]
            usual.add(event.step, row.unclipped_norm or math.hypot(*filter(None, numbers)))
            event.left_range = usual.left
            if event.zero or self._zero:
                # New zeros may only have been made after the gradient arrived.
                self._state.leaves.measure_on_arrival(event.zero & ~self._zero)
                self._zero = self._zero & ~union(leaf.bit for leaf in leaves) | event.zero
        self._state.bus.emit(event)


def _unclipped_came(row: Row, numbers: Numbers) -> None:
    scale = numbers.pop() or 1.0
    if None not in numbers:
        row.unclipped_norm = math.hypot(*filter(None, numbers)) / scale
