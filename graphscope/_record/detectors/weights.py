"""What the history does not show of an update: whether it lasts, and how many elements it moves."""

from __future__ import annotations

import math

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from graphscope._facts.chain import NonFiniteUpdate, Scheduler, WeightFacts
from graphscope._facts.flow import LeafSet, union
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Update
from graphscope._record.intercept import compat, norms, samples
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State


class Weights(Detector):
    """Notes updates that are undone, that are rounded away, or that make a weight NaN."""

    doing = "measuring an update"
    writes = (WeightFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(WeightFacts)
        self._history = self.facts.history
        self._written: LeafSet = 0  # since their update, with no backward pass between
        self._usually_written: LeafSet = 0  # the same, as of their latest recorded update
        self._earlier: dict[Leaf, Tensor] = {}  # the samples before the last update

    @on(events.Written)
    def written(self, event: events.Written) -> None:
        if event.leaf in self._earlier and not event.is_update:
            self._history.of[event.leaf.index].movement.written_at = event.site
            clock = self.state.clock
            # An inner loop differentiates through its new weights before it puts the old ones back.
            if not event.leaf.waiting and clock.last_backward < clock.last_update:
                self._written |= event.leaf.bit

    @on(events.AfterUpdate)
    def after(self, event: events.AfterUpdate) -> None:
        update = event.update
        self._usually_written = self._usually_written & ~update.leaves | self._written
        with compat.no_dispatch():
            for sample in update.samples.values():
                if sample.parameter.requires_grad or not update.optimizer:
                    self._compare_with_earlier(sample)
                    if sample.before.dtype.itemsize < 4:
                        self._count_elements(sample)
        self._own.initial_rate = _initial_rate(update) or self._own.initial_rate

    @on(events.UnrecordedUpdate)
    def unrecorded(self, event: events.UnrecordedUpdate) -> None:
        """No write is seen in such a step, so the leaves are those of the last recorded one."""
        if self._usually_written:
            self._written = self._usually_written
            with compat.no_dispatch():
                for sample in event.update.samples.values():
                    self._compare_with_earlier(sample)

    def _compare_with_earlier(self, sample: events.WeightSample) -> None:
        """An update that something puts back has moved nothing."""
        leaf, now, step = sample.leaf, sample.before, self.facts.clock.iterations
        earlier = samples.spread_like(self._earlier.get(leaf), now) if self._written else None
        self._earlier[leaf] = now
        streak = self._history.of[leaf.index].movement.undone
        if leaf.bit & self._written and earlier is not None:
            self.after_device_sync(
                [norms.norm(now - earlier)], lambda n: streak.note(n[0] == 0, step, 0)
            )
        elif streak.length:
            self.after_device_sync([], lambda _: streak.note(False, 0, 0))
        self._written &= ~leaf.bit

    def _count_elements(self, sample: events.WeightSample) -> None:
        """In half precision most of a weight can stand still, while its smallest elements move."""
        movement = self._history.of[sample.leaf.index].movement
        movement.half, movement.elements = True, sample.parameter.numel()
        due = samples.spread_like(sample.parameter.grad, sample.before)
        if due is not None and sample.after is not None:

            def add(numbers: Numbers) -> None:
                movement.elements_due += numbers[0] or 0
                movement.elements_moved += numbers[1] or 0

            counted = due, sample.after != sample.before
            self.after_device_sync(
                [norms.number(each.count_nonzero().float()) for each in counted], add
            )

    @on(events.RowAdded)
    def row_added(self, event: events.RowAdded) -> None:
        row = event.row
        broken = union(
            1 << index
            for index, change in row.changes.items()
            if not math.isfinite(change.step) and math.isfinite(change.size)
        )
        if broken and self._own.non_finite is None:
            self._own.non_finite = NonFiniteUpdate(row.site, row.step, broken)

    @on(events.VariablesScanned)
    def variables_scanned(self, event: events.VariablesScanned) -> None:
        for name, value, seen_at in reversed(event.variables):
            if isinstance(value, LRScheduler) and (
                fact := self.state.optimizer_of(value.optimizer)
            ):
                steps = getattr(value, "last_epoch", 0)
                self._own.schedulers[fact] = Scheduler(type(value).__name__, name, seen_at, steps)

    def release(self) -> None:
        self._earlier.clear()


def _initial_rate(update: Update) -> float | None:
    """A scheduler notes in each group the rate that it found there."""
    rates = (
        group.get("initial_lr")
        for group in (update.optimizer.param_groups if update.optimizer else ())
    )
    return max((rate for rate in rates if isinstance(rate, float)), default=None)
