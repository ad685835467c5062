"""Which losses each update applies, and which gradients no update applies."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

from graphscope._facts.chain import GradientFacts, Loss, LossHistory
from graphscope._facts.flow import LeafSet, bits, union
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
    """Follows each backward pass until an update applies its gradients, or they are cleared."""

    doing = "following the gradients to their update"
    writes = (GradientFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(GradientFacts)
        self._history = self.facts.history
        self._waiting: dict[object, LeafSet] = {}  # what each loss has filled since their updates
        self._pending: dict[object, LeafSet] = {}  # what of that is still in `.grad`
        self._applied: dict[object, LeafSet] = {}  # what it has ever had applied
        self._unlisted: dict[object, LossHistory] = {}
        self._passes: deque[_Pass] = deque(maxlen=_MAX_PASSES)  # whose gradients are in `.grad`

    @on(events.LossMeasured)
    def loss_came(self, event: events.LossMeasured) -> None:
        self._own.last_loss = event.loss.value

    @on(events.GradientsMeasured)
    def gradients_came(self, event: events.GradientsMeasured) -> None:
        """The rows have the gradients that updates apply. These are the others."""
        if event.moment is Moment.APPLIED:
            return
        # What an optimizer passed over has piled up in `.grad`, and is no step's gradient.
        is_piled_up = event.moment is Moment.LEFT and self.facts.clock.updates > 1
        never_applied = {}
        for leaf, norm in event.norms.items():
            gradient = self._history.of[leaf.index].gradient
            if norm is None:
                self._history.unmeasured |= leaf.bit
            elif not (
                is_piled_up or gradient.missing_grad.healthy_updates or gradient.missing_grad.length
            ):
                never_applied[leaf.index] = norm
            if event.moment is not Moment.LEFT:
                gradient.arrived = event.step, norm
        self._history.arrived(event.step, never_applied)

    @on(events.AfterBackward)
    def filled(self, event: events.AfterBackward) -> None:
        """Count a pass against a leaf if this same loss used to be followed by its update."""
        if event.backward is None or not event.backward.is_loss:
            return
        loss = event.backward.loss
        if not self._own.losses:
            curve = self._curve(self._own.passes, loss.lines, loss)
            self.after_device_sync([], lambda _: self._history.backward_ran(curve, loss))
        if not event.backward.accumulates:
            return
        self._passes.append(_Pass(loss, event.filled))
        again = self._waiting.get(loss.lines, 0) & self._applied.get(loss.lines, 0) & event.filled
        self._waiting[loss.lines] = self._waiting.get(loss.lines, 0) | event.filled
        self._pending[loss.lines] = self._pending.get(loss.lines, 0) | event.filled
        for index in bits(again) if again else ():
            self._history.of[index].gradient.unapplied.note(True, loss.step, loss.root.id)

    @on(events.AfterUpdate)
    def applied(self, event: events.AfterUpdate) -> None:
        update = event.update
        self._add_losses(update, update.unapplied)
        self._forget_passes(update.leaves)
        for lines in list(self._waiting):
            if used := self._pending.get(lines, 0) & update.unapplied:
                self._applied[lines] = self._applied.get(lines, 0) | used
            self._end_wait(lines, update.leaves)
        for _, leaf in update.held:
            streak = self._history.of[leaf.index].gradient.unapplied
            if not streak.healthy_updates:  # the first update shows how many passes it accumulates
                streak.longest = leaf.backwards - 1
            if streak.length or not streak.healthy_updates:
                streak.note(False, 0, 0)

    def _add_losses(self, update: events.Update, leaves: LeafSet) -> None:
        """Put the losses that have filled these leaves' gradients into the update's row."""
        for each in self._passes:
            if trained := each.leaves & leaves:
                if each.history is None:  # a second optimizer does not make it a second loss
                    key = each.loss.lines, update.fact and update.fact.created
                    each.history = self._curve(self._own.losses, key, each.loss)
                    update.row.losses.append((each.history, each.loss))
                each.history.trains |= trained

    def _forget_passes(self, leaves: LeafSet) -> None:
        for each in self._passes:
            each.leaves &= ~leaves
        waiting = [each for each in self._passes if each.leaves & self.facts.grads.held]
        if self.facts.grads.held or not any(each.leaves for each in self._passes):
            self._passes = deque(waiting, _MAX_PASSES)

    @on(events.UnrecordedBackward)
    def unrecorded_backward(self, event: events.UnrecordedBackward) -> None:
        if event.cleared:
            self._forget_passes(event.cleared)
        self._passes.append(_Pass(event.loss, event.filled))

    @on(events.UnrecordedUpdate)
    def unrecorded_update(self, event: events.UnrecordedUpdate) -> None:
        self.applied(events.AfterUpdate(event.update))

    @on(events.UpdateSkipped)
    def skipped(self, event: events.UpdateSkipped) -> None:
        if event.update:
            self._add_losses(event.update, event.leaves)
        self._forget_passes(event.leaves)
        for lines in list(self._waiting):
            self._end_wait(lines, event.leaves)

    def _end_wait(self, lines: object, mask: LeafSet) -> None:
        for table in (self._waiting, self._pending):
            if left := table.pop(lines, 0) & ~mask:
                table[lines] = left

    @on(events.Reporting)
    def reporting(self, event: events.Reporting) -> None:
        self._own.awaiting_update = union(
            mask & self._applied.get(lines, 0) for lines, mask in self._waiting.items()
        )

    @on(events.GradChanged)
    def changed(self, event: events.GradChanged) -> None:
        if not event.unused:
            return
        for index in bits(event.unused):
            self._history.of[index].gradient.changed_at = event.site
        self._forget_passes(event.unused & ~self.state.grads.unapplied)
        for lines in self._pending:
            self._pending[lines] &= self.state.grads.unapplied

    def _curve(self, table: dict[object, LossHistory], key: object, loss: Loss) -> LossHistory:
        """The losses past the limit share a curve, which is only a part of each step's total."""
        if key not in table and len(table) >= _MAX_LOSSES:
            table, key = self._unlisted, None
        curve = table.get(key) or table.setdefault(key, LossHistory(loss.root))
        curve.root = loss.root
        return curve
