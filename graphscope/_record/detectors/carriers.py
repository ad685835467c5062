"""What carries a graph into a backward that then fails."""

from __future__ import annotations

import sys

from graphscope._facts.flow import Op
from graphscope._facts.memory import CarrierFacts, Holder
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.detectors._tensors import source_of
from graphscope._record.intercept import errors, holders
from graphscope._record.intercept.frames import stack
from graphscope._record.intercept.holders import Reference


class Carriers(Detector):
    """Searches while the program's frames are still there. A healthy backward costs nothing."""

    doing = "looking for what holds an old graph"
    writes = (CarrierFacts,)

    @on(events.BackwardFailed)
    def failed(self, event: events.BackwardFailed) -> None:
        message, this, clock = str(event.error), event.backward, self.state.clock
        if errors.FREED not in message and errors.MODIFIED not in message:
            return
        own = self.facts.section(CarrierFacts)
        carried = this.carried(self.state.key, clock.last_update)
        if carried and clock.is_of_earlier_iteration(carried.id, this.root.leaves):
            own.of_earlier_steps.add(carried.id)
        found = holders.search(stack(sys._getframe(1)), self.state.frames)
        held: dict[Site | None, list[tuple[Op, Holder]]] = {}
        described: dict[Reference, Holder] = {}
        for reference in found.tensors:
            op = source_of(self.state, reference.value)
            if op is None or not op.leaves:
                continue
            holder = _sequence_around(reference)
            if holder not in described:
                described[holder] = found.describe(holder)
            held.setdefault(op.site, []).append((op, described[holder]))
        own.holders |= held


def _sequence_around(reference: Reference) -> Reference:
    """`state` for `state[0]`, because a position in a list or a pair tells the user nothing."""
    while (outer := reference.parent) and issubclass(type(outer.value), list | tuple):
        reference = outer
    return reference
