"""Telling from a few numbers in each turn of a loop whether something keeps growing."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Sequence

from torch import Tensor

from graphscope._facts.memory import Course, Turn

LEVELS = 3  # that a count must climb through before it is suspected
_MARKS = 16


def live_counts(key: object) -> tuple[int, int]:
    """Of tensors, and of the nodes that have this key in their metadata; each plus a constant."""
    return sys.getrefcount(Tensor), sys.getrefcount(key)


class Gauge:
    """A count that is read once in each turn, such as that of all live tensors.

    It climbs when its floor does. A count that goes up and down with the length of each batch soon
    returns to an earlier level, and a count that leaks never does.
    """

    def __init__(self) -> None:
        self.value: int | None = None
        self.explained = 0.0  # the rise in each turn that known piles account for
        self._excess = 0.0
        self._floors: deque[float] = deque(maxlen=LEVELS)

    def read(self, value: int) -> bool:
        """Return whether it has risen by more than is explained."""
        rise = 0.0 if self.value is None else value - self.value - self.explained
        self.value = value
        self._move(rise)
        return rise >= 0.5

    def correct(self, value: int) -> None:
        """Read it again in the same turn."""
        self._floors.pop()
        self._move(value - (self.value or 0))
        self.value = value

    def _move(self, rise: float) -> None:
        self._excess += rise
        floors = self._floors
        while floors and floors[-1] > self._excess - 0.5:  # a count rises by one at least
            floors.pop()
        floors.append(self._excess)

    @property
    def is_climbing(self) -> bool:
        return len(self._floors) == LEVELS

    def restart(self, explained: float) -> None:
        self.explained = max(explained, 0)
        self._floors = deque([self._excess], maxlen=LEVELS)


class Loop:
    """One of the program's loops, with a gauge of live tensors and a gauge of live nodes."""

    def __init__(self, turn: Turn, key: object) -> None:
        self.turn = turn
        self.key = key  # which tells it from another loop of its sort
        self.turns = 0
        self.latest = 0  # the time of the latest turn
        self.has_risen = False  # in the latest turn
        self.in_eval = False  # its module was in `eval()` mode in the latest turn
        self.gauges = Gauge(), Gauge()
        self.marks: deque[int] = deque(maxlen=_MARKS)  # the times of the turns with a rise

    def read(self, counts: Sequence[int], now: int) -> None:
        self.turns, self.latest = self.turns + 1, now
        tensors, nodes = self.gauges
        self.has_risen = tensors.read(counts[0]) | nodes.read(counts[1])
        if self.has_risen or not self.marks:
            self.marks.append(now)

    def correct(self, counts: Sequence[int]) -> None:
        for gauge, count in zip(self.gauges, counts, strict=True):
            gauge.correct(count)

    def expect(self, rates: Sequence[float] | None) -> None:
        """Start afresh, with the rise in each turn that is explained, if that has changed."""
        for number, gauge in enumerate(self.gauges):
            gauge.restart(rates[number] if rates else gauge.explained)

    @property
    def is_climbing(self) -> bool:
        return self.gauges[0].is_climbing or self.gauges[1].is_climbing


class Patience:
    """Spaces out the searches in one sort of loop, so that their number is logarithmic."""

    def __init__(self) -> None:
        self.turns = 0
        self._latest = 0  # the turn in which a search last began
        self._wait = 0.25  # turns
        self._is_refunded = True

    @property
    def has_waited(self) -> bool:
        return self.turns >= self._latest + self._wait

    def spend(self) -> None:
        self._latest, self._wait, self._is_refunded = self.turns, 4 * self._wait, False

    def refund(self) -> None:
        """A search that finds a new pile lengthens the wait only a little."""
        if not self._is_refunded:
            self._wait, self._is_refunded = self._wait * 1.5 / 4, True


class SizeTrend:
    """The size of one pile from turn to turn."""

    def __init__(self, size: int, interval: int) -> None:
        self.course = Course.GROWING
        self._highest = size
        self._interval = max(interval, 1)  # the most turns that it has taken to grow
        self._waited = 0  # turns, since it last grew
        self._bound = 0  # the size at which it stopped, or was emptied

    def read(self, size: int) -> None:
        self._waited += 1
        if size > self._highest:
            self._highest, self._interval, self._waited = size, max(self._interval, self._waited), 0
            # A list that is emptied after each epoch passes its record when an epoch is longer.
            if size >= 2 * self._bound:
                self.course = Course.GROWING
        elif not self.read_between_turns(size) and self._waited >= 2 * self._interval:
            self._settle(Course.STOPPED)

    def read_between_turns(self, size: int) -> bool:
        """While its loop is not running, it cannot be expected to grow. Return if it shrank."""
        if has_shrunk := 2 * size <= self._highest:
            self._settle(Course.EMPTIED)
        return has_shrunk

    def _settle(self, course: Course) -> None:
        if self.course is Course.GROWING:
            self.course, self._bound = course, self._highest
