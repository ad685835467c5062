"""Divergences in `.grad`: in how it accumulates and is reduced, and in the lines that change it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, Evidence, labelled
from graphscope._compare.step import Step
from graphscope._compare.tolerance import CEILING, GROWTH, LEAST, factor, sums_apart
from graphscope._compare.wording import difference, name_of, other_settings
from graphscope._facts.stats import Stats, distance
from graphscope._report.first_steps import Access
from graphscope._report.graph import Node, Role
from graphscope._report.names import listed

_AFTERWARDS = "what is done to `.grad` after backward"
_REDUCTION = "the reduction of the gradients"


def in_accumulation(pair: StepPair, node: Node, twin: Node) -> Divergence | None:
    """Every value has the right gradient, and yet `.grad` differs when backward ends."""
    ours, theirs = pair.other.after_backward(node), pair.reference.after_backward(twin)
    if not (ours and theirs and ours.size == theirs.size):
        return None
    tolerance = pair.equal_gradients_within(node, twin)
    if _is_not_reduced(pair.other, node, theirs, tolerance):
        return _not_reduced(pair, node, twin, tolerance)
    places = (
        labelled(pair.other.last_backward(node), "backward fills `.grad` here"),
        pair.reference.last_backward(twin),
    )
    if run := _run_with_leftover(pair, node, ours, theirs, tolerance):
        how = f"In {run}, the gradient of {name_of(node)} still holds that of the step before."
        fix = "clear the gradients once in each step, in both runs"
        return Divergence("the backward pass", how, fix, *places, node=node)
    if len(pair.ranks) > 1 and (times := factor(ours.sketch, theirs.sketch)):
        how = f"The reduced gradient of {name_of(node)} is {times:.4g} times the reference's."
        fix = "average the ranks' gradients exactly once: DDP and FSDP already do that"
        return Divergence(_REDUCTION, how, fix, *places, node=node)
    return None


def _on_each_rank(step: Step, node: Node) -> list[Node]:
    return [rank[node.name] for rank in step.weights if node.name in rank]


def _is_not_reduced(step: Step, node: Node, theirs: Stats, tolerance: float) -> bool:
    """Whether the ranks' gradients differ, and add up or average to the reference's."""
    parts = [each.sketch for each in map(step.after_backward, _on_each_rank(step, node)) if each]
    if all(sums_apart(parts[0], each) <= tolerance for each in parts):
        return False
    total = [sum(each) for each in zip(*parts, strict=True)]
    means = ([each / count for each in total] for count in (1, len(parts)))
    return any(sums_apart(mean, theirs.sketch) <= tolerance for mean in means)


def _not_reduced(pair: StepPair, node: Node, twin: Node, tolerance: float) -> Divergence:
    step = pair.other
    finals = [each.grad for each in _on_each_rank(step, node) if each.grad]
    if all(distance(each, finals[0]) <= tolerance for each in finals):
        return in_edits(pair, [(node, twin)])  # the program reduces them by itself, but wrongly
    used = max(step.users[node], key=lambda user: user.id, default=node)
    return Divergence(
        _REDUCTION,
        f"The gradient of {name_of(node)} was not reduced: each rank has that of its own samples.",
        "call the model through its DistributedDataParallel wrapper, and outside no_sync() in the "
        "last backward pass of a step; or all-reduce the gradients",
        labelled(next(reversed(step.lines_of(used)), None), "the model is called here"),
        spans=[labelled(step.last_backward(node), "this backward did not reduce it")],
        node=node,
    )


def _run_with_leftover(
    pair: StepPair, node: Node, ours: Stats, theirs: Stats, tolerance: float
) -> str:
    """The run whose gradient is the other's plus that of the step before, if there is one."""
    previous = pair.history.previous
    earlier = previous.weights[pair.other.rank[node]].get(node.name) if previous else None
    if not (earlier and earlier.grad and earlier.grad.size == ours.size):
        return ""
    for run, larger, smaller in (("this run", ours, theirs), ("the reference", theirs, ours)):
        total = [a + b for a, b in zip(smaller.sketch, earlier.grad.sketch, strict=True)]
        if sums_apart(larger.sketch, total) <= tolerance:
            return run
    return ""


# After backward


def other_bound(pair: StepPair, node: Node, twin: Node) -> Divergence | None:
    ours, theirs = pair.other.clipping(node), pair.reference.clipping(twin)
    if not (ours and theirs and (settings := other_settings(ours.settings, theirs.settings))):
        return None
    return Divergence(
        _AFTERWARDS,
        f"The gradients are clipped with {settings[0]}.",
        settings[0].fix,
        labelled(ours.location, "clipped here"),
        theirs.location,
        evidence=Evidence.SETTING,
    )


class _Edit(NamedTuple):
    """A line that changed a gradient."""

    line: Access
    before: Stats
    after: Stats


def _edits(step: Step, node: Node) -> list[_Edit]:
    """A change is put down to the last line that touched `.grad` before it showed."""
    found, before, latest = [], None, None
    for line, stats in [*((each, each.stats) for each in step.edits(node)), (None, node.grad)]:
        if stats and before and latest and distance(stats, before) > LEAST:
            found.append(_Edit(latest, before, stats))
        before, latest = stats or before, line
    return found


def _first_own_edit(pair: StepPair, node: Node, twin: Node) -> _Edit | None:
    """The one after the last state of the gradient that the reference has too."""
    tolerance = pair.equal_gradients_within(node, twin)
    states = [pair.reference.after_backward(twin), *(e.after for e in _edits(pair.reference, twin))]
    ours = _edits(pair.other, node)
    shared = [e for e in ours if any(distance(e.before, s) <= tolerance for s in states if s)]
    return next(iter(shared[-1:] or ours), None)


def in_edits(pair: StepPair, weights: Sequence[tuple[Node, Node]]) -> Divergence:
    """These weights' gradients differ by the time of the update, because of a later line."""
    if found := next(filter(None, (other_bound(pair, *each) for each in weights)), None):
        return found
    step = pair.other
    edits = [(node, twin, _first_own_edit(pair, node, twin)) for node, twin in weights]
    # Clipping passes a change to any one gradient on to all the others.
    node, twin, edit = min(edits, key=lambda each: each[2] is None or bool(each[2].line.settings))
    result = f"the gradient of {name_of(node)} {difference(node.grad, twin.grad)}"
    counterpart = next((each.line.location for each in _edits(pair.reference, twin)[::-1]), None)
    lines = [each.location for each in step.edits(node)]
    if edit is None:
        lines += [group.stepped for group in step.record_of(node).groups]
        return Divergence(
            _AFTERWARDS,
            f"The gradients agree after backward. Only the reference changes them, so {result}.",
            "change the gradients in both runs, or in neither",
            labelled(next(iter(lines), step.last_backward(node)), "they are unchanged here"),
            counterpart,
            node=node,
        )
    how, fix = f"This line changes them, and {result}.", "change them alike in both runs"
    if pair.agrees_after_backward(node, twin):
        how = f"The gradients agree after backward. {how}"
    reason, fix = _fault_of_a_job(step, node, edit) or ("", fix)
    return Divergence(
        _AFTERWARDS,
        f"{how} {reason}".strip(),
        fix,
        labelled(edit.line.location, "it is changed here"),
        counterpart,
        [labelled(line, "`.grad` is also used here") for line in lines],
        node,
    )


def _fault_of_a_job(step: Step, node: Node, edit: _Edit) -> tuple[str, str] | None:
    """A sentence and a fix."""
    count, times = len(step.records), factor(edit.after.sketch, edit.before.sketch)
    if count > 1 and times and math.isclose(times, count, rel_tol=CEILING / GROWTH):
        how = f"It was reduced twice: the {count} ranks add up a gradient that they already share."
        return how, "remove this reduction, because DDP and FSDP reduce the gradients in backward"
    factors = _shard_factors(step, node.name, edit.line)
    if factors and not math.isclose(min(factors), max(factors), rel_tol=GROWTH * LEAST):
        how = (
            f"The ranks multiply their shards by {listed(f'{each:.3g}' for each in factors)}, "
            "as when each takes the clipping norm of its own shard."
        )
        return how, "use torch.nn.utils.clip_grad_norm_, which takes the norm of all the shards"
    return None


def _shard_factors(step: Step, name: str, line: Access) -> list[float]:
    """The number that this line multiplies the norm of each rank's own shard by."""
    factors = []
    for record in step.shards:
        lines = record.edits.get(name, ())
        at = max((n for n, each in enumerate(lines) if each.location == line.location), default=0)
        final = (n.grad for n in record.graph if n.name == name and n.role is Role.PARAMETER)
        before = next(filter(None, (each.stats for each in lines[at::-1])), None)
        after = next(filter(None, (*(each.stats for each in lines[at + 1 :]), *final)), None)
        if before and after and before.shard and before.norm:
            factors.append(after.norm / before.norm)
    return factors
