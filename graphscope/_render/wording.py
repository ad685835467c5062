"""What the terminal, the notebook and the picture all say in the same way."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._report.familiar import group
from graphscope._report.finding import Finding, Location, is_alarm
from graphscope._report.names import counted
from graphscope._report.names import printable as printable
from graphscope._report.report import Report, Verdict

UNTRIED = "suggested edit (not yet tried)"
_UNTRIED_IN_A_FILE = "suggested edit (not yet tried; `graphscope fix` tries it)"


def edit_heading(finding: Finding, *, in_notebook: bool) -> str:
    """`graphscope fix` runs scripts, and is no help in a notebook."""
    in_cell = any(place and place.cell for place in (finding.location, *finding.spans))
    return UNTRIED if in_notebook or in_cell else _UNTRIED_IN_A_FILE


def advice(report: Report) -> str:
    """What to try next, after a clean verdict."""
    if report.verdict is not Verdict.CLEAN:
        return ""
    if report.probed:
        return "If it still does not learn, t.layers and t.terms show where the gradient goes."
    return "If it still does not learn, probe=True tests the model's structure."


def listed(report: Report, *, notes: bool) -> list[tuple[int, Finding]]:
    """The findings to show, with their numbers."""
    numbered = enumerate(report.findings, 1)
    return [(n, f) for n, f in numbered if notes or is_alarm(f) or report.kind_of(f).always_listed]


def suffering(report: Report, finding: Finding, limit: int = 4) -> str:
    names = finding.parameters
    if len(names) > 1 and set(names) == {row.name for row in report.parameters}:
        return f"all {len(names):,}"
    text = group(report, names, limit)
    return f"{text} ({len(names):,})" if len(names) > 1 else text


def repeats(finding: Finding) -> str:
    return f" ({counted(finding.count, 'time')})" if finding.count > 1 else ""


class Excerpt(NamedTuple):
    """The lines of one file that a finding points to. `terminal` and `html` draw it."""

    heading: str
    lines: list[tuple[Location, bool]]  # and whether it is the line to change


def excerpts(finding: Finding) -> Iterator[Excerpt]:
    """The finding's locations, file by file and line by line, the file to change first."""
    every = [(finding.location, True)] if finding.location else []
    every += [(span, False) for span in finding.spans]
    files = list(dict.fromkeys(place.file for place, _ in every))
    ordered = sorted(every, key=lambda pair: (files.index(pair[0].file), pair[0].line))
    for _, in_file in itertools.groupby(ordered, lambda pair: pair[0].file):
        lines = list(in_file)
        first = next((place for place, primary in lines if primary), lines[0][0])
        inside = "" if first.function == "<module>" else f" in {first.function}"
        yield Excerpt(f"{first}{inside}", lines)


def window(place: Location, width: int, indent: int) -> tuple[str, int, int]:
    """As much of the line as fits, around the marked part; and where that part now is."""
    text = place.source[indent:].rstrip()
    start = min(max(place.column - indent, 0), len(text))
    end = min(max(place.end_column - indent, start + 1), len(text))
    if len(text) > width:
        skip = max(0, min(start - 8, end - width + 6))
        if skip > 3:
            text, start, end = "..." + text[skip:], start - skip + 3, end - skip + 3
        if len(text) > width:
            text = text[: width - 3] + "..."
    return printable(text), start, min(end, len(text))


def snippet(place: Location, width: int) -> str:
    return window(place, width, len(place.source) - len(place.source.lstrip()))[0]


def common_indent(excerpt: Excerpt) -> int:
    sources = [place.source for place, _ in excerpt.lines if place.source.strip()]
    return min((len(source) - len(source.lstrip()) for source in sources), default=0)
