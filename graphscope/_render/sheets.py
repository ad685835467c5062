"""What the tables say, whatever shows them: their columns, and which rows fold into one."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from graphscope._facts.history import thinned
from graphscope._render import wording
from graphscope._report import headline
from graphscope._report.finding import Location, line_of
from graphscope._report.graph import Node, Role
from graphscope._report.names import (
    counted,
    numbered,
    prefixes,
    shape_text,
    size_text,
)
from graphscope._report.outputs import is_activation_row, outliers, outlying_outputs
from graphscope._report.report import (
    FROZEN,
    History,
    HistoryRow,
    LayerRow,
    MemoryRow,
    ParameterRow,
    Report,
    TermRow,
    familiar,
    group,
)

_SHORT = 16  # rows that are read at a glance, so that none need fold
_ALIKE = 10  # the greatest ratio between the values of rows that fold into one
_ODD = 3  # times its peers' median: a row that is so far from all of them is never folded
CODE_WIDTH = 76  # of a line of source in a cell
_MOST_NODES = 1000

Row = TypeVar("Row", ParameterRow, LayerRow)


class Cell(NamedTuple):
    """One entry of a sheet: words, a number, a bar or a sparkline."""

    text: str = ""
    value: float | None = None  # what it sorts by
    bar: float | None = None  # from 0 to 1
    spark: tuple[float, ...] = ()  # each from 0 to 1, or NaN
    code: str = ""  # a line of source
    link: str = ""  # the name or the line by which the page finds it in the graph


@dataclass(frozen=True)
class Sheet:
    """A table that is ready for `terminal` or `html` to show."""

    headings: tuple[str, ...]
    rows: list[list[Cell]]
    remarks: tuple[str, ...] = ()


def parameters(report: Report, *, fold: bool = True) -> Sheet:
    def cells(run: list[ParameterRow]) -> list[Cell]:
        first = run[0]
        norm = _spread(row.norm for row in run)
        if first.reason:  # it sorts below a norm of zero, and what is frozen on purpose comes next
            norm = Cell("none" if fold else first.reason, -1 if first.reason == FROZEN else -2)
        is_old = first.step is not None and first.step < report.steps
        return [
            _name(report, run),
            Cell(shape_text(first.shape), math.prod(first.shape)),
            Cell(f"{first.steps:,}", first.steps),
            norm if norm.text else Cell("none now", -2) if first.history else Cell("got one"),
            _spread(row.update for row in run),
            Cell() if fold and len(rates) == 1 else _spread(row.lr for row in run),
            Cell(f"{first.step:,}", first.step) if is_old else Cell(),
            Cell(spark=spark([row.history for row in run])),
        ]

    rows, rates = list(report.parameters), {row.lr for row in report.parameters} - {None}
    remarks = [f"The learning rate was {rate:.3g}." for rate in rates if fold and len(rates) == 1]
    by_reason = defaultdict(list)
    for row in rows if fold else ():
        by_reason[row.reason].append(row.name)
    for reason in sorted(filter(None, by_reason), key=lambda reason: reason == FROZEN):
        names = group(report, by_reason[reason], limit=4 if reason == FROZEN else 12)
        remarks.append(f"{counted(len(by_reason[reason]), 'parameter')}, {reason}: {names}")
    if fold and len(rows) > _SHORT:
        rows = [row for row in rows if not row.reason]
    runs = _runs(
        rows, lambda row: (row.norm, row.update), lambda row: (row.shape, row.steps, row.step), fold
    )
    headings = (
        "parameter",
        "shape",
        "steps",
        "grad norm",
        "update / weight",
        "lr",
        "at step",
        "trend",
    )
    remarks += _on_norms(report)
    return _sheet(headings, map(cells, runs), remarks, "No parameters were seen.")


def layers(report: Report, *, fold: bool = True) -> Sheet:
    rows = [row for row in report.layers if not is_activation_row(row.name)]
    remarks, held = [], trainable_by_module(report)
    idle = {name for name, inside in held.items() if all(row.reason for row in inside)}
    if fold and len(rows) > _SHORT:
        if names := [familiar(report, row.name) for row in rows if row.name in idle]:
            remarks.append(f"{counted(len(names), 'module')} with no gradient: {numbered(names)}")
        rows = [row for row in rows if row.norm is not None]
    sizes = [row.norm for row in rows if row.norm and 0 < row.norm < math.inf]
    low = math.floor(math.log10(min(sizes, default=1))) - 1
    high = math.ceil(math.log10(max(sizes, default=1)))

    def step_of(row: LayerRow) -> int:
        return max((each.step or 0 for each in held.get(row.name, ())), default=0)

    def cells(run: list[LayerRow]) -> list[Cell]:
        norm, step = _spread(row.norm for row in run), step_of(run[0])
        has_bar = norm.value and 0 < norm.value < math.inf
        bar = (math.log10(norm.value) - low) / (high - low) if norm.value and has_bar else None
        return [
            _name(report, run),
            Cell("none", -1) if run[0].name in idle else norm,
            Cell(value=norm.value, bar=bar),
            _spread(row.update for row in run),
            Cell(f"{step:,}", step) if 0 < step < report.steps else Cell(),
            _size(sum(row.saved for row in run)),
        ]

    runs = _runs(rows, lambda row: (row.norm, row.update), step_of, fold)
    headings = (
        "layer",
        "grad norm",
        "log scale",
        "update / weight",
        "at step",
        "saved for backward",
    )
    remarks += _on_norms(report)
    return _sheet(headings, map(cells, runs), remarks, "No modules were seen.")


def _on_norms(report: Report) -> list[str]:
    clipping = [f"The norms are after clipping. {each}" for each in headline.clipping(report)]
    step = f"The figures are of step {report.steps:,}, unless a row gives another."
    return [
        *[step] * bool(report.stepped and report.parameters),
        *clipping,
        *headline.sharding(report),
    ]


def history(report: Report, *, fold: bool = True) -> Sheet:
    def cells(row: HistoryRow) -> list[Cell]:
        figures = (row.loss, row.lr, row.grad_norm, row.clipped_norm)
        spike = Cell("spike", 1) if row.spike else Cell()
        return [Cell(f"{row.step:,}", row.step), *(_spread([each]) for each in figures), spike]

    by_step = {row.step: row for row in report.history}
    landmarks = {row.step for row in report.history if row.spike}
    landmarks |= {row.since for row in report.parameters if row.since}
    steps = thinned(list(by_step), _SHORT if fold else _MOST_NODES, landmarks)
    remarks = headline.sharding(report)
    if len(steps) < len(by_step):
        remarks.append(
            f"These are {len(steps):,} of {len(by_step):,} steps, with each spike and each step in "
            "which a parameter's state began."
        )
    headings = ("step", "loss", "lr", "grad norm", "after clipping", "spike")
    return _sheet(headings, (cells(by_step[n]) for n in steps), remarks, "No step was seen.")


def trainable_by_module(report: Report) -> dict[str, list[ParameterRow]]:
    """A module with none, such as an activation, has no gradient to miss."""
    held = defaultdict(list)
    for row in report.parameters:
        for module in ("", *prefixes(row.name)) if row.reason != FROZEN else ():
            held[module].append(row)
    return dict(held)


def outputs(report: Report, *, fold: bool = True) -> Sheet:
    """The second half of `t.layers`, under `values=True`."""
    rows = [row for row in report.layers if row.output]
    stats = {row.name: row.output for row in rows if row.output}
    odd = {
        name
        for peers in _peers(rows)
        for name in outlying_outputs({row.name: stats[row.name] for row in peers})
    }

    def cells(run: list[LayerRow]) -> list[Cell]:
        found = [stats[row.name] for row in run]
        zeros, broken = max(each.zeros for each in found), max(each.non_finite for each in found)
        calls = {row.output_call for row in run if row.output_call and row.output_call.calls > 1}
        which = [f"{each.number} of {each.calls}" for each in calls]
        return [
            _name(report, run),
            Cell(which[0] if len(which) == 1 else "various" * bool(which)),
            _spread([min(each.min for each in found)]),
            _spread([max(each.max for each in found)]),
            _spread(each.mean for each in found),
            _spread(each.std for each in found),
            Cell(wording.share(zeros), zeros),
            Cell(wording.share(broken), broken) if broken else Cell(),
        ]

    def traits(row: LayerRow) -> Hashable:
        output = stats[row.name]
        return row.name in odd and row.name, round(output.zeros * 4), bool(output.non_finite)

    shown = [row.output_call for row in rows if row.output_call]
    remarks = [f"The outputs are of step {each.step:,}." for each in shown[:1] if each.step]
    if any(each.calls > 1 for each in shown):
        remarks.append(
            "A layer that ran several times shows its worst call: the one with the most "
            "non-finite values, or else the most zeros or saturation."
        )
    runs = _runs(rows, lambda row: (stats[row.name].std,), traits, fold)
    headings = ("output of", "call", "min", "max", "mean", "std", "zeros", "non-finite")
    return _sheet(headings, map(cells, runs), remarks, "")


def terms(report: Report, *, fold: bool = True) -> Sheet:
    def cells(term: TermRow) -> list[Cell]:
        names = group(report, term.trains, limit=8 if fold else len(term.trains))
        return [
            Cell(term.name),
            Cell(term.loss) if len(report.losses) > 1 else Cell(),
            _where(term.location),
            _spread([term.value]),
            _spread([term.norm]),
            _spread([term.cosine]),
            Cell(f"{names} ({len(term.trains):,})" if names else "nothing", len(term.trains)),
        ]

    remarks = []
    for column, numbers in (
        ("Values", {term.step for term in report.terms}),
        ("Norms and cosines", {term.norm_step for term in report.terms}),
    ):
        if known := sorted(filter(None, numbers)):
            listed = ", ".join(f"{number:,}" for number in known)
            remarks.append(f"{column} are from step{'s' * (len(known) > 1)} {listed}.")
    for loss in report.losses:
        if len(loss.history) > 1:
            (start, first), (end, last) = loss.history[0], loss.history[-1]
            course = sparkline(spark([loss.history], log=False), "_.-~^") if fold else ""
            steps = f"steps {start:,} to {end:,}"
            remarks.append(f"`{loss.name}`, {steps}: {first:.3g} -> {last:.3g}  {course}")
    headings = ("term", "of", "where", "value", "norm", "cosine", "trains")
    return _sheet(headings, map(cells, report.terms), remarks, "No loss was seen.")


def memory(report: Report, *, fold: bool = True) -> Sheet:
    lines: defaultdict[Hashable, list[MemoryRow]] = defaultdict(list)
    for row in report.memory:
        lines[line_of(row.location)].append(row)
    sized = [(sum(row.bytes for row in rows), rows) for rows in lines.values()]
    sized.sort(key=lambda pair: -pair[0])
    total = sum(size for size, _ in sized)

    def cells(size: int, rows: list[MemoryRow]) -> list[Cell]:
        share, place = size / (total or 1), rows[0].location
        modules = numbered([familiar(report, row.module) for row in rows if row.module], limit=2)
        words = Cell(modules, code=wording.snippet(place, CODE_WIDTH) if place else "")
        return [_where(place), _size(size), Cell(f"{share:.0%}", share, bar=share), words]

    shown = sized[:_SHORT] if fold else sized
    remarks = [f"{size_text(total)} kept for backward, not counting parameters."] if sized else []
    if rest := sized[len(shown) :]:
        size = size_text(sum(size for size, _ in rest))
        remarks.insert(0, f"and {counted(len(rest), 'more line')}, with {size}")
    headings = ("line", "saved", "share", "source and module")
    rows = (cells(*each) for each in shown)
    return _sheet(headings, rows, remarks, "No saved tensors were seen.")


def distances(report: Report, *, fold: bool = True) -> Sheet:
    rows = (
        [
            Cell(row.name, link=row.name),
            *(_spread([each]) for each in (row.output, row.gradient, row.update)),
        ]
        for row in report.distances
    )
    scale = "A distance is 0 for equal values, and 1 for unrelated ones."
    remarks = [scale] if report.distances else []
    headings = ("layer", "output", "gradient", "update")
    return _sheet(headings, rows, remarks, "Only the result of diff() has distances.")


def operations(report: Report) -> Sheet:
    """`t.graph`, in which `#3` stands for `t.graph[3]`."""
    graph = report.graph
    numbers = {node.id: number for number, node in enumerate(graph)}

    def cells(node: Node) -> list[Cell]:
        what = wording.node_name(report, node)
        if node.inputs or node.call is not None:
            call = f"{node.name}({', '.join(f'#{numbers[each.id]}' for each in node.inputs)})"
            what = f"{node.variable} = {call}" if node.variable else call
        inside = familiar(report, node.module) if node.role is not Role.PARAMETER else ""
        return [
            Cell(str(numbers[node.id])),
            Cell(what + (" (no grad)" if node.role is Role.OPERATION and not node.live else "")),
            Cell("" if node.shape is None else shape_text(node.shape)),
            Cell(" ".join(filter(None, (str(node.location or ""), inside)))),
            Cell(wording.brief(node.value, node.shape)),
            _spread([node.grad.norm] if node.grad else []),
        ]

    nodes, remarks = list(graph), [wording.graph_caption(graph)]
    if len(nodes) > _MOST_NODES:
        remarks.append(f"These are the last {_MOST_NODES:,}. The page shows all.")
    headings = ("#", "node", "shape", "where", "value", "grad norm")
    return _sheet(headings, map(cells, nodes[-_MOST_NODES:]), remarks, "")


def _sheet(
    headings: tuple[str, ...], rows: Iterable[list[Cell]], remarks: Sequence[str], empty: str
) -> Sheet:
    """Leave out the columns in which nothing was measured."""
    rows = list(rows)
    used = [at for at in range(len(headings)) if any(row[at] != Cell() for row in rows)]
    said = tuple(remarks) or (empty,) * bool(empty and not rows)
    return Sheet(tuple(headings[at] for at in used), [[r[at] for at in used] for r in rows], said)


def _runs(
    rows: list[Row],
    numbers: Callable[[Row], Iterable[float | None]],
    traits: Callable[[Row], Hashable],
    fold: bool,
) -> list[list[Row]]:
    """Gather the same part of successive layers, while its traits and numbers stay alike."""
    if not fold or len(rows) <= _SHORT:
        return [[row] for row in rows]
    odd: set[str] = set()
    for peers in _peers(rows):
        for column in zip(*map(numbers, peers), strict=True):
            sizes = zip(peers, column, strict=True)
            logs = {row.name: math.log(size) for row, size in sizes if size and size > 0}
            odd |= outliers(logs, math.log(_ODD))
    family = wording.families(row.name for row in rows)
    runs: list[list[Row]] = []
    latest: dict[Hashable, list[Row]] = {}
    for row in rows:
        key = row.name if row.name in odd else family[row.name], traits(row)
        run = latest.get(key)
        if not (run and all(map(_alike, numbers(run[0]), numbers(row)))):
            run = latest[key] = []
            runs.append(run)
        run.append(row)
    return runs


def _peers(rows: list[Row]) -> Iterable[list[Row]]:
    """The same part of each layer."""
    peers, family = defaultdict(list), wording.families(row.name for row in rows)
    for row in rows:
        peers[family[row.name]].append(row)
    return peers.values()


def _alike(one: float | None, other: float | None) -> bool:
    if one and other and math.isfinite(one) and math.isfinite(other):
        return 1 / _ALIKE < one / other < _ALIKE
    return str(one) == str(other)


def _name(report: Report, run: list[Row]) -> Cell:
    names = [familiar(report, row.name) for row in run]
    return Cell(wording.run_name(names) or "(the model)", link=run[0].name)


def _where(place: Location | None) -> Cell:
    return Cell(str(place or "unknown"), link=str(place or ""))


def _size(size: int) -> Cell:
    return Cell(size_text(size), size) if size else Cell()


def _spread(values: Iterable[float | None]) -> Cell:
    """`0.123`, or `0.12..0.3` for a folded row."""
    known = [value for value in values if value is not None]
    if not known:
        return Cell()
    low, high = f"{min(known):.2g}", f"{max(known):.2g}"
    return Cell(f"{known[0]:.3g}" if low == high else f"{low}..{high}", max(known))


def spark(histories: list[History], *, log: bool = True, stretches: int = 8) -> tuple[float, ...]:
    """The course of the mean, in a few stretches of steps."""
    by_step = defaultdict(list)
    for history in histories:
        for step, value in history:
            by_step[step].append(value)
    course = [sum(values) / len(values) for _, values in sorted(by_step.items())]
    count = min(len(course), stretches)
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


def sparkline(heights: Iterable[float], levels: str) -> str:
    top = len(levels) - 1
    return "".join("!" if math.isnan(height) else levels[round(height * top)] for height in heights)
