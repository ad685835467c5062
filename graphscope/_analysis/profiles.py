"""Reading a profile: where the gradient dies, and where it shrinks or grows."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis, once
from graphscope._facts.chain import Profile, ProfileFacts
from graphscope._facts.flow import LeafSet, Op, bits, union

_FAR = 20  # times the size of the values before it: a value has left its range


class ZeroGradOrigin(NamedTuple):
    """A gradient went into the backward of `op`, and none came out for these leaves."""

    op: Op
    leaves: LeafSet
    profile: Profile
    operand: Op | None  # the computed value that got only zeros; None if it is the leaf itself
    cancels: bool = False  # several uses of that value each sent a gradient

    @property
    def beside(self) -> LeafSet:
        """The leaves behind the operation's other operands."""
        return self.op.leaves & ~(self.operand.leaves if self.operand else self.leaves)


def profiles(analysis: Analysis) -> list[Profile]:
    """The latest first."""
    facts = analysis.section(ProfileFacts)
    return sorted([*facts.first, *facts.close], key=lambda each: -each.root.id)


@once
def started_at_zero(analysis: Analysis) -> LeafSet:
    first = analysis.section(ProfileFacts).first
    return union(1 << leaf for each in first for leaf, size in each.weights.items() if size == 0)


def is_in_loss(profile: Profile, op: Op) -> bool:
    """Whether no layer comes after the operation."""
    later = (each for each in profile.ops.values() if each.id > op.id and each.leaves & op.leaves)
    return not any(each.module and each.leaves & ~op.leaves for each in later)


def feeds_sibling(analysis: Analysis, death: ZeroGradOrigin) -> bool:
    """Whether the dead layer is one of a stack, whose next member takes its result: no expert."""
    owner = analysis.leaves(death.leaves)[-1].module
    stacks = [module for module in (owner.lineage() if owner else ()) if module.is_collection]
    later = (
        op for op in death.profile.ops.values() if op.id > death.op.id and op.leaves & death.leaves
    )
    return bool(stacks) and any(op.module and stacks[0] in op.module.lineage() for op in later)


def users_in(profile: Profile) -> dict[int, list[Op]]:
    users = defaultdict(list)
    for op in profile.ops.values():
        for parent in op.parents:
            users[parent].append(op)
    return users


def zero_grad_origins(
    analysis: Analysis, zero: LeafSet, among: list[Profile]
) -> Iterator[ZeroGradOrigin]:
    """Few operations that account for these leaves' zeros, going by the first profile to tell."""
    leaves = analysis.facts.leaves.ops
    for profile in among if zero else ():
        wanted, size, users = zero & profile.root.leaves, profile.gradient, users_in(profile)

        def live_users(op: Op) -> list[Op]:
            return [user for user in users.get(op.id, ()) if size.get(user.id)]  # noqa: B023

        found: list[ZeroGradOrigin] = []
        # Of two that strand as many, the earlier: between them the gradient was still alive.
        dead = [op for op in profile.ops.values() if size.get(op.id) == 0 and live_users(op)]
        for op in sorted(dead, key=lambda op: (-(op.leaves & wanted).bit_count(), op.id)):
            if mask := op.leaves & wanted:
                alive = live_users(op)
                last = max(alive, key=lambda each: each.id)
                found.append(ZeroGradOrigin(last, mask, profile, op, len(alive) > 1))
                wanted &= ~mask
        direct: defaultdict[Op, LeafSet] = defaultdict(int)
        for index in bits(wanted):
            if alive := live_users(leaves[index]):
                direct[max(alive, key=lambda each: each.id)] |= 1 << index
        for op, mask in direct.items():
            # What passes no gradient back tends to pass zeros on, and they starve the next weight.
            cause = next((n for n, each in enumerate(found) if _feeds(each, op)), None)
            if cause is None:
                found.append(ZeroGradOrigin(op, mask, profile, None))
            else:
                found[cause] = found[cause]._replace(leaves=found[cause].leaves | mask)
        yield from found
        zero &= ~union(each.leaves for each in found)


def _feeds(death: ZeroGradOrigin, op: Op) -> bool:
    return death.op.id < op.id and bool(death.leaves & op.leaves)


def left_its_range(profile: Profile, value: Op) -> Op | None:
    """Follow a value that is far out back to the operation that took it there."""

    def extent(op: Op) -> float:
        return max(map(abs, profile.ranges.get(op.id, (0, 0))))

    def nearest(op: Op) -> float:
        low, high = profile.ranges.get(op.id, (0, 0))
        return max(low, -high, 0)

    if nearest(value) < _FAR / 2 and extent(value) < 5 * _FAR:
        return None
    while parents := [profile.ops[p] for p in value.parents if p in profile.ops]:
        widest = max(parents, key=extent)
        if extent(widest) * (_FAR / 4) < extent(value) and extent(widest) < 5 * _FAR:
            break
        value = widest
    return value


def way_back(profile: Profile, users: dict[int, list[Op]], start: Op) -> list[tuple[Op, float]]:
    """The way from `start` to the loss that carries most, with what each step multiplies it by."""
    size, path = profile.gradient, [start]
    while following := [user for user in users.get(path[-1].id, ()) if size.get(user.id)]:
        path.append(max(following, key=lambda user: size[user.id]))
    return [(later, size[op.id] / size[later.id]) for op, later in itertools.pairwise(path)]
