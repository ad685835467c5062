"""Each buffer, as a step leaves it."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, Evidence, Phase, Result, labelled
from graphscope._compare.step import Step
from graphscope._compare.tolerance import CEILING, Outcome
from graphscope._compare.wording import difference
from graphscope._facts.stats import UNRELATED, Stats, distance
from graphscope._report.first_steps import Change

_CACHE = (
    "Only one of the runs changes some buffers, as it would a cache. Those buffers were not "
    "compared, because neither run trains."
)

_COMPILED = "The buffers of compiled modules are not recorded, so they were not compared."


def results(pair: StepPair) -> Iterator[Result]:
    tolerance = min(pair.forward_tolerance, CEILING)
    for rank, twin_rank in () if pair.is_partial else pair.ranks:
        ours, theirs = _Buffers(pair.other, rank), _Buffers(pair.reference, twin_rank)
        paired = set()
        for name in ours.values:
            twin = theirs.counterpart(ours, name, tolerance)
            if twin is None:
                yield from _one_sided(pair, ours, name, rank)
                continue
            paired.add(twin)
            apart = ours.apart(name, theirs.values[twin])
            outcome = Outcome.AGREES if apart <= tolerance else Outcome.DIFFERS
            explain = partial(_other_value, name, ours.changes[name], theirs.changes[twin])
            yield Result(Phase.UPDATE, math.inf, f"`{name}`", outcome, apart, explain, rank=rank)
        for twin in theirs.values:
            if twin not in paired and ours.counterpart(theirs, twin, tolerance) is None:
                yield from _one_sided(pair, theirs, twin, rank)


class _Buffers:
    """The buffers of one rank of one run."""

    def __init__(self, step: Step, rank: int) -> None:
        self.step, self.changes = step, step.records[rank].buffers
        self.values = {name: each.stats for name, each in self.changes.items() if each.stats}
        self.unchanged = step.unchanged[rank]
        self._by_size = defaultdict[int, list[str]](list)
        self._by_attribute = defaultdict[object, list[str]](list)
        for name, value in self.values.items():
            self._by_size[value.size].append(name)
            self._by_attribute[_attribute(name), value.size].append(name)

    def counterpart(self, others: _Buffers, name: str, tolerance: float) -> str | None:
        """For a buffer of the other run: an equal one by any name, or else one of a like name."""
        size = others.values[name].size
        same = [name] if name in self.values and self.values[name].size == size else []
        alike = self._by_attribute[_attribute(name), size]
        candidates = itertools.chain(same, alike, self._by_size[size])
        equal = (each for each in candidates if others.apart(name, self.values[each]) <= tolerance)
        # A buffer that both runs have by its own name is no counterpart of a further one.
        spare = (each for each in alike if each not in others.values)
        return next(itertools.chain(equal, same, spare), None)

    def apart(self, name: str, other: Stats) -> float:
        """A running mean near zero has the round-off of the values that it averages."""
        value, is_mean = self.values[name], name.endswith("running_mean")
        variance = self.values.get(name.removesuffix("mean") + "var") if is_mean else None
        least = math.sqrt(abs(variance.mean) * variance.size) if variance else 0.0
        size = max(value.norm, other.norm)
        return distance(value, other) * (size / least if size < least else 1)


def _attribute(name: str) -> str:
    return name.rpartition(".")[2]


def _one_sided(pair: StepPair, side: _Buffers, name: str, rank: int) -> Iterator[Result]:
    """The result is the change to a buffer, so a constant such as a mask is none."""
    is_unchanged = side.unchanged.get(name)
    if is_unchanged:
        return
    if not (pair.other.losses or pair.reference.losses):
        pair.gaps.append(_CACHE)
        return
    is_ours, place = side.step is pair.other, side.changes[name].location
    if (pair.reference if is_ours else pair.other).has_opaque_code:
        pair.gaps.append(_COMPILED)
        return
    found = Divergence(
        "a buffer",
        f"The losses and the gradients agree, but only {'this run' if is_ours else 'the reference'}"
        f" has a buffer like `{name}`, and changes it.",
        "keep this buffer in both runs, or in neither",
        labelled(place, "its module is called here") if is_ours else None,
        None if is_ours else place,
    )
    outcome = Outcome.UNSURE if is_unchanged is None else Outcome.DIFFERS
    yield Result(Phase.UPDATE, math.inf, f"`{name}`", outcome, UNRELATED, lambda: found, rank=rank)


def _other_value(name: str, ours: Change, theirs: Change) -> Divergence:
    return Divergence(
        "a buffer",
        f"The losses and the gradients agree, but `{name}` {difference(ours.stats, theirs.stats)}.",
        "check its module's momentum, and how often it runs: a recompute updates it again",
        labelled(ours.location, "its module is called here"),
        theirs.location,
        evidence=Evidence.DISTANCE,
    )
