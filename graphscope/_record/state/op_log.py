"""The most recent operations, for the picture."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from graphscope._facts.flow import Op, OpGraph

STRETCH = 10_000  # operations
STRETCHES = 4
MAX_SNAPSHOTS = 12


class OpLog:
    """Keeps the last few stretches of operations. `Flow` fills it, and a backward turns it."""

    def __init__(self, snapshots: list[OpGraph]) -> None:
        self.current: list[Op] = []
        self._snapshots = snapshots
        self._earlier: deque[list[Op]] = deque(maxlen=STRETCHES - 1)

    def append(self, op: Op) -> None:
        self.current.append(op)
        if len(self.current) >= STRETCH:
            self.turn()

    def turn(self) -> None:
        """Start a new stretch, and forget the oldest."""
        if self.current:
            self._earlier.append(self.current)
            self.current = []

    def snapshot(self, roots: Iterable[Op | None], accused: Iterable[Op | None] = ()) -> OpGraph:
        ends = [op for op in roots if op]
        stretches = (*self._earlier, self.current[:])
        return OpGraph(tuple(op.id for op in ends), stretches, [*ends, *filter(None, accused)])

    def keep(self, snapshot: OpGraph) -> None:
        """Keep a snapshot for the picture; the latest takes the last place once all are taken."""
        self._snapshots[MAX_SNAPSHOTS - 1 :] = [snapshot]

    def keep_only(self, snapshot: OpGraph) -> None:
        self._snapshots[:] = [snapshot]
