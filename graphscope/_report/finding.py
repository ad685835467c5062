"""Findings and their locations, as a user holds them, and what a report is told of their kinds."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass

from graphscope._report.names import printable


class Severity(enum.StrEnum):
    """A failure or a contradiction; a likely fault; something that only looks odd."""

    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"

    def __repr__(self) -> str:
        return repr(self.value)


NOT_CODE = "<file>"  # the `function` of a line in a file that is not Python, such as a config


@dataclass(frozen=True)
class Location:
    """A place in the source. `source` is the whole line, and the columns index it from 0."""

    file: str
    line: int
    column: int = 0
    function: str = "<module>"
    source: str = ""
    end_column: int = 0
    label: str = ""  # what happened here
    cell: str | None = None  # "Cell In[3]", in a notebook
    revision: str = ""  # the commit that `source` is from, in the reference of `diff --git`
    shown: str = ""  # as much of the path as tells it from another file with the same base name

    def __str__(self) -> str:
        if self.cell:
            return printable(f"{self.cell}, line {self.line}")
        revision = f" ({self.revision})" if self.revision else ""
        return printable(f"{self.shown or os.path.basename(self.file)}:{self.line}{revision}")


def line_of(place: Location | None) -> tuple[str, int] | None:
    """Equal for the places on one line, whatever their columns and labels."""
    return (place.file, place.line) if place else None


@dataclass(frozen=True)
class Finding:
    """One fault, or one thing that looks odd."""

    kind: str
    severity: Severity
    message: str
    location: Location | None
    spans: tuple[Location, ...] = ()
    parameters: tuple[str, ...] = ()
    fix: str = ""
    count: int = 1

    def __str__(self) -> str:
        where = f"{self.location}: " if self.location else ""
        return printable(f"{where}{self.severity}[{self.kind}] {self.message}")


def is_alarm(finding: Finding) -> bool:
    return finding.severity is not Severity.NOTE


COUNTERPART = "in the reference"  # the label of a `diff`'s span that lies in the reference run


@dataclass(frozen=True)
class Kind:
    """One kind of finding. Each check declares its own, as `KIND`."""

    name: str
    rank: int  # of two findings that are as severe, the lower is likelier to be the cause
    symptom_of: tuple[str, ...] = ()  # the kinds that it folds under, on the same line
    follows: tuple[str, ...] = ()  # those that it folds under if they name all its parameters
    severs: bool = False  # the picture draws the edge that it marks as broken
    always_listed: bool = False  # even as a note
    may_clear: bool = False  # later steps often show it to be wrong, so it is not told early
