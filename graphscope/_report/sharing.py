"""A report as it goes into a file, which may be attached to a bug report or a CI run."""

from __future__ import annotations

import linecache
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphscope._report.finding import Finding, Location
from graphscope._report.graph import Graph, Node
from graphscope._report.report import Report
from graphscope._source.masking import MASK, masked

_CODE = re.compile(r"(?<=`)[^`]*['\"][^`]*(?=`)")
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")


def shareable(report: Report) -> Report:
    """Without source's strings and comments, absolute paths, or the text of foreign exceptions."""
    cleaner = _Cleaner(report.foreign_errors)
    return replace(
        report,
        findings=tuple(map(cleaner.finding, report.findings)),
        gaps=tuple(map(cleaner.sentence, report.gaps)),
        doubt=cleaner.sentence(report.doubt),
        edits={number: cleaner.edit(report, number) for number in report.edits},
        terms=tuple(
            replace(row, name=masked(row.name), location=cleaner.location(row.location))
            for row in report.terms
        ),
        memory=tuple(replace(r, location=cleaner.location(r.location)) for r in report.memory),
        draw=lambda: cleaner.graph(report.graph),
        foreign_errors={},
    )


def portable_path(file: str) -> str:
    """Relative to `site-packages`, to the working folder or to `~`; or else only the name."""
    path = Path(file)
    if not path.is_absolute():
        return file
    if _INSTALLED.match(file):
        return "site-packages/" + Path(_INSTALLED.sub("", file)).as_posix()
    here, home = Path.cwd(), Path.home()
    # From `/` or `/home`, a relative path would still spell the user's name.
    if path.is_relative_to(here) and here not in home.parents:
        return path.relative_to(here).as_posix()
    if path.is_relative_to(home):
        return f"~/{path.relative_to(home).as_posix()}"
    return Path(os.path.relpath(path)).as_posix() if path.anchor == here.anchor else path.name


class _Cleaner:
    """Cleans the parts of one report, and masks each source file only once."""

    def __init__(self, foreign_errors: dict[str, str]) -> None:
        self._errors = foreign_errors
        self._files: dict[str, dict[str, str]] = {}

    def sentence(self, text: str) -> str:
        for quoted, kind in self._errors.items():
            text = text.replace(quoted, kind)
        text = text.replace(os.path.join(Path.home(), ""), "~/") if Path.home().name else text
        return _CODE.sub(lambda code: masked(code[0]), text)

    def line(self, file: str, text: str) -> str:
        """Only the whole file shows that a line is inside a long string, or a call of torch."""
        if file not in self._files:
            whole = "".join(linecache.getlines(file))
            known = self._files[file] = {}
            for plain, hidden in zip(whole.split("\n"), masked(whole).split("\n"), strict=True):
                known[plain] = max(
                    known.get(plain, ""), hidden, key=lambda each: (each.count(MASK), each)
                )
        return self._files[file].get(text) or masked(text)

    def location(self, place: Location | None) -> Any:
        return place and replace(
            place,
            file=portable_path(place.file),
            source=self.line(place.file, place.source),
            label=self.sentence(place.label),
        )

    def finding(self, finding: Finding) -> Finding:
        return replace(
            finding,
            message=self.sentence(finding.message),
            fix=self.sentence(finding.fix),
            location=self.location(finding.location),
            spans=tuple(map(self.location, finding.spans)),
        )

    def edit(self, report: Report, number: int) -> str:
        """A diff, in which each line is one character and then source."""
        place = report.findings[number].location
        lines = report.edits[number].split("\n")
        return "\n".join(
            each[:1] + self.line(place.file if place else "", each[1:]) for each in lines
        )

    def graph(self, graph: Graph) -> Graph:
        def clean(node: Node) -> Node:
            hidden = node.variable and masked(node.variable)
            return node if hidden == node.variable else replace(node, variable=hidden)

        locations = tuple(map(self.location, graph.locations))
        return replace(graph, nodes=tuple(map(clean, graph.nodes)), locations=locations)
