"""Backward entered a graph that an earlier backward had freed.

## What it finds

This check explains torch's error "Trying to backward through the graph a second time". The finding
names the tensor that was carried over, where it was computed, where it was used again, and which
backward freed its graph. If the tensor comes from an earlier step, the finding names what holds it,
and points at the line that stores it. If two losses of one step share the tensor, the finding
points at the line where the first loss used it.

## Why it matters

torch's message suggests `retain_graph=True`, but that never helps if the tensor comes from an
earlier step. The graph then grows without limit, and the next error is an in-place conflict with
the optimizer's update.

## Broken

```python
cell, state = nn.GRUCell(4, 8), torch.zeros(16, 8)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
for _ in range(2):
    state = cell(torch.randn(16, 4), state)  # <-
    optimizer.zero_grad()
    state.square().mean().backward()
    optimizer.step()
```

## Fixed

```python
cell, state = nn.GRUCell(4, 8), torch.zeros(16, 8)
optimizer = torch.optim.SGD(cell.parameters(), lr=0.1)
for _ in range(2):
    state = cell(torch.randn(16, 4), state.detach())
    optimizer.zero_grad()
    state.square().mean().backward()
    optimizer.step()
```

## When it can be wrong

The fault is reported only when torch raises the error. If the tensor was computed before the traced
block, the finding points at the line that uses it.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.keepers import carrier_of
from graphscope._checks._wording import carried_advice
from graphscope._facts import operations
from graphscope._facts.incidents import FreedGraph
from graphscope._facts.places import Site
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._report.hints import FixHint, Mistake

KIND = Kind("freed-graph", rank=70, symptom_of=("non-leaf-parameter",))


def check(analysis: Analysis) -> Iterator[Claim]:
    for failure, count in analysis.incidents(FreedGraph):
        claim = _claim(analysis, failure)
        claim.count = count
        if failure.across_iterations:
            _word_as_carried(analysis, failure, claim)
        else:
            _word_as_shared(analysis, failure, claim)
        yield claim


def _claim(analysis: Analysis, failure: FreedGraph) -> Claim:
    """Build a claim with all the lines that are involved. The caller fills in the wording."""
    carried, reused = failure.carried, failure.reused
    made, used = (op.site if op else None for op in (carried, reused))
    spans: list[tuple[Site | None, str]] = [(used, "used again here")] if made else []
    if failure.freed == failure.site:
        spans.append((failure.site, "freed here, and needed here again"))
    else:
        spans += [(failure.freed, "its graph is freed here"), (failure.site, "needed again here")]
    return Claim(
        KIND,
        Severity.ERROR,
        "",
        site=made or used or failure.site,
        label="computed here" if made else "used again here",
        fix="",
        spans=spans,
        parameters=analysis.parameter_names(carried.leaves if carried else 0),
        certain=True,
        marks=[(carried, "its graph is already freed")],
    )


def _word_as_carried(analysis: Analysis, failure: FreedGraph, claim: Claim) -> None:
    carried, reused = failure.carried, failure.reused
    assert carried is not None  # its age is what shows that it comes from an earlier step
    keeper = carrier_of(analysis, carried, reused)
    name = f"`{keeper.holder.name}`" if keeper else analysis.names.value(carried)
    claim.message = f"{name} is carried over from an earlier step, whose graph has been freed"
    claim.fix = carried_advice(analysis, carried, keeper)
    if keeper and keeper.site:
        is_apart = carried.site is not None and carried.site.place[:2] != keeper.site.place[:2]
        claim.spans += [(carried.site, "computed here")] if is_apart else []
        claim.site, claim.label = keeper.site, "stored here, with its graph"
    elif keeper:
        claim.spans += [(each, "may be stored here") for each in keeper.candidates]
    if analysis.is_remade(carried) and failure.site:
        places = (op.site.place if op and op.site else None for op in (carried, reused))
        stored = [keeper.site.place] if keeper and keeper.site else []
        claim.hint = FixHint(Mistake.CARRIED_STATE, failure.site.own, (*places, *stored))


def _word_as_shared(analysis: Analysis, failure: FreedGraph, claim: Claim) -> None:
    carried, reused = failure.carried, failure.reused
    name = analysis.names.value(carried)
    made, used = (op.site if op else None for op in (carried, reused))
    claim.message = f"{name} is shared by two backward passes, and the first freed its graph"
    claim.fix = (
        "if both losses should train the layers that computed it, add them and call backward "
        "once; otherwise, detach it for the loss that should not"
    )
    is_total = made == used or (carried and carried.name in operations.SUMS and not carried.shape)
    if failure.taken and failure.taken.site:
        claim.site = failure.taken.site
        claim.label = "the first loss uses it here without detaching it"
        claim.fix = (
            f"detach {name} here: this loss's optimizer does not train the layers that computed it"
        )
        claim.spans.append((made, "computed here"))
    elif failure.freed != failure.site and not is_total:
        claim.site, claim.label = failure.freed, "its graph is freed here"
        others = [span for span in claim.spans if span[0] != claim.site]
        claim.spans = [(made, "computed here"), *others]
