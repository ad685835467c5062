"""Each layer's input and output. No harmless rewrite changes what a weight is applied to."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

from graphscope._compare.matching import Index, Match, Way, have_rows_in_common
from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Phase, Result
from graphscope._compare.search import data, forward
from graphscope._compare.step import Layer, Step, pool, size_of
from graphscope._compare.tolerance import Outcome, judge
from graphscope._facts import operations
from graphscope._facts.stats import UNRELATED
from graphscope._report.graph import Node

ONE_SIDED = (
    "Only one of the runs computes some values that lead to no loss, as for an evaluation or a "
    "log. Those values were not compared."
)
_INCOMPARABLE = (
    "The values of some layers could not be paired, for example because their batches have other "
    "shapes. Only the results after those layers were compared."
)


def results(pair: StepPair) -> Iterator[Result]:
    for ours, theirs in pair.like_layers:
        # A rewrite may add or multiply in another order, and so give such a layer another input.
        if ours[0].output.name not in operations.ARITHMETIC:
            yield from _Calls(pair, ours, theirs, "input").results()
            yield from _Calls(pair, ours, theirs, "output").results()


class _Calls:
    """The inputs or the outputs of one layer. Each must have an equal among the other run's."""

    def __init__(self, pair: StepPair, ours: list[Layer], theirs: list[Layer], role: str) -> None:
        self._pair, self._role = pair, role
        self._layers, self._twin_layers = ours, theirs
        self._ours: list[Node] = [getattr(layer, role) for layer in ours]
        self._theirs: list[Node] = [getattr(layer, role) for layer in theirs]
        weight = min(ours[0].weights)
        self._name = ours[0].output.module or weight.rpartition(".")[0] or weight
        self._is_padded = len({_sample_shape(layer.input) for layer in (*ours, *theirs)}) > 1

    def results(self) -> Iterator[Result]:
        matches = list(self._matches())
        for n, match in enumerate(matches):
            if match:
                yield self._result(n, match.twins[0], Outcome.AGREES, match.distance)
        extra = [n for n, match in enumerate(matches) if match is None]
        found = {twin for each in matches if each and each.way is Way.WHOLE for twin in each.twins}
        missing = self._missing(found)
        for n in extra:
            if missing or self._needs_an_equal(self._pair.other, self._layers[n]):
                at = missing[min(extra.index(n), len(missing) - 1)] if missing else n
                yield from self._unmatched(n, self._theirs[min(at, len(self._theirs) - 1)])
        for n in () if extra else missing:
            if self._needs_an_equal(self._pair.reference, self._twin_layers[n]):
                yield from self._lacking(self._theirs[n])

    def _index(self, nodes: list[Node]) -> Index:
        pair = self._pair
        pools = dict.fromkeys(nodes, pool(nodes)) if pair.is_rebatched and nodes[1:] else {}
        return Index(nodes, pair.layouts, pools)

    def _matches(self) -> Iterator[Match | None]:
        pair, index, among = self._pair, self._index(self._theirs), set(self._theirs)
        together = pool(self._ours) if pair.is_rebatched and self._ours[1:] else None
        for n, node in enumerate(self._ours):
            match = pair.matches.get(node)
            twins = match.twins if match and match.way is Way.WHOLE else ()
            if not any(twin in among and twin.shape == node.shape for twin in twins):
                query = pair.query(node, self._theirs[n : n + 1])._replace(pool=together)
                match = index.find(query)
            yield match if is_equal(match) else None

    def _missing(self, found: set[Node]) -> list[int]:
        pair, index = self._pair, self._index(self._ours)
        together = pool(self._theirs) if pair.is_rebatched and self._theirs[1:] else None

        def is_found(n: int, twin: Node) -> bool:
            query = pair.reverse_query(twin, self._ours[n : n + 1])._replace(pool=together)
            return is_equal(index.find(query))

        return [
            n for n, twin in enumerate(self._theirs) if not (twin in found or is_found(n, twin))
        ]

    def _needs_an_equal(self, step: Step, layer: Layer) -> bool:
        """An evaluation that only one of the runs makes is no result of its training."""
        is_aside = step.records[0].is_rest or (step.losses and layer.output not in step.upstream)
        if is_aside:
            self._pair.gaps.append(ONE_SIDED)
        return not (is_aside or self._pair.is_partial)

    def _unmatched(self, n: int, twin: Node) -> Iterator[Result]:
        pair, node = self._pair, self._ours[n]
        if self._can_compare(node, self._ours, self._theirs):
            apart = pair.apart(node, twin)
            yield self._result(n, twin, judge(apart, pair.tolerance(node, twin)), apart)

    def _lacking(self, twin: Node) -> Iterator[Result]:
        if self._can_compare(twin, self._theirs, self._ours):
            result = self._result(len(self._ours) - 1, twin, Outcome.DIFFERS, UNRELATED)
            # A padded batch that has lost some rows on its way has no equal any more.
            if self._ours[-1] in self._pair.matches:
                result.explain = partial(data.too_little, self._pair, self._layers, twin)
            yield result

    def _can_compare(self, node: Node, own: Sequence[Node], others: Sequence[Node]) -> bool:
        if are_comparable(self._pair, node, own, others):
            return True
        self._pair.gaps.extend([_INCOMPARABLE] * (self._role == "output"))
        return False

    def _result(self, n: int, twin: Node, outcome: Outcome, apart: float) -> Result:
        pair, layer, node = self._pair, self._layers[n], self._ours[n]
        is_output = self._role == "output"
        explain = partial(forward.search, pair, [node], [twin], layer.output)
        if outcome is Outcome.DIFFERS and node in pair.matches and pair.matches[node].share < 1:
            explain = partial(data.too_much, pair, layer, twin)
        return Result(
            Phase.FORWARD,
            layer.output.id if is_output else math.nextafter(layer.output.id, 0),
            f"the {self._role} of `{self._name}`",
            outcome,
            apart,
            explain,
            rank=pair.other.rank[node],
            cell=(self._name, "output") if is_output else None,
            weights=layer.weights if layer.output in pair.other.upstream else frozenset(),
            is_padded=self._is_padded,
        )


def is_equal(match: Match | None) -> bool:
    """Rows that are left over are padding, or the rest of a sequence. Whole samples are not."""
    if match is None or match.way is Way.REORDERED:
        return False
    return match.share == 1 or not all(
        each.is_of_samples and _sample_shape(each.part.node) == _sample_shape(each.whole.node)
        for each in match.overlaps
    )


def _sample_shape(node: Node) -> tuple[int, ...]:
    return (node.shape or ())[1:]


def are_comparable(pair: StepPair, node: Node, own: Sequence[Node], others: Sequence[Node]) -> bool:
    """Whether an equal would have been found among `others`, had there been one."""
    if not all(each.value for each in (node, *others)):
        return False
    if not pair.is_rebatched or all(each.shape == node.shape for each in others):
        return True
    if sum(map(size_of, own)) == sum(map(size_of, others)):
        return True
    last_axes = {(each.shape or ())[-1:] for each in (*own, *others)}
    return len(last_axes) == 1 and any(have_rows_in_common(node, each) for each in others)
