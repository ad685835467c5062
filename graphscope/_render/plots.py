"""What is plotted: norms and updates by depth, and the loss and the norms over steps."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from graphscope._render.chart import Chart, Flag, Line
from graphscope._render.labels import colour_of
from graphscope._report.familiar import familiar
from graphscope._report.names import prefixes, without_index
from graphscope._report.report import Report
from graphscope._report.rows import LayerRow, ParameterRow

_BLUE, _PURPLE, _TEAL = "#2563b0", "#7c3aad", "#0f766e"
_COLOURS = (_BLUE, _TEAL, _PURPLE, "#8a6d00", "#59636e", "#0e8fb5")  # red is for strays
_RANKS = (("largest", _PURPLE, 1), ("median", _BLUE, 0.5), ("smallest", _TEAL, 0))


def by_depth(report: Report) -> Iterator[Chart]:
    """The innermost modules that got a gradient. A container's norm would only repeat theirs."""
    fed = [row for row in report.layers if row.norm is not None]
    containers = {prefix for row in fed if row.name for prefix in ("", *prefixes(row.name))}
    rows: list[LayerRow | ParameterRow] = [row for row in fed if row.name not in containers]
    rows = rows or [row for row in report.parameters if row.norm is not None]
    names = tuple(familiar(report, row.name) for row in rows)
    # Each part of a repeated block gets its own line: one through them all would be a zigzag.
    parts = [without_index(name) for name in names]
    parts = parts if len(set(parts)) < len(parts) else [()] * len(parts)
    for title, values in (
        ("Gradient norm by depth", [row.norm for row in rows]),
        ("Update over weight size, by depth", [row.update for row in rows]),
    ):
        series = defaultdict(list)
        for at, (part, value) in enumerate(zip(parts, values, strict=True)):
            if value is not None:
                series[part].append((at, value))
        if sum(map(len, series.values())) > 1:
            coloured = zip(series.values(), itertools.cycle(_COLOURS))
            lines = tuple(Line(tuple(points), colour) for points, colour in coloured)
            yield Chart(title, lines, log=True, names=names)


def over_steps(report: Report) -> Iterator[Chart]:
    flags = tuple(
        Flag(report.onsets[number], f"{number + 1} {finding.kind}", colour_of(finding))
        for number, finding in enumerate(report.findings)
        if number in report.onsets
    )
    losses = report.losses[0].history if report.losses else ()
    if len(losses) > 1:
        finite = [loss for _, loss in losses if math.isfinite(loss)] or [0.0]
        is_wide = 0 < min(finite) < max(finite) / 100
        yield Chart("Loss by step", (Line(losses, _BLUE),), log=is_wide, flags=flags)
    norms = defaultdict(list)
    for row in report.parameters:
        for step, norm in row.history:
            norms[step].append(norm)
    if len(norms) > 1:
        # A NaN counts as the largest, where it is seen.
        ranked = [
            (step, sorted(values, key=lambda norm: (math.isnan(norm), norm)))
            for step, values in sorted(norms.items())
        ]
        lines = tuple(
            Line(
                tuple((step, values[int(share * (len(values) - 1))]) for step, values in ranked),
                colour,
                name,
            )
            for name, colour, share in _RANKS
        )
        yield Chart("Gradient norms by step", lines, log=True, flags=flags)


def every(report: Report) -> list[Chart]:
    return [*by_depth(report), *over_steps(report)]
