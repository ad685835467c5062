"""`values=True`: beside the graph's values, all that `diff` needs of the first steps."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from graphscope._facts.flow import LeafSet, union
from graphscope._facts.places import Site
from graphscope._facts.stats import Measured
from graphscope._facts.training import Optimizer
from graphscope._facts.values import (
    BACKWARD,
    MAX_NODES,
    MAX_STEPS,
    Draw,
    ParamGroup,
    StepValues,
    ValueFacts,
)
from graphscope._record import events
from graphscope._record.detector import on
from graphscope._record.events import Update
from graphscope._record.intercept import compat, norms, patches, settings
from graphscope._record.state.leaves import can_track
from graphscope._record.state.shared import State
from graphscope._record.weight_changes import WeightChanges


class Values(WeightChanges):
    """Summarises every step. The first few get sketches too, and all else that `diff` compares."""

    writes = (Measured, ValueFacts)

    def __init__(self, state: State, steps: int | None = None) -> None:
        super().__init__(state)
        self._found = self.facts.section(ValueFacts)
        self._max_steps = max(steps or 0, MAX_STEPS)
        self._pending = StepValues(self.state.log.graph)  # what has come since the last update
        self._generators = _Generators()
        self._scheduled: dict[Optimizer | None, Site] = {}
        self._used: LeafSet = 0  # that a forward pass has read since the last update

    def start(self, hooks: ExitStack) -> None:
        hooks.enter_context(
            patches.watch(LRScheduler, "step", self.guarded(self._scheduler_stepped))
        )
        with compat.no_torch_function():
            self._generators.follow(torch.device("cpu"))

    def _scheduler_stepped(self, scheduler: LRScheduler, *_: object, **__: object) -> None:
        site = self.state.frames.site(sys._getframe()).plain
        self._scheduled[self.state.optimizer_of(scheduler.optimizer)] = site

    @on(events.ModuleAssigned)
    def module_assigned(self, event: events.ModuleAssigned) -> None:
        if not self.takes_sketches:
            return
        site = self.state.frames.site(event.frame).plain
        if compat.is_compiled(event.parent):
            self._found.compiled_at = site
        else:
            self._found.built.setdefault(self.state.module_of(event.child), site)

    @on(events.OpRecorded)
    def recorded(self, event: events.OpRecorded) -> None:
        super().recorded(event)
        if not self.takes_sketches:
            return
        op, output = event.op, event.outputs[0]
        measured = self.state.log.graph.values[op.id]
        measured.settings = settings.of_call(event.invocation)
        measured.uses_tf32 = settings.uses_tf32(op.name, output)
        if compat.foreign_hooks() or self.state.in_function():
            measured.checkpoint = self.state.frames.checkpoint_call(event.invocation.frame)
        if op.sees_data and not op.name.endswith("_"):
            self._used |= op.leaves | union(op.detached_leaves.values())
        self._note_draw(Draw(op.id, op.name, op.site), output)

    def _note_draw(self, draw: Draw, result: Tensor) -> None:
        if self._generators.have_advanced(result) and len(self._pending.draws) < MAX_NODES:
            self._pending.draws.append(draw)

    @on(events.AfterBackward)
    def after_backward(self, event: events.AfterBackward) -> None:
        super().after_backward(event)
        if self.takes_sketches and (this := event.backward) and this.outputs:
            self._note_draw(Draw(self.state.now(), BACKWARD, this.site), this.outputs[0])

    @on(events.BeforeBackward)
    def before_backward(self, event: events.BeforeBackward) -> None:
        super().before_backward(event)
        this = event.backward
        if self.state.clock.step_without_skips > len(self._found.steps):
            self._open = None
        if self.takes_sketches and this.is_loss and len(self._pending.losses) < MAX_NODES:
            self._pending.losses.append(this.loss)
            self._note_settings()

    def _note_settings(self) -> None:
        """Once, when the first forward pass has met the modules."""
        if not self._found.process:
            self._found.process = settings.of_process()
            modules = self.state.modules()
            self._found.modules = {fact: settings.of_module(module) for module, fact in modules}

    @on(events.UpdateSkipped)
    def update_skipped(self, event: events.UpdateSkipped) -> None:
        site = self._scaler or (self._loss and self._loss.backward)
        if self.takes_sketches and site and len(self._pending.skips) < MAX_NODES:
            self._pending.skips.append(site)

    @on(events.Written)
    def written(self, event: events.Written) -> None:
        super().written(event)
        leaf, values = event.leaf, self.state.log.graph.values
        if not self.takes_sketches:
            return
        is_waiting = leaf.bit & self.state.grads.unapplied
        if not (leaf.bit & self._used or is_waiting or leaf in self._updating):
            # It is being initialised or loaded. Its value in this step is the one that is used.
            values.pop(self.facts.leaves.ops[leaf.index].id, None)
        if is_waiting or leaf in self._updating:  # a part of the update that is still to be counted
            is_late = self.state.clock.step_without_skips == len(self._found.steps)
            self._note_write(event, self._open if self._open and is_late else self._pending)
        elif self._open and leaf.made < self._opened:
            self._note_write(event, self._open)

    @on(events.AfterUpdate)
    def after_update(self, event: events.AfterUpdate) -> None:
        steps, step = self._found.steps, self.state.clock.step_without_skips
        if self.takes_sketches:
            graphs = [*(each.graph for each in steps), self.state.log.graph] if steps else []
            kept = sum(len(graph.by_id) for graph in graphs)
            # A step that is one too many only shows when its update comes, as does one after a gap.
            is_next = step == len(steps) + 1 and len(steps) < self._max_steps and kept <= MAX_NODES
            self.takes_sketches = is_next or step == len(steps)
        if self.takes_sketches:
            self._note_update(event.update)
        self._used = 0
        super().after_update(event)

    def _note_update(self, update: Update) -> None:
        step, groups = self._current(), dict[int, int]()
        for group in update.optimizer.param_groups if update.optimizer and update.fact else ():
            assert update.fact is not None
            groups |= dict.fromkeys(map(id, group["params"]), len(step.groups))
            scheduled = self._scheduled.get(update.fact)
            step.groups.append(
                ParamGroup(update.fact, settings.of_group(group), update.site, scheduled)
            )
        if update.optimizer or step is not self._open:  # by hand, each leaf has an update
            self._note_buffers(step)
        self._note_changes(update, step, groups)

    def _note_buffers(self, step: StepValues) -> None:
        for module, fact in self.state.modules():
            for name, buffer in compat.own_buffers(module).items():
                if fact.called and can_track(buffer):
                    self._measure(buffer, step.buffers.setdefault((fact, name), Measured()))

    def _current(self) -> StepValues:
        """The record of the clock's step, with all that has come since the last update."""
        pending, graph, steps = self._pending, self.state.log.graph, self._found.steps
        if len(steps) < self.state.clock.step_without_skips:
            steps.append(StepValues(graph))
        step, self._pending = steps[-1], StepValues(graph)
        step.losses += pending.losses
        step.draws += pending.draws
        step.skips += pending.skips
        step.weights = pending.weights | step.weights
        return step

    @on(events.Finishing)
    def finishing(self, event: events.Finishing) -> None:
        self._found.unfinished = None
        if self.takes_sketches:
            self._note_settings()
            rest = replace(self._pending, graph=self.state.log.graph, edits=self._edits.copy())
            self._found.unfinished = rest
            if not self._found.steps:
                self._note_buffers(rest)
        super().finishing(event)


class _Generators:
    """Follows torch's default generators: the CPU's, and that of each device that is used."""

    def __init__(self) -> None:
        self._states: dict[torch.device, Tensor] = {}

    def follow(self, device: torch.device) -> bool:
        """Return whether the device's generator has advanced since the last call."""
        with compat.no_dispatch():
            if device.type == "cpu":
                state = torch.get_rng_state()
            elif read := getattr(getattr(torch, device.type, None), "get_rng_state", None):
                state = read(device)
            else:
                return False
            before, self._states[device] = self._states.get(device), state
            return before is not None and not before.equal(state)

    def have_advanced(self, output: Tensor) -> bool:
        """Whether any has been drawn from since the last operation. `output` is this one's."""
        if norms.is_capturing(output):
            return False
        return sum(map(self.follow, {*self._states, output.device})) > 0
