"""What was alive when an allocation failed. Nothing here allocates on the device."""

from __future__ import annotations

import re
import sys
import traceback

import torch

from graphscope._facts.memory import PeakFacts, Phase
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.detectors._ledger import Ledger, allocator_figure
from graphscope._record.detectors._tensors import maker_of, whole_of
from graphscope._record.intercept import compat, holders, nodes
from graphscope._record.intercept.frames import stack

_REQUEST = re.compile(r"tried to allocate ([\d.]+) ?(bytes|[KMGT]i?B)", re.IGNORECASE)
_UNITS = "BKMGT"


class OutOfMemory(Detector):
    """Takes stock at the failure itself, because unwinding the stack frees the temporaries.

    The program may handle the error, as a search for a batch size does. So the stock is only
    reported if that error goes on to end the block.
    """

    doing = "examining an out-of-memory error"
    writes = (PeakFacts,)
    _latest: tuple[str, PeakFacts] | None = None  # with the error's text

    @on(events.Refused)
    def refused(self, event: events.Refused) -> None:
        if compat.is_out_of_memory(event.error):
            phase = Phase.BACKWARD if compat.is_inside_backward() else Phase.FORWARD
            self._take_stock(event.error, phase, event.site)

    @on(events.BackwardFailed)
    def backward_failed(self, event: events.BackwardFailed) -> None:
        if compat.is_out_of_memory(event.error) and not self._has_stock_of(event.error):
            self._take_stock(event.error, Phase.BACKWARD, event.backward.site)

    @on(events.AfterBackward)
    def after_backward(self, event: events.AfterBackward) -> None:
        self._latest = None  # the program has recovered

    @on(events.Crashed)
    def crashed(self, event: events.Crashed) -> None:
        error = event.error
        if not compat.is_out_of_memory(error):
            return
        if not self._has_stock_of(error):  # an optimizer or compiled code raised it
            lines = list(traceback.walk_tb(error.__traceback__))
            places = (self.state.frames.place_in_program(f.f_code, n) for f, n in reversed(lines))
            place = next(filter(None, places), None)
            is_update = any(frame.f_code is compat.OPTIMIZER_STEP for frame, _ in lines)
            phase = Phase.UPDATE if is_update else Phase.FORWARD
            self._take_stock(error, phase, Site(place) if place else None)
        assert self._latest is not None
        self.facts.sections[PeakFacts] = self._latest[1]

    def _has_stock_of(self, error: BaseException) -> bool:
        return self._latest is not None and self._latest[0] == str(error)

    def _take_stock(self, error: BaseException, phase: Phase, site: Site | None) -> None:
        ledger = Ledger(self.state)
        unwound = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        ledger.add_reachable([*reversed(unwound), *stack(sys._getframe(1))])
        # An operand such as the `model(x)` of `loss(model(x), y)` is in no variable.
        unnamed = [each for each in holders.all_tensors() if maker_of(self.state, each)]
        for tensor in unnamed:
            ledger.add_found(tensor)
        ledger.add_graphs(filter(None, {nodes.node_of(whole_of(each)) for each in unnamed}))
        ledger.mark()
        is_of_device = isinstance(error, torch.OutOfMemoryError)
        device = ledger.fullest()[0] if is_of_device else torch.device("cpu")
        clock = self.state.clock
        stock = PeakFacts(
            list(ledger.marked(device)),
            str(device),
            clock.step_under_way if phase is Phase.FORWARD else clock.step,
            phase,
            site,
            allocator_figure(device, "memory_allocated"),
            failed=True,
            requested=_requested(str(error)),
        )
        self._latest = str(error), stock


def _requested(message: str) -> int | None:
    """Each allocator says how much it was asked for. CUDA's rounds that to two decimals."""
    match = _REQUEST.search(message)
    return round(float(match[1]) * 1024 ** _UNITS.index(match[2][0].upper())) if match else None
