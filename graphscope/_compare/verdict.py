"""Comparing every result of two runs, step by step, up to the first step in which one differs."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphscope._compare.pairing import History, StepPair
from graphscope._compare.result import Divergence, Phase, Result, labelled
from graphscope._compare.results import buffers, gradients, layers, outputs, updates
from graphscope._compare.side import Side
from graphscope._compare.tolerance import GROWTH, LEAST, Outcome
from graphscope._report.names import counted, listed


@dataclass
class Comparison:
    """What the results come to. The search for a line is separate, and starts at `differing`."""

    pair: StepPair  # the last step that had results
    results: list[Result] = field(default_factory=list)  # of that step
    differing: list[Result] = field(default_factory=list)  # the earliest first
    steps: int = 0
    compared: int = 0  # results, in all the steps
    distance: float = 0.0  # the largest of a result that agrees
    cells: dict[tuple[str, str], float] = field(default_factory=dict)  # of the table of distances
    doubt: str = ""
    gaps: list[str] = field(default_factory=list)


def compare_results(reference: Side, other: Side, rtol: float | None) -> Comparison:
    steps, history = min(reference.steps, other.steps), History()
    has_rest = reference.has_rest and other.has_rest and reference.steps == other.steps
    found: Comparison | None = None
    for number in range(1, steps + has_rest + 1):
        pair = StepPair(reference.step(number), other.step(number), number, history, rtol)
        pair.is_last = number == steps
        pair.is_partial = (
            reference.stepped != other.stepped
            or bool(pair.reference.losses) != bool(pair.other.losses)
            or bool(reference.failure and not pair.reference.is_updated)
            or bool(other.failure and not pair.other.is_updated)
        )
        found = found or Comparison(pair)
        found.steps = min(number, steps)
        _compare_step(found, pair)
        if found.differing:
            return found
        history.add(pair)
    assert found is not None
    found.doubt = _doubt(found, reference, other) or found.doubt
    if not found.doubt:
        _compare_lengths(found, reference, other)
    return found


def _compare_step(found: Comparison, pair: StepPair) -> None:
    sorts = (outputs, layers, gradients, updates, buffers)
    results = [*_skips(pair), *(result for sort in sorts for result in sort.results(pair))]
    results = _without_harmless(pair, results)
    for result in results:
        if result.cell:
            found.cells[result.cell] = max(found.cells.get(result.cell, 0.0), result.distance)
        if result.outcome is Outcome.AGREES and not result.is_noise:
            found.distance = max(found.distance, result.distance)
        elif result.outcome is Outcome.UNSURE and not found.doubt:
            found.doubt = (
                f"{result.name} could not be compared in step {pair.number}, because round-off "
                "could hide any difference in it, or its elements could not be paired"
            )
    if left_out := max(r.graph.left_out for s in (pair.other, pair.reference) for r in s.records):
        found.doubt = f"step {pair.number} has {left_out:,} more operations than a trace keeps"
    differing = (each for each in results if each.outcome is Outcome.DIFFERS)
    found.differing = sorted(differing, key=lambda result: (result.time, result.phase))
    found.compared += len(results)
    found.gaps += dict.fromkeys(pair.gaps)
    if results:
        found.pair, found.results = pair, results


def _skips(pair: StepPair) -> list[Result]:
    """After a skipped update, one run has gone on to another batch than the other."""
    ours, theirs = (step.records[0].skips for step in (pair.other, pair.reference))
    if len(ours) == len(theirs) or pair.is_old:
        return []
    run = "this run" if len(ours) > len(theirs) else "the reference"
    found = Divergence(
        "the update",
        f"The GradScaler of {run} skipped {counted(abs(len(ours) - len(theirs)), 'update')} "
        "because the gradients overflowed, so the runs apply their updates to different batches.",
        "give the GradScaler an init_scale that is low enough for the first steps",
        labelled(next(iter(ours), None), "skipped here"),
        next(iter(theirs), None),
    )
    return [Result.of(found, Phase.WEIGHTS, 0, "the update")]


def _without_harmless(pair: StepPair, results: list[Result]) -> list[Result]:
    """Drop the differences that were measured to make no difference to the step.

    A weight's gradient is proportional to its layer's input. So if that gradient and all other
    results agree, the input differs only where it has no effect, as in the padding.
    """
    differing = [each for each in results if each.outcome is Outcome.DIFFERS]
    measured = {
        name: each.distance
        for each in results
        if each.phase is Phase.BACKWARD and each.outcome is Outcome.AGREES
        for name in each.weights
    }

    def is_harmless(result: Result) -> bool:
        if result.phase is Phase.LOSS:  # it is scaled, and its gradients are scaled back afterwards
            weights = ((node, twin) for node, twin in pair.twin_weights() if node.name in measured)
            return not all(pair.agrees_after_backward(node, twin) for node, twin in weights)
        distances = [measured[name] for name in result.weights if name in measured]
        if result.phase is not Phase.FORWARD or not distances:
            return False
        return result.is_padded or max(distances) <= min(GROWTH * LEAST, result.distance / GROWTH)

    if not differing or not all(map(is_harmless, differing)):
        return results
    names = listed(each.name for each in differing)
    pair.gaps.append(f"The runs differ in {names}, but the gradients that they apply agree.")
    return [each for each in results if each.outcome is not Outcome.DIFFERS]


def _doubt(found: Comparison, reference: Side, other: Side) -> str:
    for side in (reference, other):
        if side.failure:
            return f"the runs agree until {side.name} {side.failure}"
    if reference.stepped != other.stepped:
        return "only one of the runs has an update"
    if found.pair.is_partial:
        return "only one of the runs has a loss"
    if not any(result.phase > Phase.WEIGHTS for result in found.results):
        return "the runs have no result that could be compared"
    return ""


def _compare_lengths(found: Comparison, reference: Side, other: Side) -> None:
    """The steps that both runs have a record of agree. Neither run may have more."""
    shorter, longer = sorted((reference, other), key=lambda side: (side.steps, side.steps_run))
    has_ended = shorter.record and not shorter.record.was_stopped
    if has_ended and shorter.steps_run < longer.steps_run:
        stepped = [group.stepped for group in found.pair.other.records[0].groups]
        ending = Divergence(
            "the number of steps",
            f"{shorter.name.capitalize()} ends after {counted(shorter.steps_run, 'step')}, "
            f"and {longer.name} goes on.",
            "run both for as many steps",
            labelled(next(reversed(stepped), None), "this run's update"),
        )
        found.differing = [Result.of(ending, Phase.WEIGHTS, 0, "")]
    elif shorter.steps < longer.steps:
        found.doubt = (
            f"the runs agree in {counted(shorter.steps, 'step')}, but {longer.name} has a record "
            f"of {longer.steps:,}: give both the same number of steps"
        )
    elif (most := max(shorter.steps_run, longer.steps_run)) > found.steps:
        found.gaps.append(
            f"Only the first {found.steps} of {most:,} steps were compared, because a trace keeps "
            "no more unless it is given a number of steps."
        )
    if reference.has_rest != other.has_rest:
        rest = (reference if reference.has_rest else other).step(found.steps + 1)
        found.gaps += [layers.ONE_SIDED] * bool(rest.predictions)
