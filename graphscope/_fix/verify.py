"""Trying patches, and keeping only those that the evidence supports."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from graphscope._fix import proof
from graphscope._fix.edits.editor import Patch
from graphscope._fix.launch import Alarm, Launcher, TrialError, TrialOutcome
from graphscope._fix.measurements import Effect, Measurements, Setup
from graphscope._fix.workspace import Workspace, WorkspaceError
from graphscope._report.finding import Finding
from graphscope._report.names import counted

MAX_RUNS = 40
_MAX_CHAIN = 4  # edits that stand or fall together
_RUNS_PER_EDIT = 4  # traced, measured, and its reference twice


@dataclass
class FixResult:
    """The program as it was and as the kept edits leave it. `fix` prints this."""

    before: TrialOutcome
    after: TrialOutcome
    texts: dict[str, str] = field(default_factory=dict)
    fixed: list[Finding] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)
    rejections: dict[object, str] = field(default_factory=dict)  # by the finding's identity


class _RejectedError(Exception):
    """Why an edit is not kept."""


def identity(finding: Finding) -> object:
    """What stays the same when an edit moves lines about."""
    place = finding.location
    return finding.kind, place and (place.file, place.function, place.source.strip())


class PatchVerifier:
    """Goes through a program's findings. Each edit must pass a traced run, and then the proof."""

    def __init__(
        self, launcher: Launcher, workspace: Workspace, say: Callable[[str], None]
    ) -> None:
        self._launcher = launcher
        self._workspace = workspace
        self._say = say
        self._references: dict[tuple[Setup, int], Measurements] = {}

    def run(self) -> FixResult:
        first = self._launcher.trace({})
        result = FixResult(first, first)
        while alarm := next(
            (a for a in result.after.alarms if identity(a.finding) not in result.rejections), None
        ):
            if rejection := self._try(result, alarm):
                result.rejections[identity(alarm.finding)] = rejection
        return result

    def _try(self, result: FixResult, alarm: Alarm) -> str | None:
        """Keep the first patch that passes, or else say why the likeliest did not."""
        reasons = []
        for patch in alarm.patches:
            self._say(f"Trying an edit for {alarm.finding.kind} at {alarm.finding.location}.")
            try:
                texts, after = self._traced(result.texts, patch, alarm, result.after, 1)
                not_compared = self._prove(result, texts, after, alarm.effect)
            except (_RejectedError, TrialError, WorkspaceError) as error:
                reasons.append(f"an edit was tried, but {error.args[0]}")
                continue
            result.fixed += [each.finding for each in _new(after, result.after)]
            result.not_compared += not_compared
            result.texts, result.after = texts, after
            self._references.clear()
            return None
        return reasons[0] if reasons else "no edit is safe to make without knowing what you meant"

    def _traced(
        self, texts: dict[str, str], patch: Patch, alarm: Alarm, before: TrialOutcome, depth: int
    ) -> tuple[dict[str, str], TrialOutcome]:
        """The edited files and their run, if the verdict is the better for it."""
        if self._launcher.runs + _RUNS_PER_EDIT > MAX_RUNS:
            raise _RejectedError(f"the limit of {MAX_RUNS} runs was reached")
        texts = self._workspace.edited(texts, patch)
        after = self._launcher.trace(texts)
        problem = next(objections(alarm, before, after), None)
        if problem is None:
            return texts, after
        # One cut can hide the next on its path, and a crash can have two causes.
        others = after.alarms if after.error else _new(before, after)
        alike = [each for each in others if each.effect is alarm.effect]
        if alike and depth < _MAX_CHAIN and not _has(after, alarm.finding):
            for further in alike[0].patches[:2]:
                try:
                    return self._traced(texts, further, alarm, before, depth + 1)
                except _RejectedError:
                    continue
        raise _RejectedError(problem)

    def _prove(
        self, result: FixResult, texts: dict[str, str], after: TrialOutcome, effect: Effect
    ) -> list[str]:
        """Compare the two programs with their weights held equal, and return what was left out."""
        setup = proof.reference_setup(effect, [result.after.loss_scale, after.loss_scale])
        old = self._reference(result.texts, setup, 0)
        new = self._launcher.measure(texts, proof.edited_setup(setup, old))
        noise = proof.Noise()
        if any(proof.objections(effect, old, new, noise)):
            # The edit is not to blame for what differs between two runs of the original.
            noise = proof.measure_noise(old, self._reference(result.texts, setup, 1))
        for objection in proof.objections(effect, old, new, noise):
            raise _RejectedError(objection)
        return list(proof.not_compared(old, new, noise))

    def _reference(self, texts: dict[str, str], setup: Setup, repeat: int) -> Measurements:
        if (setup, repeat) not in self._references:
            self._references[setup, repeat] = self._launcher.measure(texts, setup)
        return self._references[setup, repeat]


def _has(outcome: TrialOutcome, finding: Finding) -> bool:
    return any(identity(each.finding) == identity(finding) for each in outcome.alarms)


def _new(before: TrialOutcome, after: TrialOutcome) -> list[Alarm]:
    return [alarm for alarm in after.alarms if not _has(before, alarm.finding)]


def objections(alarm: Alarm, before: TrialOutcome, after: TrialOutcome) -> Iterator[str]:
    """Why the traced run, in which the weights move freely, speaks against an edit."""
    finding = alarm.finding
    if after.error and after.error != before.error:
        yield f"the program then raised {after.error}"
    if after.refusal and after.steps < before.steps:
        yield f"the program then stopped at {after.refusal.splitlines()[0]}"
    for new in _new(before, after):
        yield f"it led to {new.finding.kind} at {new.finding.location}"
    if _has(after, finding):
        yield "the finding was still there"
    if alarm.effect.opens and any(each.finding.kind == "wrong-backward" for each in after.alarms):
        yield "the gradients that it lets through may be wrong: fix the wrong-backward first"
    crashed_on_it = alarm.effect in (Effect.SPARES_SAVED, Effect.CLOSES_WINDOW)
    if after.error and (crashed_on_it or not after.steps):
        yield f"the program still raised {after.error}"
    if after.faulty or not after.steps or (after.doubt and not (after.error or after.refusal)):
        yield f"the run was then inconclusive{f': {after.doubt}' if after.doubt else ''}"
    wanted = before.healthy | (set(finding.parameters) if alarm.effect.opens else set())
    # Registering a layer or a parameter renames it, so those are counted instead.
    renames = finding.kind in ("optimizer-mismatch", "non-leaf-parameter")
    if len(after.healthy) < len(wanted) if renames else not after.healthy >= wanted:
        yield "some parameters were left without a finite gradient"
    if alarm.inferred and not alarm.effect.opens and not (before.error and not after.error):
        yield "the cause was only inferred, and no run can confirm it"


# What `graphscope fix` says about its result.


def describe(result: FixResult, step_limit: int) -> Iterator[str]:
    after = result.after
    if result.fixed:
        yield _headline(result)
        yield from (f"  was: {finding}" for finding in result.fixed)
        yield from (f"  not compared: {each}" for each in dict.fromkeys(result.not_compared))
        if after.steps >= step_limit and not after.error:
            yield f"  not tried: whatever the program does after step {step_limit}"
    for finding, *_ in after.alarms:
        yield f"Not fixed: {finding}"
        yield f"  {result.rejections[identity(finding)]}"
        yield f"  advice: {finding.fix}"
    if after.refusal:
        yield from f"The program stopped at {after.refusal}".splitlines()
        yield from after.refusal_advice.splitlines()
    elif after.alarms:
        if after.error:
            yield f"The program fails with {after.error}"
    elif shortfall := _shortfall(after):
        yield f"{'But' if result.fixed else 'Nothing was tried:'} {shortfall.rstrip('.')}."
    elif not result.fixed:
        yield f"Nothing to fix: {after.coverage}."


def exit_status(outcome: TrialOutcome) -> int:
    return 1 if outcome.alarms else 3 if _shortfall(outcome) else 0


def _headline(result: FixResult) -> str:
    before, after = result.before, result.after
    gains = []
    if before.error and not after.error:
        gains.append(f"the {before.error.partition(':')[0]} is gone")
    if after.with_grad == after.trainable > 1:
        gains.append(f"all {after.trainable:,} parameters get a gradient")
    else:
        verb = "gets" if after.trainable == 1 else "get"
        gains.append(
            f"{after.with_grad:,} of {counted(after.trainable, 'parameter')} {verb} a gradient"
        )
    if before.with_grad < after.with_grad and not before.error:
        gains[-1] += f" ({before.with_grad:,} did before)"
    verdict = "Partly fixed" if after.alarms or after.error else "Fixed"
    return f"{verdict}: {', '.join(gains)}, and the loss is unchanged."


def _shortfall(outcome: TrialOutcome) -> str:
    """Why a run with no finding is still no success."""
    if outcome.error:
        return f"the program failed with {outcome.error}, which no finding explains"
    if not outcome.steps:
        return "no backward ran"
    if outcome.faulty:
        return "a fault of graphscope's own may have hidden findings; `graphscope run` shows it"
    return outcome.refusal or outcome.doubt
