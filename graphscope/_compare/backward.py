"""Where the gradients, the updates or the buffers part, given that the forward passes agree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from graphscope._compare.pairing import ROUND_OFF, SAME, Index, StepPair
from graphscope._compare.parting import Parting, difference, inside, labelled, lines_of, name_of
from graphscope._facts.stats import Stats, distance
from graphscope._report.finding import Location
from graphscope._report.first_steps import Change, Group, StepRecord
from graphscope._report.graph import Graph, Node, Role

# Where the backward passes part, given that the forward passes agree.

_SLACK = 4  # a gradient has been through twice the operations, and sums cancel in it


class GradientPairs:
    """The parameters' gradients of one step, as the updates used them."""

    def __init__(self, pair: StepPair) -> None:
        self._pair = pair
        ours, theirs = (_gradients(step.graph) for step in (pair.other, pair.reference))
        largest = max((each.norm for each in theirs.values() if each.finite), default=0)
        self._tolerance = _SLACK * pair.tolerance
        # That of a bias before a norm is all round-off, and so is the last part of any other.
        self._floor = largest * max(
            10 * pair.round_off if pair.round_off < 1e-6 else pair.round_off / 4, pair.drift
        )
        self.count = len(ours)
        self.apart = 0.0  # the furthest that any is which agrees
        self.twins: dict[Node, Sequence[Node]] = {}  # with the same elements in the same order
        extra, missing = self._unpaired(ours, theirs, note=True), self._unpaired(theirs, ours)
        self.differing = (
            [] if self._are_regrouped(extra, missing) else self._of_other(extra, missing)
        )
        self.are_different = bool(extra or missing) and not self._are_regrouped(extra, missing)

    def _unpaired(
        self, these: dict[Node, Stats], those: dict[Node, Stats], *, note: bool = False
    ) -> dict[Node, Stats]:
        pairs = [(stats, node) for node, stats in those.items()]
        ordered, unordered = Index(pairs), Index(pairs, ordered=False)
        by_name = {node.name: (stats, node) for stats, node in pairs}
        unpaired = {}
        for node, stats in these.items():
            if stats.norm <= self._floor:
                continue
            allowed = self._tolerance + self._floor / stats.norm if stats.finite else 0
            match = ordered.nearest(stats, [by_name[node.name]] if node.name in by_name else [])
            if match.distance <= allowed and note:
                self.twins[node] = match.things
                self.apart = max(self.apart, match.distance - self._floor / stats.norm)
            if match.distance > allowed and not self._is_transposed(
                node, stats, unordered, allowed
            ):
                unpaired[node] = stats
        return unpaired

    def _is_transposed(self, node: Node, stats: Stats, index: Index[Node], allowed: float) -> bool:
        found = index.nearest(stats)
        twins = (each for each in found.things if each.value and node.value)
        laid_out_otherwise = any(distance(node.value, t.value) > SAME for t in twins)  # type: ignore[arg-type]
        return found.distance <= allowed and laid_out_otherwise

    def _are_regrouped(self, extra: dict[Node, Stats], missing: dict[Node, Stats]) -> bool:
        """As three projections against one. The next step's loss is the sharper test of that."""
        if not (extra and missing) or len(extra) == len(missing):
            return False
        norms = [math.hypot(*(each.norm for each in side.values())) for side in (extra, missing)]
        return math.isclose(*norms, rel_tol=self._tolerance, abs_tol=self._floor)

    def _of_other(self, extra: dict[Node, Stats], missing: dict[Node, Stats]) -> list[Node]:
        """The other run's parameters whose gradient differs, or is not there."""
        leaves = (node for node in self._pair.graph if node.role is Role.PARAMETER)
        return [
            node
            for node in leaves
            if node in extra
            or (node not in self.twins and any(n in missing for n in self._pair.match(node).things))
        ]

    def search(self) -> Parting:
        """Blame what takes the last value whose gradient is wrong."""
        graph, names = self._pair.graph, tuple(node.name for node in self.differing)
        onward = graph.descendants(
            self.differing, lambda n: n in self.differing or self._verdict(n) is not True
        )
        wrong = [node for node in onward if node in self.differing or self._verdict(node) is False]
        last = max(wrong, key=lambda node: (node.role is Role.OPERATION, node.id), default=None)
        if last is None:
            how = "The reference has gradients for parameters that have no counterpart here."
            return Parting("the backward pass", how, "check which parameters require grad")
        suspects = self._senders(last)
        twins = [each for each in self._twins(last) if each.grad]
        how = (
            difference(last.grad, twins[-1].grad if twins else None) if last.grad else "is missing"
        )
        blamed = suspects[0] if suspects else last
        lines = [line for node in suspects[:3] for line in _lines(graph, node)]
        if blamed.checkpoint is not None and all(twin.checkpoint is None for twin in twins):
            lines.insert(0, graph.locations[blamed.checkpoint])  # the reference recomputes nothing
        users = (user for twin in twins for user in twin.users if user.location)
        return Parting(
            f"the backward pass{inside(blamed)}",
            f"The forward passes agree, and the gradient of {name_of(last)} {how}.",
            "look for a detach, a hook, a custom backward, or a recompute that is not its forward",
            labelled(next(iter(lines), None), "its gradient comes from here"),
            next((user.location for user in users), None),
            [
                *(
                    labelled(line, "random numbers are drawn here")
                    for line in self._draws_in(blamed)
                ),
                *(labelled(line, "or through here") for line in lines[1:]),
                labelled(last.location, "made here"),
            ],
            blamed,
            names,
        )

    def _twins(self, node: Node) -> list[Node]:
        match = self._pair.match(node)
        agreeing = match.things if match.distance <= self._pair.tolerance else ()
        return [each for each in agreeing if each.live]

    def _verdict(self, node: Node) -> bool | None:
        """Whether its gradient is that of its counterpart. None if it has none to go by."""
        theirs = [each.grad for each in self._twins(node) if each.grad]
        if not (node.live and theirs and node.value and node.value.size > 1):
            return None
        if node.grad is None:
            return False if node.role is Role.PARAMETER or node.users else None
        return any(distance(node.grad, each) <= self._tolerance for each in theirs)

    def _senders(self, value: Node) -> list[Node]:
        """What stands between a value and the right gradients, the likeliest culprit first."""
        graph = self._pair.graph
        ahead = graph.descendants(
            [value], lambda n: n is value or (n.live and self._verdict(n) is None)
        )
        found = [node for node in itertools.islice(ahead, 32) if node is not value]
        found = [node for node in found if node.live or (node.cut and node.users)]
        # A custom backward may overwrite the gradient that it shares with another operand.
        found += [each for user in value.users for each in user.inputs if each.backward is not None]
        # What the reference does too, with the same gradient, is the least likely.
        return sorted(
            dict.fromkeys(found),
            key=lambda n: (n.backward is None, n.live, self._verdict(n) is True),
        )

    def _draws_in(self, node: Node) -> list[Location | None]:
        start = max(
            (each.id for each in node.inputs if each.role is Role.OPERATION), default=node.id
        )
        draws = (draw for draw in self._pair.other.draws if start < draw.id <= node.id)
        return [draw.location for draw in draws][:1]


def _gradients(graph: Graph) -> dict[Node, Stats]:
    return {node: node.grad for node in graph if node.role is Role.PARAMETER and node.grad}


def _lines(graph: Graph, node: Node) -> list[Location]:
    own = [] if node.backward is None else [graph.locations[node.backward]]
    return [*own, *lines_of(graph, node)[:1]]


# Where the updates part, given that the gradients agree; and the buffers.

_UPDATE_SLACK = 20  # Adam divides by a gradient's small elements, round-off and all


def of_parameters(pair: StepPair, gradients: GradientPairs) -> Parting | None:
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
    else:
        blame_write(pair, parting)
    return parting


def _are_alike(pair: StepPair, parameter: Node, one: Stats, other: Stats) -> bool:
    """A step is a difference of two weights, and so has their round-off."""
    weights, size = parameter.value, max(one.norm, other.norm)
    if weights is None or not size:
        return True
    round_off = ROUND_OFF.get(parameter.dtype, 2**-23)
    floor = 2 * round_off * weights.norm * math.sqrt(one.size / weights.size) / size
    allowed = _UPDATE_SLACK * pair.tolerance + (floor if math.isfinite(floor) else 0)
    return distance(one, other) <= allowed


def _group(step: StepRecord, change: Change) -> Group | None:
    return next((g for n, g in enumerate(step.groups) if n == change.group), None)


def _other_setting(ours: Group, theirs: Group) -> str | None:
    shared = (name for name in ours.settings if name in theirs.settings)
    differing = (name for name in shared if ours.settings[name] != theirs.settings[name])
    return next(differing, "class" if ours.optimizer != theirs.optimizer else None)


def blame_write(pair: StepPair, parting: Parting) -> None:
    """In an update that is written out, the first write to these weights that has no equal."""
    weights = (n for n in pair.graph if n.role is Role.PARAMETER and n.name in parting.parameters)
    writes = (n for weight in weights for n in weight.users if not n.live and n.name.endswith("_"))
    limit = max(10 * pair.round_off, 3 * pair.drift)
    if write := next((n for n in writes if n.location and pair.match(n).distance > limit), None):
        parting.spans.insert(0, parting.location)
        parting.location = labelled(write.location, "the first value that differs")
        parting.fix = "compare this line with the reference's update"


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
        return (
            index.nearest(stats, likely).distance <= _UPDATE_SLACK * tolerance
            or stats.norm < tolerance
        )

    return {name: each for name, each in one.buffers.items() if not is_paired(name, each.stats)}
