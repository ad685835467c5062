"""The loss has no path to a parameter: its layer was never called, or its result was dropped.

## What it finds

This check reports a trainable parameter that no backward pass in the trace reaches, when no cut
explains why. It covers the parameters that an optimizer holds, or all trainable parameters if
graphscope sees no optimizer. It also reports a parameter that got gradients at first, and then none
for many steps until the end of the trace, or only that of a weight penalty. The finding points at
the definition of a layer that is never called, and at the call of a layer whose result is dropped.

If a module is never called but other code reads its `.weight`, the finding points at the line that
reads the weight. This happens, for example, when an attention layer bypasses its LoRA adapters.

The finding is only a note if graphscope has observed one of these reasons:

- The layer is an idle member of a `ModuleList` or `ModuleDict` whose siblings ran.
- The module that holds the layer ran, and its code uses the layer on a branch that was not taken.
- The layer's result is one of several outputs, such as a pooler's, and the caller did not pick it.
- The parameter is frozen, or its optimizer never stepped during the trace.

## Why it matters

The layer keeps its initial weights. Code that reads every `.grad` crashes on it, and
`DistributedDataParallel` raises "Expected to have finished reduction".

## Broken

```python
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)  # <-
        self.out = nn.Linear(4, 1)

    def forward(self, x):
        return self.out(x)


Net()(torch.randn(16, 4)).square().mean().backward()
```

## Fixed

```python
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.out = nn.Linear(4, 1)

    def forward(self, x):
        return self.out(self.norm(x))


Net()(torch.randn(16, 4)).square().mean().backward()
```

## When it can be wrong

A layer that only some batches use is reported if the trace contains none of those batches. Trace
more steps, or pass the layer's name to `ignore=`.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis import chain
from graphscope._analysis.analysis import Analysis, once
from graphscope._analysis.mismatch import idle_in_optimizers
from graphscope._analysis.missing_grads import (
    cut_off,
    dead_ends,
    now_only_penalised,
    only_penalised,
)
from graphscope._analysis.naming import definition, lineage
from graphscope._analysis.unreached import Unreachable, Unreached, modules_that_ran, unreachable
from graphscope._checks import _wording
from graphscope._facts.flow import CutKind, LeafSet, Module, Op, union
from graphscope._facts.incidents import UnfinishedReduction
from graphscope._facts.losses import TermFacts
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf
from graphscope._report.claims import Claim, Harmless
from graphscope._report.finding import Kind, Severity
from graphscope._source import construction, liveness

KIND = Kind("unreachable-parameter", rank=50, may_clear=True)
_IF_IT_STOPPED = "check what changes at that step; if its training is meant to end, freeze it then"
_REDUCTION = "DistributedDataParallel waits for a gradient for every parameter"


def check(analysis: Analysis) -> Iterator[Claim]:
    for each in unreachable(analysis):
        yield _unreachable(analysis, each)
    yield from _only_decays(analysis)
    yield from _stopped(analysis)
    yield from _now_only_decays(analysis)
    yield from _skipped_under_ddp(analysis)
    yield from _frozen(analysis)
    yield from _waiting(analysis)


def _unreachable(analysis: Analysis, case: Unreachable) -> Claim:
    fate, owner, mask, end = case
    who, is_layer = analysis.names.part(owner), isinstance(owner, Module)
    defined = owner.defined or analysis.leaves(mask)[0].defined or definition(owner)[0]
    is_optional, cause = False, ""
    site, label, spans = defined, "defined here", []
    fix = f"{'call' if is_layer else 'use'} it on the way to the loss, or remove it"
    if fate is Unreached.DROPPED:
        message, label = f"the result of {who} never reaches the loss", "this result is dropped"
        fix = (
            f"use this result on the way to the loss, or remove {'the layer' if is_layer else 'it'}"
        )
        last = _last_call(owner, end)
        site, spans = last or defined, [(defined, "defined here")] if last else []
        is_optional = _is_offered(analysis, end or _last_inside(analysis, owner))
        cause = "its output is not used"
    elif fate is Unreached.BYPASSED and end:
        message = (
            f"{who} is never called, so its trainable parameters get no gradient: "
            f"`{end.name}` reads one of its weights directly"
        )
        site, label, spans = end.site, "this reads the weight", [(defined, "defined here")]
        fix = "call the module here, because its forward uses more than that weight"
    elif fate is Unreached.UNSEEN:
        message = f"no backward reached {who}; the cause is in a part that graphscope could not see"
        fix = "trace the whole step eagerly to find the line"
    elif fate is Unreached.ESTIMATOR:
        message = f"{who} gets no gradient: a straight-through estimator bypasses it"
        fix = "give it a loss term of its own, as a codebook needs; or freeze it"
        if again := _detached_again(analysis, mask):
            site, label, spans = again.site, "this has no path to it", [(defined, "defined here")]
    elif fate is Unreached.IDLE:
        message = f"{who} was never called, though its siblings were"
        fix = "nothing, if it is an expert or a head that these batches do not need"
    else:
        message = f"{who} is never {'called' if is_layer else 'used'}, so it gets no gradient"
        if is_optional := _is_on_a_branch(analysis, owner):
            message = f"{who} is only used on a branch that was not taken, so it gets no gradient"
            cause = "its branch was not taken"
        elif not is_layer:
            cause = "never used"
    if has_raised := any(each.leaves & mask for each, _ in analysis.incidents(UnfinishedReduction)):
        message += f", and {_REDUCTION}"
        fix += "; if only some steps need it, pass find_unused_parameters=True"
    return Claim(
        KIND,
        _severity(analysis, case),
        message,
        certain=has_raised,
        site=site or analysis.facts.grads.last_backward,
        label=label,
        fix=fix,
        spans=spans,
        parameters=analysis.parameter_names(mask),
        marks=[(end, "bypasses it" if fate is Unreached.BYPASSED else "never reaches the loss")],
        cause=cause,
        harmless=Harmless.IF_OTHERS_LEARN if is_optional else None,
    )


def _detached_again(analysis: Analysis, mask: LeafSet) -> Op | None:
    """The estimator's own result, detached for a loss that may have been meant for these leaves."""
    for graph in analysis.graphs:
        for op in graph.upstream:
            behind = (detached for cut, detached in op.detached_leaves.items() if cut.added_back)
            is_plain_cut = op.cut and op.cut.kind is CutKind.EXPLICIT and not op.cut.added_back
            if is_plain_cut and union(behind) & mask:
                return op
    return None


def _only_decays(analysis: Analysis) -> Iterator[Claim]:
    """Find layers that are never called, but get a gradient from a penalty on all parameters."""
    unused = only_penalised(analysis) & ~analysis.facts.flow.used_in_forward
    for owner, mask in chain.whole_modules(analysis, unused).items():
        if isinstance(owner, Module) and not (owner.classes or analysis.facts.has_untraced_ops):
            claim = _unreachable(analysis, Unreachable(Unreached.NEVER_CALLED, owner, mask, None))
            claim.message += _wording.only_a_penalty()
            is_idle = chain.is_idle_member(analysis, mask, unused)
            claim.severity = Severity.NOTE if is_idle else Severity.WARNING
            yield claim


def _is_on_a_branch(analysis: Analysis, owner: Module | Leaf) -> bool:
    holder = owner.parent if isinstance(owner, Module) else owner.module
    name = owner.name
    while holder and not holder.classes:  # a container of torch's, which its own holder reads
        name, holder = holder.name, holder.parent
    if holder is None or holder not in modules_that_ran(analysis):
        return False
    around = [cls for module in holder.lineage() if module is not holder for cls in module.classes]
    attribute = name.partition("[")[0]
    return construction.is_optional(holder.classes, around, attribute, _functions_run(analysis))


@once
def _functions_run(analysis: Analysis) -> set[str]:
    ops = [op for graph in analysis.graphs for op in graph.upstream]
    sites = {op.site for op in ops} | {op.call.site for op in ops if op.call}
    return {site.place.function.rpartition(".")[2] for site in sites if site} - {"__init__"}


def _is_offered(analysis: Analysis, end: Op | None) -> bool:
    """Whether the value is one of several outputs that a caller may ignore, like a pooler's."""
    if end is None or end.site is None:
        return False
    if any(liveness.is_returned_by_name(site.place) for site in end.sites):
        return True
    useful = [op for graph in analysis.graphs if end.id in graph.by_id for op in graph.upstream]
    lines = {site.place for op in useful for site in op.sites}
    useful_calls = {call for op in useful for call in op.calls}
    place = end.site.place
    for call in end.calls:
        # If other iterations of this line reach the loss, this result was overwritten.
        if place != call.site.place and (place in lines or not liveness.is_returned(place)):
            return False
        if call in useful_calls:
            return not liveness.is_unpacked(call.site.place)
        place = call.site.place
    return False


def _last_inside(analysis: Analysis, owner: Module | Leaf) -> Op | None:
    """The layer's last operation. It stands for the result if that ran only under `no_grad`."""
    inside = (op for op in analysis.ops.values() if owner in lineage(op.module))
    return max(inside, key=lambda op: op.id, default=None)


def _last_call(owner: Module | Leaf, end: Op | None) -> Site | None:
    """Where the unused value was last seen: as the result of the layer's call, or further on."""
    around = lineage(end.module) if end else []
    if isinstance(owner, Module) and (end is None or owner in around):
        inside = around[: around.index(owner)] if end else []
        return next((each.called for each in (owner, *reversed(inside)) if each.called), None)
    return end.site if end else None


def _severity(analysis: Analysis, case: Unreachable) -> Severity:
    if case.leaves & analysis.none_grad_crashed:
        return Severity.ERROR
    if case.fate is Unreached.IDLE or analysis.allows_unused:
        return Severity.NOTE
    is_certain = case.leaves & analysis.held and case.fate is not Unreached.UNSEEN
    return Severity.ERROR if is_certain else Severity.WARNING


def _stopped(analysis: Analysis) -> Iterator[Claim]:
    """Find parameters that stopped getting a gradient, where no cut explains why."""
    missing = chain.not_learning(analysis).now_missing
    stopped = missing & ~(
        cut_off(analysis) | analysis.none_grad_crashed | idle_in_optimizers(analysis)
    )
    for owner, mask in chain.whole_modules(analysis, stopped).items():
        first = analysis.leaves(mask)[0]
        streak, defined = chain.gradient_of(analysis, first).missing_grad, definition(owner)[0]
        # A branch that is taken at random has been skipped before, or soon ends a short run.
        by_chance = streak.length < 2 * chain.MANY * max(streak.longest, 1) and (
            streak.longest or streak.length < chain.MANY + 1
        )
        dropped = any(end.id > streak.last_healthy for end in dead_ends(analysis, mask))
        is_expert = not dropped and chain.is_idle_member(analysis, mask, missing)
        idle = analysis.allows_unused or is_expert
        called = first.module.called if first.module else None
        yield Claim(
            KIND,
            Severity.NOTE if idle or by_chance else Severity.WARNING,
            f"{_wording.missing_grad(analysis, mask, streak.since)}: "
            "it no longer takes part in the loss",
            site=called or defined or analysis.facts.grads.last_backward,
            label="it used to be called here" if called else "defined here",
            fix=_IF_IT_STOPPED,
            spans=[(defined, "defined here")] if called else [],
            parameters=analysis.parameter_names(mask),
            count=streak.length,
            onset=streak.since,
            cause="no longer in the loss",
        )


def _now_only_decays(analysis: Analysis) -> Iterator[Claim]:
    """Find layers that have dropped out of the model, but still get a penalty's gradient."""
    came_back = analysis.section(TermFacts).came_back
    for lapsed, step, _ in now_only_penalised(analysis):
        for owner, mask in chain.whole_modules(analysis, lapsed & ~cut_off(analysis)).items():
            first = analysis.leaves(mask)[0]
            steps, called = first.last_step - step + 1, first.module and first.module.called
            by_chance = mask & came_back or steps <= chain.MANY
            is_meant = by_chance or chain.is_idle_member(analysis, mask, lapsed)
            yield Claim(
                KIND,
                Severity.NOTE if is_meant else Severity.WARNING,
                _wording.missing_grad(analysis, mask, step) + _wording.only_a_penalty(step),
                site=called or definition(owner)[0],
                label="it used to be called here" if called else "defined here",
                fix=_IF_IT_STOPPED,
                parameters=analysis.parameter_names(mask),
                count=steps,
                onset=step,
            )


def _skipped_under_ddp(analysis: Analysis) -> Iterator[Claim]:
    for failure, _ in analysis.incidents(UnfinishedReduction):
        if mask := failure.leaves & analysis.parameters & ~analysis.missing_grad:
            first = analysis.leaves(mask)[0]
            who = analysis.names.module(first.module) if first.module else "a parameter"
            yield Claim(
                KIND,
                Severity.ERROR,
                f"{who} took no part in the last step's loss, and {_REDUCTION}",
                site=(first.module and first.module.called) or failure.site,
                label="only some steps get here",
                fix="use it in every step, or pass find_unused_parameters=True",
                spans=[(failure.site, "this backward left it without a gradient")],
                parameters=analysis.parameter_names(mask),
                certain=True,
            )


def _frozen(analysis: Analysis) -> Iterator[Claim]:
    leaves = analysis.facts.leaves
    frozen = analysis.held & leaves.parameters & ~(leaves.trainable | leaves.trainable_now)
    for site, mask in analysis.grouped(frozen, lambda leaf: leaf.frozen_at).items():
        yield Claim(
            KIND,
            Severity.NOTE,
            "an optimizer holds frozen parameters, and will not move them",
            site=site,
            label="frozen here",
            fix="nothing, if they are meant to stay fixed",
            parameters=analysis.parameter_names(mask),
        )


def _waiting(analysis: Analysis) -> Iterator[Claim]:
    facts = analysis.facts
    accounted_for = analysis.expected_to_train | analysis.reached | cut_off(analysis)
    for optimizer in facts.optimizers:
        mask = optimizer.held & facts.leaves.trainable & ~accounted_for
        if mask and facts.clock.full_backwards:
            yield Claim(
                KIND,
                Severity.NOTE,
                f"this {optimizer.class_name} never stepped, and its parameters got no gradient",
                site=optimizer.created,
                label="built here",
                cause="its optimizer never stepped",
                fix="include a step of this optimizer in the trace, so that they are checked",
                parameters=analysis.parameter_names(mask),
            )
