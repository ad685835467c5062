"""The one clock, which tells an iteration, a backward and an update apart."""

from __future__ import annotations

import itertools
import threading

from graphscope._facts.flow import BEFORE_THE_TRACE
from graphscope._facts.places import Site
from graphscope._facts.record import ClockFacts
from graphscope._facts.training import Optimizer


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
        self.looks_closely = False
        self._facts = facts
        self._threads: set[int] = set()  # that have stepped an optimizer
        self._updaters: set[Optimizer | Site] = set()  # that have had their turn in this iteration
        self._stepped_inside = -1  # the backward that last held an update

    @property
    def graph_waits(self) -> bool:
        """Whether some graph has been built since a backward last freed one."""
        return self.last_graph_op > self.last_free

    def look_closely(self) -> None:
        """Have every operation `Sampled`, until the next backward has ended."""
        self.looks_closely = True

    def backward_begins(self) -> None:
        self.running += 1
        self._facts.backwards += 1
        self._facts.overlapped |= self.running > 1

    def backward_returns(self) -> None:
        self.running -= 1
        self.looks_closely = False

    def backward_succeeded(self, *, full: bool, frees: bool) -> None:
        self._facts.full_backwards += full
        self.last_backward = self.tick()
        if frees:
            self.last_free = self.last_backward

    def backward_failed(self) -> None:
        self._facts.failed_backwards += 1

    def unseen_backward(self) -> None:
        self._facts.backwards += 1

    def optimizer_stepped(self, optimizer: Optimizer, *, nested: bool) -> bool:
        """Return whether this was an update of its own.

        A step inside another optimizer's is not. Steps from gradient hooks, one for each
        parameter, are one update together.
        """
        facts = self._facts
        self.last_update = self.tick()
        self._threads.add(threading.get_ident())
        facts.overlapped |= self.running > 0 or len(self._threads) > 1
        repeats = self.running > 0 and self._stepped_inside == facts.backwards
        if self.running:
            self._stepped_inside = facts.backwards
        return self._count(optimizer, not nested and not repeats)

    def leaf_updated(self, site: Site) -> bool:
        """By hand. The writes that follow one backward are one update together."""
        is_first = self.last_update < self.last_backward
        self.last_update = self.tick()
        return self._count(site, is_first)

    def _count(self, updater: Optimizer | Site, is_new: bool) -> bool:
        """An iteration is counted at its first update, which shows by an updater's second turn."""
        if is_new:
            self._facts.updates += 1
            if updater in self._updaters or not self._updaters:
                self._facts.iterations += 1
                self._updaters.clear()
            self._updaters.add(updater)
        return is_new
