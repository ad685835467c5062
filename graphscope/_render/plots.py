"""What is plotted: gradients and outputs by depth, and the losses and the norms over steps."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

from graphscope._render.chart import Chart, Flag, Line
from graphscope._render.labels import colour_of
from graphscope._render.sheets import trainable_by_module
from graphscope._report.familiar import familiar
from graphscope._report.names import prefixes, without_index
from graphscope._report.report import Report
from graphscope._report.rows import LayerRow, ParameterRow

# Each reads on white and on the page's dark. Red is kept for the values that an axis cannot hold.
_COLOURS = ("#3b7dd8", "#12998a", "#9d62d6", "#c08a00", "#d6609f", "#27a9d1", "#6f9a1e", "#b5703c")
_GREY = "#8b949e"
_RANKS = {"largest": 1, "median": 0.5, "smallest": 0}
_MOST_OPTIMIZERS = 4  # that each get a chart


def by_depth(report: Report) -> Iterator[Chart]:
    """Only the innermost modules: a container's figures would repeat theirs."""
    held = trainable_by_module(report)
    rows: Sequence[LayerRow | ParameterRow] = _innermost(report, held)
    if not rows:
        rows = held.get("", [])
        held = {row.name: [row] for row in rows}
    names = [familiar(report, row.name) for row in rows]
    dead = [at for at, row in enumerate(rows) if all(each.reason for each in held[row.name])]
    yield from _depth("Gradient norm", names, [row.norm for row in rows], dead)
    yield from _depth("Update over weight size", names, [row.update for row in rows], dead)

    stats = {row.name: row.output for row in report.layers if row.output}
    outputs = {familiar(report, row.name): stats[row.name] for row in _innermost(report, stats)}
    yield from _depth("Output std", outputs, [each.std for each in outputs.values()])
    if any(each.zeros for each in outputs.values()):
        zeros = [100 * each.zeros for each in outputs.values()]
        yield from _depth("Zeros in the output (%)", outputs, zeros, log=False)


def _innermost(report: Report, modules: Collection[str]) -> list[LayerRow]:
    outer = {prefix for name in modules if name for prefix in ("", *prefixes(name))}
    return [row for row in report.layers if row.name in modules and row.name not in outer]


def _depth(
    title: str,
    names: Collection[str],
    values: Sequence[float | None],
    dead: Collection[int] = (),
    *,
    log: bool = True,
) -> Iterator[Chart]:
    """Each part of a repeated block gets its own line: one through them all would be a zigzag."""
    parts = ["*".join(without_index(name)) for name in names]
    repeated = [part for part, count in Counter(parts).most_common(len(_COLOURS)) if count > 1]
    series = defaultdict(list)
    for at, (part, value) in enumerate(zip(parts, values, strict=True)):
        if value is not None and at not in dead:
            series[part if part in repeated else ""].append((at, value))
    if series and sum(map(len, series.values())) + len(dead) > 1:
        rest = tuple(series.pop("", ()))
        lines = [Line(tuple(series[part]), _COLOURS[repeated.index(part)], part) for part in series]
        if rest:
            look = (_GREY, "other layers", False) if repeated else (_COLOURS[0], "layers", True)
            lines.append(Line(rest, *look))
        yield Chart(f"{title} by depth", tuple(lines), log, tuple(names), dead=tuple(dead))


def over_steps(report: Report) -> Iterator[Chart]:
    flags = tuple(
        Flag(report.onsets[number], f"{number + 1} {finding.kind}", colour_of(finding))
        for number, finding in enumerate(report.findings)
        if number in report.onsets
    )
    if curves := [loss for loss in report.losses if len(loss.history) > 1]:
        finite = [y for loss in curves for _, y in loss.history if math.isfinite(y)] or [0.0]
        is_wide = 0 < min(finite) < max(finite) / 100
        coloured = zip(curves, itertools.cycle(_COLOURS))
        lines = tuple(Line(loss.history, colour, loss.name) for loss, colour in coloured)
        yield Chart("Loss by step", lines, log=is_wide, flags=flags)
    optimizers = dict.fromkeys(row.optimizer for row in report.parameters if row.history)
    groups = {"": list(report.parameters)}
    if 1 < len(optimizers) <= _MOST_OPTIMIZERS:
        groups = {
            f": {name or 'in no optimizer'}": [r for r in report.parameters if r.optimizer == name]
            for name in optimizers
        }
    for suffix, rows in groups.items():
        if len((lines := tuple(_ranks(rows)))[0].points) > 1:
            yield Chart(f"Gradient norms by step{suffix}", lines, log=True, flags=flags)


def _ranks(rows: list[ParameterRow]) -> Iterator[Line]:
    """The largest, median and smallest norm of each step. A NaN counts as the largest."""
    norms = defaultdict(list)
    for step, norm in sorted(point for row in rows for point in row.history):
        norms[step].append(norm)
    for values in norms.values():
        values.sort(key=lambda norm: (math.isnan(norm), norm))
    for (name, share), colour in zip(_RANKS.items(), _COLOURS, strict=False):
        points = ((step, values[int(share * (len(values) - 1))]) for step, values in norms.items())
        yield Line(tuple(points), colour, name)


def every(report: Report) -> list[Chart]:
    return [*by_depth(report), *over_steps(report)]
