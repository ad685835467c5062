"""Leaves that get gradients and no update, and what kept them out of their optimizer."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._analysis import chain, naming
from graphscope._analysis.analysis import Analysis, once
from graphscope._analysis.naming import definition, lineage, root_of
from graphscope._facts.flow import LeafSet, Module, union
from graphscope._facts.graph import walk
from graphscope._facts.incidents import WorkingCopiesHeld
from graphscope._facts.models import ChecksumFacts
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf, Optimizer, StepFacts
from graphscope._source import lookup


class MismatchKind(enum.Enum):
    """What kept an optimizer from holding the leaves that get gradients."""

    COPY = enum.auto()
    REPLACED = enum.auto()
    UNREGISTERED = enum.auto()
    BUILT_IN_FORWARD = enum.auto()
    ADDED_LATE = enum.auto()
    THAWED_LATE = enum.auto()
    OTHER_TENSORS = enum.auto()
    OUTDATED = enum.auto()  # it holds tensors of the same shapes, which no model has any more
    WORKING_COPIES = enum.auto()  # it holds what a wrapper puts in only for forward and backward
    TWIN = enum.auto()  # it holds an idle part of the same build
    CROSSED = enum.auto()  # it steps after another optimizer's backward
    REBUILT = enum.auto()  # the same line has built it again, without them
    OVERLOOKED = enum.auto()  # it holds all the layers around them
    LEFT_OUT = enum.auto()  # nothing shows that this is a slip


class Mismatch(NamedTuple):
    """Leaves that share a reason, and the line that gave it."""

    why: MismatchKind
    site: Site | None
    unheld: LeafSet
    idle: LeafSet  # what the optimizer holds in their place
    optimizer: Optimizer

    @property
    def idle_are_old(self) -> bool:
        """Whether `idle` are earlier versions or copies of `unheld`, and no part of the model."""
        return self.why in (MismatchKind.OUTDATED, MismatchKind.REPLACED)


def idle_in_optimizers(analysis: Analysis) -> LeafSet:
    """The leaves that get no gradient because the model uses other tensors in their place."""
    return union(each.idle for each in mismatches(analysis))


def wrongly_unheld(analysis: Analysis) -> LeafSet:
    """The leaves that an optimizer lacks by mistake, and not because the program left them out."""
    slips = (each for each in mismatches(analysis) if each.why is not MismatchKind.LEFT_OUT)
    return union(each.unheld for each in slips)


@once
def mismatches(analysis: Analysis) -> list[Mismatch]:
    return [
        *_working_copies(analysis),
        *_unheld(analysis),
        *_crossed(analysis),
        *_rebuilt(analysis),
        *_never_copied_back(analysis),
    ]


def _working_copies(analysis: Analysis) -> Iterator[Mismatch]:
    for held, _ in analysis.incidents(WorkingCopiesHeld):
        optimizer, leaves = held.optimizer, held.copies | held.originals
        yield Mismatch(MismatchKind.WORKING_COPIES, built_at(optimizer), leaves, 0, optimizer)


def _unheld(analysis: Analysis) -> Iterator[Mismatch]:
    facts = analysis.facts
    active = sorted((o for o in facts.optimizers if o.active), key=lambda o: -o.steps)
    if not active:
        return
    with_grad = facts.paths.got_gradient & ~analysis.held & ~facts.grads.ever_stepped
    abandoned = _abandoned(analysis, with_grad & analysis.parameters)
    ever_used = analysis.reached | facts.flow.used | facts.flow.used_in_forward
    unused = analysis.held & ~ever_used | abandoned
    groups: defaultdict[tuple[MismatchKind, Site | None, Optimizer], list[Leaf]] = defaultdict(list)
    for leaf in analysis.leaves(with_grad & analysis.parameters):
        family = analysis.leaves_in(leaf.module and root_of(leaf.module))
        kin = family | _counterpart(analysis, leaf)
        optimizer = next((o for o in active if o.held & kin), active[0])
        if verdict := _explain(analysis, leaf, optimizer, family, unused):
            groups[*verdict, optimizer].append(leaf)

    explained = left_out = 0
    for (why, site, optimizer), leaves in groups.items():
        mask = union(leaf.bit for leaf in leaves)
        if why is MismatchKind.LEFT_OUT:
            left_out |= mask
            continue
        originals = union(_counterpart(analysis, leaf) for leaf in leaves)
        idle = originals & analysis.held & (~analysis.reached | abandoned)
        explained |= mask | idle
        yield Mismatch(why, site, mask, idle, optimizer)

    others = with_grad & analysis.parameters & ~explained
    for optimizer in active:
        idle = optimizer.held & unused & ~explained
        orphans = union(each.bit for each in analysis.leaves(idle) if _is_orphan(analysis, each))
        site, frozen = built_at(optimizer), ~facts.leaves.trainable
        if optimizer.steps and (successors := _successors(analysis, orphans, others & ~left_out)):
            yield Mismatch(MismatchKind.OUTDATED, site, successors, orphans, optimizer)
            others &= ~successors
        elif others and optimizer.steps and optimizer.held & (idle | frozen) == optimizer.held:
            yield Mismatch(MismatchKind.OTHER_TENSORS, site, others, idle, optimizer)
            others = left_out = 0
        elif others and optimizer.steps and (twins := _twins(analysis, optimizer, others)):
            yield Mismatch(MismatchKind.TWIN, site, *twins, optimizer)
            others, left_out = others & ~twins[0], left_out & ~twins[0]
        elif orphans and others & left_out:  # replaced before the block, unseen
            first = analysis.leaves(others & left_out)[0]
            site = definition(first.module or first)[0] or optimizer.stepped_at
            yield Mismatch(MismatchKind.REPLACED, site, others & left_out, orphans, optimizer)
            left_out = 0
    if left_out:
        is_overlooked = _are_overlooked(analysis, left_out)
        why = MismatchKind.OVERLOOKED if is_overlooked else MismatchKind.LEFT_OUT
        yield Mismatch(why, built_at(active[0]), left_out, 0, active[0])


def _abandoned(analysis: Analysis, unheld: LeafSet) -> LeafSet:
    """The held leaves whose gradients ended in the step in which those of an unheld leaf began."""
    beginnings = {leaf.first_gradient_in for leaf in analysis.leaves(unheld)}
    mask = 0
    for leaf in analysis.leaves(analysis.held & analysis.reached if unheld else 0):
        streak = chain.gradient_of(analysis, leaf).missing_grad
        if streak.length and leaf.last_step < streak.since and streak.since in beginnings:
            mask |= leaf.bit
    return mask


def built_at(optimizer: Optimizer) -> Site | None:
    """The line that built an optimizer. If that ran before the block, its variable shows it."""
    return (
        optimizer.created
        or naming.assignment(optimizer.name, optimizer.named_in)
        or optimizer.stepped_at
    )


def _successors(analysis: Analysis, orphans: LeafSet, unheld: LeafSet) -> LeafSet:
    """The whole models among the unheld leaves that have exactly the orphans' shapes."""
    shapes = Counter(tuple(leaf.shape) for leaf in analysis.leaves(orphans))
    found = 0
    for own in chain.whole_modules(analysis, unheld).values() if orphans else ():
        theirs = Counter(tuple(leaf.shape) for leaf in analysis.leaves(own))
        if theirs <= shapes:
            shapes -= theirs
            found |= own
    return 0 if shapes else found


def _are_overlooked(analysis: Analysis, left_out: LeafSet) -> bool:
    """Whether each of these leaves is a bare `nn.Parameter` beside layers that are optimized.

    Fine-tuning leaves out whole layers, whereas a search by layer type misses such a parameter.
    """

    def is_bare(leaf: Leaf) -> bool:
        around = analysis.leaves_in(leaf.module)
        others = around & analysis.reached & ~left_out
        own = union(1 << index for index in leaf.module.slots.values()) if leaf.module else 0
        return bool(others & ~own) and not around & left_out & ~own

    return all(map(is_bare, analysis.leaves(left_out))) and bool(analysis.facts.clock.updates)


def _twins(
    analysis: Analysis, optimizer: Optimizer, unheld: LeafSet
) -> tuple[LeafSet, LeafSet] | None:
    """A part that gets gradients and is not held, and one like it that is held and gets none."""

    def builds(mask: LeafSet) -> dict[object, LeafSet]:
        return {
            (part.class_name, *(tuple(leaf.shape) for leaf in analysis.leaves(own))): own
            for part, own in chain.whole_modules(analysis, mask).items()
            if isinstance(part, Module)
        }

    idle = builds(optimizer.held & ~analysis.reached)
    with_grad = builds(unheld) if idle else {}
    return next(((with_grad[build], idle[build]) for build in with_grad if build in idle), None)


def _crossed(analysis: Analysis) -> Iterator[Mismatch]:
    facts, steps = analysis.facts, analysis.section(StepFacts)
    empty = [each for each in facts.optimizers if 0 < each.steps == steps.empty[each]]
    if facts.has_unknown_order or steps.early.issuperset(empty):  # all step before their backward
        return
    theirs = union(each.held for each in empty)
    crossed = [o for o in empty if steps.beside.get(o, 0) & theirs and o.held & analysis.reached]
    if crossed:
        first, mask = crossed[0], union(each.held for each in crossed) & analysis.reached
        yield Mismatch(MismatchKind.CROSSED, built_at(first), mask, 0, first)


def _rebuilt(analysis: Analysis) -> Iterator[Mismatch]:
    latest = {each.created: each for each in analysis.facts.optimizers if each.created}
    dropped: defaultdict[Optimizer, LeafSet] = defaultdict(int)
    for leaf in analysis.leaves(chain.no_longer_applied(analysis)):
        earlier = analysis.holder(leaf)
        later = latest.get(earlier.created) if earlier and earlier.created else None
        if not (earlier and later and later.made > earlier.last_step):
            continue
        # The same line may have built the optimizer of the next model, once this one was done.
        roots = (root for graph in analysis.graphs for root in graph.roots if root.id > later.made)
        if later.held & earlier.held or any(root.leaves & leaf.bit for root in roots):
            dropped[later] |= leaf.bit
    for later, mask in dropped.items():
        yield Mismatch(MismatchKind.REBUILT, later.created, mask, 0, later)


def _never_copied_back(analysis: Analysis) -> Iterator[Mismatch]:
    """Find an optimizer that trains clones, whose values are never copied back to the model."""
    facts, sums = analysis.facts, analysis.section(ChecksumFacts)
    for optimizer in facts.optimizers:
        clones = optimizer.held & facts.grads.ever_assigned & ~facts.flow.used
        if clones != optimizer.held or optimizer.steps < chain.MANY:
            continue
        still = union(
            leaf.bit
            for leaf in analysis.leaves(facts.paths.got_gradient & ~facts.grads.held)
            if leaf.module in sums.last and sums.last[leaf.module] == sums.first[leaf.module]
            if leaf.overwritten <= optimizer.made
        )
        if originals := _successors(analysis, clones, still):
            yield Mismatch(MismatchKind.OUTDATED, built_at(optimizer), originals, clones, optimizer)


def _counterpart(analysis: Analysis, leaf: Leaf) -> LeafSet:
    """The leaf that this one replaced, and those that it is a copy of, or a copy of a copy of."""

    def original(index: int) -> list[int]:
        source = analysis.facts.leaves.all[index].copy_of
        return [] if source is None else [source]

    replaced = [] if leaf.replaces is None else [leaf.replaces]
    return union(1 << index for index in (*walk(original(leaf.index), original), *replaced))


def _is_orphan(analysis: Analysis, leaf: Leaf) -> bool:
    """Whether no known module has this leaf, as with a clone or an old model's parameter."""
    return (
        leaf.module is None and not (leaf.is_parameter and leaf.name) and not analysis.ran_compiled
    )


def _explain(
    analysis: Analysis, leaf: Leaf, optimizer: Optimizer, family: LeafSet, unused: LeafSet
) -> tuple[MismatchKind, Site | None] | None:
    facts = analysis.facts
    made = leaf.defined.plain if leaf.defined else None
    if leaf.replaces is not None and (analysis.held & facts.leaves.retired) >> leaf.replaces & 1:
        return MismatchKind.REPLACED, made
    if leaf.copy_of is not None:
        is_in_place = unused & _counterpart(analysis, leaf) and optimizer.steps
        return (MismatchKind.COPY, made) if is_in_place else None
    if leaf.module is None or (leaf.bit & facts.grads.ever_read and not leaf.is_parameter):
        return None
    trains_a_model = any(each.is_parameter for each in analysis.leaves(optimizer.held))
    if trains_a_model and (hidden := _hiding_place(leaf)):
        holder, attribute = hidden
        written = lookup.attribute_definition(holder.classes, attribute.partition("[")[0])
        if written is None:
            return MismatchKind.UNREGISTERED, made
        (place, installed), used = written, made or optimizer.stepped_at
        caller = used.own if installed and used else None
        return MismatchKind.UNREGISTERED, Site(place, None, caller)
    if leaf.made_in_forward and trains_a_model:
        return MismatchKind.BUILT_IN_FORWARD, made
    if not family & analysis.held:
        return None
    if leaf.made > optimizer.made:
        return MismatchKind.ADDED_LATE, made
    if leaf.thawed and leaf.thawed[0] > optimizer.made:
        return MismatchKind.THAWED_LATE, leaf.thawed[1] and leaf.thawed[1].plain
    return MismatchKind.LEFT_OUT, None


def _hiding_place(leaf: Leaf) -> tuple[Module, str] | None:
    """The module that holds this leaf where `parameters()` does not look, and under which name."""
    if leaf.module and leaf.in_plain_container:
        return leaf.module, leaf.name
    for module in lineage(leaf.module):
        if module.in_plain_container and module.parent:
            return module.parent, module.name
    return None
