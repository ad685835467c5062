"""The values that may be the cause of a result that differs.

A value with no equal is harmless if the runs agree again after it, as with a fused operation
against a spelt-out one. So the search walks back from the result, stops at values that agree, and
blames the earliest value on the way.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from graphscope._compare.matching import Way
from graphscope._compare.pairing import StepPair
from graphscope._compare.step import only_rearranges, size_of
from graphscope._compare.tolerance import SINGLE
from graphscope._report.graph import Node, Role


class Suspects:
    """The values with no equal that lead to `ends`, and in the reference to `twins`."""

    def __init__(self, pair: StepPair, ends: Sequence[Node], twins: Sequence[Node]) -> None:
        self._pair = pair
        starts = [node for node in ends if self._is_open(node) or node.is_loss]
        self.ours = pair.other.ancestors(starts, self._is_open)
        self.theirs = pair.reference.ancestors(twins, self._is_unshared)

    def _is_open(self, node: Node) -> bool:
        """Whether the search goes on through it: it has no equal, or only a doubtful one."""
        pair, match = self._pair, self._pair.matches.get(node)
        if match is None or pair.other.is_weight(node):
            return not pair.other.is_weight(node)
        if size_of(node) == 1 and node.role is Role.OPERATION:  # one number may agree by chance
            return match.way is Way.LOOSELY or pair.other.round_off[node] > SINGLE
        return match.way is Way.LOOSELY and only_rearranges(node)

    def _is_unshared(self, twin: Node) -> bool:
        pair = self._pair
        is_sum = size_of(twin) == 1 and twin.role is Role.OPERATION
        return (is_sum or twin not in pair.shared) and not pair.reference.is_weight(twin)

    def first(self) -> Node | None:
        unmatched = [node for node in self.ours if node not in self._pair.matches]
        found = itertools.chain(filter(self._is_cause, unmatched), unmatched[-1:], self.ours[-1:])
        return next(found, None)

    def _is_cause(self, node: Node) -> bool:
        """A transpose changes no number, and a mask may be built in only one of the runs."""
        if node.value is None:
            return False
        if node.role is not Role.OPERATION:
            return self.counterpart(node) is not None
        return node in self._pair.reordered or not only_rearranges(node)

    def counterpart(self, node: Node) -> Node | None:
        """The reference's value that stands where this one does."""
        pair = self._pair
        if twin := pair.reordered.get(node):
            return twin
        given = {twin for each in pair.other.inputs[node] for twin in pair.twins(each)}
        is_data = node.role is not Role.OPERATION

        def fit(twin: Node) -> tuple[bool, ...]:
            follows = not given.isdisjoint(pair.reference.inputs[twin])
            is_named = bool(node.variable) and twin.variable == node.variable
            same_name, same_shape = twin.name == node.name, twin.shape == node.shape
            return follows and same_name, same_name and is_named, follows, same_name, same_shape

        def may_be(twin: Node) -> bool:
            if is_data != (twin.role is not Role.OPERATION):
                return False
            if not is_data:
                return any(fit(twin)[:3])
            if twin in pair.shared or twin.dtype != node.dtype:
                return False
            return twin.shape == node.shape or (pair.is_rebatched and twin.name == node.name)

        # An operation on data may have no effect in the reference, and so have an equal here.
        users = (user for twin in given if is_data for user in pair.reference.users[twin])
        same = next((user for user in users if _is_same_step(node, user)), None)
        return max(filter(may_be, self.theirs), key=fit, default=same)


def _is_same_step(node: Node, twin: Node) -> bool:
    is_named_alike = bool(node.variable) and twin.variable == node.variable
    return is_named_alike and (twin.name, twin.shape) == (node.name, node.shape)
