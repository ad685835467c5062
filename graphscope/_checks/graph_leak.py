"""Graphs pile up across steps.

## What it finds

A value that keeps the graphs of three or more steps alive: a running total such as
`total += loss`, a list of losses or outputs that were not detached, or an evaluation loop that
adds up forward passes which are never differentiated.

## Why it matters

Memory grows with every step until the run dies, usually hours in.

## Broken

```python
model, total = nn.Linear(4, 1), 0
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    loss = model(torch.randn(16, 4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total += loss  # <-
```

## Fixed

```python
model, total = nn.Linear(4, 1), 0
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    loss = model(torch.randn(16, 4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    total += loss.detach()
```

## When it can be wrong

A total that is reset after a few steps leaks only that much. The finding is withdrawn for a pile
that a later backward uses, such as an episode's, and for a store that stops growing, such as a
cache or a window of recent losses.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._facts.incidents import BoundedPile, Leak, LeakKind, PileUsed
from graphscope._facts.places import Site
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._report.hints import FixHint, Mistake
from graphscope._source import lookup

KIND = Kind(
    "graph-leak",
    rank=150,
    symptom_of=("freed-graph", "inplace-conflict", "non-leaf-parameter"),
)
_STORED = (LeakKind.KEPT, LeakKind.KEPT_UNUSED)
_UNUSED = (LeakKind.SUMMED, LeakKind.KEPT_UNUSED)


def check(analysis: Analysis) -> Iterator[Claim]:
    facts = analysis.facts
    if facts.has_unknown_order:
        return  # one thread's step says nothing of another's graph
    used = {pile.site for pile, _ in analysis.incidents(PileUsed)}  # needed all along
    leaks = [(leak, count) for leak, count in analysis.incidents(Leak) if leak.site not in used]
    bounded = {pile.site for pile, _ in analysis.incidents(BoundedPile)}
    leaks = [(leak, n) for leak, n in leaks if not (leak.kind in _STORED and leak.site in bounded)]
    chained = [(leak, count) for leak, count in leaks if leak.kind not in _STORED]
    # A chain also keeps each step's loss alive, and feeds whatever is computed from it.
    for leak, count in _origins(analysis, chained) or leaks[:1]:
        may_be_needed = leak.kind in _UNUSED and (
            facts.ending.cut_short or not facts.clock.full_backwards
        )
        if leak.site is None or may_be_needed:
            continue
        name = analysis.names.value(leak.value, "this value")
        site, label, spans = leak.site.plain, "each step's graph is added here", []
        if leak.kind in _STORED:
            message, label = f"{name} is stored in every step, with its graph", "made here"
            variable = lookup.result_name(site.place)
            for keeper in lookup.keepers(site.place, variable) if variable else ():
                site, label, spans = (
                    Site(keeper, None, site.caller),
                    "stored here",
                    [(leak.site, "made here")],
                )
            fix = "store .detach() or .item() of it"
        elif leak.kind is LeakKind.SUMMED:
            message = f"{name} holds the graphs of forward passes that are never differentiated"
            fix = "run this loop under torch.no_grad(), or add .detach() of the value"
        else:
            message = f"{name} holds on to the graph of every step so far"
            fix = "add .detach() or .item() of the value, not the tensor with its graph"
        mistake = Mistake.STORED_WITH_GRAPH if leak.kind in _STORED else Mistake.SUMMED_WITH_GRAPH
        hint = FixHint(mistake, site.place)
        marks = [(leak.value, "keeps old graphs alive")]
        yield Claim(
            KIND,
            Severity.WARNING,
            message,
            site=site,
            label=label,
            fix=fix,
            spans=list(spans),
            parameters=(),
            count=count,
            marks=list(marks),
            hint=hint,
        )


def _origins(analysis: Analysis, leaks: list[tuple[Leak, int]]) -> list[tuple[Leak, int]]:
    """Leave out the lines that only use a leaking value."""
    lines = {leak.site for leak, _ in leaks}

    def feeds_itself(leak: Leak) -> bool:
        parents = (analysis.ops.get(parent) for parent in leak.value.parents)
        return not any(p and p.site in lines and p.site != leak.site for p in parents)

    return [pair for pair in leaks if feeds_itself(pair[0])] or leaks[:1]
