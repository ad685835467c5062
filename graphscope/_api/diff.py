"""`diff()`: where two runs diverge."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TypeAlias

from graphscope._api.diagnosis import Diagnosis, Loaded, StrPath, read_report
from graphscope._compare.runs import compare
from graphscope._report.report import Report

Run: TypeAlias = Diagnosis | StrPath | Sequence[Diagnosis | StrPath]


def diff(reference: Run, other: Run, rtol: float | None = None) -> Diagnosis:
    """Compare two runs that were traced with `values=True`, and name the line where they diverge.

    Each run is a trace, a loaded report or the path of a saved one, or a list of those with one for
    each rank of a distributed job. The diagnosis is clean if every result agrees. Otherwise it has
    one finding, a `divergence`, whose location is in `other`, or it is inconclusive.

    `rtol` replaces the tolerance that each value has by its precision. A run with no values, or
    with nothing to compare, raises `ValueError`.
    """
    return Loaded(compare(_reports_of(reference), _reports_of(other), rtol=rtol))


def _reports_of(run: Run) -> list[Report]:
    return [_report_of(each) for each in (run if isinstance(run, list | tuple) else [run])]


def _report_of(run: object) -> Report:
    if not isinstance(run, Diagnosis | str | os.PathLike):
        raise TypeError(f"diff() takes traces, reports and paths, not a {type(run).__name__}.")
    return run._report if isinstance(run, Diagnosis) else read_report(run)
