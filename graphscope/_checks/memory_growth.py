"""Tensors pile up across steps, without a graph.

## What it finds

This check reports a list, a dict or another container that holds more tensors in every step, or in
every forward pass of an evaluation. The finding gives the rate, what holds the tensors, the line
that stores them and the line that computed them.

It is a warning if a forward method or a hook piles up a model's inner activations, and nothing
reads them. Collecting a model's outputs, its losses or its batches is ordinary, so that gets a note
with the rate.

## Why it matters

Detaching a tensor frees its graph, but not the tensor. An activation that is kept in every step
fills a device within minutes, and the operation that then fails has nothing to do with it.

## Broken

```python
model, inputs = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1)), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def remember(layer, args):
    inputs.append(args[0].detach())  # <-


model[2].register_forward_pre_hook(remember)
for _ in range(6):
    optimizer.zero_grad()
    model(torch.randn(16, 4)).square().mean().backward()
    optimizer.step()
```

## Fixed

```python
model, inputs = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1)), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def remember(layer, args):
    inputs[:] = [args[0].detach()]


model[2].register_forward_pre_hook(remember)
for _ in range(6):
    optimizer.zero_grad()
    model(torch.randn(16, 4)).square().mean().backward()
    optimizer.step()
```

## When it can be wrong

A window, a cache and a list that is emptied get no finding, but only once that has been seen. If
the trace ends while such a container is still filling, it looks like any other that grows, unless
it is a `deque` with a `maxlen`. Activations that are collected on purpose, and are only read after
the block or outside torch, get the warning. Tensors that keep their graph are a
[graph-leak](graph-leak.md).
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._checks._piles import Leak, by_line, piles
from graphscope._facts.memory import Course, Use
from graphscope._facts.places import is_installed
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity

KIND = Kind("memory-growth", rank=151, may_clear=True)
_COPIES = ("detach", "data", "clone", "cpu")


def check(analysis: Analysis) -> Iterator[Claim]:
    growing = (pile for pile in piles(analysis) if pile.course is Course.GROWING and pile.size)
    for leak in by_line(p for p in growing if not p.nodes and p.use is not Use.READ_BY_MODEL):
        message = f"{leak.rate}, because {leak.holder('keep')} {leak.value(analysis)}"
        if _is_inner(leak) and leak.pile.use is None:
            severity, message = Severity.WARNING, f"{message}, an inner activation"
            fix = "store it only when something will use it, and remove it once it has been used"
        elif _is_a_librarys_variable(leak):
            continue
        else:
            severity = Severity.NOTE
            fix = "nothing, if they are all needed; otherwise keep a summary, or only the latest"
        yield Claim(
            KIND, severity, message, site=leak.site, label=leak.label, fix=fix, spans=leak.spans
        )


def _is_a_librarys_variable(leak: Leak) -> bool:
    """Whether a library collects the tensors, as `generate` does with the scores it returns."""
    scope = leak.pile.holder.scope if leak.pile.holder else None
    return scope is not None and scope.function != "<module>" and is_installed(scope.file)


def _is_inner(leak: Leak) -> bool:
    """Whether a forward method or a hook stores an activation that a later layer takes.

    A value that the model returns is one of its outputs, even if a later layer takes it too.
    """
    pile = leak.pile
    if not pile.feeds_a_layer or pile.kept is None or pile.made is None:
        return False
    is_copied_inside = pile.kept.name in _COPIES and pile.kept.call is not None
    if leak.stored is None:
        return is_copied_inside
    store = leak.stored.place
    *inside, outside = ((site.place.file, site.place.function) for site in pile.made.sites)
    function = store.file, store.function
    # torch's own layers take the line that called them, which may be outside the model.
    in_forward = function != outside and (function in inside or is_copied_inside)
    in_hook = any(
        hook.file == store.file and hook.line <= store.line <= (hook.end_line or hook.line)
        for hook in pile.module_hooks
    )
    return in_forward or in_hook
