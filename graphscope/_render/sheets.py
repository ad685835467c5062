"""What the four tables say, whatever shows them: their columns, and which rows fold into one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from graphscope._render import wording
from graphscope._report.familiar import familiar, group
from graphscope._report.finding import Location
from graphscope._report.names import counted, numbered, shape_text, size_text, without_index
from graphscope._report.report import Report
from graphscope._report.rows import FROZEN, History, LayerRow, MemoryRow, ParameterRow

_SHORT = 16  # rows that are read at a glance, so that none need fold
_ALIKE = 10  # the greatest ratio between the values of rows that fold into one
_SPARK = 8
_CODE = 76

Row = TypeVar("Row", ParameterRow, LayerRow)


class Cell(NamedTuple):
    """One entry of a sheet: words, a number, a bar or a sparkline."""

    text: str = ""
    value: float | None = None  # what it sorts by
    bar: float | None = None  # from 0 to 1
    spark: tuple[float, ...] = ()  # each from 0 to 1, or NaN
    code: str = ""  # a line of source, shown below


@dataclass(frozen=True)
class Sheet:
    """A table that is ready for `columns` or `html`. A short row's last cell spans the rest."""

    headings: tuple[str, ...]
    rows: list[list[Cell]]
    remarks: tuple[str, ...] = ()


def parameters(report: Report, *, fold: bool = True) -> Sheet:
    def cells(run: list[ParameterRow]) -> list[Cell]:
        first = run[0]
        shape = Cell(shape_text(first.shape), math.prod(first.shape))
        start = [_name(report, run), shape, Cell(f"{first.steps:,}", first.steps)]
        if first.reason:
            return [*start, Cell(first.reason)]
        norm = _spread(row.norm for row in run)
        trend = Cell(spark=_spark([row.history for row in run]))
        update = _spread(row.update for row in run)
        return [*start, norm if norm.text else Cell("got one"), update, trend]

    rows, remarks = list(report.parameters), []
    if fold and len(rows) > _SHORT:
        starved = defaultdict(list)
        for row in rows:
            starved[row.reason].append(row.name)
        for reason in sorted(filter(None, starved), key=lambda reason: reason == FROZEN):
            names = group(report, starved[reason], limit=4 if reason == FROZEN else 12)
            remarks.append(f"{counted(len(starved[reason]), 'parameter')}, {reason}: {names}")
        rows = [row for row in rows if not row.reason]
    runs = _runs(rows, lambda row: (row.shape, row.steps), fold=fold)
    headings = ("parameter", "shape", "steps", "norm", "update", "trend")
    return _sheet(headings, map(cells, runs), remarks, "No parameters were seen.")


def layers(report: Report, *, fold: bool = True) -> Sheet:
    rows, remarks = list(report.layers), []
    if fold and len(rows) > _SHORT:
        if idle := [row for row in rows if row.norm is None]:
            names = [row.name for row in idle]
            remarks.append(f"{counted(len(idle), 'module')} with no gradient: {numbered(names)}")
        rows = [row for row in rows if row.norm is not None]
    sizes = [row.norm for row in rows if row.norm and 0 < row.norm < math.inf]
    low = math.floor(math.log10(min(sizes, default=1))) - 1
    high = math.ceil(math.log10(max(sizes, default=1)))

    def cells(run: list[LayerRow]) -> list[Cell]:
        norm = _spread(row.norm for row in run)
        has_bar = norm.value and 0 < norm.value < math.inf
        bar = (math.log10(norm.value) - low) / (high - low) if norm.value and has_bar else None
        update, saved = _spread(row.update for row in run), _size(sum(row.saved for row in run))
        return [_name(report, run), norm, Cell(value=norm.value, bar=bar), update, saved]

    runs = _runs(rows, lambda row: None, fold=fold)
    headings = ("layer", "norm", "log scale", "update", "saved")
    return _sheet(headings, map(cells, runs), remarks, "No modules were seen.")


def terms(report: Report, *, fold: bool = True) -> Sheet:
    def trains(names: tuple[str, ...]) -> Cell:
        text = f"{group(report, names, limit=8 if fold else len(names))} ({len(names):,})"
        return Cell(text if names else "nothing", len(names))

    rows = [
        [Cell(t.name), _where(t.location), _spread([t.value]), _spread([t.norm]), trains(t.trains)]
        for t in report.terms
    ]
    losses = report.losses[0].history if report.losses else ()
    if fold and len(losses) > 1:
        (start, first), (end, last) = losses[0], losses[-1]
        course = Cell(f"{first:.3g} -> {last:.3g}  ", spark=_spark([losses], log=False))
        rows.append([Cell("whole loss"), Cell(f"steps {start:,}-{end:,}"), course])
    headings = ("term", "where", "value", "norm", "trains")
    return _sheet(headings, rows, (), "No loss was seen.")


def memory(report: Report, *, fold: bool = True) -> Sheet:
    lines: defaultdict[Hashable, list[MemoryRow]] = defaultdict(list)
    for number, row in enumerate(report.memory):
        place = row.location
        lines[(place.file, place.line) if place and fold else number].append(row)
    sized = [(sum(row.bytes for row in rows), rows) for rows in lines.values()]
    sized.sort(key=lambda pair: -pair[0])
    total = sum(size for size, _ in sized)

    def cells(size: int, rows: list[MemoryRow]) -> list[Cell]:
        share, place = size / (total or 1), rows[0].location
        modules = numbered([row.module for row in rows if row.module], limit=2)
        words = Cell(modules, code=wording.snippet(place, _CODE) if place else "")
        return [_where(place), _size(size), Cell(f"{share:.0%}", share, bar=share), words]

    shown = sized[:_SHORT] if fold else sized
    remarks = [f"{size_text(total)} kept for backward, not counting parameters."] if sized else []
    if rest := sized[len(shown) :]:
        size = size_text(sum(size for size, _ in rest))
        remarks.insert(0, f"and {counted(len(rest), 'more line')}, with {size}")
    headings = ("line", "saved", "share", "module")
    return _sheet(
        headings, (cells(*each) for each in shown), remarks, "No saved tensors were seen."
    )


BY_NAME = {sheet.__name__: sheet for sheet in (parameters, layers, terms, memory)}


def _sheet(
    headings: tuple[str, ...], rows: Iterable[list[Cell]], remarks: Sequence[str], empty: str
) -> Sheet:
    """Leave out the columns in which nothing was measured."""
    rows = list(rows)
    used = sorted({at for row in rows for at, cell in enumerate(row) if cell != Cell()})
    kept = [[row[at] for at in used if at < len(row)] for row in rows]
    return Sheet(tuple(headings[at] for at in used), kept, tuple(remarks or [empty][len(rows) :]))


def _runs(rows: list[Row], traits: Callable[[Row], Hashable], *, fold: bool) -> list[list[Row]]:
    """Gather the same part of successive layers, for as long as its numbers stay alike."""
    if not fold or len(rows) <= _SHORT:
        return [[row] for row in rows]
    runs: list[list[Row]] = []
    latest: dict[Hashable, list[Row]] = {}
    for row in rows:
        key = without_index(row.name), traits(row)
        run = latest.get(key)
        if not (run and _alike(run[0].norm, row.norm) and _alike(run[0].update, row.update)):
            run = latest[key] = []
            runs.append(run)
        run.append(row)
    return runs


def _alike(one: float | None, other: float | None) -> bool:
    if one and other and math.isfinite(one) and math.isfinite(other):
        return 1 / _ALIKE < one / other < _ALIKE
    return str(one) == str(other)


def _name(report: Report, run: list[Row]) -> Cell:
    names = [familiar(report, row.name) for row in run]
    return Cell(numbered(names) or "(the model)")


def _where(place: Location | None) -> Cell:
    return Cell(str(place or "unknown"))


def _size(size: int) -> Cell:
    return Cell(size_text(size), size) if size else Cell()


def _spread(values: Iterable[float | None]) -> Cell:
    """`0.123`, or `0.12..0.3` for a folded row."""
    known = [value for value in values if value is not None]
    if not known:
        return Cell()
    low, high = f"{min(known):.2g}", f"{max(known):.2g}"
    return Cell(f"{known[0]:.3g}" if low == high else f"{low}..{high}", max(known))


def _spark(histories: list[History], *, log: bool = True) -> tuple[float, ...]:
    """The course of the mean, in a few stretches of steps."""
    by_step = defaultdict(list)
    for history in histories:
        for step, value in history:
            by_step[step].append(value)
    course = [sum(values) / len(values) for _, values in sorted(by_step.items())]
    count = min(len(course), _SPARK)
    parts = (
        course[len(course) * n // count : len(course) * (n + 1) // count] for n in range(count)
    )
    means = [sum(part) / len(part) for part in parts]
    if log:
        means = [math.log10(max(mean, 1e-45)) for mean in means]
    finite = list(filter(math.isfinite, means)) or [0.0]
    # Noise must look flat: the full height is at least a factor of 10, or half of the loss.
    height = max(max(finite) - min(finite), 1 if log else abs(max(finite)) / 2) or 1
    middle = (max(finite) + min(finite)) / 2
    heights = (0.5 + (m - middle) / height if math.isfinite(m) else math.nan for m in means)
    return tuple(heights) if count > 1 else ()
