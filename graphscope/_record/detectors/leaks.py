"""Noticing graphs that outlive their step."""

from __future__ import annotations

import gc
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass

from torch import UntypedStorage

from graphscope._facts import operations
from graphscope._facts.flow import NO_GRAPH, Op
from graphscope._facts.incidents import BoundedPile, Leak, LeakKind, PileUsed
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept.frames import CallSite
from graphscope._record.state.shared import State
from graphscope._record.state.storages import storage_of

_IN_A_ROW = 3  # steps whose graphs are alive together
_REMEMBERED = 64  # steps
_TOKEN = "graphscope.token"


class _Token:
    """Kept in a node's metadata, so it lives exactly as long as the node."""


@dataclass(slots=True)
class _Sample:
    """The first value that one call made in one step."""

    op: Op
    step: int
    token: weakref.ref[_Token]
    storage: weakref.ref[UntypedStorage] | None
    differentiated: bool = False

    @property
    def is_stored(self) -> bool:
        """With its value. A hook of torch's own may hold on to a node alone."""
        return self.token() is not None and (self.storage is None or self.storage() is not None)


class Leaks(Detector):
    """Counts the steps that a graph spans, and asks a few nodes of each step whether they live."""

    doing = "looking for graphs that pile up"
    writes = (Leak, PileUsed, BoundedPile)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._clock = self.state.clock
        self._growth: dict[Site | None, tuple[int, int]] = {}
        self._sums: dict[Site | None, int] = {}
        self._samples: defaultdict[CallSite, deque[_Sample]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED)
        )
        self._suspected: dict[Site | None, Op] = {}
        self._outlived_collection: dict[Site | None, bool] = {}
        self._piles: dict[CallSite, tuple[int, int]] = {}  # how many live, and for how many steps
        self._checked = -1  # the step

    @on(events.OpInspected)
    def sample(self, event: events.OpInspected) -> None:
        samples, step = self._samples[event.invocation.call], self.facts.clock.iterations
        if not samples or samples[-1].step != step:
            token = event.node.metadata.setdefault(_TOKEN, _Token())  # an outer trace may have one
            storage = storage_of(event.output)
            memory = None if storage is None else weakref.ref(storage)
            samples.append(_Sample(event.op, step, weakref.ref(token), memory))

    @on(events.Carried)
    def carried(self, event: events.Carried) -> None:
        self._count_generations(event.op, [source for source in event.sources if source])

    def _count_generations(self, op: Op, operands: list[Op]) -> None:
        """Count the steps that an operation's graph spans. A line that keeps adding one leaks."""
        step = self._clock.last_update
        old = [
            each
            for each in operands
            if each.id < step and each.oldest_op_id != NO_GRAPH and each.leaves
        ]
        if not old:
            return
        op.generations = max(op.generations, 1 + max(each.generations for each in old))
        most, times = self._growth.get(op.site, (0, 0))
        if op.generations > most:
            self._growth[op.site] = (op.generations, times + 1)
            if times + 1 >= _IN_A_ROW:
                self._report(Leak(op.site, LeakKind.CHAINED, op))

    @on(events.Computed, operations.SUMS)
    def summed(self, event: events.Computed) -> None:
        """A total of whole forward passes."""
        op = event.op
        if op is None or op.shape not in ((), (1,)) or not op.leaves:
            return
        operands = [source for source in event.sources if source]
        if len(operands) != 2:
            return
        total, addend = sorted(operands, key=lambda each: each.id)
        fresh = (
            addend.leaves
            and max(total.id, self._clock.last_backward) < addend.oldest_op_id < NO_GRAPH
        )
        if fresh and total.leaves and total.site == op.site:
            self._sums[op.site] = times = self._sums.get(op.site, 1) + 1
            if times >= _IN_A_ROW:
                self._report(Leak(op.site, LeakKind.SUMMED, op))

    @on(events.BeforeBackward)
    def backward(self, event: events.BeforeBackward) -> None:
        root = event.backward.root
        if not event.backward.is_full:
            return
        for site, first in list(self._suspected.items()):
            if (
                event.backward.frees
                and root.oldest_op_id <= first.id
                and root.leaves & first.leaves
            ):
                self.report(PileUsed(site))
                del self._suspected[site]
        for site in [site for site in self._sums if site not in self._suspected]:
            del self._sums[site]
        if self._checked != self.facts.clock.iterations:
            self._checked = self.facts.clock.iterations
            self._check_stored(before=self._checked)
        for samples in self._samples.values():
            samples[-1].differentiated |= samples[-1].op.id >= root.oldest_op_id

    @on(events.Reporting)
    def ending(self, event: events.Reporting) -> None:
        if event.ended_normally:
            self._check_stored(before=self.facts.clock.iterations + 1)

    def _check_stored(self, before: int) -> None:
        self._count_piles(before)
        stored = self._stored(before)
        if stored is None:
            return
        if stored.op.site not in self._outlived_collection:
            gc.collect()  # graphs that only wait for the collector are no leak
            self._outlived_collection[stored.op.site] = stored.is_stored
        if self._outlived_collection[stored.op.site]:
            pile = LeakKind.KEPT if stored.differentiated else LeakKind.KEPT_UNUSED
            self._report(Leak(stored.op.site, pile, stored.op))

    def _count_piles(self, before: int) -> None:
        """A dict of each task's latest loss, or a cache, stops growing."""
        for call, samples in self._samples.items() if self._suspected else ():
            if call.site in self._suspected:
                alive = sum(each.step < before and each.is_stored for each in samples)
                earlier, steps = self._piles.get(call, (0, 0))
                self._piles[call] = alive, steps + 1 if alive == earlier else 0
                if steps + 1 == _IN_A_ROW and earlier == alive and 0 < alive < _REMEMBERED - 1:
                    self.report(BoundedPile(call.site))

    def _stored(self, before: int) -> _Sample | None:
        """The last value in a step of which several steps' versions are alive."""
        found = None
        for samples in self._samples.values():
            if len(samples) >= _IN_A_ROW and samples[-_IN_A_ROW].is_stored:
                earlier = [each for each in samples if each.step < before][-_IN_A_ROW:]
                piled = len(earlier) == _IN_A_ROW and all(each.is_stored for each in earlier)
                if piled and (found is None or earlier[0].op.id > found.op.id):
                    found = earlier[0]
        return found

    def _report(self, leak: Leak) -> None:
        self._suspected.setdefault(leak.site, leak.value)
        self.report(leak, leak.value)
