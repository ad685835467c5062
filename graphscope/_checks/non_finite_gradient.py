"""A gradient holds a NaN or an infinity.

## What it finds

The forward operation whose backward first made one, in the step where it first happens: `sqrt` or
a norm at zero, `log`, a division, `acos` at 1, a softmax over a row that is all masked. If the
loss itself is not finite, the first operation that made it so, or that was handed such data.

Overflows that a `GradScaler` skips are normal, until there are 20 in a row. So is a NaN that the
program replaces or throws away before any step.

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

Only the operations that are known to cause it are watched. For any other origin, such as a product
that overflows, the finding points at the loss and says so. Forward values are examined on the CPU
only, where that needs no synchronisation.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._facts.incidents import NonFinite, NonFiniteOrigin
from graphscope._report.claims import Claim
from graphscope._report.finding import Severity
from graphscope._report.kinds import Kind

KIND = Kind("non-finite-gradient", rank=100, sign="∞")
RESTS_ON = (NonFinite,)
_WORDS = {
    NonFiniteOrigin.BACKWARD: (
        "the backward of {actor} makes a NaN or an infinity",
        "its derivative is not finite here",
        "keep its input away from the singular point, before the operation: add an epsilon, clamp "
        "it, or leave one element of each row unmasked. Masking the result is too late",
    ),
    NonFiniteOrigin.FORWARD: (
        "{actor} returns a NaN or an infinity for finite input",
        "first made here",
        "keep its input inside its domain: add an epsilon, clamp it, or use a fused stable form",
    ),
    NonFiniteOrigin.INPUT: (
        "{actor} is handed data that already holds a NaN or an infinity",
        "first used here",
        "clean the data first, for example with torch.nan_to_num",
    ),
    NonFiniteOrigin.UNKNOWN: (
        "this loss gives gradients that are not finite, from none of the usual operations",
        "differentiated from here",
        "check the data and the learning rate; torch.autograd.detect_anomaly() watches every node",
    ),
}


def check(analysis: Analysis) -> Iterator[Claim]:
    incidents = list(analysis.incidents(NonFinite))
    if not incidents:
        return
    first, count = min(incidents, key=lambda pair: pair[0].op.id)  # the rest follow from it
    message, label, fix = _WORDS[first.origin]
    yield Claim(
        KIND,
        Severity.WARNING if first.origin is NonFiniteOrigin.UNKNOWN else Severity.ERROR,
        f"{message.format(actor=analysis.names.actor(first.op))}, first in step {first.step}",
        first.site or analysis.facts.grads.last_backward,
        label,
        fix,
        parameters=analysis.parameter_names(first.mask),
        count=count,
        marks=[(first.op, "NaN or infinity starts here")],
    )
