"""The observer of updates: an optimizer's step, a hand-written one, and a compiled one."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from graphscope._facts import gaps
from graphscope._facts.flow import Mask, Op, union
from graphscope._facts.incidents import Write
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.events import Update
from graphscope._record.intercept import tensors
from graphscope._record.intercept.frames import stack
from graphscope._record.intercept.invocation import Invocation, Observation
from graphscope._record.intercept.variables import local_variables
from graphscope._record.observers.backwards import Backwards
from graphscope._record.observers.survey import survey
from graphscope._record.state.shared import State

_STEP = torch.optim.Optimizer.profile_hook_step(len).__code__
_MAX_NESTING = 8  # frames between a step and the step that it calls


class Updates:
    """torch's optimizer hooks call it, and so do the observers of writes and of `zero_grad`."""

    def __init__(self, state: State, backwards: Backwards, counted: Callable[[], None]) -> None:
        """`counted` is called after each whole update."""
        self._state = state
        self._backwards = backwards
        self._counted = counted
        self._cleared: Mask = 0
        self._stepping: dict[int, tuple[Update, list[int]]] = {}  # by the optimizer's id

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

    def before_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        frame = sys._getframe(1)  # our own, in a variable, would be a cycle that holds the stack
        if any(outer is optimizer for outer in _enclosing_steps(frame)):
            return  # a subclass calling super().step()
        state = self._state
        self._backwards.collect_strays()
        record, held = state.optimizers.record(optimizer), state.optimizers.held(optimizer)
        mask = union(leaf.bit for _, leaf in held)
        if record.fact is None or not record.steps or mask & ~record.fact.held:
            state.optimizers.register(optimizer, active=True)
        site, fresh = state.frames.site(frame).plain, mask & state.grads.fresh
        update = Update(
            site, mask, held, optimizer, record.fact, fresh, state.facts.clock.backwards
        )
        self._stepping[id(optimizer)] = update, tensors.versions([p for p, _ in held])
        state.grads.begin_step(mask)
        state.bus.emit(events.BeforeUpdate(update))

    def after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Judged afterwards: a closure runs its backward inside the step."""
        frame = sys._getframe(1)
        enclosing = list(_enclosing_steps(frame))
        if id(optimizer) not in self._stepping or any(outer is optimizer for outer in enclosing):
            return
        state, (update, versions) = self._state, self._stepping.pop(id(optimizer))
        fact = update.fact
        assert fact is not None
        write = Write(update.site, f"{fact.class_name}.step")
        for (parameter, leaf), version in zip(update.held, versions, strict=True):
            state.leaves.refresh(parameter, leaf)
            if parameter.grad is not None:
                if not state.grads.present & leaf.bit:
                    state.grads.assign(leaf.bit)  # by something unseen, such as a reducer
                if state.grads.fresh & state.facts.grads.ever_assigned & leaf.bit:
                    leaf.got_gradient_in(state.facts.clock.updates)
                state.writes.stepped(parameter, version, write)
        state.leaves.note_trainable()
        update.fresh |= update.mask & state.grads.fresh
        update.backwards = state.facts.clock.backwards - update.backwards
        fact.steps += 1
        fact.stepped_at = fact.stepped_at or update.site
        self._finish(update)
        state.optimizers.record(optimizer).steps += 1
        state.readings.after_update()
        if state.clock.optimizer_stepped(fact, nested=bool(enclosing)):
            if fact.steps == 1:
                survey(state, stack(frame))
            self._counted()

    def wrote_leaf(
        self, leaf: Leaf, tensor: Tensor, site: Site, source: Op | None, *, whole: bool
    ) -> None:
        state = self._state
        grads, held = state.grads, state.facts.grads.held
        if whole:
            leaf.overwritten = state.clock.tick()
        state.bus.emit(events.Written(site, leaf, tensor, source))
        if leaf.bit & held:
            grads.read(leaf.bit)  # whatever changed it may have used its gradient
        elif leaf.bit & grads.fresh & grads.inspected:  # it read the gradient, and changes the leaf
            self._finish(Update(site, leaf.bit, [(tensor, leaf)], fresh=leaf.bit))
            if state.clock.leaf_updated(site):
                state.readings.after_update()

    def notice_unseen(self, tensor: Tensor, site: Site) -> None:
        """A compiled step fires no hook, but it leaves a version that no write accounts for."""
        state = self._state
        entry, record = state.leaves.entry(tensor), state.storages.find(tensor)
        accounted = max(entry.version, record.writes[-1].version if record and record.writes else 0)
        (entry.version,) = tensors.versions([tensor])
        if entry.version > accounted:
            self._finish(Update(site, entry.leaf.bit, fresh=entry.leaf.bit))
            state.facts.gap(gaps.UNSEEN_UPDATE)

    def _finish(self, update: Update) -> None:
        self._state.bus.emit(events.AfterUpdate(update))
        self._state.grads.apply(update.mask, update.site)

    def release(self) -> None:
        self._stepping.clear()  # a step that raised is still here, with its parameters


def _enclosing_steps(start: FrameType) -> Iterator[object]:
    """The optimizers whose steps called the step that is running."""
    distance = None
    for frame in stack(start):
        if frame.f_code is _STEP:
            if distance is not None:
                yield local_variables(frame).get("self")
            distance = 0
        elif distance is not None and (distance := distance + 1) > _MAX_NESTING:
            return
