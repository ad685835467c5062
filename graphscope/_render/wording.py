"""What the terminal, the notebook and the picture all say in the same way."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._report.finding import Finding, Location, is_alarm
from graphscope._report.names import counted, summarise
from graphscope._report.report import Report
from graphscope._report.rows import ParameterRow

UNTRIED = "suggested edit (not yet tried; `graphscope fix` tries it)"
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Control characters would drive a terminal, and are not allowed in XML."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", text.replace("\t", " "))


def listed(report: Report, *, notes: bool) -> list[tuple[int, Finding]]:
    """The findings to show, with their numbers."""
    numbered = enumerate(report.findings, 1)
    return [(n, f) for n, f in numbered if notes or is_alarm(f) or report.kind_of(f).always_listed]


def suffering(report: Report, finding: Finding, limit: int = 4) -> str:
    names = finding.parameters
    if len(names) > 1 and set(names) == {row.name for row in report.parameters}:
        return f"all {len(names):,}"
    text = summarise(names, (row.name for row in report.parameters), limit)
    return f"{text} ({len(names):,})" if len(names) > 1 else text


def repeats(finding: Finding) -> str:
    return f" ({counted(finding.count, 'time')})" if finding.count > 1 else ""


def norm_text(row: ParameterRow) -> str:
    return row.reason or ("got one" if row.norm is None else f"{row.norm:.3g}")


class Excerpt(NamedTuple):
    heading: str
    lines: list[tuple[Location, bool]]  # and whether it is the line to change


def excerpts(finding: Finding) -> Iterator[Excerpt]:
    """The finding's locations, file by file and line by line, the file to change first."""
    every = [(finding.location, True)] if finding.location else []
    every += [(span, False) for span in finding.spans]
    files = list(dict.fromkeys(place.file for place, _ in every))
    ordered = sorted(every, key=lambda pair: (files.index(pair[0].file), pair[0].line))
    for _, group in itertools.groupby(ordered, lambda pair: pair[0].file):
        lines = list(group)
        first = next((place for place, primary in lines if primary), lines[0][0])
        inside = "" if first.function == "<module>" else f" in {first.function}"
        yield Excerpt(f"{first}{inside}", lines)


def window(place: Location, width: int, indent: int) -> tuple[str, int, int]:
    """As much of the line as fits, around the marked part; and where that part now is."""
    text = place.source[indent:].rstrip()
    start = min(max(place.column - indent, 0), len(text))
    end = min(max(place.end_column - indent, start + 1), len(text))
    if len(text) > width:
        skip = max(0, min(start - 8, end - width + 3))
        if skip > 3:
            text, start, end = "..." + text[skip:], start - skip + 3, end - skip + 3
        if len(text) > width:
            text = text[: width - 3] + "..."
    return printable(text), start, min(end, len(text))


def common_indent(excerpt: Excerpt) -> int:
    sources = [place.source for place, _ in excerpt.lines if place.source.strip()]
    return min((len(source) - len(source.lstrip()) for source in sources), default=0)
