"""Each layer's gradient norm at each step, as an HTML table whose cells can be read on hover.

It is a table, and no image, because an image has no hover and a notebook may strip inline SVG.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator
from html import escape

from graphscope._facts.history import MAX_POINTS, ParameterState, thinned
from graphscope._render import wording
from graphscope._render.html import text
from graphscope._report.names import compact, counted, printable, shortened
from graphscope._report.report import FROZEN, ParameterRow, Report, familiar

_RAMP = ((253, 243, 196), (127, 205, 187), (44, 127, 184), (20, 40, 120))  # from low to high
_OTHERS = {
    "frozen": "#9aa3ad",
    "no gradient": "#f0a35e",
    "zero": "#b05fd1",
    "NaN or infinite": "#e02020",
}
_REACH = 5  # powers of ten from the median, so that one extreme norm does not flatten the scale
_FADED = 100  # times below its own largest norm
_TICKS = 6
_LABEL = "padding:0 8px 0 0;white-space:nowrap;font-size:12px;line-height:15px;border:0"


def table(report: Report, most_rows: int) -> str:
    """It is empty unless some parameter had a gradient, in a run of several steps."""
    steps = _steps(report)
    if len(steps) < 2:
        return ""
    layers = {name: list(_cells(rows, steps)) for name, rows in _layers(report, most_rows)}
    scale = _Scale([each for cells in layers.values() for each in cells])
    unit, width = report.unit, max(min(560 // len(steps), 28), 3)

    def cell(name: str, step: int, value: float | str) -> str:
        reading = value if isinstance(value, str) else f"gradient norm {value:.3g}"
        title = escape(printable(f"{name}, {unit} {step:,}: {reading}"))
        return f'<td title="{title}" style="padding:0;background-color:{scale.colour(value)}"></td>'

    rows = [
        f'<td style="{_LABEL};text-align:right">{text(shortened(name, 40))}</td>'
        + "".join(cell(name, *pair) for pair in zip(steps, cells, strict=True))
        for name, cells in layers.items()
    ]
    spacers = f'<td style="padding:0;width:{width}px;min-width:{width}px"></td>' * len(steps)
    corner = f'<td style="{_LABEL};text-align:right"><i>{{}}</i></td>'
    rows = [corner.format("layer") + spacers, *rows, corner.format(unit) + _axis(steps, width)]
    body = "".join(f'<tr style="background-color:transparent;border:0">{row}</tr>' for row in rows)
    thinning = f" It has {len(steps)} of the {report.steps:,} steps." * (len(steps) < report.steps)
    return (
        '<div class="heat-map tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
        f"<p><b>Gradient norm by layer and {unit}.</b> Hover over a cell to read it.{thinning}</p>"
        '<table style="border-collapse:collapse;table-layout:auto;width:auto;margin:0">'
        f"{body}</table><p>{scale.legend()}</p></div>"
    )


def _steps(report: Report) -> list[int]:
    """The steps whose norms were kept, and those that came after every gradient had stopped."""
    steps = {step for row in report.parameters for step, _ in row.history}
    later = [row.step for row in report.history if steps and row.step > max(steps)]
    return sorted(steps.union(thinned(later, MAX_POINTS, ())))


def _layers(report: Report, most: int) -> Iterator[tuple[str, list[ParameterRow]]]:
    """Past `most` rows, layers that fared alike are joined into the modules around them."""
    modules: defaultdict[Hashable, list[ParameterRow]] = defaultdict(list)
    always_frozen = []
    for row in report.parameters:
        if row.reason == FROZEN:
            always_frozen.append(row)
            continue
        # A weight with no gradient would be hidden by its bias, if they shared a row.
        has_stopped = row.state in (ParameterState.FROZEN, ParameterState.NO_GRADIENT)
        modules[row.name.rpartition(".")[0] or row.name, has_stopped].append(row)
    depth = max(row.name.count(".") for row in report.parameters)
    groups = list(modules.values())
    while len(groups) > most and depth >= 0:
        joined: defaultdict[Hashable, list[ParameterRow]] = defaultdict(list)
        for rows in modules.values():
            path = tuple(rows[0].name.split(".")[:-1][:depth])
            ailing = (row for row in rows if row.state is not ParameterState.TRAINING)
            states = frozenset((row.state, depth and row.since) for row in ailing)
            joined[path, states, _has_faded(rows)] += rows
        groups, depth = list(joined.values()), depth - 1
    taken: set[str] = set()
    everything = [familiar(report, row.name) for row in report.parameters]
    prefix = wording.shared_prefix(row.name for row in report.parameters)
    for rows in groups:
        parts = compact([familiar(report, row.name) for row in rows], everything)
        name = parts[0].removeprefix(prefix) + ", ..." * (len(parts) > 1)
        while name in taken:
            name += "'"
        taken.add(name)
        yield name, rows
    if always_frozen:
        yield counted(len(always_frozen), "other parameter"), always_frozen


def _has_faded(rows: list[ParameterRow]) -> bool:
    histories = [[norm for _, norm in row.history] for row in rows if row.history]
    return bool(histories) and all(norms[-1] * _FADED < max(norms) for norms in histories)


def _cells(rows: list[ParameterRow], steps: list[int]) -> Iterator[float | str]:
    """The norm of a layer's gradients together, or the word for why there is none to colour."""
    histories = [dict(row.history) for row in rows]
    for step in steps:
        if norms := [each[step] for each in histories if step in each]:
            norm = math.hypot(*norms)
            yield (norm or "zero") if math.isfinite(norm) else "NaN or infinite"
        elif all(row.state is ParameterState.FROZEN and step >= (row.since or 0) for row in rows):
            yield "frozen"
        else:
            yield "no gradient"


def _axis(steps: list[int], width: int) -> str:
    """Each label begins at its step's column."""
    span = max(math.ceil(len(steps) / _TICKS), math.ceil(8 * len(str(steps[-1])) / width))
    style = f"{_LABEL};padding:0;text-align:left"
    return "".join(
        f'<td colspan="{min(span, len(steps) - at)}" style="{style}">{steps[at]:,}</td>'
        for at in range(0, len(steps), span)
    )


class _Scale:
    """A logarithmic colour scale, which spans a factor of 100 at least so that noise looks flat."""

    def __init__(self, values: list[float | str]) -> None:
        logs = [math.log10(each) for each in values if not isinstance(each, str)] or [0.0]
        middle = statistics.median(logs)
        self._high = math.ceil(min(max(logs), middle + _REACH))
        self._low = min(math.floor(max(min(logs), middle - _REACH)), self._high - 2)
        self._ends = {self._low: " or less" * (min(logs) < self._low)}
        self._ends[self._high] = " or more" * (max(logs) > self._high)
        self._others = [each for each in _OTHERS if each in values]

    def colour(self, value: float | str) -> str:
        if isinstance(value, str):
            return _OTHERS[value]
        share = min(max((math.log10(value) - self._low) / (self._high - self._low), 0), 1)
        at = min(int(share * (len(_RAMP) - 1)), len(_RAMP) - 2)
        part = share * (len(_RAMP) - 1) - at
        mixed = (round(a + (b - a) * part) for a, b in zip(_RAMP[at], _RAMP[at + 1], strict=True))
        return "#" + "".join(f"{each:02x}" for each in mixed)

    def legend(self) -> str:
        powers = range(self._low, self._high + 1)
        keys: dict[str, float | str] = {
            f"1e{n}{self._ends.get(n, '')}": 10.0 ** min(max(n, -323), 308) for n in powers
        }
        keys |= {each: each for each in self._others}
        swatch = "display:inline-block;width:11px;height:11px;background-color:"
        return " ".join(
            f'<span style="white-space:nowrap;margin-right:8px;font-size:12px">'
            f'<span style="{swatch}{self.colour(value)}"></span> {words}</span>'
            for words, value in keys.items()
        )
