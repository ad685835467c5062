"""Backward, clipping, the step and `zero_grad` run in the wrong order, or one is missing.

## What it finds

- Gradients wiped before anything read or applied them: `backward`, `zero_grad`, `step`, or
  `zero_grad` between micro-batches.
- Gradients never cleared, so that each step also applies all the earlier ones.
- Gradients never applied, and a `step` that runs before its `backward`.
- Clipping before backward or after the step; clipping or stepping while a `GradScaler`'s factor is
  still in the gradients.
- An optimizer with state that is rebuilt again and again for the same parameters.

A wipe or a missed clearing is an alarm when it happens in about every other step or more. A rare
one, such as a warm-up pass, is a note.

## Why it matters

Each of these trains, badly, and raises nothing.

## Broken

```python
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.randn(16, 4)).square().mean().backward()
    optimizer.zero_grad()  # <-
    optimizer.step()
```

## Fixed

```python
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(16, 4)).square().mean().backward()
    optimizer.step()
```

## When it can be wrong

A gradient that is only consumed by a hook looks unused. A limit that was multiplied by the
scaler's factor by hand looks like clipping while scaled. When several threads train, or optimizers
step from inside backward or in compiled code, order is not judged.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._facts.flow import Mask, union
from graphscope._facts.incidents import Misstep, Order
from graphscope._facts.places import Site
from graphscope._facts.training import Optimizer
from graphscope._report import leads
from graphscope._report.claims import Claim
from graphscope._report.finding import Severity
from graphscope._report.kinds import Kind

KIND = Kind("step-order", rank=120, sign="↔")
_ORDER = "the order is zero_grad(), backward(), step()"


def check(analysis: Analysis) -> Iterator[Claim]:
    if analysis.facts.unordered:
        return
    early = [o for o in analysis.facts.optimizers if o.stepped_early and o.empty_steps == o.steps]
    for optimizer in early:
        yield from _empty_steps(analysis, optimizer)
    for misstep, count in _missteps(analysis):
        if misstep.order is not Order.WIPED:
            yield from _misstep(analysis, misstep, count)
        elif not misstep.mask & union(optimizer.held for optimizer in early):
            yield _wiped(analysis, misstep, count)
    yield from _idle_clips(analysis)
    for optimizer in analysis.facts.optimizers:
        yield from _never_steps(analysis, optimizer)
        if optimizer.fresh_starts >= 2:
            yield Claim(
                KIND,
                Severity.WARNING,
                f"{optimizer.kind} is rebuilt for the same parameters, and loses its state",
                optimizer.created,
                f"built {optimizer.fresh_starts + 1} times",
                "build it once, before the loop; to change the rate, use a scheduler",
                parameters=analysis.parameter_names(optimizer.held),
                count=optimizer.fresh_starts + 1,
            )


def _missteps(analysis: Analysis) -> Iterator[tuple[Misstep, int]]:
    counts: Counter[tuple[Order, Site | None]] = Counter()
    merged: dict[tuple[Order, Site | None], Misstep] = {}
    for each, count in analysis.incidents(Misstep):
        key = (each.order, each.site)
        counts[key] += count
        mask = each.mask | (merged[key].mask if key in merged else 0)
        merged[key] = Misstep(each.site, each.order, each.backward, mask)
    return ((merged[key], count) for key, count in counts.items())


def _step_site(analysis: Analysis, mask: Mask) -> Site | None:
    return next((o.stepped_at for o in analysis.facts.optimizers if o.held & mask), None)


def _wiped(analysis: Analysis, wipe: Misstep, count: int) -> Claim:
    steps, names = analysis.steps_of(wipe.mask), analysis.parameter_names(wipe.mask)
    if not steps:
        return Claim(
            KIND,
            Severity.WARNING if count > 1 and not analysis.facts.cut_short else Severity.NOTE,
            "these gradients are never applied: they are cleared with no step in between",
            wipe.backward and wipe.backward.plain,
            "computed here",
            "call optimizer.step() after backward",
            [(wipe.site, "cleared here")],
            names,
            count,
        )
    holders = [o for o in analysis.facts.optimizers if o.held & wipe.mask and o.steps]
    total_loss = all(optimizer.empty_steps == optimizer.steps for optimizer in holders)
    systematic = Severity.WARNING if count * 2 > steps and count > 1 else Severity.NOTE
    return Claim(
        KIND,
        Severity.ERROR if total_loss else systematic,
        "gradients are cleared before anything has used them",
        wipe.site and wipe.site.plain,
        "cleared here",
        f"clear them once, right after the step: {_ORDER}",
        [
            (wipe.backward, "computed here"),
            (_step_site(analysis, wipe.mask), "the step misses them"),
        ],
        names,
        count,
    )


def _misstep(analysis: Analysis, misstep: Misstep, count: int) -> Iterator[Claim]:
    names, step = analysis.parameter_names(misstep.mask), _step_site(analysis, misstep.mask)
    if misstep.order is Order.NEVER_CLEARED:
        site = misstep.backward or misstep.site
        yield Claim(
            KIND,
            Severity.WARNING if count * 2 >= analysis.steps_of(misstep.mask) else Severity.NOTE,
            "gradients are never cleared, so each step also applies those of the steps before",
            site and site.plain,
            "adds to gradients that were already applied",
            "call optimizer.zero_grad() after each step, or at the top of its closure"
            if step
            else "set .grad = None after each update",
            [(misstep.site, "applied here")],
            names,
            count,
            lead=leads.NeverCleared(step.place) if step else None,
        )
        return
    clips = misstep.order is Order.CLIPPED_SCALED
    yield Claim(
        KIND,
        Severity.WARNING,
        f"gradients are {'clipped' if clips else 'applied'} with the GradScaler's factor in them",
        misstep.site,
        "still scaled here",
        "call scaler.unscale_(optimizer) first" if clips else "call scaler.step(optimizer) instead",
        [(misstep.backward, "scaled here")],
        names,
        count,
        lead=leads.ClippedWhileScaled(misstep.site.place, step.place)
        if clips and step and misstep.site
        else None,
    )


def _empty_steps(analysis: Analysis, optimizer: Optimizer) -> Iterator[Claim]:
    facts = analysis.facts
    mask = optimizer.held & facts.trainable
    if mask & facts.ledger.ever_filled:
        message, fix = "the optimizer steps before backward, with no gradients to apply", _ORDER
    elif mask & facts.used and not facts.full_backwards and not facts.failed_backwards:
        message = "the optimizer steps, but no backward has filled `.grad`"
        fix = "call loss.backward() before the step"
    else:
        return  # starved: whatever starves them is the cause
    spans = [(facts.ledger.last_backward, "the gradients only come here")]
    names = analysis.parameter_names(mask)
    site, steps = optimizer.stepped_at, optimizer.steps
    yield Claim(KIND, Severity.ERROR, message, site, "nothing to apply", fix, spans, names, steps)


def _never_steps(analysis: Analysis, optimizer: Optimizer) -> Iterator[Claim]:
    facts, ledger = analysis.facts, analysis.facts.ledger
    unused = optimizer.held & ledger.ever_filled & ~ledger.ever_read & ~ledger.ever_stepped
    lasting = any(leaf.steps > 1 for leaf in analysis.leaves(unused))
    wiped = any(m.order is Order.WIPED and m.mask & unused for m, _ in analysis.incidents(Misstep))
    if optimizer.active and lasting and not (optimizer.steps or wiped or facts.cut_short):
        yield Claim(
            KIND,
            Severity.WARNING,
            f"this {optimizer.kind} optimizer never steps, though its parameters get gradients",
            optimizer.created or (ledger.last_backward and ledger.last_backward.plain),
            "built here" if optimizer.created else "its gradients are computed here",
            "call its step() too",
            [(other.stepped_at, "another one steps here") for other in facts.optimizers],
            analysis.parameter_names(unused),
        )


def _idle_clips(analysis: Analysis) -> Iterator[Claim]:
    ledger = analysis.facts.ledger
    for site, clip in ledger.clips.items():
        if not clip.effective and clip.mask & ledger.ever_stepped:
            when = (
                "after the step has applied them"
                if clip.after_step
                else "before backward has computed them"
            )
            yield Claim(
                KIND,
                Severity.WARNING,
                f"gradients are clipped {when}, so the updates are not limited",
                site,
                "has no effect here",
                "clip between backward() and step()",
                [
                    (ledger.last_backward, "computed here"),
                    (_step_site(analysis, clip.mask), "applied here"),
                ],
                analysis.parameter_names(clip.mask),
            )
