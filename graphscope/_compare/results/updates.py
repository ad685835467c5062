"""The results that outlive a step: each change to a parameter or to a moving average."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Phase, Result
from graphscope._compare.search import writes
from graphscope._compare.tolerance import (
    CEILING,
    GROWTH,
    LEAST,
    Outcome,
    factor,
    resolution,
    sums_apart,
)
from graphscope._compare.weight_change import WeightChange
from graphscope._compare.wording import other_settings
from graphscope._facts.stats import UNRELATED, distance

_REGROUPED = (
    "Some weights are transposed, split or fused in one of the runs. Their gradients were compared "
    "by their ranges, means and norms, and their updates by the results of the next step."
)


def results(pair: StepPair) -> Iterator[Result]:
    for rank, twin_rank in () if pair.is_partial else pair.ranks:
        ours = partial(WeightChange.of, pair.other, rank, by_next_step=pair.is_old)
        theirs = partial(WeightChange.of, pair.reference, twin_rank, by_next_step=pair.is_old)
        changes = [(ours(name), theirs(twin)) for name, twin in pair.weights.twins.items()]
        changes += () if pair.is_old else _unused(pair, rank, twin_rank)
        moved = _note_drift(pair, changes)
        for one, twin in changes:
            if one.is_update or twin.is_update:
                yield _update(pair, one, twin, rank)
            elif (one.change or twin.change) and not pair.is_old:
                yield from _other_write(pair, one, twin, moved)
        for names, twins in pair.weights.regrouped:
            pair.gaps.append(_REGROUPED)
            one, twin = ours(names[0]), theirs(twins[0])
            if one.is_update != twin.is_update or writes.other_setting(one, twin):
                yield _update(pair, one, twin, rank)


def _note_drift(
    pair: StepPair, changes: Sequence[tuple[WeightChange, WeightChange]]
) -> dict[int, float]:
    """Return, for each size, how far apart the updates have left any weight of that size."""
    moved: dict[int, float] = {}
    for ours, theirs in changes:
        if ours.after and theirs.after and len(ours.after.sketch) == len(theirs.after.sketch):
            apart = math.dist(ours.after.sketch, theirs.after.sketch)
            for name in (ours.name, theirs.name):
                pair.drift[name] = max(apart, pair.drift.get(name, 0.0))
            if ours.is_update:
                moved[ours.after.size] = max(apart, moved.get(ours.after.size, 0.0))
    return moved


def _unused(
    pair: StepPair, rank: int, twin_rank: int
) -> Iterator[tuple[WeightChange, WeightChange]]:
    """Weights that were written and not used, such as a moving average, each with its twin."""
    weights = pair.weights
    known = {*weights.twins, *(name for names, _ in weights.regrouped for name in names)}
    known_twins = {*weights.twins.values(), *(n for _, names in weights.regrouped for n in names)}
    ours = partial(WeightChange.of, pair.other, rank)
    theirs = partial(WeightChange.of, pair.reference, twin_rank)
    twins = {
        n: theirs(n) for n in pair.reference.records[twin_rank].updates if n not in known_twins
    }
    for one in (ours(name) for name in pair.other.records[rank].updates if name not in known):
        twin = twins.get(one.name)
        if twin is None or _apart_after(one, twin) > CEILING:
            alike = (each for each in twins.values() if _size(each) == _size(one))
            twin = min(alike, key=partial(_apart_after, one), default=None)
        yield one, twins.pop(twin.name) if twin else theirs("")
    yield from ((ours(""), twin) for twin in twins.values())


def _size(change: WeightChange) -> int | None:
    return change.after.size if change.after else None


def _apart_after(one: WeightChange, other: WeightChange) -> float:
    return distance(one.after, other.after) if one.after and other.after else UNRELATED


def _update(pair: StepPair, ours: WeightChange, theirs: WeightChange, rank: int) -> Result:
    name, node = ours.name or theirs.name, ours.node
    if ours.is_update != theirs.is_update:
        step = (ours if ours.is_update else theirs).step
        apart, tolerance = UNRELATED if step is None or any(step) else 0.0, 0.0
    else:
        apart, tolerance = _steps_apart(pair, ours, theirs), _tolerance(pair, ours, theirs)
    outcome = Outcome.DIFFERS if apart > tolerance else Outcome.AGREES
    if ours.is_update and theirs.is_update and not (pair.is_old or (ours.step and theirs.step)):
        outcome = Outcome.UNSURE
    if writes.other_setting(ours, theirs) and (node is None or node.grad):
        outcome = Outcome.DIFFERS
    return Result(
        Phase.UPDATE,
        _time(ours),
        f"the update of `{name}`",
        outcome,
        apart,
        partial(writes.other_update, pair, ours, theirs, apart),
        rank=rank,
        cell=((node and node.module) or name, "update"),
        is_noise=tolerance > CEILING,
    )


def _time(ours: WeightChange) -> float:
    """An update that this run lacks would have come with its others."""
    if ours.change:
        return ours.change.time or math.inf
    updates = ours.record.updates.values()
    return min((each.time for each in updates if each.is_update and each.time), default=math.inf)


def _steps_apart(pair: StepPair, ours: WeightChange, theirs: WeightChange) -> float:
    """A step is a difference of two weights, so their round-off does not count."""
    if not (ours.step and theirs.step and ours.after and theirs.after) or ours.name in pair.stale:
        return 0.0
    if ours.after.non_finite or theirs.after.non_finite:
        return 0.0 if ours.after.non_finite == theirs.after.non_finite else UNRELATED
    floor = resolution(max(ours.round_off, theirs.round_off))
    apart = sums_apart(ours.step, theirs.step, floor * ours.after.norm)
    # Adam makes a whole step of an element whose gradient is mere round-off, so those count little.
    if ours.weighted_step and theirs.weighted_step and ours.change and ours.change.weighted:
        size = ours.change.weighted[0].norm
        return min(apart, sums_apart(ours.weighted_step, theirs.weighted_step, floor * size))
    return apart


def _tolerance(pair: StepPair, ours: WeightChange, theirs: WeightChange) -> float:
    """An update may be a few times as far from the reference's as the gradients have been."""
    if pair.rtol is not None:
        return pair.rtol
    noise = pair.history.gradient_noise.get(ours.name, 0.0)
    tolerance = GROWTH * max(noise, LEAST, _perturbed(pair, theirs))
    if not noise or (ours.weighted_step and theirs.weighted_step):
        return tolerance
    # A share of the elements that is as large as the noise may have stepped the other way. And
    # the gradient of a part of a bias, such as that of attention's keys, is all round-off.
    is_adaptive = any("eps" in each.group.settings for each in (ours, theirs) if each.group)
    is_bias = ours.node is not None and len(ours.node.shape or ()) < 2
    if is_adaptive and is_bias and not factor(ours.step or (), theirs.step or ()):
        return UNRELATED
    return max(tolerance, GROWTH * math.sqrt(noise))


def _perturbed(pair: StepPair, theirs: WeightChange) -> float:
    if pair.reference.perturbed is None:
        return 0.0
    again = WeightChange.of(pair.reference.perturbed, 0, theirs.name)
    steps = (again.weighted_step, theirs.weighted_step), (again.step, theirs.step)
    return min((sums_apart(one, other) for one, other in steps if one and other), default=0.0)


def _other_write(
    pair: StepPair, ours: WeightChange, theirs: WeightChange, moved: dict[int, float]
) -> Iterator[Result]:
    """Such a tensor is made of weights, and may be as far from the reference's as they are."""
    name, is_one_sided = ours.name or theirs.name, not (ours.change and theirs.change)
    runs = (pair.other.run, pair.reference.run)
    if is_one_sided and pair.is_last and any(run and run.was_stopped for run in runs):
        return  # a limit on steps ends a run at its update, before any such write
    apart, outcome = UNRELATED, Outcome.DIFFERS if is_one_sided else Outcome.UNSURE
    if ours.after and theirs.after:
        size = max(ours.after.norm, theirs.after.norm)
        drift = GROWTH * max(moved.get(ours.after.size, 0.0), pair.history.drift.get(name, 0.0))
        apart = max(_apart_after(ours, theirs) - (drift / size if size else 0.0), 0.0)
        tolerance = pair.rtol or resolution(max(ours.round_off, theirs.round_off))
        outcome = Outcome.AGREES if apart <= tolerance else Outcome.DIFFERS
    if [each.name for each in ours.writes] == [each.name for each in theirs.writes]:
        for one, other in zip(ours.writes, theirs.writes, strict=True):
            if any(each.is_float for each in other_settings(one.settings, other.settings)):
                outcome = Outcome.DIFFERS
    time = (ours.change and ours.change.time) or math.inf
    explain = partial(writes.other_write, pair, ours, theirs)
    yield Result(Phase.UPDATE, time, f"`{name}`", outcome, apart, explain)
