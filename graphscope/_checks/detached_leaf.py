"""A computed value became a new leaf tensor, so the gradient stops there.

## What it finds

This check reports `torch.tensor(loss, requires_grad=True)`, `loss.detach().requires_grad_()`,
`Variable(x)` and `nn.Parameter(computed)`, if the parameters that the value was computed from get
no gradient. If an earlier line had already cut the graph, that line is reported first, as a
`graph-cut`.

## Why it matters

Setting `requires_grad` is a common response to the error "does not require grad", but it only hides
the fault. Backward then runs, fills the `.grad` of the new leaf, and never reaches the model.

## Broken

```python
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loss = model(torch.randn(16, 4)).square().mean()
loss = loss.detach().requires_grad_()  # <-
loss.backward()
optimizer.step()
```

## Fixed

```python
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loss = model(torch.randn(16, 4)).square().mean()
loss.backward()
optimizer.step()
```

## When it can be wrong

Pipeline parallelism makes such leaves on purpose, and passes their gradients on with
`out.backward(leaf.grad)`. graphscope does not report this, as long as that call is also inside the
traced block.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.missing_grads import blames
from graphscope._checks import _wording, graph_cut
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind
from graphscope._source import lookup

KIND = Kind("detached-leaf", rank=30, severs=True)


def check(analysis: Analysis) -> Iterator[Claim]:
    for blame in blames(analysis):
        rewrap = _wording.rewrap_after(analysis, blame.cut, blame.leaves)
        if rewrap is None or rewrap.site is None:
            continue
        cut = graph_cut.claim_for(analysis, blame)
        if cut.line != rewrap.site.place[:2]:
            continue  # the cut is the cause, and its finding points to this line too
        name = lookup.result_name(rewrap.site.place)
        yield replace(
            cut,
            kind=KIND,
            message=f"{f'`{name}`' if name else 'this'} is a new leaf: the gradient stops there, "
            "and does not reach what it was computed from",
            site=rewrap.site,
            label="backward ends here",
            count=rewrap.count,
            marks=[*cut.marks, (rewrap.site, "a new leaf takes the gradient")],
        )
