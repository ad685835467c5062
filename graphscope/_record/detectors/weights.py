"""The last link of the chain: whether each update moves the weights, and leaves them finite."""

from __future__ import annotations

import functools
import itertools
import math

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from graphscope._facts.chain import NonFiniteUpdate, Scheduler, WeightFacts
from graphscope._facts.flow import LeafSet, union
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Moment, Update
from graphscope._record.intercept import compat, norms, samples
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_LEAP = 3  # times the step of Adam or SGD: rounding to the nearest at most doubles one


class Weights(Detector):
    """Keeps each leaf's latest step, and how long it has stood still."""

    doing = "measuring an update"
    writes = (WeightFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(WeightFacts)
        self._norms: dict[Leaf, float | None] = {}  # of the gradients that were last applied
        self._written: LeafSet = 0  # since their update, with no forward pass between
        self._unrecorded: Site | None = None  # the latest update, if `every=` left it out
        self._earlier: dict[Leaf, Tensor] = {}  # the samples before the last update

    @on(events.GradientsMeasured)
    def gradients_came(self, event: events.GradientsMeasured) -> None:
        if event.moment is Moment.APPLIED:
            self._norms.update(event.norms)
            if event.missing:
                self._norms = {k: v for k, v in self._norms.items() if not k.bit & event.missing}

    @on(events.Written)
    def written(self, event: events.Written) -> None:
        if event.leaf in self._earlier and not event.is_update:
            self._own.of[event.leaf.index].written_at = event.site
            last_update = self.state.clock.last_update
            recent = list(itertools.islice(reversed(self.state.log.graph.by_id.values()), 64))
            if not any(op.call and not op.is_data and op.id > last_update for op in recent):
                self._written |= event.leaf.bit

    @on(events.AfterUpdate)
    def after(self, event: events.AfterUpdate) -> None:
        update, clock = event.update, self.state.clock
        rates, trained = _rates(update), {}
        with compat.no_dispatch():
            for leaf, sample in update.samples.items():
                if sample.parameter.requires_grad or not update.optimizer:
                    trained[leaf] = rates.get(id(sample.parameter))
                    self._compare_with_earlier(sample)
                    if sample.before.dtype.itemsize < 4:
                        self._count_elements(sample)
        self._own.initial_rate = _initial_rate(update) or self._own.initial_rate
        self._unrecorded = None
        when = update.site, clock.step, self.state.now()
        self.later([], functools.partial(self._came, update.changes, trained, *when))

    def _compare_with_earlier(self, sample: events.WeightSample) -> None:
        """An update that something puts back has moved nothing."""
        leaf, now, step = sample.leaf, sample.before, self.facts.clock.iterations
        earlier = samples.spread_like(self._earlier.get(leaf), now) if self._written else None
        self._earlier[leaf] = now
        streak = self._own.of[leaf.index].undone
        if leaf.bit & self._written and earlier is not None:
            self.later([norms.norm(now - earlier)], lambda n: streak.note(n[0] == 0, step, 0))
        elif streak.length:
            self.later([], lambda _: streak.note(False, 0, 0))
        self._written &= ~leaf.bit

    @on(events.UnrecordedUpdate)
    def unrecorded(self, event: events.UnrecordedUpdate) -> None:
        """One weight in turn: the model may be gone by the end, when all are looked at."""
        self._unrecorded, held = event.update.site, event.update.held
        with compat.no_dispatch():
            self._check_finite(
                held[self.state.clock.step % max(len(held), 1) :][:1], event.update.site
            )

    @on(events.Finishing)
    def finishing(self, event: events.Finishing) -> None:
        """No gradient follows the last update, to show what that did to the weights."""
        if self._unrecorded:
            with compat.no_dispatch():
                held = [
                    pair for each, _ in self.state.optimizers() for pair in self.state.held_by(each)
                ]
                self._check_finite(held, self._unrecorded)

    def _check_finite(self, held: list[tuple[Tensor, Leaf]], site: Site) -> None:
        """By a sample, for the weights whose update was not measured."""
        leaves, step = [leaf for _, leaf in held], self.state.clock.step

        def came(sizes: Numbers) -> None:
            bad = union(
                leaf.bit for leaf, size in zip(leaves, sizes, strict=True) if norms.badness(size)
            )
            if bad and self._own.non_finite is None:
                self._own.non_finite = NonFiniteUpdate(site, step, bad)

        if held:
            self.later(norms.norms([samples.spread(parameter) for parameter, _ in held]), came)

    def _count_elements(self, sample: events.WeightSample) -> None:
        """In half precision most of a weight can stand still, while its smallest elements move."""
        movement = self._own.of[sample.leaf.index]
        movement.half = True
        due = samples.spread_like(sample.parameter.grad, sample.before)
        if due is not None and sample.after is not None:

            def add(numbers: Numbers) -> None:
                movement.elements_due += numbers[0] or 0
                movement.elements_moved += numbers[1] or 0

            counted = due, sample.after != sample.before
            self.later([norms.number(each.count_nonzero().float()) for each in counted], add)

    def _came(
        self,
        changes: dict[Leaf, events.WeightChange],
        rates: dict[Leaf, float | None],
        site: Site,
        step: int,
        time: int,
        _: Numbers,
    ) -> None:
        non_finite = 0
        for leaf in filter(changes.__contains__, rates):
            movement, rate = self._own.of[leaf.index], rates[leaf]
            size, change, is_sure, movement.is_of_one_row = changes[leaf]
            movement.size, movement.step, movement.updated_at = size, change, site
            movement.at, movement.gradient = step, self._norms.get(leaf)
            movement.earlier_rate, movement.rate = movement.rate, rate
            movement.peak_rate = max(movement.peak_rate, rate or 0)
            if movement.half and rate:
                asked = rate * max(math.sqrt(math.prod(leaf.shape)), movement.gradient or 0)
                movement.leaps += change > _LEAP * asked and not movement.is_of_one_row
            if math.isfinite(size) and not math.isfinite(change):
                non_finite |= leaf.bit
            if change != 0:
                movement.moved = True
                movement.still.note(False, step, time)
            elif movement.gradient and (is_sure or rate == 0):
                movement.still.note(True, step, time)
        if non_finite and self._own.non_finite is None:
            self._own.non_finite = NonFiniteUpdate(site, step, non_finite)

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


def _rates(update: Update) -> dict[int, float]:
    """Each parameter's learning rate, by its `id`, where that can be had without waiting."""
    rates: dict[int, float] = {}
    for group in update.optimizer.param_groups if update.optimizer else ():
        rate = group.get("lr")
        if isinstance(rate, int | float) or (isinstance(rate, torch.Tensor) and rate.is_cpu):
            rates |= dict.fromkeys(map(id, group["params"]), float(rate))
    return rates


def _initial_rate(update: Update) -> float | None:
    """A scheduler notes in each group the rate that it found there."""
    rates = (
        group.get("initial_lr")
        for group in (update.optimizer.param_groups if update.optimizer else ())
    )
    return max((rate for rate in rates if isinstance(rate, float)), default=None)
