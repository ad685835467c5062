"""The first links of the chain: the loss, each leaf's gradient, and whether anything applies it."""

from __future__ import annotations

import math

from graphscope._facts.chain import GradientFacts, Series
from graphscope._facts.flow import LeafSet, bits
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Moment
from graphscope._record.state.shared import State

_MAX_LOSSES = 16  # with a history each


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

    @on(events.LossMeasured)
    def loss_came(self, event: events.LossMeasured) -> None:
        loss, losses = event.loss, self._own.losses
        self._own.last_loss = loss.value
        if loss.value is not None and (loss.lines in losses or len(losses) < _MAX_LOSSES):
            losses.setdefault(loss.lines, Series()).add(loss.step, loss.value)

    @on(events.GradientsMeasured)
    def gradients_came(self, event: events.GradientsMeasured) -> None:
        own, step, time = self._own, event.step, event.time
        applied = event.moment is Moment.APPLIED
        for leaf, norm in event.norms.items():
            gradient = own.of[leaf.index]
            if norm is None:
                own.unmeasured |= leaf.bit
            elif applied or not (gradient.missing_grad.whole or gradient.missing_grad.length):
                gradient.norm = norm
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
        if event.backward is None or not event.backward.accumulates:
            return
        loss = event.backward.loss
        again = self._waiting.get(loss.lines, 0) & self._applied.get(loss.lines, 0) & event.filled
        self._waiting[loss.lines] = self._waiting.get(loss.lines, 0) | event.filled
        self._pending[loss.lines] = self._pending.get(loss.lines, 0) | event.filled
        for index in bits(again) if again else ():
            streak = self._own.of[index].unapplied
            streak.note(True, loss.step, loss.root.id)
            if streak.length > streak.longest + 1:
                self.state.leaves.measure_on_arrival(1 << index)

    @on(events.AfterUpdate)
    def applied(self, event: events.AfterUpdate) -> None:
        update = event.update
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

    @on(events.UnrecordedUpdate)
    def unrecorded(self, event: events.UnrecordedUpdate) -> None:
        if self._waiting:
            self.applied(events.AfterUpdate(event.update))

    @on(events.UpdateSkipped)
    def skipped(self, event: events.UpdateSkipped) -> None:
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
        for lines in self._pending:
            self._pending[lines] &= self.state.grads.unapplied
