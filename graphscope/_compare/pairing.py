"""Pairing the values of two runs by what they hold, whatever made them and in whichever order."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from graphscope._facts.stats import UNRELATED, Stats, distance, joined, unordered_distance
from graphscope._report.first_steps import StepRecord
from graphscope._report.graph import Graph, Node, Role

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


ROUND_OFF = {"bfloat16": 2**-7, "float16": 2**-10}
_LEAST_TOLERANCE = 1e-4
SAME = 0.05  # a value that is nearer than this to another is meant to be that one


class StepPair:
    """The searches in `forward`, `backward` and `update` all ask it."""

    def __init__(self, reference: StepRecord, other: StepRecord, drift: float) -> None:
        """`drift` is how far apart the step before was. Round-off grows from step to step."""
        self.reference, self.other = reference, other
        self.graph: Graph = other.graph
        self.number = other.graph.step or 1
        dtypes = {node.dtype for step in (reference, other) for node in step.graph}
        self.round_off = max(ROUND_OFF.get(dtype, 2**-23) for dtype in [*dtypes, ""])
        self.tolerance = max(_LEAST_TOLERANCE, 4 * self.round_off, 10 * drift)
        self.drift = drift
        values = [(node.value, node) for node in reference.graph if node.value]
        self._ordered = Index(values)
        self._unordered = Index([*values, *_pooled(reference.graph)], ordered=False)
        self._by_turn = {turn: node for node, turn in _turns(reference.graph).items()}
        self._turns = _turns(other.graph)
        self._pools = {node: stats for stats, node in _pooled(other.graph)}
        self.match = functools.cache(self._match)
        self.apart = functools.cache(self._apart)

    def _match(self, node: Node) -> Match[Node]:
        """The reference's nodes that are nearest to this one, element by element."""
        if node.value is None:
            return Match(UNRELATED, ())
        twin = self._by_turn.get(self._turns[node])
        return self._ordered.nearest(
            node.value, [(twin.value, twin)] if twin and twin.value else []
        )

    def _apart(self, node: Node) -> float:
        """From the nearest value of the reference, which may be laid out or batched otherwise."""
        if node.value is None:
            return UNRELATED
        if self.reordered(node):
            return UNRELATED
        rearranged = [node.value, *([self._pools[node]] if node in self._pools else [])]
        others = (self._unordered.nearest(each) for each in rearranged)
        # With as many elements in the same shape, the order is known, and counts.
        loose = (m.distance for m in others if not _is_shaped_like(m.things, node, self._pools))
        return min(self.match(node).distance, *loose, UNRELATED)

    def reordered(self, node: Node) -> Node | None:
        """The reference's value of this shape, if it has the same elements in another order."""
        ordered = self.match(node)
        if node.value is None or (
            ordered.distance <= self.tolerance
            and any(n.shape == node.shape for n in ordered.things)
        ):
            return None
        found = self._unordered.nearest(node.value)
        alike = (each for each in found.things if each.shape == node.shape and each.value)
        twin = next(alike, None) if found.distance <= _LEAST_TOLERANCE else None
        is_far = twin and twin.value and distance(node.value, twin.value) > SAME
        return twin if is_far else None

    def agrees(self, node: Node) -> bool:
        return self.apart(node) <= self.tolerance

    def counterpart(self, node: Node) -> Node | None:
        """For a value that differs: the one of its size that the reference makes of its inputs."""
        if node.value is None:
            return None
        if twin := self.reordered(node):
            return twin
        graph, size = self.reference.graph, node.value.size
        inputs = sorted(node.inputs, key=lambda each: each.role is not Role.PARAMETER)
        starts = [self.match(each).things for each in inputs if self.match(each).distance < SAME]
        votes: Counter[Node] = Counter()
        for things in starts:
            ahead = graph.descendants(things, lambda n: n in things or n not in self.shared)  # noqa: B023
            fitting = (
                n for n in ahead if n.value and n.value.size == size and n not in self.shared
            )
            votes.update(itertools.islice(fitting, 4))
        near = self.match(node)
        if near.distance < SAME and near.things[0] not in self.shared:
            return near.things[0]
        best = max(votes, key=lambda n: (votes[n], n.name == node.name, -n.id), default=None)
        twin = self._by_turn.get(self._turns[node])
        return best or (twin if twin not in self.shared else None)

    @functools.cached_property
    def shared(self) -> set[Node]:
        """The reference's nodes whose values the other run has too."""
        matches = map(self.match, self.graph)
        return {
            node for match in matches if match.distance <= self.tolerance for node in match.things
        }


def _turns(graph: Graph) -> dict[Node, object]:
    """Each node as the nth of its name and shape, which is what it is in a run of the same code."""
    seen: Counter[object] = Counter()
    turns: dict[Node, object] = {}
    for node in graph:
        kind = node.name, node.shape
        seen[kind] += 1
        turns[node] = kind, seen[kind]
    return turns


def _pooled(graph: Graph) -> Iterator[tuple[Stats, Node]]:
    """The results of a line that runs once for each micro-batch, with the Stats of them all."""
    lines: defaultdict[object, list[Node]] = defaultdict(list)
    for node in graph:
        if node.value and node.where is not None:
            lines[node.where, node.name, node.module].append(node)
    for turns in lines.values():
        if len(turns) > 1:
            whole = joined([node.value for node in turns if node.value])
            yield from ((whole, node) for node in turns)


def _is_shaped_like(things: Sequence[Node], node: Node, pools: Container[Node]) -> bool:
    return node not in pools and any(each.shape == node.shape for each in things)
