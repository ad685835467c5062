"""Which of the data on the graph is a module's own, and no input of it."""

from __future__ import annotations

from graphscope._facts.models import BufferFacts
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat
from graphscope._record.state.leaves import can_track

_MAX_BUFFERS = 20_000  # a module may be built in every step


class Buffers(Detector):
    """Notes the operation that made each buffer, when its module first runs."""

    doing = "naming buffers"
    writes = (BufferFacts,)

    @on(events.ModuleMet)
    def met(self, event: events.ModuleMet) -> None:
        owners = self.facts.section(BufferFacts).owners
        for name, buffer in compat.own_buffers(event.module).items():
            op = self.state.op_of_data(buffer) if can_track(buffer) else None
            if op and len(owners) < _MAX_BUFFERS:
                owners[op.id] = event.fact, name
