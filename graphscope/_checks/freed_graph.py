"""Backward entered a graph that an earlier backward had freed.

## What it finds

Behind torch's "Trying to backward through the graph a second time": the tensor that was carried
over, where it was made, where it was used again, and which backward freed its graph. Across steps
the finding points at where it was stored; within one, at where the first loss took it.

## Why it matters

torch's message suggests `retain_graph=True`. Across steps that is never the cure: the graph then
grows without end, and the next error is an in-place conflict with the optimizer.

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

It is only reported when torch raises. If the carried tensor was made before the block, the finding
points at the line that uses it.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._facts import operations
from graphscope._facts.incidents import FreedGraph
from graphscope._facts.places import Site
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._report.hints import FixHint, Mistake
from graphscope._source import lookup

KIND = Kind("freed-graph", rank=70, symptom_of=("non-leaf-parameter",))


def check(analysis: Analysis) -> Iterator[Claim]:
    for failure, count in analysis.incidents(FreedGraph):
        carried, reused = failure.carried, failure.reused
        name = analysis.names.value(carried)
        made, used = (op.site if op else None for op in (carried, reused))
        if failure.across_iterations:
            message = f"{name} is carried over from an earlier step, whose graph is gone"
            fix = "detach it before the next step uses it, or compute it afresh in each step"
        else:
            message = f"{name} is shared by two backward passes, and the first freed its graph"
            fix = (
                "add the losses and call backward once; or detach it for the loss "
                "that should not train the layers that made it"
            )
        spans: list[tuple[Site | None, str]] = [(used, "used again here")] if made else []
        if failure.freed == failure.site:
            spans.append((failure.site, "freed here, and needed here again"))
        else:
            spans += [
                (failure.freed, "its graph is freed here"),
                (failure.site, "needed again here"),
            ]
        is_total = made == used or (
            carried and carried.name in operations.SUMS and not carried.shape
        )
        site, label = made or used or failure.site, "made here" if made else "used again here"
        if made and failure.across_iterations and (kept := lookup.kept_at(made.place)):
            site, label = Site(kept, None, made.caller), "stored here, with its graph"
            spans.append((made, "made here"))
        elif failure.taken and failure.taken.site:
            site, label = failure.taken.site, "the first loss takes it undetached here"
            fix = f"detach {name} here: this loss's optimizer trains nothing that it comes from"
            spans.append((made, "made here"))
        elif not failure.across_iterations and failure.freed != failure.site and not is_total:
            site, label = failure.freed, "its graph is freed here"
            spans = [(made, "made here"), *(span for span in spans if span[0] != site)]
        is_state = carried and failure.across_iterations and analysis.is_remade(carried)
        yield Claim(
            KIND,
            Severity.ERROR,
            message,
            site=site and site.plain,
            label=label,
            fix=fix,
            spans=spans,
            parameters=analysis.parameter_names(carried.leaves if carried else 0),
            count=count,
            certain=True,
            marks=[(carried, "its graph is already freed")],
            hint=FixHint(
                Mistake.CARRIED_STATE, failure.site.own, (made and made.place, used and used.place)
            )
            if is_state and failure.site
            else None,
        )
