"""Pairing the weights of two runs by their values, whatever their names and their order."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from graphscope._compare.step import Step, pool, size_of
from graphscope._compare.tolerance import CEILING, LEAST, round_off_of, tolerance_for
from graphscope._facts.stats import UNRELATED, Stats, distance, unordered_distance
from graphscope._report.graph import Node


@dataclass
class WeightPairs:
    """The weights that one step used, by their names. `ours` are those of the other run."""

    twins: dict[str, str] = field(default_factory=dict)  # the reference's name for each of ours
    # Ours and the reference's that hold the same elements in another layout: transposed, or fused.
    regrouped: list[tuple[list[str], list[str]]] = field(default_factory=list)
    only_ours: list[str] = field(default_factory=list)
    only_theirs: list[str] = field(default_factory=list)


def pair_weights(reference: Step, other: Step, earlier: WeightPairs | None) -> WeightPairs:
    """A pair holds for as long as both runs use it. A run that resumes has new weights."""
    ours, theirs = _used(other), _used(reference)
    pairs = WeightPairs()

    def take(name: str, twin: str) -> None:
        pairs.twins[name] = twin
        del ours[name], theirs[twin]

    def take_group(names: list[str], twins: list[str]) -> None:
        pairs.regrouped.append((names, twins))
        for side, taken in ((ours, names), (theirs, twins)):
            for name in taken:
                del side[name]

    for name, twin in earlier.twins.items() if earlier else ():
        if name in ours and twin in theirs:
            take(name, twin)
    for names, twins in earlier.regrouped if earlier else ():
        if ours.keys() >= set(names) and theirs.keys() >= set(twins):
            take_group(names, twins)

    def tolerance(*nodes: Node) -> float:
        return CEILING if earlier else tolerance_for(max(round_off_of(n.dtype) for n in nodes))

    def are_equal(one: Node, twin: Node) -> bool:
        return _distance(one.value, twin.value) <= tolerance(one, twin)

    def train_alike(one: Node, twin: Node) -> bool:
        return are_equal(one, twin) and _distance(one.grad, twin.grad) <= CEILING

    def are_rearranged(one: Node, twin: Node) -> bool:
        return unordered_distance(pool([one]), pool([twin])) <= LEAST

    # Biases and gains all begin alike, so their gradients, names and order of use tell them apart.
    for fits in (train_alike, are_equal):
        for name, twin in _matching(ours, theirs, fits):
            take(name, twin)
    for name, twin in _matching(ours, theirs, are_rearranged):
        take_group([name], [twin])
    if ours and theirs:
        rest = [*ours.values(), *theirs.values()]
        if unordered_distance(pool(ours.values()), pool(theirs.values())) <= tolerance(*rest):
            take_group(list(ours), list(theirs))
    # What is left differs. It is paired by its shape, so that the difference can be stated.
    for name, twin in _matching(ours, theirs, lambda one, twin: one.shape == twin.shape):
        take(name, twin)
    pairs.only_ours, pairs.only_theirs = list(ours), list(theirs)
    return pairs


def _used(step: Step) -> dict[str, Node]:
    """In the order of their first use. Saving or copying a weight is no use of it."""
    applied = {name for layer in step.layers for name in layer.weights}
    weights = {
        name: node
        for rank in reversed(step.weights)
        for name, node in rank.items()
        if node.value and (name in applied or node.grad or node in step.upstream)
    }

    def first_use(name: str) -> float:
        return min((user.id for user in step.users[weights[name]]), default=math.inf)

    return {name: weights[name] for name in sorted(weights, key=first_use)}


def _distance(one: Stats | None, other: Stats | None) -> float:
    return distance(one, other) if one and other else UNRELATED


def _matching(
    ours: dict[str, Node], theirs: dict[str, Node], fits: Callable[[Node, Node], bool]
) -> Iterator[tuple[str, str]]:
    """Those of one name first, and then the first that fits. The caller removes each pair."""
    for name in [each for each in ours if each in theirs]:
        if fits(ours[name], theirs[name]):
            yield name, name
    by_size = _by_size(theirs.values())
    for name, node in list(ours.items()):
        candidates = by_size[size_of(node)]
        if twin := next((each for each in candidates.values() if fits(node, each)), None):
            del candidates[twin.name]
            yield name, twin.name


def _by_size(nodes: Iterable[Node]) -> defaultdict[int, dict[str, Node]]:
    found: defaultdict[int, dict[str, Node]] = defaultdict(dict)
    for node in nodes:
        found[size_of(node)][node.name] = node
    return found
