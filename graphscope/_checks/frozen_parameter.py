"""A parameter that is meant to stay fixed moves, or one that was training is frozen.

## What it finds

This check reports a parameter that an update still moves in any of these cases:

- The program sets a flag that torch does not read, such as `module.requires_grad`,
  `p.require_grad`, `p.requires_grad_` or `p.trainable`, to False. Setting `requires_grad` on
  `p.data` or on the values of a `state_dict()` has no effect either.
- The parameter was frozen after it had trained, and its `.grad` is not None. An optimizer only
  looks at `.grad`, so it applies the old gradient again, or applies momentum and weight decay if
  that gradient is zero.
- A hook or a write to `.grad` sets the gradient of some rows to zero, but weight decay or momentum
  moves those rows anyway.

It also reports parameters that are frozen after they have trained, with the step and the line. That
is a note, unless the optimizer goes on stepping while nothing trains any more, which is an error.

The check does not report a moving average that no optimizer writes to, a flag that the program
itself reads, pruned weights that stay at zero, rows that are restored after each step, or a mask
that changes from step to step.

## Why it matters

A pretrained part of the model drifts, or a baseline that should be fixed keeps changing, and torch
gives no warning.

## Broken

```python
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model[0].requires_grad = False  # <-
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(16, 4)).square().mean().backward()
optimizer.step()
```

## Fixed

```python
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
model[0].requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.randn(16, 4)).square().mean().backward()
optimizer.step()
```

## When it can be wrong

Setting an attribute cannot be traced, so graphscope searches the source for the line that sets the
flag. If several lines could have set it, the finding says "probably". A flag on `p.data` is seen
only if it is set inside the traced block. Movement is measured on a sample of about 1,000 elements.
Masked rows are measured in the first few updates that have the mask, and the check needs at least
two of those.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from graphscope._analysis import chain, states
from graphscope._analysis.analysis import Analysis
from graphscope._analysis.naming import definition, lineage
from graphscope._facts.flow import LeafSet
from graphscope._facts.history import ParameterState
from graphscope._facts.models import (
    FreezeFacts,
    FreezeFlag,
    LayerFacts,
    MaskedDrift,
    MaskFacts,
    StaleGradient,
)
from graphscope._facts.places import Site
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._source import freezing
from graphscope._source.freezing import Setting

KIND = Kind("frozen-parameter", rank=142)


def check(analysis: Analysis) -> Iterator[Claim]:
    yield from _frozen_midway(analysis)
    for cause, mask in analysis.section(FreezeFacts).moved.items():
        if isinstance(cause, StaleGradient):
            yield _stale(analysis, cause, mask)
        else:
            yield from _flagged(analysis, cause, mask)
    drifts: defaultdict[MaskedDrift, LeafSet] = defaultdict(int)
    for index, drift in analysis.section(MaskFacts).drifts.items():
        if drift.moved and not drift.let_through:
            drifts[drift._replace(moved=0)] |= 1 << index
    yield from (_masked(analysis, drift, mask) for drift, mask in drifts.items())


def _frozen_midway(analysis: Analysis) -> Iterator[Claim]:
    groups: defaultdict[tuple[Site | None, int], LeafSet] = defaultdict(int)
    for leaf, (state, since) in states.statuses(analysis).items():
        if state is ParameterState.FROZEN and chain.course_of(analysis, leaf).last_trained:
            groups[leaf.frozen_at, since] |= leaf.bit
    for (site, since), mask in groups.items():
        who, many = chain.who(analysis, mask)
        message = f"{who} {'were' if many else 'was'} frozen at step {since:,}"
        is_idle = _nothing_trains(analysis, mask)
        yield Claim(
            KIND,
            Severity.ERROR if is_idle else Severity.NOTE,
            message + ", and no parameter has been updated since" * is_idle,
            site=site or analysis.facts.grads.last_backward,
            label="frozen here" if site else "this backward reaches none of them",
            fix="do not freeze the parameters that should train, or unfreeze them afterwards"
            if is_idle
            else "nothing, if that is meant",
            parameters=analysis.parameter_names(mask),
            onset=since,
        )


def _nothing_trains(analysis: Analysis, mask: LeafSet) -> bool:
    """Whether their optimizer went on stepping while nothing trained. Later models do not count."""
    course = chain.course_of(analysis, analysis.leaves(mask)[0])
    if course.state is not ParameterState.FROZEN:
        return False  # their optimizer stopped too, as at the end of a phase
    others = analysis.facts.history.of.values()
    return not any(
        each.first_turn <= course.last_turn and each.last_trained >= course.since for each in others
    )


def _claim(
    analysis: Analysis, mask: LeafSet, message: str, site: Site | None, label: str, fix: str
) -> Claim:
    ops = analysis.facts.leaves.ops
    return Claim(
        KIND,
        Severity.WARNING,
        message,
        site=site,
        label=label,
        fix=fix,
        parameters=analysis.parameter_names(mask),
        marks=[(ops[leaf.index], "still moves") for leaf in analysis.leaves(mask)],
    )


def _flagged(analysis: Analysis, flag: FreezeFlag, mask: LeafSet) -> Iterator[Claim]:
    fix = "write `.requires_grad_(False)` on the parameter or on its module"
    if flag.site:
        message = f"`{flag.name}` is set on a detached tensor, and the parameter itself still moves"
        yield _claim(analysis, mask, message, flag.site, "this freezes nothing", fix)
        return
    files = _files(analysis, mask)
    found = _settings(analysis, flag, files)
    if _is_read(flag, files) or (found and all(each.records for each in found)):
        return
    if flag.module:
        who = analysis.names.module(flag.module)
        message = f"{who} still moves: torch does not read `{flag.name}` on a module"
    else:
        message = f"parameters with `{flag.name} = False` still move: torch reads `requires_grad`"
    site = Site(found[0].place) if found else definition(flag.module or analysis.leaves(mask)[0])[0]
    label = (
        "this freezes nothing"
        if found
        else "defined here; the line that sets the flag was not found"
    )
    claim = _claim(analysis, mask, message, site, label, fix)
    claim.spans = [(Site(each.place), "or this") for each in found[1:]]
    claim.inferred = len(found) > 1
    yield claim


def _files(analysis: Analysis, mask: LeafSet) -> set[str]:
    owners = {m for leaf in analysis.leaves(mask) for m in lineage(leaf.module)}
    written = {each.file for module in owners for each in module.classes}
    return written | analysis.section(FreezeFacts).files | analysis.section(LayerFacts).files


def _settings(analysis: Analysis, flag: FreezeFlag, files: set[str]) -> list[Setting]:
    """The lines that can have set the flag: those that name its owner, if any does."""
    real = {leaf.frozen_at.place[:2] for leaf in analysis.facts.leaves.all if leaf.frozen_at}
    found = [each for each in freezing.settings(flag.name, files) if each.place[:2] not in real]
    if module := flag.module:
        own = tuple(f"{each.name}." for each in module.classes)
        found = [
            each
            for each in found
            if not each.on_tensor and (each.owner != "self" or each.place.function.startswith(own))
        ]
        found = [each for each in found if each.owner in ("self", module.name)] or found
    else:
        found = [each for each in found if each.on_tensor] or found
    ran = analysis.section(LayerFacts).files
    return [each for each in found if each.place.file in ran] or found


def _is_read(flag: FreezeFlag, files: set[str]) -> bool:
    """Whether the program reads the flag itself, in which case torch is not expected to."""
    if flag.name not in ("requires_grad", "requires_grad_"):  # which are read on tensors
        return any(True for _ in freezing.readers(flag.name, files))
    own = [each.file for each in flag.module.classes] if flag.module else []
    return flag.name == "requires_grad" and "self" in freezing.readers(flag.name, own)


def _stale(analysis: Analysis, cause: StaleGradient, mask: LeafSet) -> Claim:
    optimizer = cause.optimizer
    how = (
        "their `.grad` is zero and not None, so momentum and weight decay still apply"
        if cause.is_zero
        else "their last gradient is still in `.grad`, and is applied again"
    )
    claim = _claim(
        analysis,
        mask,
        f"frozen parameters still move: {how}",
        cause.frozen_at or optimizer.stepped_at,
        "frozen here" if cause.frozen_at else "moved here",
        "set `p.grad = None` when you freeze a parameter",
    )
    claim.spans = [(optimizer.stepped_at, "moved here")] if cause.frozen_at else []
    return claim


def _masked(analysis: Analysis, drift: MaskedDrift, mask: LeafSet) -> Claim:
    force = "weight decay" if drift.decays else "momentum"
    message = f"rows whose gradient is set to zero still move, by the optimizer's {force}"
    cure = "give this parameter `weight_decay=0`" if drift.decays else "clear the optimizer's state"
    fix, built = f"{cure}, or restore the rows after each step", drift.optimizer.created
    if not (drift.decays and built):
        return _claim(analysis, mask, message, drift.site, "masked here", fix)
    claim = _claim(analysis, mask, message, built, "this decays every row", fix)
    claim.spans = [(drift.site, "masked here")]
    return claim
