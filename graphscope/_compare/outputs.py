"""The results of the forward pass: the weights, each layer, the losses and the outputs."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from graphscope._compare import forward
from graphscope._compare.matching import Index, Match, Way, have_rows_in_common
from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, Phase, Result
from graphscope._compare.step import Layer, Step, pool, size_of
from graphscope._compare.tolerance import (
    GROWTH,
    Outcome,
    apart,
    judge,
    loosely_apart,
    round_off_of,
    tolerance_for,
)
from graphscope._compare.wording import name_of, other_settings
from graphscope._facts import operations
from graphscope._facts.stats import UNRELATED, Stats, distance
from graphscope._report.graph import Node, Role


def results(pair: StepPair, gaps: list[str]) -> Iterator[Result]:
    """What could not be compared, and is no result of both runs, is added to `gaps`."""
    yield from _weights(pair)
    for ours, theirs in pair.like_layers:
        # A rewrite may add or multiply in another order, and so give such a layer another input.
        if ours[0].output.name not in operations.ARITHMETIC:
            yield from _LayerPair(pair, ours, theirs, gaps).results()
    yield from _settings(pair)
    yield from _loss(pair)
    yield from _outputs(pair, gaps)


# The weights, as the step finds them


def _weights(pair: StepPair) -> Iterator[Result]:
    """They may be as far apart as the last update left them."""
    differing: list[str] = []
    explain = partial(_other_weights, pair, differing)
    for node, twin in pair.twin_weights():
        if not (node.value and twin.value) or (pair.number > 1 and _is_old(pair)):
            continue
        round_off = max(round_off_of(node.dtype), round_off_of(twin.dtype))
        drift = GROWTH * max(pair.history.drift.get(name, 0.0) for name in (node.name, twin.name))
        size = max(node.value.norm, twin.value.norm)
        beyond = max(distance(node.value, twin.value) - (drift / size if size else 0.0), 0.0)
        outcome = judge(beyond, pair.rtol or tolerance_for(round_off))
        differing += [node.name] * (outcome is Outcome.DIFFERS)
        if pair.number == 1 or outcome is not Outcome.AGREES:
            yield Result(Phase.WEIGHTS, -1, name_of(node), outcome, beyond, explain)


def _is_old(pair: StepPair) -> bool:
    return pair.reference.run is None or pair.other.run is None


def _other_weights(pair: StepPair, differing: list[str]) -> Divergence:
    names = tuple(dict.fromkeys(differing))
    if pair.number == 1:
        fix = "load the same weights, or set the same seed"
        return Divergence(
            "the initial weights", "The initial weights differ.", fix, parameters=names
        )
    how = "The weights changed after the last update, in a way that graphscope could not see."
    fix = "look for a write through NumPy, an extension or compiled code"
    return Divergence("the weights", how, fix, parameters=names)


# The layers


class _LayerPair:
    """One layer's calls in both runs. Each input and output must have an equal in the other."""

    def __init__(
        self, pair: StepPair, ours: list[Layer], theirs: list[Layer], gaps: list[str]
    ) -> None:
        self._pair, self._gaps = pair, gaps
        self._ours, self._theirs = ours, theirs
        self._name = ours[0].output.module or min(ours[0].weights).rpartition(".")[0]
        self._name = self._name or min(ours[0].weights)

    def results(self) -> Iterator[Result]:
        for role in ("input", "output"):
            ours, theirs = (
                [getattr(each, role) for each in side] for side in (self._ours, self._theirs)
            )
            yield from self._compare(role, ours, theirs)

    def _compare(self, role: str, ours: list[Node], theirs: list[Node]) -> Iterator[Result]:
        pair, candidates = self._pair, set(theirs)
        index = Index(theirs, pair.layouts, _pools(pair, theirs))
        covered, extra = set[Node](), []
        for n, (layer, node) in enumerate(zip(self._ours, ours, strict=True)):
            match = pair.matches.get(node)
            if not (match and match.way is Way.WHOLE and _has_twin(node, match, candidates)):
                parts = ours if pair.is_rebatched else ()
                match = index.find(pair.query(node, theirs[n : n + 1], parts))
            if match and match.way is not Way.REORDERED and _is_enough(match):
                covered.update(match.twins if match.way is Way.WHOLE else ())
                yield self._result(
                    role, layer, node, match.twins[0], Outcome.AGREES, match.distance
                )
            else:
                extra.append(n)
        missing = self._missing(ours, theirs, covered)
        # An evaluation that only one of the runs makes is no result of its training.
        both = bool(extra and missing)
        for n in extra:
            if both or self._counts(pair.other, self._ours[n]):
                near = min(missing, key=lambda m: abs(m - n), default=min(n, len(theirs) - 1))
                yield from self._unmatched(role, self._ours[n], ours[n], theirs[near], ours, theirs)
        for m in missing if not extra else ():
            if self._counts(pair.reference, self._theirs[m]):
                yield from self._lacking(role, theirs[m], ours, theirs)

    def _missing(self, ours: list[Node], theirs: list[Node], covered: set[Node]) -> list[int]:
        pair = self._pair
        index = Index(ours, pair.layouts, _pools(pair, ours))

        def is_found(m: int, twin: Node) -> bool:
            parts = theirs if pair.is_rebatched else ()
            match = index.find(pair.reverse_query(twin, ours[m : m + 1], parts))
            return bool(match and match.way is not Way.REORDERED and _is_enough(match))

        return [m for m, twin in enumerate(theirs) if twin not in covered and not is_found(m, twin)]

    def _counts(self, step: Step, layer: Layer) -> bool:
        if self._pair.is_partial:
            return False
        if (step.losses and layer.output not in step.upstream) or step.records[0].is_rest:
            self._gaps.append(ONE_SIDED)
            return False
        return True

    def _unmatched(
        self, role: str, layer: Layer, node: Node, twin: Node, ours: list[Node], theirs: list[Node]
    ) -> Iterator[Result]:
        pair = self._pair
        if not _are_comparable(pair, node, ours, theirs):
            self._gaps += [INCOMPARABLE] * (role == "output")
            return
        apart_by = _distance(pair, node, twin)
        outcome = judge(apart_by, pair.tolerance(node, twin))
        if (outcome is Outcome.AGREES and node.shape == twin.shape) or node in pair.reordered:
            outcome = outcome if node not in pair.reordered else Outcome.DIFFERS
        yield self._result(role, layer, node, twin, outcome, apart_by)

    def _lacking(
        self, role: str, twin: Node, ours: list[Node], theirs: list[Node]
    ) -> Iterator[Result]:
        if not _are_comparable(self._pair, twin, theirs, ours):
            self._gaps += [INCOMPARABLE] * (role == "output")
            return
        result = self._result(role, self._ours[-1], ours[-1], twin, Outcome.DIFFERS, UNRELATED)
        result.explain = partial(forward.fewer_calls, self._pair, self._ours, ours, twin)
        yield result

    def _result(
        self, role: str, layer: Layer, node: Node, twin: Node, outcome: Outcome, apart_by: float
    ) -> Result:
        return Result(
            Phase.FORWARD,
            layer.output.id - 0.5 * (role == "input"),
            f"the {role} of `{self._name}`",
            outcome,
            apart_by,
            partial(forward.search, self._pair, [node], [twin], layer.output),
            (self._name, "output") if role == "output" else None,
            layer.weights if layer.output in self._pair.other.upstream else frozenset(),
            (node.shape or ())[1:] != (twin.shape or ())[1:]
            or _is_padded(self._ours, self._theirs),
        )


ONE_SIDED = (
    "Only one of the runs makes some forward passes or computes some values that lead to no loss, "
    "as for an evaluation or a log. Those were not compared."
)
INCOMPARABLE = (
    "The values of some layers could not be paired, because their batches have other shapes. "
    "Only the results after those layers were compared."
)


def _is_padded(ours: Sequence[Layer], theirs: Sequence[Layer]) -> bool:
    """Whether the calls of one layer differ in more than their number of samples."""
    return len({(layer.input.shape or ())[1:] for layer in (*ours, *theirs)}) > 1


def _has_twin(node: Node, match: Match, among: set[Node]) -> bool:
    return any(twin in among and twin.shape == node.shape for twin in match.twins)


def _is_enough(match: Match) -> bool:
    """Rows that are left over are padding, or the rest of a sequence. Whole samples are not."""
    return match.share == 1 or not all(
        each.is_of_samples and _are_alike(each.part.node, each.whole.node)
        for each in match.overlaps
    )


def _are_alike(one: Node, other: Node) -> bool:
    return (one.shape or ())[1:] == (other.shape or ())[1:]


def _pools(pair: StepPair, nodes: list[Node]) -> dict[Node, Stats]:
    together = pool(nodes) if pair.is_rebatched and len(nodes) > 1 else None
    return dict.fromkeys(nodes, together) if together else {}


def _are_comparable(
    pair: StepPair, node: Node, own: Sequence[Node], others: Sequence[Node]
) -> bool:
    """Whether an equal would have been found, had there been one."""
    if not all(each.value for each in (node, *others)):
        return False
    if not pair.is_rebatched or sum(map(size_of, own)) == sum(map(size_of, others)):
        return True
    if all(each.shape == node.shape for each in others):
        return True
    last_axes = {(each.shape or ())[-1:] for each in (*own, *others)}
    return len(last_axes) == 1 and any(have_rows_in_common(node, each) for each in others)


def _distance(pair: StepPair, node: Node, twin: Node) -> float:
    if not (node.value and twin.value):
        return UNRELATED
    measure = apart if node.shape == twin.shape else loosely_apart
    return measure(node.value, twin.value, pair.round_off(node, twin))


# Settings that change a value by less than its tolerance


def _settings(pair: StepPair) -> Iterator[Result]:
    for node, match in pair.matches.items():
        if not (node.settings and match.distance and node.role is Role.OPERATION):
            continue
        is_batch = any(size_of(each) > 1 for each in pair.other.inputs[node])
        if match.way is Way.LOOSELY or node in pair.other.made_of or not is_batch:
            continue
        if node not in pair.other.predictions or (pair.is_rebatched and size_of(node) == 1):
            continue
        twins = [each for each in match.twins if each.name == node.name]
        found = [
            [s for s in other_settings(node.settings, t.settings) if s.is_float] for t in twins
        ]
        if found and all(found) and _take_the_same(pair, node, twins[0]):
            explain = partial(forward.other_setting, pair, node, twins[0], found[0][0])
            yield Result(
                Phase.FORWARD, node.id, name_of(node), Outcome.DIFFERS, match.distance, explain
            )


def _take_the_same(pair: StepPair, node: Node, twin: Node) -> bool:
    ours, theirs = pair.other.inputs[node], pair.reference.inputs[twin]
    return len(ours) == len(theirs) and all(
        other in pair.twins(one) for one, other in zip(ours, theirs, strict=True)
    )


# The loss


def _loss(pair: StepPair) -> Iterator[Result]:
    ours, theirs = pair.other, pair.reference
    if pair.is_partial or not (ours.losses and theirs.losses):
        return
    if ours.loss is None or theirs.loss is None:  # backward began at more than single numbers
        for node in ours.losses:
            if size_of(node) > 1 and any(size_of(twin) > 1 for twin in theirs.losses):
                yield _output(pair, node, theirs.losses)
        return
    unmatched = [node for node in ours.losses if node not in pair.matches]
    ends = ours.losses if pair.is_rebatched else unmatched[:1] or ours.losses
    apart_by = min(
        _losses_apart(ours.loss / m, theirs.loss / n, _loss_scale(ours) / m)
        for m in {1, len(ours.records)}  # the ranks' losses add up to the job's, or average to it
        for n in {1, len(theirs.records)}
    )
    tolerance = max(pair.tolerance(node, theirs.losses[0]) for node in ours.losses)
    explain = partial(forward.search, pair, ends, theirs.losses)
    time = max(node.id for node in ends)
    yield Result(Phase.FORWARD, time, LOSS, judge(apart_by, tolerance), apart_by, explain)


LOSS = "the loss"


def _losses_apart(one: float, other: float, least: float) -> float:
    if not (math.isfinite(one) and math.isfinite(other)):
        return 0.0 if str(one) == str(other) else UNRELATED
    size = max(abs(one), abs(other), least)
    return min(abs(one - other) / size, UNRELATED) if size else 0.0


def _loss_scale(step: Step) -> float:
    """A loss near zero is a difference of larger numbers, and has their round-off."""
    terms = step.ancestors(step.losses, lambda node: size_of(node) == 1)
    averaged = (each for node in terms if node.name == "mean" for each in step.inputs[node])
    values = [node.value for node in averaged if node.value and node.value.finite]
    return max((value.norm / math.sqrt(value.finite) for value in values), default=0.0)


# The values that nothing consumes


def _outputs(pair: StepPair, gaps: list[str]) -> Iterator[Result]:
    ours, theirs = pair.other, pair.reference
    is_training = bool(ours.losses or theirs.losses) or pair.number > 1
    if is_training or pair.is_partial:
        yield from _logged_values(pair, gaps)
        return
    index = Index(ours.nodes, pair.layouts, ours.pools if pair.is_rebatched else {})
    missing = []
    for twin in _predictions(theirs):
        match = (
            None
            if twin in pair.shared and not pair.is_rebatched
            else index.find(pair.reverse_query(twin, ()))
        )
        is_found = twin in pair.shared and not pair.is_rebatched
        if not (is_found or (match and match.way is not Way.REORDERED and _is_enough(match))):
            missing.append(twin)
    unmatched = [node for node in _predictions(ours) if node not in pair.matches]
    yield from (_output(pair, node, missing or _predictions(theirs)) for node in _predictions(ours))
    for twin in missing if not unmatched else ():
        outcome = Outcome.DIFFERS if twin.value else Outcome.UNSURE
        explain = partial(forward.missing_output, pair, twin)
        yield Result(Phase.FORWARD, math.inf, name_of(twin), outcome, UNRELATED, explain)


def _predictions(step: Step) -> list[Node]:
    """A single truth value that nothing consumes only steers the program."""
    outputs = (node for node in step.outputs if node in step.predictions)
    return [
        node for node in outputs if size_of(node) > 1 or (size_of(node) and node.dtype != "bool")
    ]


def _output(pair: StepPair, node: Node, candidates: Sequence[Node]) -> Result:
    alike = [each for each in candidates if each.shape == node.shape]
    twin = min(alike, key=functools.partial(_distance, pair, node), default=None)
    if match := pair.matches.get(node):
        outcome, apart_by = Outcome.AGREES, match.distance
    elif twin and node.value and twin.value:
        apart_by = _distance(pair, node, twin)
        outcome = judge(apart_by, pair.tolerance(node, twin))
    else:
        is_known = node.value and (
            not pair.is_rebatched or _are_comparable(pair, node, [node], candidates)
        )
        outcome, apart_by = Outcome.DIFFERS if is_known else Outcome.UNSURE, UNRELATED
    explain = partial(forward.search, pair, [node], [twin] if twin else candidates)
    return Result(Phase.FORWARD, node.id, name_of(node), outcome, apart_by, explain)


def _logged_values(pair: StepPair, gaps: list[str]) -> Iterator[Result]:
    """Beside a loss, such a value is a result only if both runs compute it in the same words."""
    theirs: defaultdict[object, list[Node]] = defaultdict(list)
    for twin in pair.reference.outputs:
        if twin not in pair.shared:
            for key in _spellings(twin):
                theirs[key].append(twin)
    for node in pair.other.outputs:
        twins = [twin for key in _spellings(node) for twin in theirs.get(key, ())]
        is_of_a_part = (pair.is_rebatched or len(pair.ranks) > 1) and size_of(node) == 1
        if node in pair.matches and node in pair.other.predictions:
            yield _output(pair, node, ())
        elif twins and node not in pair.matches and node.value and not is_of_a_part:
            result = _output(pair, node, twins)
            yield from [result] * (result.outcome is not Outcome.UNSURE)
        elif node in pair.other.predictions and node.location:
            gaps.append(ONE_SIDED)


def _spellings(node: Node) -> list[object]:
    texts = (node.variable, node.location and node.location.source.strip())
    return [(node.name, node.shape, text) for text in texts if text]
