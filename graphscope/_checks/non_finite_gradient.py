"""The loss, a gradient or a weight holds a NaN or an infinity.

## What it finds

graphscope measures the loss, the gradients that each update uses, and the weights after the update.
The finding points at the place where the first NaN or infinity appeared. That may be the data, a
line of the forward pass, the program's own change to a gradient, or the update. It may also be the
backward of an operation, such as `sqrt` or a norm at zero, `log`, a division, or a softmax over a
row that is entirely masked. In float16, the backward of any product, sum or cast can overflow.

A NaN often appears several steps after its cause. The finding therefore names the step in which the
loss or the gradients rose to more than ten times their size in the first three steps. It also names
what left its usual range in that step, which is either an input, with its most extreme element, or
the first layer whose output did.

It is normal for a `GradScaler` to skip a step that overflows, and for a program to replace or
discard a NaN. graphscope reports an error or a warning after ten such steps in a row if a smaller
scale would not help, and after twenty in any case.

## Why it matters

The loss can be finite while its gradient is not. One step later every weight is NaN, and the
evidence is gone.

## Broken

```python
model = nn.Linear(4, 4)
points = model(torch.randn(16, 4))
distances = (points[:, None] - points).square().sum(-1).sqrt()  # <-
distances.mean().backward()
```

## Fixed

```python
model = nn.Linear(4, 4)
points = model(torch.randn(16, 4))
distances = ((points[:, None] - points).square().sum(-1) + 1e-12).sqrt()
distances.mean().backward()
```

## When it can be wrong

To find an origin in the forward pass, graphscope examines the tensors that the graph has saved, so
the reported line may come after the line that produced the value. In the backward pass, it examines
the operations whose derivative is known to be singular, and all float16 operations unless a
`GradScaler` is in use. If it finds no origin, the finding says so and points at the loss.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from graphscope._analysis import states
from graphscope._analysis.analysis import Analysis
from graphscope._analysis.chain import MANY
from graphscope._checks._wording import blame_outlier
from graphscope._facts import operations
from graphscope._facts.chain import NonFiniteUpdate, WeightFacts
from graphscope._facts.flow import LeafSet, Op, union
from graphscope._facts.history import ParameterState
from graphscope._facts.non_finite import (
    NonFinite,
    NonFiniteFacts,
    NonFiniteOrigin,
    OriginKind,
    Spike,
)
from graphscope._report.claims import Claim, excuse
from graphscope._report.finding import Kind, Severity

KIND = Kind("non-finite-gradient", rank=100, symptom_of=("loss-input",))

_IN_A_ROW = 10  # skipped steps in a row, if the cause is not an overflow
_HOPELESS = 20  # skipped steps in a row, whatever the cause
_GAP = 2  # steps between the last finite value of a spike and the NaN that it led to
_RISKY = {name.lower() for name in operations.SINGULAR_NODES}
_DIVERGES = "lower the learning rate, clip the gradients, or normalise the inputs and targets"
_WORDS = {
    OriginKind.BACKWARD: (
        "the backward of {actor} makes {value}",
        "its derivative is not finite here",
        "if the derivative is singular at its input, protect the input with an epsilon "
        "or a clamp. Masking the result afterwards does not help",
    ),
    OriginKind.FORWARD: (
        "{actor} returns {value}",
        "first seen here",
        "keep its input inside its domain and its dtype's range: add an epsilon, clamp it, or use "
        "a fused stable form",
    ),
    OriginKind.DATA: (
        "{actor} is given data that already holds {value}",
        "first used here",
        "clean the data first, for example with torch.nan_to_num",
    ),
    OriginKind.WEIGHT: (
        "{actor} uses a weight that already holds {value}",
        "first used here",
        "check how it is initialised or loaded: torch.empty leaves whatever was in the memory",
    ),
    OriginKind.EDIT: (
        "a gradient that was finite holds {value} after this line",
        "changed here",
        "if this line divides by something that can be 0, add an epsilon to that",
    ),
    None: (
        "{what} {value}, whose origin was not found",
        "differentiated from here",
        "check the data, the learning rate and any gradient hook",
    ),
}


def check(analysis: Analysis) -> Iterator[Claim]:
    facts, update = analysis.section(NonFiniteFacts), analysis.section(WeightFacts).non_finite
    found = facts.kept or facts.left
    if update and (found is None or update.step < found.step):
        yield _with_prelude(analysis, _by_update(analysis, update), "the weights were not finite")
    elif found:
        # A loss that is NaN while its gradients are not only harms what is logged.
        severity = Severity.ERROR if found.leaves or found.crashed else Severity.WARNING
        claim = _claim(analysis, found, severity, max(facts.count, 1))
        subject = "the loss was" if found.in_loss else "the gradients were"
        yield _with_prelude(analysis, claim, f"{subject} {'NaN' if found.is_nan else 'infinite'}")
    elif facts.discarded:
        yield from _discarded(analysis, facts.discarded, facts.run)
    if steps := [each.step for each in (found, update) if each]:
        yield _later_ones(analysis, min(steps))


def _later_ones(analysis: Analysis, first: int) -> Claim:
    """Account for the parameters that were finite in the step that the finding is about."""
    mask = union(
        leaf.bit
        for leaf, (state, since) in states.statuses(analysis).items()
        if state is ParameterState.NON_FINITE and since > first
    )
    cause = f"after the first non-finite value, in step {first:,}"
    return excuse(KIND, analysis.parameter_names(mask), cause)


def _likely_origin(analysis: Analysis, leaves: LeafSet) -> NonFiniteOrigin | None:
    """For a step that `every=` skipped, the only risky line that reaches exactly these leaves."""
    fitting = {
        op.site: op
        for op in (analysis.ops.values() if analysis.facts.clock.unrecorded else ())
        if op.leaves & analysis.held == leaves and _is_risky(op)
    }
    return NonFiniteOrigin(OriginKind.BACKWARD, *fitting.popitem()) if len(fitting) == 1 else None


def _is_risky(op: Op) -> bool:
    names = (op.name, re.sub(r"Backward\d*$", "", op.grad_fn or ""))
    return any(name.replace("_", "").lower() in _RISKY for name in names)


def _claim(analysis: Analysis, found: NonFinite, severity: Severity, count: int) -> Claim:
    origin = found.origin or _likely_origin(analysis, found.leaves)
    stage, op = (origin.stage, origin.op) if origin else (None, None)
    site = origin.site if origin else found.root and found.root.site
    message, label, fix = _WORDS[stage]
    is_nan = origin.level == 2 if origin and origin.level else found.is_nan
    value = "NaN" if is_nan else "an infinity"
    message = message.format(
        actor=analysis.names.actor(op),
        what="the loss is" if found.in_loss else "the gradients hold",
        value=value,
    )
    if stage is OriginKind.FORWARD and op and (op.name in operations.ATTENDS or not _is_risky(op)):
        fix = _forward_advice(analysis, op, is_nan)
    elif origin and stage is OriginKind.BACKWARD and op:
        if op.grad_fn in analysis.facts.flow.custom_backwards:
            fix = "its backward is a custom one: look there for a division, a root or a logarithm"
        elif is_nan and op.name in operations.ATTENDS | {"log_softmax"}:
            fix = "check that each row has an element that is not masked"
        elif origin.overflow:
            fix = "if a large gradient overflows float16 here, use bfloat16 or a GradScaler"
            label = label if is_nan or _is_risky(op) else "the gradient overflows here"
    elif stage is None and analysis.facts.clock.unrecorded:
        fix = (
            f"trace the first {found.step:,} steps again, without `every`, which left this one out"
        )
    hooks = analysis.facts.grads.hooks
    suspects = (hooks.get(leaf.index) for leaf in analysis.leaves(0 if stage else found.leaves))
    spans = [(hook, "this hook changes them") for hook in dict.fromkeys(suspects)]
    if origin and origin.source and origin.source.site != site:
        spans.append((origin.source.site, "the data is made here"))
    return Claim(
        KIND,
        severity,
        f"{message}, first in step {found.step}" + ", and torch then raises" * found.crashed,
        site=site or analysis.facts.grads.last_backward,
        label=label,
        fix=fix,
        spans=spans,
        parameters=analysis.parameter_names(found.leaves),
        count=count,
        certain=found.crashed,
        marks=[(op or found.root, "first not finite here")],
        inferred=origin is not found.origin,
        onset=found.step,
        cause=f"{value} from {analysis.names.actor(op)}" if op else f"{value} of unknown origin",
    )


def _forward_advice(analysis: Analysis, op: Op, is_nan: bool) -> str:
    """Advice for a forward operation that an epsilon would not help."""
    inputs = [analysis.ops[each] for each in op.parents if each in analysis.ops]
    if any(0 in (each.shape or ()) for each in inputs):
        return "its input is empty, and a mean over no elements is NaN: skip this term then"
    if op.dtype == "float16" and not is_nan:
        return "its result is past 65,504, the limit of float16: use bfloat16, or scale it down"
    if is_nan and (op.name in operations.ATTENDS or op.name in operations.LOSSES):
        return "check that each row has an element that is not masked or ignored"
    return f"look at its inputs with values=True; if they have grown too large, {_DIVERGES}"


def _with_prelude(analysis: Analysis, claim: Claim, ending: str) -> Claim:
    """Add what had already left its usual range before the first NaN or infinity appeared."""
    facts, step = analysis.section(NonFiniteFacts), claim.onset or 0
    lasting = (each for each in facts.spikes if each.start.step <= step <= each.until + _GAP)
    spike = min(lasting, key=lambda each: (each.start.step, not each.of_loss), default=None)
    start = spike.start.step if spike else step
    outliers = (each for each in facts.outliers if each.step <= start <= each.until + 1)
    outlier = min(outliers, key=lambda each: (each.step, each.user.id), default=None)
    if spike and (outlier or start < step):
        if outlier:
            claim.spans.insert(0, (claim.site, claim.message.partition(", first in")[0]))
        claim.message = f"{_rise(spike)}, and {ending} in step {step}"
        claim.fix, claim.onset = _DIVERGES, start
    elif outlier:
        claim.spans.insert(0, (claim.site, claim.label))
    if outlier:
        claim.fix = "keep this value from growing"
        claim.marks.insert(0, (outlier.user, "its input is out of range"))
        blame_outlier(analysis, claim, outlier)
    elif spike and spike.grown:
        op, factor = spike.grown
        claim.message += (
            f". In that step, {analysis.names.actor(op)} was the first to leave its usual range"
        )
        claim.spans.append((op.site, f"{factor:,.0f} times its first size"))
    return claim


def _rise(spike: Spike) -> str:
    step, before, value, is_jump = spike.start
    subject = "the loss" if spike.of_loss else "the gradient norm"
    verb = "jumped" if is_jump else "rose"
    return f"{subject} {verb} from {before:.3g} to {value:.3g} in step {step}"


def _discarded(analysis: Analysis, found: NonFinite, run: int) -> Iterator[Claim]:
    """Handle non-finite gradients whose updates a scaler, or the program, has skipped."""
    curable = found.origin is None or found.origin.overflow
    nothing_else = found.scale is None and not analysis.facts.grads.ever_stepped
    alarming = run >= (_HOPELESS if curable else MANY if nothing_else else _IN_A_ROW)
    if alarming or not (curable or analysis.facts.grads.ever_stepped):
        claim = _claim(analysis, found, Severity.ERROR if alarming else Severity.NOTE, run)
        claim.message += f", and no update follows in {run} steps in a row" * (run > 1)
        yield claim


def _by_update(analysis: Analysis, update: NonFiniteUpdate) -> Claim:
    leaves = analysis.leaves(update.leaves)
    holder = analysis.holder(leaves[0])
    half = analysis.facts.leaves.ops[leaves[0].index].dtype == "float16"
    return Claim(
        KIND,
        Severity.ERROR,
        f"the update turns finite weights into NaN or infinity, in step {update.step}",
        site=update.site,
        label="the gradients were still finite here",
        fix="keep the weights in float32 and use torch.autocast: "
        "in float16, an eps of 1e-8 rounds to 0"
        if half
        else "check the learning rate and the optimizer's eps",
        spans=[
            (holder.created if holder else None, "built here"),
            (leaves[0].cast_at, "cast here"),
        ],
        parameters=analysis.parameter_names(update.leaves),
        onset=update.step,
        cause="the update made it non-finite",
    )
