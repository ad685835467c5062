"""One step of both runs: which values are equal, and how much round-off each may have.

Round-off creeps, and a fault jumps. So a value's tolerance is that of its precision, or a few
times the distance that was measured at the values that it was computed from.
"""

from __future__ import annotations

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from graphscope._compare.lines import Lines
from graphscope._compare.matching import Index, Match, Query, Way
from graphscope._compare.rows import Layouts
from graphscope._compare.step import Layer, Step, only_rearranges, size_of
from graphscope._compare.tolerance import (
    CEILING,
    GROWTH,
    LEAST,
    SINGLE,
    apart,
    scale,
    spread,
    tolerance_for,
)
from graphscope._compare.weights import WeightPairs, pair_weights
from graphscope._facts import operations
from graphscope._facts.graph import walk
from graphscope._facts.operations import named
from graphscope._facts.stats import UNRELATED, distance
from graphscope._report.graph import Node, Role

_MAX_LIKELY = 8
# The result can be much smaller than the operands, and keeps their absolute error.
_CANCELS = named("add sub rsub neg sum mean nanmean")
# The result depends on the operand's spread, and not on its mean.
_CENTRES = named("""
    softmax log_softmax softmin cross_entropy layer_norm batch_norm group_norm instance_norm std var
""")
# The derivative jumps, so an element that round-off moves across gets a wholly other gradient.
_KINKS = named("""
    relu relu6 leaky_relu prelu rrelu threshold hardtanh hardswish hardsigmoid hardshrink softshrink
    selu clamp clamp_min clamp_max abs l1_loss max min amax amin maximum minimum topk sort median
    max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    rnn_relu
""")
# The value itself jumps.
_JUMPS = named("argmax argmin argsort topk sort max min gt ge lt le sign round floor ceil")


@dataclass
class History:
    """What the steps so far have shown. The keys are the names of the other run's weights."""

    weights: WeightPairs | None = None
    drift: dict[str, float] = field(default_factory=dict)  # the norm of the runs' difference
    gradient_noise: dict[str, float] = field(default_factory=dict)  # the largest distance so far
    previous: Step | None = None  # of the other run
    drawn_at: set[object] = field(default_factory=set)  # the lines that have drawn random numbers
    only_backward_in: str = ""  # the run that had one in the last step, if the other had none

    def add(self, pair: StepPair) -> None:
        """Take in a step in which the runs agree."""
        self.weights, self.previous = pair.weights, pair.other
        self.drift |= pair.drift
        self.only_backward_in = ""
        if bool(pair.other.losses) != bool(pair.reference.losses):
            self.only_backward_in = "this run" if pair.other.losses else "the reference"
        self.drawn_at.update(draw.location for each in pair.other.records for draw in each.draws)


class StepPair:
    """The same step of two runs, with each value matched to its equal in the reference.

    In the methods, `node` is a value of the other run, and `twin` is a value of the reference.
    """

    def __init__(
        self, reference: Step, other: Step, number: int, history: History, rtol: float | None
    ) -> None:
        self.reference, self.other, self.number = reference, other, number
        self.history, self.rtol = history, rtol
        self.is_partial = False  # one run ended in the middle of it, so what that lacks is no fault
        self.is_last = False
        self.gaps: list[str] = []  # what could not be compared, and is no result of both runs
        self.drift: dict[str, float] = {}  # as `History` has it, after this step's updates
        self.weights = pair_weights(reference, other, history.weights)
        self.lines = Lines(reference.records)
        self.like_layers = self._like_layers()
        self.layouts = Layouts() if self._is_rebatched() else None
        self.matches: dict[Node, Match] = {}
        self.reordered: dict[Node, Node] = {}
        self.shared: set[Node] = set()  # the reference's nodes that have an equal
        # Format 3 may have a weight as it was before the program initialised it through `.data`.
        self.stale: set[str] = set()
        self._tolerance: dict[Node, float] = {}
        self._noise: dict[Node, float] = {}  # the distance that a value may pass on
        self._share: dict[Node, float] = {}  # of the rows that are no padding
        self._index = Index(reference.nodes, self.layouts, reference.pools if self.layouts else {})
        self._by_turn = {turn: node for node, turn in _turns(reference)}
        self._match_weights()
        for node, turn in _turns(other):
            if node not in self._noise:
                self._match(node, self._by_turn.get(turn))

    @property
    def is_old(self) -> bool:
        """Whether either run was saved in format 3."""
        return self.reference.run is None or self.other.run is None

    @property
    def is_rebatched(self) -> bool:
        """Whether the runs divide or pad their batch in different ways."""
        return self.layouts is not None

    @property
    def ranks(self) -> list[tuple[int, int]]:
        """Each rank of the other run with one of the reference. No rank of either is left out."""
        ours, theirs = len(self.other.records), len(self.reference.records)
        return [(n % ours, n % theirs) for n in range(max(ours, theirs))]

    def _like_layers(self) -> list[tuple[list[Layer], list[Layer]]]:
        """The calls, in each run, of one operation with one set of weights."""
        groups: defaultdict[object, tuple[list[Layer], list[Layer]]] = defaultdict(lambda: ([], []))
        for side, step in enumerate((self.other, self.reference)):
            for layer in step.layers:
                names = layer.weights if side else map(self.weights.twins.get, layer.weights)
                if layer.output not in step.unused_results:
                    groups[layer.output.name, frozenset(names)][side].append(layer)
        return [group for group in groups.values() if all(group)]

    def _is_rebatched(self) -> bool:
        def shapes(layers: Sequence[Layer]) -> set[object]:
            return {layer.input.shape for layer in layers}

        groups = self.like_layers or [(self.other.layers, self.reference.layers)]
        return any(shapes(ours) != shapes(theirs) for ours, theirs in groups)

    def twin_weights(self) -> Iterator[tuple[Node, Node]]:
        """Each paired weight, on each rank."""
        for ours, theirs in self.ranks:
            for name, twin in self.weights.twins.items():
                nodes = self.other.weights[ours].get(name), self.reference.weights[theirs].get(twin)
                if nodes[0] and nodes[1]:
                    yield nodes[0], nodes[1]

    def _match_weights(self) -> None:
        """Round-off in the updates moves the weights apart, and they pass that on."""
        of_matrices = 0.0
        for node, twin in self.twin_weights():
            drift = distance(node.value, twin.value) if node.value and twin.value else 0.0
            self.matches[node] = Match(Way.WHOLE, drift, [twin])
            if self.is_old and self.number == 1 and drift > self.tolerance(node, twin):
                self.stale.add(node.name)
                drift = 0.0
            self._noise[node] = GROWTH * drift
            self.shared.add(twin)
            of_matrices = max(of_matrices, drift if len(node.shape or ()) > 1 else 0.0)
        for node in (each for rank in self.other.weights for each in rank.values()):
            self._noise.setdefault(node, GROWTH * of_matrices)

    def _match(self, node: Node, same_turn: Node | None) -> None:
        inputs, round_off = self.other.inputs[node], self.other.round_off[node]
        inherited = max((self._passed_on(each, node) for each in inputs), default=0.0)
        self._tolerance[node] = min(max(tolerance_for(round_off), inherited), UNRELATED)
        # Padding may come in with the data. From then on, no further row may be lost.
        computed = (self._share.get(each, 1.0) for each in inputs if each.role is not Role.DATA)
        is_first = not any(each in self.other.predictions for each in inputs)
        needed = 0.0 if is_first else min(computed, default=1.0)
        likely = [*filter(None, [same_turn]), *self._next_in_reference(node)]
        match = self._index.find(self.query(node, likely))
        if match and match.way is Way.REORDERED:
            self.reordered[node], match = match.twins[0], None
        if match and match.share >= needed and not self._has_no_effect(node, match, likely):
            self.matches[node] = match
            self.shared.update(match.twins)
            self._share[node] = match.share
            is_measured = match.way is not Way.LOOSELY
            self._noise[node] = max(GROWTH * match.distance, 0.0 if is_measured else inherited)
            return
        self._share[node] = needed or 1.0
        own = GROWTH * round_off if node.role is Role.OPERATION else 0.0
        self._noise[node] = (
            UNRELATED if self._may_have_jumped(node, likely) else max(inherited, own)
        )

    def _has_no_effect(self, node: Node, match: Match, likely: Sequence[Node]) -> bool:
        """Such as a product with all ones, where the reference's product changes the value.

        It only equals what the reference has before that operation, and so is no agreement.
        """
        if only_rearranges(node) or any(twin.name == node.name for twin in match.twins):
            return False
        given = {twin for each in self.other.inputs[node] for twin in self.twins(each)}
        return not given.isdisjoint(match.twins) and any(n.name == node.name for n in likely)

    def _next_in_reference(self, node: Node) -> list[Node]:
        """What the reference does with the values that this operation takes."""
        given = (each for each in self.other.inputs[node] if each not in self.other.made_of)
        twins = (twin for each in given for twin in self.twins(each)[:_MAX_LIKELY])
        return [user for twin in twins for user in self.reference.users[twin][:_MAX_LIKELY]]

    def _passed_on(self, source: Node, node: Node) -> float:
        """The noise that an operand gives to a result, relative to the result."""
        noise, value, result = self._noise[source], source.value, node.value
        if not (noise and value and result and value.finite and result.finite):
            return noise
        round_off, is_weight = self.other.round_off[node], source in self.other.made_of
        size = value.norm if self.other.is_weight(source) else scale(value, round_off)
        is_bias = is_weight and len(source.shape or ()) < 2 and node not in self.other.made_of
        if node.name in _CANCELS or (is_bias and node.name not in operations.ARITHMETIC):
            terms = max(value.size / result.size, 1) if node.name == "sum" else 1
            ours = scale(result, round_off) / math.sqrt(result.size)
            return noise * size * math.sqrt(terms / value.size) / ours if ours else UNRELATED
        if node.name in _CENTRES and not is_weight and spread(value):
            return noise * size / spread(value)
        return noise

    def _may_have_jumped(self, node: Node, likely: Sequence[Node]) -> bool:
        """In a low precision, round-off alone changes some results of an `argmax` or its like."""
        if node.name not in _JUMPS or self.rtol is not None:
            return False
        inputs = self.other.inputs[node]
        is_noisy = any(self._noise[each] > LEAST for each in inputs)
        is_same = any((n.name, n.settings) == (node.name, node.settings) for n in likely)
        return is_noisy and is_same and all(each in self.matches for each in inputs)

    def agrees(self, node: Node) -> bool:
        match = self.matches.get(node)
        is_other_weight = self.number == 1 and self.other.is_weight(node)
        return bool(match and not (is_other_weight and match.distance > self.forward_tolerance))

    def twins(self, node: Node) -> Sequence[Node]:
        match = self.matches.get(node)
        return match.twins if match else ()

    def round_off(self, node: Node, twin: Node) -> float:
        return max(self.other.round_off[node], self.reference.round_off.get(twin, SINGLE))

    def tolerance(self, node: Node, twin: Node) -> float:
        if self.rtol is not None:
            return self.rtol
        round_off = self.round_off(node, twin)
        tolerance = max(self._tolerance.get(node, LEAST), tolerance_for(round_off))
        perturbed = self.reference.perturbed and self.reference.perturbed_twin(twin)
        if perturbed and perturbed.value and twin.value:
            return max(tolerance, GROWTH * apart(twin.value, perturbed.value, round_off))
        return tolerance

    def apart(self, node: Node, twin: Node) -> float:
        if not (node.value and twin.value and node.shape == twin.shape):
            return UNRELATED
        return apart(node.value, twin.value, self.round_off(node, twin))

    def query(self, node: Node, likely: Sequence[Node]) -> Query:
        """For looking this node up in the reference."""
        together = self.other.pools.get(node) if self.is_rebatched else None
        round_off, tolerance = (
            functools.partial(f, node) for f in (self.round_off, self.tolerance)
        )
        return Query(node, round_off, tolerance, likely, together)

    def reverse_query(self, twin: Node, likely: Sequence[Node]) -> Query:
        """For looking one of the reference's nodes up in the other run."""
        together = self.reference.pools.get(twin) if self.is_rebatched else None

        def round_off(node: Node) -> float:
            return self.reference.round_off[twin] if node is twin else self.round_off(node, twin)

        return Query(twin, round_off, lambda node: self.tolerance(node, twin), likely, together)

    def agrees_after_backward(self, node: Node, twin: Node) -> bool:
        """Whether a weight's gradient agrees before any line of the program changes it."""
        ours, theirs = self.other.after_backward(node), self.reference.after_backward(twin)
        allowed = self.equal_gradients_within(node, twin) * self.cancellation(node, twin)
        return bool(ours and theirs and distance(ours, theirs) <= allowed)

    def cancellation(self, node: Node, twin: Node) -> float:
        """How much larger than a bias's gradient the terms are that it is the sum of.

        The terms of a bias in front of a normalisation add up to zero, and leave only round-off.
        """
        step = self.other
        gradients = step.after_backward(node), self.reference.after_backward(twin)
        size = max((each.norm for each in gradients if each), default=0.0)
        if len(node.shape or ()) > 1 or not step.is_weight(node) or not 0 < size < math.inf:
            return 1.0
        users = walk(step.users[node], lambda n: step.users[n] if n in step.made_of else ())
        return max([size, *(n.grad.norm for n in users if n.grad and n.grad.finite)]) / size

    def equal_gradients_within(self, node: Node, twin: Node) -> float:
        """The distance up to which two gradients count as equal, and not merely as uncertain."""
        return min(self.gradient_tolerance(node, twin), CEILING)

    def gradient_tolerance(self, node: Node, twin: Node) -> float:
        """A gradient has been through the operations twice, and depends on every value."""
        if self.rtol is not None:
            return self.rtol
        round_off = max(
            self.other.gradient_round_off[node], self.reference.gradient_round_off[twin]
        )
        tolerance = GROWTH * max(tolerance_for(round_off), self._noise_of_layers)
        # A share of the elements that is as large as the noise has crossed each kink.
        if crossed := self._noise_at_kinks[node]:
            tolerance = max(tolerance, math.sqrt(max(crossed, LEAST)))
        perturbed = self.reference.perturbed_twin(twin)
        if perturbed and perturbed.grad and twin.grad:
            return max(tolerance, GROWTH * distance(twin.grad, perturbed.grad))
        return tolerance

    @functools.cached_property
    def _noise_of_layers(self) -> float:
        outputs = (each.output for each in self.other.layers if each.output in self.other.upstream)
        return max((self._noise[node] for node in outputs if node in self.matches), default=0.0)

    @functools.cached_property
    def _noise_at_kinks(self) -> dict[Node, float]:
        """For each value, summed over the kinks between it and the loss."""
        found: dict[Node, float] = {}
        for node in reversed(self.other.nodes):
            users = (user for user in self.other.users[node] if user in self.other.upstream)
            found[node] = max(
                (found[user] + self._noise[node] * (user.name in _KINKS) for user in users),
                default=0.0,
            )
        return found

    @functools.cached_property
    def forward_tolerance(self) -> float:
        """The widest tolerance that any layer of this step has."""
        if self.rtol is not None:
            return self.rtol
        steps = (self.other, self.reference)
        round_offs = (step.round_off[layer.output] for step in steps for layer in step.layers)
        return max(tolerance_for(max(round_offs, default=SINGLE)), self._noise_of_layers)


def _turns(step: Step) -> Iterator[tuple[Node, object]]:
    """Each node, and which one of its kind it is. The same program has the same in each run."""
    seen = Counter[object]()
    for node in step.nodes:
        kind = step.rank[node], node.name, node.module, size_of(node)
        seen[kind] += 1
        yield node, (kind, seen[kind])
