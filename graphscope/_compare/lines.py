"""Which lines of source one run has and the other does not."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence

from graphscope._facts.masking import masked_alone
from graphscope._report.finding import Location
from graphscope._report.first_steps import StepRecord

_COMMENT = re.compile(r"#[* ]*$")


class Lines:
    """The text of the lines that ran in one step of one run."""

    def __init__(self, records: Sequence[StepRecord]) -> None:
        self._records = records

    @functools.cached_property
    def _texts(self) -> set[str]:
        lines: list[Location] = []
        for record in self._records:
            accesses = (*record.edits.values(), *(each.writes for each in record.updates.values()))
            lines += [*record.graph.locations, *record.backwards]
            lines += [access.location for each in accesses for access in each]
        return set(map(code_of, {line.source for line in lines}))

    def lacks(self, line: Location) -> bool:
        return bool(line.source.strip()) and code_of(line.source) not in self._texts

    def likeliest(self, lines: Iterable[Location | None]) -> Location | None:
        """The first of these lines that it lacks, or else the first of all."""
        known = list(filter(None, lines))
        return next(filter(self.lacks, known), known[0] if known else None)


def code_of(source: str) -> str:
    """Without spaces, strings and comments, because a saved report has those masked."""
    return "".join(_COMMENT.sub("", masked_alone(source)).split())
