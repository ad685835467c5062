"""`every=N`: between two samples no operation is intercepted, and only updates are measured."""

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
from graphscope._record.events import Update
from graphscope._record.intercept import compat, norms, patches, samples
from graphscope._record.intercept.mode import Mode
from graphscope._record.observers.grad_meter import GradMeter
from graphscope._record.observers.grad_monitor import GradMonitor
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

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
