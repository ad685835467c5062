"""Checking a report against what the user says was meant."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from graphscope._facts.history import ParameterState
from graphscope._report.names import did_you_mean, matching, numbered, prefixes
from graphscope._report.report import FROZEN, Report, group

_LISTED = 12  # names, in one line of a message


def changes(report: Report, what: Sequence[str]) -> str | None:
    """Why these modules, parameters, buffers or globs cannot be called fixed, if they cannot."""
    names = _resolve(report, what, report.unchanged)
    changed = [name for name in names if report.unchanged[name] is False]
    unknown = [name for name in names if report.unchanged[name] is None]
    parameters = {row.name for row in report.parameters}
    lines = []
    if moved := [name for name in changed if name in parameters]:
        lines.append(f"These parameters changed: {numbered(moved, _LISTED)}")
    if drifted := [name for name in changed if name not in parameters]:
        lines.append(f"These buffers changed: {numbered(drifted, _LISTED)}")
        lines.append("requires_grad_(False) does not stop a BatchNorm's statistics; .eval() does.")
    if unknown:
        lines.append(
            "These could not be compared, because they are sharded, were freed, or were written to "
            f"before their module's first call: {numbered(unknown, _LISTED)}"
        )
    return "\n".join(lines) or None


def misdirection(report: Report, term: str, what: Sequence[str]) -> str | None:
    """How this loss or term fails to train all of these and nothing else, if it does."""
    known = {row.name: row.trains for row in report.terms} | {
        c.name: c.trains for c in report.losses
    }
    # A term is listed with its weight, as in `0.1 * kl`.
    known = {re.sub(r"^(\S+ \* |-)", "", name): trains for name, trains in known.items()} | known
    if term not in known:
        raise ValueError(f"No loss or term is called {term!r}.{did_you_mean(term, known)}")
    rows = {row.name: row for row in report.parameters}
    wanted = [
        name
        for name in _resolve(report, what, {*rows, *report.unchanged})
        if name in rows and rows[name].reason != FROZEN
    ]
    lines = []
    if not wanted:
        lines.append(f"All of {', '.join(what)} is frozen, so `{term}` cannot train it.")
    if missing := [name for name in wanted if name not in known[term]]:
        reason = rows[missing[0]].reason or ("" if report.stepped else "no update ran in the block")
        lines.append(
            f"`{term}` does not train {group(report, missing)}" + f": {reason}" * bool(reason)
        )
    idle = [n for n in wanted if n in known[term] and rows[n].state is not ParameterState.TRAINING]
    if idle:
        first = rows[idle[0]]
        why = ", ".join(filter(None, (report.causes.get(first.name), str(first.location or ""))))
        lines.append(
            f"`{term}` has a path to {group(report, idle)}, but does not train it. "
            f"The state of {first.name} is {first.state!r}"
            + f" since step {first.since}" * bool(first.since)
            + f": {why}" * bool(why)
        )
    if extra := [name for name in known[term] if name not in wanted]:
        lines.append(f"`{term}` also trains {group(report, extra)}")
        lines += _path(report, term, extra)
    return "\n".join(lines) or None


def _path(report: Report, term: str, parameters: list[str]) -> list[str]:
    """The lines through which the nearest of these parameters gets to the term."""
    graph = report.graph
    places = [
        row.location
        for row in report.terms
        if term in (row.name, row.loss) or row.name.endswith(f" {term}")
    ]
    ends = [node for node in graph if node.variable == term] or [
        node for node in graph if node.location and node.location in places
    ]
    for end in reversed(ends):
        behind = graph.ancestors([end], lambda node: node.live)
        if start := next((n for n in behind if n.live and n.name in parameters), None):
            located = filter(None, (node.location for node in graph.path(start, end)))
            lines = dict.fromkeys(f"  {place}  {place.source.strip()}" for place in located)
            return [f"The path from {start.name}:", *lines]
    return []


def _resolve(report: Report, what: Sequence[str], among: Collection[str]) -> list[str]:
    """The names among these that the user's stand for. One that matches nothing is an error."""
    if not what:
        raise TypeError("Name at least one module, parameter or glob.")
    prefix = f"{report.graph.variable}." if report.graph.variable else ""
    aliases = {each: name for name in among for each in (name, prefix + name)}
    found: list[str] = []
    for pattern in what:
        matches = [pattern] if pattern in among else matching(pattern, aliases)
        if not matches:
            known = {each for name in among for each in (name, *prefixes(name))}
            raise ValueError(
                f"No module or parameter is called {pattern!r}.{did_you_mean(pattern, known)}"
            )
        found += matches
    return sorted(set(found))
