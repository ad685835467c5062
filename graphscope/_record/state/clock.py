"""The one clock, which tells an iteration, a backward and an update apart."""

from __future__ import annotations

import itertools
import threading

from graphscope._facts.flow import BEFORE_THE_TRACE, LeafSet
from graphscope._facts.places import Site
from graphscope._facts.record import ClockFacts
from graphscope._facts.training import Optimizer
from graphscope._record.intercept import compat


class Clock:
    """Counts what has run, and knows when each thing last did. Only observers advance it.

    Times come from `tick`, and are also the ids of operations.
    """

    def __init__(self, facts: ClockFacts) -> None:
        self.tick = itertools.count().__next__
        self.lock = threading.RLock()  # held while a backward is entered or left, or a report made
        self.last_graph_op = BEFORE_THE_TRACE
        self.last_backward = BEFORE_THE_TRACE
        self.last_free = BEFORE_THE_TRACE  # a backward without retain_graph
        self.last_update = BEFORE_THE_TRACE
        self.running = 0  # backward passes
        self.looks_closely: LeafSet = (
            0  # each operation that leads to one of these is `OpInspected`
        )
        self._by_hand = False  # an update by hand has been counted, and is still under way
        self.phase = 0  # changes with each backward and each update
        self.skipped_in_a_row = 0
        self._asked = BEFORE_THE_TRACE  # for that close look
        self._facts = facts
        self._threads: set[int] = set()  # that have stepped an optimizer
        self._updaters: set[object] = set()  # that have had their turn in this iteration
        self._updater: object = None  # the latest
        self._closer: object = None  # the last of the previous iteration
        self._stepped_inside = -1  # the backward that last held an update

    @property
    def graph_waits(self) -> bool:
        """Whether some graph has been built since a backward last freed one."""
        return self.last_graph_op > self.last_free

    @property
    def is_in_backward(self) -> bool:
        """Whether the calling thread is inside a backward that is being observed."""
        return self.running > 0 and compat.is_inside_backward()

    @property
    def ends_iteration(self) -> bool:
        """Whether the latest update is the one that ended the previous iteration."""
        return self._updater == self._closer

    def step(self, *, of_update: bool = False) -> int:
        """The step that is under way, from 1. Until there is an update, each backward is one."""
        facts = self._facts
        if self._by_hand:
            return facts.updates
        return facts.updates + 1 if facts.updates or of_update else max(facts.backwards, 1)

    def is_of_earlier_iteration(
        self, time: int, reach: LeafSet, optimizers: list[Optimizer]
    ) -> bool:
        """Whether all that train these leaves have had their turn since then."""
        holders = [each for each in optimizers if each.held & reach and each.active]
        return time < self.last_update and all(each.last_step > time for each in holders)

    def look_closely(self, leaves: LeafSet = -1) -> None:
        """Have every operation on the way to them `OpInspected`, in their next forward pass."""
        self.looks_closely |= leaves
        self._asked = self.tick()

    def backward_begins(self) -> None:
        self.running += 1
        self._facts.backwards += 1
        self._facts.overlapped |= self.running > 1

    def backward_returns(self, reach: LeafSet) -> None:
        self.running -= 1
        self.phase += 1
        if reach & self.looks_closely and self._asked < self.last_graph_op:
            self.looks_closely = 0

    def backward_succeeded(self, *, full: bool, frees: bool) -> None:
        self._facts.full_backwards += full
        self.last_backward = self.tick()
        if frees:
            self.last_free = self.last_backward

    def backward_failed(self) -> None:
        self._facts.failed_backwards += 1

    def unseen_backward(self) -> None:
        self._facts.backwards += 1

    def optimizer_stepped(
        self, optimizer: Optimizer, site: Site, *, nested: bool, unrecorded: bool = False
    ) -> bool:
        """Return whether this was an update of its own.

        A step inside another optimizer's is not. Steps from gradient hooks, one for each
        parameter, are one update together.
        """
        facts = self._facts
        self._by_hand = False
        self.last_update = optimizer.last_step = self.tick()
        self._threads.add(threading.get_ident())
        facts.overlapped |= self.running > 0 or len(self._threads) > 1
        repeats = self.running > 0 and self._stepped_inside == facts.backwards
        if self.running:
            self._stepped_inside = facts.backwards
        facts.unrecorded += unrecorded and not nested
        return self._count((optimizer, site), not nested and not repeats)

    def update_skipped(self) -> None:
        self._facts.skipped += 1
        self.skipped_in_a_row += 1

    def leaf_updated(self, site: Site) -> None:
        """By hand. The writes that follow one backward are one update together."""
        self._by_hand |= self._count(site, self.last_update < self.last_backward)
        self.last_update = self.tick()

    def hand_update_ended(self) -> None:
        self._by_hand = False

    def _count(self, updater: object, is_new: bool) -> bool:
        """An iteration is counted at its first update, which shows by an updater's second turn."""
        if is_new:
            self._facts.updates += 1
            self.phase += 1
            self.skipped_in_a_row = 0
            if updater in self._updaters or not self._updaters:
                self._facts.iterations += 1
                self._updaters.clear()
                self._closer = self._updater
            self._updaters.add(updater)
            self._updater = updater
        return is_new
