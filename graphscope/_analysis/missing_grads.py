"""Which cuts of the graph keep leaves from getting a gradient."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from graphscope._analysis import chain
from graphscope._analysis.analysis import Analysis, once
from graphscope._analysis.mismatch import idle_in_optimizers
from graphscope._facts.flow import Cut, CutKind, LeafSet, Op, Reentry, union
from graphscope._facts.incidents import NoGraph, NotInGraph, StepWithoutGradients
from graphscope._facts.losses import TermFacts
from graphscope._facts.places import Site

_MAX_RIVALS = 15  # how many of the next best cuts are considered as further causes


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
    """Greedy set cover: choose cuts until each of the wanted leaves is behind one.

    The cut with most of those leaves behind it comes first, because a deliberate cut, such as that
    of a carried state, tends to lie upstream of the slip. Among equals the most explicit cut wins,
    and then the one nearest to the loss.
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
        is_inferred = best.reentry is Reentry.INFERRED_FROM_SOURCE
        yield Blame(best, mask, inferred=is_inferred, rivals=rivals)
        wanted &= ~mask


@once
def blames(analysis: Analysis) -> list[Blame]:
    """The cuts that keep gradients from parameters, those with the strongest evidence first."""
    found: dict[Cut, Blame] = {}

    def add(new: Iterable[Blame]) -> None:
        for blame in new:
            found.setdefault(blame.cut, blame).leaves |= blame.leaves

    def unexplained(mask: LeafSet) -> LeafSet:
        return mask & ~union(blame.leaves for blame in found.values())

    missing = analysis.missing_grad & ~idle_in_optimizers(analysis)
    add(_that_made_backward_raise(analysis))
    add(_upstream_of_a_loss(analysis, unexplained(missing)))
    add(_with_the_rest_behind_them(list(found.values()), unexplained(missing)))
    add(_before_compiled_code(analysis, unexplained(missing)))
    add(_that_leave_only_a_penalty(analysis))
    add(_begun_midway(analysis))
    add(_before_a_crash(analysis, unexplained(analysis.none_grad_crashed)))
    add(blame for blame in _of_the_whole_loss(analysis) if blame.cut not in found)
    if not found:
        add(_that_left_torch(analysis, missing))
    return list(found.values())


def cut_off(analysis: Analysis) -> LeafSet:
    """The leaves whose missing gradient a cut accounts for."""
    return union(blame.leaves for blame in blames(analysis))


def _that_made_backward_raise(analysis: Analysis) -> Iterator[Blame]:
    for site, root, wanted in _failures(analysis):
        for rank, blame in enumerate(cover(root.detached_leaves, wanted)):
            if rank == 0 or blame.cut.kind < CutKind.DISCRETE:
                yield replace(blame, failed_at=site)


def _upstream_of_a_loss(analysis: Analysis, wanted: LeafSet) -> Iterator[Blame]:
    """The ordinary case: the value that was cut off went on into a loss."""
    return cover({cut: cut.in_loss for cut in analysis.cuts}, wanted)


def _with_the_rest_behind_them(blamed: list[Blame], missing: LeafSet) -> Iterator[Blame]:
    """A line that is blamed for taking values out of torch cuts off all the leaves behind it."""
    for cut in (blame.cut for blame in blamed if blame.cut.escapes):
        yield Blame(cut, cut.leaves & missing)
        missing &= ~cut.leaves


def _before_compiled_code(analysis: Analysis, missing: LeafSet) -> Iterator[Blame]:
    """A value that is off the graph cannot always be followed into compiled code."""
    if analysis.facts.has_untraced_ops:
        ends = {end.id for end in dead_ends(analysis, missing)}
        cuts = (op.cut for op in analysis.ops.values() if not ends.isdisjoint(op.parents))
        last = {cut: cut.leaves for cut in cuts if cut and cut.kind is CutKind.EXPLICIT}
        yield from (replace(blame, inferred=True) for blame in cover(last, missing))


def _that_leave_only_a_penalty(analysis: Analysis) -> Iterator[Blame]:
    for blame in _upstream_of_a_loss(analysis, only_penalised(analysis)):
        yield replace(blame, is_penalised=True)
    for mask, step, time in now_only_penalised(analysis):
        new = (cut for cut in analysis.cuts if cut.first_loss > time)
        for blame in cover({c: c.in_loss for c in new if c.kind is not CutKind.FROZEN}, mask):
            yield replace(blame, is_penalised=True, since=step)


def _before_a_crash(analysis: Analysis, wanted: LeafSet) -> Iterator[Blame]:
    """The cuts of the last loss, if the program then failed for want of these leaves' gradients.

    DistributedDataParallel raises in the very next step, so such a cut never gets to last.
    """
    graph = analysis.facts.latest_graph
    if graph and graph.roots:
        latest = (cut for cut in analysis.cuts if cut.last_loss > graph.roots[-1].id)
        cuts = {cut: cut.in_loss for cut in latest if cut.kind is not CutKind.FROZEN}
        for blame in cover(cuts, wanted & ~analysis.facts.paths.last_filled):
            yield replace(blame, since=graph.step if blame.leaves & analysis.reached else None)


def _of_the_whole_loss(analysis: Analysis) -> Iterator[Blame]:
    """The cuts that leave some of the steps with no gradient at all."""
    for step, count in analysis.incidents(StepWithoutGradients):
        detached = dict(step.detached_leaves)
        behind = union(detached.values()) & analysis.reached
        if count > 1 or count * 2 >= analysis.steps_of(behind):
            yield from itertools.islice(cover(detached, behind), 1)


def _that_left_torch(analysis: Analysis, missing: LeafSet) -> Iterator[Blame]:
    """If a loss has no path to any parameter, guess that a value which left torch went into it."""
    failed = [each.site for each, _ in analysis.incidents(NoGraph) if not each.root]
    if failed or not analysis.facts.paths.had_any_path & analysis.parameters:
        escapes = {cut: cut.leaves for cut in analysis.cuts if cut.escapes}
        wanted = (analysis.held or -1) if failed else missing
        for blame in itertools.islice(cover(escapes, wanted), 1):
            yield replace(blame, inferred=True, failed_at=failed[0] if failed else None)


def only_penalised(analysis: Analysis) -> LeafSet:
    """The leaves that get a gradient, and never one that depends on the data."""
    terms, facts = analysis.section(TermFacts), analysis.facts
    mask = terms.penalised & ~terms.learn_from_data & ~facts.grads.ever_assigned
    mask &= analysis.expected_to_train & analysis.reached
    # A single number may get its data as a Python float, as a Lagrange multiplier does.
    return mask if terms.learn_from_data and chain.matrices(analysis, mask) else 0


def now_only_penalised(analysis: Analysis) -> Iterator[tuple[LeafSet, int, int]]:
    """The leaves that used to learn from the data, with the step and time at which that ended."""
    terms = analysis.section(TermFacts)
    trained = terms.learn_from_data & analysis.expected_to_train
    if not trained & ~union(list(terms.without_data.values())):
        return  # no data is used any more, as in a last phase that only regularises
    for (step, time), lapsed in list(terms.without_data.items()):
        leaves = analysis.leaves(lapsed & trained & ~analysis.facts.grads.ever_assigned)
        mask = union(leaf.bit for leaf in leaves if leaf.last_step - step + 1 >= chain.MANY)
        if chain.matrices(analysis, mask):
            yield mask, step, time


def _begun_midway(analysis: Analysis) -> Iterator[Blame]:
    """The cuts that first came into a loss after these leaves' last gradient."""
    stopped = chain.not_learning(analysis).now_missing
    streaks = [chain.gradient_of(analysis, leaf).missing_grad for leaf in analysis.leaves(stopped)]
    began = min((streak.last_healthy for streak in streaks), default=0)
    # A cut that was there while they still trained, such as a target's, did not stop them.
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


def dead_ends(analysis: Analysis, mask: LeafSet) -> list[Op]:
    """The values on the graph that these leaves lead to and nothing uses, the fullest first."""
    if not mask:
        return []
    ops = [op for op in analysis.ops.values() if op.leaves & mask and op.leaf is None]
    used = {parent for op in ops for parent in op.parents}
    ends = [op for op in ops if op.id not in used]
    return sorted(ends, key=lambda op: (-(op.leaves & mask).bit_count(), -op.id))
