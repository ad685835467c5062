"""What was measured of the run as a whole, and whether anything can be concluded from it."""

from __future__ import annotations

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.chain import gradient_of, movement_of
from graphscope._analysis.loss_names import loss_name
from graphscope._analysis.mismatch import mismatches
from graphscope._analysis.naming import numbered_apart, root_of
from graphscope._facts.chain import GradientFacts, WeightFacts
from graphscope._facts.flow import LeafSet, union
from graphscope._report.report import Summary
from graphscope._report.rows import LossCurve


def trained(analysis: Analysis) -> LeafSet:
    """Without target networks, averages, unused copies and frozen parts."""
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
    mask = trained(analysis) | accused & trainable if facts.clock.backwards else trainable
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
    )


def losses(analysis: Analysis) -> tuple[LossCurve, ...]:
    """The one that lasted longest comes first."""
    facts = analysis.section(GradientFacts)
    found = [each for each in (facts.losses or facts.passes).values() if each.series.points]
    found.sort(key=lambda each: each.series.points[0][0] - each.series.points[-1][0])
    names = numbered_apart([loss_name(analysis, each.root) for each in found])
    return tuple(
        LossCurve(name, tuple(each.series.points), analysis.parameter_names(each.trains))
        for name, each in zip(names, found, strict=True)
    )


def doubt(analysis: Analysis, measured: Summary) -> str:
    """Why a run with no alarm is not clean, or "" if it is."""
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
    if analysis.section(GradientFacts).unmeasured & analysis.parameters:
        return "some gradients could not be measured"
    if measured.reached and not measured.nonzero:
        return "every gradient was zero"
    return "no weight moved" if measured.moved == 0 and measured.reached else ""
