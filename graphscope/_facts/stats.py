"""The one summary of a tensor's elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from msgspec import Struct

from graphscope._facts.places import Site

UNRELATED = 1.0  # the distance between values that have nothing to do with each other
ROW_SUMS = 4
_LINEAR, _SKETCHES = ("min", "max", "mean", "std", "norm"), ("sketch", "samples", "rows")


@dataclass(frozen=True)
class Shard:
    """Says that a summary is of one rank's part of a DTensor, and which parts make the whole."""

    size: int  # of the whole
    ranks: tuple[int, ...]  # whose sketches add up to the sketch of the whole
    is_partial: bool = False  # the part is a term of a sum, and not some of the elements


@dataclass(frozen=True)
class Stats:
    """`zeros` and `non_finite` are shares, from 0 to 1. The others are of the finite elements."""

    min: float
    max: float
    mean: float
    std: float
    norm: float
    zeros: float
    non_finite: float
    size: int = field(default=1, repr=False)
    # A few sums of the elements with random weights. Two sketches are about as far apart as their
    # tensors, so runs can be compared without those. Only a trace's first steps have them.
    sketch: tuple[float, ...] = field(default=(), repr=False)
    # The same for each part, so that a batch can be compared with a share of it: `row_sums(width)`
    # numbers for each index of the first axis, and for each vector along the last axis.
    samples: tuple[float, ...] = field(default=(), repr=False)
    rows: tuple[float, ...] = field(default=(), repr=False)
    shard: Shard | None = field(default=None, repr=False)

    def __str__(self) -> str:
        text = f"{self.min:.4g}"
        if self.min < self.max:
            text = f"{self.min:.3g}..{self.max:.3g}, mean {self.mean:.3g}, std {self.std:.3g}"
            text += f", {self.zeros:.0%} zeros" * bool(self.zeros)
        return text + f", {self.non_finite:.0%} not finite" * (0 < self.non_finite < 1)

    @property
    def finite(self) -> int:
        return round(self.size * (1 - self.non_finite))

    def times(self, factor: float) -> Stats:
        """The summary of the same elements, each multiplied by a positive factor."""
        numbers = {name: getattr(self, name) * factor for name in _LINEAR}
        for name in _SKETCHES:
            numbers[name] = tuple(each * factor for each in getattr(self, name))
        return replace(self, **numbers)

    def without_sketches(self) -> Stats:
        return replace(self, sketch=(), samples=(), rows=(), shard=None) if self.sketch else self


def row_sums(width: int) -> int:
    """How many numbers stand for a row: never so many that they would give its elements away."""
    return min(width // 2, ROW_SUMS)


def joined(parts: Sequence[Stats]) -> Stats:
    """Those of all these elements together, as of a batch from its pieces. It has no sketch."""
    size, finite = sum(part.size for part in parts), [part for part in parts if part.finite]
    count = sum(part.finite for part in finite)
    zeros = sum(part.zeros * part.size for part in parts) / max(size, 1)
    if not count:
        value = sum(part.mean for part in parts)
        return Stats(value, value, value, math.nan, abs(value), zeros, 1.0, size)
    mean = sum(part.mean * (part.finite / count) for part in finite)
    within = (part.std * math.sqrt(part.finite - 1) for part in finite)
    between = ((part.mean - mean) * math.sqrt(part.finite) for part in finite)
    return Stats(
        min(part.min for part in finite),
        max(part.max for part in finite),
        mean,
        math.hypot(*within, *between) / math.sqrt(max(count - 1, 1)),
        math.hypot(*(part.norm for part in finite)),
        zeros,
        1 - count / size,
        size,
    )


class Elements(Struct, gc=False):
    """All the elements of a tiny tensor, which are finite. They stand for their own `Stats`."""

    numbers: tuple[float, ...]
    are_sketch: bool

    def stats(self) -> Stats:
        numbers, count = self.numbers, len(self.numbers)
        low, high = min(numbers), max(numbers)
        mean = low if low == high else sum(numbers) / count
        std = math.dist(numbers, [mean] * count) / math.sqrt(max(count - 1, 1))
        zeros, sketch = numbers.count(0) / count, numbers if self.are_sketch else ()
        return Stats(low, high, mean, std, math.hypot(*numbers), zeros, 0.0, count, sketch)


class Measured(Struct, eq=False, gc=False):
    """One result, or one leaf in one step. On a device, each part comes a little later.

    Most steps are never looked at, so `Elements` are only summarised when they are read.
    """

    of_value: Stats | Elements | None = None
    of_grad: Stats | Elements | None = None
    checkpoint: Site | None = None  # the call that will compute it again
    settings: dict[str, str] | None = None  # the operation's arguments that are not tensors
    uses_tf32: bool = False
    stands_for: int | None = None  # a leaf's id, if this leaf has turned out to be that one

    @property
    def value(self) -> Stats | None:
        if isinstance(self.of_value, Elements):
            self.of_value = self.of_value.stats()
        return self.of_value

    @property
    def grad(self) -> Stats | None:
        if isinstance(self.of_grad, Elements):
            self.of_grad = self.of_grad.stats()
        return self.of_grad


def distance(one: Stats, other: Stats) -> float:
    """The norm of their difference, over the larger of their own."""
    if (one.size, one.finite) != (other.size, other.finite) or not one.sketch:
        return UNRELATED
    if len(one.sketch) != len(other.sketch):
        return UNRELATED
    if not one.finite:
        return 0.0 if str(one.mean) == str(other.mean) else UNRELATED
    size = max(one.norm, other.norm)
    apart = math.dist(one.sketch, other.sketch) / size if size else 0.0
    # Sums of huge elements, such as those of a mask, overflow.
    return min(apart, UNRELATED) if math.isfinite(apart) else unordered_distance(one, other)


def unordered_distance(one: Stats, other: Stats) -> float:
    """Small for the same elements in any order."""
    if (one.size, one.finite) != (other.size, other.finite) or not one.finite:
        return UNRELATED
    largest, size = max(one.max, -one.min, other.max, -other.min), max(one.norm, other.norm)
    if not largest or not math.isfinite(size):
        return 0.0 if (one.min, one.max) == (other.min, other.max) else UNRELATED
    ends = max(abs(one.min - other.min), abs(one.max - other.max)) / largest
    sums = max(abs(one.norm - other.norm), abs(one.mean - other.mean) * math.sqrt(one.finite))
    return min(max(ends, sums / size), UNRELATED)
