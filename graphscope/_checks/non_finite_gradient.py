"""The loss, a gradient or a weight holds a NaN or an infinity.

## What it finds

The loss, the gradients that each update uses, and the weights after it are measured. The finding
points at where the first such value appears: in the data, on a forward line, in an operation's
backward (`sqrt` or a norm at zero, `log`, a division, a softmax over a row that is all masked), in
the program's own edit of a gradient, or in the update.

Overflows that a `GradScaler` skips are normal, and so is a NaN that the program replaces or throws
away. Ten such steps in a row are an alarm if no smaller scale would cure them, and twenty always.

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

A forward origin is found from the tensors that the graph has saved, so the line may be a later one
than that which made the value. A backward origin is looked for at the operations that are known to
make one. Where there is none, the finding points at the loss, and says that it was not found.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.chain import MANY, movement_of
from graphscope._facts import operations
from graphscope._facts.chain import NonFiniteUpdate, WeightFacts
from graphscope._facts.flow import LeafSet
from graphscope._facts.non_finite import NonFinite, NonFiniteFacts, NonFiniteOrigin, Stage
from graphscope._report.claims import Claim
from graphscope._report.finding import Severity
from graphscope._report.kinds import Kind

KIND = Kind("non-finite-gradient", rank=100, symptom_of=("loss-input",))

_IN_A_ROW = 10  # steps that are skipped for what is no overflow
_HOPELESS = 20  # for any reason
_WORDS = {
    Stage.BACKWARD: (
        "the backward of {actor} makes a NaN or an infinity",
        "its derivative is not finite here",
        "keep its input away from the singular point, before the operation: add an epsilon, clamp "
        "it, or leave one element of each row unmasked. Masking the result is too late",
    ),
    Stage.FORWARD: (
        "{actor} returns a NaN or an infinity",
        "first seen here",
        "keep its input inside its domain and its dtype's range: add an epsilon, clamp or "
        "normalise it, or use a fused stable form. A mean over no elements is NaN too",
    ),
    Stage.DATA: (
        "{actor} is handed data that already holds a NaN or an infinity",
        "first used here",
        "clean the data first, for example with torch.nan_to_num",
    ),
    Stage.WEIGHT: (
        "{actor} uses a weight that already holds a NaN or an infinity",
        "first used here",
        "check how it is initialised or loaded: torch.empty leaves whatever was in the memory",
    ),
    Stage.EDIT: (
        "a gradient that was finite holds a NaN or an infinity after this line",
        "changed here",
        "add an epsilon to what it is divided by",
    ),
    None: (
        "{what} a NaN or an infinity, whose origin was not found",
        "differentiated from here",
        "check the data, the learning rate and any gradient hook; "
        "torch.autograd.detect_anomaly() watches every node",
    ),
}


def check(analysis: Analysis) -> Iterator[Claim]:
    facts, spoilt = (
        analysis.section(NonFiniteFacts),
        analysis.section(WeightFacts).non_finite,
    )
    found = facts.kept or facts.left
    if spoilt and (found is None or spoilt.step < found.step):
        yield _by_update(analysis, spoilt)
    elif found:
        # A loss that is NaN while its gradients are not spoils only what is logged.
        severity = Severity.ERROR if found.leaves else Severity.WARNING
        yield _claim(analysis, found, severity, max(facts.count, 1))
    elif facts.discarded:
        yield from _discarded(analysis, facts.discarded, facts.run)


def _likely_origin(analysis: Analysis, mask: LeafSet) -> NonFiniteOrigin | None:
    """For a step between two samples: the one risky line that leads to just these leaves."""
    risky = {name.lower() for name in operations.SINGULAR}
    fitting = {
        op.site: op
        for op in (analysis.ops.values() if analysis.facts.clock.unrecorded else ())
        if op.leaves & analysis.held == mask and op.name.replace("_", "") in risky
    }
    return NonFiniteOrigin(Stage.BACKWARD, *fitting.popitem()) if len(fitting) == 1 else None


def _claim(analysis: Analysis, found: NonFinite, severity: Severity, count: int) -> Claim:
    origin = found.origin or _likely_origin(analysis, found.leaves)
    stage, site, op, _ = origin or (None, found.root and found.root.site, None, False)
    message, label, fix = _WORDS[stage]
    what = "the loss is" if found.in_loss else "the gradients hold"
    hooks = analysis.facts.grads.hooks
    suspects = (hooks.get(leaf.index) for leaf in analysis.leaves(0 if stage else found.leaves))
    return Claim(
        KIND,
        severity,
        f"{message.format(actor=analysis.names.actor(op), what=what)}, first in step {found.step}",
        site=site or analysis.facts.grads.last_backward,
        label=label,
        fix=fix,
        spans=[(hook, "this hook has a hand in them") for hook in dict.fromkeys(suspects)],
        parameters=analysis.parameter_names(found.leaves),
        count=count,
        marks=[(op or found.root, "NaN or infinity starts here")],
        inferred=origin is not found.origin,
        onset=found.step,
    )


def _discarded(analysis: Analysis, found: NonFinite, run: int) -> Iterator[Claim]:
    """A scaler, or the program, has skipped the updates."""
    curable = found.origin is None or found.origin.overflow
    nothing_else = found.scale is None and not analysis.facts.grads.ever_stepped
    alarming = run >= (_HOPELESS if curable else MANY if nothing_else else _IN_A_ROW)
    if alarming or not (curable or analysis.facts.grads.ever_stepped):
        claim = _claim(analysis, found, Severity.ERROR if alarming else Severity.NOTE, run)
        claim.message += f", and no update follows in {run} steps in a row" * (run > 1)
        yield claim


def _by_update(analysis: Analysis, spoilt: NonFiniteUpdate) -> Claim:
    leaves = analysis.leaves(spoilt.leaves)
    holder, half = analysis.holder(leaves[0]), movement_of(analysis, leaves[0]).half
    return Claim(
        KIND,
        Severity.ERROR,
        f"the update turns finite weights into NaN or infinity, in step {spoilt.step}",
        site=spoilt.site,
        label="from gradients that are finite",
        fix="keep the weights in float32 and use torch.autocast: in float16 an eps of 1e-8 is 0"
        if half
        else "check the learning rate and the optimizer's eps",
        spans=[
            (holder.created if holder else None, "built here"),
            (leaves[0].cast_at, "cast here"),
        ],
        parameters=analysis.parameter_names(spoilt.leaves),
        onset=spoilt.step,
    )
