"""Finding the stretches of a graph that repeat: the layers of a stack, and the turns of a loop.

A stretch counts only if all its turns are wired alike, so that one drawing of a turn is true of
each. A skip connection that leaves or enters the middle of a stack therefore ends the stretch.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

_LEAST_TURNS = 3
_LONG_TURN = 4  # vertices. Two such turns are worth folding, as in gradient accumulation.
_MANY_TURNS = 8  # fewer turns that are used in reverse order are a U-Net, whose skips must show
_MOST_PERIODS = 64  # that are tried from one vertex
_EFFORT = 40  # visits to each vertex and edge, after which only the shortest period is tried

# The neighbours outside a run, by the place in the turn, the kind of edge and their likeness.
_Outside: TypeAlias = dict[tuple[int, Hashable, int], list[int]]
_Inside: TypeAlias = set[tuple[int, int, Hashable]]


class Run(NamedTuple):
    """Consecutive vertices, which are `turns` repeats of `period` vertices."""

    start: int
    period: int
    turns: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.turns

    def columns(self) -> Iterator[range]:
        """For each place in a turn, the vertices that have it."""
        return (range(self.start + at, self.stop, self.period) for at in range(self.period))


def find(likenesses: Sequence[Hashable], edges: Mapping[tuple[int, int], Hashable]) -> list[Run]:
    """Vertices are numbered in the order in which they ran, and each edge has a kind."""
    return list(_Finder(likenesses, edges).runs())


class _Finder:
    """From each vertex that no run has taken yet, it takes the run that reaches furthest."""

    def __init__(
        self, likenesses: Sequence[Hashable], edges: Mapping[tuple[int, int], Hashable]
    ) -> None:
        numbers: dict[Hashable, int] = {}
        self._like = [numbers.setdefault(each, len(numbers)) for each in likenesses]
        self._occurrences: defaultdict[int, list[int]] = defaultdict(list)
        for vertex, like in enumerate(self._like):
            self._occurrences[like].append(vertex)
        self._before: defaultdict[int, list[tuple[int, Hashable]]] = defaultdict(list)
        self._after: defaultdict[int, list[tuple[int, Hashable]]] = defaultdict(list)
        for (tail, head), kind in edges.items():
            self._after[tail].append((head, kind))
            self._before[head].append((tail, kind))
        self._effort = _EFFORT * (len(likenesses) + len(edges) + 1000)

    def runs(self) -> Iterator[Run]:
        start = 0
        while start < len(self._like):
            best = Run(start, 1, 1)
            for period in self._periods(start):
                if start + 2 * period <= best.stop:
                    continue  # it would only join the turns of the best run in pairs
                run = Run(start, period, self._turns(start, period))
                least = 2 if period >= _LONG_TURN else _LEAST_TURNS
                if run.turns >= least and run.stop > best.stop:
                    best = run
            if best.turns > 1:
                yield best
            start = best.stop

    def _periods(self, start: int) -> list[int]:
        later = self._occurrences[self._like[start]]
        first = bisect.bisect(later, start)
        count = _MOST_PERIODS if self._effort > 0 else 1
        return [each - start for each in later[first : first + count]]

    def _repeats(self, start: int, period: int, turn: int) -> bool:
        like, at = self._like, start + turn * period
        return at + period <= len(like) and all(
            like[start + place] == like[at + place] for place in range(period)
        )

    def _turns(self, start: int, period: int) -> int:
        """How many turns from here on are alike and wired alike."""
        if not self._repeats(start, period, 1):
            return 1
        may_reverse = all(self._repeats(start, period, turn) for turn in range(2, _MANY_TURNS))
        inner, _, inputs = self._incoming(start, period, 0)
        carried = self._incoming(start, period, 1)[1]
        usual_outputs = _counts(self._outgoing(start, period, reach=2))
        # The first turn may take the initial state, and the last may give the final one.
        entries = {head for _, head, _ in carried}
        exits = {tail + period for tail, _, _ in carried}
        turns = 1
        while self._repeats(start, period, turns):
            low = start + turns * period
            *inside, new_inputs = self._incoming(start, period, turns)
            outputs = self._outgoing(low - period, period, reach=2)
            last_outputs = self._outgoing(low, period, reach=1)
            if not (
                inside == [inner, carried]
                and all(tail >= -period for tail, _, _ in carried)
                and _counts(outputs) == usual_outputs
                and _covers(inputs, new_inputs, entries if turns == 1 else set())
                and _covers(last_outputs, outputs, exits)
                and (may_reverse or _advances(inputs, new_inputs))
                and (may_reverse or _advances(outputs, last_outputs))
            ):
                break
            inputs, turns = new_inputs, turns + 1
        return turns

    def _incoming(self, start: int, period: int, turn: int) -> tuple[_Inside, _Inside, _Outside]:
        """The edges into a turn: from itself, from earlier turns, and from outside the run."""
        low = start + turn * period
        inner: _Inside = set()
        carried: _Inside = set()
        inputs: _Outside = {}
        for place in range(period):
            self._effort -= 1 + len(self._before[low + place])
            for tail, kind in self._before[low + place]:
                if start <= tail < low + period:
                    (inner if tail >= low else carried).add((tail - low, place, kind))
                else:
                    inputs.setdefault((place, kind, self._like[tail]), []).append(tail)
        return inner, carried, inputs

    def _outgoing(self, low: int, period: int, reach: int) -> _Outside:
        """The edges from the turn that begins at `low`, to beyond so many turns."""
        outputs: _Outside = {}
        for place in range(period):
            self._effort -= len(self._after[low + place])
            for head, kind in self._after[low + place]:
                if not low <= head < low + reach * period:
                    outputs.setdefault((place, kind, self._like[head]), []).append(head)
        return outputs


def _counts(neighbours: _Outside) -> dict[tuple[int, Hashable, int], int]:
    return {key: len(vertices) for key, vertices in neighbours.items()}


def _covers(more: _Outside, fewer: _Outside, places: set[int]) -> bool:
    """Whether both have like neighbours, apart from those that `more` has at these places."""
    surplus = {key: len(more.get(key, ())) - len(fewer.get(key, ())) for key in more | fewer}
    return all(not count or (count > 0 and key[0] in places) for key, count in surplus.items())


def _advances(earlier: _Outside, later: _Outside) -> bool:
    """Whether each turn has the same neighbour, or else they take their neighbours in order."""
    return all(max(later[key]) >= max(earlier[key]) for key in earlier.keys() & later.keys())
