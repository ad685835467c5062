"""`diff()`: where two runs diverge."""

from __future__ import annotations

import os

from graphscope._api.diagnosis import Diagnosis, Loaded, StrPath, read_report
from graphscope._compare.runs import compare
from graphscope._report.report import Report


def diff(reference: Diagnosis | StrPath, other: Diagnosis | StrPath) -> Diagnosis:
    """Compare two runs that were traced with `values=True`, and name the line where they part.

    Each is a trace, a loaded report, or the path of a saved one. The diagnosis is clean if they
    agree, and otherwise has one finding, a `divergence`, whose location is in `other`. A run with
    no values, or with nothing to compare, raises `ValueError`.
    """
    return Loaded(compare(_report_of(reference), _report_of(other)))


def _report_of(run: Diagnosis | StrPath) -> Report:
    if not isinstance(run, Diagnosis | str | os.PathLike):
        raise TypeError(f"diff() takes traces, reports and paths, not a {type(run).__name__}.")
    return run._report if isinstance(run, Diagnosis) else read_report(run)
