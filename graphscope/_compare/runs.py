"""`compare`: the report on two runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from graphscope._compare.finding import finding
from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, Evidence
from graphscope._compare.side import OPAQUE, Side
from graphscope._compare.verdict import Comparison, compare_results
from graphscope._patching import collector_paused
from graphscope._report.graph import Graph, Mark, Node
from graphscope._report.names import counted, ranks_text
from graphscope._report.report import DistanceRow, Report

Reports: TypeAlias = Report | Sequence[Report]


@collector_paused()
def compare(
    reference: Reports,
    other: Reports,
    *,
    rtol: float | None = None,
    rerun: Callable[[], Reports | None] | None = None,
) -> Report:
    """The other run's report, with the divergence as its only finding. Raises `ValueError`.

    `rerun` runs the reference again under `perturbed_weights`. It is called at most once, to tell
    whether a numerical difference is any larger than what one rounding of the weights causes.
    """
    if rtol is not None and not 0 < rtol < math.inf:
        raise ValueError(f"rtol must be a positive number, not {rtol}")
    theirs, ours = Side("the reference", reference), Side("the other run", other)
    if doubt := _missing_ranks(theirs, ours):
        return _report(theirs, ours, doubt=doubt, comparison="the runs were not compared")
    found, divergence = _search(theirs, ours, rtol)
    if (
        divergence
        and divergence.evidence is Evidence.DISTANCE
        and rtol is None
        and rerun
        and (again := rerun())
    ):
        theirs.perturbed = Side("the perturbed reference", again)
        found, divergence = _search(theirs, ours, rtol)
        found.gaps += [_WITHIN_NOISE] * (divergence is None)
    return _report(
        theirs,
        ours,
        found.gaps,
        findings=(finding(divergence, found, theirs, ours),) if divergence else (),
        draw=functools.partial(_picture, found.pair, divergence),
        onsets={0: found.pair.number} if divergence else {},
        doubt="" if divergence else found.doubt,
        comparison=_headline(found),
        distances=_distances(found),
    )


_WITHIN_NOISE = (
    "The runs differ by more than the usual tolerance, but by no more than the reference differs "
    "from itself when its weights are changed by one rounding."
)


def _search(
    reference: Side, other: Side, rtol: float | None
) -> tuple[Comparison, Divergence | None]:
    found = compare_results(reference, other, rtol)
    return found, found.differing[0].explain() if found.differing else None


def _missing_ranks(reference: Side, other: Side) -> str:
    """The same ranks of two jobs can be compared with each other, but not with a whole run."""
    if (reference.size, reference.ranks) == (other.size, other.ranks):
        return ""
    for run in (other, reference):
        if missing := run.missing_ranks:
            reports = "report" if len(missing) == 1 else "reports"
            return (
                f"{run.name} has {run.size} ranks, and lacks the {reports} of {ranks_text(missing)}"
            )
    return ""


def _report(reference: Side, other: Side, gaps: Sequence[str] = (), **parts: Any) -> Report:
    reports = [*reference.reports, *other.reports]
    nothing: dict[str, Any] = {"findings": (), "onsets": {}, "edits": {}, "hints": {}, "rank": None}
    return replace(
        other.reports[0],
        gaps=tuple(dict.fromkeys([*gaps, *_own_gaps(reference, other)])),
        steps=max(other.reports[0].steps, 1),
        record=tuple,
        program=" vs ".join(filter(None, (run.reports[0].program for run in (reference, other)))),
        faulty=any(report.faulty for report in reports),
        foreign_errors={k: v for report in reports for k, v in report.foreign_errors.items()},
        **nothing | parts,
    )


def _own_gaps(reference: Side, other: Side) -> Iterator[str]:
    for run in (reference, other):
        if run.record is None:
            yield (
                f"{run.name.capitalize()} was saved by an older graphscope. It has no record of "
                "the operations' settings, of moving averages or of its last update."
            )
        gaps = (gap for report in run.reports for gap in report.gaps)
        yield from (gap for gap in gaps if gap.startswith((*OPAQUE, "graphscope")))
    if other.missing_ranks and other.ranks == reference.ranks:
        yield f"Only {ranks_text(other.ranks)} of the {other.size} ranks of each job was compared."


def _headline(found: Comparison) -> str:
    if found.differing:
        count, total = len(found.differing), max(len(found.results), len(found.differing))
        results = f"{count:,} of its {counted(total, 'result')} differ{'s' * (count == 1)}"
        if not found.differing[0].name:
            return f"the runs diverge after step {found.steps}"
        return f"the runs diverge in step {found.pair.number}: {results}"
    closely = f"agree to within {_rounded_up(found.distance)}" if found.distance else "are equal"
    steps = counted(found.steps, "step")
    return f"the runs agree in {steps}: all {found.compared:,} results {closely}"


def _rounded_up(distance: float) -> str:
    unit = 10.0 ** math.floor(math.log10(distance))
    return f"{math.ceil(distance / unit) * unit:.1g}".replace("e-0", "e-")


def _distances(found: Comparison) -> tuple[DistanceRow, ...]:
    """The largest of each layer, over the steps that were compared."""
    rows: dict[str, dict[str, float]] = {}
    for (name, column), distance in found.cells.items():
        rows.setdefault(name, {})[column] = distance
    return tuple(DistanceRow(name, **columns) for name, columns in rows.items())


def _picture(pair: StepPair, divergence: Divergence | None) -> Graph:
    blamed = divergence and divergence.node

    def coloured(node: Node) -> Node:
        marks = (Mark(0, "the runs diverge here"),) if node is blamed else ()
        value, grad = (each and each.without_sketches() for each in (node.value, node.grad))
        agrees = pair.agrees(node) if node.value else None
        return replace(node, agrees=agrees, marks=marks, value=value, grad=grad, settings=None)

    graph = pair.other.records[pair.other.rank.get(blamed, 0) if blamed else 0].graph
    return replace(graph, nodes=tuple(map(coloured, graph)))
