"""Finding the rows of one value among those of a larger one.

That is how a batch is compared with its micro-batches, with its ranks' shares, with a padded copy
or with a cached decoding step. A row is a sample, which is one index of the first axis, or else a
vector along the last axis.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from graphscope._compare.tolerance import CEILING, scale
from graphscope._facts.stats import ROW_SUMS, UNRELATED, Stats, row_sums
from graphscope._report.graph import Node

Row: TypeAlias = tuple[float, ...]
Positions: TypeAlias = tuple[int, ...]  # of the smaller value's rows, among the larger one's

_NEIGHBOURS = 48  # on each side in a sorted list, which bounds the work for each row
_MAX_LAYOUTS = 64  # that are remembered for each two numbers of rows


class Rows(NamedTuple):
    """One value, cut into rows of `width` elements."""

    node: Node
    width: int
    sums: list[Row]
    are_samples: bool


class Overlap(NamedTuple):
    """One value's rows, as they were found in a larger value."""

    part: Rows
    whole: Rows
    positions: Positions
    distance: float

    @property
    def is_of_samples(self) -> bool:
        return self.part.are_samples and self.whole.are_samples

    def gradients(self) -> tuple[list[float], list[float]] | None:
        """The sums of the gradients of these rows: in the part, and in the whole."""
        part, whole = self.part.node.grad, self.whole.node.grad
        if not (self.is_of_samples and part and whole and part.samples and whole.samples):
            return None
        rows = _split(whole.samples, self.whole.width)
        if len(rows) != len(self.whole.sums):
            return None
        return list(part.samples), [each for at in self.positions for each in rows[at]]


def _split(sums: Sequence[float], width: int) -> list[Row]:
    return list(zip(*[iter(sums)] * row_sums(width), strict=False))


def rows_of(node: Node) -> list[Rows]:
    """Its samples first, and then its vectors along the last axis."""
    value, shape = node.value, node.shape
    if not (value and shape and all(shape)):
        return []
    cuts = ((math.prod(shape[1:]), value.samples, True), (shape[-1], value.rows, False))
    return [Rows(node, width, _split(sums, width), first) for width, sums, first in cuts if sums]


def can_overlap(one: Rows, other: Rows) -> bool:
    """Values whose samples are alike in shape must agree in whole samples, order and all."""
    if one.width != other.width or one.node.shape == other.node.shape:
        return False
    alike = (one.node.shape or ())[1:] == (other.node.shape or ())[1:]
    return (one.are_samples and other.are_samples) or not alike


class Layouts:
    """The ways in which one step's batch was divided. Narrow rows are only looked for there."""

    def __init__(self) -> None:
        self._known: defaultdict[tuple[int, int], dict[Positions, None]] = defaultdict(dict)

    def place(self, part: Rows, whole: Rows, round_off: float, tolerance: float) -> Overlap:
        """The best place for all of `part` in `whole`."""
        known = self._known[len(part.sums), len(whole.sums)]
        size = _scale(part.node.value, round_off)

        def at(positions: Positions) -> Overlap:
            apart = math.hypot(
                *(
                    math.dist(row, whole.sums[n])
                    for row, n in zip(part.sums, positions, strict=True)
                )
            )
            relative = apart / size if size else float(bool(apart))
            return Overlap(part, whole, positions, relative if relative < UNRELATED else UNRELATED)

        best = min(map(at, known), key=_distance, default=Overlap(part, whole, (), UNRELATED))
        if best.distance > tolerance and row_sums(part.width) == ROW_SUMS:
            best = min(best, at(_nearest(part.sums, whole.sums)), key=_distance)
            if best.distance <= tolerance and len(known) < _MAX_LAYOUTS:
                known[best.positions] = None
        return best


def _scale(value: Stats | None, round_off: float) -> float:
    return scale(value, round_off) if value else 0.0


def _distance(overlap: Overlap) -> float:
    return overlap.distance


def _nearest(part: list[Row], whole: list[Row]) -> Positions:
    """For each row in turn, the nearest one that is still free."""
    free, positions = dict(enumerate(whole)), []
    for row in part:
        positions.append(min(free, key=lambda n: math.dist(row, free[n])))
        del free[positions[-1]]
    return tuple(positions)


class RowIndex:
    """The rows of some values, sorted so that the values that hold a row are found in log n."""

    def __init__(self, nodes: Iterable[Node], layouts: Layouts) -> None:
        self._layouts = layouts
        entries = [
            (rows.width, row, rows)
            for node in nodes
            for rows in rows_of(node)
            for row in set(rows.sums)
            if math.isfinite(sum(row))
        ]
        self._entries = sorted(entries, key=lambda entry: entry[:2])

    def overlaps(
        self,
        node: Node,
        likely: Iterable[Node],
        round_off: float,
        allowed: Callable[[Node], float],
    ) -> list[Overlap]:
        """Those that agree: in samples, or in finer rows if those account for more."""
        best: list[Overlap] = []
        guessed = [each for other in likely for each in rows_of(other)]
        for rows in rows_of(node):
            if share(node, best) == 1:
                break
            # A sample that has agreed, such as the longest of a padded batch, counts here too.
            agreed = [each for overlap in best for each in rows_of(overlap.part.node)[1:]]
            others = [each for each in guessed if can_overlap(rows, each)] + agreed
            found = self._agreeing(rows, others, round_off, allowed)
            if share(node, found) < 1:
                found = self._agreeing(rows, [*others, *self._holders(rows)], round_off, allowed)
            if share(node, found) > share(node, best):
                best = found
        return best

    def _agreeing(
        self, rows: Rows, others: Iterable[Rows], round_off: float, allowed: Callable[[Node], float]
    ) -> list[Overlap]:
        found = []
        for other in {(each.node, each.are_samples): each for each in others}.values():
            if rows.width == other.width:
                part, whole = (rows, other) if len(rows.sums) <= len(other.sums) else (other, rows)
                tolerance = allowed(other.node)
                overlap = self._layouts.place(part, whole, round_off, tolerance)
                found += [overlap] * (overlap.distance <= tolerance)
        return found

    def _holders(self, rows: Rows) -> Iterator[Rows]:
        """For each row, the values that have the nearest one."""
        for row in set(rows.sums):
            at = bisect.bisect_left(self._entries, (rows.width, row), key=lambda entry: entry[:2])
            near = self._entries[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
            fitting = [(math.dist(row, r), each) for _, r, each in near if can_overlap(rows, each)]
            least = min((apart for apart, _ in fitting), default=0.0)
            if least <= CEILING * math.hypot(*row):
                yield from (each for apart, each in fitting if apart <= 2 * least)


def share(node: Node, overlaps: Sequence[Overlap]) -> float:
    """How many of a node's rows these overlaps account for, from 0 to 1."""
    if any(each.part.node is node for each in overlaps):
        return 1.0
    covered = {at for each in overlaps for at in each.positions}
    return len(covered) / len(overlaps[0].whole.sums) if overlaps else 0.0
