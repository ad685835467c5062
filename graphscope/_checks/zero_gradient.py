"""A path exists, and carries only zeros.

## What it finds

Parameters whose gradient is exactly zero in the whole trace, with the operation where a real
gradient went in and zeros came out: `round`, `sign` or `floor`, a softmax over one element, a dead
ReLU, a clamp that always bites, a value that cancels against itself. For anything but the flat
functions it takes a whole weight matrix. Also weights that start at zero and keep one another
there, and a sampler with a derivative of zero, such as `torch.normal(mean, std)`, on the loss's
path.

Zeros that are about to change are quiet: LoRA's A has them until B moves.

## Why it matters

`.grad` is not `None`, so every check for a missing gradient passes, and the weights stay put.

## Broken

```python
model = nn.Linear(4, 4)
codes = model(torch.randn(16, 4)).round()  # <-
(codes - 0.3).square().mean().backward()
```

## Fixed

```python
model = nn.Linear(4, 4)
codes = model(torch.randn(16, 4))
codes = codes + (codes.round() - codes).detach()
(codes - 0.3).square().mean().backward()
```

## When it can be wrong

A ReLU or a hinge can be inactive on the few batches that were traced, and active on others; on
fewer than 16 elements that is a note. A layer that dies later, after it has had a gradient, is
not reported.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.naming import definition
from graphscope._analysis.starvation import is_estimator
from graphscope._checks import _cuts
from graphscope._facts.flow import CutKind, Mask, union
from graphscope._facts.incidents import ZeroOrigin
from graphscope._facts.training import SizeFacts
from graphscope._report.claims import Claim
from graphscope._report.finding import Severity
from graphscope._report.kinds import Kind

KIND = Kind("zero-gradient", rank=110, sign="▼", severs=True)
RESTS_ON = (SizeFacts,)
_ENOUGH = 16  # elements
_FLAT = ("is flat", "pass the gradient straight through: x + (f(x) - x).detach()")
_ONE = ("gives a constant here", "check its dim: over a single element the result never changes")
_DEAD = (
    "is inactive for every element",
    "use an activation that keeps a slope, or change the initialisation",
)
_SATURATED = ("is saturated for every element", "scale its input down")
_CLAMPED = ("clamps every element", "widen the limits, or use a smooth bound")
_WORDS = {
    "Cancel": (
        "cancels a value against itself",
        "check that this has more than one element to work on",
    ),
    **dict.fromkeys(("Round", "Floor", "Ceil", "Trunc", "Sign", "Sgn", "Div"), _FLAT),
    **dict.fromkeys(("Softmax", "LogSoftmax", "NativeLayerNorm"), _ONE),
    **dict.fromkeys(("Sigmoid", "Tanh", "Hardsigmoid"), _SATURATED),
    **dict.fromkeys(("Clamp", "ClampMin", "ClampMax", "Hardtanh"), _CLAMPED),
}


def check(analysis: Analysis) -> Iterator[Claim]:
    facts = analysis.facts
    zero = (
        analysis.judged
        & facts.paths.got_gradient
        & ~facts.section(SizeFacts).got_nonzero
        & ~facts.flow.got_empty
    )
    zero &= ~facts.grads.ever_assigned
    for cut in facts.flow.cuts.values():
        mask = cut.bypassed & analysis.judged
        if cut.kind is CutKind.SAMPLER and mask and (mask & zero or not is_estimator(cut)):
            zero &= ~mask
            message = f"{_cuts.act(cut)}, so the loss on its sample teaches nothing before it"
            names, marks = analysis.parameter_names(mask), [(cut, "passes only zeros")]
            yield Claim(
                KIND,
                Severity.WARNING,
                message,
                cut.site,
                "the gradient becomes zero here",
                _cuts.advice(cut),
                [],
                names,
                cut.count,
                marks=list(marks),
            )

    for origin, count in sorted(analysis.incidents(ZeroOrigin), key=lambda pair: -pair[0].op.id):
        state, fix = words = _WORDS.get(origin.node, _DEAD)
        mask = origin.mask & zero
        if mask and (words is _FLAT or _matrices(analysis, mask)):
            zero &= ~mask
            # On a few numbers a ReLU is inactive by chance, and a hinge is meant to end up so.
            few = count * math.prod(origin.op.shape or ()) < _ENOUGH
            by_chance = words in (_DEAD, _SATURATED, _CLAMPED) and few
            layer = origin.op.module
            defined = definition(layer)[0] if layer and not layer.classes else None
            yield Claim(
                KIND,
                Severity.NOTE if by_chance or origin.op.name.endswith("loss") else Severity.WARNING,
                f"{analysis.names.actor(origin.op)} {state}, so only zeros get past it",
                origin.site,
                "the gradient becomes zero here",
                fix,
                [(defined, "defined here")],
                analysis.parameter_names(mask),
                max(leaf.backwards for leaf in analysis.leaves(mask)),
                marks=[(origin.op, "passes only zeros")],
            )

    stuck = _matrices(analysis, zero & facts.section(SizeFacts).all_zero)
    if stuck.bit_count() > 1 and all(leaf.steps > 1 for leaf in analysis.leaves(stuck)):
        first = analysis.leaves(stuck)[0]
        yield Claim(
            KIND,
            Severity.WARNING,
            "these weights are all zero, and each one's gradient is a product with another",
            first.zeroed_at or definition(first)[0],
            "starts at zero",
            "give at least one factor random starting values",
            parameters=analysis.parameter_names(stuck),
        )


def _matrices(analysis: Analysis, mask: Mask) -> Mask:
    return union(leaf.bit for leaf in analysis.leaves(mask) if len(leaf.shape) > 1)
