"""Different samples get the same output in every step. This check needs `probe=True`.

## What it finds

The finding points at the operation where the samples become equal although their inputs differ. For
example, the model may read the first position of a causal model, where every sequence has the same
start token, or a position that is always padding. Other causes are a softmax or a norm over a
dimension of size 1, and a mask that hides everything.

The fault is found even if dropout makes the outputs differ. If a model starts out constant,
graphscope probes it again in later steps, and reports nothing once the outputs have differed. See
[probing](../probing.md).

## Why it matters

Every parameter may get a gradient, and the loss even falls a little, because the model learns the
mean of the targets. But the model cannot learn anything else.

## Broken

```python
embed, gru, head = nn.Embedding(9, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 2)
optimizer = torch.optim.Adam(nn.ModuleList([embed, gru, head]).parameters())
for ids in torch.randint(1, 9, (4, 16, 5)):
    ids[:, 0] = 0
    states, _ = gru(embed(ids))
    summary = states[:, 0]  # <-
    optimizer.zero_grad()
    F.cross_entropy(head(summary), ids[:, -1] % 2).backward()
    optimizer.step()
```

## Fixed

```python
embed, gru, head = nn.Embedding(9, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 2)
optimizer = torch.optim.Adam(nn.ModuleList([embed, gru, head]).parameters())
for ids in torch.randint(1, 9, (4, 16, 5)):
    ids[:, 0] = 0
    states, _ = gru(embed(ids))
    summary = states[:, -1]
    optimizer.zero_grad()
    F.cross_entropy(head(summary), ids[:, -1] % 2).backward()
    optimizer.step()
```

## When it can be wrong

Some healthy models start out constant, so a trace of a single step gives only a note. The finding
is also a note if the layer's weights started at zero and are still zero. The check does not find
outputs that converge gradually over many layers, or only late in training.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.chain import movement_of
from graphscope._facts import operations
from graphscope._facts.flow import union
from graphscope._facts.probing import Collapse, Collapses
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity

KIND = Kind("constant-output", rank=134, symptom_of=("zero-gradient", "sample-mixing"))
PROBED = True

_PATIENCE = 3  # steps in which weights that start at zero may stay there


def check(analysis: Analysis) -> Iterator[Claim]:
    collapses = analysis.section(Collapses)
    for loss, seen in collapses.seen.items():
        steps = len({each.updates for each in seen})
        by_zeros = any(each.by_zeros for each in seen)
        if loss in collapses.ended or (
            by_zeros and (steps < _PATIENCE or _has_moved(analysis, seen[-1]))
        ):
            continue
        first = seen[0]
        when = f"each of the {steps} steps that were probed" if steps > 1 else "the one step probed"
        yield Claim(
            KIND,
            Severity.WARNING if steps > 1 and not by_zeros else Severity.NOTE,
            f"all {first.samples} samples get the same output in {when}: their inputs differ, "
            f"and they become equal at {_actor(analysis, first)}",
            site=first.op.site,
            label="the samples are equal from here on",
            fix=_fix(first, by_zeros),
            spans=[(loss, "compared with the targets here")],
            count=len(seen),
            marks=[(first.op, "samples become equal here")],
        )


def _has_moved(analysis: Analysis, collapse: Collapse) -> bool:
    """Whether weights that were zero have been updated since, as after a warm-up."""
    inputs = (analysis.ops.get(parent) for parent in collapse.op.parents)
    weights = union(op.leaves for op in inputs if op and op.leaf is not None)
    return any(movement_of(analysis, leaf).step for leaf in analysis.leaves(weights))


def _actor(analysis: Analysis, collapse: Collapse) -> str:
    return "this index" if collapse.op.name == "getitem" else analysis.names.actor(collapse.op)


def _fix(collapse: Collapse, by_zeros: bool) -> str:
    name = collapse.op.name
    if by_zeros:
        return (
            "its weights start at zero. Check that they are trained, or initialise them differently"
        )
    if name in operations.PICKS:
        return "read a position that has seen the input: in a causal model, the last real token"
    if name in operations.NORMALISES_ROWS | operations.REDUCES:
        return "check its dim: it must hold several values, all of one sample"
    return "check the range of its input, and any mask or factor that it applies"
