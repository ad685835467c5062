"""`every=N`: which steps are recorded in full, and what is measured of the others."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import Counter
from types import FrameType

import torch
from torch import Tensor

from graphscope._facts.flow import LeafSet, union
from graphscope._facts.training import Leaf, Optimizer
from graphscope._record import events
from graphscope._record.bus import Subscriber
from graphscope._record.events import Update
from graphscope._record.intercept import compat, norms, patches, samples
from graphscope._record.intercept.mode import Mode
from graphscope._record.observers.meters import GradMeter
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

# Noticing, from the cheap measures alone, that something has changed in a run.

_MEMORY = 100  # steps: a leaf that has been well for so long is news again when it is not


class _Symptom:
    """The leaves that have lately shown one. That of an idle expert comes and goes."""

    def __init__(self) -> None:
        self._recent: LeafSet = 0
        self._earlier: LeafSet = 0

    def is_new_in(self, leaves: LeafSet) -> bool:
        new = leaves & ~(self._recent | self._earlier)
        self._recent |= leaves
        return bool(new)

    def age(self) -> None:
        self._recent, self._earlier = 0, self._recent


class GradMonitor:
    """Counts new missing, zero or non-finite gradients, weights that stop, and jumps in size.

    `StepSampler` goes by the count to record in full again, and `Alerts` to look for an error.
    """

    def __init__(self, state: State) -> None:
        self.changes = 0
        self.saw_non_finite = False  # an update has applied a gradient that was not finite
        self._without_gradient: LeafSet = 0  # a usable one, in the latest update
        self._missing, self._zero, self._non_finite, self._still = (_Symptom() for _ in range(4))
        self._aged = 0  # the step
        self._spike: str | None = None
        for topic, handle in (
            (events.GradientsMeasured, self._gradients_came),
            (events.LossMeasured, self._loss_came),
        ):
            state.bus.subscribe([topic], Subscriber(handle, "watching the gradients", ()))

    def _gradients_came(self, event: events.GradientsMeasured) -> None:
        if event.moment is not events.Moment.APPLIED:
            return
        self._without_gradient = event.zero | event.non_finite | event.missing
        self.saw_non_finite |= bool(event.non_finite)
        left = event.left_range
        self.changes += bool(left and left.is_jump and left.step == event.step)
        if self._without_gradient:
            self.changes += (
                self._missing.is_new_in(event.missing)
                | self._zero.is_new_in(event.zero)
                | self._non_finite.is_new_in(event.non_finite)
            )
        if event.step >= self._aged + _MEMORY:
            self._aged = event.step
            for symptom in (self._missing, self._zero, self._non_finite, self._still):
                symptom.age()

    def _loss_came(self, event: events.LossMeasured) -> None:
        loss, left = event.loss, event.loss.left_range
        if norms.badness(loss.value):
            self._spike = f"the loss is {loss.value} in step {loss.step}"
        elif left and left.is_jump and left.step == loss.step:
            self._spike = (
                f"the loss jumped from {left.before:.3g} to {left.value:.3g} in step {loss.step}"
            )

    def take_spike(self) -> str | None:
        """Says, once, that the latest loss has jumped or is not finite."""
        spike, self._spike = self._spike, None
        return spike

    def stood_still(self, leaves: LeafSet) -> None:
        self.changes += self._still.is_new_in(leaves & ~self._without_gradient)


# `every=N`: between two samples no operation is intercepted, and only updates are measured.

IN_FULL = 10  # steps, at the start and after the gradients have changed
_WEIGH_EVERY = 10  # steps of an optimizer: weights that stop moving stay so


class StepSampler:
    """Takes the mode out and puts it back. `Updates` hands it the steps in between.

    It stops and resumes after the same optimizer's step, the last of an iteration, so that what
    is recorded in full always reads as whole iterations.
    """

    def __init__(
        self, state: State, meter: GradMeter, monitor: GradMonitor, mode: Mode, every: int
    ) -> None:
        self.is_on = False
        self._state = state
        self._meter = meter
        self._monitor = monitor
        self._mode = mode
        self._every = every
        self._patches = contextlib.ExitStack()
        self._thread = 0
        self._has_validated = False  # the first validation is recorded, with the steps after it
        self._last: Optimizer | None = None  # after whose step it began
        self._in_full_until = IN_FULL  # the iteration
        self._next_sample = 0  # the update
        self._changes = 0  # the monitor's count, when it last looked
        self._passes = 0  # backward passes since the last update
        self._usual_passes = 1
        self._passes_before = 0  # in the trace, at the last update that was recorded in full
        self._same: LeafSet = 0  # as the time before
        self._steps: Counter[Optimizer] = Counter()
        self._sizes: dict[Leaf, float | None] = {}  # of a sample of each weight

    def stepped_in_full(self, optimizer: Optimizer) -> None:
        state, clock = self._state, self._state.facts.clock
        self._usual_passes = max(self._usual_passes, clock.backwards - self._passes_before)
        self._passes_before = clock.backwards
        self._note_changes()
        is_due = clock.iterations >= self._in_full_until and (clock.updates + 1) % self._every
        if is_due and state.clock.ends_iteration and not clock.overlapped:
            self._begin(optimizer)

    def _note_changes(self) -> None:
        known, self._changes = self._changes, self._monitor.changes
        if known != self._changes:
            self._in_full_until = self._state.facts.clock.iterations + IN_FULL

    def _begin(self, optimizer: Optimizer) -> None:
        state = self._state
        if not self._mode.uninstall():
            return  # a thread that is not followed
        self._next_sample = (state.facts.clock.updates // self._every + 1) * self._every
        self._last, self._thread, self._passes = optimizer, threading.get_ident(), 0
        self._switch(on=True)
        passed = state.guard.guarded("counting a backward", self._backward_ran)
        self._patches.enter_context(patches.watch_backward(ran=passed))
        switched = state.guard.guarded("following train() and eval()", self._mode_switched)
        self._patches.enter_context(patches.watch(torch.nn.Module, "train", switched))
        state.grads.pause()

    def _mode_switched(self, module: torch.nn.Module, mode: bool = True) -> None:
        if module.training and not mode and not self._has_validated:
            self._has_validated = True
            self.wake()

    def wake(self) -> None:
        """The program is doing something other than its loop, such as building a layer."""
        if self.is_on:
            self._in_full_until = self._state.facts.clock.iterations + IN_FULL
            self._resume(0 if self._passes else -1)

    def _resume(self, applied: LeafSet) -> None:
        state = self._state
        if threading.get_ident() != self._thread:
            return
        self.release()
        self._switch(on=False)
        held = (pair for each, _ in state.optimizers for pair in state.optimizers.held(each))
        present = 0
        for parameter, leaf in held:
            state.leaves.entry(parameter).version = compat.version_of(parameter)
            state.leaves.refresh(parameter, leaf)
            present |= leaf.bit * (parameter.grad is not None)
        state.grads.resume(present, applied)
        state.flow.skip_unrecorded()
        self._mode.install()

    def _switch(self, *, on: bool) -> None:
        self.is_on = self._mode.is_idle = self._state.leaves.paused = on

    def _backward_ran(self) -> None:
        """Should the updates stop, as when a scaler skips them all, no step would ever call."""
        self._passes += 1
        self._state.scalars.before_backward(may_wait=self._meter.may_wait)
        if self._passes > 2 * self._usual_passes + 2:
            self.wake()

    def stepped(self, optimizer: torch.optim.Optimizer, frame: FrameType, *, nested: bool) -> None:
        state, clock = self._state, self._state.facts.clock
        fact, held = state.optimizers.fact(optimizer), state.optimizers.held(optimizer)
        mask = filled = 0
        for parameter, leaf in held:
            mask |= (bit := leaf.bit)
            if parameter.grad is not None:
                filled |= bit
        if is_new := fact is None or bool(mask & ~fact.held):
            fact = state.optimizers.register(optimizer, active=True)
        assert fact is not None
        site = state.frames.site(frame).plain
        fact.stepped_at = fact.stepped_at or site
        update = Update(site, mask, held, optimizer, fact, filled)
        if self._meter.is_skipped(update):
            return
        self._passes = 0
        if not nested:
            state.clock.update_begins((fact, site))
        for _, leaf in held:
            if leaf.bit & filled:
                leaf.got_gradient_in(state.clock.step)
        self._meter.applying(update, is_over=True)
        self._steps[fact] += 1
        if not self._steps[fact] % _WEIGH_EVERY:
            self._weigh([(p, leaf) for p, leaf in held if leaf.bit & filled])
        state.grads.unrecorded(filled)
        state.bus.emit(events.UnrecordedUpdate(update))
        state.scalars.after_update()
        counts = state.clock.optimizer_stepped(fact, update.site, nested=nested, unrecorded=True)
        if is_new:
            self._in_full_until = clock.iterations + IN_FULL
        self._note_changes()
        is_due = clock.updates + 1 >= self._next_sample or clock.iterations < self._in_full_until
        if counts and is_due and (is_new or fact is self._last or state.clock.ends_iteration):
            self._resume(mask)

    def _weigh(self, held: list[tuple[Tensor, Leaf]]) -> None:
        with compat.no_dispatch():
            sizes = norms.norms([samples.spread(parameter) for parameter, _ in held])
        leaves = [leaf for _, leaf in held]
        self._state.scalars.later(sizes, functools.partial(self._weighed, leaves))

    def _weighed(self, leaves: list[Leaf], numbers: Numbers) -> None:
        sizes = dict(zip(leaves, numbers, strict=True))
        same = union(leaf.bit for leaf, size in sizes.items() if size == self._sizes.get(leaf))
        self._monitor.stood_still(same & self._same)  # once may be chance
        self._same = self._same & ~union(leaf.bit for leaf in leaves) | same
        self._sizes |= sizes

    def release(self) -> None:
        self._patches.close()
