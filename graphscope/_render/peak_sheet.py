"""What the table `t.peak` says, whatever shows it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from graphscope._facts.memory import Category, Phase
from graphscope._render import wording
from graphscope._render.sheets import CODE_WIDTH, Cell, Sheet, memory
from graphscope._report.finding import line_of
from graphscope._report.names import counted, shape_text, size_text
from graphscope._report.report import PeakMoment, PeakRow, Report

_MOST_LINES = 10
_LEAST_SHARE = 0.005
# These have a tensor for each parameter, and the line that made it is of little interest.
_OF_PARAMETERS = (Category.PARAMETERS, Category.GRADIENTS, Category.OPTIMIZER_STATE)


def peak(report: Report, *, fold: bool = True) -> Sheet:
    moment = report.peak_moment
    if moment is None:
        option = "memory=True" if report.way_in == "python" else "--memory"
        return Sheet((), [], (f"The peak was not measured: it needs {option} and a forward pass.",))
    total = sum(row.bytes for row in report.peak)
    lines = _by_line(report.peak) if fold else [[row] for row in report.peak]
    large = [rows for rows in lines if _size(rows) >= _LEAST_SHARE * total]
    shown = (large or lines)[:_MOST_LINES] if fold else lines
    remarks = list(_remarks(moment, report.peak))
    if rest := lines[len(shown) :]:
        size = size_text(sum(map(_size, rest)))
        remarks.insert(0, f"and {counted(len(rest), 'more row')}, with {size}")
    headings = ("category", "size", "share", "tensors, and the line that made them")
    return Sheet(headings, [_cells(rows, total) for rows in shown], tuple(remarks))


def in_diagnosis(report: Report) -> Sheet:
    """The peak, if it was measured. A report from before format 4 has only what lines saved."""
    if report.peak_moment:
        return peak(report)
    return memory(report) if report.out_of_memory and report.memory else Sheet((), [])


def _by_line(rows: tuple[PeakRow, ...]) -> list[list[PeakRow]]:
    lines: defaultdict[object, list[PeakRow]] = defaultdict(list)
    for row in rows:
        line = line_of(row.location) or row.holder
        lines[row.category, None if row.category in _OF_PARAMETERS else line].append(row)
    return sorted(lines.values(), key=lambda each: -_size(each))


def _size(rows: list[PeakRow]) -> int:
    return sum(row.bytes for row in rows)


def _cells(rows: list[PeakRow], total: int) -> list[Cell]:
    size, count = _size(rows), sum(row.tensors for row in rows)
    largest = max(rows, key=lambda row: row.bytes / (row.tensors or 1))
    what = shape_text(largest.shape) + (f" and {count - 1:,} more" if count > 1 else "")
    if len(rows) > 1 and largest.category in _OF_PARAMETERS:
        origin = Cell(what)
    elif place := largest.location:
        origin = Cell(f"{what}, {place}", code=wording.snippet(place, CODE_WIDTH))
    else:
        origin = Cell(f"{what}, held by {largest.holder}" if largest.holder else what)
    share = size / (total or 1)
    return [
        Cell(largest.category),
        Cell(size_text(size), size),
        Cell(wording.share(share), share),
        origin,
    ]


def _remarks(moment: PeakMoment, rows: tuple[PeakRow, ...]) -> Iterator[str]:
    sizes: Counter[str] = Counter()
    for row in rows:
        sizes[row.category] += row.bytes
    total, when = sizes.total(), _when(moment)
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in sizes.most_common())
    if moment.failed:
        wanted = size_text(moment.requested) if moment.requested else "memory"
        yield f"Allocating {wanted} on {moment.device} failed {when}."
        yield f"The tensors that were alive then took {size_text(total)}: {parts or 'none'}."
    else:
        yield f"The peak on {moment.device} was {size_text(total)}, {when}: {parts}."
    if moment.allocated is not None:
        whole, rest = size_text(moment.allocated), size_text(max(moment.allocated - total, 0))
        yield f"The allocator counted {whole}, so {rest} is not accounted for."


def _when(moment: PeakMoment) -> str:
    step = f"in step {moment.step:,}"
    if moment.location is None:
        return step
    if moment.phase == Phase.BACKWARD:
        return f"{step}, in the backward pass of {moment.location}"
    if moment.phase == Phase.UPDATE:
        return f"{step}, in the optimizer's step at {moment.location}"
    return f"{step}, at {moment.location}"
