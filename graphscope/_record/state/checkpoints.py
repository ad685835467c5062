"""The operations of each checkpointed call, and how its recompute matches up with them.

A reentrant checkpoint runs its forward pass with grad mode off, so only its recompute shows which
values are on the graph. Each operation of that recompute takes over the id of the operation that it
repeats. The graph of the step then has one copy of it, as it would without the checkpoint.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from graphscope._facts.checkpoints import Departure, Difference, TensorInfo
from graphscope._facts.flow import Checkpoint, LeafSet, Op, union
from graphscope._facts.memory import Holder
from graphscope._facts.places import Site
from graphscope._record.intercept import tensors
from graphscope._record.state.clock import Clock

# The ids that are left free after each operation. They keep the graph in the order of its ids when
# the recompute has more, such as the node of a custom Function.
_SPARE_IDS = 4


class _Recorded(NamedTuple):
    """An operation of the forward pass."""

    op: Op
    operands: list[TensorInfo]


@dataclass(eq=False)
class Forward:
    """The first run of a checkpointed function."""

    checkpoint: Checkpoint
    recorded: list[_Recorded] = field(default_factory=list)


class Recompute:
    """A later run. It pairs its operations with those of the first by line and by turn."""

    def __init__(
        self, forward: Forward, inputs: dict[int, Op], holder_of: Callable[[Op], Holder | None]
    ) -> None:
        self.is_reentrant = forward.checkpoint.is_reentrant
        self.checkpoint = forward.checkpoint
        self.inputs = inputs  # by the id of the detached copy that the function is given
        self._holder_of = holder_of
        self._recorded = forward.recorded
        self._made = {each.op for each in forward.recorded}
        self._waiting: defaultdict[object, deque[int]] = defaultdict(deque)
        for position, (op, _) in enumerate(forward.recorded):
            self._waiting[op.name, op.site and op.site.place].append(position)
        self._position = -1  # of the operation that was repeated last
        self._free_ids: list[int] = []
        self._first: tuple[int, Difference] | None = None

    def repeat(
        self, name: str, site: Site, operands: list[TensorInfo], result: TensorInfo | None
    ) -> Op | None:
        """Return the operation of the forward pass that this one repeats, if there is one."""
        waiting = self._waiting.get((name, site.place))
        if not waiting:
            for now in (each for each in operands if each.source in self._made):
                self._read_left_over(name, site, now)
            if not site.torch_frame and any(each.requires_grad for each in operands):
                self._differs(Difference(Departure.ADDED, name, site))
            return None
        self._position = waiting.popleft()
        op, before = self._recorded[self._position]
        self._free_ids = [op.id + n for n in range(_SPARE_IDS, 0, -1)]
        for was, now in zip(before, operands, strict=False):
            if now.source in self._made and now.source is not was.source:
                self._read_left_over(name, site, now)
            elif self._is_other(was, now):
                self._differs(Difference(Departure.OPERAND, name, site, was, now))
        if result and op.dtype and not op.results and result[:2] != (op.shape, op.dtype):
            was = TensorInfo(op.shape or (), op.dtype, result.requires_grad)
            self._differs(Difference(Departure.RESULT, name, site, was, result))
        return op

    @property
    def leaves(self) -> LeafSet:
        """Those that the forward pass read."""
        sources = (each.source for _, operands in self._recorded for each in operands)
        return union(op.leaves for op in sources if op and op.leaf is not None)

    def free_id(self) -> int | None:
        return self._free_ids.pop() if self._free_ids else None

    def _read_left_over(self, name: str, site: Site, operand: TensorInfo) -> None:
        if self._first is None and operand.source:
            holder = self._holder_of(operand.source)
            self._differs(Difference(Departure.LEFT_OVER, name, site, operand, operand, holder))

    def _is_other(self, was: TensorInfo, now: TensorInfo) -> bool:
        if was.source and now.source and was.source.leaf != now.source.leaf:
            return True
        # With grad mode off, no value of a reentrant forward pass requires grad.
        compared = 2 if self.is_reentrant else 3
        return was[:compared] != now[:compared]

    def _differs(self, difference: Difference) -> None:
        self._first = self._first or (self._position, difference)

    def first_difference(self, *, is_complete: bool) -> Difference | None:
        """A recompute that raised, or that torch ended early, has not skipped what it lacks."""
        end = len(self._recorded) if is_complete else self._position
        end, difference = self._first or (end, None)
        for position in sorted(each for waiting in self._waiting.values() for each in waiting):
            op, operands = self._recorded[position]
            is_own = op.site and not op.site.torch_frame  # FSDP's hooks act only in forward
            if position < end and is_own and any(each.requires_grad for each in operands):
                return Difference(Departure.SKIPPED, op.name, op.site)
        return difference


class _Thread(threading.local):
    """A device's thread recomputes while another may be in a forward pass."""

    def __init__(self) -> None:
        self.runs: list[Forward | Recompute] = []  # the innermost last
        self.operands: object = None  # of the latest operation


class Checkpoints:
    """Knows which checkpointed functions are running. `Flow` shows it each `Op` made meanwhile."""

    def __init__(self, clock: Clock) -> None:
        self.running: set[Forward | Recompute] = set()  # on any thread, for the hot path
        self._clock = clock
        self._thread = _Thread()

    def begin(self, run: Forward | Recompute) -> None:
        self._thread.runs.append(run)
        self.running.add(run)

    def end(self, run: Forward | Recompute) -> None:
        if run in self._thread.runs:
            self._thread.runs.remove(run)
        self.running.discard(run)
        self._thread.operands = None

    @property
    def recompute(self) -> Recompute | None:
        """The innermost one on this thread."""
        runs = reversed(self._thread.runs)
        return next((run for run in runs if isinstance(run, Recompute)), None)

    def input_of(self, tensor: Tensor) -> Op | None:
        """The value that this leaf stands for, if it is an input of a reentrant recompute."""
        recompute = self.recompute if self.running else None
        return recompute.inputs.get(id(tensor)) if recompute else None

    def place(self, op: Op, sources: Sequence[Op | None], operands: Sequence[Tensor]) -> None:
        """Note a new `Op` in each forward pass that is running, or give it an earlier one's id."""
        thread = self._thread
        # `max` makes one Op for its values and another for its indices.
        is_second = bool(operands) and operands is thread.operands
        thread.operands = operands
        read = list(map(describe, operands, sources))
        forwards: list[Forward] = []
        for run in reversed(thread.runs):
            if isinstance(run, Forward):
                forwards.append(run)
                op.checkpoint = run.checkpoint if run.checkpoint.is_reentrant else op.checkpoint
            else:
                if run.is_reentrant:
                    self._take_over(op, run, None if is_second else read)
                break
        else:
            for _ in range(_SPARE_IDS if op.checkpoint else 0):
                self._clock.tick()
        for forward in () if is_second else forwards:
            forward.recorded.append(_Recorded(op, read))

    def _take_over(self, op: Op, recompute: Recompute, read: list[TensorInfo] | None) -> None:
        op.checkpoint = recompute.checkpoint
        twin = None
        if op.site and read is not None:
            twin = recompute.repeat(op.name, op.site, read, None)
        if twin:
            op.id, op.call, op.results = twin.id, twin.call, twin.results
            op.checkpoint = twin.checkpoint
        else:
            op.id = recompute.free_id() or op.id


def describe(tensor: Tensor, source: Op | None = None) -> TensorInfo:
    dtype = tensors.dtype_name(tensor.dtype)
    return TensorInfo(tensors.shape_of(tensor), dtype, tensor.requires_grad, source)
