"""Where the backward passes part, given that the forward passes agree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from graphscope._compare.pairing import Index
from graphscope._compare.parting import Parting, difference, inside, labelled, lines_of, name_of
from graphscope._compare.step import SAME, StepPair
from graphscope._facts.stats import Stats, distance
from graphscope._report.finding import Location
from graphscope._report.graph import Graph, Node, Role

_SLACK = 4  # a gradient has been through twice the operations, and sums cancel in it


class Gradients:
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
