"""The other results of the forward pass: the weights, the settings, the loss and the outputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from graphscope._compare.matching import Index, Way
from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, Phase, Result
from graphscope._compare.results.layers import ONE_SIDED, are_comparable, is_equal
from graphscope._compare.search import forward, routes, settings
from graphscope._compare.step import Step, only_rearranges, size_of
from graphscope._compare.tolerance import GROWTH, Outcome, judge, round_off_of, tolerance_for
from graphscope._compare.wording import name_of, other_settings
from graphscope._facts.stats import UNRELATED, distance
from graphscope._report.graph import Node


def results(pair: StepPair) -> Iterator[Result]:
    yield from _weights(pair)
    yield from _settings(pair)
    yield from _loss(pair)
    is_training = pair.other.losses or pair.reference.losses or pair.number > 1
    yield from _logged_values(pair) if is_training or pair.is_partial else _outputs(pair)


def _weights(pair: StepPair) -> Iterator[Result]:
    """The weights at the start of a step may be as far apart as the last update left them."""
    differing: list[str] = []
    explain = partial(_other_weights, pair, differing)
    for node, twin in pair.twin_weights():
        if not (node.value and twin.value) or (pair.number > 1 and pair.is_old):
            continue
        if node.name in pair.stale and not _changes_a_result(pair, node):
            continue
        round_off = max(round_off_of(node.dtype), round_off_of(twin.dtype))
        drift = GROWTH * max(pair.history.drift.get(name, 0.0) for name in (node.name, twin.name))
        size = max(node.value.norm, twin.value.norm)
        beyond = max(distance(node.value, twin.value) - (drift / size if size else 0.0), 0.0)
        outcome = judge(beyond, pair.rtol or tolerance_for(round_off))
        differing += [node.name] * (outcome is Outcome.DIFFERS)
        if pair.number == 1 or outcome is not Outcome.AGREES:
            rank = pair.other.rank[node]
            yield Result(Phase.WEIGHTS, -1, name_of(node), outcome, beyond, explain, rank=rank)


def _changes_a_result(pair: StepPair, weight: Node) -> bool:
    layers = (each for each in pair.other.layers if weight.name in each.weights)
    return any(each.input in pair.matches and each.output not in pair.matches for each in layers)


def _other_weights(pair: StepPair, differing: list[str]) -> Divergence:
    if pair.number == 1:
        how, fix = "The initial weights differ.", "load the same weights, or set the same seed"
    elif run := pair.history.only_backward_in:
        how = f"The weights differ, because only {run} called backward in step {pair.number - 1}."
        fix = "call backward in the same steps in both runs"
    else:
        how = "The weights changed after the last update, in a way that graphscope could not see."
        fix = "look for a write through NumPy, an extension or compiled code"
    return Divergence("the weights", how, fix, parameters=tuple(dict.fromkeys(differing)))


def _settings(pair: StepPair) -> Iterator[Result]:
    """The settings that change a value by less than its tolerance, as another `eps` may."""
    step = pair.other
    for node, match in pair.matches.items():
        if not (node.settings and match.distance and node in step.predictions):
            continue
        # The parts of a loss are divided by other numbers than the whole.
        if match.way is Way.LOOSELY or (size_of(node) == 1 and pair.is_rebatched):
            continue
        twins = [twin for twin in match.twins if twin.name == node.name]
        found = [
            next((s for s in other_settings(node.settings, twin.settings) if s.is_float), None)
            for twin in twins
        ]
        if all(found) and found and found[0] and _take_the_same(pair, node, twins[0]):
            explain = partial(settings.blame, pair, node, twins[0], found[0])
            yield Result(Phase.FORWARD, node.id, name_of(node), Outcome.DIFFERS, 0.0, explain)


def _take_the_same(pair: StepPair, node: Node, twin: Node) -> bool:
    """Whether their inputs are equal, and are more than single numbers that agree by chance."""
    ours, theirs = pair.other.inputs[node], pair.reference.inputs[twin]
    if len(ours) != len(theirs) or all(size_of(each) == 1 for each in ours):
        return False
    return all(other in pair.twins(one) for one, other in zip(ours, theirs, strict=True))


# The loss


def _loss(pair: StepPair) -> Iterator[Result]:
    ours, theirs = pair.other, pair.reference
    if pair.is_partial or not (ours.losses and theirs.losses):
        return
    if ours.loss is None or theirs.loss is None:  # backward began at more than single numbers
        twins = [twin for twin in theirs.losses if size_of(twin) > 1]
        yield from (_output(pair, n, twins) for n in ours.losses if twins and size_of(n) > 1)
        return
    unmatched = [node for node in ours.losses if node not in pair.matches]
    ends = ours.losses if pair.is_rebatched else unmatched[:1] or ours.losses
    apart = min(
        _losses_apart(ours.loss / m, theirs.loss / n, _loss_scale(ours) / m)
        for m in {1, len(ours.records)}  # the ranks' losses add up to the job's, or average to it
        for n in {1, len(theirs.records)}
    )
    outcome = judge(apart, max(pair.tolerance(node, theirs.losses[0]) for node in ours.losses))
    explain = partial(forward.search, pair, ends, theirs.losses)
    yield Result(Phase.LOSS, max(node.id for node in ends), "the loss", outcome, apart, explain)


def _losses_apart(one: float, other: float, least: float) -> float:
    if not (math.isfinite(one) and math.isfinite(other)):
        return 0.0 if str(one) == str(other) else UNRELATED
    size = max(abs(one), abs(other), least)
    return min(abs(one - other) / size, UNRELATED) if size else 0.0


def _loss_scale(step: Step) -> float:
    """A mean near zero is a difference of larger numbers, and has their round-off."""
    terms = step.ancestors(step.losses, lambda node: size_of(node) == 1)
    averaged = (each for node in terms if node.name == "mean" for each in step.inputs[node])
    values = [node.value for node in averaged if node.value and node.value.finite]
    return max((value.norm / math.sqrt(value.finite) for value in values), default=0.0)


# The values that nothing consumes


def _outputs(pair: StepPair) -> Iterator[Result]:
    """A program with no loss exists for its outputs, so both runs must have each of them."""
    ours, theirs = _predictions(pair.other), _predictions(pair.reference)
    index = Index(pair.other.nodes, pair.layouts, pair.other.pools if pair.is_rebatched else {})
    missing = [
        twin
        for n, twin in enumerate(theirs)
        if not is_equal(index.find(pair.reverse_query(twin, ours[n : n + 1])))
    ]
    results = [_output(pair, node, missing or theirs) for node in ours]
    yield from results
    for twin in missing if all(each.outcome is Outcome.AGREES for each in results) else ():
        is_known = are_comparable(pair, twin, theirs, ours) if pair.is_rebatched else twin.value
        outcome = Outcome.DIFFERS if is_known else Outcome.UNSURE
        explain = partial(routes.missing_output, pair, twin)
        yield Result(Phase.FORWARD, math.inf, name_of(twin), outcome, UNRELATED, explain)


def _predictions(step: Step) -> list[Node]:
    """A single truth value that nothing consumes only steers the program."""
    outputs = (node for node in step.outputs if node in step.predictions and size_of(node))
    return [node for node in outputs if size_of(node) > 1 or node.dtype != "bool"]


def _output(pair: StepPair, node: Node, candidates: Sequence[Node]) -> Result:
    match, twin = pair.matches.get(node), None
    if match and is_equal(match):
        outcome, apart = Outcome.AGREES, match.distance
    elif alike := [each for each in candidates if each.shape == node.shape and each.value]:
        twin = min(alike, key=partial(pair.apart, node))
        apart = pair.apart(node, twin)
        outcome = judge(apart, pair.tolerance(node, twin))
    else:
        is_known = are_comparable(pair, node, [node], candidates)
        outcome, apart = Outcome.DIFFERS if is_known else Outcome.UNSURE, UNRELATED
    outcome = outcome if node.value else Outcome.UNSURE
    explain = partial(forward.search, pair, [node], [twin] if twin else candidates)
    rank = pair.other.rank[node]
    return Result(Phase.FORWARD, node.id, name_of(node), outcome, apart, explain, rank=rank)


def _logged_values(pair: StepPair) -> Iterator[Result]:
    """Beside a loss, such a value is a result only if both runs compute it in the same words."""
    step, theirs = pair.other, defaultdict[object, list[Node]](list)
    for twin in pair.reference.outputs:
        for spelling in () if twin in pair.shared else _spellings(twin):
            theirs[spelling].append(twin)
    for node in step.outputs:
        if node in pair.matches:
            yield from [_output(pair, node, ())] if _is_whole_prediction(pair, node) else ()
            continue
        twins = [twin for spelling in _spellings(node) for twin in theirs.get(spelling, ())]
        is_of_a_part = size_of(node) == 1 and (pair.is_rebatched or len(pair.ranks) > 1)
        result = _output(pair, node, twins) if twins and not is_of_a_part else None
        if result and result.outcome is not Outcome.UNSURE:
            yield result
        elif node in step.predictions and not only_rearranges(node):
            pair.gaps.append(ONE_SIDED)


def _is_whole_prediction(pair: StepPair, node: Node) -> bool:
    return node in pair.other.predictions and is_equal(pair.matches[node])


def _spellings(node: Node) -> list[object]:
    texts = (node.variable, node.location and node.location.source.strip())
    return [(node.name, node.shape, text) for text in texts if text]
