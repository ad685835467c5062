"""The plots of a report, and the SVG that they are drawn in."""

from __future__ import annotations

import html
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from graphscope._render import wording
from graphscope._render.labels import INK, RED, colour_of
from graphscope._render.sheets import trainable_by_module
from graphscope._report.names import numbered, prefixes, printable, ranges, shortened
from graphscope._report.report import LayerRow, ParameterRow, Report, familiar

# A small line chart as SVG, on a white card. The page recolours it by its classes.

WIDTH, HEIGHT = 420, 216
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, WIDTH - 14, 44, HEIGHT - 56
_MARGIN = 13  # outside the axis, for the values that it cannot hold
_MOST_FLAGS = 6
_KEY = 17  # the height of a row of the legend
_DEAD = "rgba(229,57,53,0.22)"
_HUGE = 1e150  # past it, the axis's own arithmetic would overflow


class Line(NamedTuple):
    """One series of a chart."""

    points: tuple[tuple[int, float], ...]
    colour: str
    name: str
    is_joined: bool = True


class Onset(NamedTuple):
    """A finding, at the step where it begins."""

    step: int
    text: str
    colour: str


@dataclass(frozen=True)
class Chart:
    """One plot. The page and the notebook embed its `svg`."""

    title: str
    lines: tuple[Line, ...]
    log: bool
    quantity: str  # what the vertical axis measures
    along: str  # and the horizontal one
    names: tuple[str, ...] = ()  # of the places along x, unless they are steps
    flags: tuple[Onset, ...] = ()
    dead: tuple[int, ...] = ()  # the places along x that get no gradient

    def svg(self) -> str:
        axes = _Axes(self)
        keys = [(line.name, line.colour) for line in self.lines]
        keys += [("no gradient", _DEAD)] * bool(self.dead)
        height = HEIGHT + _KEY * math.ceil(len(keys) / 2) + 4
        parts = [
            f'<rect class="card" width="{WIDTH}" height="{height}" rx="6" fill="white"/>',
            _text(10, 18, self.title, extra=' font-weight="bold" font-size="13"'),
            *self._dead(axes),
            *self._grid(axes),
            *(part for line in self.lines for part in self._line(line, axes)),
            *self._flags(axes),
            *_legend(keys),
        ]
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" font-family="Arial,sans-serif" font-size="12" '
            f'fill="{INK}" role="img" aria-label="{_escape(self.title)}">{"".join(parts)}</svg>'
        )

    def _dead(self, axes: _Axes) -> Iterator[str]:
        for first, last in ranges(self.dead):
            left, right = max(axes.x(first - 0.5), _LEFT), min(axes.x(last + 0.5), _RIGHT)
            names = _escape(numbered(self.names[first : last + 1]))
            yield (
                f'<path class="dead" d="M{left:.1f} {_TOP}H{right:.1f}V{_BOTTOM}H{left:.1f}Z" '
                f'fill="{_DEAD}"><title>{names}: no gradient</title></path>'
            )

    def _grid(self, axes: _Axes) -> Iterator[str]:
        for value, label in axes.ticks():
            y = axes.y(value)
            yield f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="#8884"/>'
            yield _text(_LEFT - 6, y + 4, label, anchor="end")
        if self.names:
            for at, anchor in ((axes.first, "start"), (axes.last, "end")):
                yield _text(axes.x(at), HEIGHT - 25, shortened(self.names[at], 26), anchor=anchor)
        else:
            for at in axes.step_ticks():
                yield _text(axes.x(at), HEIGHT - 25, f"{at:,}", anchor="middle")
        title, middle = ' class="axis" font-style="italic"', (_TOP + _BOTTOM) / 2
        yield _text((_LEFT + _RIGHT) / 2, HEIGHT - 9, self.along, "middle", title)
        turned = f'{title} transform="rotate(-90 16 {middle})"'
        yield _text(16, middle, self.quantity + " (log)" * self.log, "middle", turned)

    def _flags(self, axes: _Axes) -> Iterator[str]:
        for number, flag in enumerate(self.flags[:_MOST_FLAGS]):
            x = axes.x(flag.step)
            stroke = f'stroke="{flag.colour}" stroke-dasharray="4 3"'
            yield f'<path d="M{x:.1f} {_TOP - 16}V{_BOTTOM}" {stroke}/>'
            shift, anchor = (-5, "end") if x > WIDTH / 2 else (5, "start")
            ink = f' class="flag" fill="{flag.colour}"'
            yield _text(x + shift, _TOP - 5 + 13 * number, flag.text, anchor, ink)

    def _line(self, line: Line, axes: _Axes) -> Iterator[str]:
        for held, stretch in itertools.groupby(line.points, lambda point: axes.holds(point[1])):
            points = " ".join(f"{axes.x(at):.1f},{axes.y(value):.1f}" for at, value in stretch)
            if held and line.is_joined:
                yield f'<polyline points="{points}" fill="none" stroke="{line.colour}"/>'
        for at, value in line.points:
            held = axes.holds(value)
            size = 2.5 if axes.count < 60 or not held else 1.5
            where = self.names[at] if self.names else f"step {at:,}"
            yield (
                f'<circle cx="{axes.x(at):.1f}" cy="{axes.y(value):.1f}" r="{size}" '
                f'fill="{line.colour if held else RED}">'
                f"<title>{_escape(where)}: {value:.3g}</title></circle>"
            )


class _Axes:
    """From a chart's values to its pixels. Zero on a log axis lies below it, and NaN above."""

    def __init__(self, chart: Chart) -> None:
        self._log = chart.log
        points = [point for line in chart.lines for point in line.points]
        places = [*(at for at, _ in points), *(flag.step for flag in chart.flags), *chart.dead]
        self.count = len(points)
        self.first, self.last = min(places), max(places)
        self._strays = [value for _, value in points if not self.holds(value)]
        held = [self._scaled(value) for _, value in points if self.holds(value)] or [0.0]
        low, high = min(held), max(held)
        if self._log:
            self._step = float(max(math.ceil((math.ceil(high) - math.floor(low)) / 4), 1))
        else:
            # A loss that hardly moves must look flat, so the axis spans a quarter of it at least.
            span = max(high - low, abs(high) / 4, 1e-30)
            low, high = (low + high - span) / 2, (low + high + span) / 2
            self._step = _tick_spacing(span)
        self._low = math.floor(low / self._step + 1e-9)
        self._high = max(math.ceil(high / self._step - 1e-9), self._low + 1)

    def holds(self, value: float) -> bool:
        return (1 / _HUGE if self._log else -_HUGE) < value < _HUGE

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self._log else value

    def x(self, at: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (at - self.first) / (self.last - self.first or 1)

    def y(self, value: float) -> float:
        if not self.holds(value):
            return _BOTTOM + _MARGIN if value < 1 else _TOP - _MARGIN
        share = (self._scaled(value) / self._step - self._low) / (self._high - self._low)
        return _BOTTOM - (_BOTTOM - _TOP) * share

    def step_ticks(self) -> list[int]:
        """The first step, and a few round ones that leave room for its label."""
        stride = round(_tick_spacing(max(self.last - self.first, 4)))
        after = math.ceil((self.first + stride / 2) / stride) * stride
        return [self.first, *range(after, self.last + 1, stride)]

    def ticks(self) -> Iterator[tuple[float, str]]:
        for number in range(self._low, self._high + 1):
            value = 10 ** (number * self._step) if self._log else number * self._step
            if self.holds(value):
                yield value, f"{value:.4g}"
        for value in {self.y(value): value for value in self._strays}.values():
            yield value, f"{value:.1g}"


def _tick_spacing(span: float) -> float:
    """The smallest round number that divides a span into four parts at most."""
    unit = 10.0 ** math.floor(math.log10(span / 4))
    return next(unit * n for n in (1, 2, 5, 10, 20) if unit * n >= span / 4)


def _escape(words: str) -> str:
    return html.escape(printable(words))


def _legend(keys: list[tuple[str, str]]) -> Iterator[str]:
    for number, (name, colour) in enumerate(keys):
        x, y = 12 + number % 2 * WIDTH // 2, HEIGHT + 10 + number // 2 * _KEY
        yield f'<rect x="{x}" y="{y - 9}" width="10" height="10" rx="2" fill="{colour}"/>'
        yield _text(x + 15, y, shortened(name, 31), extra=' class="key"')


def _text(x: float, y: float, words: str, anchor: str = "start", extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{extra}>{_escape(words)}</text>'


# What is plotted: gradients and outputs by depth, and the losses and the norms over steps.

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
    step = report.steps if report.stepped else None
    yield from _depth("gradient norm", step, names, [row.norm for row in rows], dead)
    yield from _depth("update / weight", step, names, [row.update for row in rows], dead)

    stats = {row.name: row.output for row in report.layers if row.output}
    step = next((row.output_call.step for row in report.layers if row.output_call), None)
    outputs = {familiar(report, row.name): stats[row.name] for row in _innermost(report, stats)}
    yield from _depth("output std", step, outputs, [each.std for each in outputs.values()])
    if any(each.zeros for each in outputs.values()):
        zeros = [100 * each.zeros for each in outputs.values()]
        yield from _depth("zeros in the output (%)", step, outputs, zeros, log=False)


def _innermost(report: Report, modules: Collection[str]) -> list[LayerRow]:
    outer = {prefix for name in modules if name for prefix in ("", *prefixes(name))}
    return [row for row in report.layers if row.name in modules and row.name not in outer]


def _depth(
    quantity: str,
    step: int | None,
    names: Collection[str],
    values: Sequence[float | None],
    dead: Collection[int] = (),
    *,
    log: bool = True,
) -> Iterator[Chart]:
    """Each part of a repeated block gets its own line: one through them all would be a zigzag."""
    parts = list(map(wording.families(names).__getitem__, names))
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
        title = f"{quantity.capitalize()} by depth" + (f", step {step:,}" if step else "")
        along = "layer, in forward order"
        yield Chart(title, tuple(lines), log, quantity, along, tuple(names), dead=tuple(dead))


def over_steps(report: Report) -> Iterator[Chart]:
    flags = tuple(
        Onset(report.onsets[number], f"{number + 1} {finding.kind}", colour_of(finding))
        for number, finding in enumerate(report.findings)
        if number in report.onsets
    )
    if curves := [loss for loss in report.losses if len(loss.history) > 1]:
        finite = [y for loss in curves for _, y in loss.history if math.isfinite(y)] or [0.0]
        is_wide = 0 < min(finite) < max(finite) / 100
        coloured = zip(curves, itertools.cycle(_COLOURS))
        lines = tuple(Line(loss.history, colour, loss.name) for loss, colour in coloured)
        yield Chart("Loss by step", lines, is_wide, "loss", report.unit, flags=flags)
    optimizers = dict.fromkeys(row.optimizer for row in report.parameters if row.history)
    groups = {"": list(report.parameters)}
    if 1 < len(optimizers) <= _MOST_OPTIMIZERS:
        groups = {
            f": {name or 'in no optimizer'}": [r for r in report.parameters if r.optimizer == name]
            for name in optimizers
        }
    for suffix, rows in groups.items():
        if len((lines := tuple(_ranks(rows)))[0].points) > 1:
            title = f"Gradient norms by step{suffix}"
            yield Chart(title, lines, True, "gradient norm", report.unit, flags=flags)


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
