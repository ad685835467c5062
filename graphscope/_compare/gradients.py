"""The results of backward: each gradient, as the update used it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from graphscope._compare import backward
from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, Phase, Result
from graphscope._compare.step import Step
from graphscope._compare.tolerance import Outcome, judge
from graphscope._compare.wording import other_settings
from graphscope._facts.stats import UNRELATED, distance, joined, unordered_distance
from graphscope._report.graph import Node, Role


def results(pair: StepPair) -> Iterator[Result]:
    if pair.is_partial:
        return
    differing: list[tuple[Node | None, Node | None]] = []

    def explain() -> Divergence:
        return backward.search(pair, differing)

    for node, twin in (*pair.twin_weights(), *_twin_inputs(pair)):
        if node.grad or twin.grad:
            result = _result(pair, node, twin, explain)
            differing += [(node, twin)] * (result.outcome is Outcome.DIFFERS)
            yield result
            yield from _clipping_bounds(pair, node, twin, result.time)
    for names, twins in pair.weights.regrouped:
        for ours, theirs in pair.ranks:
            nodes, others = _nodes(pair.other, ours, names), _nodes(pair.reference, theirs, twins)
            if any(each.grad for each in (*nodes, *others)):
                result = _regrouped(pair, nodes, others, explain)
                differing += [(n, None) for n in nodes if result.outcome is Outcome.DIFFERS]
                yield result
    for side, step, names in (
        (0, pair.other, pair.weights.only_ours),
        (1, pair.reference, pair.weights.only_theirs),
    ):
        for node in _nodes(step, 0, names):
            if node.grad and node.grad.norm:
                differing.append((None, node) if side else (node, None))
                yield Result(
                    Phase.BACKWARD, math.inf, _name(node), Outcome.DIFFERS, UNRELATED, explain
                )


def _nodes(step: Step, rank: int, names: Sequence[str]) -> list[Node]:
    return [step.weights[rank][name] for name in names if name in step.weights[rank]]


def _name(node: Node) -> str:
    return f"the gradient of `{node.name}`"


def _twin_inputs(pair: StepPair) -> Iterator[tuple[Node, Node]]:
    """Inputs that require grad in both runs, as for a saliency map."""
    for node in pair.other.nodes:
        if node.role is Role.LEAF and node.grad and not pair.other.is_weight(node):
            twins = [
                n
                for n in pair.twins(node)
                if n.role is Role.LEAF and n.grad and n.shape == node.shape
            ]
            if twins and len(pair.ranks) == 1:
                yield node, min(twins, key=partial(_distance, node))


def _distance(node: Node, twin: Node) -> float:
    if node.grad and twin.grad:
        return distance(node.grad, twin.grad)
    return UNRELATED if any(each.grad and each.grad.norm for each in (node, twin)) else 0.0


def _time(pair: StepPair, node: Node) -> float:
    change = pair.other.record_of(node).updates.get(node.name)
    if change and change.time is not None and change.is_update:
        return change.time - 0.5
    return max((each.id for each in pair.other.losses), default=math.inf) + 0.5


def _result(pair: StepPair, node: Node, twin: Node, explain: Callable[[], Divergence]) -> Result:
    apart = _distance(node, twin)
    noise = pair.history.gradient_noise
    noise[node.name] = max(noise.get(node.name, 0.0), apart)
    if node.grad and twin.grad:
        apart /= backward.cancellation(pair, node, twin)
    outcome = judge(apart, pair.gradient_tolerance(node, twin))
    if not (node.grad and twin.grad) and apart:
        outcome = Outcome.DIFFERS
    row = node.module or node.name
    weights = frozenset([node.name] if node.grad and node.grad.norm else ())
    return Result(
        Phase.BACKWARD,
        _time(pair, node),
        _name(node),
        outcome,
        apart,
        explain,
        (row, "gradient"),
        weights,
    )


def _regrouped(
    pair: StepPair, nodes: list[Node], twins: list[Node], explain: Callable[[], Divergence]
) -> Result:
    ours, theirs = ([each.grad for each in side if each.grad] for side in (nodes, twins))
    apart = unordered_distance(joined(ours), joined(theirs)) if ours and theirs else UNRELATED
    outcome = judge(apart, pair.gradient_tolerance(nodes[0], twins[0]))
    cell = nodes[0].module or nodes[0].name, "gradient"
    return Result(
        Phase.BACKWARD, _time(pair, nodes[0]), _name(nodes[0]), outcome, apart, explain, cell
    )


def _clipping_bounds(pair: StepPair, node: Node, twin: Node, time: float) -> Iterator[Result]:
    """Another bound is a difference even in a step whose gradient stays below both."""
    ours = [each for each in pair.other.record_of(node).edits.get(node.name, ()) if each.settings]
    theirs = [e for e in pair.reference.record_of(twin).edits.get(twin.name, ()) if e.settings]
    for one, other in zip(ours, theirs, strict=False):
        for setting in other_settings(one.settings, other.settings)[:1]:
            explain = partial(backward.other_bound, one, other, setting)
            yield Result(Phase.BACKWARD, time + 0.25, _name(node), Outcome.DIFFERS, 0.0, explain)
