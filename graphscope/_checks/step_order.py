"""Backward, clipping, the step and `zero_grad` run in the wrong order, or one is missing.

## What it finds

- The gradients are cleared before anything has read or applied them. Either the order is
  `backward`, `zero_grad`, `step`, or `zero_grad` runs between micro-batches.
- The gradients are never cleared, so each step also applies all the earlier ones. That
  includes a closure of `LBFGS` that does not clear them.
- The gradients are never applied, or stop being applied, or `step` runs before its `backward`.
- The gradients of one loss stay in `.grad`, and another optimizer's step applies them.
- Clipping is given no gradients, or runs before backward or after the step.
- The program clips or steps while the gradients still contain a `GradScaler`'s factor.
- An optimizer that has state is rebuilt repeatedly for the same parameters, or the model is rebuilt
  after each update.
- The program writes `p = p - lr * p.grad`, which does not update the parameter.
- `backward(inputs=...)` always leaves out some of the optimizer's parameters.

A misplaced or missing `zero_grad()` is an error or a warning if it affects about every other step
or more, or each of the last steps. If it is rare, as in a warm-up pass, the finding is a note.
Clipping with an infinite limit only measures the norm, so it may run anywhere.

## Why it matters

None of these mistakes raises an error. The model just trains badly, or not at all.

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

If you multiply the clipping limit by the scaler's factor yourself, graphscope still reports that
scaled gradients are clipped. The order is not checked when several threads train, or when
optimizers step inside backward or in compiled code.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from graphscope._analysis import chain
from graphscope._analysis.analysis import Analysis, once
from graphscope._analysis.loss_names import loss_name
from graphscope._analysis.mismatch import wrongly_unheld
from graphscope._analysis.naming import optimizer_name, root_of
from graphscope._checks import _lost_updates
from graphscope._facts.chain import GradientFacts
from graphscope._facts.flow import LeafSet, Op, union
from graphscope._facts.places import Site
from graphscope._facts.training import Optimizer, StepFacts, Tally, Use
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._report.hints import FixHint, Mistake

KIND = Kind("step-order", rank=120, follows=("optimizer-mismatch", "non-finite-gradient"))
_ORDER = "the order is zero_grad(), backward(), step()"


def check(analysis: Analysis) -> Iterator[Claim]:
    if analysis.facts.has_unknown_order:
        return
    grads, steps = analysis.facts.grads, analysis.section(StepFacts)
    early = [o for o in analysis.facts.optimizers if o in steps.early and steps.empty[o] == o.steps]
    for optimizer in early:
        yield from _empty_steps(analysis, optimizer)
    for use, tally in _by_line(grads.applied_again.items()):
        yield _never_cleared(analysis, use, tally)
    for clips, table in ((True, grads.clipped_scaled), (False, grads.applied_scaled)):
        for use, tally in _by_line(table.items()):
            yield _scaled(analysis, use, tally, clips=clips)
    for use, tally in _wipes(analysis):
        # Clearing the gradients is no fault if it is the step that has stopped, or comes too early.
        is_stepped = tally.leaves & ~chain.no_longer_applied(analysis)
        if is_stepped and not tally.leaves & union(optimizer.held for optimizer in early):
            yield _wiped(analysis, use, tally)
    yield from _idle_clips(analysis)
    yield from _lost_updates.claims(analysis, KIND)
    yield from _cleared_for_good(analysis)
    yield from _no_longer_applied(analysis)
    for use, tally in _by_line(grads.applied_with_leftovers.items()):
        yield _leftovers(analysis, use, tally)
    for optimizer in analysis.facts.optimizers:
        yield from _never_steps(analysis, optimizer)
        if steps.fresh_starts[optimizer] >= 2:
            yield Claim(
                KIND,
                Severity.WARNING,
                f"{optimizer.class_name} is rebuilt for the same parameters, and loses its state",
                site=optimizer.created,
                label=f"built {steps.fresh_starts[optimizer] + 1} times",
                fix="build it once, before the loop; to change the learning rate, use a scheduler",
                parameters=analysis.parameter_names(optimizer.held),
                count=steps.fresh_starts[optimizer] + 1,
            )


def _by_line(tallies: Iterable[tuple[Use, Tally]]) -> list[tuple[Use, Tally]]:
    """One total for each line that used gradients, with the backward that it last followed."""
    totals: dict[Site, tuple[Use, Tally]] = {}
    for use, tally in tallies:
        _, total = totals.get(use.site, (use, Tally()))
        total.add(tally.leaves, tally.count)
        total.in_a_row = max(total.in_a_row, tally.in_a_row)
        totals[use.site] = use, total
    return list(totals.values())


@once
def _wipes(analysis: Analysis) -> list[tuple[Use, Tally]]:
    """The lines that cleared what a backward had filled, before anything used any of it."""
    applied = analysis.facts.grads.ever_stepped  # else a hook that looks is no excuse
    # A backward for parameters that their optimizer lacks is lost for that reason.
    unheld = wrongly_unheld(analysis)
    return _by_line(
        (Use(each.cleared_at, each.backward), Tally(count, each.filled & each.gone & each.held))
        for each, count in analysis.facts.grads.outcomes().items()
        if each.cleared_at and not each.used and not (each.hooked and each.filled & applied)
        if not each.filled & unheld
    )


def _patience(analysis: Analysis) -> int:
    """The passes after which a step is overdue. A block that is cut short may still accumulate."""
    return 10 if analysis.facts.ending.cut_short else 2


def _step_site(analysis: Analysis, mask: LeafSet) -> Site | None:
    return next((o.stepped_at for o in analysis.facts.optimizers if o.held & mask), None)


def _wiped(analysis: Analysis, wipe: Use, tally: Tally) -> Claim:
    count, empty = tally.count, analysis.section(StepFacts).empty
    steps, names = analysis.steps_of(tally.leaves), analysis.parameter_names(tally.leaves)
    if not steps:
        return Claim(
            KIND,
            Severity.WARNING if count >= _patience(analysis) else Severity.NOTE,
            "these gradients are never applied: they are cleared with no step in between",
            site=wipe.backward,
            label="computed here",
            fix="call optimizer.step() after backward",
            cause="no step applies its gradient",
            spans=[(wipe.site, "cleared here")],
            parameters=names,
            count=count,
        )
    holders = [o for o in analysis.facts.optimizers if o.held & tally.leaves and o.steps]
    total_loss = all(empty[optimizer] == optimizer.steps for optimizer in holders)
    is_usual = count * 2 > steps and count > 1
    in_a_row = analysis.facts.grads.wiped_in_a_row[wipe.site]
    lasts = in_a_row >= chain.MANY or tally.leaves & chain.not_learning(analysis).now_cleared
    return Claim(
        KIND,
        Severity.ERROR if total_loss else Severity.WARNING if is_usual or lasts else Severity.NOTE,
        "the gradients are cleared between backward and the step, so the step has none to apply"
        if total_loss
        else "some backward passes are lost: their gradients are cleared before any step",
        site=wipe.site,
        label="cleared here",
        fix=f"clear them once, right after the step: {_ORDER}",
        cause="its gradient is cleared before the step",
        spans=[
            (wipe.backward, "computed here"),
            (_step_site(analysis, tally.leaves), "so this step does not apply them"),
        ],
        parameters=names,
        count=count,
    )


def _never_cleared(analysis: Analysis, use: Use, tally: Tally) -> Claim:
    step = _step_site(analysis, tally.leaves)
    is_usual = tally.count * 2 >= analysis.steps_of(tally.leaves)
    lasts = tally.in_a_row >= chain.MANY and tally.count < 2 * tally.in_a_row
    is_from_the_start = tally.count + chain.MANY >= analysis.steps_of(tally.leaves)
    when = "never" if is_usual and is_from_the_start else "no longer" if lasts else "not always"
    is_called = any(each.cleared and each.held & tally.leaves for each in analysis.facts.optimizers)
    fix = "call optimizer.zero_grad() once in each step, ahead of its backward"
    if is_called:
        fix = "the program does call zero_grad(): make sure that it runs between any two steps"
    if tally.leaves & analysis.section(StepFacts).with_closure:
        fix = "call optimizer.zero_grad() inside the closure, which one step may call several times"
    return Claim(
        KIND,
        Severity.WARNING if is_usual or lasts else Severity.NOTE,
        f"gradients are {when} cleared, so each step also applies the gradients of earlier steps",
        site=use.backward or use.site,
        label="adds to gradients that were already applied",
        fix=fix if step else "set .grad = None after each update",
        spans=[(use.site, "applied here")],
        parameters=analysis.parameter_names(tally.leaves),
        count=tally.count,
        hint=FixHint(Mistake.NEVER_CLEARED, step.own) if step else None,
    )


def _leftovers(analysis: Analysis, use: Use, tally: Tally) -> Claim:
    systematic = tally.count > 1 and tally.count * 2 >= analysis.steps_of(tally.leaves)
    losses = analysis.section(GradientFacts).losses
    root = next(
        (each.root for ((site, _), _), each in losses.items() if site == use.backward), None
    )
    loss = f"`{loss_name(analysis, root)}`" if root else "another optimizer's loss"
    holder = analysis.holder(analysis.leaves(tally.leaves)[0])
    claim = Claim(
        KIND,
        Severity.WARNING if systematic else Severity.NOTE,
        f"{loss} also trains {chain.who(analysis, tally.leaves)[0]}: its gradient is left in "
        f"`.grad`, and {optimizer_name(holder) if holder else 'the next step'} applies it",
        site=use.backward,
        label="this also fills the other optimizer's gradients",
        fix="call zero_grad() right before each backward",
        spans=[(use.site, "applied here, with those of its own loss")],
        parameters=analysis.parameter_names(tally.leaves),
        count=tally.count,
    )
    if root and (way := _way_in(analysis, root, tally.leaves)):
        result, taker = way
        claim.spans.insert(0, (result.site, "computed here, on the graph"))
        claim.site, claim.label = taker.site, "the loss reaches the other network through this"
        claim.fix = f"detach {analysis.names.value(result, 'that result')} here, or {claim.fix}"
        claim.marks = [(taker, "trains the other network")]
    return claim


def _way_in(analysis: Analysis, loss: Op, leaves: LeafSet) -> tuple[Op, Op] | None:
    """The last result of these leaves' network, and the operation that passes it to the loss."""
    for graph in analysis.graphs:
        behind = set(graph.ancestors(root for root in graph.roots if root.site == loss.site))
        only_theirs = (op for op in behind if op.leaves and not op.leaves & ~leaves)
        own = (
            op
            for op in only_theirs
            if op.module and analysis.leaves_in(root_of(op.module)) & leaves
        )
        if result := max(own, key=lambda op: op.id, default=None):
            return next(((result, user) for user in graph.users(result) if user in behind), None)
    return None


def _cleared_for_good(analysis: Analysis) -> Iterator[Claim]:
    """Find parameters whose gradients are computed but are cleared before every update."""
    # A wipe of all the gradients has its own finding.
    wiped = union(tally.leaves for _, tally in _wipes(analysis))
    cleared = chain.not_learning(analysis).now_cleared & ~wiped
    by_line = analysis.grouped(cleared, lambda leaf: chain.gradient_of(analysis, leaf).changed_at)
    for site, mask in by_line.items():
        since = chain.since(analysis, mask)
        # Setting `p.grad = None` from the first step on is a common way to freeze a layer.
        spelt_out = site and not site.via.endswith("zero_grad") and since == 1
        spelt_out = spelt_out and not mask & analysis.facts.grads.ever_zeroed
        yield Claim(
            KIND,
            Severity.NOTE if spelt_out and analysis.facts.grads.ever_stepped else Severity.WARNING,
            f"the gradient of {chain.who(analysis, mask)[0]} is cleared before each update"
            + f", since step {since}" * (since > 1),
            site=site,
            label="cleared here",
            fix=f"nothing, if it is meant to stay fixed; otherwise {_ORDER}",
            cause="its gradient is cleared before the step",
            spans=[(_step_site(analysis, mask), "so this step does not apply it")],
            parameters=analysis.parameter_names(mask),
            onset=since,
        )


def _no_longer_applied(analysis: Analysis) -> Iterator[Claim]:
    facts = analysis.facts
    mask = chain.no_longer_applied(analysis)
    for leaf in analysis.leaves(mask)[:1]:
        streak, holder = chain.gradient_of(analysis, leaf).unapplied, analysis.holder(leaf)
        since = min(chain.course_of(analysis, leaf).last_turn + 1, streak.since)
        # Another optimizer has taken over, as in a second phase that trains only the head.
        relieved = holder and any(
            other is not holder and other.held & holder.held and other.last_step > holder.last_step
            for other in facts.optimizers
        )
        yield Claim(
            KIND,
            Severity.NOTE if relieved else Severity.WARNING,
            f"the gradient of {chain.who(analysis, mask)[0]} still arrives, "
            f"and no update has applied it since step {since}",
            site=chain.movement_of(analysis, leaf).updated_at or facts.grads.last_backward,
            label="it used to be applied here",
            fix="check why this line skips it; if its training is meant to end, freeze it",
            cause="no step applies its gradient any more",
            parameters=analysis.parameter_names(mask),
            count=streak.length + 1,  # the streak begins with the second pass that has to wait
            onset=since,
        )


def _scaled(analysis: Analysis, use: Use, tally: Tally, *, clips: bool) -> Claim:
    step = _step_site(analysis, tally.leaves)
    return Claim(
        KIND,
        Severity.WARNING,
        f"gradients are {'clipped' if clips else 'applied'} with the GradScaler's factor in them",
        site=use.site,
        label="still scaled here",
        fix="call scaler.unscale_(optimizer) first"
        if clips
        else "call scaler.step(optimizer) instead",
        spans=[(use.backward, "scaled here")],
        parameters=analysis.parameter_names(tally.leaves),
        count=tally.count,
        hint=FixHint(Mistake.CLIPPED_WHILE_SCALED, use.site.own, (step.own,))
        if clips and step
        else None,
    )


def _empty_steps(analysis: Analysis, optimizer: Optimizer) -> Iterator[Claim]:
    facts = analysis.facts
    mask = optimizer.held & facts.leaves.trainable
    if mask & facts.grads.ever_filled:
        message, fix = "the optimizer steps before backward, with no gradients to apply", _ORDER
    elif mask & facts.flow.used and not (
        facts.clock.full_backwards or facts.clock.failed_backwards
    ):
        message = "the optimizer steps, but no backward has filled `.grad`"
        fix = "call loss.backward() before the step"
    else:
        return  # they get no gradient, and the cause of that is reported instead
    yield Claim(
        KIND,
        Severity.ERROR,
        message,
        site=optimizer.stepped_at,
        label="nothing to apply",
        cause="the step comes before its gradient",
        fix=fix,
        spans=[(facts.grads.last_backward, "the gradients are not computed until here")],
        parameters=analysis.parameter_names(mask),
        count=optimizer.steps,
    )


def _never_steps(analysis: Analysis, optimizer: Optimizer) -> Iterator[Claim]:
    facts, grads = analysis.facts, analysis.facts.grads
    unused = optimizer.held & grads.ever_filled & ~grads.ever_read & ~grads.ever_stepped
    lasting = any(leaf.steps >= _patience(analysis) for leaf in analysis.leaves(unused))
    wiped = any(tally.leaves & unused for _, tally in _wipes(analysis))
    if optimizer.active and lasting and not (optimizer.steps or wiped):
        yield Claim(
            KIND,
            Severity.WARNING,
            f"this {optimizer.class_name} optimizer never steps, "
            "though its parameters get gradients",
            site=optimizer.created or grads.last_backward,
            label="built here" if optimizer.created else "its gradients are computed here",
            fix="call its step() after backward",
            cause="its optimizer never steps",
            spans=[(other.stepped_at, "another one steps here") for other in facts.optimizers],
            parameters=analysis.parameter_names(unused),
        )


def _idle_clips(analysis: Analysis) -> Iterator[Claim]:
    grads = analysis.facts.grads
    for site, clip in grads.clips.items():
        is_spent = clip.given_nothing >= chain.MANY
        if is_spent or (
            not clip.leaves & (analysis.reached | analysis.missing_grad) and grads.ever_stepped
        ):
            yield Claim(
                KIND,
                Severity.NOTE
                if any(c.effective and not c.given_nothing for c in grads.clips.values())
                else Severity.WARNING,
                "this clipping call is given no gradients, so the updates are not limited",
                site=site,
                label="has no effect here",
                fix="it gets no parameters: a generator or a filter may have been exhausted "
                "before, so pass a list"
                if is_spent
                else "pass it the parameters that are trained",
            )
        elif not clip.effective and clip.leaves & grads.ever_stepped:
            when = (
                "after the step has applied them"
                if clip.after_step
                else "before backward has computed them"
            )
            yield Claim(
                KIND,
                Severity.WARNING,
                f"gradients are clipped {when}, so the updates are not limited",
                site=site,
                label="has no effect here",
                fix="clip between backward() and step()",
                spans=[
                    (grads.last_backward, "computed here"),
                    (_step_site(analysis, clip.leaves), "applied here"),
                ],
                parameters=analysis.parameter_names(clip.leaves),
            )
