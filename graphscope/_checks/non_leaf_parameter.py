"""A tensor is used as a parameter, but it was computed from the leaf and is not a leaf itself.

## What it finds

Expressions such as `nn.Parameter(...).to(device)`, `torch.randn(..., requires_grad=True) *
0.01` and `w = w - lr * w.grad` return a tensor that is not a leaf. This check reports such a tensor
if the program stores it on a module in place of the leaf, passes it to an optimizer, or reads its
`.grad`.

## Why it matters

The gradient goes to the original leaf, which the program no longer holds. The module does not
register the computed tensor, so no optimizer sees it and `state_dict()` leaves it out.

## Broken

```python
class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4)).to(torch.float64)  # <-

    def forward(self, x):
        return x * self.gain


model = Scale()
model(torch.randn(16, 4)).sum().backward()
```

## Fixed

```python
class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4).to(torch.float64))

    def forward(self, x):
        return x * self.gain


model = Scale()
model(torch.randn(16, 4)).sum().backward()
```

## When it can be wrong

A constant that was needlessly wrapped in `nn.Parameter` is reported too. `.to()` returns the
parameter itself if the device and dtype already match, so the fault may appear on a GPU but not on
a CPU.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._facts.incidents import NoneRead, NonLeafHeld, Refusal, RefusalKind
from graphscope._facts.places import Site
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._report.hints import FixHint, Mistake
from graphscope._source import lookup

KIND = Kind("non-leaf-parameter", rank=10)
_FIX = "create the leaf as the last step: nn.Parameter(x.to(...)), or (x * 0.01).requires_grad_()"


def check(analysis: Analysis) -> Iterator[Claim]:
    facts = analysis.facts
    for held, _ in analysis.incidents(NonLeafHeld):
        (leaf,) = analysis.leaves(held.value.leaves)
        unclaimed = leaf.bit & ~analysis.held & ~facts.paths.asked_about & ~facts.grads.ever_read
        meant = leaf.is_parameter or (held.module and not leaf.reuse_count and leaf.steps > 1)
        has_path = leaf.bit & (facts.paths.got_gradient | facts.paths.had_path)
        if unclaimed and meant and has_path and not leaf.name:
            written = (
                lookup.attribute_definition(held.module.classes, held.name) if held.module else None
            )
            site = held.site or (Site(written[0]) if written else facts.grads.last_backward)
            name = ".".join(filter(None, (analysis.names.path(held.module), held.name)))
            yield _claim(held.value, site, name, "so no optimizer updates it", [])
    for refusal, _ in analysis.incidents(Refusal):
        if refusal.what is RefusalKind.NON_LEAF:
            site = refusal.subject.site if refusal.subject else None
            spans = [(refusal.site, "the optimizer rejects it here")] if site else []
            yield _claim(
                refusal.subject, site or refusal.site, None, "so it cannot be optimized", spans
            )
    for read, _ in analysis.incidents(NoneRead):
        if read.crashed and read.subject and stands_for_a_leaf(analysis, read.subject):
            spans = [(read.crashed, "its .grad is None here")]
            site = read.subject.site or read.site
            claim = _claim(read.subject, site, None, "so its `.grad` stays None", spans)
            if facts.clock.backwards > 1 and read.subject.name in operations.ADDS:
                claim.fix = "update the leaf in place: `with torch.no_grad(): w -= lr * w.grad`"
            yield claim


def stands_for_a_leaf(analysis: Analysis, op: Op) -> bool:
    """Whether the value was computed from a single leaf of its shape that now has no name."""
    if op.leaf is not None or op.leaves.bit_count() != 1:
        return False
    (leaf,) = analysis.leaves(op.leaves)
    rebound = op.site is not None and lookup.result_name(op.site.place) == leaf.name
    return op.shape == leaf.shape and (not leaf.name or rebound)


def _claim(
    op: Op | None,
    site: Site | None,
    name: str | None,
    outcome: str,
    spans: list[tuple[Site | None, str]],
) -> Claim:
    name = name or (lookup.result_name(site.place) if site else None)
    return Claim(
        KIND,
        Severity.ERROR,
        f"{f'`{name}`' if name else 'this tensor'} is computed, not a leaf, {outcome}",
        site=site,
        label="this makes a new tensor",
        fix=_FIX,
        spans=spans,
        parameters=(name,) if name else (),
        certain=bool(spans),
        marks=[(op, "held in place of the leaf")],
        hint=FixHint(Mistake.NON_LEAF, site.place) if site else None,
    )
