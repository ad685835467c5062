"""Two runs, step by step, up to the first thing that differs; and the report on that."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from graphscope._compare import backward, forward
from graphscope._compare.pairing import SAME, StepPair
from graphscope._compare.parting import Parting
from graphscope._report.finding import COUNTERPART, Finding, Severity
from graphscope._report.graph import Graph, Mark, Node, Role
from graphscope._report.names import counted
from graphscope._report.report import Report

KIND = "divergence"
_MAX_SPANS = 8


def compare(reference: Report, other: Report) -> Report:
    """The other run's report, with the divergence as its only finding. Raises `ValueError`."""
    for name, report in (("reference", reference), ("other", other)):
        _check_has_values(name, report)
    drift, compared, earlier = 0.0, 0, set[object]()
    parting: Parting | None = None
    pair: StepPair | None = None
    for ours, theirs in zip(other.first_steps, reference.first_steps, strict=False):
        if drift > SAME:
            break  # from here on, round-off would hide anything
        previous, pair = pair, StepPair(theirs, ours, drift)
        gradients = backward.GradientPairs(pair)
        if parting := _parting(pair, gradients, earlier):
            if previous and parting.location is None:
                backward.blame_write(previous, parting)
            break
        drift = max(drift, gradients.apart)
        compared += sum(bool(node.value) and pair.agrees(node) for node in ours.graph)
        earlier.update((draw.location for draw in ours.draws), ours.graph.by_id)
    assert pair is not None
    if parting:
        comparison, doubt = f"the runs part in step {pair.number}", ""
    else:
        closely = f"to within {drift:.1g}" if drift else "to within round-off"
        doubt = _doubt(reference, other, compared)
        comparison = f"the runs agree in {counted(pair.number, 'step')}, {closely}"
        comparison += f" ({counted(compared, 'value')} paired)"
    return replace(
        other,
        findings=(_finding(parting),) if parting else (),
        gaps=tuple(dict.fromkeys(_gaps(reference, other, 0 if parting else pair.number))),
        steps=max(other.steps, 1),
        draw=functools.partial(_picture, pair, parting),
        record=tuple,
        edits={},
        hints={},
        onsets={0: pair.number} if parting else {},
        doubt=doubt,
        faulty=reference.faulty or other.faulty,
        foreign_errors=reference.foreign_errors | other.foreign_errors,
        comparison=comparison,
    )


def _check_has_values(name: str, report: Report) -> None:
    if not report.first_steps:
        raise ValueError(f"the {name} run has no values: trace it with values=True, or --values")
    if not any(node.value and node.role is Role.OPERATION for node in report.first_steps[0].graph):
        why = report.doubt if "ended with" in report.doubt else "no parameter was used in it"
        raise ValueError(f"the {name} run has nothing to compare: {why}")


def _parting(
    pair: StepPair, gradients: backward.GradientPairs, earlier: set[object]
) -> Parting | None:
    is_whole = pair.reference.loss is not None and pair.other.loss is not None
    differ = is_whole and gradients.are_different
    # A loss near zero is a difference of larger numbers, so equal gradients speak for it.
    by_loss = forward.loss_differs(pair, slack=100 if gradients.count and not differ else 1)
    if (by_loss or differ) and (found := forward.search(pair, earlier, by_loss=by_loss)):
        return found
    if differ:
        return gradients.search()
    return backward.of_parameters(pair, gradients) or backward.of_buffers(pair)


def _finding(parting: Parting) -> Finding:
    """Its first span is the reference's counterpart, which the renderers show beside it."""
    location = parting.location
    spans = {(each.file, each.line): each for each in reversed(parting.spans) if each}
    if location:
        spans.pop((location.file, location.line), None)
    ordered = [each for each in parting.spans if each and spans.get((each.file, each.line)) is each]
    counterpart = [replace(parting.counterpart, label=COUNTERPART)] if parting.counterpart else []
    return Finding(
        KIND,
        Severity.ERROR,
        f"in {parting.where}: {parting.how[0].lower()}{parting.how[1:].removesuffix('.')}"
        if location
        else parting.how[0].lower() + parting.how[1:].removesuffix("."),
        location,
        (*counterpart, *ordered)[:_MAX_SPANS],
        parting.parameters,
        parting.fix,
    )


def _doubt(reference: Report, other: Report, compared: int) -> str:
    for name, report in (("reference", reference), ("other", other)):
        if report.doubt.startswith(("the block ended with", "the block was interrupted")):
            return f"the runs agree until the {name} one {report.doubt.removeprefix('the block ')}"
    if reference.stepped != other.stepped:
        return "only one of the runs has an update"
    if len({run.first_steps[0].loss is None for run in (reference, other)}) > 1:
        return "only one of the runs has a loss"
    return "" if compared else "no value could be paired"


def _gaps(reference: Report, other: Report, agreed: int) -> Iterator[str]:
    ran = max(reference.steps, other.steps)
    if agreed and agreed < ran and other.stepped:
        yield (
            f"Only the first {agreed} of {ran:,} steps were compared: one run has no record of the "
            "rest, or round-off had grown too large in them."
        )
    for report in (reference, other):
        yield from (gap for gap in report.gaps if gap.startswith(("torch.compile", "graphscope")))


def _picture(pair: StepPair, parting: Parting | None) -> Graph:
    def coloured(node: Node) -> Node:
        marks = (Mark(0, "the runs part here"),) if parting and node is parting.node else ()
        value, grad = (each and replace(each, sketch=()) for each in (node.value, node.grad))
        agrees = pair.agrees(node) if node.value else None
        return replace(node, agrees=agrees, marks=marks, value=value, grad=grad)

    return replace(pair.graph, nodes=tuple(map(coloured, pair.graph)))
