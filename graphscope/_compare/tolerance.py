"""How far apart two values are, and how far round-off may take them. Every tolerance is here."""

from __future__ import annotations

import enum
import math
import operator
from collections.abc import Sequence

from graphscope._facts.stats import UNRELATED, Stats, distance, unordered_distance

SINGLE = 2**-24  # one rounding in float32. Higher precisions are held to the same tolerance.
TF32 = 2**-11
_ROUND_OFFS = {"bfloat16": 2**-8, "float16": 2**-11, "complex32": 2**-11}
_EIGHT_BITS = 2**-4

LEAST = 1e-4  # the tolerance in float32
_ROUNDINGS = 8  # the tolerance in a lower precision, in roundings
_SKETCH_ERROR = 1e-6  # of a sketch's own arithmetic, relative to the tensor's norm
GROWTH = 4  # the factor by which round-off may grow from one compared value to the next
CEILING = 0.25  # Values that are further apart are never called equal, whatever the round-off.
_UNEXPLAINED = 0.1  # of a difference that a message calls a factor. No verdict depends on it.


class Outcome(enum.Enum):
    """What comparing one result comes to."""

    AGREES = enum.auto()
    DIFFERS = enum.auto()
    UNSURE = enum.auto()  # it cannot be compared, or round-off could hide any difference


def judge(apart: float, tolerance: float) -> Outcome:
    if apart > tolerance:
        return Outcome.DIFFERS
    return Outcome.AGREES if apart <= CEILING else Outcome.UNSURE


def round_off_of(dtype: str) -> float:
    return _EIGHT_BITS if dtype.startswith("float8") else _ROUND_OFFS.get(dtype, SINGLE)


def tolerance_for(round_off: float) -> float:
    return max(LEAST, _ROUNDINGS * round_off)


def resolution(round_off: float) -> float:
    """The least difference between two stored tensors that means anything, over their norm."""
    return max(2 * round_off, _SKETCH_ERROR)


def spread(stats: Stats) -> float:
    """The norm of the elements about their mean."""
    return stats.std * math.sqrt(stats.finite - 1) if stats.finite > 1 else 0.0


def scale(stats: Stats, round_off: float) -> float:
    """What a difference is relative to: the spread, because an offset hides a difference.

    A large offset costs digits, however, so a part of the norm is the least that it can be.
    """
    if stats.finite < 2:
        return stats.norm
    return max(spread(stats), stats.norm * resolution(round_off) / tolerance_for(round_off))


def apart(one: Stats, other: Stats, round_off: float = SINGLE) -> float:
    """The distance of two tensors, element by element: 0 if they are equal, and at most 1."""
    return _over_scale(distance(one, other), one, other, round_off)


def loosely_apart(one: Stats, other: Stats, round_off: float = SINGLE) -> float:
    """The same by their ranges, means and norms, for elements that are in another order."""
    return _over_scale(unordered_distance(one, other), one, other, round_off)


def _over_scale(over_norm: float, one: Stats, other: Stats, round_off: float) -> float:
    if not 0 < over_norm < UNRELATED:
        return over_norm
    size = max(scale(one, round_off), scale(other, round_off))
    relative = over_norm * max(one.norm, other.norm) / size if size else UNRELATED
    return min(relative, UNRELATED) if math.isfinite(relative) else over_norm


def sums_apart(ours: Sequence[float], theirs: Sequence[float], floor: float = 0.0) -> float:
    """The distance of two bare sketches. The first `floor` of their difference does not count."""
    if len(ours) != len(theirs):
        return UNRELATED
    size = max(math.hypot(*ours), math.hypot(*theirs))
    return min(max(math.dist(ours, theirs) - floor, 0.0) / size, UNRELATED) if size else 0.0


def factor(sums: Sequence[float], reference: Sequence[float]) -> float | None:
    """The number that `sums` are `reference` times, if that is nearly all that tells them apart."""
    square = sum(each * each for each in reference)
    if len(sums) < 2 or len(sums) != len(reference) or not 0 < square < math.inf:
        return None
    times: float = sum(map(operator.mul, sums, reference)) / square
    rest = math.dist(sums, [times * each for each in reference]) / math.sqrt(square)
    return times if rest < _UNEXPLAINED * min(abs(times), abs(times - 1)) else None
