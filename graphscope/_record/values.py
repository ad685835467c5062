"""`values=True`: the `Stats` of each result and of its gradient, with no tensor kept."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from graphscope._facts.chain import Loss
from graphscope._facts.flow import Shape
from graphscope._facts.places import Site
from graphscope._facts.stats import Measured
from graphscope._facts.training import Optimizer
from graphscope._facts.values import MAX_NODES, MAX_STEPS, ParamGroup, StepValues, ValueFacts
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Update
from graphscope._record.intercept import (
    compat,
    nodes,
    patches,
    samples,
    summaries,
    tensors,
)
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.summaries import PendingStats
from graphscope._record.state.leaves import can_track
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_MAX_DATA = 2**27  # elements of an operand that was made unseen, such as a whole data set
_NOISE = 0.05  # of a gradient's typical element
_HOW_IT_RUNS = ("foreach", "fused", "capturable", "differentiable", "initial_lr")


class Values(Detector):
    """Summarises every step. The first few get sketches too, and all else that `diff` compares."""

    doing = "summarising values"
    writes = (ValueFacts,)

    def __init__(self, state: State, steps: int | None = None) -> None:
        super().__init__(state)
        self._steps = self.facts.section(ValueFacts).steps
        self._max_steps = max(steps or 0, MAX_STEPS)
        self._waiting: list[tuple[PendingStats, Measured, str, Loss | None]] = []  # on a device
        self._loss: Loss | None = None  # whose backward is running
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

    def _measure(self, tensor: Tensor, into: Measured, part: str, loss: Loss | None = None) -> None:
        summary = summaries.summarise(tensor, sketched=self._sketches)
        if summary and tensor.is_cpu and not (loss and loss.scaled):
            setattr(into, part, summary.stats(summary.numbers))
        elif summary:
            self._waiting.append((summary, into, part, loss))

    def _hand_over(self) -> None:
        """As one request, which is read when the step waits for its device anyway."""
        waiting, self._waiting = self._waiting, []

        def came(numbers: Numbers) -> None:
            rest = iter(numbers)
            for summary, into, part, loss in waiting:
                stats = summary.stats(list(itertools.islice(rest, len(summary.numbers))))
                setattr(into, part, stats.times(1 / loss.scale) if loss and loss.scaled else stats)

        if waiting:
            self.later([number for summary, *_ in waiting for number in summary.numbers], came)

    # The graph

    @on(events.OpRecorded)
    def recorded(self, event: events.OpRecorded) -> None:
        op, values = event.op, self.state.log.graph.values
        for number, operand in zip(op.operands or op.parents, event.operands, strict=False):
            if number not in values and not any(operand is each for each in event.outputs):
                self._meet(number, operand)
        numbers = [each.id for each in op.results] or [op.id]
        for number, output, node in zip(numbers, event.outputs, event.nodes, strict=False):
            self._follow(number, output, node)
        if self._sketches and (compat.foreign_hooks() or self.state.in_function()):
            values[op.id].checkpoint = self.state.frames.checkpoint_call(event.invocation.frame)
        if self._sketches and self._has_drawn() and len(self._pending.draws) < MAX_NODES:
            self._pending.draws.append(op)

    def _meet(self, number: int, tensor: Tensor) -> None:
        """A leaf, or a value that was made unseen or in an earlier step."""
        log = self.state.log
        op = log.graph.by_id.get(number)
        earlier = log.previous.values.get(number) if log.previous else None
        if earlier and op and op.is_data:
            log.graph.values[number] = earlier
        elif tensor.requires_grad or tensor.numel() <= _MAX_DATA:
            is_result = op and op.leaves and op.leaf is None and compat.base_of(tensor) is None
            self._follow(number, tensor, nodes.node_of(tensor) if is_result else None)

    def _follow(self, number: int, tensor: Tensor, node: Node | None) -> None:
        measured = self.state.log.graph.values[number] = Measured()
        self._measure(tensor, measured, "value")
        if node is not None:
            shape = tensors.shape_of(tensor)
            self.hook_before(
                node, functools.partial(self._reached, measured, tensor.output_nr, shape)
            )

    def _reached(self, into: Measured, slot: int, shape: Shape, gradients: Sequence[Any]) -> None:
        gradient = gradients[slot] if slot < len(gradients) else None
        # The node of a write to a view is its base's, and gets the gradient of all of that.
        if self._loss and gradient is not None and tensors.shape_of(gradient) == shape:
            self._measure(gradient, into, "grad", self._loss)

    @on(events.BeforeBackward)
    def before_backward(self, event: events.BeforeBackward) -> None:
        this = event.backward
        self._loss = this.loss if this.is_loss else None
        for end, output in zip(this.ends, this.outputs, strict=True):
            if end and end.id not in self.state.log.graph.values:
                self._meet(end.id, output)
        if self._sketches and this.is_loss and len(self._pending.losses) < MAX_NODES:
            self._pending.losses.append(this.loss)

    @on(events.GradientSeen)
    def gradient_seen(self, event: events.GradientSeen) -> None:
        graph, number = self.state.log.graph, self.facts.leaves.ops[event.leaf.index].id
        earlier = self.state.log.previous
        known = graph.values.get(number) or (earlier and earlier.values.get(number))
        measured = graph.values[number] = graph.values.get(number) or Measured(
            known.value if known else None
        )
        self._measure(event.gradient, measured, "grad", self._loss if event.is_arrival else None)
        if not event.is_arrival:
            graph.applied.add(number)

    @on(events.AfterBackward)
    def after_backward(self, event: events.AfterBackward) -> None:
        self._hand_over()

    # What else two runs may differ in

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
