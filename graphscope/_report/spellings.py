"""The ways in which a finding, a table or the source may spell a name that `why` is asked about."""

from __future__ import annotations

import fnmatch
import re

from graphscope._report.finding import Finding
from graphscope._report.report import Report

_NUMBERS = re.compile(r"\{([0-9.,]+)\}")  # as in `layers.{0..11,13}`
_SUBSCRIPT = re.compile(r"""\[['"]?(\w+)['"]?\]""")


def of(name: str) -> list[str]:
    """`self.layers[0]` is also `layers[0]` and `layers.0`."""
    bare = name.removeprefix("self.")
    return list(dict.fromkeys([name, bare, _SUBSCRIPT.sub(r".\1", bare)]))


def parameters(report: Report, name: str) -> list[str]:
    """Those that a name, a module's name, a glob or a list of these stands for."""
    known = {row.name: row.name for row in report.parameters} | report.aliases
    for spelling in of(name):
        globs = {spelling, *spelling.split(", ")}
        found = [actual for each, actual in known.items() if any(_fits(each, g) for g in globs)]
        if found:
            return list(dict.fromkeys(found))
    return []


def _fits(parameter: str, glob: str) -> bool:
    if f"{parameter}.".startswith(f"{glob}."):
        return True
    if not (numbers := _NUMBERS.search(glob)):
        return fnmatch.fnmatchcase(parameter, glob)
    spans = list(filter(None, (re.findall(r"\d+", span) for span in numbers[1].split(","))))
    return any(
        _fits(parameter, _NUMBERS.sub(index, glob, count=1))
        for index in re.findall(r"\d+", parameter)
        if any(int(span[0]) <= int(index) <= int(span[-1]) for span in spans)
    )


def is_used_by(finding: Finding, name: str) -> bool:
    places = filter(None, (finding.location, *finding.spans))
    texts = (finding.message, finding.fix, *(place.label for place in places))
    return name in finding.parameters or any(f"`{name}`" in text for text in texts)
