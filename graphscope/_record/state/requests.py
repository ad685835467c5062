"""Which detectors have asked to see more operations than the usual few."""

from __future__ import annotations

from graphscope._facts.flow import LeafSet, Op, union
from graphscope._record.intercept.frames import CallSite
from graphscope._record.state.clock import Clock


class Requests:
    """Holds each detector's own request, so that one detector's cannot change what another gets."""

    def __init__(self, clock: Clock) -> None:
        self.leaves: LeafSet = 0  # that anyone has asked about, for the hot path
        self._clock = clock
        self._asked: dict[object, tuple[LeafSet, int]] = {}  # by whom, and when

    def inspect_all_ops(self, asker: object, leaves: LeafSet = -1) -> None:
        """Have every operation behind these leaves `OpInspected`, in their next forward pass."""
        self._asked[asker] = self.of(asker) | leaves, self._clock.tick()
        self.leaves |= leaves

    def of(self, asker: object) -> LeafSet:
        return self._asked.get(asker, (0, 0))[0]

    def take_askers(self, op: Op, call: CallSite) -> frozenset[object]:
        askers, call.asked_by = call.asked_by, frozenset()
        return askers.union(who for who, (leaves, _) in self._asked.items() if leaves & op.leaves)

    def backward_returned(self, reached: LeafSet) -> None:
        """A request is met by the first backward through a forward pass that came after it."""
        for asker, (leaves, time) in list(self._asked.items()):
            if leaves & reached and time < self._clock.last_graph_op:
                del self._asked[asker]
        self.leaves = union(leaves for leaves, _ in self._asked.values())
