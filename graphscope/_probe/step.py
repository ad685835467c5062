"""One step's graph as a model: where the data enters, and where outputs meet their targets."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._probe.notes import OpNote
from graphscope._probe.replay import PassedGradient, Replay
from graphscope._record.events import Backward
from graphscope._record.intercept.tensors import is_plain

_MAX_OUTPUTS = 2
_MEETS_TARGET = operations.named("sub rsub mul gather")


class Output(NamedTuple):
    """A value that the loss compares with a target."""

    op: Op
    loss: Op
    target: Tensor | None
    edge: PassedGradient  # with the gradient that the loss sends it


class Step:
    """Finds the two ends of the model in a `Replay`. Each probe is handed one."""

    def __init__(self, graph: Replay, backward: Backward) -> None:
        self.graph = graph
        self.entries: list[OpNote] = []
        self.from_data: set[Op] = set()  # owes something to the data, unlike a transposed weight
        for op in sorted(graph.by_id.values(), key=lambda op: op.id):
            note, sees_data = graph.notes.get(op), not self.from_data.isdisjoint(graph.inputs(op))
            if note and note.data is not None and (note.call or not sees_data):
                self.entries.append(note)
                sees_data = True
            if sees_data:
                self.from_data.add(op)
        self.outputs = list(self._outputs(backward))

    def inputs_from_data(self, op: Op) -> list[Op]:
        return [
            parent for parent in dict.fromkeys(self.graph.inputs(op)) if parent in self.from_data
        ]

    def entries_of(self, output: Output) -> list[OpNote]:
        behind = set(self.graph.ancestors([output.op]))
        return [entry for entry in self.entries if entry.op in behind]

    def _outputs(self, backward: Backward) -> Iterator[Output]:
        graph, losses = self.graph, self._losses(backward)
        if not losses:
            return
        first = min(loss.id for loss in losses)
        found: dict[Op, Output] = {}
        for edge in graph.replay(self._seeds(backward), lambda op: op.id >= first):
            loss, op = graph.op_of[edge.consumer], graph.op_of.get(edge.node)
            if loss in losses and loss and op in self.from_data and op and op is not loss:
                note = graph.notes[loss]
                gradient = edge.gradient
                if is_plain(gradient) and gradient.numel() and gradient.shape == note.operand:
                    found.setdefault(loss, Output(op, loss, note.data, edge))
        yield from found.values()

    def side_outputs(self, backward: Backward) -> Iterator[Output]:
        """A model's softmax that meets no target itself, as a mixture's weights do not."""
        graph = self.graph
        covered = {op for output in self.outputs for op in graph.ancestors([output.op])}
        over_rows = operations.NORMALISES_ROWS & (
            operations.GIVES_PROBABILITIES | operations.GIVES_LOG_PROBABILITIES
        )
        apart = (op for op in self.from_data - covered if op.name in over_rows and op.module)
        last = max(apart, key=lambda op: op.id, default=None)
        if last is None or not self.outputs:
            return
        if not {output.op for output in self.outputs}.isdisjoint(graph.ancestors([last])):
            return
        for edge in graph.replay(self._seeds(backward), lambda op: op.id > last.id):
            user, op = graph.op_of.get(edge.consumer), graph.op_of.get(edge.node)
            if op is last and user and user is not last and is_plain(edge.gradient):
                yield Output(last, user, None, edge)
                return

    def _seeds(self, backward: Backward) -> list[PassedGradient]:
        return [
            PassedGradient(None, each.grad_fn, each.output_nr, torch.ones_like(each))
            for each in backward.outputs
            if each.grad_fn in self.graph.op_of and is_plain(each)
        ]

    def _losses(self, backward: Backward) -> list[Op]:
        """The losses to probe: the last of each line, those with most parameters first."""
        candidates = [op for op in self.graph.notes if op.name in operations.LOSSES]
        candidates = candidates or list(self._comparisons(backward))
        by_line = defaultdict(list)
        for op in sorted(candidates, key=lambda op: op.id):
            if self.inputs_from_data(op) and self.graph.notes[op].operand:
                by_line[op.site].append(op)
        lasts = [ops[-1] for ops in by_line.values()]
        return sorted(lasts, key=lambda op: -op.leaves.bit_count())[:_MAX_OUTPUTS]

    def _comparisons(self, backward: Backward) -> list[Op]:
        """In a hand-written loss, the operations that meet data after the last parameter."""
        graph = self.graph

        def has_no_parameter(op: Op) -> bool:
            sources = graph.notes[op].sources if op in graph.notes else 0
            return sources <= len(set(graph.inputs(op))) or _compares(graph, op)

        ends = [end for end in backward.ends if end]
        tail = {op for end in ends for op in graph.ancestors_among(end, has_no_parameter)}
        found = [op for op in tail if _compares(graph, op)]
        # A mask or a weight is applied later than the target is met.
        differences = [op for op in found if not op.name.startswith("mul")]
        return differences or found


def _compares(graph: Replay, op: Op) -> bool:
    note = graph.notes.get(op)
    return op.name in _MEETS_TARGET and note is not None and note.data is not None
