"""Distributed ranks disagree about which parameters got a gradient, or about their values.

## What it finds

Each rank saves its own report, and `graphscope show` compares the reports, so graphscope adds no
collective to the job. It finds two faults:

- The backward passes of some ranks reached a parameter more often than those of other ranks. This
  is a note under `find_unused_parameters=True`, and otherwise an error.
- The replicas of a `DistributedDataParallel` model hold different weights after the same number of
  steps. This is an error. It happens, for example, when the program calls the wrapped module
  directly, because no gradient is averaged then.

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
the same names. Local SGD lets the replicas drift apart on purpose between two averages.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphscope._facts.history import ParameterState
from graphscope._report.finding import Finding, Kind, Location, Severity, is_alarm
from graphscope._report.names import ranks_text
from graphscope._report.report import Report

KIND = Kind("rank-mismatch", rank=130, always_listed=True)


def compare(reports: Sequence[Report]) -> Iterator[Finding]:
    ranks = {report.rank.rank: report for report in reports if report.rank}
    skipped = list(_skipped(ranks))
    yield from skipped
    if not any(map(is_alarm, skipped)):
        yield from _drifted(ranks)


def _drifted(ranks: dict[int, Report]) -> Iterator[Finding]:
    if len({report.steps for report in ranks.values()}) > 1:
        return  # a rank that was stopped early has missed the last updates
    replicas = (report.rank.replicas for report in ranks.values() if report.rank)
    for first, *others in zip(*replicas, strict=False):
        names = tuple(
            name
            for name, checksum in first.checksums.items()
            if any(other.checksums.get(name, checksum) != checksum for other in others)
        )
        bypassed = next((each for each in (first, *others) if each.is_bypassed), None)
        if not names or (not bypassed and any(map(_never_reduces, ranks.values()))):
            continue
        message = "the replicas have drifted apart: the ranks hold different weights"
        fix = (
            "check that each step's last backward runs outside no_sync(), and that nothing else "
            "changes the weights or the gradients on some ranks only"
        )
        if bypassed:
            message += ". The wrapped module is called directly, so no gradient is averaged"
            fix = "call the DistributedDataParallel wrapper here, and not the module inside it"
        location = (bypassed or first).called
        yield Finding(KIND.name, Severity.ERROR, message, location, parameters=names, fix=fix)


def _never_reduces(report: Report) -> bool:
    """Whether another finding already explains that the reduction waits for a gradient."""
    named = {name for finding in report.alarms for name in finding.parameters}
    missing = {row.name for row in report.parameters if row.state is ParameterState.NO_GRADIENT}
    return bool(named & missing and report.rank and not report.rank.allows_unused)


def _skipped(ranks: dict[int, Report]) -> Iterator[Finding]:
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
