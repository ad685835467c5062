"""One term of the loss depends on parameters, but has no gradient path to them.

## What it finds

This check reports a loss term that trains nothing, in any of these ways:

- A scalar left the graph before it was added to the loss. It may have been converted to a float or
  to numpy, computed under `no_grad` or by argmax, read from `state_dict()`, detached by a hook, or
  returned by `autograd.grad` without `create_graph=True`.
- The term's only path leads to parameters that are never updated with its gradient, as with a
  generator's loss on `fake.detach()`.
- A `create_graph=True` result is copied into a parameter and is never differentiated.
- The term is exactly zero in every pass, because it is a value minus itself, a product that starts
  from 0, or an empty selection. A term that stays zero for another reason, such as a hinge that is
  satisfied, gets a note.
- The two sides of a difference come from the same parameters and stay equal, as in a preference
  loss whose chosen and rejected texts were truncated to the same tokens. The gradient cancels to
  round-off error, and Adam still moves the weights on that error.
- With `probe=True`, the term has a value but its gradient is exactly zero, as with the residual of
  a PDE that contains a ReLU network.

If the program adds a further term to the loss but never calls backward on that sum, the finding is
a note.

## Why it matters

The other terms still give every parameter a gradient, so no `.grad` is `None` and the loss falls.
The term appears in your logs, but changing its weight has no effect on training.

## Broken

```python
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
error = model(torch.randn(16, 4)).square().mean()
penalty = model.weight.abs().sum().item()  # <-
(error + 0.01 * penalty).backward()
optimizer.step()
```

## Fixed

```python
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
error = model(torch.randn(16, 4)).square().mean()
penalty = model.weight.abs().sum()
(error + 0.01 * penalty).backward()
optimizer.step()
```

## When it can be wrong

A constant that is added only to correct the logged value is reported too. It is not reported if it
has the straight-through form `x + (y - x).detach()`, or if the other term also uses it, as in a
log-sum-exp. Terms that are added element by element, before the mean is taken, are not examined.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis, once
from graphscope._analysis.chain import MANY
from graphscope._analysis.mismatch import wrongly_unheld
from graphscope._analysis.missing_grads import blames, cover, is_estimator
from graphscope._analysis.naming import cut_site
from graphscope._checks import _wording
from graphscope._facts import operations
from graphscope._facts.flow import CutKind, DetachedTerm, Op, union
from graphscope._facts.graph import OpGraph
from graphscope._facts.incidents import GraphCopiedIntoLeaf
from graphscope._facts.losses import CancellingFacts, TermFacts
from graphscope._facts.places import Site
from graphscope._facts.probing import TermGradients
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity

KIND = Kind("constant-loss-term", rank=90, symptom_of=("detached-leaf", "graph-cut"), severs=True)


def check(analysis: Analysis) -> Iterator[Claim]:
    yield from (_always_zero(analysis, each) for each in _zero_terms(analysis))
    yield from _dead_terms(analysis)
    yield from _without_slope(analysis)
    yield from _cancelling(analysis)
    yield from _transplants(analysis)
    yield from _unused_sums(analysis)


def _always_zero(analysis: Analysis, term: ZeroTerm) -> Claim:
    message = f"a term of the loss is exactly 0 in all {term.passes:,} passes"
    return Claim(
        KIND,
        Severity.WARNING if term.reason else Severity.NOTE,
        message + f", so it trains nothing: {term.reason}" * bool(term.reason),
        site=term.origin.site,
        label="the zero comes from here",
        fix=term.fix,
        spans=[(term.added_at, "added to the loss here")],
        parameters=analysis.parameter_names(term.origin.leaves),
        count=term.passes,
        marks=[(term.origin, "always zero")],
    )


def _constant_terms(analysis: Analysis) -> Counter[DetachedTerm]:
    """Find the loss terms that have no path to a trained leaf whose gradient was used."""
    found: Counter[DetachedTerm] = Counter()
    for outcome, count in analysis.facts.grads.outcomes().items():
        # Until the first step, any gradient that a backward has computed may still be used.
        useful = outcome.used | outcome.filled & ~outcome.gone & (outcome.held or -1)
        trained = outcome.used or useful
        for term in outcome.terms:
            detached = tuple(
                (cut, mask & trained) for cut, mask in term.detached_leaves if mask & trained
            )
            if detached and not term.leaves & useful:
                found[term._replace(detached_leaves=detached)] += count
    return found


def _dead_terms(analysis: Analysis) -> Iterator[Claim]:
    zero = {each.added_at for each in _zero_terms(analysis) if each.reason}
    for term, count in _constant_terms(analysis).items():
        if term.site in zero:
            continue  # what it was detached from makes no difference
        detached = {
            cut: mask for cut, mask in term.detached_leaves if cut.kind is not CutKind.FROZEN
        }
        if _is_explained(analysis, term):
            continue
        # A whole forward pass under no_grad usually computes a target. A mistake usually cuts a
        # value that was already on the graph.
        detached = {cut: mask for cut, mask in detached.items() if cut.of_computed} or detached
        blame = next(cover(detached, union(detached.values()) & analysis.expected_to_train), None)
        if blame is None or (is_estimator(blame.cut) and not term.judges_sample):
            continue
        cut = blame.cut
        outcome = (
            "trains none of the parameters that it depends on" if term.leaves else "is a constant"
        )
        link = ", probably because" if blame.inferred else ":"
        yield Claim(
            KIND,
            Severity.WARNING,
            f"a term of the loss {outcome}{link} {_wording.act(cut)}",
            site=cut_site(cut),
            label=_wording.label(cut),
            fix=_wording.advice(cut),
            spans=[*_wording.effect(cut), (term.site, "added to the loss here, to no effect")],
            parameters=analysis.parameter_names(blame.leaves),
            count=count,
            inferred=blame.inferred,
            marks=[(cut, "this term has no gradient")],
            hint=_wording.hint(cut, _wording.rewrap_after(analysis, cut, blame.leaves)),
        )


def _is_explained(analysis: Analysis, term: DetachedTerm) -> bool:
    """Whether the term has a path to leaves that another fault keeps from being trained.

    It would then be sound but for that fault, and any other cut in it is that of a target.
    """
    ops, blamed = analysis.facts.leaves.ops, {blame.cut for blame in blames(analysis)}
    unheld = wrongly_unheld(analysis)
    return bool(term.leaves) and all(
        leaf.bit & unheld or not blamed.isdisjoint(ops[leaf.index].detached_leaves)
        for leaf in analysis.leaves(term.leaves)
    )


def _without_slope(analysis: Analysis) -> Iterator[Claim]:
    """Under probe=True: the terms that have a value and a path, and a gradient of exactly zero."""
    measured = analysis.section(TermGradients).of
    if not any(gradient.norm for gradient in measured.values()):
        return  # no term has a gradient, which `zero-gradient` explains
    for term in (term for group in analysis.section(TermFacts).by_line.values() for term in group):
        values = measured[term.key].idle_values if term.key in measured else []
        addend, mask = term.addends[-1], term.leaves & analysis.expected_to_train
        if values and mask and addend.origin and addend.added_by:
            # A term that is clamped, as with free bits, keeps the same value while it is clamped.
            is_fault = len(values) >= MANY and len(set(values)) > 1
            is_derivative = any(
                cut.kind is CutKind.HIGHER_ORDER for cut in addend.origin.detached_leaves
            )
            yield Claim(
                KIND,
                Severity.WARNING if is_fault else Severity.NOTE,
                f"{analysis.names.value(addend.origin, 'a term of the loss')} is {values[-1]:.3g}, "
                f"and its gradient is exactly zero in {_passes(len(values))}, so it trains nothing",
                site=addend.origin.site or addend.added_by.site,
                label="the gradient of this term is zero",
                fix="if it uses a second derivative of a ReLU network, which is zero everywhere, "
                "use a smooth activation such as tanh"
                if is_derivative
                else "nothing, if it is at a limit; otherwise look for an operation with a "
                "zero gradient, such as round, sign or clamp",
                spans=[(addend.added_by.site, "added to the loss here, to no effect")],
                parameters=analysis.parameter_names(mask),
                count=len(values),
            )


def _cancelling(analysis: Analysis) -> Iterator[Claim]:
    in_losses = {op.site for graph in analysis.graphs for op in graph.tail if op.leaves}
    zero = {each.origin.site for each in _zero_terms(analysis) if each.reason}
    for site, sides in analysis.section(CancellingFacts).equal.items():
        is_lasting = sides.passes >= MANY
        if site in in_losses - zero and (is_lasting or sides.since == 1):
            yield Claim(
                KIND,
                Severity.WARNING if is_lasting else Severity.NOTE,
                f"the two sides of this difference are equal in {_passes(sides.passes)}, and come "
                "from the same parameters, so their gradients probably cancel to round-off",
                site=site,
                label="this is 0",
                fix="check that the two sides get different inputs: truncation or a mask may have "
                "removed all that differs",
                parameters=analysis.parameter_names(sides.op.leaves),
                count=sides.passes,
                marks=[(sides.op, "its two sides cancel")],
                inferred=True,
                onset=sides.since if sides.since > 1 else None,
            )


def _passes(count: int) -> str:
    return f"each of the last {count:,} passes examined" if count > 1 else "the last pass examined"


def _transplants(analysis: Analysis) -> Iterator[Claim]:
    for transplant, _ in analysis.incidents(GraphCopiedIntoLeaf):
        gradient = transplant.gradient
        if not gradient.in_loss and analysis.facts.clock.full_backwards:
            yield Claim(
                KIND,
                Severity.WARNING,
                "a `create_graph=True` result is copied into the parameters, which drops its graph",
                site=transplant.site,
                label="only the values are copied here",
                fix="run the model on the new weights with torch.func.functional_call",
                spans=[(gradient.site, "this graph is built, and never differentiated")],
                parameters=analysis.parameter_names(gradient.leaves),
                count=gradient.count,
                marks=[(gradient, "never differentiated")],
            )


def _unused_sums(analysis: Analysis) -> Iterator[Claim]:
    """Find `total = fit + extra` next to `fit.backward()`, which may be only for logging."""
    lines = {root.site for graph in analysis.graphs for root in graph.roots}
    for graph in analysis.graphs:
        upstream = graph.upstream
        for op in graph.by_id.values():
            if op.name != "add" or op.shape or op in upstream or not op.leaves:
                continue
            parents = graph.inputs(op)
            spare = [p for p in parents if p.leaves and p not in upstream and p.site not in lines]
            is_this_steps = all(parent.id >= graph.start for parent in parents)
            if spare and is_this_steps and any(p in upstream and not p.shape for p in parents):
                yield Claim(
                    KIND,
                    Severity.NOTE,
                    f"{analysis.names.value(op, 'this sum')} adds a term to the loss, "
                    "but only the loss without it is differentiated",
                    site=op.site,
                    label="never differentiated",
                    fix="nothing, if it is only logged; otherwise call backward on this sum",
                )


# Terms of the loss that were exactly zero in every pass, and where their zero comes from.

# A selection that is empty in fewer passes than this may just lack a rare class.
_EMPTY_FOR = 8


class ZeroTerm(NamedTuple):
    """`origin` makes the zero. A hinge that is satisfied has no `reason`."""

    added_at: Site | None
    passes: int
    origin: Op
    reason: str = ""
    fix: str = (
        "nothing, if it is a hinge or a constraint that is satisfied; otherwise check its inputs"
    )


@once
def _zero_terms(analysis: Analysis) -> list[ZeroTerm]:
    facts, found = analysis.section(TermFacts), []
    for line, passes in list(facts.zeros.items()):
        addend = facts.by_line[line][-1].addends[-1]
        term = addend.origin
        if passes >= MANY and term and addend.added_by and not term.is_data and term.leaf is None:
            alike = (
                _cause(graph, op, passes)
                for graph in analysis.graphs
                for op in graph.upstream
                if (op.site, op.name) == (term.site, term.name)
            )
            cause = next(filter(None, alike), (term,))
            found.append(ZeroTerm(addend.added_by.site, passes, *cause))
    return found


def _cause(graph: OpGraph, term: Op, passes: int) -> tuple[Op, str, str] | None:
    for op in graph.ancestors([term], lambda op: not graph.is_layer(op) or op.name == "sub"):
        if _subtracts_itself(graph, op):
            fix = "check both operands; to keep a value as it was, take .detach().clone() of it"
            return op, "this compares a value with itself", fix
        if _multiplies_its_start(graph, op):
            fix = "add each part to the total, or start the product from 1"
            return op, "a running total that starts at 0 is multiplied here", fix
        if 0 in (op.shape or ()) and op.name in operations.SELECTS and passes >= _EMPTY_FOR:
            return op, "this selects no element", "check the mask or the index"
    return None


def _subtracts_itself(graph: OpGraph, op: Op) -> bool:
    """Whether a value is compared with itself.

    Some estimators need `x - x.detach()`, which is zero but has a gradient.
    """
    is_error = any(
        user.name in operations.ERRORS | operations.POOLS - {"mean", "sum"}
        for user in graph.users(op)
    )
    if not (op.name in operations.DISTANCES or (op.name == "sub" and is_error)):
        return False
    origins = [
        set(graph.origins(each, operations.SELECTS - {"dropout"})) for each in graph.inputs(op)
    ]
    return len(origins) == 2 and origins[0] == origins[1]


def _multiplies_its_start(graph: OpGraph, op: Op) -> bool:
    if op.name not in operations.MULTIPLIES or math.prod(op.shape or ()) > 1:
        return False
    earlier = graph.ancestors(graph.inputs(op), lambda each: each.name in operations.ARITHMETIC)
    return any(each.site == op.site for each in earlier)
