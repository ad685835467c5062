"""Adding what is known of a revision to the reference's report, and to the comparison."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphscope._git.changes import Change
from graphscope._git.revision import Revision
from graphscope._report.finding import COUNTERPART, NOT_CODE, Finding, Location
from graphscope._report.names import counted, listed
from graphscope._report.report import Report
from graphscope._report.rewriting import Rewriter

_MAX_LISTED = 5


class Stamper(Rewriter):
    """Gives the revision to each location that lies in one of its files."""

    def __init__(self, revision: Revision) -> None:
        self._name = revision.name
        self._is_tracked = functools.cache(lambda file: Path(file).resolve() in revision.tracked)

    def fields(self, part: object) -> dict[str, Any]:
        is_old = isinstance(part, Location) and self._is_tracked(part.file)
        return {"revision": self._name} if is_old else {}


def with_changes(
    comparison: Report,
    revision: Revision,
    changes: Sequence[Change],
    opened: Mapping[Path, bool | None],
) -> Report:
    """`opened` says of changed files whether the reference opened them past the redirect."""
    gaps, doubt = list(comparison.gaps), comparison.doubt
    only_python = f"Only Python's own file functions are shown the files of {revision.name}."
    if unknown := listed(p.name for p, was in opened.items() if was is None and p.suffix != ".py"):
        gaps.append(f"It was not checked whether compiled code read {unknown}. {only_python}")
    if read := listed(path.name for path, was in opened.items() if was):
        doubt = doubt or f"the reference may have read the working tree's {read}"
        gaps.append(
            f"Compiled code or another command opened {read} while the reference ran. {only_python}"
        )
    elif not changes:
        gaps.append(
            f"Neither run executed or read anything that has changed since {revision.name}. If "
            "that is unexpected, check that the program does not import an installed copy."
            if revision.changed
            else f"No tracked file has changed since {revision.name}."
        )
    findings = tuple(
        _with_suspects(each, changes, revision.name) if number == 0 and changes else each
        for number, each in enumerate(comparison.findings)
    )
    return replace(comparison, findings=findings, gaps=tuple(gaps), doubt=doubt)


def _with_suspects(finding: Finding, changes: Sequence[Change], name: str) -> Finding:
    ranked = sorted(changes, key=functools.partial(_distance, finding))
    effective = [change for change in changes if not change.statement.is_inert]
    if any(change.covers(finding.location) for change in changes):
        sentence = f"This statement has changed since {name}"
    elif len(effective) == 1:
        verb = "removed" if effective[0].location.revision else "changed"
        sentence = f"The cause is probably {effective[0].location}, the only {verb} line in use"
        finding = _blaming(effective[0], finding, name)
    else:
        sentence = f"The runs use {counted(len(changes), 'line')} that changed since {name}"
        sentence += f", and the nearest {_MAX_LISTED} are listed" * (len(changes) > _MAX_LISTED)
    labelled = (_labelled(change, name) for change in ranked[:_MAX_LISTED])
    nearest = {_line(each): each for each in labelled if _line(each) != _line(finding.location)}
    counterparts = [each for each in finding.spans if each.label == COUNTERPART]
    others = [s for s in finding.spans if s.label != COUNTERPART and _line(s) not in nearest]
    return replace(
        finding,
        message=f"{finding.message.removesuffix('.')}. {sentence}",
        spans=(*counterparts, *nearest.values(), *others),
    )


def _blaming(change: Change, finding: Finding, name: str) -> Finding:
    """The line to change is the changed one, although its effect shows on another."""
    if change.location.revision:  # the working tree has no such line
        return replace(finding, fix=f"check whether {change.location} was meant to be removed")
    counterpart = [replace(change.before, label=COUNTERPART)] if change.before else []
    symptom = [finding.location] if finding.location else []
    return replace(
        finding,
        location=_labelled(change, name),
        spans=(*counterpart, *symptom, *(s for s in finding.spans if s.label != COUNTERPART)),
        fix=f"check whether this line was meant to change since {name}",
    )


def _line(place: Location | None) -> object:
    return place and (Path(place.file).resolve(), place.line, place.revision)


def _labelled(change: Change, name: str) -> Location:
    use = "was read" if change.statement.scope == NOT_CODE else "ran"
    use = use if change.is_certain else "may have run under torch.compile"
    if change.location.revision:
        label = f"{use} in the reference, and has been removed"
    else:
        label = f"{'changed' if change.before else 'added'} since {name}, and {use}"
    return replace(change.location, label=label)


def _distance(finding: Finding, change: Change) -> tuple[bool, ...]:
    """The changes that are nearest to where the runs diverge come first."""
    places = [place for place in (finding.location, *finding.spans) if place]
    in_file = [p for p in places if Path(p.file).resolve() == Path(change.location.file)]
    scope = change.statement.scope
    return (
        change.statement.is_inert,
        not change.covers(finding.location),
        not any(map(change.covers, places)),
        not any(place.function == scope and place is finding.location for place in in_file),
        not any(place.function == scope for place in in_file),
        not any(place.function.partition(".")[0] == scope.partition(".")[0] for place in in_file),
        not in_file,
    )
