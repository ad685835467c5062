"""Looking a value up among those of another run, by what it holds."""

from __future__ import annotations

import bisect
import enum
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from graphscope._compare.rows import Layouts, Overlap, RowIndex, can_overlap, rows_of, share
from graphscope._compare.tolerance import CEILING, GROWTH, apart, loosely_apart
from graphscope._facts.stats import UNRELATED, Stats
from graphscope._report.graph import Node

_NEIGHBOURS = 8  # on each side in a sorted list, which bounds the work for each value
_MAX_TWINS = 16


class Way(enum.Enum):
    """How two values were found to be the same."""

    WHOLE = enum.auto()  # element by element
    ROWS = enum.auto()
    LOOSELY = enum.auto()  # by range, mean and norm, because they are laid out or batched otherwise
    REORDERED = enum.auto()  # not the same: one shape and the same elements, in another order


class Match(NamedTuple):
    """The values that equal one. There are several if some are views or copies of the others."""

    way: Way
    distance: float
    twins: Sequence[Node]
    overlaps: Sequence[Overlap] = ()
    share: float = 1.0  # of its rows that were found


class Query(NamedTuple):
    """A value to look up."""

    node: Node
    round_off: Callable[[Node], float]  # of it and a candidate together
    tolerance: Callable[[Node], float]  # for a candidate
    likely: Sequence[Node] = ()  # Among thousands, round-off moves its twin far down the list.
    pool: Stats | None = None  # of it and the other parts of its batch

    def allowed(self, candidate: Node) -> float:
        return min(self.tolerance(candidate), CEILING)


class _Sorted:
    """Summaries in the order of one number, with those that are the very same in one entry."""

    def __init__(self, values: Iterable[tuple[Stats, Node]], key: Callable[[Stats], float]) -> None:
        self._key = key
        groups: dict[object, tuple[Stats, list[Node]]] = {}
        for stats, node in values:
            same = self._place(stats), stats.sketch, node.shape
            nodes = groups.setdefault(same, (stats, []))[1]
            nodes += [node] * (len(nodes) < _MAX_TWINS)
        self._groups = sorted(groups.values(), key=lambda group: self._place(group[0]))
        self._places = [self._place(stats) for stats, _ in self._groups]

    def _place(self, stats: Stats) -> tuple[int, float]:
        number = self._key(stats)
        return stats.size, number if math.isfinite(number) else 0.0

    def near(self, stats: Stats) -> list[tuple[Stats, list[Node]]]:
        at = bisect.bisect_left(self._places, self._place(stats))
        groups = self._groups[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
        return [group for group in groups if group[0].size == stats.size]


class Index:
    """Some values of one run, in which those of the other run are looked up."""

    def __init__(
        self, nodes: Iterable[Node], layouts: Layouts | None, pools: Mapping[Node, Stats]
    ) -> None:
        """`layouts` and `pools` are for runs whose batches are divided in different ways."""
        self._values = [(node.value, node) for node in nodes if node.value]
        self._layouts, self._pools = layouts, pools

    @functools.cached_property
    def _by_sketch(self) -> _Sorted:
        return _Sorted(self._values, lambda stats: stats.sketch[0] if stats.sketch else 0.0)

    @functools.cached_property
    def _by_range(self) -> _Sorted:
        pooled = ((stats, node) for node, stats in self._pools.items())
        return _Sorted([*self._values, *pooled], lambda stats: stats.max - stats.min + stats.std)

    @functools.cached_property
    def _by_rows(self) -> RowIndex | None:
        nodes = (node for _, node in self._values)
        return RowIndex(nodes, self._layouts) if self._layouts else None

    def find(self, query: Query) -> Match | None:
        node, value = query.node, query.node.value
        if value is None:
            return None
        whole = self._whole(query, value)
        if whole and any(twin.shape == node.shape for twin in whole.twins):
            return whole
        loose = self._loose(query, value)
        # The same elements in the same shape: the order is known, and it counts.
        if reordered := [(d, n) for d, n in loose if _is_reordered(query, n, d)]:
            return Match(Way.REORDERED, UNRELATED, [min(reordered, key=_first)[1]])
        if match := whole or self._rows(query):
            return match
        # Ranges and means hardly show a difference, so they cannot overrule the elements.
        is_overruled = any(twin.shape == node.shape for _, twin in loose)
        fitting = [(d, n) for d, n in loose if not is_overruled and self._only_loosely(node, n)]
        return _nearest(Way.LOOSELY, fitting or self._pooled(query))

    def _whole(self, query: Query, value: Stats) -> Match | None:
        groups = [(each.value, [each]) for each in query.likely if each.value]
        found = []
        near = self._by_sketch.near(value)
        # Nothing is nearer than an exact copy, which is what most values have.
        copies = [group for group in near if group[0].sketch == value.sketch]
        is_copied = any(nodes[0].shape == query.node.shape for _, nodes in copies)
        for stats, nodes in groups + (copies if is_copied else near):
            distance = apart(value, stats, query.round_off(nodes[0]))
            if distance <= CEILING:
                found += [(distance, each) for each in nodes if distance <= query.allowed(each)]
        return _nearest(Way.WHOLE, found)

    def _loose(self, query: Query, value: Stats) -> list[tuple[float, Node]]:
        groups = [(each.value, [each]) for each in query.likely if each.value]
        return [
            (distance, each)
            for stats, nodes in groups + self._by_range.near(value)
            if value.size > 1
            and (distance := loosely_apart(value, stats, query.round_off(nodes[0]))) <= CEILING
            for each in nodes
            if distance <= query.allowed(each)
        ]

    def _rows(self, query: Query) -> Match | None:
        if self._by_rows is None:
            return None
        node = query.node
        round_off = max(map(query.round_off, query.likely), default=query.round_off(node))
        overlaps = self._by_rows.overlaps(node, query.likely, round_off, query.allowed)
        if not overlaps:
            return None
        overlaps.sort(key=lambda each: each.distance)
        twins = [(each.whole if each.part.node is node else each.part).node for each in overlaps]
        is_part = overlaps[0].part.node is node
        distance = overlaps[0 if is_part else -1].distance
        return Match(Way.ROWS, distance, twins, overlaps, share(node, overlaps))

    @staticmethod
    def _only_loosely(node: Node, twin: Node) -> bool:
        """Whether these two have no better comparison."""
        if twin.value and node.value and twin.value.size == node.value.size:
            return twin.shape != node.shape
        return not have_rows_in_common(node, twin)

    def _pooled(self, query: Query) -> list[tuple[float, Node]]:
        """The parts of a batch together. Those of a loss add up to it, or average to it."""
        node, pool = query.node, query.pool
        if pool is None or node.value is None:
            return []
        if node.shape:
            found = self._loose(query, pool)
            return [
                (distance, twin)
                for distance, twin in found
                if twin.shape != node.shape and not have_rows_in_common(node, twin)
            ]
        totals = (_scalar(pool.mean), _scalar(pool.mean * pool.size))
        matches = (self._whole(query._replace(likely=()), total) for total in totals)
        return [(match.distance, twin) for match in matches if match for twin in match.twins]


def have_rows_in_common(one: Node, other: Node) -> bool:
    """Whether they could be compared row by row."""
    return any(can_overlap(a, b) for a in rows_of(one) for b in rows_of(other))


def _is_reordered(query: Query, twin: Node, distance: float) -> bool:
    """Ranges and means say little, so they must agree well within the tolerance."""
    value = query.node.value
    if twin.shape != query.node.shape or not (value and twin.value):
        return False
    is_close = GROWTH**2 * distance <= query.allowed(twin)
    return is_close and apart(value, twin.value, query.round_off(twin)) > query.allowed(twin)


def _scalar(number: float) -> Stats:
    return Stats(number, number, number, 0.0, abs(number), 0.0, 0.0, 1, (number,))


def _first(pair: tuple[float, Node]) -> float:
    return pair[0]


def _nearest(way: Way, found: list[tuple[float, Node]]) -> Match | None:
    """A cast, or a copy that another kernel made, is the same value as the very nearest."""
    if not found:
        return None
    found.sort(key=_first)
    least = found[0][0]
    twins = dict.fromkeys(node for distance, node in found if distance <= GROWTH * least)
    return Match(way, least, list(twins))
