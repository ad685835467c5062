"""`every=N`: between two full steps no operation is intercepted, and only the rows are measured."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import Counter
from typing import Any, NamedTuple

import torch

from graphscope._facts.chain import Loss
from graphscope._facts.flow import LeafSet, Op, bits, union
from graphscope._facts.places import Site
from graphscope._facts.training import Optimizer
from graphscope._record import events
from graphscope._record.bus import Subscriber
from graphscope._record.events import Update
from graphscope._record.intercept import compat, norms, patches, tensors
from graphscope._record.intercept.frames import stack
from graphscope._record.intercept.mode import Mode
from graphscope._record.intercept.norms import DeferredScalar
from graphscope._record.observers.meters import GradMeter
from graphscope._record.observers.rows import RowMeter
from graphscope._record.state.shared import State


class _Pass(NamedTuple):
    """A backward pass of a full step, which stands for its like in the steps that are left out."""

    backward: Site
    root: Op
    filled: LeafSet
    is_scaled: bool


class StepSampler:
    """Takes the mode out and puts it back, as the schedule says. `Updates` hands it each step.

    It stops and resumes after the same optimizer's step, the last of an iteration, so that what
    is recorded in full always reads as whole iterations.
    """

    def __init__(self, state: State, meter: GradMeter, rows: RowMeter, mode: Mode) -> None:
        self.is_on = False
        self._state = state
        self._meter = meter
        self._rows = rows
        self._mode = mode
        self._patches = contextlib.ExitStack()
        self._thread = 0
        self._has_validated = False  # the first validation is recorded, with the steps after it
        self._last: Optimizer | None = None  # after whose step it began
        self._stepping: dict[int, Update] = {}  # by the optimizer's id
        self._passes = 0  # backward passes since the last update
        self._waiting: LeafSet = 0  # a gradient has arrived since their last update
        self._arrived: LeafSet = 0  # the same, since the last update of any
        self._running: events.UnrecordedBackward | None = None
        self._usual_passes = 1
        self._passes_before = 0  # in the trace, at the last update that was recorded in full
        self._known_passes: dict[Site, tuple[int, list[_Pass]]] = {}  # each line's, with their step
        self._calls: Counter[Site] = Counter()  # of backward from each line, in this step
        self._scale: DeferredScalar = None  # of a GradScaler, until it unscales the gradients
        self._versions: dict[int, list[int]] = {}  # of each optimizer's weights, after its step
        self._written_between_steps: set[Optimizer | None] = set()
        state.bus.subscribe(
            [events.AfterBackward], Subscriber(self._note_pass, "noting a backward", ())
        )

    def _note_pass(self, event: events.AfterBackward) -> None:
        if (this := event.backward) and this.accumulates:
            line, step = this.site.plain, self._state.clock.step
            if self._known_passes.get(line, (0,))[0] != step:
                self._known_passes[line] = step, []
            known = _Pass(this.site, this.root, event.filled, this.loss.scaled)
            self._known_passes[line][1].append(known)

    def updated(self, optimizer: Optimizer, applied: LeafSet) -> None:
        """The schedule has been told of this update."""
        state, clock = self._state, self._state.facts.clock
        if self.is_on:
            is_last = optimizer is self._last or state.clock.ends_iteration or optimizer.steps <= 1
            if is_last:
                self._calls.clear()
            if is_last and not state.schedule.may_skip:
                self._resume(applied)
            return
        self._usual_passes = max(self._usual_passes, clock.backwards - self._passes_before)
        self._passes_before = clock.backwards
        if state.schedule.may_skip and state.clock.ends_iteration and not clock.overlapped:
            self._begin(optimizer)

    def _begin(self, optimizer: Optimizer) -> None:
        state = self._state
        if not self._mode.uninstall():
            return  # a thread that is not followed
        self._last, self._thread, self._passes = optimizer, threading.get_ident(), 0
        self._waiting = state.grads.unapplied
        self._calls.clear()
        self._versions.clear()
        self._switch(on=True)
        guarded = state.guard.guarded
        wake = guarded("following what the program builds", self.wake)
        for patch in (
            patches.watch_backward(
                guarded("measuring a loss", self._backward_begins),
                guarded("counting a backward", self._backward_ran),
            ),
            patches.watch(torch.amp.GradScaler, "scale", guarded("reading a scale", self._scaling)),
            patches.watch(torch.amp.GradScaler, "unscale_", self._unscaling),
            patches.watch(*compat.CLIP_HELPER, guarded("measuring a clip", self._clipping)),
            patches.watch(torch.nn.Parameter, "__deepcopy__", wake),
            patches.watch(torch.optim.Optimizer, "add_param_group", wake),
            patches.watch(torch.nn.Module, "train", guarded("following eval()", self._switched)),
        ):
            self._patches.enter_context(patch)
        state.grads.pause()

    def _switched(self, module: torch.nn.Module, mode: bool = True) -> None:
        if module.training and not mode and not self._has_validated:
            self._has_validated = True
            self.wake()

    def module_called(self, *_: object, **__: object) -> None:
        """A module's `zero_grad` or `requires_grad_`. A new call of one is recorded in full."""
        schedule, was_usual = self._state.schedule, self._state.schedule.may_skip
        schedule.note_call(self._state.frames.site(sys._getframe(1)).plain)
        if was_usual and not schedule.may_skip:
            self.wake()

    def wake(self, *_: object, **__: object) -> None:
        """The program is doing something other than its loop, such as building a layer."""
        if self.is_on:
            self._state.schedule.examine()
            self._resume(0)

    def _resume(self, applied: LeafSet) -> None:
        state = self._state
        if threading.get_ident() != self._thread:
            return
        self.release()
        self._switch(on=False)
        present = 0
        for parameter, leaf in state.optimizers.all_held():
            state.leaves.entry(parameter).version = compat.version_of(parameter)
            if leaf.bit & state.facts.leaves.trainable_now and not parameter.requires_grad:
                leaf.frozen_in = state.clock.step
            state.leaves.refresh(parameter, leaf)
            present |= leaf.bit * (parameter.grad is not None)
        waiting = self._waiting | state.leaves.arrived_while_paused
        state.leaves.arrived_while_paused = 0
        state.grads.resume(present, waiting, applied)
        state.flow.skip_unrecorded()
        self._mode.install()

    def _switch(self, *, on: bool) -> None:
        self.is_on = self._mode.is_idle = self._state.leaves.paused = on

    def _scaling(self, scaler: torch.amp.GradScaler, *_: object, **__: object) -> None:
        scale = compat.scale_of(scaler)
        self._scale = None if scale is None else norms.number(scale)

    def _unscaling(self, *_: object, **__: object) -> None:
        self._scale = None

    def _clipping(self, *_: object, **__: object) -> None:
        if compat.is_clipping(stack(sys._getframe(1))):
            self._meter.clipping(self._scale)

    def _backward_begins(self, outputs: Any) -> None:
        if compat.is_inside_backward():
            return  # that of a reentrant checkpoint
        state, line = self._state, self._state.frames.site(sys._getframe(1)).plain
        if known := self._known_passes.get(line):
            like = known[1][min(self._calls[line], len(known[1]) - 1)]
            loss = Loss(like.backward, like.root, state.clock.step_under_way, like.is_scaled)
            scale = self._scale if like.is_scaled else None
            self._meter.measure_loss(loss, tensors.gather([outputs]), scale, is_loss=True)
            # A scaler, or the program, may have dropped the gradients of the pass before.
            held = state.optimizers.all_held() if self._passes else ()
            cleared = union(leaf.bit for parameter, leaf in held if parameter.grad is None)
            self._running = events.UnrecordedBackward(loss, like.filled & self._unhooked, cleared)
        else:
            state.schedule.examine()
        self._calls[line] += 1

    def _backward_ran(self) -> None:
        state, event, self._running = self._state, self._running, None
        arrived, state.leaves.arrived_while_paused = state.leaves.arrived_while_paused, 0
        self._arrived |= arrived
        self._waiting |= arrived
        if event:
            event.filled |= arrived
            state.clock.note_loss(event.loss.lines, event.filled)
            state.bus.emit(event)
        # Should the updates stop, no step would ever end the steps that are left out.
        self._passes += 1
        if self._passes > 2 * self._usual_passes + 2:
            self.wake()

    @property
    def _unhooked(self) -> LeafSet:
        """The parts of FSDP's flat parameters, whose gradients no tensor hook shows."""
        return union(self._state.facts.leaves.flat.values())

    def before_step(self, update: Update, *, has_closure: bool) -> None:
        self._note_writes(update)
        self._stepping[id(update.optimizer)] = update
        if not has_closure:
            self._measure_gradients(update, is_over=False)
        self._rows.before(update)

    def _measure_gradients(self, update: Update, *, is_over: bool) -> None:
        state, facts = self._state, self._state.facts
        state.clock.update_begins((update.fact, update.site))
        unseen = ~facts.grads.ever_filled | facts.grads.ever_assigned | self._unhooked
        fresh = self._waiting | state.leaves.arrived_while_paused | unseen
        update.unapplied = fresh & union(leaf.bit for p, leaf in update.held if p.grad is not None)
        update.notes[self] = True
        self._meter.applying(update, is_over=is_over)

    def after_step(self, optimizer: torch.optim.Optimizer, *, nested: bool) -> Update | None:
        """Return the update, if it was one of its own."""
        state, update = self._state, self._stepping.pop(id(optimizer), None)
        if update is None:
            return None
        assert update.fact is not None
        if self not in update.notes:
            self._measure_gradients(update, is_over=True)
        self._passes, self._scale = 0, None
        self._note_arrivals(update)
        self._versions[id(optimizer)] = tensors.versions([p for p, _ in update.held])
        update.fact.steps += 1
        update.fact.stepped_at = update.fact.stepped_at or update.site
        state.grads.unrecorded(update.unapplied)
        self._rows.after(update)
        state.bus.emit(events.UnrecordedUpdate(update))
        self._rows.add(update.row)
        state.scalars.after_update()
        counts = state.clock.optimizer_stepped(
            update.fact, update.site, nested=nested, unrecorded=True
        )
        return update if counts else None

    def _note_arrivals(self, update: Update) -> None:
        """A leaf's first gradient may be one that no optimizer applies, so no row would show it."""
        state, facts = self._state, self._state.facts
        arrived = self._arrived | state.leaves.arrived_while_paused
        self._arrived = state.leaves.arrived_while_paused = 0
        self._waiting = (self._waiting | arrived) & ~update.leaves
        for index in bits(arrived | update.unapplied):
            facts.leaves.all[index].got_gradient_in(state.clock.step)
        if new := arrived & ~facts.paths.got_gradient:
            facts.paths.got_gradient |= new
            for index in bits(new & ~facts.leaves.trainable_now):
                facts.leaves.all[index].thawed = state.clock.tick(), None
            facts.leaves.trainable_now |= new
            state.schedule.examine()

    def _note_writes(self, update: Update) -> None:
        """Examine the next steps if the program has begun to write to the weights between steps."""
        before = self._versions.get(id(update.optimizer))
        is_written = bool(before) and before != tensors.versions([p for p, _ in update.held])
        if is_written and update.fact not in self._written_between_steps:
            self._written_between_steps.add(update.fact)
            self._state.schedule.examine()

    def release(self) -> None:
        self._patches.close()
        self._stepping.clear()
