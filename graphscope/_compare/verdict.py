"""Comparing every result of two runs, step by step, up to the first step in which one differs."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphscope._compare import backward, gradients, outputs, updates
from graphscope._compare.pairing import History, StepPair
from graphscope._compare.result import Divergence, Phase, Result, labelled
from graphscope._compare.run import Run
from graphscope._compare.tolerance import GROWTH, LEAST, Outcome
from graphscope._compare.wording import listed
from graphscope._facts.stats import UNRELATED
from graphscope._report.names import counted


@dataclass
class Comparison:
    """What the results come to. The search for a line is separate, and starts at `differing`."""

    pair: StepPair  # the last step that was compared
    steps: int = 0
    compared: int = 0  # results
    distance: float = 0.0  # the largest of a result that agrees
    results: list[Result] = field(default_factory=list)  # of the last step
    differing: list[Result] = field(default_factory=list)  # the earliest first
    cells: dict[tuple[str, str], float] = field(default_factory=dict)  # of the table of distances
    doubt: str = ""
    gaps: list[str] = field(default_factory=list)


def compare_results(reference: Run, other: Run, rtol: float | None) -> Comparison:
    steps, history = min(reference.steps, other.steps), History()
    is_alike = reference.reports[0].stepped == other.reports[0].stepped
    has_rest = reference.has_rest and other.has_rest and reference.steps == other.steps
    found: Comparison | None = None
    for number in range(1, steps + has_rest + 1):
        pair = StepPair(reference.step(number), other.step(number), number, history, rtol)
        pair.is_last = number == steps
        has_failed = any(run.failure and not _is_updated(run, number) for run in (reference, other))
        has_loss = {bool(step.losses) for step in (pair.reference, pair.other)}
        pair.is_partial = has_failed or not is_alike or len(has_loss) > 1
        found = found or Comparison(pair)
        _compare_step(found, pair)
        found.steps = min(number, steps)
        if found.differing:
            return found
        history.weights = pair.weights
        history.drift |= pair.drift
        history.drawn_at.update(d.location for record in pair.other.records for d in record.draws)
        history.previous = pair
    assert found is not None
    _compare_endings(found, reference, other)
    return found


def _is_updated(run: Run, number: int) -> bool:
    steps = run.reports[0].first_steps[number - 1 : number]
    return bool(steps and steps[0].updates)


def _compare_step(found: Comparison, pair: StepPair) -> None:
    results = [*_skips(pair), *outputs.results(pair, found.gaps), *gradients.results(pair)]
    results += updates.results(pair, found.gaps)
    results = _without_harmless(pair, results, found.gaps)
    for result in results:
        if result.cell:
            found.cells[result.cell] = max(found.cells.get(result.cell, 0.0), result.distance)
        if result.outcome is Outcome.AGREES:
            found.distance = max(found.distance, result.distance)
        elif result.outcome is Outcome.UNSURE and not found.doubt:
            found.doubt = (
                f"{result.name} could not be compared in step {pair.number}: it has no summary "
                "that fits the reference's, or round-off could hide any difference in it"
            )
    if left_out := max(r.graph.left_out for s in (pair.other, pair.reference) for r in s.records):
        found.doubt = f"step {pair.number} has {left_out:,} more operations than a trace keeps"
    differing = (each for each in results if each.outcome is Outcome.DIFFERS)
    found.differing = sorted(differing, key=lambda result: (result.time, result.phase))
    found.compared += len(results)
    if results:
        found.pair, found.results = pair, results


def _skips(pair: StepPair) -> list[Result]:
    """After a skipped update, one run has gone on to another batch than the other."""
    ours, theirs = (step.records[0].skips for step in (pair.other, pair.reference))
    if len(ours) == len(theirs) or pair.is_partial:
        return []
    run, count = (
        ("this run" if len(ours) > len(theirs) else "the reference"),
        abs(len(ours) - len(theirs)),
    )
    found = Divergence(
        "the update",
        f"The GradScaler of {run} skipped {counted(count, 'update')} because the gradients "
        "overflowed, so the runs apply their updates to different batches.",
        "give the GradScaler an init_scale that is low enough for the first steps",
        labelled(next(iter(ours), None), "skipped here"),
        next(iter(theirs), None),
    )
    return [Result(Phase.UPDATE, -0.5, "the update", Outcome.DIFFERS, UNRELATED, lambda: found)]


def _without_harmless(pair: StepPair, results: list[Result], gaps: list[str]) -> list[Result]:
    """Drop the differences that provably make no difference to the step.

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
        if result.phase is not Phase.FORWARD:
            return False
        if (
            result.name == outputs.LOSS
        ):  # it is scaled, and its gradients are scaled back afterwards
            weights = [(n, twin) for n, twin in pair.twin_weights() if n.grad and twin.grad]
            return not all(backward.agrees_after_backward(pair, *each) for each in weights)
        limit = (
            UNRELATED if result.is_reshaped else GROWTH * min(LEAST, result.distance / GROWTH**2)
        )
        distances = [measured[name] for name in result.weights if name in measured]
        return bool(distances) and max(distances) <= limit

    if not differing or not all(map(is_harmless, differing)):
        return results
    names = listed(each.name for each in differing)
    gaps.append(f"The runs differ in {names}, but the gradients that their updates use agree.")
    return [each for each in results if each.outcome is not Outcome.DIFFERS]


def _compare_endings(found: Comparison, reference: Run, other: Run) -> None:
    """The steps that both runs have agree. Neither run may have more."""
    for run in (reference, other):
        if run.failure:
            found.doubt = f"the runs agree until {run.name} {run.failure}"
            return
    if reference.reports[0].stepped != other.reports[0].stepped:
        found.doubt = "only one of the runs has an update"
    elif found.pair.is_partial:
        found.doubt = "only one of the runs has a loss"
    elif not found.compared or not any(r.phase > Phase.WEIGHTS for r in found.results):
        found.doubt = "the runs have no result that could be compared"
    shorter, longer = sorted((reference, other), key=lambda run: (run.steps, run.reports[0].steps))
    ran, ran_on = shorter.reports[0].steps, longer.reports[0].steps
    if found.doubt:
        return
    if (
        shorter.record
        and not shorter.record.was_stopped
        and ran < ran_on
        and longer.reports[0].stepped
    ):
        count = counted(ran, "step")
        how = f"{shorter.name.capitalize()} ends after {count}, and {longer.name} goes on."
        stepped = [
            labelled(group.stepped, "its last update")
            for group in found.pair.other.records[0].groups
        ]
        ending = Divergence(
            "the number of steps", how, "run both for as many steps", next(reversed(stepped), None)
        )
        found.differing = [
            Result(Phase.UPDATE, 0, "the next step", Outcome.DIFFERS, UNRELATED, lambda: ending)
        ]
    elif shorter.steps < longer.steps:
        found.doubt = (
            f"the runs agree in {counted(shorter.steps, 'step')}, but {longer.name} has a record "
            f"of {longer.steps:,}: give both the same number of steps"
        )
    elif max(ran, ran_on) > found.steps and longer.reports[0].stepped:
        found.gaps.append(
            f"Only the first {found.steps} of {max(ran, ran_on):,} steps were compared, because "
            "a trace keeps no more. To keep more, give it that number of steps."
        )
    if reference.has_rest != other.has_rest:
        rest = (reference if reference.has_rest else other).step(found.steps + 1)
        found.gaps += [outputs.ONE_SIDED] * bool(rest.predictions)
