"""The table that opens a diagnosis: every parameter, grouped by what happened to it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable

from graphscope._facts.history import ParameterState
from graphscope._render.sheets import Cell, Sheet
from graphscope._render.wording import shared_prefix
from graphscope._report.names import compact
from graphscope._report.report import ParameterRow, Report, familiar

_MOST_ROWS = 7
_ROOM = 50  # characters, for the names in one row


def states(report: Report) -> Sheet:
    """It is empty if all parameters train or no backward pass ended, which one line can say."""
    rows = report.parameters
    if report.comparison:
        return Sheet((), [])  # it is about what differs, and not about what trains
    if not report.steps or all(row.state is ParameterState.TRAINING for row in rows):
        return Sheet((), [])
    names = {row.name: familiar(report, row.name) for row in rows}
    prefix = shared_prefix(names.values())
    names = {name: shown.removeprefix(prefix) for name, shown in names.items()}

    def cells(group: list[ParameterRow]) -> list[Cell]:
        return [
            Cell(_names([names[row.name] for row in group], names.values()), link=group[0].name),
            Cell(group[0].state.value),
            Cell(_since(group)),
            Cell(_why(report, group)),
        ]

    remarks = (f"All names begin with `{prefix}`",) if prefix else ()
    return Sheet(("parameters", "state", "since", "why"), [*map(cells, _groups(report))], remarks)


def _groups(report: Report) -> list[list[ParameterRow]]:
    """Rows are merged, in ever larger groups, until the table is short enough to take in."""
    accused = {name for finding in report.alarms for name in finding.parameters}

    def cause(row: ParameterRow) -> Hashable:
        return report.causes.get(row.name, row.reason)

    keys: list[Callable[[ParameterRow], Hashable]] = [
        lambda row: (cause(row), row.location and str(row.location), row.since),
        lambda row: (cause(row), row.location and str(row.location)),
        cause,
        lambda row: row.name in accused,
    ]
    for key in keys:
        groups: defaultdict[Hashable, list[ParameterRow]] = defaultdict(list)
        for row in report.parameters:
            groups[row.state, row.state is ParameterState.TRAINING or key(row)].append(row)
        if len(groups) <= _MOST_ROWS:
            break

    def position(group: list[ParameterRow]) -> tuple[bool, bool, bool]:
        state, is_accused = group[0].state, group[0].name in accused
        return state is not ParameterState.TRAINING, not is_accused, state is ParameterState.FROZEN

    return sorted(groups.values(), key=position)


def _names(names: list[str], among: Collection[str]) -> str:
    parts = compact(names, among)
    shown = 1
    while shown < len(parts) and len(", ".join(parts[: shown + 1])) <= _ROOM:
        shown += 1
    text = ", ".join(parts[:shown]) + ", ..." * (shown < len(parts))
    if len(parts[0]) > _ROOM and len(names) > 1:
        text = f"{compact(names[:1], among)[0]}, ..."
    return f"{text} ({len(names):,})" if len(names) > 1 else text


def _since(group: list[ParameterRow]) -> str:
    steps = {row.since for row in group if row.since}
    if not steps or group[0].state is ParameterState.TRAINING:
        return ""
    return f"step {min(steps):,}" + f"-{max(steps):,}" * (len(steps) > 1)


def _why(report: Report, group: list[ParameterRow]) -> str:
    if group[0].state is ParameterState.TRAINING:
        norms = [row.norm for row in group if row.norm and math.isfinite(row.norm)]
        ends = list(dict.fromkeys(f"{end(norms):.2g}" for end in (min, max))) if norms else []
        return f"gradient norm{'s' * (len(ends) > 1)} {' to '.join(ends)}" if ends else ""
    causes = dict.fromkeys(report.causes.get(row.name, row.reason) for row in group)
    if len(causes) > 1:
        return f"{len(causes)} causes"
    places = list(dict.fromkeys(str(row.location) for row in group if row.location))
    return ", ".join(filter(None, [*causes, *places[:1], "..." * (len(places) > 1)]))
