"""From what the checks claim to what the user reads: merged, folded, filtered and ranked."""

from __future__ import annotations

import enum
import fnmatch
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

from graphscope._facts.flow import Cut, Op
from graphscope._facts.places import Place, Site
from graphscope._report.finding import Finding, Kind, Location, Severity
from graphscope._report.hints import FixHint
from graphscope._source import files, lookup

_MAX_SPANS = 8


class Harmless(enum.Enum):
    """The outcome that would show a claim to be no fault. `_checks/_outcome.py` measures it."""

    IF_OTHERS_LEARN = enum.auto()  # the check has observed a reason for its parameters to be idle
    IF_FEW = enum.auto()  # the same, for as long as they are a small part of the model
    AS_TEACHER = enum.auto()  # its parameters give only the target of a loss that trains others
    IF_THEY_MOVE = enum.auto()  # as fast as the others, whatever their gradient


@dataclass
class Claim:
    """A finding, still tied to the facts."""

    kind: Kind
    severity: Severity
    message: str
    _: KW_ONLY
    site: Site | None
    label: str
    fix: str
    spans: list[tuple[Site | None, str]] = field(default_factory=list)
    parameters: tuple[str, ...] = ()
    count: int = 1
    certain: bool = False  # torch raised: true even if the record has holes
    marks: list[tuple[Op | Cut | Site | None, str]] = field(default_factory=list)  # for the picture
    hint: FixHint | None = None
    inferred: bool = False  # its link from cause to symptom was not observed
    onset: int | None = None  # the step in which it begins
    harmless: Harmless | None = None
    cause: str = ""  # a few words for the diagnosis table, on why its parameters do not train
    is_finding: bool = True  # if not, it only accounts for its parameters in that table
    explains: tuple[str, ...] = ()  # the kinds that fold under it, if it names all their parameters

    @property
    def line(self) -> tuple[str, int] | None:
        return self.site.place[:2] if self.site else None


def excuse(kind: Kind, parameters: tuple[str, ...], cause: str, site: Site | None = None) -> Claim:
    """An observed reason for parameters not to train, which needs no finding."""
    return Claim(
        kind,
        Severity.NOTE,
        cause,
        site=site,
        label="",
        fix="",
        parameters=parameters,
        cause=cause,
        is_finding=False,
    )


def consolidate(claims: Iterable[Claim]) -> list[Claim]:
    """One claim for each cause, the likeliest root first."""
    merged: dict[object, Claim] = {}
    further: defaultdict[object, list[str]] = defaultdict(list)
    for claim in sorted((_hedged(each) for each in claims if each.is_finding), key=_rank):
        key = (claim.kind, claim.line or claim.message, claim.severity is Severity.NOTE)
        first = merged.setdefault(key, claim)
        if first is not claim:
            further[key] += claim.parameters
            first.spans += claim.spans
            first.marks += claim.marks
            first.count = max(first.count, claim.count)
    for cause, names in further.items():
        merged[cause].parameters = tuple(dict.fromkeys((*merged[cause].parameters, *names)))
    alarms = [claim for claim in merged.values() if claim.severity is not Severity.NOTE]
    lines = {(claim.kind.name, claim.line) for claim in alarms if claim.line}
    named = {(claim.kind.name, name) for claim in alarms for name in claim.parameters}
    covered = {(k, name) for claim in alarms for k in claim.explains for name in claim.parameters}

    def has_cause(kind: Kind, name: str) -> bool:
        return (kind.name, name) in covered or any((c, name) in named for c in kind.follows)

    def is_explained(claim: Claim) -> bool:
        kind, names = claim.kind, claim.parameters
        return any((cause, claim.line) in lines for cause in kind.symptom_of) or (
            bool(names) and all(has_cause(kind, name) for name in names)
        )

    return [claim for claim in merged.values() if not is_explained(claim)]


def _hedged(claim: Claim) -> Claim:
    """An inferred cause says so, and is patched only after a trial. Its effect was measured."""
    if not claim.inferred:
        return claim
    return replace(
        claim,
        message=claim.message if "probably" in claim.message else f"probably, {claim.message}",
        hint=claim.hint and claim.hint._replace(inferred=True),
    )


def _rank(claim: Claim) -> tuple[int, int, int]:
    severity = list(Severity).index(claim.severity)
    return severity, claim.kind.rank, -len(claim.parameters)


def without_ignored(
    claims: Iterable[Claim], ignore: Sequence[str], names: Mapping[str, str], kinds: Container[str]
) -> tuple[list[Claim], list[str]]:
    """The claims that remain, and a remark on each pattern that matches nothing.

    `names` gives each parameter's name with the variable of its model in front, which also counts.
    """
    claims = list(claims)
    muted: set[str] = set()
    remarks = []
    for pattern in ignore:
        matches = {name for name, full in names.items() if _matches(pattern, name, full)}
        muted |= matches
        if pattern in kinds and not any(claim.kind.name == pattern for claim in claims):
            remarks.append(f"ignore={pattern!r} matched nothing: there is no such finding.")
        elif pattern not in kinds and not matches:
            remarks.append(f"ignore={pattern!r} matched nothing: it is no kind and no parameter.")
    kept = []
    for claim in claims:
        left = tuple(name for name in claim.parameters if name not in muted)
        commented = claim.site is not None and any(
            lookup.is_ignored(place, claim.kind.name)
            for place in {claim.site.place, claim.site.own}
        )
        if claim.kind.name not in ignore and not commented and (left or not claim.parameters):
            kept.append(replace(claim, parameters=left))
    return kept, remarks


def _matches(pattern: str, *names: str) -> bool:
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)


def publish(claim: Claim) -> Finding:
    site = claim.site
    spans = [
        (place, label)
        for other, label in claim.spans
        if other
        for place in (other.place, other.caller)
        if place
    ]
    location = locate(site.place, claim.label) if site else None
    if site and site.caller:  # the user's call comes first, and the library's line next
        location = locate(site.caller, f"leads into {site.place.function}")
        spans = [(site.place, claim.label), *(span for span in spans if span[0] != site.caller)]
    distinct: dict[object, Location] = {}
    for place, label in spans:  # one "saved here" for a line is enough
        distinct.setdefault((place[:2], label.partition(" ")[0]), locate(place, label))
    return Finding(
        claim.kind.name,
        claim.severity,
        claim.message,
        location,
        tuple(distinct.values())[:_MAX_SPANS],
        claim.parameters,
        claim.fix,
        claim.count,
    )


def locate(place: Place, label: str = "") -> Location:
    source = files.line(place.file, place.line)
    encoded = source.encode(errors="replace")

    def characters(offset: int) -> int:
        return len(encoded[:offset].decode(errors="ignore"))

    start, end = len(source) - len(source.lstrip()), len(source.rstrip())
    if place.column is not None and source:
        start = characters(place.column)
    if place.end_column is not None and place.end_line == place.line:
        end = characters(place.end_column)
    cell = files.cell_name(place.file)
    return Location(place.file, place.line, start, place.function, source, end, label, cell)
