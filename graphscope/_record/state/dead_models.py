"""Which records of dead leaves a new leaf may take over."""

from __future__ import annotations

from collections import Counter

from graphscope._facts import gaps
from graphscope._facts.flow import Module
from graphscope._facts.history import ParameterState
from graphscope._facts.record import Facts
from graphscope._facts.training import Leaf

# The indices of dead leaves, to be used again by the line that made them.
FreeIndices = dict[int, object]

_MOST_HEALTHY = 8  # dead models of one class that keep their records
_MOST_BROKEN = 64
_IN_ORDER = (None, ParameterState.TRAINING, ParameterState.FROZEN)

MANY_MODELS = gaps.Gap(
    f"More than {_MOST_BROKEN} models of one class were built and freed with a parameter that did "
    "not train. The later ones share their rows, so one of them may hide a fault of another."
)


class DeadModels:
    """Keeps two models apart even if one line built both, so that neither excuses the other.

    A loop that builds a model in every step must still stay flat in memory. So a model that was in
    order gives its records to its successor if it lived for a single step, or is one of many.
    """

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._is_kept: dict[Module | Leaf, bool] = {}
        self._counts: Counter[tuple[object, bool]] = Counter()

    def take_record(self, free: FreeIndices) -> Leaf | None:
        while free:
            leaf = self._facts.leaves.all[free.popitem()[0]]
            if not (leaf.is_parameter and self._keeps_its_records(_model_of(leaf))):
                return leaf
        return None

    def _keeps_its_records(self, model: Module | Leaf) -> bool:
        if model not in self._is_kept:
            # The models that gave their records away are not asked about again.
            self._is_kept = {each: True for each, is_kept in self._is_kept.items() if is_kept}
            self._is_kept[model] = self._decide(model)
        return self._is_kept[model]

    def _decide(self, model: Module | Leaf) -> bool:
        facts = self._facts
        trainable = facts.leaves.trainable
        own = [leaf for leaf in facts.leaves.all if leaf.is_parameter and _model_of(leaf) is model]
        courses = list(filter(None, (facts.history.of.get(leaf.index) for leaf in own)))
        is_reached = [bool(leaf.backwards) for leaf in own if leaf.bit & trainable]
        never_stepped = facts.grads.held & ~facts.grads.ever_stepped
        is_broken = (
            any(each.state not in _IN_ORDER for each in courses)
            or (any(is_reached) and not all(is_reached))
            or any(leaf.backwards > 1 and leaf.bit & never_stepped for leaf in own)
        )
        has_lived = any(each.turns > 1 for each in courses)
        if not is_broken and (not has_lived or any(leaf.reuse_count for leaf in own)):
            return False
        kind = model.class_name if isinstance(model, Module) else model.defined
        self._counts[kind, is_broken] += 1
        has_room = self._counts[kind, is_broken] <= (_MOST_BROKEN if is_broken else _MOST_HEALTHY)
        if is_broken and not has_room:
            facts.gap(MANY_MODELS)
        return has_room


def _model_of(leaf: Leaf) -> Module | Leaf:
    return [*leaf.module.lineage()][-1] if leaf.module else leaf
