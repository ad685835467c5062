"""The `Stats` of each operation's result and of its gradient, with no tensor kept."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from graphscope._facts.chain import Loss
from graphscope._facts.flow import Shape
from graphscope._facts.stats import Measured
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.gradient_sum import GradientSum
from graphscope._record.intercept import compat, nodes, summaries, tensors
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.operators import Invocation
from graphscope._record.intercept.summaries import PendingStats
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_MAX_DATA = 2**27  # elements of an operand that was made unseen, such as a whole data set
_MAX_WAITING = 4096  # summaries on a device: a loop with no backward would else pile them up
_MAX_ROW_SUMS = 2_000_000  # in a whole trace
_COPIES = frozenset({"to", "copy_", "type"})


class _Waiting(NamedTuple):
    """A summary whose numbers are still on their device, and where it is to go."""

    summary: PendingStats
    rows: dict[str, Tensor]
    into: Measured
    part: str
    loss: Loss | None  # whose scale it is to be divided by


class OpValues(Detector):
    """Fills in `OpGraph.values`."""

    doing = "summarising values"
    writes: ClassVar[tuple[type, ...]] = (Measured,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self.takes_sketches = True
        self._waiting: list[_Waiting] = []
        self._loss: Loss | None = None  # whose backward is running, or was the last
        self._is_retained = False  # that backward leaves the graph for another
        self._row_sums = 0
        self._frozen: dict[int, tuple[object, Measured]] = {}  # by leaf, with its version then

    def _measure(
        self,
        tensor: Tensor,
        into: Measured,
        part: str = "of_value",
        loss: Loss | None = None,
        *,
        with_rows: bool = False,
        weighted_by: Tensor | None = None,
    ) -> None:
        with_rows = with_rows and self.takes_sketches and self._row_sums < _MAX_ROW_SUMS
        is_scaled = bool(loss and loss.scaled)
        is_plain = weighted_by is None and not (is_scaled or (with_rows and tensor.dim() > 1))
        if is_plain and (few := summaries.elements_of(tensor, sketched=self.takes_sketches)):
            setattr(into, part, few)
            return
        summary = summaries.summarise(tensor, sketched=self.takes_sketches, weighted_by=weighted_by)
        if summary is None:
            return
        rows = {}
        if with_rows:
            # The finer rows take much room, and a fault of padding shows in the first step.
            is_first = self.facts.clock.updates == 0
            rows = summaries.of_parts(tensor, with_rows=part == "of_value" and is_first)
            self._row_sums += sum(map(len, rows.values()))
        waiting = _Waiting(summary, rows, into, part, loss)
        if tensor.is_cpu and not is_scaled:
            _fill_in(waiting, summary.numbers, {k: tuple(v.tolist()) for k, v in rows.items()})
            return
        self._waiting.append(waiting)
        if len(self._waiting) > _MAX_WAITING and not compat.is_inside_backward():
            self._hand_over()
            self.read_now()

    def _hand_over(self) -> None:
        """As one request, which is read when the step waits for its device anyway."""
        waiting, self._waiting = self._waiting, []

        def came(numbers: Numbers) -> None:
            rest, sums = iter(numbers), _fetch([t for w in waiting for t in w.rows.values()])
            for each in waiting:
                own = list(itertools.islice(rest, len(each.summary.numbers)))
                _fill_in(each, own, {name: sums[id(part)] for name, part in each.rows.items()})

        if waiting:
            self.after_device_sync(
                [number for each in waiting for number in each.summary.numbers], came
            )

    @on(events.OpRecorded)
    def recorded(self, event: events.OpRecorded) -> None:
        op, values = event.op, self.state.log.graph.values
        for number, operand in zip(op.operands or op.parents, event.operands, strict=False):
            if number not in values and not any(operand is each for each in event.outputs):
                self._meet(number, operand)
                self._note_alias(number, operand)
        numbers = [each.id for each in op.results] or [op.id]
        for number, output, node in zip(numbers, event.outputs, event.nodes, strict=False):
            source = _source_of_copy(event.invocation, output)
            self._follow(number, output, node, source)

    def _meet(self, number: int, tensor: Tensor) -> None:
        """A leaf, or a value that was made unseen or in an earlier step."""
        log = self.state.log
        op = log.graph.by_id.get(number)
        earlier = log.previous.values.get(number) if log.previous else None
        if earlier and op and op.is_data:
            log.graph.values[number] = earlier
        elif op and op.leaf is not None and _is_frozen_weight(tensor):
            self._meet_frozen(number, op.leaf, tensor)
        elif tensor.requires_grad or tensor.numel() <= _MAX_DATA:
            is_result = op and op.leaves and op.leaf is None and compat.base_of(tensor) is None
            self._follow(number, tensor, nodes.node_of(tensor) if is_result else None)

    def _meet_frozen(self, number: int, leaf: int, weight: Tensor) -> None:
        """A frozen base may be most of a model, so it keeps its summary until it is written."""
        values, state = self.state.log.graph.values, (id(weight), tensors.versions([weight]))
        if (known := self._frozen.get(leaf)) and known[0] == state:
            values[number] = known[1]
        else:
            self._follow(number, weight, None)
            self._frozen[leaf] = state, values[number]

    @on(events.Written)
    def written(self, event: events.Written) -> None:
        """A write through `.data` changes no version."""
        self._frozen.pop(event.leaf.index, None)

    def _note_alias(self, number: int, tensor: Tensor) -> None:
        """FSDP2's gathered parameter is only known for its shard once an operation has used it."""
        leaf, graph = self.state.leaf_of(tensor), self.state.log.graph
        own = self.facts.leaves.ops[leaf.index].id if leaf else number
        if own != number and (measured := graph.values.get(number)):
            measured.stands_for = own
            graph.values[own] = Measured(measured.of_value)

    def _follow(
        self, number: int, tensor: Tensor, node: Node | None, source: Tensor | None = None
    ) -> None:
        """`source` is read in place of a `tensor` that may not have arrived yet."""
        graph = self.state.log.graph
        measured = graph.values[number] = Measured()
        op = graph.by_id.get(number)
        # What is made of weights alone has no samples, unless a single index has picked it.
        is_batch = (
            op is None
            or op.sees_data
            or op.leaf is not None
            or tensors.shape_of(tensor)[:1] == (1,)
        )
        is_batch = is_batch and not isinstance(tensor, torch.nn.Parameter)
        self._measure(tensor if source is None else source, measured, with_rows=is_batch)
        if node is not None:
            result = tensor.output_nr, tensors.shape_of(tensor), GradientSum()
            self.hook_before(node, self._reached, measured, *result)

    def _reached(
        self, into: Measured, slot: int, shape: Shape, sum_: GradientSum, gradients: Sequence[Any]
    ) -> None:
        gradient = gradients[slot] if slot < len(gradients) else None
        # The node of a write to a view is its base's, and gets the gradient of all of that.
        if self._loss and gradient is not None and tensors.shape_of(gradient) == shape:
            if (total := sum_.add(gradient, is_retained=self._is_retained)) is not None:
                self._measure(total, into, "of_grad", self._loss, with_rows=True)
            else:  # on a device, the summary of the earlier pass may be still to come
                into.of_grad = None
                self.after_device_sync([], lambda _: setattr(into, "of_grad", None))

    @on(events.BeforeBackward)
    def before_backward(self, event: events.BeforeBackward) -> None:
        this = event.backward
        self._loss, self._is_retained = this.loss if this.is_loss else None, not this.frees
        for end, output in zip(this.ends, this.outputs, strict=True):
            if end and end.id not in self.state.log.graph.values:
                self._meet(end.id, output)
        if self.facts.has_untraced_ops:
            self._meet_weights(this)

    def _meet_weights(self, this: events.Backward) -> None:
        """Compiled code may use a weight without any call that a mode is shown."""
        for own in this.graph(self.state.key).values():
            for edge in (edge for node in own for edge in nodes.edges(node)):
                op = self.state.op_of_edge(edge) if type(edge) is compat.AccumulateGrad else None
                if op and op.id not in self.state.log.graph.values:
                    self._meet(op.id, edge.variable)

    @on(events.GradientSeen)
    def gradient_seen(self, event: events.GradientSeen) -> None:
        graph, number = self.state.log.graph, self.facts.leaves.ops[event.leaf.index].id
        earlier = self.state.log.previous
        known = graph.values.get(number) or (earlier and earlier.values.get(number))
        measured = graph.values[number] = graph.values.get(number) or Measured(
            known.of_value if known else None
        )
        self._measure(event.gradient, measured, "of_grad", self._loss if event.is_arrival else None)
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


def _is_frozen_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad


def _fill_in(waiting: _Waiting, numbers: Sequence[Any], rows: dict[str, Any]) -> None:
    stats, loss = waiting.summary.stats(numbers), waiting.loss
    stats = replace(stats, **rows) if rows else stats
    setattr(
        waiting.into, waiting.part, stats.times(1 / loss.scale) if loss and loss.scaled else stats
    )


def _fetch(parts: list[Tensor]) -> dict[int, tuple[float, ...]]:
    """The numbers in each of these flat tensors, by its `id`, with one transfer for each device."""
    fetched: dict[int, tuple[float, ...]] = {}
    with compat.no_dispatch():
        for device in {part.device for part in parts}:
            there = [part for part in parts if part.device == device]
            numbers = iter(torch.cat(there).tolist())
            fetched |= {id(part): tuple(itertools.islice(numbers, len(part))) for part in there}
    return fetched


def _source_of_copy(invocation: Invocation, output: Tensor) -> Tensor | None:
    """The device's tensor, if `output` is its copy on the host and was made without waiting."""
    if invocation.operator.name not in _COPIES or not output.is_cpu:
        return None
    if not (invocation.kwargs.get("non_blocking") or any(a is True for a in invocation.args)):
        return None
    source = next((each for each in tensors.gather(invocation.args) if not each.is_cpu), None)
    with compat.no_dispatch():
        return None if source is None else source.detach().to(output.dtype).expand(output.shape)
