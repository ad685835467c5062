"""The last link of the chain: whether each update moves the weights, and leaves them finite."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from graphscope._facts.chain import Movement, NonFiniteUpdate, Scheduler, WeightFacts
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


@dataclass(slots=True)
class _Sample:
    """Some of one leaf's elements, as they were before an update."""

    parameter: Tensor
    leaf: Leaf
    before: Tensor
    row: Tensor | None  # the index of the row that it is, if it is aimed at the gradient
    view: Tensor | None  # of the same elements, unless they had to be copied

    def take(self) -> Tensor | None:
        if self.row is not None:
            return samples.row(self.parameter, self.row)
        is_in_place = self.view is not None and self.view.data_ptr() == self.parameter.data_ptr()
        return self.view if is_in_place else samples.spread(self.parameter)


class Weights(Detector):
    """Compares a sample of each weight before and after its update."""

    doing = "measuring an update"
    writes = (WeightFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(WeightFacts)
        self._norms: dict[Leaf, float | None] = {}  # of the gradients that were last applied
        self._aimed: LeafSet = 0  # an even sample has missed the elements that have a gradient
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

    @on(events.BeforeUpdate)
    def before(self, event: events.BeforeUpdate) -> None:
        taken = []
        with compat.no_dispatch():
            for parameter, leaf in event.update.held:
                if event.update.optimizer and not parameter.requires_grad:
                    continue
                row = samples.busiest(parameter.grad) if self._aims_at(parameter, leaf) else None
                view = samples.spread(parameter) if row is None else samples.row(parameter, row)
                if view is not None and view.numel():
                    flat = view.view(-1) if view.is_contiguous() else view
                    taken.append(
                        _Sample(
                            parameter,
                            leaf,
                            flat,
                            row,
                            flat if type(parameter) is nn.Parameter else None,
                        )
                    )
            for each, copy in zip(taken, samples.copies([s.before for s in taken]), strict=True):
                each.before = copy
            self._compare_with_earlier(taken)
        event.update.notes[self] = taken

    def _aims_at(self, parameter: Tensor, leaf: Leaf) -> bool:
        """The first time, only at what is likely to need it: it is a pass over the gradient."""
        if leaf.bit & self._aimed:
            return True
        is_table = leaf.module is not None and "Embedding" in leaf.module.class_name
        return is_table and leaf not in self._earlier and parameter.numel() > samples.SIZE

    def _compare_with_earlier(self, taken: list[_Sample]) -> None:
        """An update that something puts back has moved nothing."""
        for each in taken:
            earlier, self._earlier[each.leaf] = self._earlier.get(each.leaf), each.before
            streak = self._own.of[each.leaf.index].undone
            if (
                each.leaf.bit & self._written
                and earlier is not None
                and _alike(earlier, each.before)
            ):
                step = self.facts.clock.iterations
                self.later(
                    [norms.norm(each.before - earlier)],
                    lambda numbers, streak=streak, step=step: streak.note(numbers[0] == 0, step, 0),  # type: ignore[misc]
                )
            elif streak.length:
                self.later([], lambda _, streak=streak: streak.note(False, 0, 0))  # type: ignore[misc]
            self._written &= ~each.leaf.bit

    @on(events.AfterUpdate)
    def after(self, event: events.AfterUpdate) -> None:
        update = event.update
        rates, compared = _rates(update), []
        tensors: list[Tensor] = []
        with compat.no_dispatch():
            again = [(each, each.take()) for each in update.notes.get(self, ())]
            views = [
                (each, now) for each, now in again if now is not None and _alike(now, each.before)
            ]
            afters = samples.copies([now for _, now in views])
            changes = compat.foreach_sub(afters, [s.before for s, _ in views]) if views else ()
            for (each, _), change in zip(views, changes, strict=True):
                sampled, elements = change.numel(), each.parameter.numel()
                whole, scale = (
                    each.row is not None or sampled == elements,
                    math.sqrt(elements / sampled),
                )
                compared.append((each.leaf, rates.get(id(each.parameter)), whole, scale))
                tensors += each.before, change
                if change.dtype.itemsize < 4:
                    self._count_elements(each, change)
            aimed = [each for each, _ in views if each.row is not None]
            self._check_finite([(each.parameter, each.leaf) for each in aimed], update.site)
        self._own.initial_rate = _initial_rate(update) or self._own.initial_rate
        self._unrecorded = None
        step, time = self.state.clock.step, self.state.clock.tick()
        came = functools.partial(self._came, compared, update.site, step, time)
        self.later(norms.norms(tensors), came)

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
            optimizers = self.state.optimizers
            with compat.no_dispatch():
                held = [pair for each, _ in optimizers for pair in optimizers.held(each)]
                self._check_finite(held, self._unrecorded)

    def _check_finite(self, held: list[tuple[Tensor, Leaf]], site: Site) -> None:
        """By an even sample, for the weights whose update was not measured on one."""
        leaves, step = [leaf for _, leaf in held], self.state.clock.step

        def came(sizes: Numbers) -> None:
            bad = union(
                leaf.bit for leaf, size in zip(leaves, sizes, strict=True) if norms.badness(size)
            )
            if bad and self._own.non_finite is None:
                self._own.non_finite = NonFiniteUpdate(site, step, bad)

        if held:
            self.later(norms.norms([samples.spread(parameter) for parameter, _ in held]), came)

    def _count_elements(self, sample: _Sample, change: Tensor) -> None:
        """In half precision most of a weight can stand still, while its smallest elements move."""
        movement, gradient = self._own.of[sample.leaf.index], sample.parameter.grad
        movement.half = True
        due = samples.spread(gradient) if gradient is not None and sample.row is None else None
        if due is not None and due.numel() == change.numel():

            def add(numbers: Numbers) -> None:
                movement.elements_due += numbers[0] or 0
                movement.elements_moved += numbers[1] or 0

            self.later([norms.number(each.count_nonzero().float()) for each in (due, change)], add)

    def _came(
        self,
        compared: list[tuple[Leaf, float | None, bool, float]],
        site: Site,
        step: int,
        time: int,
        numbers: Numbers,
    ) -> None:
        non_finite = 0
        for (leaf, rate, whole, scale), size, change in zip(
            compared, numbers[::2], numbers[1::2], strict=True
        ):
            if size is None or change is None:
                continue
            movement = self._own.of[leaf.index]
            movement.size, movement.step, movement.updated_at = size * scale, change * scale, site
            movement.at, movement.gradient = step, self._norms.get(leaf)
            movement.is_of_one_row = whole and scale > 1
            _note_rate(movement, rate)
            if movement.half and rate:
                asked = rate * max(math.sqrt(math.prod(leaf.shape)), movement.gradient or 0)
                movement.leaps += movement.step > _LEAP * asked and not movement.is_of_one_row
            if math.isfinite(size) and not math.isfinite(change):
                non_finite |= leaf.bit
            if change != 0:
                movement.moved = True
                movement.still.note(False, step, time)
            elif self._norms.get(leaf):
                if whole or rate == 0:
                    movement.still.note(True, step, time)
                else:
                    self._aimed |= leaf.bit
        if non_finite and self._own.non_finite is None:
            self._own.non_finite = NonFiniteUpdate(site, step, non_finite)

    @on(events.VariablesScanned)
    def variables_scanned(self, event: events.VariablesScanned) -> None:
        for name, value, seen_at in reversed(event.variables):
            if isinstance(value, LRScheduler) and (
                fact := self.state.optimizers.fact(value.optimizer)
            ):
                steps = getattr(value, "last_epoch", 0)
                self._own.schedulers[fact] = Scheduler(type(value).__name__, name, seen_at, steps)

    def release(self) -> None:
        self._earlier.clear()


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and first.device == second.device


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


def _note_rate(movement: Movement, rate: float | None) -> None:
    movement.earlier_rate, movement.rate = movement.rate, rate
    if rate and rate > movement.peak_rate:
        movement.peak_rate = rate
