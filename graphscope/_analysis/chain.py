"""Which links of the chain from the loss to the weights are broken, and since when."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis, once
from graphscope._facts.chain import Gradient, GradientFacts, Movement, Streak, WeightFacts
from graphscope._facts.flow import LeafSet, Module, union
from graphscope._facts.training import Leaf

MANY = 3  # steps in a row, up to the end, for which a link must be broken


def gradient_of(analysis: Analysis, leaf: Leaf) -> Gradient:
    return analysis.section(GradientFacts).of.get(leaf.index) or Gradient()


def movement_of(analysis: Analysis, leaf: Leaf) -> Movement:
    return analysis.section(WeightFacts).of.get(leaf.index) or Movement()


def is_lasting(streak: Streak) -> bool:
    """GANs and pipelines skip a leaf now and then, so it must outlast what was usual for it."""
    return streak.length >= MANY and streak.length > 2 * streak.longest


def is_matrix(leaf: Leaf) -> bool:
    """A bias, a gain or a single token can be idle with nothing wrong."""
    return len(leaf.shape) == 2 or sum(size > 1 for size in leaf.shape) > 1


def matrices(analysis: Analysis, mask: LeafSet) -> LeafSet:
    return union(leaf.bit for leaf in analysis.leaves(mask) if is_matrix(leaf))


def since(analysis: Analysis, mask: LeafSet) -> int:
    """The step from which these leaves have had no gradient, or only zeros."""
    return min(gradient_of(analysis, leaf).missing_grad.since for leaf in analysis.leaves(mask))


class Starving(NamedTuple):
    """The judged leaves that a backward has reached, and that learn nothing from it."""

    always_zero: LeafSet
    now_zero: LeafSet  # they had a gradient, and then only zeros
    now_missing: LeafSet  # they had one, and then no backward reached them
    now_cleared: LeafSet  # one arrives, and is gone before the update


@once
def starving(analysis: Analysis) -> Starving:
    facts = analysis.facts
    always_zero = now_zero = now_missing = now_cleared = 0
    for leaf in analysis.leaves(
        analysis.expected_to_train & facts.grads.ever_filled & ~facts.leaves.retired
    ):
        gradient = gradient_of(analysis, leaf)
        streak = gradient.missing_grad
        if gradient.norm == 0 and not (streak.whole or (gradient.peak and streak.length < 2)):
            always_zero |= leaf.bit
        elif not (is_lasting(streak) and leaf.bit & facts.leaves.trainable_now):
            continue
        elif gradient.zeros:
            now_zero |= leaf.bit
        elif leaf.last_step <= streak.since:
            now_missing |= leaf.bit if streak.whole else 0
        elif gradient.changed_at and leaf.last_step >= facts.clock.iterations:
            now_cleared |= leaf.bit
    return Starving(always_zero, now_zero, now_missing, now_cleared)


@once
def no_longer_applied(analysis: Analysis) -> LeafSet:
    """They get gradients as before, from the same loss, and their updates have stopped."""
    mask = 0
    for leaf in analysis.leaves(analysis.facts.grads.ever_stepped & analysis.parameters):
        gradient = gradient_of(analysis, leaf)
        streak = gradient.unapplied
        # Otherwise the block may just have ended in the middle of a long accumulation.
        shown = (
            gradient.changed_at
            or analysis.facts.clock.iterations > streak.since + 1
            or (not streak.longest and analysis.steps_of(leaf.bit) >= MANY)
        )
        if shown and is_lasting(streak):
            mask |= leaf.bit
    return mask


def is_idle_member(analysis: Analysis, mask: LeafSet, idle: LeafSet) -> bool:
    """Whether these leaves are members of a ModuleList or ModuleDict whose other members learn."""

    def is_member(leaf: Leaf) -> bool:
        return any(
            module.parent
            and module.parent.is_collection
            and not analysis.leaves_by_module.get(module, 0) & learning
            and analysis.leaves_by_module.get(module.parent, 0) & learning
            for module in (leaf.module.lineage() if leaf.module else ())
        )

    learning = analysis.reached & ~idle
    return all(map(is_member, analysis.leaves(mask)))


def whole_modules(analysis: Analysis, mask: LeafSet) -> dict[Module | Leaf, LeafSet]:
    """These leaves, by the largest part of the model that has no other trainable one."""
    others = analysis.facts.leaves.trainable & ~mask
    groups: defaultdict[Module | Leaf, LeafSet] = defaultdict(int)
    for leaf in analysis.leaves(mask):
        owner: Module | Leaf = leaf
        for module in leaf.module.lineage() if leaf.module else ():
            if analysis.leaves_by_module.get(module, 0) & others:
                break
            owner = module
        groups[owner] |= leaf.bit
    return groups


def who(analysis: Analysis, mask: LeafSet) -> tuple[str, bool]:
    """These leaves as the subject of a sentence, and whether that is a plural."""
    mask &= analysis.parameters
    names, parts = analysis.names, list(whole_modules(analysis, mask))
    if len(parts) != 1:
        return (f"{mask.bit_count():,} parameters", True) if parts else ("its input", False)
    (part,) = parts
    if isinstance(part, Leaf):
        return f"`{names.leaf(part.index)}`", False
    return names.module(part), False
