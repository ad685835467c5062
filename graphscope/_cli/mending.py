"""Trying patches, and keeping only those that the evidence supports."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from graphscope._cli import trial
from graphscope._cli.trial import Outcome, Trial, TrialError
from graphscope._fixes.edits import Patch
from graphscope._fixes.workspace import Workspace, WorkspaceError
from graphscope._report.finding import Finding

MAX_TRIALS = 24
_MAX_CHAIN = 3  # cuts in a row on one path
_CUTS = {"graph-cut", "detached-leaf", "constant-loss-term"}


@dataclass
class Result:
    before: Outcome
    after: Outcome
    texts: dict[str, str] = field(default_factory=dict)
    mended: list[Finding] = field(default_factory=list)
    refusals: dict[object, str] = field(
        default_factory=dict
    )  # why the last patch tried was not kept


def identity(finding: Finding) -> object:
    """What stays the same when an edit moves lines about."""
    place = finding.location
    return finding.kind, place and (place.file, place.function, place.source.strip())


class Mender:
    def __init__(self, setup: Trial, workspace: Workspace, say: Callable[[str], None]) -> None:
        self._setup = setup
        self._workspace = workspace
        self._say = say
        self._trials = 0

    def mend(self) -> Result:
        first = trial.run(self._setup)
        result = Result(first, first)
        while pending := [a for a in result.after.alarms if identity(a[0]) not in result.refusals]:
            finding, patches = pending[0]
            refusal = "no edit is safe to make without knowing what you meant"
            for patch in patches:
                self._say(f"trying an edit for {finding.kind} at {finding.location}")
                verdict = self._attempt(result.texts, patch, finding, result.after, 1)
                if not isinstance(verdict, str):
                    result.texts, result.after = verdict
                    result.mended.append(finding)
                    break
                refusal = f"an edit was tried, but {verdict}"
            else:
                result.refusals[identity(finding)] = refusal
        return result

    def _attempt(
        self, texts: dict[str, str], patch: Patch, finding: Finding, before: Outcome, depth: int
    ) -> tuple[dict[str, str], Outcome] | str:
        """The edited files and their run, or else the objection."""
        if self._trials >= MAX_TRIALS:
            return f"the limit of {MAX_TRIALS} trial runs was reached"
        self._trials += 1
        try:
            texts = self._workspace.edited(texts, patch)
            after = trial.run(replace(self._setup, texts=texts))
        except (TrialError, WorkspaceError, OSError) as error:
            return str(error)
        problem = objection(finding, before, after)
        if problem is None:
            return texts, after
        # Mending one cut can uncover the next on the same path: they stand or fall together.
        uncovered = [(f, p) for f, p in _new(before, after) if f.kind in _CUTS][:1]
        for _, patches in uncovered if finding.kind in _CUTS and depth < _MAX_CHAIN else ():
            for further in patches:
                verdict = self._attempt(texts, further, finding, before, depth + 1)
                if not isinstance(verdict, str):
                    return verdict
        return problem


def _new(before: Outcome, after: Outcome) -> list[tuple[Finding, list[Patch]]]:
    known = {identity(finding) for finding, _ in before.alarms}
    return [alarm for alarm in after.alarms if identity(alarm[0]) not in known]


def objection(finding: Finding, before: Outcome, after: Outcome) -> str | None:
    """Why an edit is not to be kept."""
    if after.error and after.error != before.error:
        return f"the program then raised {after.error}"
    if new := _new(before, after):
        return f"it led to {new[0][0].kind} at {new[0][0].location}"
    left = {identity(each) for each, _ in after.alarms}
    if identity(finding) in left or (after.error and not after.finished):
        return "the finding was still there"
    if not (before.losses and after.losses):
        return "there was no first loss to compare"
    for old, new_loss in zip(before.losses, after.losses, strict=False):
        if not math.isclose(old, new_loss, rel_tol=1e-5, abs_tol=1e-7):
            return f"it changed the first loss from {old:.6g} to {new_loss:.6g}"
    wanted = before.healthy | (set(finding.parameters) if finding.kind in _CUTS else set())
    # Registering a layer or a parameter renames it, so those are counted instead.
    renames = finding.kind in ("optimizer-mismatch", "non-leaf-parameter")
    if len(after.healthy) < len(wanted) if renames else not after.healthy >= wanted:
        return "some parameters were left without a finite gradient"
    return None
