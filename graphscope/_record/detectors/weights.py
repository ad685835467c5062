"""What the history does not show of an update: whether it lasts, and how many elements it moves."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from graphscope._facts.chain import NonFiniteUpdate, Scheduler, WeightFacts
from graphscope._facts.flow import LeafSet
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
        self._undone: LeafSet = 0  # their latest update was put back
        self._same_size: LeafSet = 0  # their latest update began at the norm of the one before
        self._sizes: dict[int, float] = {}  # those norms, of the leaves that then moved
        self._earlier: dict[Leaf, Tensor] = {}  # the samples with which the last step began
        self._rewritten: dict[Leaf, Tensor] = {}  # the samples after the writes of `_written`

    @on(events.Written)
    def written(self, event: events.Written) -> None:
        if event.leaf in self._earlier and not event.is_update:
            self._history.of[event.leaf.index].movement.written_at = event.site
            clock = self.state.clock
            # An inner loop differentiates through its new weights before it puts the old ones back.
            if not event.leaf.waiting and clock.last_backward < clock.last_update:
                self._written |= event.leaf.bit
                self._note_values(event.leaf, event.tensor)

    def _note_values(self, leaf: Leaf, tensor: Tensor) -> None:
        """The step begins with these, even if it writes again before its update, as SAM does."""
        self._rewritten.pop(leaf, None)
        with compat.no_dispatch():
            if tensor.shape == leaf.shape and (sample := samples.spread(tensor)) is not None:
                self._rewritten[leaf] = sample.clone()

    @on(events.AfterUpdate)
    def after(self, event: events.AfterUpdate) -> None:
        update = event.update
        trainable = [
            sample
            for sample in update.samples.values()
            if sample.parameter.requires_grad or not update.optimizer
        ]
        self._compare_with_earlier(trainable)
        for sample in trainable:
            if sample.before.itemsize < 4:
                self._count_elements(sample)
        self._own.initial_rate = _initial_rate(update) or self._own.initial_rate

    @on(events.UnrecordedUpdate)
    def unrecorded(self, event: events.UnrecordedUpdate) -> None:
        """No write is seen in such a step, so the suspects are those whose norm has not changed."""
        update = event.update
        self._written = self._same_size & update.leaves
        self._same_size &= ~update.leaves
        self._compare_with_earlier(update.samples.values())

    def _compare_with_earlier(self, taken: Collection[events.WeightSample]) -> None:
        """An update that something puts back has moved nothing."""
        step, suspects = self.facts.clock.iterations, self._written | self._undone
        starts = {each.leaf: self._rewritten.pop(each.leaf, each.before) for each in taken}
        for leaf, now in starts.items() if suspects else ():
            distance = None
            if leaf.bit & self._written:
                with compat.no_dispatch():
                    if (earlier := samples.spread_like(self._earlier.get(leaf), now)) is not None:
                        distance = norms.norm(now - earlier)
            if leaf.bit & suspects:
                self.after_device_sync([distance], functools.partial(self._compared, leaf, step))
            self._written &= ~leaf.bit
        self._earlier |= starts

    def _compared(self, leaf: Leaf, step: int, distance: Numbers) -> None:
        is_undone = distance == [0]
        self._history.of[leaf.index].movement.undone.note(is_undone, step, 0)
        if is_undone:
            self.examine_next_steps()  # only a full step shows the line that writes
        self._undone = self._undone | leaf.bit if is_undone else self._undone & ~leaf.bit

    def _count_elements(self, sample: events.WeightSample) -> None:
        """In half precision most of a weight can stand still, while its smallest elements move."""
        movement = self._history.of[sample.leaf.index].movement
        movement.half, movement.elements = True, sample.parameter.numel()

        def add(numbers: Numbers) -> None:
            movement.elements_due += numbers[0] or 0
            movement.elements_moved += numbers[1] or 0

        with compat.no_dispatch():
            due = samples.spread_like(sample.parameter.grad, sample.before)
            if due is not None and sample.change is not None:
                counts = (each.count_nonzero().float() for each in (due, sample.change))
                self.after_device_sync(list(map(norms.number, counts)), add)

    @on(events.RowAdded)
    def row_added(self, event: events.RowAdded) -> None:
        row, sizes, broken = event.row, self._sizes, 0
        for index, change in row.changes.items():
            if sizes.get(index) == change.size:
                self._same_size |= 1 << index
            sizes[index] = change.size if change.step else math.nan
            if not math.isfinite(change.step) and math.isfinite(change.size):
                broken |= 1 << index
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
        self._rewritten.clear()


def _initial_rate(update: Update) -> float | None:
    """A scheduler notes in each group the rate that it found there."""
    rates = (
        group.get("initial_lr")
        for group in (update.optimizer.param_groups if update.optimizer else ())
    )
    return max((rate for rate in rates if isinstance(rate, float)), default=None)
