"""The weights get gradients but do not change, or the forward pass reads a stale copy of them.

## What it finds

graphscope compares a sample of each weight before and after each update. This check reports weights
that get a gradient but make no progress, either from the start or from some step on. These are the
causes that it recognises:

- The learning rate is 0, or a schedule has taken it there.
- The update is lost to round-off, because the weights are float16 or bfloat16, or because the
  learning rate is tiny.
- Something restores the old values after every update, before a backward pass has used the new
  ones. If this only begins at a later step, the finding is a warning once 10 updates in a row have
  been undone, and a note before that, because a line search may reject a few updates. It is also a
  note if only scalars or vectors are restored, as when a scale is clamped at its limit.
- The update runs inside an `autocast` block, so the forward pass keeps using autocast's cached
  copies of the old weights.

The check does not report a warm-up from 0, the rows of an embedding that no batch used, or a
half-precision model with master weights. The finding is only a note if the optimizer uses
stochastic rounding, or if a few full-precision parameters lose their update to round-off while the
rest move.

## Why it matters

Every `.grad` looks healthy, the optimizer steps, and the loss stays where it was.

## Broken

```python
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0)  # <-
for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn(16, 4)).square().mean().backward()
    optimizer.step()
    schedule.step()
```

## Fixed

```python
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.9)
for _ in range(5):
    optimizer.zero_grad()
    model(torch.randn(16, 4)).square().mean().backward()
    optimizer.step()
    schedule.step()
```

## When it can be wrong

A learning rate of 0 is one way to freeze a parameter group. If the source says `"lr": 0` and other
groups move, the finding is only a note. In other cases, pass the parameters' names to `ignore=`. A
warm-up that stays at 0 for the whole trace is a note too, and the verdict is then inconclusive.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TypeAlias

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.chain import (
    MANY,
    gradient_of,
    is_lasting,
    is_undone,
    matrices,
    movement_of,
)
from graphscope._analysis.naming import optimizer_name
from graphscope._facts.chain import WeightFacts
from graphscope._facts.flow import LeafSet, union
from graphscope._facts.incidents import StaleCast
from graphscope._facts.places import Place, Site
from graphscope._facts.training import Leaf, Optimizer
from graphscope._report.claims import Claim, excuse
from graphscope._report.finding import Kind, Severity
from graphscope._source import lookup

KIND = Kind(
    "stalled-update",
    rank=125,
    follows=("non-finite-gradient", "gradient-scale", "zero-gradient"),
)
_FEW_ELEMENTS = 0.15  # the share that moves, of the elements that had a gradient
_PATIENCE = 5  # steps: RAdam, in its schedule-free form, waits for four
_REJECTED = 10  # undone updates in a row, which is more than a line search would reject
_ROUND_OFF = 1e-6  # relative to the size of a weight
_CONVERGED = 0.01  # relative to the parameter's largest gradient


_Rule: TypeAlias = Callable[[Analysis, LeafSet, Optimizer | None], Claim]


def check(analysis: Analysis) -> Iterator[Claim]:
    yield from _stale_casts(analysis)
    groups: defaultdict[tuple[_Rule, Optimizer | None], LeafSet] = defaultdict(int)
    for leaf in analysis.leaves(analysis.facts.grads.ever_stepped & analysis.parameters):
        if rule := _rule_for(analysis, leaf):
            groups[rule, analysis.holder(leaf)] |= leaf.bit
    for (rule, optimizer), mask in groups.items():
        claim = rule(analysis, mask, optimizer)
        first = movement_of(analysis, analysis.leaves(mask)[0])
        if first.moved and first.still.length:
            claim.message += f", since step {first.still.since}"
            claim.onset = first.still.since
        if first.updated_at != claim.site:
            claim.spans.append((first.updated_at, "updated here"))
        claim.parameters, claim.count = analysis.parameter_names(mask), max(first.still.length, 1)
        yield claim


def _rule_for(analysis: Analysis, leaf: Leaf) -> _Rule | None:
    movement, gradient = movement_of(analysis, leaf), gradient_of(analysis, leaf)
    if is_undone(movement):
        return _undone
    still = is_lasting(movement.still) if movement.moved else movement.still.length > 0
    if movement.rate == 0:
        return _zero_rate if still else None
    rate, earlier = movement.rate, movement.earlier_rate
    warming = rate is not None and earlier is not None and rate > earlier
    copied = movement.rate is None and leaf.overwritten > 0  # from master weights
    if warming or copied or (gradient.norm or 0) < _CONVERGED * gradient.peak:
        reason = _warming_up if warming else _copied if copied else _converged
        return reason if movement.still.length else None
    if movement.half and (still or movement.elements_moved < _FEW_ELEMENTS * movement.elements_due):
        return _half_precision
    return _round_off if still else None


def _warming_up(analysis: Analysis, mask: LeafSet, optimizer: Optimizer | None) -> Claim:
    site = _rate_site(analysis, mask, optimizer)
    return excuse(KIND, (), "the learning rate is still warming up", site)


def _copied(analysis: Analysis, mask: LeafSet, _: Optimizer | None) -> Claim:
    return excuse(KIND, (), "it is copied from master weights")


def _converged(analysis: Analysis, mask: LeafSet, _: Optimizer | None) -> Claim:
    return excuse(KIND, (), "its gradient has almost vanished")


def _others_move(analysis: Analysis, mask: LeafSet) -> bool:
    others = analysis.leaves(analysis.parameters & ~mask)
    return any(movement_of(analysis, leaf).step for leaf in others)


def _is_young(analysis: Analysis, mask: LeafSet, optimizer: Optimizer | None) -> bool:
    """Whether this may be the start of a warm-up."""
    movement = movement_of(analysis, analysis.leaves(mask)[0])
    scheduler = analysis.section(WeightFacts).schedulers.get(optimizer) if optimizer else None
    if movement.peak_rate and movement.rate == 0:
        return False
    return scheduler.steps < MANY if scheduler else analysis.steps_of(mask) < 2


def _rate_site(analysis: Analysis, mask: LeafSet, optimizer: Optimizer | None) -> Site | None:
    movement = movement_of(analysis, analysis.leaves(mask)[0])
    step, built = movement.updated_at, optimizer.created if optimizer else None
    paths = [site.place.file for site in (built, step) if site]
    found: Place | None = None
    if scheduler := optimizer and analysis.section(WeightFacts).schedulers.get(optimizer):
        found = lookup.call_of([scheduler.seen_at.file, *paths], scheduler.class_name)
        found = found or lookup.variable_definition(scheduler.seen_at, scheduler.variable)
    elif movement.peak_rate != (movement.rate or 0):
        found = lookup.rate_assignment(paths)
    else:
        return built or step
    return Site(found, None, step and step.caller) if found else step


def _zero_rate(analysis: Analysis, mask: LeafSet, optimizer: Optimizer | None) -> Claim:
    built = optimizer.created if optimizer else None
    frozen = built and lookup.spells_zero_rate(built.place) and _others_move(analysis, mask)
    young = _is_young(analysis, mask, optimizer)
    return Claim(
        KIND,
        Severity.NOTE if frozen or young else Severity.WARNING,
        "gradients arrive and the weights do not move: the learning rate is 0",
        site=_rate_site(analysis, mask, optimizer),
        label="the learning rate comes from here",
        cause="the learning rate is 0",
        fix="nothing, if this is a warm-up: trace more steps to see it rise"
        if young
        else "set it above 0; to freeze parameters, call requires_grad_(False) on them",
    )


def _half_precision(analysis: Analysis, mask: LeafSet, optimizer: Optimizer | None) -> Claim:
    leaves = analysis.leaves(mask)
    movements = [movement_of(analysis, leaf) for leaf in leaves]
    due = max(sum(each.elements_due for each in movements), 1)
    share = sum(each.elements_moved for each in movements) / due
    origin = leaves[0].cast_at or leaves[0].defined
    # One small bias can stand still by chance; a gain near 1 or a whole matrix does not.
    telling = matrices(analysis, mask) or (mask.bit_count() > 1 and analysis.steps_of(mask) >= MANY)
    # Stochastic rounding and Kahan summation replace many small steps with a few large ones.
    held = analysis.leaves(optimizer.held if optimizer else mask)
    telling = telling and sum(movement_of(analysis, leaf).leaps for leaf in held) < MANY
    return Claim(
        KIND,
        Severity.WARNING if telling and not _is_young(analysis, mask, optimizer) else Severity.NOTE,
        f"the updates are lost to round-off in half precision: {share:.0%} of the elements move",
        site=origin or movements[0].updated_at,
        label="the weights get their dtype here" if origin else "the step is rounded away here",
        cause="round-off in half precision",
        fix="keep the weights in float32 and use torch.autocast, or give the "
        "optimizer float32 copies",
    )


def _round_off(analysis: Analysis, mask: LeafSet, optimizer: Optimizer | None) -> Claim:
    movement = movement_of(analysis, analysis.leaves(mask)[0])
    rate, is_torchs = movement.rate, optimizer and optimizer.is_torchs
    expected = (rate or 0) * (movement.gradient or 0)  # of plain gradient descent
    is_small = bool(rate and (is_torchs or expected < _ROUND_OFF * (movement.size or 0)))
    trained = optimizer.held & analysis.reached if optimizer else analysis.parameters
    everything = matrices(analysis, trained)
    most = 2 * matrices(analysis, mask).bit_count() >= max(everything.bit_count(), 1)
    nothing_moves = not _others_move(analysis, mask)
    alarming = (most or nothing_moves) and not _is_young(analysis, mask, optimizer)
    if optimizer and not optimizer.is_torchs and optimizer.steps < _PATIENCE and nothing_moves:
        message = f"no weight has moved in {optimizer.steps} steps of {optimizer_name(optimizer)}"
        fix = "trace more steps: some optimizers wait at first"
        return Claim(
            KIND, Severity.NOTE, message, site=optimizer.created, label="built here", fix=fix
        )
    return Claim(
        KIND,
        Severity.WARNING if alarming else Severity.NOTE,
        "gradients arrive and the weights do not move"
        + f": at a learning rate of {rate or 0:.3g} the step is too small to change them"
        * is_small,
        site=_rate_site(analysis, mask, optimizer) if is_small else movement.updated_at,
        label="the learning rate comes from here" if is_small else "this changes nothing",
        cause="the step is too small" if is_small else "the update does not change it",
        fix="raise the learning rate, or check what scales the loss or the gradients down"
        if is_small
        else "check that the update writes to each parameter, in place",
    )


def _undone(analysis: Analysis, mask: LeafSet, _: Optimizer | None) -> Claim:
    movement = movement_of(analysis, analysis.leaves(mask)[0])
    streak = movement.undone
    # A scale may be clamped at its limit, and a line search may reject a few updates in a row.
    is_fault = matrices(analysis, mask) and (
        not streak.healthy_updates or streak.length >= _REJECTED
    )
    since = f", since step {streak.since:,}" * bool(streak.healthy_updates)
    return Claim(
        KIND,
        Severity.WARNING if is_fault else Severity.NOTE,
        f"each update is undone before the next backward pass{since}, so no progress is kept",
        cause="each update is undone",
        site=movement.written_at,
        label="the old values are put back here",
        fix="copy in the other direction, or do this once, before the loop",
    )


def _stale_casts(analysis: Analysis) -> Iterator[Claim]:
    found = list(analysis.incidents(StaleCast))
    for stale, count in found[:1]:
        block = lookup.enclosing_mode(stale.callers, "autocast")
        yield Claim(
            KIND,
            Severity.ERROR,
            "the forward pass reads autocast's cached copies of the weights from before the update",
            site=Site(block, None, stale.site and stale.site.caller) if block else stale.site,
            label="its cache lasts until this block ends"
            if block
            else "this is inside an autocast block",
            fix="end the autocast block before the step, or pass cache_enabled=False",
            spans=[(stale.site, "the weights change here")] if block else [],
            parameters=analysis.parameter_names(union(each.leaves for each, _ in found)),
            count=count,
        )
