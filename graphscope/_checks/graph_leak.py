"""Graphs pile up across steps.

## What it finds

This check reports anything that keeps more of autograd's graph alive in every step. The cause may
be a running total such as `total += loss`, a running statistic that is updated with a graph, a list
of losses or outputs that were not detached, an evaluation loop that runs with grad mode on, or a
saved-tensor hook that makes a result hold itself. The finding gives the rate, what holds the
graphs, and the line that stores them.

## Why it matters

Memory grows with every step until the run dies, which is usually hours later. A graph that no
backward has gone through also keeps all of its activations.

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

A total that is reset after a few steps leaks only that much, and it is still reported. The finding
is withdrawn when a later backward uses the graphs, as at the end of an episode, and when their
number stops growing, as that of a cache or a window does. If the trace ends early, graphs that a
backward could still use get only a note. Tensors that pile up without a graph are a
[memory-growth](memory-growth.md).
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._checks._piles import Leak, by_line, piles
from graphscope._facts.memory import Course, Pile, Turn
from graphscope._facts.places import Place, Site
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._report.hints import FixHint, Mistake
from graphscope._report.names import size_text
from graphscope._source import lookup

KIND = Kind(
    "graph-leak",
    rank=150,
    symptom_of=("freed-graph", "inplace-conflict", "non-leaf-parameter"),
)


def check(analysis: Analysis) -> Iterator[Claim]:
    for leak in by_line(pile for pile in piles(analysis) if pile.nodes):
        if leak.pile.hook:
            yield _cycle(leak, leak.pile.hook)
        else:
            yield _kept(analysis, leak)


def _kept(analysis: Analysis, leak: Leak) -> Claim:
    pile, severity = leak.pile, Severity.WARNING
    if pile.is_chain:
        what = f"{leak.holder('hold')} the graph of every {pile.turn} so far"
        fix, mistake = "update it with a detached value", Mistake.SUMMED_WITH_GRAPH
    else:
        what = f"{leak.holder('keep')} {leak.value(analysis)} with its graph"
        fix, mistake = "store a detached value", Mistake.STORED_WITH_GRAPH
    is_number = pile.kept is not None and pile.kept.shape == ()
    fix += ": call .detach() or .item() on it" if is_number else ": call .detach() on it"
    if pile.turn is Turn.FORWARD and not pile.is_spent:
        fix = "no backward has used these graphs, so run this loop under torch.no_grad()"
    if not is_number and (own := sum(each.size - each.saved for each in leak.piles)) > 0:
        fix += f". The tensors themselves will still add {size_text(own)} in each {pile.turn}"
    if _may_be_needed(analysis, pile):
        severity, fix = (
            Severity.NOTE,
            "nothing, if a later backward uses them; otherwise detach them",
        )
    site = leak.site
    return Claim(
        KIND,
        severity,
        f"{leak.rate}, because {what}",
        site=site,
        label=leak.label,
        fix=fix,
        spans=leak.spans,
        marks=[(pile.kept, "keeps old graphs alive")],
        hint=FixHint(mistake, site.place) if site else None,
    )


def _may_be_needed(analysis: Analysis, pile: Pile) -> bool:
    """Whether the backward that these graphs are waiting for may not have come yet."""
    is_waiting = pile.course is Course.GROWING and not (pile.is_spent or pile.in_eval)
    return is_waiting and (analysis.facts.ending.cut_short or not pile.saw_the_end)


def _cycle(leak: Leak, hook: Place) -> Claim:
    """Report a cycle through a saved-tensor hook.

    torch exposes only the unpack hook, so the finding points at the call that installs both hooks.
    """
    installed = lookup.call_of([hook.file], "saved_tensors_hooks")
    return Claim(
        KIND,
        Severity.WARNING,
        f"{leak.rate}, because a saved-tensor hook packs a result with its graph. The result and "
        "its node then hold each other, in a cycle that Python cannot collect",
        site=Site(installed or hook._replace(end_line=None)),
        label="the hooks are installed here" if installed else "this is the unpack hook",
        fix="have the pack hook return tensor.detach(), and not the tensor itself",
        spans=[(leak.made, "computed here")],
        marks=[(leak.pile.kept, "holds itself through a hook")],
    )
