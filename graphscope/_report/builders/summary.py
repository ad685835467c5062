"""What was measured of the run as a whole, what could not be seen, and whether that is enough."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterator

from graphscope._analysis import states
from graphscope._analysis.analysis import Analysis
from graphscope._analysis.chain import MANY, course_of, gradient_of, movement_of
from graphscope._analysis.loss_names import loss_name
from graphscope._analysis.mismatch import mismatches
from graphscope._analysis.naming import numbered_apart, root_of
from graphscope._facts.chain import GradientFacts, WeightFacts
from graphscope._facts.flow import LeafSet, Module, union
from graphscope._facts.gaps import TRANSFORMED, UNSEEN_NODES, CompiledRegion
from graphscope._facts.history import MAX_POINTS, ParameterState, thinned
from graphscope._facts.models import ChecksumFacts
from graphscope._report.claims import locate
from graphscope._report.names import counted, listed, numbered
from graphscope._report.report import HistoryRow, LossCurve, Rank, Replica, Summary
from graphscope._source import files


def _trained(analysis: Analysis) -> LeafSet:
    """The parameters without target networks, averages, unused copies and frozen parts."""
    facts = analysis.facts
    mask = analysis.expected_to_train & analysis.parameters
    stepped = facts.grads.ever_stepped & analysis.parameters
    if facts.optimizers and mask:
        return mask | stepped
    learning = stepped or analysis.reached
    roots = {root_of(leaf.module) for leaf in analysis.leaves(mask & learning) if leaf.module}
    idle = (
        leaf for leaf in analysis.leaves(mask) if leaf.module and root_of(leaf.module) not in roots
    )
    return stepped | (mask & ~union(leaf.bit for leaf in idle) if learning else mask)


def summary(analysis: Analysis, accused: LeafSet, noted: LeafSet) -> Summary:
    """A leaf that an alarm names counts as trained, whatever else is known of it."""
    facts = analysis.facts
    trainable = (facts.leaves.trainable | facts.leaves.trainable_now) & analysis.parameters
    mask = _trained(analysis) | accused & trainable if facts.clock.backwards else trainable
    stand_ins = analysis.copies.stand_ins
    # What an optimizer holds in place of the model's parameters would count them twice.
    stand_ins_or_old = stand_ins | union(
        each.idle for each in mismatches(analysis) if each.idle_are_old
    )
    mask, trainable = mask & ~stand_ins_or_old, trainable & ~stand_ins_or_old
    leaves = analysis.leaves(mask)
    reached = [leaf for leaf in leaves if leaf.bit & analysis.reached]
    flowing = [each for each in reached if (g := gradient_of(analysis, each)).peak or g.norm != 0]
    moved = [leaf for leaf in flowing if movement_of(analysis, leaf).moved]
    measured = any(movement_of(analysis, leaf).step is not None for leaf in leaves)
    if updated := [
        movement_of(analysis, leaf) for leaf in analysis.leaves(stand_ins & analysis.held)
    ]:
        measured = not any(each.moved for each in updated)  # which of their parts moved is unknown
    rated = [each for leaf in leaves if (each := movement_of(analysis, leaf)).rate is not None]
    whole = union(leaf.bit for leaf in (moved if measured else flowing))
    training = analysis.leaves(mask & states.having(analysis, ParameterState.TRAINING))
    courses = [course_of(analysis, leaf) for leaf in training]
    return Summary(
        trained=len(leaves),
        reached=len(reached),
        nonzero=len(flowing),
        moved=len(moved) if measured else None,
        noted=(mask & ~whole & noted).bit_count(),
        frozen=(analysis.parameters & ~trainable & ~mask & ~stand_ins_or_old).bit_count(),
        apart=(trainable & ~mask).bit_count(),
        peak_lr=max((each.peak_rate for each in rated), default=None),
        set_lr=analysis.section(WeightFacts).initial_rate,
        warming_up=any(
            each.earlier_rate is not None and (each.rate or 0) > each.earlier_rate for each in rated
        ),
        training=len(training),
        lapsed=sum(each.turns - each.idle.healthy_updates >= MANY for each in courses),
        duplicates=analysis.parameter_names(stand_ins_or_old & analysis.parameters),
        failed_backwards=facts.clock.failed_backwards,
        clipped_steps=facts.history.clipped_steps,
    )


def history(analysis: Analysis) -> Iterator[HistoryRow]:
    for step in analysis.facts.history.steps():
        yield HistoryRow(
            step.number, step.loss, step.rate, step.grad_norm, step.clipped_norm, step.is_spike
        )


def losses(analysis: Analysis) -> tuple[LossCurve, ...]:
    """The one that lasted longest comes first."""
    facts, steps = analysis.section(GradientFacts), analysis.facts.history.steps()
    shown = {step.number for step in analysis.facts.history.points()}
    points = {}
    for curve in (facts.losses or facts.passes).values():
        # A loss whose turn comes now and then, as a generator's does, may miss all the shown steps.
        if own := {step.number: step.losses[curve] for step in steps if curve in step.losses}:
            numbers = thinned(list(own), MAX_POINTS, shown)
            numbers = numbers if 2 * len(numbers) > min(len(own), len(shown)) else _spaced(own)
            points[curve] = tuple((number, own[number]) for number in numbers)
    found = sorted(points, key=lambda curve: points[curve][0][0] - points[curve][-1][0])
    names = numbered_apart([loss_name(analysis, each.root) for each in found])
    return tuple(
        LossCurve(name, points[each], analysis.parameter_names(each.trains))
        for name, each in zip(names, found, strict=True)
    )


def _spaced(steps: Collection[int]) -> list[int]:
    return sorted({*list(steps)[:: math.ceil(len(steps) / MAX_POINTS)], max(steps)})


def rank(analysis: Analysis) -> Rank | None:
    facts = analysis.facts
    if facts.ending.rank is None:
        return None
    leaves = analysis.leaves(analysis.parameters)
    passes = {analysis.names.leaf(leaf.index): leaf.backwards for leaf in leaves}
    return Rank(*facts.ending.rank, analysis.allows_unused, passes, tuple(_replicas(analysis)))


def is_sharded(analysis: Analysis) -> bool:
    facts = analysis.facts
    has_shards = facts.leaves.shards or facts.leaves.flat
    return bool(has_shards and facts.ending.rank and facts.ending.rank[1] > 1)


def _replicas(analysis: Analysis) -> Iterator[Replica]:
    sums = analysis.section(ChecksumFacts)
    for model, wrapper in sums.replicated.items():
        stepped = analysis.leaves_by_module.get(model, 0) & analysis.facts.grads.ever_stepped
        checksums = {
            analysis.names.leaf(leaf.index): checksum
            for leaf in analysis.leaves(stepped)
            if leaf.module and (checksum := sums.last.get(leaf.module, {}).get(leaf.name))
        }
        called = locate(model.called.own, "the model is called here") if model.called else None
        yield Replica(checksums, called, is_bypassed=bool(called) and not wrapper.called)


def doubt(analysis: Analysis, measured: Summary, explained: LeafSet) -> str:
    """Why a run with no alarm is not clean, or "" if it is. Checks account for `explained`."""
    facts = analysis.facts
    ending, clock = facts.ending, facts.clock
    if ending.interrupted:
        return "the block was interrupted"
    if ending.error:
        return f"the block ended with {ending.error}"
    if clock.failed_backwards:
        return "a backward raised, for a reason that was not found"
    if not clock.backwards and not facts.grads.ever_assigned:
        return "no backward ran in the block"
    if clock.skipped and not clock.updates:
        return "the GradScaler skipped every update"
    if facts.history.unmeasured & analysis.parameters:
        return "some gradients could not be measured"
    if measured.reached and not measured.nonzero:
        return "every gradient was zero"
    if measured.moved == 0 and measured.reached:
        return "no weight moved"
    if idle := states.unaccounted(analysis, explained):
        since = min(states.statuses(analysis)[leaf].since for leaf in analysis.leaves(idle))
        return (
            f"{counted(idle.bit_count(), 'parameter')} did not train from step {since:,} on, "
            "and the trace does not show whether that is meant"
        )
    training = analysis.leaves(states.having(analysis, ParameterState.TRAINING))
    movements = [movement_of(analysis, leaf) for leaf in training]
    if unsure := sum(not (each.moved or each.is_sure) for each in movements):
        return f"the sampled elements of {counted(unsure, 'parameter')} did not move"
    return ""


def unseen(analysis: Analysis) -> Iterator[str]:
    facts = analysis.facts
    if not facts.clock.backwards and not facts.grads.ever_assigned:
        yield f"No backward ran in the block, so no gradient was checked. {_why_none(analysis)}"
    if unmeasured := analysis.parameter_names(facts.history.unmeasured):
        yield (
            f"The gradient of {numbered(unmeasured)} could not be measured: it is of a tensor "
            "subclass, or the device had no memory left. It may be zero, or not finite."
        )
    if facts.clock.unrecorded:
        yield (
            f"The operations of {facts.clock.unrecorded:,} of the {facts.clock.updates:,} updates, "
            "which every= left out. Their losses, gradients and weights were measured."
        )

    yield from _outdated(analysis)
    gaps = list(facts.gaps)
    yield from (gap.sentence for gap in gaps if gap.sentence and gap is not UNSEEN_NODES)
    wrapped = [
        module for module in analysis.leaves_by_module if module.compiled and not facts.ending.eager
    ]
    compiled = _regions(analysis, wrapped)
    sites = [gap.site for gap in gaps if isinstance(gap, CompiledRegion) and gap.site]
    if sites and not compiled:
        lines = sorted({str(locate(site.place)) for site in sites})
        compiled = f"the code whose result is used at {', '.join(lines[:3])}"
    if compiled:
        yield (
            f"torch.compile ran {compiled}, where cuts and writes cannot "
            "be seen. To look inside, pass eager=True or --eager."
        )
    scripted = _regions(
        analysis, [module for module in analysis.leaves_by_module if module.scripted]
    )
    if scripted:
        yield (
            f"TorchScript ran {scripted}, where cuts and writes cannot be seen. "
            "To look inside, run it eagerly: set PYTORCH_JIT=0."
        )
    if UNSEEN_NODES in gaps and not (compiled or scripted or TRANSFORMED in gaps):
        yield UNSEEN_NODES.sentence


def _outdated(analysis: Analysis) -> Iterator[str]:
    """Code that has changed since the program took it in."""
    for file in files.edited():
        yield (
            f"{os.path.basename(file)} was edited after it was loaded. Its line numbers are those "
            "of the code that ran, and its source is not shown: reload it, and trace again."
        )
    ran = (module for module in analysis.leaves_by_module if module.called and module.newer_class)
    for newer, module in {module.newer_class: module for module in ran}.items():
        cell = files.cell_name(newer.file) if newer else None
        where = f" in {cell.removeprefix('Cell ')}" if cell else ""
        yield (
            f"{analysis.names.module(module)} is older than the definition of its class{where}, "
            "and still runs the old code: build it again, and then its optimizer."
        )


def _why_none(analysis: Analysis) -> str:
    ending = analysis.facts.ending
    if ending.cut_short:
        return f"An {'interrupt' if ending.interrupted else 'exception'} ended it first."
    if ending.started_processes:
        return (
            "It started other processes, which a trace does not follow: "
            "trace inside them, or use `graphscope run`, which does."
        )
    return "Put loss.backward() inside it, with the forward pass."


def _regions(analysis: Analysis, modules: list[Module]) -> str:
    ran = [m for m in modules if analysis.leaves_by_module[root_of(m)] & analysis.parameters]
    outermost = [m for m in ran if not any(up in ran for up in list(m.lineage())[1:])]
    return listed(map(analysis.names.module, outermost))
