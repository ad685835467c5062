"""The first links of the chain: the loss, each leaf's gradient, and whether anything applies it."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from graphscope._facts.chain import GradientFacts, Loss, LossHistory
from graphscope._facts.flow import LeafSet, bits
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Moment
from graphscope._record.state.shared import State

_MAX_LOSSES = 16  # with a history each
_MAX_PASSES = 4096  # of one update


@dataclass(slots=True)
class _Pass:
    """One backward, until its gradients have all been applied or cleared."""

    loss: Loss
    leaves: LeafSet
    history: LossHistory | None = None  # to which its value has been added


class Gradients(Detector):
    """Keeps each leaf's norms, and how long it has gone without a gradient or an update."""

    doing = "following the gradients' sizes"
    writes = (GradientFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(GradientFacts)
        self._waiting: dict[object, LeafSet] = {}  # what each loss has filled since their updates
        self._pending: dict[object, LeafSet] = {}  # what of that is still in `.grad`
        self._applied: dict[object, LeafSet] = {}  # what it has ever had applied
        self._passes: deque[_Pass] = deque(maxlen=_MAX_PASSES)  # whose gradients are in `.grad`

    @on(events.LossMeasured)
    def loss_came(self, event: events.LossMeasured) -> None:
        self._own.last_loss = event.loss.value

    @on(events.GradientsMeasured)
    def gradients_came(self, event: events.GradientsMeasured) -> None:
        own, step, time = self._own, event.step, event.time
        applied = event.moment is Moment.APPLIED
        # What an optimizer passed over has piled up in `.grad`, and is no step's gradient.
        is_extra = event.moment is Moment.LEFT and self.facts.clock.updates > 1
        for leaf, norm in event.norms.items():
            gradient = own.of[leaf.index]
            if norm is None:
                own.unmeasured |= leaf.bit
            elif applied or not (
                is_extra or gradient.missing_grad.whole or gradient.missing_grad.length
            ):
                gradient.norm, gradient.step = norm, step
                gradient.history.add(step, norm)
                if gradient.peak < norm < math.inf:
                    gradient.peak = norm
            if applied:
                gradient.missing_grad.note(norm == 0, step, time)
                gradient.zeros = gradient.zeros + 1 if norm == 0 else 0
                if gradient.arrived[0] >= step:
                    gradient.zeroed_later = norm == 0 and bool(gradient.arrived[1])
                    gradient.arrived = 0, None
            elif event.moment is not Moment.LEFT:
                gradient.arrived = step, norm
        for index in bits(event.missing) if event.missing else ():
            own.of[index].missing_grad.note(True, step, time)

    @on(events.AfterBackward)
    def filled(self, event: events.AfterBackward) -> None:
        """Count a pass against a leaf if this same loss used to be followed by its update."""
        if event.backward is None or not event.backward.is_loss:
            return
        loss = event.backward.loss
        if not self._own.losses:
            self._add(self._own.passes, loss.lines, loss, loss.step)
        if not event.backward.accumulates:
            return
        self._passes.append(_Pass(loss, event.filled))
        again = self._waiting.get(loss.lines, 0) & self._applied.get(loss.lines, 0) & event.filled
        self._waiting[loss.lines] = self._waiting.get(loss.lines, 0) | event.filled
        self._pending[loss.lines] = self._pending.get(loss.lines, 0) | event.filled
        for index in bits(again) if again else ():
            self._own.of[index].unapplied.note(True, loss.step, loss.root.id)

    @on(events.AfterUpdate)
    def applied(self, event: events.AfterUpdate) -> None:
        update = event.update
        for each in self._passes:
            if trained := each.leaves & update.unapplied:
                key, step = (
                    (each.loss.lines, update.fact and update.fact.created),
                    self.state.clock.step,
                )
                each.history = each.history or self._add(self._own.losses, key, each.loss, step)
                each.history.trains |= trained
        self._forget_passes(update.leaves)
        for lines in list(self._waiting):
            if used := self._pending.get(lines, 0) & update.unapplied:
                self._applied[lines] = self._applied.get(lines, 0) | used
            self._end_wait(lines, update.leaves)
        for _, leaf in update.held:
            streak = self._own.of[leaf.index].unapplied
            if not streak.whole:  # the first update shows how many passes it accumulates
                streak.longest = leaf.backwards - 1
            if streak.length or not streak.whole:
                streak.note(False, 0, 0)

    def _add(
        self, table: dict[object, LossHistory], key: object, loss: Loss, step: int
    ) -> LossHistory:
        history = table.get(key) or LossHistory(loss.root)
        if len(table) < _MAX_LOSSES:
            table[key] = history
        history.root = loss.root
        self.later([], lambda _: None if loss.value is None else history.add(step, loss.value))
        return history

    def _forget_passes(self, leaves: LeafSet) -> None:
        for each in self._passes:
            each.leaves &= ~leaves
        waiting = [each for each in self._passes if each.leaves & self.facts.grads.held]
        if self.facts.grads.held or not any(each.leaves for each in self._passes):
            self._passes = deque(waiting, _MAX_PASSES)

    @on(events.UnrecordedUpdate)
    def unrecorded(self, event: events.UnrecordedUpdate) -> None:
        if self._waiting:
            self.applied(events.AfterUpdate(event.update))

    @on(events.UpdateSkipped)
    def skipped(self, event: events.UpdateSkipped) -> None:
        self._forget_passes(event.leaves)
        for lines in list(self._waiting):
            self._end_wait(lines, event.leaves)

    def _end_wait(self, lines: object, mask: LeafSet) -> None:
        for table in (self._waiting, self._pending):
            if left := table.pop(lines, 0) & ~mask:
                table[lines] = left

    @on(events.GradChanged)
    def changed(self, event: events.GradChanged) -> None:
        if not event.unused:
            return
        for index in bits(event.unused):
            self._own.of[index].changed_at = event.site
        self._forget_passes(event.unused & ~self.state.grads.unapplied)
        for lines in self._pending:
            self._pending[lines] &= self.state.grads.unapplied
