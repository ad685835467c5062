"""Which links of the chain from the loss to the weights are broken, since when, and where."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis, once
from graphscope._analysis.naming import lineage
from graphscope._facts import operations
from graphscope._facts.chain import (
    Gradient,
    Movement,
    Profile,
    ProfileFacts,
    Streak,
)
from graphscope._facts.flow import LeafSet, Module, Op, bits, union
from graphscope._facts.history import Course
from graphscope._facts.training import Leaf

MANY = 3  # steps in a row, up to the end, for which a link must be broken


def course_of(analysis: Analysis, leaf: Leaf) -> Course:
    return analysis.facts.history.of.get(leaf.index) or Course()


def gradient_of(analysis: Analysis, leaf: Leaf) -> Gradient:
    return course_of(analysis, leaf).gradient


def movement_of(analysis: Analysis, leaf: Leaf) -> Movement:
    return course_of(analysis, leaf).movement


def is_lasting(streak: Streak) -> bool:
    """Whether a symptom has outlasted its earlier streaks, which GANs and pipelines do have."""
    return streak.length >= MANY and streak.length > 2 * streak.longest


def is_undone(movement: Movement) -> bool:
    """Whether something has put the old values back after each of the latest updates."""
    return is_lasting(movement.undone)


def is_matrix(leaf: Leaf) -> bool:
    """Whether it is more than a bias, a gain or a single token, which may be idle by design."""
    return len(leaf.shape) == 2 or sum(size > 1 for size in leaf.shape) > 1


def matrices(analysis: Analysis, mask: LeafSet) -> LeafSet:
    return union(leaf.bit for leaf in analysis.leaves(mask) if is_matrix(leaf))


def since(analysis: Analysis, mask: LeafSet) -> int:
    """The step from which these leaves have had no gradient, or only zeros."""
    return min(gradient_of(analysis, leaf).missing_grad.since for leaf in analysis.leaves(mask))


class NotLearning(NamedTuple):
    """The leaves that should train and that a backward has reached, but that learn nothing."""

    always_zero: LeafSet
    now_zero: LeafSet  # they had a gradient, and then only zeros
    now_missing: LeafSet  # they had one, and then no backward reached them
    now_cleared: LeafSet  # one arrives, and is gone before the update


@once
def not_learning(analysis: Analysis) -> NotLearning:
    facts = analysis.facts
    always_zero = now_zero = now_missing = now_cleared = 0
    for leaf in analysis.leaves(
        analysis.expected_to_train & facts.grads.ever_filled & ~facts.leaves.retired
    ):
        gradient = gradient_of(analysis, leaf)
        streak = gradient.missing_grad
        if gradient.norm == 0 and not (
            streak.healthy_updates or (gradient.peak and streak.length < 2)
        ):
            always_zero |= leaf.bit
        elif not (is_lasting(streak) and leaf.bit & facts.leaves.trainable_now):
            continue
        elif gradient.zeros:
            now_zero |= leaf.bit
        elif leaf.last_step <= streak.since:
            now_missing |= leaf.bit if streak.healthy_updates else 0
        elif gradient.changed_at and leaf.last_step >= course_of(analysis, leaf).last_turn:
            now_cleared |= leaf.bit
    return NotLearning(always_zero, now_zero, now_missing, now_cleared)


@once
def no_longer_applied(analysis: Analysis) -> LeafSet:
    """The leaves that still get gradients from the same loss, but whose updates have stopped."""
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
            and not analysis.leaves_in(module) & learning
            and analysis.leaves_in(module.parent) & learning
            for module in lineage(leaf.module)
        )

    learning = analysis.reached & ~idle
    return all(map(is_member, analysis.leaves(mask)))


def whole_modules(analysis: Analysis, mask: LeafSet) -> dict[Module | Leaf, LeafSet]:
    """Group these leaves by the largest module that has no other trainable leaf."""
    others = analysis.facts.leaves.trainable & ~mask

    def largest_part(leaf: Leaf) -> Module | Leaf:
        own = [module for module in lineage(leaf.module) if not analysis.leaves_in(module) & others]
        return own[-1] if own else leaf

    return analysis.grouped(mask, largest_part)


def who(analysis: Analysis, mask: LeafSet) -> tuple[str, bool]:
    """These leaves as the subject of a sentence, and whether that is a plural."""
    mask &= analysis.parameters
    parts = list(whole_modules(analysis, mask))
    if len(parts) != 1:
        return (f"{mask.bit_count():,} parameters", True) if parts else ("its input", False)
    return analysis.names.part(parts[0]), False


# Reading a profile: where the gradient dies, and where it shrinks or grows.

_FAR = 20  # times the size of the values before it: a value has left its range


class ZeroGradOrigin(NamedTuple):
    """A gradient went into the backward of `op`, and none came out for these leaves."""

    op: Op
    leaves: LeafSet
    profile: Profile
    operand: Op | None  # the computed value that got only zeros; None if it is the leaf itself
    cancels: bool = False  # several uses of that value each sent a gradient
    is_part: bool = False  # they fill part of a `cat`, and `op` leaves that part out

    @property
    def beside(self) -> LeafSet:
        """The leaves behind the operation's other operands."""
        return self.op.leaves & ~(self.operand.leaves if self.operand else self.leaves)


def profiles(analysis: Analysis) -> list[Profile]:
    """The measured backward passes, the latest first."""
    facts = analysis.section(ProfileFacts)
    return sorted([*facts.first, *facts.close], key=lambda each: -each.root.id)


@once
def started_at_zero(analysis: Analysis) -> LeafSet:
    first = analysis.section(ProfileFacts).first
    return union(1 << leaf for each in first for leaf, size in each.weights.items() if size == 0)


def is_in_loss(profile: Profile, op: Op) -> bool:
    """Whether no layer comes after the operation."""
    later = (each for each in profile.by_id.values() if each.id > op.id and each.leaves & op.leaves)
    return not any(each.module and each.leaves & ~op.leaves for each in later)


def feeds_sibling(analysis: Analysis, origin: ZeroGradOrigin) -> bool:
    """Whether a later member of the same list takes the layer's result, which no expert's does."""
    owner = analysis.leaves(origin.leaves)[-1].module
    stacks = [module for module in lineage(owner) if module.is_collection]
    later = (
        op
        for op in origin.profile.by_id.values()
        if op.id > origin.op.id and op.leaves & origin.leaves
    )
    return bool(stacks) and any(op.module and stacks[0] in op.module.lineage() for op in later)


def zero_grad_origins(
    analysis: Analysis, zero: LeafSet, among: list[Profile]
) -> Iterator[ZeroGradOrigin]:
    """The fewest operations that explain these leaves' zeros, from the first profile that can."""
    leaves = analysis.facts.leaves.ops
    for profile in among if zero else ():
        wanted, size = zero & profile.root.leaves, profile.gradient
        live_users = functools.partial(_live_users, profile)

        found: list[ZeroGradOrigin] = []
        dead = (op for op in profile.by_id.values() if size.get(op.id) == 0 and live_users(op))
        origins = [_origin_at(profile, op) for op in dead if op.leaves & wanted]
        # Most parameters first. On a tie the earlier operation, which may cause the later zeros.
        for origin in sorted(origins, key=lambda o: (-(o.leaves & wanted).bit_count(), o.op.id)):
            if mask := origin.leaves & wanted:
                found.append(origin._replace(leaves=mask))
                wanted &= ~mask
        direct: defaultdict[Op, LeafSet] = defaultdict(int)
        for index in bits(wanted):
            if alive := live_users(leaves[index]):
                direct[max(alive, key=lambda each: each.id)] |= 1 << index
        for op, mask in direct.items():
            # An operation that passes no gradient back often returns zeros, as a dead ReLU does.
            # Those zeros then make the gradient of the next layer's weight zero too.
            cause = next((n for n, each in enumerate(found) if _feeds(each, op)), None)
            if cause is None:
                found.append(ZeroGradOrigin(op, mask, profile, None))
            else:
                found[cause] = found[cause]._replace(leaves=found[cause].leaves | mask)
        yield from found
        zero &= ~union(each.leaves for each in found)


def _live_users(profile: Profile, op: Op) -> list[Op]:
    return [user for user in profile.users(op) if profile.gradient.get(user.id)]


def _origin_at(profile: Profile, dead: Op) -> ZeroGradOrigin:
    """A `cat` only hands each part its gradient, so the zeros of a part began further on."""
    alive = _live_users(profile, dead)
    last = max(alive, key=lambda each: each.id)
    if last.name not in operations.STACKS:
        return ZeroGradOrigin(last, dead.leaves, profile, dead, len(alive) > 1)
    parts = list(profile.descendants([last], lambda op: op.name in operations.SELECTS))
    for part in parts:
        if profile.gradient.get(part.id) == 0 and _live_users(profile, part):
            return _origin_at(profile, part)._replace(leaves=dead.leaves)
    taker = next((op for op in parts if op.name not in operations.SELECTS), last)
    pick = next((op for op in profile.descendants([last]) if op.name in operations.PICKS), None)
    is_gated = taker.name in operations.GATES and pick is None
    return ZeroGradOrigin(
        taker if is_gated else pick or taker, dead.leaves, profile, dead, is_part=not is_gated
    )


def _feeds(origin: ZeroGradOrigin, op: Op) -> bool:
    return origin.op.id < op.id and bool(origin.leaves & op.leaves)


def left_its_range(profile: Profile, value: Op) -> Op | None:
    """Follow a value that is far out back to the operation that took it there."""

    def extent(op: Op) -> float:
        return max(map(abs, profile.ranges.get(op.id, (0, 0))))

    def nearest(op: Op) -> float:
        low, high = profile.ranges.get(op.id, (0, 0))
        return max(low, -high, 0)

    if nearest(value) < _FAR / 2 and extent(value) < 5 * _FAR:
        return None
    while parents := profile.inputs(value):
        widest = max(parents, key=extent)
        if extent(widest) * (_FAR / 4) < extent(value) and extent(widest) < 5 * _FAR:
            break
        value = widest
    return value


def way_back(profile: Profile, start: Op) -> list[tuple[Op, float]]:
    """The path from `start` to the loss with the largest gradient, and each operation's factor."""
    size, path = profile.gradient, [start]
    while following := _live_users(profile, path[-1]):
        path.append(max(following, key=lambda user: size[user.id]))
    return [(later, size[op.id] / size[later.id]) for op, later in itertools.pairwise(path)]
