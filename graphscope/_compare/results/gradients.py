"""The results of backward: each gradient, as the update used it and before it was clipped."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Phase, Result
from graphscope._compare.search import backward, grad_edits
from graphscope._compare.step import Step
from graphscope._compare.tolerance import Outcome, judge
from graphscope._facts.stats import UNRELATED, distance, joined, unordered_distance
from graphscope._report.graph import Node, Role


def results(pair: StepPair) -> Iterator[Result]:
    if not pair.is_partial:
        yield from _Gradients(pair).results()


class _Gradients:
    """Collects the gradients that differ, because one search explains all of them together."""

    def __init__(self, pair: StepPair) -> None:
        self._pair = pair
        self._differing: list[tuple[Node | None, Node | None]] = []  # ours, and the reference's
        self._last_loss = max((node.id for node in pair.other.losses), default=math.inf)

    def results(self) -> Iterator[Result]:
        pair = self._pair
        for node, twin in (*pair.twin_weights(), *self._twin_inputs()):
            if self._is_result(node, twin):
                result = self._of_twins(node, twin)
                yield result
                # Another bound is a difference even in a step whose gradient stays below both.
                if found := grad_edits.other_bound(pair, node, twin):
                    yield Result.of(found, Phase.UPDATE, result.time, result.name)
        for names, twins in pair.weights.regrouped:
            for rank, twin_rank in pair.ranks:
                ours = _applied(pair.other, rank, names)
                yield from self._of_regrouped(ours, _applied(pair.reference, twin_rank, twins))
        for node in _applied(pair.other, 0, pair.weights.only_ours):
            yield from self._of_regrouped([node], [])
        for twin in _applied(pair.reference, 0, pair.weights.only_theirs):
            yield from self._of_regrouped([], [twin])

    def _twin_inputs(self) -> Iterator[tuple[Node, Node]]:
        """Inputs that require grad in both runs, as for a saliency map."""
        pair = self._pair
        for node in pair.other.nodes if len(pair.ranks) == 1 else ():
            if node.role is Role.LEAF and node.grad and not pair.other.is_weight(node):
                leaves = (twin for twin in pair.twins(node) if twin.role is Role.LEAF and twin.grad)
                if twins := [twin for twin in leaves if twin.shape == node.shape]:
                    yield node, min(twins, key=partial(_distance, node))

    def _is_result(self, node: Node, twin: Node) -> bool:
        """A gradient that only one run applies is reported as an update that the other lacks."""
        ours, theirs = self._pair.other, self._pair.reference
        applied = ours.applies_gradient(node), theirs.applies_gradient(twin)
        return all(applied) or (any(applied) and not (node.grad and twin.grad))

    def _of_twins(self, node: Node, twin: Node) -> Result:
        pair, apart = self._pair, _distance(node, twin)
        noise = pair.history.gradient_noise
        noise[node.name] = max(noise.get(node.name, 0.0), apart)
        if not (node.grad and twin.grad):
            return self._result(node, twin, Outcome.DIFFERS if apart else Outcome.AGREES, apart)
        # Clipping hides a factor for as long as the norm is above its bound.
        ours, theirs = pair.other.clipping(node), pair.reference.clipping(twin)
        if ours and theirs and ours.stats and theirs.stats:
            apart = max(apart, distance(ours.stats, theirs.stats))
        apart /= pair.cancellation(node, twin)
        return self._result(node, twin, judge(apart, pair.gradient_tolerance(node, twin)), apart)

    def _of_regrouped(self, nodes: list[Node], twins: list[Node]) -> Iterator[Result]:
        ours, theirs = ([each.grad for each in side if each.grad] for side in (nodes, twins))
        if ours and theirs:
            apart = unordered_distance(joined(ours), joined(theirs))
            outcome = judge(apart, self._pair.gradient_tolerance(nodes[0], twins[0]))
            yield from (self._result(node, None, outcome, apart) for node in nodes)
        elif any(each.norm for each in (*ours, *theirs)):
            node, twin = next(iter(nodes), None), next(iter(twins), None)
            yield self._result(node, twin, Outcome.DIFFERS, UNRELATED)

    def _result(
        self, node: Node | None, twin: Node | None, outcome: Outcome, apart: float
    ) -> Result:
        step, either = self._pair.other, node or twin
        assert either is not None
        self._differing += [(node, twin)] * (outcome is Outcome.DIFFERS)
        change = step.record_of(node).updates.get(node.name) if node else None
        time = change.time if change and change.is_update and change.time else self._last_loss
        return Result(
            Phase.BACKWARD,
            time,
            f"the gradient of `{either.name}`",
            outcome,
            apart,
            partial(backward.search, self._pair, self._differing),
            rank=step.rank[node] if node else None,
            cell=(either.module or either.name, "gradient"),
            weights=frozenset([node.name] if node and node.grad and node.grad.norm else ()),
        )


def _applied(step: Step, rank: int, names: Sequence[str]) -> list[Node]:
    nodes = filter(None, map(step.weights[rank].get, names))
    return list(filter(step.applies_gradient, nodes))


def _distance(node: Node, twin: Node) -> float:
    if node.grad and twin.grad:
        return distance(node.grad, twin.grad)
    return UNRELATED if any(each.grad and each.grad.norm for each in (node, twin)) else 0.0
