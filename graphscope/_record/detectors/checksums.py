"""Whether each parameter and buffer is still as it was when its model was first met."""

from __future__ import annotations

from torch import nn

from graphscope._facts.flow import Module
from graphscope._facts.models import ChecksumFacts
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, fingerprints
from graphscope._record.state.leaves import can_track
from graphscope._record.state.shared import State

_LAST_BUFFERS = (
    100  # backward passes, after which a new module that has only buffers is passed over
)


class Checksums(Detector):
    """Reads each tensor twice: when the block meets its module, and when a report is made."""

    doing = "checking what has changed"
    writes = (ChecksumFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(ChecksumFacts)

    @on(events.ModuleMet)
    def met(self, event: events.ModuleMet) -> None:
        # A layer that is built in every step would pile up, and has nothing to stay as.
        if event.fact not in self._own.first and not self._is_rebuilt(event.module):
            self._measure(event.module, event.fact, self._own.first)

    def _is_rebuilt(self, module: nn.Module) -> bool:
        leaves = list(map(self.state.leaf_of, compat.own_parameters(module).values()))
        is_late = self.facts.clock.backwards > _LAST_BUFFERS
        return any(leaf and leaf.reuse_count for leaf in leaves) if leaves else is_late

    @on(events.Finishing)
    def finishing(self, event: events.Finishing) -> None:
        self._own.last.clear()
        for module, fact in self.state.modules():
            if fact in self._own.first:
                self._measure(module, fact, self._own.last)

    def _measure(
        self, module: nn.Module, fact: Module, into: dict[Module, dict[str, float | None]]
    ) -> None:
        owned = dict([*compat.own_parameters(module).items(), *compat.own_buffers(module).items()])
        tensors = {name: each for name, each in owned.items() if can_track(each)}
        if tensors:
            into[fact] = sums = dict.fromkeys(tensors)
            names = list(tensors)
            readings = [
                None if fact.sharded else fingerprints.checksum(t) for t in tensors.values()
            ]
            self.later(readings, lambda numbers: sums.update(zip(names, numbers, strict=True)))
