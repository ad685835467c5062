"""The `Stats` of each operation's result and of its gradient, with no tensor kept."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from graphscope._facts.chain import Loss
from graphscope._facts.flow import Shape
from graphscope._facts.stats import Measured
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, nodes, summaries, tensors
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.summaries import PendingStats
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_MAX_DATA = 2**27  # elements of an operand that was made unseen, such as a whole data set


class OpValues(Detector):
    """Fills in `OpGraph.values`, in each step for which `takes_values` is true."""

    doing = "summarising values"
    writes: ClassVar[tuple[type, ...]] = (Measured,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._waiting: list[tuple[PendingStats, Measured, str, Loss | None]] = []  # on a device
        self._loss: Loss | None = None  # whose backward is running

    @property
    def takes_values(self) -> bool:
        """Whether the current step is summarised. A subclass may choose only some steps."""
        return True

    @property
    def takes_sketches(self) -> bool:
        """Whether the summaries have sketches too, which only `diff` needs."""
        return False

    def _measure(self, tensor: Tensor, into: Measured, part: str, loss: Loss | None = None) -> None:
        summary = summaries.summarise(tensor, sketched=self.takes_sketches)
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

    @on(events.OpRecorded)
    def recorded(self, event: events.OpRecorded) -> None:
        if not self.takes_values:
            return
        op, values = event.op, self.state.log.graph.values
        for number, operand in zip(op.operands or op.parents, event.operands, strict=False):
            if number not in values and not any(operand is each for each in event.outputs):
                self._meet(number, operand)
        numbers = [each.id for each in op.results] or [op.id]
        for number, output, node in zip(numbers, event.outputs, event.nodes, strict=False):
            self._follow(number, output, node)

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
        if not self.takes_values:
            return
        for end, output in zip(this.ends, this.outputs, strict=True):
            if end and end.id not in self.state.log.graph.values:
                self._meet(end.id, output)

    @on(events.GradientSeen)
    def gradient_seen(self, event: events.GradientSeen) -> None:
        if not self.takes_values:
            return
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

    @on(events.AfterUpdate)
    def after_update(self, event: events.AfterUpdate) -> None:
        self._hand_over()

    @on(events.Finishing)
    def finishing(self, event: events.Finishing) -> None:
        self._hand_over()
