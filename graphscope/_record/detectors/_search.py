"""Comparing censuses, to find the holders that have more in each turn of a loop."""

from __future__ import annotations

import bisect
import gc
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from graphscope._record.detectors._census import Census, Key, Stock
from graphscope._record.detectors._trends import LEVELS, Loop, live_counts
from graphscope._record.intercept import holders
from graphscope._record.intercept.holders import Address
from graphscope._record.view import View


class Rise(NamedTuple):
    """What one holder keeps now, and what it kept some turns ago."""

    key: Key
    now: Stock
    before: Stock  # empty, if the ages of its tensors are the evidence
    turns: int

    def rate(self, amount: str) -> float:
        """How much of a stock's `size`, `saved` or `nodes` each turn has added."""
        now, before = int(getattr(self.now, amount)), int(getattr(self.before, amount))
        if self.now.is_chain or self.now.count <= holders.MAX_ITEMS:
            return max(now - before, 0) / self.turns
        # A container that is too long to be searched whole shows only the mean of its items.
        return now / holders.MAX_ITEMS * (self.now.count - self.before.count) / self.turns


class Search:
    """Two or three censuses of one loop, each taken in a turn in which its gauges rose."""

    def __init__(self, state: View, loop: Loop) -> None:
        self.loop = loop
        self.is_over = False
        self.has_found = False
        self.rates = [0.0, 0.0]  # by which the gauges have risen in each turn of the search
        self._state = state
        self._first_turn, self._counts = loop.turns, live_counts(state.key)
        self._censuses = 0
        self._stocks: dict[Key, Stock] = {}  # of the latest census
        self._turn = loop.turns  # in which that was taken

    def advance(self, frames: list[FrameType]) -> list[Rise]:
        """Take the next census, and return the rises that are now certain."""
        unreached = self._stocks.get(None)
        if unreached and unreached.rises and gc.isenabled():
            gc.collect()  # one more rise would be reported, and it may only be old garbage
        counts = live_counts(self._state.key)
        stocks = Census(self._state, self.loop.marks).take(frames)
        rises = list(self._rises(stocks))
        certain = list(filter(_is_certain, rises))
        self._stocks, self._turn = stocks, self.loop.turns
        if turns := self._turn - self._first_turn:
            self.rates = [
                (now - then) / turns for now, then in zip(counts, self._counts, strict=True)
            ]
        self._censuses += 1
        self.has_found |= bool(certain)
        self.is_over = self._censuses == LEVELS or (self.has_found and len(certain) == len(rises))
        return certain

    def _rises(self, stocks: dict[Key, Stock]) -> Iterator[Rise]:
        for key, stock in stocks.items():
            if (earlier := self._stocks.get(key)) and stock.has_grown_from(earlier):
                stock.rises = earlier.rises + 1
                yield Rise(key, stock, earlier, self.loop.turns - self._turn)

    def conclude(self, frames: list[FrameType]) -> Iterator[Rise]:
        """The loop has ended, so the tensors' own ages must show that they pile up."""
        if not self.loop.has_risen:
            return
        marks = list(self.loop.marks)
        for key, stock in Census(self._state, marks).take(frames).items():
            ages = {bisect.bisect(marks, op.id) for op in stock.ops}
            turns = stock.shares[0].turns if stock.is_chain else len(ages)
            earlier = self._stocks.get(key) if self._turn < self.loop.turns else None
            has_stopped = earlier is not None and stock.count <= earlier.count
            if isinstance(key, Address) and turns >= LEVELS and not has_stopped:
                yield Rise(key, stock, Stock(), turns)


def _is_certain(rise: Rise) -> bool:
    """With no holder whose length can be read in later turns, one rise is too little to go by."""
    stock = rise.now
    is_large = (stock.shares[0].turns if stock.is_chain else stock.count) >= LEVELS
    return is_large and (isinstance(rise.key, Address) or stock.rises >= LEVELS - 1)
