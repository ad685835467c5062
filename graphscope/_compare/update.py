"""Where the updates part, given that the gradients agree; and the buffers."""

from __future__ import annotations

import itertools
import math

from graphscope._compare.backward import Gradients
from graphscope._compare.pairing import Index
from graphscope._compare.parting import Parting, difference, labelled
from graphscope._compare.step import ROUND_OFF, StepPair
from graphscope._facts.stats import Stats, distance
from graphscope._report.graph import Node
from graphscope._report.steps import Change, Group, StepRecord

_SLACK = 20  # Adam divides by a gradient's small elements, round-off and all


def of_parameters(pair: StepPair, gradients: Gradients) -> Parting | None:
    """Those that are laid out otherwise have other samples, and show in the next step."""
    found: list[tuple[Node, Change, Change]] = []
    for node, twins in gradients.twins.items():
        ours = pair.other.updates.get(node.name)
        changes = [
            c for t in twins if t.shape == node.shape and (c := pair.reference.updates.get(t.name))
        ]
        if (
            ours
            and changes
            and not any(_are_alike(pair, node, ours.stats, c.stats) for c in changes)
        ):
            found.append((node, ours, changes[0]))
    if not found:
        return None
    node, ours, theirs = found[0]
    group, twin = _group(pair.other, ours), _group(pair.reference, theirs)
    parting = Parting(
        "the update",
        f"The gradients agree, and the step of `{node.name}` "
        f"{difference(ours.stats, theirs.stats)}.",
        "check the optimizer's state: it may have been reset, or not loaded",
        group and labelled(group.stepped, "updated here"),
        twin and twin.stepped,
        [labelled(group.built, "built here")] if group else [],
        node,
        tuple(each.name for each, _, _ in found),
    )
    if group and twin and (name := _other_setting(group, twin)):
        ours_is, theirs_is = (each.settings.get(name, each.optimizer) for each in (group, twin))
        parting.how += f" Its {name} is {ours_is}, against {theirs_is}."
        is_scheduled = name == "lr" and (pair.number > 1 or not group.built)
        place = (is_scheduled and group.scheduled) or group.built or group.stepped
        parting.location, parting.spans = labelled(place, "it is set here"), [parting.location]
        parting.counterpart = (is_scheduled and twin.scheduled) or twin.built
        parting.fix = f"give it the reference's {name}"
        parting.fix += "; after resuming, load the scheduler's state too" * bool(
            place is group.scheduled
        )
    elif write := _odd_write(pair, node):
        parting.spans.insert(0, parting.location)
        parting.location = labelled(write.location, "the first value that differs")
        parting.fix = "compare this line with the reference's update"
    return parting


def _are_alike(pair: StepPair, parameter: Node, one: Stats, other: Stats) -> bool:
    """A step is a difference of two weights, and so has their round-off."""
    weights, size = parameter.value, max(one.norm, other.norm)
    if weights is None or not size:
        return True
    round_off = ROUND_OFF.get(parameter.dtype, 2**-23)
    floor = 2 * round_off * weights.norm * math.sqrt(one.size / weights.size) / size
    return distance(one, other) <= _SLACK * pair.tolerance + floor


def _group(step: StepRecord, change: Change) -> Group | None:
    return next((g for n, g in enumerate(step.groups) if n == change.group), None)


def _other_setting(ours: Group, theirs: Group) -> str | None:
    shared = (name for name in ours.settings if name in theirs.settings)
    differing = (name for name in shared if ours.settings[name] != theirs.settings[name])
    return next(differing, "class" if ours.optimizer != theirs.optimizer else None)


def _odd_write(pair: StepPair, parameter: Node) -> Node | None:
    """In an update that is written out, the first write to this weight that has no equal."""
    writes = (n for n in parameter.users if not n.live and n.name.endswith("_") and n.location)
    limit = max(10 * pair.round_off, 3 * pair.drift)
    return next((node for node in writes if pair.match(node).distance > limit), None)


def of_buffers(pair: StepPair) -> Parting | None:
    """One that only one run has, such as a mask or a cache, is none of its state."""
    ours, theirs = (
        _unpaired(a, b, pair.tolerance)
        for a, b in itertools.permutations((pair.other, pair.reference))
    )
    for name, buffer in ours.items():
        alike = {n: each for n, each in theirs.items() if each.stats.size == buffer.stats.size}
        ending = name.rpartition(".")[2]
        twin = alike.get(name) or next((b for n, b in alike.items() if n.endswith(ending)), None)
        if twin:
            return Parting(
                "a buffer",
                f"The losses and the gradients agree, and `{name}` "
                f"{difference(buffer.stats, twin.stats)}.",
                "check its momentum, and how often its module runs: a recompute updates it again",
                labelled(buffer.location, "its module is called here"),
                twin.location,
            )
    return None


def _unpaired(one: StepRecord, other: StepRecord, tolerance: float) -> dict[str, Change]:
    index = Index((each.stats, name) for name, each in other.buffers.items())

    def is_paired(name: str, stats: Stats) -> bool:
        likely = [(other.buffers[name].stats, name)] if name in other.buffers else []
        # The running mean of a centred value is small, beside the round-off of what it averages.
        return index.nearest(stats, likely).distance <= _SLACK * tolerance or stats.norm < tolerance

    return {name: each for name, each in one.buffers.items() if not is_paired(name, each.stats)}
