"""Each buffer, as a step leaves it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, Evidence, Phase, Result, labelled
from graphscope._compare.tolerance import CEILING, Outcome
from graphscope._compare.wording import difference
from graphscope._facts.stats import Stats, distance
from graphscope._report.first_steps import Change, StepRecord


def results(pair: StepPair) -> Iterator[Result]:
    """One that only one run has, such as a mask or a cache, is none of the model's state."""
    tolerance = min(pair.forward_tolerance, CEILING)
    for rank, twin_rank in () if pair.is_partial else pair.ranks:
        record, twin_record = pair.other.records[rank], pair.reference.records[twin_rank]
        ours, theirs = _values(record), _values(twin_record)
        alike = defaultdict[object, list[str]](list)
        for name, value in theirs.items():
            alike[_kind(name, value)].append(name)
        for name, value in ours.items():
            least = _scale(name, ours)
            twins = [name] if name in theirs else []
            if not twins or _apart(value, theirs[name], least) > tolerance:
                twins = sorted(alike[_kind(name, value)], key=lambda twin: twin != name)
            distances = {twin: _apart(value, theirs[twin], least) for twin in twins}
            if twin := next((n for n in twins if distances[n] <= tolerance), next(iter(twins), "")):
                outcome = Outcome.AGREES if distances[twin] <= tolerance else Outcome.DIFFERS
                explain = partial(_explain, name, record.buffers[name], twin_record.buffers[twin])
                yield Result(
                    Phase.UPDATE,
                    math.inf,
                    f"`{name}`",
                    outcome,
                    distances[twin],
                    explain,
                    rank=rank,
                )


def _values(record: StepRecord) -> dict[str, Stats]:
    return {name: buffer.stats for name, buffer in record.buffers.items() if buffer.stats}


def _kind(name: str, value: Stats) -> object:
    return name.rpartition(".")[2], value.size


def _scale(name: str, buffers: dict[str, Stats]) -> float:
    """A running mean near zero has the round-off of the values that it averages."""
    is_mean = name.endswith("running_mean")
    variance = buffers.get(name.removesuffix("mean") + "var") if is_mean else None
    return math.sqrt(abs(variance.mean) * variance.size) if variance else 0.0


def _apart(one: Stats, other: Stats, least: float) -> float:
    size = max(one.norm, other.norm)
    return distance(one, other) * (size / least if size < least else 1)


def _explain(name: str, ours: Change, theirs: Change) -> Divergence:
    return Divergence(
        "a buffer",
        f"The losses and the gradients agree, but `{name}` {difference(ours.stats, theirs.stats)}.",
        "check its module's momentum, and how often it runs: a recompute updates it again",
        labelled(ours.location, "its module is called here"),
        theirs.location,
        evidence=Evidence.DISTANCE,
    )
