"""Turning a divergence into the one finding of a comparison."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import PurePath

from graphscope._compare.result import Divergence, Evidence, Phase, labelled
from graphscope._compare.side import Side
from graphscope._compare.verdict import Comparison
from graphscope._compare.wording import other_settings
from graphscope._report.finding import COUNTERPART, Finding, Location, Severity, line_of
from graphscope._report.names import listed, ranks_text

_MAX_SPANS = 8


def finding(divergence: Divergence, found: Comparison, reference: Side, other: Side) -> Finding:
    """Its first span is the reference's counterpart, which the renderers show beside it."""
    if found.differing[0].phase >= Phase.BACKWARD and divergence.evidence is not Evidence.SETTING:
        _lead_with_own_fault(divergence, reference, other)
    location, counterpart = divergence.location, labelled(divergence.counterpart, COUNTERPART)
    spans: dict[object, Location] = {}
    for span in filter(None, divergence.spans):
        if line_of(span) != line_of(location):
            spans.setdefault(line_of(span), span)
    places = [*filter(None, [counterpart]), *spans.values()][:_MAX_SPANS]
    files = {each.file for each in (*places, *filter(None, [location]))}
    how = f"{divergence.how} {_other_flags(reference, other)}".strip().removesuffix(".")
    where = f"in {divergence.where}" if location else ""
    where = ", ".join(filter(None, (where, _on_ranks(found, other))))
    return Finding(
        "divergence",
        Severity.ERROR,
        f"{where}: " * bool(where) + how[0].lower() + how[1:],
        location and _told_apart(location, files),
        tuple(_told_apart(each, files) for each in places),
        divergence.parameters,
        divergence.fix,
    )


def _on_ranks(found: Comparison, other: Side) -> str:
    """The ranks on which the first result differs, unless that is all of them."""
    first = found.differing[0]
    ranks = {each.rank for each in found.differing if each.name == first.name}
    if None in ranks or len(ranks) == len(other.ranks):
        return ""
    return f"on {ranks_text([rank for n, rank in enumerate(other.ranks) if n in ranks])}"


def _lead_with_own_fault(divergence: Divergence, reference: Side, other: Side) -> None:
    """An error or a warning that only one run has, as for no `zero_grad()`, is the likely cause."""
    for side, opposite in ((other, reference), (reference, other)):
        known = {each.kind for report in opposite.reports for each in report.alarms}
        own = [each for report in side.reports for each in report.alarms if each.kind not in known]
        if side is other and divergence.parameters:
            concerned = set(divergence.parameters)
            own = [each for each in own if not each.parameters or concerned & set(each.parameters)]
        for fault in own[:1]:
            name = "this run" if side is other else "the reference"
            cause = f"Only {name} has the {fault.severity} [{fault.kind}]: {fault.message}."
            divergence.how, divergence.fix = (
                f"{cause} {divergence.how}",
                fault.fix or divergence.fix,
            )
            if side is reference:
                divergence.counterpart = fault.location or divergence.counterpart
            elif fault.location:
                divergence.move_to(fault.location, fault.location.label)
            return


def _other_flags(reference: Side, other: Side) -> str:
    ours, theirs = (run.record.process if run.record else {} for run in (other, reference))
    found = [
        f"{s.name} ({s.ours}, and {s.theirs} in the reference)"
        for s in other_settings(ours, theirs)
    ]
    return f"The runs also differ in {listed(found)}." if found else ""


def _told_apart(location: Location, files: set[str]) -> Location:
    """With as much of its path as tells it from another file with the same base name."""
    parts = PurePath(location.file).parts
    name = os.path.basename(location.file)
    others = [PurePath(f).parts for f in files - {location.file} if os.path.basename(f) == name]
    for count in range(2, len(parts) + 1) if others else ():
        if all(each[-count:] != parts[-count:] for each in others):
            return replace(location, shown="/".join(parts[-count:]))
    return location
