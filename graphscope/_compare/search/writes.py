"""Where the updates diverge, given that the gradients agree: in an optimizer, or in a write."""

from __future__ import annotations

import math

from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, Evidence, labelled
from graphscope._compare.tolerance import GROWTH, LEAST, resolution
from graphscope._compare.weight_change import WeightChange
from graphscope._compare.wording import Setting, difference, difference_of_sums, other_settings
from graphscope._facts.stats import Stats
from graphscope._report.first_steps import Group


def other_setting(ours: WeightChange, theirs: WeightChange) -> Setting | None:
    """Another class of optimizer may mean something else by the same name."""
    if not (ours.group and theirs.group and ours.group.optimizer == theirs.group.optimizer):
        return None
    return next(iter(other_settings(ours.group.settings, theirs.group.settings)), None)


def other_update(
    pair: StepPair, ours: WeightChange, theirs: WeightChange, apart: float
) -> Divergence:
    if ours.is_update != theirs.is_update:
        found = _only_one_updates(ours, theirs)
    elif ours.group and theirs.group and (setting := other_setting(ours, theirs)):
        found = _in_setting(pair, ours.group, theirs.group, setting)
    else:
        found = _in_step(ours, theirs, apart)
        _blame_write(pair, found, ours, theirs)
    found.node, found.parameters = ours.node, (ours.name or theirs.name,)
    return found


def _only_one_updates(ours: WeightChange, theirs: WeightChange) -> Divergence:
    run = "this run" if ours.is_update else "the reference"
    group, twin = (each.group or next(iter(each.record.groups), None) for each in (ours, theirs))
    by_hand = next((write.location for write in ours.writes), None)
    return Divergence(
        "the update",
        f"The gradients agree, but only {run} updates `{ours.name or theirs.name}`.",
        "give both optimizers the same parameters, and step them as often",
        labelled((group.built or group.stepped) if group else by_hand, "this run's optimizer"),
        twin and (twin.built or twin.stepped),
        [labelled(group and group.stepped, "it steps here")],
    )


def _in_setting(pair: StepPair, group: Group, twin: Group, setting: Setting) -> Divergence:
    is_scheduled = setting.name == "lr" and (pair.number > 1 or not group.built)
    place = (group.scheduled if is_scheduled else None) or group.built or group.stepped
    resuming = "; after resuming, load the scheduler's state too" * (place is group.scheduled)
    return Divergence(
        "the update",
        f"The gradients agree, but {group.optimizer} has {setting}.",
        setting.fix + resuming,
        labelled(place, "used here" if place is group.stepped else "set here"),
        (twin.scheduled if is_scheduled else None) or twin.built or twin.stepped,
        [labelled(group.stepped, "used here")],
        evidence=Evidence.SETTING,
    )


def _in_step(ours: WeightChange, theirs: WeightChange, apart: float) -> Divergence:
    group, twin = ours.group, theirs.group
    how = difference_of_sums(ours.step or (), theirs.step or (), apart)
    found = Divergence(
        "the update",
        f"The gradients agree, but the update of `{ours.name}` {how}.",
        "compare this update with the reference's",
        labelled(group and group.stepped, "updated here"),
        twin and twin.stepped,
        [labelled(group and group.built, "built here")],
        evidence=Evidence.DISTANCE,
    )
    if group and twin and group.optimizer != twin.optimizer:
        found.how += f" The optimizer is {group.optimizer}, and {twin.optimizer} in the reference."
        found.fix, found.counterpart = "use the same optimizer", twin.built or twin.stepped
        found.move_to(group.built, "built here")
    elif group and twin:
        found.fix = "check the optimizer's state: its settings agree, so it may have been reset"
    return found


def other_write(pair: StepPair, ours: WeightChange, theirs: WeightChange) -> Divergence:
    name = ours.name or theirs.name
    subject = "a parameter that no layer uses" if name.startswith("unnamed") else f"`{name}`"
    how = f"The updates agree, but {subject} then {difference(ours.after, theirs.after)}."
    if not (ours.change and theirs.change):
        how = f"Only {'this run' if ours.change else 'the reference'} writes to {subject}."
    found = Divergence("a write outside the optimizer", how, "write it in both runs, or in neither")
    _blame_write(pair, found, ours, theirs)
    return found


def _blame_write(
    pair: StepPair, found: Divergence, ours: WeightChange, theirs: WeightChange
) -> None:
    """Of the program's own writes, the first after the last state that the reference has too."""
    states = [theirs.before, theirs.after, *(write.stats for write in theirs.writes)]
    noise = pair.history.drift.get(ours.name, 0.0) + LEAST * math.hypot(*ours.step or ())

    def is_shared(stats: Stats) -> bool:
        allowed = GROWTH * noise + resolution(ours.round_off) * stats.norm
        alike = (each for each in states if each and len(each.sketch) == len(stats.sketch))
        return any(math.dist(each.sketch, stats.sketch) <= allowed for each in alike)

    shared = [n for n, write in enumerate(ours.writes) if write.stats and is_shared(write.stats)]
    later = ours.writes[shared[-1] + 1 :] if shared else ours.writes
    write = next(iter(later or ours.writes[-1:]), None)
    twin = next((each for each in theirs.writes if write and each.name == write.name), None)
    if theirs.writes:
        found.counterpart = (twin or theirs.writes[0]).location
    if write:
        found.move_to(write.location, "the first write that differs")
        found.fix = "compare this line with the reference's"
        if twin and (settings := other_settings(write.settings, twin.settings)):
            found.how += f" `{write.name}` has {settings[0]}."
            found.evidence = Evidence.SETTING
