"""The results that outlive a step: each change to a parameter, a moving average or a buffer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, Phase, Result, labelled
from graphscope._compare.step import Step
from graphscope._compare.tolerance import (
    CEILING,
    GROWTH,
    LEAST,
    SINGLE,
    Outcome,
    factor,
    resolution,
    round_off_of,
)
from graphscope._compare.wording import Setting, difference, difference_of_sums, other_settings
from graphscope._facts.stats import UNRELATED, Stats, distance
from graphscope._report.first_steps import Access, Change, Group, StepRecord


@dataclass(frozen=True)
class _Side:
    """One tensor of one run, in one step."""

    name: str
    record: StepRecord
    before: Stats | None
    after: Stats | None
    change: Change | None
    round_off: float

    @property
    def is_updated(self) -> bool:
        return self.change is not None and self.change.is_update

    @property
    def group(self) -> Group | None:
        groups = dict(enumerate(self.record.groups))
        return (
            groups.get(self.change.group) if self.change and self.change.group is not None else None
        )

    @property
    def writes(self) -> Sequence[Access]:
        return self.change.writes if self.change else ()

    @property
    def step(self) -> list[float] | None:
        return _minus(self.after, self.before)

    @property
    def weighted_step(self) -> list[float] | None:
        weighted = self.change and self.change.weighted
        return _minus(weighted[1], weighted[0]) if weighted else None


def _minus(after: Stats | None, before: Stats | None) -> list[float] | None:
    if not (after and before and after.size == before.size):
        return None
    return [a - b for a, b in zip(after.sketch, before.sketch, strict=True)]


def _side(step: Step, rank: int, name: str, *, by_next_step: bool = False) -> _Side:
    """`by_next_step` is for format 3, where only the next step shows what an update did."""
    record, node = step.records[rank], step.weights[rank].get(name)
    change, used = record.updates.get(name), node and node.value
    if by_next_step:
        before, after = used, step.next_value(rank, name)
    elif change is None:
        before = after = used
    else:
        before = (used or change.before) if change.writes else (change.before or used)
        after = change.stats or step.next_value(rank, name)
    return _Side(name, record, before, after, change, round_off_of(node.dtype if node else ""))


def results(pair: StepPair, gaps: list[str]) -> Iterator[Result]:
    if pair.is_partial:
        return
    is_old = pair.reference.run is None or pair.other.run is None
    drift = pair.drift
    for ranks in pair.ranks:
        sides = [
            (
                _side(pair.other, ranks[0], name, by_next_step=is_old),
                _side(pair.reference, ranks[1], twin, by_next_step=is_old),
            )
            for name, twin in pair.weights.twins.items()
        ]
        if not is_old:
            sides += _unused(pair, *ranks)
        moved: dict[int, float] = {}  # by size: how far apart the updates have left any weight
        for ours, theirs in sides:
            if ours.after and theirs.after and ours.after.size == theirs.after.size:
                apart = math.dist(ours.after.sketch, theirs.after.sketch)
                drift[ours.name] = drift[theirs.name] = max(apart, drift.get(ours.name, 0.0))
                if ours.is_updated:
                    moved[ours.after.size] = max(apart, moved.get(ours.after.size, 0.0))
        for ours, theirs in sides:
            if ours.is_updated or theirs.is_updated:
                yield _update(pair, ours, theirs, ranks[0])
            elif (ours.change or theirs.change) and not is_old:
                yield from _written(pair, ours, theirs, moved)
        for names, twins in pair.weights.regrouped:
            gaps.append(_REGROUPED)
            ours, theirs = (
                _side(pair.other, ranks[0], names[0]),
                _side(pair.reference, ranks[1], twins[0]),
            )
            if ours.is_updated != theirs.is_updated or _other_setting(ours.group, theirs.group):
                yield _update(pair, ours, theirs, ranks[0])
        yield from _buffers(pair, pair.other.records[ranks[0]], pair.reference.records[ranks[1]])


_REGROUPED = (
    "Some weights are transposed, split or fused in one of the runs. Their gradients were compared "
    "by their ranges, means and norms, and their updates by the results of the next step."
)


def _unused(pair: StepPair, rank: int, twin_rank: int) -> Iterator[tuple[_Side, _Side]]:
    """Tensors that were written and not used, such as a moving average of the weights."""
    weights = pair.weights
    known = {*weights.twins, *(name for names, _ in weights.regrouped for name in names)}
    known_twins = {*weights.twins.values(), *(n for _, names in weights.regrouped for n in names)}
    ours = [_side(pair.other, rank, n) for n in pair.other.records[rank].updates if n not in known]
    theirs = {
        name: _side(pair.reference, twin_rank, name)
        for name in pair.reference.records[twin_rank].updates
        if name not in known_twins
    }
    for side in sorted(ours, key=lambda each: each.name not in theirs):
        alike = (each for each in theirs.values() if _size(each) == _size(side))
        twin = theirs.get(side.name) or min(alike, key=partial(_apart_after, side), default=None)
        yield side, theirs.pop(twin.name) if twin else _side(pair.reference, twin_rank, "")
    yield from ((_side(pair.other, rank, ""), twin) for twin in theirs.values())


def _size(side: _Side) -> int | None:
    return side.after.size if side.after else None


def _apart_after(one: _Side, other: _Side) -> float:
    return distance(one.after, other.after) if one.after and other.after else UNRELATED


# Updates


def _update(pair: StepPair, ours: _Side, theirs: _Side, rank: int) -> Result:
    name = ours.name or theirs.name
    setting = _other_setting(ours.group, theirs.group)
    if ours.is_updated != theirs.is_updated:
        moves = (ours if ours.is_updated else theirs).step
        apart = UNRELATED if moves is None or any(moves) else 0.0
        outcome = Outcome.DIFFERS if apart else Outcome.AGREES
    else:
        apart, outcome = _steps_apart(pair, ours, theirs)
    node = pair.other.weights[rank].get(ours.name)
    if setting and (node is None or node.grad):
        outcome = Outcome.DIFFERS
    times = (each.time for each in ours.record.updates.values() if each.is_update and each.time)
    time = ours.change.time if ours.change and ours.change.time else min(times, default=math.inf)

    def explain() -> Divergence:
        found = _other_update(pair, ours, theirs, setting, apart)
        found.node, found.parameters, found.rank = node, (name,), rank
        return found

    cell = (node and node.module) or name, "update"
    return Result(
        Phase.UPDATE,
        time,
        f"the update of `{name}`",
        outcome,
        apart,
        explain,
        cell,
        frozenset([name]),
    )


def _other_setting(ours: Group | None, theirs: Group | None) -> Setting | None:
    if not (ours and theirs and ours.optimizer == theirs.optimizer):
        return None
    return next(iter(other_settings(ours.settings, theirs.settings)), None)


def _steps_apart(pair: StepPair, ours: _Side, theirs: _Side) -> tuple[float, Outcome]:
    """An update may be a few times as far from the reference's as the gradients have been."""
    if not (ours.step and theirs.step and ours.after and theirs.after):
        is_old = pair.reference.run is None or pair.other.run is None
        return 0.0, Outcome.AGREES if is_old else Outcome.UNSURE
    if ours.after.non_finite or theirs.after.non_finite:
        is_same = ours.after.non_finite == theirs.after.non_finite
        return (0.0, Outcome.AGREES) if is_same else (UNRELATED, Outcome.DIFFERS)
    noise = pair.history.gradient_noise.get(ours.name, 0.0)
    tolerance = pair.rtol or GROWTH * max(noise, LEAST, _perturbed(pair, theirs))
    floor = resolution(max(ours.round_off, theirs.round_off))
    apart = _beyond(ours.step, theirs.step, floor * ours.after.norm)
    # Adam makes a whole step of an element whose gradient is mere round-off, so those count little.
    if ours.weighted_step and theirs.weighted_step and ours.change and ours.change.weighted:
        size = ours.change.weighted[0].norm
        apart = min(apart, _beyond(ours.weighted_step, theirs.weighted_step, floor * size))
    elif pair.rtol is None and noise:
        is_adaptive = any("eps" in side.group.settings for side in (ours, theirs) if side.group)
        is_multiple = factor(ours.step, theirs.step, CEILING / GROWTH)
        tolerance = (
            UNRELATED
            if is_adaptive and not is_multiple
            else max(tolerance, GROWTH * math.sqrt(noise))
        )
    if apart > tolerance:
        return apart, Outcome.DIFFERS
    # A gradient that is all round-off has been judged as such, and its update says nothing.
    return (apart if apart <= CEILING and tolerance < UNRELATED else 0.0), Outcome.AGREES


def _beyond(ours: Sequence[float], theirs: Sequence[float], floor: float) -> float:
    """A step is a difference of two weights, and so has their round-off, which is `floor`."""
    size = max(math.hypot(*ours), math.hypot(*theirs))
    if len(ours) != len(theirs):
        return UNRELATED
    return min(max(math.dist(ours, theirs) - floor, 0.0) / size, UNRELATED) if size else 0.0


def _perturbed(pair: StepPair, theirs: _Side) -> float:
    if pair.reference.perturbed is None:
        return 0.0
    again = _side(pair.reference.perturbed, 0, theirs.name)
    steps = (again.weighted_step, theirs.weighted_step), (again.step, theirs.step)
    return min((_beyond(one, other, 0.0) for one, other in steps if one and other), default=0.0)


def _other_update(
    pair: StepPair, ours: _Side, theirs: _Side, setting: Setting | None, apart: float
) -> Divergence:
    group, twin, name = ours.group, theirs.group, ours.name or theirs.name
    if ours.is_updated != theirs.is_updated:
        run = "this run" if ours.is_updated else "the reference"
        group, twin = (
            side.group or next(iter(side.record.groups), None) for side in (ours, theirs)
        )
        place = (group and (group.built or group.stepped)) or next(
            (w.location for w in ours.writes), None
        )
        return Divergence(
            "the update",
            f"The gradients agree, but only {run} updates `{name}`.",
            "give both optimizers the same parameters, and step them as often",
            labelled(place, "the optimizer"),
            twin and (twin.built or twin.stepped),
            [labelled(group and group.stepped, "it steps here")],
        )
    if group and twin and setting:
        is_scheduled = setting.name == "lr" and (pair.number > 1 or not group.built)
        place = (is_scheduled and group.scheduled) or group.built or group.stepped
        fix = f"give {setting.name} the same value in both runs"
        return Divergence(
            "the update",
            f"The gradients agree, but {group.optimizer} has {setting}.",
            fix + "; after resuming, load the scheduler's state too" * (place is group.scheduled),
            labelled(place, "used here" if place is group.stepped else "set here"),
            (is_scheduled and twin.scheduled) or twin.built or twin.stepped,
            [labelled(group.stepped, "used here")],
        )
    how = difference_of_sums(ours.step or (), theirs.step or (), apart)
    found = Divergence(
        "the update",
        f"The gradients agree, but the update of `{name}` {how}.",
        "check the optimizer's state: its settings are the same, so it may have been reset",
        labelled(group and group.stepped, "updated here"),
        twin and twin.stepped,
        [labelled(group and group.built, "built here")],
        is_numerical=True,
    )
    if group and twin and group.optimizer != twin.optimizer:
        found.how += f" The optimizer is {group.optimizer}, and {twin.optimizer} in the reference."
        found.fix = "use the same optimizer in both runs"
        found.location, found.counterpart = (
            labelled(group.built, "built here") or found.location,
            twin.built or twin.stepped,
        )
    _blame_write(pair, found, ours, theirs)
    return found


def _blame_write(pair: StepPair, found: Divergence, ours: _Side, theirs: _Side) -> None:
    """Of the program's own writes, the first whose result the reference never has."""
    states = [
        each for each in (theirs.before, theirs.after, *(w.stats for w in theirs.writes)) if each
    ]
    allowed = GROWTH * pair.history.drift.get(ours.name, 0.0) + GROWTH * LEAST * math.hypot(
        *ours.step or ()
    )

    def is_shared(stats: Stats | None) -> bool:
        floor = allowed + resolution(ours.round_off) * stats.norm if stats else 0.0
        return bool(stats) and any(
            each.size == stats.size and math.dist(each.sketch, stats.sketch) <= floor
            for each in states
            if stats
        )

    last = max((n for n, write in enumerate(ours.writes) if is_shared(write.stats)), default=-1)
    if write := next(iter(ours.writes[last + 1 :] or ours.writes[-1:]), None):
        found.spans.insert(0, found.location)
        found.location = labelled(write.location, "the first write that differs")
        found.fix = "compare this line with the reference's"
        twin = next((each for each in theirs.writes if each.name == write.name), None)
        found.counterpart = next(
            (w.location for w in (twin, *theirs.writes) if w), found.counterpart
        )
        if settings := other_settings(write.settings, twin.settings if twin else None):
            found.how += f" `{write.name}` has {settings[0]}."
    elif theirs.writes and not theirs.is_updated:
        found.counterpart = theirs.writes[0].location


# Other writes


def _written(
    pair: StepPair, ours: _Side, theirs: _Side, moved: dict[int, float]
) -> Iterator[Result]:
    """Such a tensor is made of weights, and may be as far from the reference's as they are."""
    name = ours.name or theirs.name
    is_one_sided = not (ours.change and theirs.change)
    if (
        is_one_sided
        and pair.is_last
        and any(step.run and step.run.was_stopped for step in (pair.other, pair.reference))
    ):
        return  # a limit on steps ends a run at its update, before any such write
    apart, outcome = UNRELATED, Outcome.DIFFERS
    if ours.after and theirs.after:
        size = max(ours.after.norm, theirs.after.norm)
        drift = GROWTH * max(moved.get(ours.after.size, 0.0), pair.history.drift.get(name, 0.0))
        floor = resolution(max(ours.round_off, theirs.round_off, SINGLE))
        apart = max(distance(ours.after, theirs.after) - (drift / size if size else 0.0), 0.0)
        outcome = Outcome.AGREES if apart <= (pair.rtol or floor) else Outcome.DIFFERS
    elif not is_one_sided:
        outcome = Outcome.UNSURE
    if [w.name for w in ours.writes] == [w.name for w in theirs.writes] and any(
        each.is_float
        for a, b in zip(ours.writes, theirs.writes, strict=True)
        for each in other_settings(a.settings, b.settings)
    ):
        outcome = Outcome.DIFFERS

    def explain() -> Divergence:
        how = f"The updates agree, but `{name}` then {difference(ours.after, theirs.after)}."
        if is_one_sided:
            how = f"Only {'this run' if ours.change else 'the reference'} writes to `{name}`."
        found = Divergence(
            "a write outside the optimizer",
            how,
            "write it in both runs, or in neither",
            parameters=(name,),
        )
        _blame_write(pair, found, ours, theirs)
        return found

    time = ours.change.time if ours.change and ours.change.time is not None else math.inf
    yield Result(Phase.UPDATE, time, f"`{name}`", outcome, apart, explain)


# Buffers


def _buffers(pair: StepPair, record: StepRecord, twin_record: StepRecord) -> Iterator[Result]:
    """One that only one run has, such as a mask or a cache, is none of the model's state."""
    ours, theirs = (
        {n: c for n, c in each.buffers.items() if c.stats} for each in (record, twin_record)
    )
    sizes: dict[str, float] = {}  # A running mean near zero has the round-off of what it averages.
    for name, buffer in ours.items():
        module, _, kind = name.rpartition(".")
        if kind == "running_var" and buffer.stats:
            sizes[f"{module}.running_mean".lstrip(".")] = math.sqrt(
                abs(buffer.stats.mean) * buffer.stats.size
            )

    def apart(name: str, twin: str) -> float:
        one, other = ours[name].stats, theirs[twin].stats
        assert one and other
        size = max(one.norm, other.norm)
        return distance(one, other) * (
            size / max(size, sizes.get(name, 0.0)) if 0 < size < math.inf else 1
        )

    for name, buffer in ours.items():
        alike = (
            [name]
            if name in theirs and apart(name, name) <= pair.forward_tolerance
            else [
                twin
                for twin, each in theirs.items()
                if twin.rpartition(".")[2] == name.rpartition(".")[2]
                and each.stats
                and buffer.stats
                and each.stats.size == buffer.stats.size
            ]
        )
        if not alike:
            continue
        twin = min(alike, key=partial(apart, name))
        is_equal = apart(name, twin) <= min(pair.forward_tolerance, CEILING)
        twin = name if name in alike and not is_equal else twin
        found = Divergence(
            "a buffer",
            f"The losses and the gradients agree, but `{name}` "
            f"{difference(buffer.stats, theirs[twin].stats)}.",
            "check its module's momentum, and how often it runs: a recompute updates it again",
            labelled(buffer.location, "its module is called here"),
            theirs[twin].location,
            is_numerical=True,
        )
        outcome = Outcome.AGREES if is_equal else Outcome.DIFFERS
        yield Result(
            Phase.UPDATE, math.inf, f"`{name}`", outcome, apart(name, twin), partial(_given, found)
        )


def _given(found: Divergence) -> Divergence:
    return found
