"""Pairing the values of two runs by what they hold, whatever made them and in whichever order."""

from __future__ import annotations

import bisect
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from graphscope._facts.stats import UNRELATED, Stats, distance, unordered_distance

T = TypeVar("T")
_NEIGHBOURS = 6  # on each side in a sorted list, which bounds the work for each value


def factor(value: Stats, reference: Stats) -> float | None:
    """The number that `value` is `reference` times, if that is all that tells them apart."""
    if value.size < 2 or len(value.sketch) != len(reference.sketch):
        return None
    square = sum(each * each for each in reference.sketch)
    if not 0 < square < math.inf:
        return None
    times = sum(map(operator.mul, value.sketch, reference.sketch)) / square
    rest = math.dist(value.sketch, [times * each for each in reference.sketch])
    return times if rest < 0.02 * abs(times - 1) * math.sqrt(square) and times else None


class Match(NamedTuple, Generic[T]):
    """The things that hold the nearest value. Several do, if some are views of the others."""

    distance: float
    things: Sequence[T]


class Index(Generic[T]):
    """The reference's values, sorted so that the nearest to any other is found in log n."""

    def __init__(self, values: Iterable[tuple[Stats, T]], *, ordered: bool = True) -> None:
        self._measure = distance if ordered else unordered_distance
        self._key = _by_sketch if ordered else _by_range
        groups: dict[object, tuple[Stats, list[T]]] = {}
        for stats, thing in values:
            key = self._key(stats), stats.sketch if ordered else ()
            groups.setdefault(key, (stats, []))[1].append(thing)
        self._sorted = sorted(groups.values(), key=lambda group: self._key(group[0]))
        self._keys = [self._key(stats) for stats, _ in self._sorted]

    def nearest(self, stats: Stats, likely: Iterable[tuple[Stats, T]] = ()) -> Match[T]:
        """`likely` ones are tried too: among thousands, round-off moves one far down the list."""
        at = bisect.bisect_left(self._keys, self._key(stats))
        near = self._sorted[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
        near += [(each, [thing]) for each, thing in likely]
        found = sorted(
            (Match(self._measure(stats, each), things) for each, things in near),
            key=lambda match: match.distance,
        )
        if not found or found[0].distance >= UNRELATED:
            return Match(UNRELATED, ())
        # A cast, or a copy that another kernel made, is the same value too.
        alike = (match.things for match in found if match.distance <= 2 * found[0].distance)
        return Match(found[0].distance, [thing for things in alike for thing in things[:16]])


def _by_sketch(stats: Stats) -> tuple[int, float]:
    return stats.size, _sortable(stats.sketch[0] if stats.sketch else 0)


def _by_range(stats: Stats) -> tuple[int, float]:
    return stats.size, _sortable(stats.max - 0.7 * stats.min + stats.std + stats.mean)


def _sortable(number: float) -> float:
    return number if math.isfinite(number) else 0.0
