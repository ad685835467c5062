"""A difference in a loss whose two sides are the same function of the same parameters."""

from __future__ import annotations

from torch import Tensor

from graphscope._facts.losses import CancellingFacts, EqualSides
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import norms
from graphscope._record.state.scalars import Numbers

_ROUND_OFF = 1e-6  # of a side's norm: a few roundings in float32


class CancellingSides(Detector):
    """In full steps, compares the size of such a difference with that of its first side.

    Two sides that stay equal while the weights and the data change have equal gradients, so the
    gradient of their difference is round-off. The weights may still move on that, as under Adam.
    """

    doing = "comparing the two sides of a difference"
    writes = (CancellingFacts,)

    @on(events.OpInspected)
    def inspected(self, event: events.OpInspected) -> None:
        op, sides = event.op, event.invocation.args
        if op.name != "sub" or not self.state.schedule.is_full or len(event.operands) != 2:
            return
        has_same_past = all(source and source.leaves == op.leaves for source in event.sources)
        if not (has_same_past and all(isinstance(each, Tensor) for each in sides)):
            return
        found, step = self.facts.section(CancellingFacts).equal, self.state.clock.step_under_way

        def came(numbers: Numbers) -> None:
            side, difference = numbers
            if not side or difference is None:
                return  # two zeros, as from a head that starts at zero, say nothing
            if not difference <= _ROUND_OFF * side:
                found.pop(op.site, None)
            elif op.site in found:
                found[op.site].passes += 1
            else:
                found[op.site] = EqualSides(op, step)
                self.keep_graph(op)
                self.examine_next_steps()

        self.after_device_sync([norms.norm(event.operands[0]), norms.norm(event.output)], came)
