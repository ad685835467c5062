"""Why leaves got no gradient, where no cut is to blame: never called, or called in vain."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._analysis import chain
from graphscope._analysis.analysis import Analysis, once
from graphscope._analysis.mismatch import idle_in_optimizers
from graphscope._analysis.missing_grads import cut_off, dead_ends
from graphscope._analysis.naming import lineage, root_of
from graphscope._facts.flow import LeafSet, Module, Op, union
from graphscope._facts.training import Leaf


class Unreached(enum.Enum):
    """Why no gradient came, where no cut is to blame."""

    NEVER_CALLED = enum.auto()
    BYPASSED = enum.auto()  # it is never called, and other code reads one of its weights
    DROPPED = enum.auto()
    UNSEEN = enum.auto()
    ESTIMATOR = enum.auto()  # only a straight-through estimator takes its result
    IDLE = enum.auto()  # a member of a collection whose siblings were reached


class Unreachable(NamedTuple):
    """A part of the model that no backward reached."""

    fate: Unreached
    owner: Module | Leaf  # the largest part of the model that shares the fate
    leaves: LeafSet
    op: Op | None  # whose result is dropped, or that reads the weight of a bypassed module


@once
def unreachable(analysis: Analysis) -> list[Unreachable]:
    return list(_unreachable(analysis))


def _unreachable(analysis: Analysis) -> Iterator[Unreachable]:
    facts = analysis.facts
    missing = analysis.missing_grad & ~idle_in_optimizers(analysis) & ~facts.leaves.retired
    missing &= ~cut_off(analysis)
    used = facts.flow.used_in_forward
    groups = chain.whole_modules(analysis, missing & used)
    never_called = chain.whole_modules if facts.has_untraced_ops else _parts_never_called
    groups |= never_called(analysis, missing & ~used)
    estimated = union(cut.in_loss for cut in analysis.cuts if cut.added_back)
    dropped = 0
    for owner, mask in groups.items():
        if mask & facts.paths.had_any_path:  # on the graph, and still no gradient came
            yield Unreachable(Unreached.UNSEEN, owner, mask, None)
        elif mask & estimated:
            yield Unreachable(Unreached.ESTIMATOR, owner, mask, None)
        elif mask & used or (mask & facts.flow.used and _is_loose(analysis, owner)):
            dropped |= mask
        elif not facts.has_untraced_ops and (reader := _bypass(analysis, owner)):
            yield Unreachable(Unreached.BYPASSED, owner, mask, reader)
        elif isinstance(owner, Module) and _has_busy_siblings(analysis, owner):
            yield Unreachable(Unreached.IDLE, owner, mask, None)
        else:
            fate = Unreached.UNSEEN if facts.has_untraced_ops else Unreached.NEVER_CALLED
            yield Unreachable(fate, owner, mask, None)
    for end in dead_ends(analysis, dropped):
        if mask := end.leaves & dropped:
            owners = [owner for owner, own in groups.items() if own & mask]
            around = [o for o in owners if o in lineage(end.module)]
            yield Unreachable(Unreached.DROPPED, (around or owners)[-1], mask, end)
            dropped &= ~mask
    for owner, mask in groups.items():
        if mask & dropped:
            yield Unreachable(Unreached.DROPPED, owner, mask & dropped, None)


def _is_loose(analysis: Analysis, owner: Module | Leaf) -> bool:
    """Whether it is outside any model that ran. Inside one, a use for logging is not a call."""
    facts = analysis.facts
    if isinstance(owner, Leaf):
        return True
    return (
        not facts.has_untraced_ops
        and not analysis.leaves_by_module[root_of(owner)] & facts.flow.used_in_forward
    )


def _has_busy_siblings(analysis: Analysis, module: Module) -> bool:
    parent = module.parent
    return bool(parent and parent.is_collection and analysis.leaves_in(parent) & analysis.reached)


@once
def modules_that_ran(analysis: Analysis) -> set[Module]:
    """A container, or a model that is used through other methods, runs when a part of it does."""
    ops = (op for op in analysis.ops.values() if op.module)
    called = {op.module for op in ops} | {m for m in analysis.leaves_by_module if m.called}
    return {each for module in called if module for each in module.lineage()}


def _parts_never_called(analysis: Analysis, mask: LeafSet) -> dict[Module | Leaf, LeafSet]:
    """These leaves, by the largest module that did not run and has no other trainable leaf."""
    ran = modules_that_ran(analysis)

    def largest_idle_part(leaf: Leaf) -> Module | Leaf:
        idle = [module for module in lineage(leaf.module) if module not in ran]
        return idle[-1] if idle else leaf

    groups: dict[Module | Leaf, LeafSet] = {}
    for whole, own in chain.whole_modules(analysis, mask).items():
        groups |= analysis.grouped(own, largest_idle_part) if whole in ran else {whole: own}
    return groups


def _bypass(analysis: Analysis, owner: Module | Leaf) -> Op | None:
    """An operation that reads a weight of this module, which is itself never called."""
    inside = analysis.leaves_in(owner) if isinstance(owner, Module) else 0
    weights = analysis.leaves(inside & analysis.facts.flow.used_in_forward)
    for graph in analysis.graphs if weights else ():
        for weight in weights:
            users = graph.users(analysis.facts.leaves.ops[weight.index])
            if user := next((op for op in users if op in graph.upstream), None):
                return user
    return None
