"""Do different samples get the same output, and from which operation on?"""

from __future__ import annotations

from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._facts.probing import Collapse
from graphscope._probe.dependence import Dependence
from graphscope._probe.notes import OpNote
from graphscope._probe.step import Output, Step

# Of a tensor's largest value. Equal rows may differ by round-off, as kernels treat them in blocks.
_EQUAL = 1e-6
_DISTINCT = 1e-3  # rows that fade together over many layers become equal at no one operation
_MAY_DROP = operations.DROPOUTS | operations.ATTENDS | operations.RECURRENT


class CollapseProbe:
    """Tests one output of one step, from what the forward pass noted. `Structure` runs it."""

    def __init__(self, step: Step, output: Output) -> None:
        self._step = step
        self._output = output
        self._notes = step.graph.notes
        self._entries = {entry.op: entry for entry in step.entries_of(output)}
        self._samples = output.edge.gradient.shape[0]

    @property
    def can_tell(self) -> bool:
        """Whether the output has a row for each sample of a batch, and those are not all alike."""
        return self._samples > 1 and any(map(self._differs, self._entries.values()))

    def run(self, updates: int) -> Collapse | None:
        step = self._step
        equal: set[Op] = set()
        noisy: set[Op] = set()  # equal, but for dropout
        behind = step.graph.ancestors_among(self._output.op, step.from_data.__contains__)
        for op in sorted(behind, key=lambda op: op.id):
            spread, parents = self._spread(op), step.inputs_from_data(op)
            if spread is not None and spread <= _EQUAL:
                equal.add(op)
            elif parents and equal.issuperset(parents) and not self._takes_data(op):
                if op.name in operations.DROPOUTS or not noisy.isdisjoint(parents):
                    noisy.add(op)
                if op in noisy or spread is None:
                    equal.add(op)
        if self._output.op not in equal:
            has_dropout = any(op.name in _MAY_DROP for op in behind)
            return self._by_dependence(behind, updates) if has_dropout else None
        firsts = (
            op
            for op in step.graph.ancestors_among(self._output.op, equal.__contains__)
            if self._joins(op, equal)
        )
        if (first := next(firsts, None)) is None:
            return None
        picked_from = step.graph.ancestors_among(first, lambda op: op.name in operations.SELECTS)
        if any(op.name in operations.STACKS and self._takes_data(op) for op in picked_from):
            return None  # a constant that was packed beside the output, and is taken out again
        op = self._pooling(first) or first
        return Collapse(op, self._samples, updates, bool(self._notes[op].by_zeros))

    def _by_dependence(self, behind: list[Op], updates: int) -> Collapse | None:
        """Find a collapse behind dropout, by whether the output reads only what samples share."""
        picks = (op for op in behind if op.name in operations.PICKS and self._drops_time(op))
        if (op := next(picks, None)) is None or not self._output.edge.gradient.any():
            return None
        dependence = Dependence(self._step, self._output, self._output.edge.gradient.clone())
        for entry in filter(self._differs, self._entries.values()):
            data, gradient = entry.data, dependence.at(entry)
            if data is None or gradient is None or gradient.dim() != 3 or data.dim() < 2:
                return None
            if gradient.shape[:2] != data.shape[:2]:
                return None
            if len(data) != self._samples:
                data, gradient = data.transpose(0, 1), gradient.transpose(0, 1)
            read = data[:, (gradient != 0).any(2).any(0).to(data.device)]
            if not read.numel() or (read != read[:1]).any():
                return None
        return Collapse(op, self._samples, updates, dependence.has_idle_branch)

    def _drops_time(self, op: Op) -> bool:
        is_of_sequence = op in self._notes and len(self._notes[op].operand) == 3
        return is_of_sequence and len(op.shape or ()) == 2

    def _joins(self, op: Op, equal: set[Op]) -> bool:
        """Whether the operands still tell the samples apart, although the result does not."""
        if op not in self._notes:
            return False
        if op in self._entries:
            return self._differs(self._entries[op])
        spreads = [self._spread(p) for p in self._step.inputs_from_data(op) if p not in equal]
        return any(spread is None or spread > _DISTINCT for spread in spreads)

    def _pooling(self, op: Op) -> Op | None:
        """The operation that dropped the samples' axis, if `op` only brings it back."""
        dropped = None
        while parents := [p for p in self._step.inputs_from_data(op) if p in self._notes]:
            op = parents[-1]
            if self._samples in (op.shape or ())[:2]:
                break
            dropped = op
        return dropped

    def _spread(self, op: Op) -> float | None:
        """How far the samples' values differ. None if no leading axis can be theirs."""
        note, shape = self._notes.get(op), op.shape or ()
        axes = [a for a, n in enumerate(shape[: 2 if len(shape) > 2 else 1]) if n == self._samples]
        if note is None or note.spread is None or not axes:
            return None
        *ranges, largest = note.spread.tolist()
        return float(max(ranges[axis] for axis in axes) / largest) if largest else 0.0

    def _takes_data(self, op: Op) -> bool:
        return op not in self._notes or self._notes[op].data is not None

    def _differs(self, entry: OpNote) -> bool:
        data = entry.data
        assert data is not None
        axes = [axis for axis, size in enumerate(data.shape[:2]) if size == self._samples]
        return bool(axes) and bool((data != data.narrow(axes[0], 0, 1)).any())
