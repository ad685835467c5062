"""Measuring the loss and the gradients once, for all the detectors that go by them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping

from torch import Tensor

from graphscope._facts.chain import Loss
from graphscope._facts.flow import LeafSet, union
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.events import Backward, Moment, Update
from graphscope._record.intercept import compat, norms
from graphscope._record.intercept.norms import DeferredScalar
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State


class GradMeter:
    """`Backwards` and `Updates` call it. Its events come when the numbers do, in their order.

    A gradient is measured where the update uses it. Only one that no optimizer is known to
    apply is measured as it arrives too.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._read: dict[Leaf, DeferredScalar] = {}  # as the program read them, to update by hand
        self._loss: Loss | None = None
        self.may_wait = True  # for the device before a backward: the step itself does not

    def loss(self, this: Backward) -> None:
        state, self._loss = self._state, this.loss
        self._read.clear()
        value = norms.number(this.outputs[0]) if len(this.outputs) == 1 else None
        scale = state.grads.scale if this.loss.scaled else 1.0
        state.scalars.later([value, scale], functools.partial(self._loss_came, this.loss))
        state.scalars.before_backward(may_wait=self.may_wait)

    def _loss_came(self, loss: Loss, numbers: Numbers) -> None:
        value, scale = numbers
        loss.scale = scale or 1.0
        loss.value = None if value is None else value / loss.scale
        self._state.bus.emit(events.LossMeasured(loss))

    def arrived(self, arrivals: list[tuple[Leaf, DeferredScalar]], *, accumulates: bool) -> None:
        moment = Moment.ARRIVED if accumulates else Moment.RETURNED
        self._emit(moment, {leaf: norm for leaf, norm in arrivals if not leaf.is_applied})

    def read(self, leaf: Leaf, gradient: Tensor) -> None:
        if leaf not in self._read:
            self._read[leaf] = norms.norm(gradient)

    def changed(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves if self._read else ():
            self._read.pop(leaf, None)

    def is_skipped(self, update: Update) -> bool:
        """A scaler leaves that to a fused optimizer. Asking is this step's wait for the device."""
        found = getattr(update.optimizer, "found_inf", None)
        self.may_wait = not isinstance(found, Tensor)
        if not isinstance(found, Tensor):
            return False
        answer: Numbers = []
        self._state.scalars.later([norms.number(found)], answer.extend)
        self._state.scalars.flush()
        return any(answer)

    def applying(self, update: Update) -> None:
        """Before the update, which may change `.grad`; or after one that ran the backward."""
        if update.optimizer is None:
            read = {leaf: self._read[leaf] for _, leaf in update.held if leaf in self._read}
            self._emit(Moment.APPLIED, read)
            return
        old = self._state.facts.grads.ever_filled & ~update.unapplied
        leaves, gradients, missing = [], [], 0
        for parameter, leaf in update.held:
            gradient = parameter.grad
            if gradient is not None and not (old and leaf.bit & old):
                leaves.append(leaf)
                gradients.append(gradient)
            elif parameter.requires_grad:
                missing |= leaf.bit
        scale = getattr(update.optimizer, "grad_scale", None)  # a fused one divides by it
        divisor = norms.number(scale) if isinstance(scale, Tensor) else 1.0
        self._emit(
            Moment.APPLIED, dict(zip(leaves, norms.norms(gradients), strict=True)), missing, divisor
        )

    def passed_over(self, mask: LeafSet) -> None:
        """An update by hand had no gradient for these, which earlier ones have moved."""
        self._emit(Moment.APPLIED, {}, mask)

    def left_over(self) -> None:
        """What is in `.grad` when a report is made, and has not been applied."""
        state = self._state
        known = (p for module, _ in state.modules for p in compat.own_parameters(module).values())
        held = (p for optimizer, _ in state.optimizers for p, _ in state.optimizers.held(optimizer))
        waiting = {
            leaf: parameter.grad
            for parameter in ((*known, *held) if state.grads.unapplied else ())
            if (leaf := state.leaves.find(parameter))
            and leaf.bit & state.grads.unapplied & ~state.grads.scaled
            and parameter.grad is not None
        }
        self._emit(
            Moment.LEFT, dict(zip(waiting, norms.norms(list(waiting.values())), strict=True))
        )

    def _emit(
        self,
        moment: Moment,
        readings: Mapping[Leaf, DeferredScalar],
        missing: LeafSet = 0,
        divisor: DeferredScalar = 1.0,
    ) -> None:
        if not (readings or missing):
            return
        clock = self._state.clock
        step = clock.step if moment is Moment.APPLIED else clock.step_or_pass
        event = events.GradientsMeasured(moment, step, clock.tick(), {}, missing, self._loss)
        came = functools.partial(self._came, event, list(readings))
        self._state.scalars.later([*readings.values(), divisor], came)

    def _came(self, event: events.GradientsMeasured, leaves: list[Leaf], numbers: Numbers) -> None:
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
        self._state.bus.emit(event)
