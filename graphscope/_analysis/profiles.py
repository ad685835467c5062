"""Reading a profile: where the gradient dies, and where it shrinks or grows."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis, once
from graphscope._facts import operations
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
    is_part: bool = False  # they fill part of a `cat`, and `op` leaves that part out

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
    later = (each for each in profile.by_id.values() if each.id > op.id and each.leaves & op.leaves)
    return not any(each.module and each.leaves & ~op.leaves for each in later)


def feeds_sibling(analysis: Analysis, origin: ZeroGradOrigin) -> bool:
    """Whether the dead layer is one of a stack, whose next member takes its result: no expert."""
    owner = analysis.leaves(origin.leaves)[-1].module
    stacks = [module for module in (owner.lineage() if owner else ()) if module.is_collection]
    later = (
        op
        for op in origin.profile.by_id.values()
        if op.id > origin.op.id and op.leaves & origin.leaves
    )
    return bool(stacks) and any(op.module and stacks[0] in op.module.lineage() for op in later)


def zero_grad_origins(
    analysis: Analysis, zero: LeafSet, among: list[Profile]
) -> Iterator[ZeroGradOrigin]:
    """Few operations that account for these leaves' zeros, going by the first profile to tell."""
    leaves = analysis.facts.leaves.ops
    for profile in among if zero else ():
        wanted, size = zero & profile.root.leaves, profile.gradient
        live_users = functools.partial(_live_users, profile)

        found: list[ZeroGradOrigin] = []
        dead = (op for op in profile.by_id.values() if size.get(op.id) == 0 and live_users(op))
        origins = [_origin_at(profile, op) for op in dead if op.leaves & wanted]
        # Most parameters first. On a tie the earlier operation, whose zeros may shut the later one.
        for origin in sorted(origins, key=lambda o: (-(o.leaves & wanted).bit_count(), o.op.id)):
            if mask := origin.leaves & wanted:
                found.append(origin._replace(leaves=mask))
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
    """The way from `start` to the loss that carries most, with what each step multiplies it by."""
    size, path = profile.gradient, [start]
    while following := _live_users(profile, path[-1]):
        path.append(max(following, key=lambda user: size[user.id]))
    return [(later, size[op.id] / size[later.id]) for op, later in itertools.pairwise(path)]
