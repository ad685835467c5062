"""`values=True`: beside the graph's values, all that `diff` needs of the first steps."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from dataclasses import replace

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from graphscope._facts.places import Site
from graphscope._facts.stats import Measured
from graphscope._facts.training import Optimizer
from graphscope._facts.values import MAX_NODES, MAX_STEPS, ParamGroup, StepValues, ValueFacts
from graphscope._record import events
from graphscope._record.detector import on
from graphscope._record.events import Update
from graphscope._record.intercept import (
    compat,
    patches,
    samples,
)
from graphscope._record.op_values import OpValues
from graphscope._record.state.leaves import can_track
from graphscope._record.state.shared import State

_NOISE = 0.05  # of a gradient's typical element
_HOW_IT_RUNS = ("foreach", "fused", "capturable", "differentiable", "initial_lr")


class Values(OpValues):
    """Summarises every step. The first few get sketches too, and all else that `diff` compares."""

    writes = (Measured, ValueFacts)

    def __init__(self, state: State, steps: int | None = None) -> None:
        super().__init__(state)
        self._steps = self.facts.section(ValueFacts).steps
        self._max_steps = max(steps or 0, MAX_STEPS)
        self._pending = StepValues(self.state.log.graph)  # what has come since the last update
        self._sketches = True
        self._random_state = 0
        self._scheduled: dict[Optimizer | None, Site] = {}

    def start(self, hooks: ExitStack) -> None:
        hooks.enter_context(
            patches.watch(LRScheduler, "step", self.guarded(self._scheduler_stepped))
        )
        with compat.no_torch_function():
            self._has_drawn()

    @property
    def takes_sketches(self) -> bool:
        return self._sketches

    gradient_seen, after_backward = OpValues.gradient_seen, OpValues.after_backward

    @on(events.OpRecorded)
    def recorded(self, event: events.OpRecorded) -> None:
        super().recorded(event)
        op, values = event.op, self.state.log.graph.values
        if self._sketches and (compat.foreign_hooks() or self.state.in_function()):
            values[op.id].checkpoint = self.state.frames.checkpoint_call(event.invocation.frame)
        if self._sketches and self._has_drawn() and len(self._pending.draws) < MAX_NODES:
            self._pending.draws.append(op)

    @on(events.BeforeBackward)
    def before_backward(self, event: events.BeforeBackward) -> None:
        super().before_backward(event)
        this = event.backward
        if self._sketches and this.is_loss and len(self._pending.losses) < MAX_NODES:
            self._pending.losses.append(this.loss)

    def _has_drawn(self) -> bool:
        with compat.no_dispatch():
            before, self._random_state = self._random_state, compat.random_state()
        return before != self._random_state

    def _scheduler_stepped(self, scheduler: LRScheduler, *_: object, **__: object) -> None:
        site = self.state.frames.site(sys._getframe()).plain
        self._scheduled[self.state.optimizer_of(scheduler.optimizer)] = site

    @on(events.BeforeUpdate)
    def before_update(self, event: events.BeforeUpdate) -> None:
        """Adam makes a full step of a gradient that is mere round-off, so those count little."""
        trust = event.update.notes[self] = {}
        with compat.no_dispatch():
            for leaf, sample in event.update.samples.items() if self._sketches else ():
                gradient = samples.spread_like(sample.parameter.grad, sample.before)
                if gradient is not None:
                    squares = gradient.abs().float().square()
                    trust[leaf] = squares / (squares + _NOISE**2 * squares.mean()).clamp(min=1e-36)

    @on(events.AfterUpdate)
    def after_update(self, event: events.AfterUpdate) -> None:
        self._hand_over()
        if not self._sketches:
            return
        steps, clock = self._steps, self.state.clock
        graphs = [*(step.graph for step in steps), self.state.log.graph] if steps else []
        kept = sum(len(graph.by_id) for graph in graphs)
        # A step that is one too many only shows when its update comes, as does one after a gap.
        is_next = (
            clock.step == len(steps) + 1 and len(steps) < self._max_steps and kept <= MAX_NODES
        )
        self._sketches = is_next or clock.step == len(steps)
        if self._sketches:
            self._note_update(event.update)
            self._hand_over()

    def _note_update(self, update: Update) -> None:
        step = self._current()
        group_of: dict[int, int] = {}
        for group in update.optimizer.param_groups if update.optimizer and update.fact else ():
            assert update.fact is not None
            group_of |= dict.fromkeys(map(id, group["params"]), len(step.groups))
            settings = {k: _setting(v) for k, v in group.items() if k not in _HOW_IT_RUNS}
            numbers = {name: text for name, text in settings.items() if text}
            step.groups.append(
                ParamGroup(update.fact, numbers, update.site, self._scheduled.get(update.fact))
            )
        for leaf, trust in update.notes.get(self, {}).items():
            if (sample := update.samples[leaf]).after is not None:
                change = Measured()
                step.updates[leaf.index] = group_of.get(id(sample.parameter), -1), change
                with compat.no_dispatch():
                    self._measure((sample.after - sample.before) * trust, change, "value")
        for module, fact in self.state.modules() if update.optimizer else ():
            for name, buffer in compat.own_buffers(module).items():
                if fact.called and can_track(buffer) and not fact.sharded:
                    self._measure(
                        buffer, step.buffers.setdefault((fact, name), Measured()), "value"
                    )

    def _current(self) -> StepValues:
        """The record of the clock's step, with all that has come since the last update."""
        pending, graph = self._pending, self.state.log.graph
        if len(self._steps) < self.state.clock.step:
            self._steps.append(StepValues(graph))
        step, self._pending = self._steps[-1], StepValues(graph)
        step.losses += pending.losses
        step.draws += pending.draws
        return step

    @on(events.Finishing)
    def finishing(self, event: events.Finishing) -> None:
        self._hand_over()
        self.facts.section(ValueFacts).unfinished = (
            replace(self._pending, graph=self.state.log.graph) if self._sketches else None
        )


def _setting(value: object) -> str:
    if isinstance(value, Tensor) and value.is_cpu and value.numel() == 1:
        value = value.item()
    if isinstance(value, tuple | list) and 0 < len(value) < 4 and all(map(_setting, value)):
        return f"({', '.join(map(_setting, value))})" if not isinstance(value[0], Tensor) else ""
    if isinstance(value, bool):
        return str(value)
    return f"{value:.6g}" if isinstance(value, int | float) else ""
