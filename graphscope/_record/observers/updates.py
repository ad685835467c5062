"""The observer of updates: an optimizer's step, a hand-written one, and a compiled one."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from graphscope._facts import gaps
from graphscope._facts.flow import LeafSet, Op, bits, union
from graphscope._facts.history import Row
from graphscope._facts.incidents import Write
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.events import Update
from graphscope._record.identify import scan_variables
from graphscope._record.intercept import compat, tensors
from graphscope._record.intercept.frames import stack
from graphscope._record.intercept.mode import Mode
from graphscope._record.intercept.operators import Invocation, Observation
from graphscope._record.intercept.variables import local_variables
from graphscope._record.observers.backwards import Backwards
from graphscope._record.observers.meters import GradMeter
from graphscope._record.observers.rows import RowMeter
from graphscope._record.observers.step_sampler import StepSampler
from graphscope._record.state.shared import State

_MAX_SCANS = 8  # each looks at all the variables
_MAX_NESTING = 8  # frames between a step and the step that it calls


class Updates:
    """torch's optimizer hooks call it, and so do the observers of writes and of `zero_grad`."""

    def __init__(
        self,
        state: State,
        backwards: Backwards,
        meter: GradMeter,
        rows: RowMeter,
        mode: Mode,
        counted: Callable[[], None],
    ) -> None:
        """`counted` is called after each whole update, and after each that was skipped."""
        self.sampler: StepSampler | None = None
        self._state = state
        self._backwards = backwards
        self._meter = meter
        self._rows = rows
        self._mode = mode
        self._counted = counted
        self._by_hand: dict[Leaf, Update] = {}  # whose write is under way
        self._open: LeafSet = 0  # written by an update by hand, which may have more leaves to write
        self._ever_by_hand: LeafSet = 0
        self._cleared: LeafSet = 0
        self._scanned: set[Site] = set()
        self._mishaps = 0
        self._called: int | None = None  # the optimizer's id, until the scaler's step returns
        self._stepping: dict[int, tuple[Update, list[int] | None]] = {}  # by the optimizer's id

    def observe_is_leaf(self, invocation: Invocation) -> Observation:
        """An optimizer asks this of each tensor that it is given, which shows it being built."""
        yield
        if invocation.frame.f_code.co_name != "add_param_group":
            return
        optimizer = local_variables(invocation.frame).get("self")
        if isinstance(optimizer, torch.optim.Optimizer):
            state, site = self._state, invocation.call.site.plain
            state.optimizers.built(optimizer, site, state.clock.tick())
            state.bus.emit(events.OptimizerGiven(site, invocation.args[0]))

    def clearing(self, invocation: Invocation, leaf: Leaf | None) -> None:
        """`zero_grad` is looking at this leaf, and may belong to an optimizer not yet seen."""
        if leaf and leaf.bit & self._cleared:
            return
        optimizer = local_variables(invocation.frame).get("self")
        if isinstance(optimizer, torch.optim.Optimizer):
            fact = self._state.optimizers.register(optimizer, active=True)
            fact.cleared = True
            self._cleared |= fact.held

    def zeroing(self, frame: FrameType) -> None:
        """torch's `zero_grad` is about to set each `.grad` to None, which is one event."""
        variables, state = frame.f_locals, self._state  # the snapshot has no tensor in it yet
        optimizer, site, grads = variables["self"], state.frames.site(frame), state.grads
        fact = state.optimizers.fact(optimizer)
        state.schedule.note_call(site, fact)
        if not (variables.get("set_to_none") and self._mode.suspend()):
            return
        held, mask = state.optimizers.held(optimizer), 0
        for parameter, leaf in held:
            if leaf.bit & grads.unapplied & ~grads.stepping:
                self.notice_unseen(parameter, site)
            if parameter.grad is not None:
                mask |= leaf.bit
        if fact is None or not fact.cleared:
            state.optimizers.register(optimizer, active=True).cleared = True
        if mask:
            unused = mask & grads.unapplied
            grads.clear(mask, site, to_none=True)
            self.gradient_changed(site, mask, unused)

    def before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        frame = sys._getframe(1)  # our own, in a variable, would be a cycle that holds the stack
        if any(outer is optimizer for outer in _enclosing_steps(frame)):
            return  # a subclass calling super().step()
        state, update = self._state, self._describe(optimizer, frame)
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        update.is_plain = is_torchs and not (has_closure or compat.has_others_step_hooks(optimizer))
        self._called = id(optimizer)
        if self._meter.is_skipped(update):
            self._stepping[id(optimizer)] = update, None
            return
        if self.sampler and self.sampler.is_on:
            self.sampler.before_step(update, has_closure=has_closure)
            return
        self._stepping[id(optimizer)] = update, tensors.versions([p for p, _ in update.held])
        state.grads.begin_step(update.leaves)
        if len(self._stepping) == 1 and not state.clock.running:
            state.clock.update_begins((update.fact, update.site))
        # A closure, or a hook of the optimizer's own, is still to run, and may change `.grad`.
        if update.unapplied and not (has_closure or compat.has_step_pre_hooks(optimizer)):
            self._measure(update)
        self._begin(update)
        # What torch's own step does is known, and it makes many calls for each parameter.
        if update.is_plain:
            self._mode.suspend()

    def _describe(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> Update:
        state = self._state
        self._backwards.collect_strays()
        record, held = state.optimizers.record(optimizer), state.optimizers.held(optimizer)
        mask = union(leaf.bit for _, leaf in held)
        has_new_leaves = record.fact is None or mask & ~record.fact.held
        if has_new_leaves:
            state.schedule.examine()
        if has_new_leaves or not record.steps:
            state.optimizers.register(optimizer, active=True)
        site, unapplied = state.frames.site(frame).plain, mask & state.grads.unapplied
        state.schedule.note_call(site, record.fact)
        backwards, is_first = state.facts.clock.backwards, not record.steps
        return Update(site, mask, held, optimizer, record.fact, unapplied, backwards, is_first)

    def after_scaler_step(self, scaler: torch.amp.GradScaler, optimizer: object) -> None:
        """A fused optimizer is called even after an overflow, and `before_step` has seen that."""
        was_called, self._called = self._called == id(optimizer), None
        if was_called or not isinstance(optimizer, torch.optim.Optimizer):
            return
        if compat.found_overflow(scaler, optimizer):
            update = self._describe(optimizer, sys._getframe(1))
            self._skip(update.leaves, update)

    def optimizer_reads(self) -> None:
        """The gradients are now as it will use them. Afterwards, its momentum may be in them."""
        for update, versions in self._stepping.values():
            self._state.grads.used_in_step(update.leaves)
            if versions is not None and self not in update.notes:
                update.unapplied |= update.leaves & self._state.grads.unapplied
                if update.unapplied:
                    self._measure(update)

    def _measure(self, update: Update, *, is_over: bool = False) -> None:
        update.notes[self] = True
        self._meter.applying(update, is_over=is_over)

    def after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Judged afterwards: a closure runs its backward inside the step."""
        self._mode.resume()
        frame = sys._getframe(1)
        enclosing = list(_enclosing_steps(frame))
        if any(outer is optimizer for outer in enclosing):
            return
        if id(optimizer) in self._stepping:
            self._stepped(optimizer, frame, nested=bool(enclosing))
        elif self.sampler and self.sampler.is_on:
            update = self.sampler.after_step(optimizer, nested=bool(enclosing))
            self._state.optimizers.record(optimizer).steps += 1
            self._counted()
            if update and update.fact and self._state.guard.active:
                self.sampler.updated(update.fact, update.leaves)

    def _stepped(self, optimizer: torch.optim.Optimizer, frame: FrameType, *, nested: bool) -> None:
        state, (update, versions) = self._state, self._stepping.pop(id(optimizer))
        if versions is None:
            self._skip(update.leaves, update)
            return
        fact = update.fact
        assert fact is not None
        if not nested and not state.clock.running:
            state.clock.update_begins((fact, update.site))  # again, after a closure's backward
        write = Write(update.site, f"{fact.class_name}.step")
        for (parameter, leaf), version in zip(update.held, versions, strict=True):
            state.leaves.refresh(parameter, leaf)
            if parameter.grad is not None:
                if not state.grads.present & leaf.bit:
                    state.grads.assign(leaf.bit)  # by something unseen, such as a reducer
                if state.grads.unapplied & state.facts.grads.ever_assigned & leaf.bit:
                    leaf.got_gradient_in(state.clock.step)
                state.writes.stepped(parameter, version, write)
                state.leaves.entry(parameter).version = compat.version_of(parameter)
                leaf.is_applied = True
                leaf.most_waiting, leaf.waiting = max(leaf.most_waiting, leaf.waiting), 0
        state.leaves.note_trainable()
        update.unapplied |= update.leaves & state.grads.unapplied
        update.backwards = state.facts.clock.backwards - update.backwards
        if self not in update.notes:
            self._measure(update, is_over=True)
        fact.steps += 1
        fact.stepped_at = fact.stepped_at or update.site
        self._finish(update)
        state.optimizers.record(optimizer).steps += 1
        state.scalars.after_update()
        if state.clock.optimizer_stepped(fact, update.site, nested=nested):
            state.log.updated()
            if (
                fact.steps == 1
                and len(self._scanned) < _MAX_SCANS
                and update.site not in self._scanned
            ):
                self._scanned.add(update.site)
                scan_variables(state, stack(frame))
            self._counted()
            if self.sampler and state.guard.active:
                self.sampler.updated(fact, update.leaves)

    def gradient_changed(self, site: Site, mask: LeafSet, unused: LeafSet) -> None:
        """`unused` are those of them that were still to be applied."""
        if unused:
            self._meter.changed(self._state.facts.leaves.all[index] for index in bits(unused))
        self._state.bus.emit(events.GradChanged(site, mask, unused))

    def _is_by_hand(self, leaf: Leaf) -> bool:
        """No optimizer holds it, and the program has read its new gradient."""
        grads = self._state.grads
        return bool(leaf.bit & grads.unapplied & grads.inspected & ~self._state.facts.grads.held)

    def writing_leaf(self, leaf: Leaf, tensor: Tensor, site: Site) -> None:
        self._state.bus.emit(events.BeforeWrite(leaf, tensor))
        if self._is_by_hand(leaf) and tensor.numel() == math.prod(leaf.shape):
            self._by_hand[leaf] = update = Update(
                site, leaf.bit, [(tensor, leaf)], unapplied=leaf.bit
            )
            self._begin(update)

    def wrote_leaf(
        self, leaf: Leaf, tensor: Tensor, site: Site, source: Op | None, *, whole: bool
    ) -> None:
        state, by_hand = self._state, self._is_by_hand(leaf)
        if whole:
            leaf.overwritten = state.clock.tick()
        state.bus.emit(events.Written(site, leaf, tensor, source, by_hand))
        update = self._by_hand.pop(leaf, None)
        if by_hand:
            update = update or Update(site, leaf.bit, [(tensor, leaf)], unapplied=leaf.bit)
            self._open |= leaf.bit
            state.clock.leaf_updated(site)
            self._meter.applying(update)
            self._finish(update)
            state.log.updated()  # any write may be the last, and the later ones join its step
        elif leaf.bit & state.facts.grads.held:
            state.grads.read(leaf.bit)  # whatever changed it may have used its gradient

    def catch_up(self) -> None:
        """What only shows once the next backward begins, or the block ends."""
        state = self._state
        self._by_hand.clear()
        if skipped := state.grads.unscaled & ~state.grads.stepping:
            self._skip(skipped)
        if self._open:
            self._ever_by_hand |= self._open
            others = self._ever_by_hand & ~self._open & state.facts.leaves.trainable_now
            if missing := others & ~state.grads.unapplied:  # earlier updates have moved them
                self._rows.add(Row(None, missing=missing))
            self._open = 0
            state.scalars.after_update()
            self._counted()

    def _skip(self, mask: LeafSet, update: Update | None = None) -> None:
        state = self._state
        state.grads.skip(mask)
        state.leaves.measure_on_arrival(mask)
        state.clock.update_skipped(*((update.fact, update.site) if update else (None, None)))
        state.bus.emit(events.UpdateSkipped(mask, update))
        if update:
            self._rows.add(update.row)
        state.scalars.after_update()
        self._counted()
        # The first updates are full steps, however late they come. A second overflow is a symptom.
        if not state.facts.clock.updates or state.clock.skipped_in_a_row == 2:
            state.schedule.examine()
        if update and update.fact and self.sampler and self.sampler.is_on and state.guard.active:
            self.sampler.updated(update.fact, 0)

    def notice_unseen(self, tensor: Tensor, site: Site) -> None:
        """A compiled step fires no hook, but it leaves a version that no write accounts for."""
        state = self._state
        entry, record = state.leaves.entry(tensor), state.storages.find(tensor)
        accounted = max(
            entry.version, *(each.version for each in (record.writes if record else ())), 0
        )
        (entry.version,) = tensors.versions([tensor])
        if entry.version > accounted:
            self._finish(Update(site, entry.leaf.bit, unapplied=entry.leaf.bit))
            state.facts.gap(gaps.UNSEEN_UPDATE)

    def _begin(self, update: Update) -> None:
        self._rows.before(update)
        self._state.bus.emit(events.BeforeUpdate(update))

    def _finish(self, update: Update) -> None:
        self._rows.after(update)
        self._state.bus.emit(events.AfterUpdate(update))
        if update.held:
            self._rows.add(update.row)
        piled_up = self._state.facts.grads.applied_again
        known = len(piled_up)
        self._state.grads.apply(update.leaves, update.site)
        if len(piled_up) > known:  # no row shows this symptom
            self._state.schedule.examine()
        if self._state.grads.mishaps > self._mishaps:
            self._mishaps = self._state.grads.mishaps
            self._state.schedule.watch_next_step()

    def release(self) -> None:
        if self.sampler:
            self.sampler.release()
        self._by_hand.clear()
        self._stepping.clear()  # a step that raised is still here, with its parameters


def _enclosing_steps(start: FrameType) -> Iterator[object]:
    """The optimizers whose steps called the step that is running."""
    distance = None
    for frame in stack(start):
        if frame.f_code is compat.OPTIMIZER_STEP:
            if distance is not None:
                yield local_variables(frame).get("self")
            distance = 0
        elif distance is not None and (distance := distance + 1) > _MAX_NESTING:
            return
