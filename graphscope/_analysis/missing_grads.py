"""Why leaves got no gradient: behind which cut, never called, or called in vain."""

from __future__ import annotations

import enum
import heapq
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from graphscope._analysis import chain
from graphscope._analysis.analysis import Analysis, once
from graphscope._analysis.mismatch import mismatches
from graphscope._analysis.naming import root_of
from graphscope._facts.flow import Cut, CutKind, LeafSet, Module, Op, union
from graphscope._facts.incidents import NoGraph, NotInGraph, StepWithoutGradients
from graphscope._facts.losses import TermFacts
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf

_MAX_RIVALS = 15  # of the next best cuts are looked at


@dataclass
class Blame:
    """A cut, and the leaves whose missing gradient it accounts for."""

    cut: Cut
    leaves: LeafSet
    failed_at: Site | None = None  # the backward that raised because of it
    inferred: bool = False  # its value was not seen to reach the loss
    since: int | None = None  # the step, if the leaves got a gradient before it
    is_penalised: bool = False  # they do get the gradient of a weight penalty
    rivals: list[Cut] = field(default_factory=list)  # other cuts in the same leaves' way


def is_estimator(cut: Cut) -> bool:
    """Whether it is part of a straight-through or a score-function estimator, and so is meant."""
    return cut.added_back or cut.scored


def cover(detached: Mapping[Cut, LeafSet], wanted: LeafSet) -> Iterator[Blame]:
    """Few cuts that account for the wanted leaves.

    The one that cuts off the most comes first: a deliberate cut, as of a carried state, tends to
    lie upstream of the slip. Among equals, the most explicit, and then the nearest to the loss.
    """
    own = {cut.site.place[:2] for cut in detached if cut.added_back and cut.site}
    # Where an estimator cuts a differentiable path, the choice beside that path is not the cause.
    estimated = union(mask for cut, mask in detached.items() if cut.added_back)
    detached = {c: m & ~estimated if c.kind is CutKind.DISCRETE else m for c, m in detached.items()}
    cuts = [
        cut
        for cut in detached
        if cut.kind.cuts and cut.kind is not CutKind.SAMPLER and detached[cut] & wanted
        if not (cut.kind is CutKind.EXPLICIT and cut.site and cut.site.place[:2] in own)
    ]

    def standing(position: int) -> tuple[bool, int, int, int, int]:
        cut = cuts[position]
        cut_off = (detached[cut] & wanted).bit_count()
        return cut.kind is CutKind.FROZEN, -cut_off, cut.kind, -cut.latest, position

    queue = sorted(map(standing, range(len(cuts))))
    while queue and wanted:
        known = heapq.heappop(queue)
        best = cuts[known[-1]]
        if not (mask := detached[best] & wanted):
            continue
        if (now := standing(known[-1])) != known:
            heapq.heappush(queue, now)  # an earlier choice has taken some of its leaves
            continue
        near = (cuts[each[-1]] for each in sorted(queue[:_MAX_RIVALS]))
        rivals = [cut for cut in near if detached[cut] & mask == mask]
        yield Blame(best, mask, inferred=best.guessed and not best.recognised, rivals=rivals)
        wanted &= ~mask


@once
def blames(analysis: Analysis) -> list[Blame]:
    facts = analysis.facts
    found: dict[Cut, Blame] = {}
    for site, root, wanted in _failures(analysis):
        for rank, blame in enumerate(cover(root.detached_leaves, wanted)):
            if rank == 0 or blame.cut.kind < CutKind.DISCRETE:
                blame.failed_at = site
                found.setdefault(blame.cut, blame)

    missing = analysis.missing_grad & ~union(each.idle for each in mismatches(analysis))
    missing &= ~union(blame.leaves for blame in found.values())
    for blame in cover({cut: cut.in_loss for cut in analysis.cuts}, missing):
        found.setdefault(blame.cut, blame).leaves |= blame.leaves
        missing &= ~blame.leaves
    # A line that is blamed for taking values out of torch cuts off all the leaves behind it.
    for blame in (each for each in found.values() if each.cut.escapes):
        blame.leaves |= blame.cut.leaves & missing
        missing &= ~blame.leaves

    # A value that is off the graph cannot always be followed into compiled code.
    if facts.has_untraced_ops:
        ends = {end.id for end in dead_ends(analysis, missing)}
        cuts = (op.cut for op in analysis.ops.values() if not ends.isdisjoint(op.parents))
        last = {cut: cut.leaves for cut in cuts if cut and cut.kind is CutKind.EXPLICIT}
        for blame in cover(last, missing):
            found.setdefault(blame.cut, replace(blame, inferred=True)).leaves |= blame.leaves
            missing &= ~blame.leaves

    for blame in cover({cut: cut.in_loss for cut in analysis.cuts}, only_penalised(analysis)):
        found.setdefault(blame.cut, replace(blame, is_penalised=True)).leaves |= blame.leaves
    for blame in _begun_midway(analysis):
        found.setdefault(blame.cut, blame).leaves |= blame.leaves

    # A cut that takes the whole loss, in some of the steps.
    for step, count in analysis.incidents(StepWithoutGradients):
        detached = dict(step.detached_leaves)
        behind = union(detached.values()) & analysis.reached
        if count > 1 or count * 2 >= analysis.steps_of(behind):
            for blame in itertools.islice(cover(detached, behind), 1):
                found.setdefault(blame.cut, blame)

    # A loss with no path to any parameter came from somewhere, and these values went somewhere.
    failed = [each.site for each, _ in analysis.incidents(NoGraph) if not each.root]
    if not found and (failed or not facts.paths.had_any_path & analysis.parameters):
        escapes = {cut: cut.leaves for cut in analysis.cuts if cut.escapes}
        for blame in cover(escapes, (analysis.held or -1) if failed else missing):
            blame.inferred, blame.failed_at = True, failed[0] if failed else None
            found[blame.cut] = blame
            break
    return list(found.values())


def only_penalised(analysis: Analysis) -> LeafSet:
    """The leaves that get a gradient, and never one that depends on the data."""
    terms, facts = analysis.section(TermFacts), analysis.facts
    mask = terms.penalised & ~terms.learn_from_data & ~facts.grads.ever_assigned
    mask &= analysis.expected_to_train & analysis.reached
    # A single number may get its data as a Python float, as a Lagrange multiplier does.
    return mask if terms.learn_from_data and chain.matrices(analysis, mask) else 0


def _begun_midway(analysis: Analysis) -> Iterator[Blame]:
    """The cuts that first came into a loss after these leaves' last gradient."""
    stopped = chain.not_learning(analysis).now_missing
    streaks = [chain.gradient_of(analysis, leaf).missing_grad for leaf in analysis.leaves(stopped)]
    began = min((streak.last_whole for streak in streaks), default=0)
    # One that was there while they still learnt, as on a target, has not stopped them.
    cuts = (cut for cut in analysis.cuts if cut.kind is not CutKind.FROZEN)
    recent = {cut: cut.in_loss & ~cut.bypassed for cut in cuts if cut.first_loss > began}
    for blame in cover(recent, stopped):
        blame.since = chain.since(analysis, blame.leaves)
        yield blame


def _failures(analysis: Analysis) -> Iterator[tuple[Site | None, Op, LeafSet]]:
    """Each backward that raised for want of a path, with the leaves that it should have reached."""
    for failure, _ in analysis.incidents(NoGraph):
        if failure.root:
            behind = union(failure.root.detached_leaves.values())
            yield failure.site, failure.root, behind & analysis.held or behind
    for query, _ in analysis.incidents(NotInGraph):
        if query.root and query.subject:
            cuts = {cut for cut in query.root.detached_leaves if cut.latest > query.subject.id}
            wanted = union(query.root.detached_leaves[cut] for cut in cuts) & query.subject.leaves
            if query.subject.leaf is not None or wanted == query.subject.leaves:
                yield query.site, query.root, wanted


class Unreached(enum.Enum):
    """Why no gradient came, where no cut is to blame."""

    NEVER_CALLED = enum.auto()
    DROPPED = enum.auto()
    UNSEEN = enum.auto()
    ESTIMATOR = enum.auto()  # only a straight-through estimator takes its result
    IDLE = enum.auto()  # a member of a collection whose siblings were reached


class Unreachable(NamedTuple):
    """A part of the model that no backward reached."""

    fate: Unreached
    owner: Module | Leaf  # the largest part of the model that shares the fate
    leaves: LeafSet
    dead_end: Op | None


@once
def unreachable(analysis: Analysis) -> list[Unreachable]:
    return list(_unreachable(analysis))


def _unreachable(analysis: Analysis) -> Iterator[Unreachable]:
    facts = analysis.facts
    explained = union(each.idle for each in mismatches(analysis))
    missing = analysis.missing_grad & ~explained & ~facts.leaves.retired
    missing &= ~union(blame.leaves for blame in blames(analysis))
    used = facts.flow.used_in_forward
    groups = chain.whole_modules(analysis, missing & used)
    groups |= chain.whole_modules(analysis, missing & ~used)
    estimated = union(cut.in_loss for cut in analysis.cuts if cut.added_back)
    dropped = 0
    for owner, mask in groups.items():
        if mask & facts.paths.had_any_path:  # on the graph, and still no gradient came
            yield Unreachable(Unreached.UNSEEN, owner, mask, None)
        elif mask & estimated:
            yield Unreachable(Unreached.ESTIMATOR, owner, mask, None)
        elif mask & used or (mask & facts.flow.used and _is_loose(analysis, owner)):
            dropped |= mask
        elif isinstance(owner, Module) and _has_busy_siblings(analysis, owner):
            yield Unreachable(Unreached.IDLE, owner, mask, None)
        else:
            yield Unreachable(
                Unreached.UNSEEN if facts.has_untraced_ops else Unreached.NEVER_CALLED,
                owner,
                mask,
                None,
            )

    for end in dead_ends(analysis, dropped):
        if mask := end.leaves & dropped:
            owners = [owner for owner, own in groups.items() if own & mask]
            around = [o for o in owners if end.module and o in set(end.module.lineage())]
            yield Unreachable(Unreached.DROPPED, (around or owners)[-1], mask, end)
            dropped &= ~mask
    for owner, mask in groups.items():
        if mask & dropped:
            yield Unreachable(Unreached.DROPPED, owner, mask & dropped, None)


def dead_ends(analysis: Analysis, mask: LeafSet) -> list[Op]:
    """The values on the graph that these leaves lead to and nothing uses, the fullest first."""
    if not mask:
        return []
    ops = [op for op in analysis.ops.values() if op.leaves & mask and op.leaf is None]
    used = {parent for op in ops for parent in op.parents}
    ends = [op for op in ops if op.id not in used]
    return sorted(ends, key=lambda op: (-(op.leaves & mask).bit_count(), -op.id))


def _is_loose(analysis: Analysis, owner: Module | Leaf) -> bool:
    """Not part of a model that ran. For such a part, a use elsewhere (to log it) is no call."""
    facts = analysis.facts
    if isinstance(owner, Leaf):
        return True
    return (
        not facts.has_untraced_ops
        and not analysis.leaves_by_module[root_of(owner)] & facts.flow.used_in_forward
    )


def _has_busy_siblings(analysis: Analysis, module: Module) -> bool:
    parent = module.parent
    return bool(
        parent and parent.is_collection and analysis.leaves_by_module[parent] & analysis.reached
    )
