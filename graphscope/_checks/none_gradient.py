"""The program failed on a gradient that does not exist.

## What it finds

This check explains a crash on a `.grad` that is `None`. The finding names the tensor and gives the
reason: the tensor is frozen, it is not a leaf, no backward has run yet, `zero_grad()` has just
cleared the gradient, or the loss does not depend on the tensor. The finding points at the line
responsible, or comes after another finding that does.

The check also explains an input of `autograd.grad` that is not in the graph, or that a compiled
region returns together with the output.

If the program reads the `.grad` of a tensor that is not a leaf and does not crash, the finding is a
note.

## Why it matters

The error "'NoneType' object has no attribute 'data'" does not say which parameter has no gradient,
or why.

## Broken

```python
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
model[0].requires_grad_(False)  # <-
model(torch.randn(16, 4)).sum().backward()
for weight in model.parameters():
    weight.grad.clamp_(-1, 1)
```

## Fixed

```python
model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1))
model[0].requires_grad_(False)
model(torch.randn(16, 4)).sum().backward()
nn.utils.clip_grad_value_(model.parameters(), 1)
```

## When it can be wrong

graphscope attributes the crash to the last `.grad` that the program read and found to be `None`. If
the program stores that `None` in a variable and fails on a later line, the connection is only
inferred, so the finding is a warning. An exception that is caught inside the traced block is not
examined.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.missing_grads import blames
from graphscope._analysis.naming import cut_phrase, cut_site
from graphscope._checks.non_leaf_parameter import stands_for_a_leaf
from graphscope._facts.incidents import NoneRead, NotInGraph
from graphscope._facts.places import Site
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._source import files, lookup

KIND = Kind("none-gradient", rank=140)
_SKIP = "skip parameters whose .grad is None, as torch.nn.utils.clip_grad_norm_ does"


def check(analysis: Analysis) -> Iterator[Claim]:
    reads = list(analysis.incidents(NoneRead))
    fatal = {read.site for read, _ in reads if read.crashed}
    for read, count in reads:
        if read.crashed and read.subject and stands_for_a_leaf(analysis, read.subject):
            continue
        if read.crashed or read.site not in fatal:
            yield _none_read(analysis, read, count)
    for query, count in analysis.incidents(NotInGraph):
        if not any(blame.failed_at == query.site for blame in blames(analysis)):
            yield _not_in_graph(analysis, query, count)  # or else `graph-cut` has the cause


class _Reason(NamedTuple):
    """Why a gradient is None, in the words of the finding."""

    text: str
    fix: str
    site: Site | None = None
    label: str = ""
    is_cause: bool = True  # False if the site only revealed the None and did not cause it


def _none_read(analysis: Analysis, read: NoneRead, count: int) -> Claim:
    op, reason = read.subject, _reason(analysis, read)
    written = lookup.subject_name(read.site.place) if read.site else None
    is_leaf = op is not None and op.leaf is not None
    name = f"`{written}`" if written and not is_leaf else analysis.names.value(op)
    places = [(read.site, "None is read here"), (reason.site, reason.label)]
    if reason.site and reason.is_cause and read.crashed:
        places.reverse()
    if read.crashed != read.site:
        places.append((read.crashed, "fails here"))
    inferred = bool(read.crashed) and read.crashed != read.site
    return Claim(
        KIND,
        Severity.ERROR if read.crashed else Severity.NOTE,
        f"the gradient of {name} is None{', which is probably what fails' * inferred}: "
        f"{reason.text}",
        site=places[0][0],
        label=places[0][1],
        fix=reason.fix,
        spans=places[1:],
        parameters=analysis.parameter_names(1 << op.leaf if op and op.leaf is not None else 0),
        count=count,
        certain=True,
        inferred=inferred,
    )


def _reason(analysis: Analysis, read: NoneRead) -> _Reason:
    facts, op = analysis.facts, read.subject
    if op is None or (op.leaf is None and not op.leaves):
        fix = "call .requires_grad_() on it before the forward pass"
        return _Reason("it does not require grad", fix)
    if op.leaf is None:
        fix = "call .retain_grad() on it first, or make it a leaf: .detach().requires_grad_()"
        return _Reason(
            "it is not a leaf, and only leaves keep their gradient", fix, op.site, "computed here"
        )
    leaf = facts.leaves.all[op.leaf]
    if not op.leaves:
        fix = f"if it is meant to stay fixed, {_SKIP}"
        return _Reason("it is frozen", fix, leaf.frozen_at, "frozen here")
    if read.cleared:
        fix = "read it between backward() and zero_grad()"
        return _Reason("it has been cleared", fix, read.cleared, "cleared here")
    backward, missed = facts.grads.last_backward, "this backward did not reach it"
    if backward is None:
        return _Reason("no backward has run yet", "call backward() first")
    if leaf.bit & analysis.reached:
        return _Reason("this step's loss did not use it", _SKIP, backward, missed, is_cause=False)
    fix = f"give it a path to the loss, or else {_SKIP}"
    return _Reason("the loss does not reach it", fix, backward, missed, is_cause=False)


def _asked_about(call: Site | None) -> tuple[str | None, Site | None]:
    """The variable that a call of `autograd.grad` has as its inputs, and where it was assigned."""
    found = files.find(call.place) if call else None
    match found and found[1]:
        case ast.Call(args=[_, ast.Name(id=name), *_]) if call:
            place = lookup.variable_definition(call.place, name)
            return name, place and Site(place, None, call.caller)
    return None, None


def _not_in_graph(analysis: Analysis, query: NotInGraph, count: int) -> Claim:
    op, root = query.subject, query.root
    name = analysis.names.value(op, "an input")
    site, label = query.site, "asked for here"
    fix = "differentiate with respect to the same tensor that the output was computed from"
    message = f"`autograd.grad` was asked about {name}, which the output was not computed from"
    if op is None or not op.leaves:
        message = f"`autograd.grad` was asked about {name}, which does not require grad"
        fix = "call .requires_grad_() on it before the output is computed"
        cut = next((each for each in op.detached_leaves if each.kind.cuts), None) if op else None
        if cut and cut.site:
            site, label = cut_site(cut), f"{cut_phrase(cut)} takes it off the graph"
    elif query.is_sibling:
        # A compiled region has no line of its own, so the source says which call returned it.
        variable, returned = _asked_about(query.site)
        site, label = returned or op.site or site, "one node returns both"
        name = f"`{variable}`" if variable else name
        message = (
            f"`autograd.grad` was asked about {name}, but the output comes from another result "
            "of the same node, and autograd sees no path between the two"
        )
        if op.name == "CompiledFunction":
            fix = "compile the parts before and after this tensor separately"
    elif op.leaf is None and op.site:
        site, label = op.site, "this makes a new tensor"
        if root and op.leaves & root.leaves:
            fix += ", and index or reshape the gradient instead"
    spans = [(query.site, "asked for here")] if site != query.site else []
    names = analysis.parameter_names(1 << op.leaf if op and op.leaf is not None else 0)
    return Claim(
        KIND,
        Severity.ERROR,
        message,
        site=site,
        label=label,
        fix=fix,
        spans=spans,
        parameters=names,
        count=count,
        certain=True,
        marks=[(op, "not in the output's graph")],
    )
