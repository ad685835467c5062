"""Calling parameters and modules what the user calls them."""

from __future__ import annotations

from collections.abc import Collection

from graphscope._report.names import summarise
from graphscope._report.report import Report


def variable(report: Report) -> str:
    """`policy.`, if names leave out the variable that holds the model."""
    full, name = next(iter(report.aliases.items()), ("", ""))
    return full.removesuffix(name)


def familiar(report: Report, name: str) -> str:
    """`policy.0.weight`, where a Sequential's own name for it says nothing."""
    return variable(report) + name if name[:1].isdigit() else name


def group(report: Report, names: Collection[str], limit: int = 4) -> str:
    """Many parameters in few words."""
    everything = [familiar(report, row.name) for row in report.parameters]
    return summarise([familiar(report, name) for name in names], everything, limit)
