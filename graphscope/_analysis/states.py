"""The state of each parameter at the end of the trace, and the step since which it has held."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphscope._analysis import chain
from graphscope._analysis.analysis import Analysis, once
from graphscope._facts.chain import GradientFacts
from graphscope._facts.flow import LeafSet, union
from graphscope._facts.history import Course, ParameterState
from graphscope._facts.models import ChecksumFacts
from graphscope._facts.training import Leaf


class Status(NamedTuple):
    """A state, and the first step of the unbroken run of steps in which a parameter had it."""

    state: ParameterState
    since: int


@once
def statuses(analysis: Analysis) -> dict[Leaf, Status]:
    found = {}
    for leaf in analysis.leaves(analysis.parameters):
        course = chain.course_of(analysis, leaf)
        found[leaf] = (
            _after_its_turns(analysis, leaf, course)
            if course.turns
            else _without_a_turn(analysis, leaf, course)
        )
    return found


def having(analysis: Analysis, state: ParameterState) -> LeafSet:
    return union(leaf.bit for leaf, each in statuses(analysis).items() if each.state is state)


def _after_its_turns(analysis: Analysis, leaf: Leaf, course: Course) -> Status:
    """A parameter keeps the state of its last turn, unless its next turn is overdue."""
    assert course.state is not None
    facts = analysis.facts
    # A block that is cut short may end between the turns of two optimizers.
    waited = facts.clock.iterations - course.last_turn - facts.ending.cut_short
    is_overdue = waited >= max(course.longest_wait, course.first_turn - leaf.first_step + 1)
    if is_overdue and course.state is not ParameterState.FROZEN and _is_frozen(analysis, leaf):
        return Status(ParameterState.FROZEN, max(leaf.frozen_in, course.last_turn + 1))
    is_waiting = is_overdue and leaf.bit & analysis.section(GradientFacts).awaiting_update
    if is_waiting or leaf.bit & chain.no_longer_applied(analysis):
        return Status(ParameterState.NOT_OPTIMIZED, course.last_turn + 1)
    if course.state is ParameterState.TRAINING and chain.is_undone(course.movement):
        return Status(ParameterState.NOT_MOVING, course.movement.undone.since)
    return Status(course.state, course.since)


def _without_a_turn(analysis: Analysis, leaf: Leaf, course: Course) -> Status:
    """No update that was measured had this parameter."""
    facts, gradient = analysis.facts, course.gradient
    if not leaf.bit & (facts.leaves.trainable | facts.leaves.trainable_now | analysis.reached):
        return Status(ParameterState.FROZEN, leaf.first_step)
    if facts.clock.updates and _is_frozen(analysis, leaf):
        return Status(ParameterState.FROZEN, max(leaf.frozen_in, leaf.first_step))
    if not leaf.bit & analysis.reached:
        return Status(ParameterState.NO_GRADIENT, leaf.first_step)
    since = leaf.first_gradient_in or leaf.first_step
    if not _is_applied(analysis, leaf):
        return Status(ParameterState.NOT_OPTIMIZED, since)
    if not math.isfinite(gradient.norm or 0):
        return Status(ParameterState.NON_FINITE, gradient.non_finite_since)
    if gradient.norm == 0 == gradient.peak:
        return Status(ParameterState.ZERO_GRADIENT, since)
    return Status(ParameterState.TRAINING, since)


def _is_frozen(analysis: Analysis, leaf: Leaf) -> bool:
    """A parameter that is frozen after the last step, as for an export, has missed nothing."""
    facts = analysis.facts
    return not leaf.bit & facts.leaves.trainable_now and leaf.frozen_in <= facts.clock.iterations


def _is_applied(analysis: Analysis, leaf: Leaf) -> bool:
    """Whether its gradient is put to use, as far as this block can show that."""
    facts = analysis.facts
    if leaf.bit & analysis.copies.originals:
        return bool(analysis.copies.stand_ins & facts.grads.ever_stepped or not facts.clock.updates)
    if leaf.bit & facts.grads.ever_stepped or analysis.section(ChecksumFacts).has_changed(leaf):
        return True  # by a compiled step, or by code that is no optimizer of torch's
    # A block that holds no update is judged by its gradients, unless it runs a loop without one.
    return not facts.clock.updates and not (leaf.bit & analysis.held and leaf.backwards > 1)


def is_skipped_now_and_then(analysis: Analysis, leaf: Leaf) -> bool:
    """Whether it has trained, and its present lapse is of the kind that GANs and routers have.

    A lapse is of that kind if the parameter has come back from one of about its length before, if
    it is an idle member of a list, or if it is a single step that no new cut accounts for.
    """
    idle = chain.course_of(analysis, leaf).idle
    if not idle.healthy_updates or chain.is_lasting(idle):
        return False
    if not idle.length or idle.longest or chain.is_idle_member(analysis, leaf.bit, _idle(analysis)):
        return True
    return idle.length == 1 and not any(
        cut.in_loss & ~cut.bypassed & leaf.bit and cut.first_loss > idle.last_healthy
        for cut in analysis.cuts
    )


@once
def _idle(analysis: Analysis) -> LeafSet:
    return ~having(analysis, ParameterState.TRAINING)


def unaccounted(analysis: Analysis, explained: LeafSet) -> LeafSet:
    """The parameters that were meant to train and do not, with no reason that was observed."""
    facts = analysis.facts
    if not facts.clock.full_backwards:
        return 0  # `autograd.grad` and `inputs=` say which gradients are wanted
    fine = having(analysis, ParameterState.TRAINING) | having(analysis, ParameterState.FROZEN)
    if not facts.clock.updates:
        fine |= having(analysis, ParameterState.NOT_OPTIMIZED)
    meant = analysis.expected_to_train & analysis.parameters & ~facts.leaves.retired
    if not facts.optimizers:  # the program has chosen which parameters its own update writes
        fine |= having(analysis, ParameterState.NOT_OPTIMIZED) | facts.paths.had_path
    suspects = analysis.leaves(meant & ~fine & ~explained)
    return union(leaf.bit for leaf in suspects if not is_skipped_now_and_then(analysis, leaf))
