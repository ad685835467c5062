"""A value left the graph on its way to the loss.

## What it finds

The finding points at the line where the gradient stops. These are the usual causes:

- A conversion: `.item()`, `float()`, `.tolist()`, `.numpy()`, `.data`, `.detach()` or
  `torch.tensor([...])`.
- A mode: `no_grad`, `inference_mode`, or grad mode that an earlier line left switched off.
- An operation with no derivative: argmax, a comparison, an integer cast or `.sample()`.
- A custom backward that returns `None`.
- A reentrant checkpoint with no input that requires grad.
- A tensor that leaves a reentrant checkpoint through an attribute or a dict instead of being
  returned, because the gradient of its later uses is lost.

When the backward of a node raises, the finding has torch's error and the node's forward line. It
gives advice only for an error that it knows, and otherwise says that the cause is not known.

Most cuts are deliberate, such as `.item()` for logging. graphscope therefore reports a cut only if
its value is used in a loss, and one of these things follows:

- The backward pass raises an error.
- A parameter before the cut gets no gradient, either in the whole trace or from some step on.
- Such a parameter gets its gradient only from a weight penalty, always or from some step on.
- The optimizer steps with no gradient at all to apply.

`.sample()` is reported even if its parameters have another path to the loss, unless the program
takes the sample's log-probability. The `detach` of a straight-through estimator is never reported.

## Why it matters

Everything before the cut stops learning. If other layers still learn, the loss falls and nothing
is raised.

## Broken

```python
encoder, head = nn.Linear(4, 8), nn.Linear(8, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
features = encoder(torch.randn(16, 4)).detach()  # <-
head(features).square().mean().backward()
optimizer.step()
```

## Fixed

```python
encoder, head = nn.Linear(4, 8), nn.Linear(8, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
features = encoder(torch.randn(16, 4))
head(features).square().mean().backward()
optimizer.step()
```

## When it can be wrong

A backbone that is meant to stay fixed is reported if it is still in the optimizer. Freeze it, or
take it out of the optimizer. A teacher, which only supplies the target of a loss, gets a row in the
diagnosis table and no finding.

If graphscope sees no optimizer, it assumes that every parameter that requires grad should train.
The finding is then a warning, or a note if a whole model runs under `no_grad`. If only the source
code shows how a Python number came back into torch, the finding says "probably".

A `.detach()` that a condition switches on, as in `h.detach() if frozen else h`, is often meant. The
finding then names the condition, and suggests no edit.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis, once
from graphscope._analysis.chain import movement_of
from graphscope._analysis.missing_grads import Blame, blames, is_estimator
from graphscope._analysis.naming import cut_phrase, cut_site, root_of
from graphscope._checks import _wording
from graphscope._facts import operations
from graphscope._facts.flow import Cut, CutKind, Op, union
from graphscope._facts.graph import OpGraph
from graphscope._facts.incidents import (
    HookDropped,
    NodeRaised,
    NoGraph,
    NotInGraph,
    RaiseReason,
    Refusal,
    RefusalKind,
    UnfinishedReduction,
)
from graphscope._facts.places import Site
from graphscope._report.claims import Claim, Harmless
from graphscope._report.finding import Kind, Severity
from graphscope._report.hints import FixHint, Mistake
from graphscope._source import lookup

KIND = Kind("graph-cut", rank=20, symptom_of=("detached-leaf", "wrong-backward"), severs=True)

_RAISED = {
    RaiseReason.NO_DERIVATIVE: (
        "use an operation that has a derivative, or detach its input if none is needed"
    ),
    RaiseReason.INVALID_GRADIENT: (
        "return one gradient, or None, for each argument of forward, in that argument's shape"
    ),
    RaiseReason.UNKNOWN: "the cause is not known to graphscope, so start from the error's own text",
}
_FOR_TARGETS = (CutKind.NO_GRAD, CutKind.INFERENCE, CutKind.EXPLICIT)


def check(analysis: Analysis) -> Iterator[Claim]:
    for blame in blames(analysis):
        yield claim_for(analysis, blame)
    yield from _side_exits(analysis)
    yield from _samples(analysis)
    yield from _refusals(analysis)
    yield from _raising_nodes(analysis)
    for failure, count in analysis.incidents(NoGraph):
        if not any(blame.failed_at == failure.site for blame in blames(analysis)):
            yield Claim(
                KIND,
                Severity.ERROR,
                "the loss has no graph, and was not seen to come from any parameter",
                site=failure.site,
                label="nothing to differentiate",
                fix="compute the loss from the model's output with torch "
                "operations, inside the block",
                count=count,
                certain=True,
            )


def claim_for(analysis: Analysis, blame: Blame) -> Claim:
    cut = blame.cut
    rewrap = _wording.rewrap_after(analysis, cut, blame.leaves)
    result = (
        "the loss has no graph"
        if blame.failed_at
        else _wording.missing_grad(analysis, blame.leaves)
    )
    for query, _ in analysis.incidents(NotInGraph):
        if query.site == blame.failed_at:
            asked = analysis.names.value(query.subject, "its input")
            result = f"`autograd.grad` finds no path to {asked}"
    if blame.since:
        result = _wording.missing_grad(analysis, blame.leaves, since=blame.since)
    if blame.leaves & analysis.none_grad_crashed and any(analysis.incidents(UnfinishedReduction)):
        result += ", which DistributedDataParallel waits for"
    if blame.is_penalised:
        result += _wording.only_a_penalty(blame.since)
    message = (
        f"{_wording.act(cut)}, {'and that is probably why' if blame.inferred else 'so'} {result}"
    )

    spans = _wording.effect(cut)
    if rewrap and rewrap.site and cut.site and rewrap.site.place[:2] != cut.site.place[:2]:
        spans.append((rewrap.site, "wrapped in a new leaf here"))
    spans += [
        (cut_site(rival), f"also cut here, by {cut_phrase(rival)}") for rival in blame.rivals[:2]
    ]
    spans.append((blame.failed_at, "backward fails here"))
    return Claim(
        KIND,
        _severity(analysis, blame),
        message,
        site=cut_site(cut) or blame.failed_at or analysis.facts.grads.last_backward,
        label=_wording.label(cut) if cut.site else "every parameter before this is frozen",
        fix=_wording.advice(cut),
        spans=spans,
        parameters=analysis.parameter_names(blame.leaves),
        count=max(cut.losses if cut.kind.is_region else cut.count, 1),
        certain=bool(blame.failed_at or blame.leaves & analysis.none_grad_crashed),
        inferred=blame.inferred,
        onset=blame.since,
        marks=[(cut, "the gradient stops here")],
        hint=_wording.hint(cut, rewrap),
        explains=("unreachable-parameter",),
        harmless=Harmless.AS_TEACHER if _is_teacher(analysis, blame) else None,
    )


@once
def _meetings(analysis: Analysis) -> dict[Cut, list[tuple[OpGraph, Op, Op]]]:
    """For each cut, the operations on the graph that take a constant from behind it."""
    found: dict[Cut, list[tuple[OpGraph, Op, Op]]] = {}
    for graph in analysis.graphs:
        for op in graph.upstream:
            for target in graph.inputs(op) if op.leaves else ():
                for cut in () if target.leaves else target.detached_leaves:
                    found.setdefault(cut, []).append((graph, op, target))
    return found


def _is_teacher(analysis: Analysis, blame: Blame) -> bool:
    """Whether the network only computes the target for a trained network's output."""
    if blame.failed_at or blame.since or blame.cut.escapes or blame.cut.kind not in _FOR_TARGETS:
        return False
    if all(movement_of(analysis, leaf).written_at for leaf in analysis.leaves(blame.leaves)):
        return True  # the program moves these weights itself, as it does those of an average
    meetings = _meetings(analysis).get(blame.cut, [])
    # If the trained network influenced the value, as when it selects a codebook's row, the value
    # belongs to that network and is not a teacher's.
    return bool(meetings) and all(
        _compares(graph, op) and not union(target.detached_leaves.values()) & analysis.reached
        for graph, op, target in meetings
    )


def _compares(graph: OpGraph, op: Op) -> bool:
    live = [each for each in graph.inputs(op) if each.leaves and each.shape]
    weighs_logs = op.name == "mul" and any(each.name in operations.LOGARITHMS for each in live)
    is_comparison = op.name in operations.LOSSES | {"sub", "cosine_similarity"} or weighs_logs
    onward = (each for each in graph.descendants([op]) if each.leaves)
    return bool(live) and is_comparison and not any(map(graph.is_layer, onward))


def _severity(analysis: Analysis, blame: Blame) -> Severity:
    others_learn = analysis.reached & analysis.parameters
    if (
        blame.failed_at
        or blame.leaves & (analysis.held | analysis.none_grad_crashed)
        or not others_learn
    ):
        return Severity.ERROR
    if blame.cut.kind in (CutKind.NO_GRAD, CutKind.INFERENCE):
        roots = {root_of(leaf.module) for leaf in analysis.leaves(blame.leaves) if leaf.module}
        whole_models = not any(analysis.leaves_by_module[root] & analysis.reached for root in roots)
        if (roots and whole_models) or analysis.facts.clock.updates:
            return Severity.NOTE  # a teacher or a target network
    return Severity.WARNING


def _side_exits(analysis: Analysis) -> Iterator[Claim]:
    found = {pair[0].site: pair for graph in analysis.graphs for pair in _side_exits_in(graph)}
    for value, user in found.values():
        if value.checkpoint and (mask := value.leaves & analysis.expected_to_train):
            yield Claim(
                KIND,
                Severity.ERROR,
                f"{analysis.names.value(value)} leaves a reentrant `checkpoint` without being "
                "returned from it, so the gradient of its later use is lost",
                site=value.checkpoint.site,
                label="only what the function returns has a graph",
                fix="pass use_reentrant=False to checkpoint, or make the function return it",
                spans=[(value.site, "computed here"), (user.site, "used here, as a constant")],
                parameters=analysis.parameter_names(mask),
                marks=[(value, "leaves the checkpoint without a graph")],
                hint=FixHint(Mistake.FUNCTION_CALL, value.checkpoint.site.place),
            )


def _side_exits_in(graph: OpGraph) -> Iterator[tuple[Op, Op]]:
    """Each value that leaves a reentrant checkpoint by another way than its result, and its user.

    The value is on the graph in the recompute, but the user got the copy that has no graph. Only a
    user counts that would have sent a gradient back, had there been no checkpoint.
    """
    for value in graph.by_id.values():
        for user in graph.users(value) if value.checkpoint and value.leaves else ():
            is_outside = user.checkpoint is not value.checkpoint and user.returns is None
            if is_outside and _leads_to_loss(graph, user):
                yield value, user


def _leads_to_loss(graph: OpGraph, start: Op) -> bool:
    """A detach on the way had no graph to cut, but it shows that no gradient was wanted."""

    def would_pass_gradient(op: Op) -> bool:
        is_float = "float" in op.dtype or "complex" in op.dtype
        return is_float and not (op.leaves or op.gradless or op.name in operations.EXPLICIT_CUTS)

    onward = graph.descendants([start], would_pass_gradient)
    return any(op.leaves and op in graph.upstream for op in onward)


def _samples(analysis: Analysis) -> Iterator[Claim]:
    for cut in analysis.cuts:
        mask = cut.bypassed & analysis.expected_to_train
        if cut.kind is CutKind.SAMPLE and mask and not is_estimator(cut):
            yield Claim(
                KIND,
                Severity.WARNING,
                "`.sample()` has no gradient, so the loss on it does not train its distribution",
                site=cut.site,
                label=_wording.label(cut),
                fix=_wording.advice(cut),
                parameters=analysis.parameter_names(mask),
                count=cut.losses,
                marks=[(cut, "the gradient stops here")],
                hint=_wording.hint(cut, None),
            )


def _raising_nodes(analysis: Analysis) -> Iterator[Claim]:
    for failure, count in analysis.incidents(NodeRaised):
        op, inside = failure.op, failure.inside
        who = f"the backward of {analysis.names.actor(op)}" if op else "a hook"
        claim = Claim(
            KIND,
            Severity.ERROR,
            f"{who if op or inside else 'backward'} raised {failure.error}",
            site=failure.site or failure.backward,
            label="the forward operation runs here" if op and failure.site else "raised here",
            fix=_RAISED[failure.reason],
            spans=[(failure.backward if failure.site else None, "backward fails here")],
            parameters=analysis.parameter_names(op.leaves if op else 0),
            count=count,
            certain=True,
            inferred=failure.is_inferred,
            marks=[(op, "its backward raises")],
        )
        if op and inside:  # a custom backward
            is_answer = failure.reason is RaiseReason.INVALID_GRADIENT
            place = lookup.last_return(inside.place) if is_answer else None
            claim.spans.insert(0, (claim.site, "applied here"))
            claim.site, claim.label = (
                Site(place or inside.place, None, inside.caller),
                "raised here",
            )
        elif write := _dropped_hook(analysis, failure):
            claim.spans.insert(0, (claim.site, "its backward raises"))
            claim.site, claim.label = write.site, "a view that has a hook is written in place here"
            claim.message = (
                "a write in place to a view drops the view's gradient hook, and that is probably "
                f"why {claim.message}"
            )
            claim.fix = "make a new tensor instead of writing in place, so that the hook still runs"
        yield claim


def _dropped_hook(analysis: Analysis, failure: NodeRaised) -> Op | None:
    """The in-place write that removed a hook which the failing node needed, such as FSDP's."""
    if failure.op is None or failure.reason is not RaiseReason.UNKNOWN:
        return None
    writes = (each.write for each, _ in analysis.incidents(HookDropped))
    return next((write for write in writes if not failure.op.leaves & ~write.leaves), None)


def _refusals(analysis: Analysis) -> Iterator[Claim]:
    for refusal, _ in analysis.incidents(Refusal):
        if refusal.what is RefusalKind.NUMPY:
            yield Claim(
                KIND,
                Severity.ERROR,
                f"numpy was handed {analysis.names.value(refusal.subject)}, which is on the graph",
                site=refusal.site,
                label="torch raises here",
                fix="if this leads to the loss, use torch operations; if not, call .detach() first",
                certain=True,
                marks=[(refusal.subject, "handed to numpy")],
            )
        elif refusal.what is RefusalKind.INFERENCE_TENSOR:
            detached = refusal.subject.detached_leaves if refusal.subject else {}
            cut = next((each for each in detached if each.kind is CutKind.INFERENCE), None)
            yield Claim(
                KIND,
                Severity.ERROR,
                "a tensor made under `inference_mode` cannot take part in a graph",
                site=cut_site(cut) if cut else refusal.site,
                label="created in this block" if cut else "needed for backward here",
                fix="use torch.no_grad() for values that training goes on to use",
                spans=[(refusal.site, "needed for backward here")] if cut else [],
                certain=True,
                marks=[(cut, "inference_mode")],
            )
