"""Distributed ranks disagree about which parameters got a gradient.

## What it finds

Parameters that some ranks' backward passes reached more often than others'. Each rank saves its
own report, and `graphscope show` compares them, so graphscope adds no collective to the job. Under
`find_unused_parameters=True` it is a note, and otherwise an error.

## Why it matters

`DistributedDataParallel` and FSDP wait for every rank's gradient for every parameter. If one rank
skips a layer, the job raises "Expected to have finished reduction", or hangs.

## Broken

```python
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.extra(self.body(x)) if rank == 0 else self.body(x)  # <-


Net()(torch.randn(16, 4)).sum().backward()
```

## Fixed

```python
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.extra = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.extra(self.body(x))


Net()(torch.randn(16, 4)).sum().backward()
```

## When it can be wrong

Ranks that train different parts on purpose, as in a pipeline, disagree too, if those parts have
the same names.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphscope._report.finding import Finding, Kind, Location, Severity
from graphscope._report.names import ranks_text
from graphscope._report.report import Report

KIND = Kind("rank-mismatch", rank=130, always_listed=True)


def compare(reports: Sequence[Report]) -> Iterator[Finding]:
    ranks = {report.rank.rank: report for report in reports if report.rank}
    counts = {number: report.rank.backwards for number, report in ranks.items() if report.rank}
    # A rank that was stopped early has fewer backward passes, and has missed nothing.
    most = {number: max(each.values(), default=0) for number, each in counts.items()}
    groups: dict[tuple[int, ...], list[str]] = {}
    for name in dict.fromkeys(name for each in counts.values() for name in each):
        missed = {n: most[n] - each[name] for n, each in counts.items() if name in each and most[n]}
        got = {n: counts[n][name] for n in missed}
        if len(set(missed.values())) > 1 and len(set(got.values())) > 1:
            behind = tuple(sorted(n for n, times in missed.items() if times > min(missed.values())))
            groups.setdefault(behind, []).append(name)
    allowed = all(report.rank and report.rank.allows_unused for report in ranks.values())
    for behind, names in groups.items():
        others = [report for number, report in ranks.items() if number not in behind]
        yield Finding(
            KIND.name,
            Severity.NOTE if allowed else Severity.ERROR,
            f"on {ranks_text(behind)}, backward skipped parameters that it reached on other ranks",
            _first_use(others[0], names),
            parameters=tuple(names),
            fix="nothing: find_unused_parameters=True allows it"
            if allowed
            else "use the same layers on every rank, or pass find_unused_parameters=True",
        )


def _first_use(report: Report, names: list[str]) -> Location | None:
    graph = report.graph
    leaves = {node.id for node in graph.nodes if node.name in names}
    users = (node for node in graph.nodes if not leaves.isdisjoint(node.parents))
    return next(filter(None, (node.location for node in users)), None)
