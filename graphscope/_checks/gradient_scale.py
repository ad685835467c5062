"""The gradient shrinks or grows by orders of magnitude on its way back.

## What it finds

This check reports early layers whose gradient is more than 10,000 times smaller or larger than that
of the last layers, and points at the line that contributes most. Typical causes are a deep stack of
sigmoids, weights that are initialised far too small or too large, and a normalisation of a single
element, which leaves only round-off error.

The check does not report a branch that starts at zero, a small layer scale, a bias before a norm,
or a loss that is scaled as a whole.

A weight whose gradient fades during the run gets a note, if that gradient has fallen 1,000 times
further than the gradient of another weight of its optimizer. If all gradients fade together, there
is no finding, because a model that converges looks the same.

A spike is a note. It is a step in which the loss, or the norm of all gradients before clipping, is
more than 10 times the largest value of the last 32 steps. The note lists those steps, and names
an input that left its usual range in the first of them. `t.history` marks every spike.

## Why it matters

No `.grad` is `None` or zero, so simple checks pass. The early layers learn nothing or blow up,
while the loss still falls a little.

## Broken

```python
layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(10))
x = torch.randn(32, 16)
for layer in layers:
    x = torch.sigmoid(layer(x))  # <-
x.square().mean().backward()
```

## Fixed

```python
layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(10))
x = torch.randn(32, 16)
for layer in layers:
    x = x + torch.sigmoid(layer(x))
x.square().mean().backward()
```

## When it can be wrong

Adam cancels a constant factor, as long as the gradient stays well above its `eps`. The finding is
therefore only a note if the optimizer moves the early weights at least a hundredth as fast as the
others. Only in the first steps does the check look for the line that shrinks the gradient, so the
note on a gradient that fades later points at the layer. `t.layers` has each layer's norms.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.chain import (
    MANY,
    gradient_of,
    is_matrix,
    movement_of,
    profiles,
    way_back,
)
from graphscope._analysis.naming import definition
from graphscope._checks._wording import blame_outlier
from graphscope._facts import operations
from graphscope._facts.chain import Profile, WeightFacts
from graphscope._facts.flow import LeafSet, Op, bits, union
from graphscope._facts.history import Step
from graphscope._facts.non_finite import NonFiniteFacts
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf
from graphscope._report.claims import Claim, Harmless
from graphscope._report.finding import Kind, Severity
from graphscope._report.names import ranges

KIND = Kind("gradient-scale", rank=115, follows=("non-finite-gradient", "zero-gradient"))
_ORDERS = 4.0  # orders of magnitude between the gradients of two weights
_ALL_AT_ONCE = 5.0  # orders of magnitude in a single operation that has no weight
_SMALL = 1e-3  # a weight's root mean square
_WAKES = 100  # times its first size
_MAX_TRIES = 12
_LISTED = 12  # runs of steps with a spike. `t.history` has them all.
_FADED = 1000  # times further than the gradient of another weight of the same optimizer


class _Way(NamedTuple):
    """The path from a weight to the last weight before the loss, in orders of magnitude."""

    leaf: int
    sign: int  # -1 if the gradient shrinks, and 1 if it grows
    steps: list[tuple[Op, float]]  # what each operation does in that direction
    gap: float  # between the two weights' gradients
    suffering: LeafSet


def check(analysis: Analysis) -> Iterator[Claim]:
    yield from _across_layers(analysis)
    yield from _fading(analysis)
    yield from _spikes(analysis)


def _across_layers(analysis: Analysis) -> Iterator[Claim]:
    norms = {
        leaf.index: math.log10(norm)
        for leaf in analysis.leaves(analysis.expected_to_train)
        if is_matrix(leaf) and 0 < (norm := gradient_of(analysis, leaf).peak) < math.inf
    }
    if not norms or max(norms.values()) - min(norms.values()) < _ORDERS:
        return
    # A learned first state is a single row, and a recurrence is meant to forget it.
    shapes = {index: analysis.facts.leaves.all[index].shape for index in norms}
    suspects = [index for index, shape in shapes.items() if math.prod(shape) > max(shape)]
    for profile in profiles(analysis):
        search = _Search(analysis, profile, norms)
        for sign in (-1, 1):
            for leaf in sorted(suspects, key=lambda index: -sign * norms[index])[:_MAX_TRIES]:
                if (way := search.way(leaf, sign)) and not _is_waking(analysis, way):
                    yield _claim(analysis, way)
                    return


def _fading(analysis: Analysis) -> Iterator[Claim]:
    """Find weights whose gradient has faded, while that of another weight has not."""
    steps = analysis.facts.history.points()
    for optimizer in analysis.facts.optimizers:
        falls: dict[Leaf, tuple[float, float]] = {}
        for leaf in filter(is_matrix, analysis.leaves(optimizer.held & analysis.parameters)):
            norms = [step.norms[leaf.index] for step in steps if leaf.index in step.norms]
            # The largest of a few steps at each end, because a single batch may be an easy one.
            if len(norms) >= 2 * MANY and all(map(math.isfinite, norms)):
                first, last = max(norms[:MANY]), max(norms[-MANY:])
                falls |= {leaf: (first, last)} if first and last else {}
        factors = {leaf: first / last for leaf, (first, last) in falls.items()}
        limit = _FADED * max(min(factors.values(), default=1), 1)
        if mask := union(leaf.bit for leaf, factor in factors.items() if factor >= limit):
            worst, best = (pick(factors, key=factors.__getitem__) for pick in (max, min))
            faded, steady = (
                f"`{analysis.names.leaf(e.index)}` went from {falls[e][0]:.2g} to {falls[e][1]:.2g}"
                for e in (worst, best)
            )
            yield Claim(
                KIND,
                Severity.NOTE,
                f"a gradient faded: the norm for {faded}, while the norm for {steady}",
                site=(worst.module and worst.module.called) or definition(worst)[0],
                label="its gradient has faded",
                fix="nothing, if this part of the model has converged; otherwise look for an "
                "activation after it that has saturated, or a factor that has shrunk",
                cause="its gradient has faded",
                parameters=analysis.parameter_names(mask),
            )


def _is_waking(analysis: Analysis, way: _Way) -> bool:
    """Whether the gradient is small only at first, because later weights start near zero."""
    gradient = gradient_of(analysis, analysis.facts.leaves.all[way.leaf])
    return way.sign < 0 and gradient.peak > _WAKES * (gradient.first or 0)


class _Search:
    """Searches one profile for a path whose operations explain a difference in the norms."""

    def __init__(self, analysis: Analysis, profile: Profile, norms: dict[int, float]) -> None:
        self._analysis, self._profile, self._norms = analysis, profile, norms
        self._leaves = analysis.facts.leaves.ops
        self._leaf_of = {op.id: index for index, op in self._leaves.items()}

    def way(self, leaf: int, sign: int) -> _Way | None:
        size, norms = self._profile.gradient, {i: sign * norm for i, norm in self._norms.items()}
        uses = [op for op in self._profile.users(self._leaves[leaf]) if size.get(op.id)]
        if not uses:
            return None
        start = max(uses, key=lambda op: size[op.id])
        factors = way_back(self._profile, start)
        steps = [(op, sign * math.log10(f)) for op, f in factors if 0 < f < math.inf]
        # A `cat` does not shrink the gradient. It only splits the gradient among its inputs.
        steps = [step for step in steps if step[0].name not in operations.STACKS]
        # What comes after the last weight scales every gradient alike.
        heads = [(n, w) for n, (op, _) in enumerate(steps) for w in self._weights(op) if w in norms]
        if heads:
            steps, reference = steps[: heads[-1][0] + 1], norms[heads[-1][1]]
        else:
            steps = [(op, orders) for op, orders in steps if orders >= _ALL_AT_ONCE and op.shape]
            reference = min(norms.values())
        suffering = union(1 << i for i, norm in norms.items() if norm - reference >= _ORDERS - 1)
        # Everything upstream must be affected too. Otherwise this is only a weak branch beside a
        # healthy main path.
        is_trunk = all(suffering >> each & 1 for each in bits(start.leaves) if each in norms)
        gap = norms[leaf] - reference
        if steps and is_trunk and gap >= _ORDERS and self._explains(steps):
            return _Way(leaf, sign, steps, gap, suffering)
        return None

    def _explains(self, steps: list[tuple[Op, float]]) -> bool:
        """Whether these operations account for the gap.

        A single small weight does not, because it is a layer scale or a head that starts near zero.
        """
        if any(self._is_growing(weight) for op, _ in steps for weight in self._weights(op)):
            return False
        worst, most = max(steps, key=lambda step: step[1])
        own = self._weights(worst)[:1]
        if most >= _ALL_AT_ONCE and not any(self._profile.weights.get(w, 1) < _SMALL for w in own):
            return True
        return sum(orders for op, orders in steps if op is not worst) >= _ORDERS - 1

    def _is_growing(self, index: int) -> bool:
        """Whether a small weight will soon double, at its full learning rate after any warm-up."""
        analysis = self._analysis
        movement = movement_of(analysis, analysis.facts.leaves.all[index])
        if not (self._profile.weights.get(index, 1) < _SMALL and movement.rate and movement.step):
            return False
        full_rate = max(analysis.section(WeightFacts).initial_rate or 0, movement.rate)
        return _WAKES * movement.step * full_rate / movement.rate > (movement.size or math.inf)

    def _weights(self, op: Op) -> list[int]:
        return [self._leaf_of[parent] for parent in op.parents if parent in self._leaf_of]


def _claim(analysis: Analysis, way: _Way) -> Claim:
    by_line: defaultdict[Site | None, list[tuple[Op, float]]] = defaultdict(list)
    for op, orders in way.steps:
        by_line[op.site].append((op, orders))
    totals = ((sum(orders for _, orders in ops), len(ops), ops[0][0]) for ops in by_line.values())
    (total, calls, blamed), *others = sorted(totals, key=lambda each: -each[0])
    verb, than = ("shrinks", "smaller") if way.sign < 0 else ("grows", "larger")
    layer = blamed.module if blamed.module and not blamed.module.classes else None
    is_sudden = calls == 1 and total >= _ALL_AT_ONCE and way.sign < 0
    layers = {leaf.module for leaf in analysis.leaves(way.suffering) if leaf.module}
    with_biases = union(
        leaf.bit
        for leaf in analysis.leaves(analysis.expected_to_train)
        if leaf.module in layers and not is_matrix(leaf)
    )
    return Claim(
        KIND,
        Severity.WARNING,
        f"the gradient {verb} on its way back: the gradient of "
        f"`{analysis.names.leaf(way.leaf)}` is {10**way.gap:.0e} times {than} "
        "than that of the last layer",
        site=blamed.site,
        label=f"{analysis.names.actor(blamed)} {verb} it by {10**total:.0e}"
        + f", in {calls} calls" * (calls > 1),
        fix="check what this operation is given: its result hardly depends on its input"
        if is_sudden
        else "add residual connections or normalisation, use an activation that does not "
        "saturate, or initialise the weights for it (nn.init.kaiming_normal_, xavier_uniform_)",
        spans=[
            *((op.site, f"this {verb} it too") for orders, _, op in others[:2] if orders >= 1),
            (definition(layer)[0] if layer else None, "defined here"),
        ],
        cause=f"the gradient {verb} on its way",
        parameters=analysis.parameter_names(way.suffering | with_biases),
        marks=[(blamed, f"the gradient {verb} here")],
        # What is left after a sudden drop is round-off, however far Adam moves the weights by it.
        harmless=None if is_sudden or way.sign > 0 else Harmless.IF_THEY_MOVE,
    )


# Steps in which the loss or the gradient norm jumped, while everything stayed finite.


def _spikes(analysis: Analysis) -> Iterator[Claim]:
    spikes = _finite_spikes(analysis.facts.history.steps())
    if not spikes:
        return
    first, loss = spikes[0], next(iter(spikes[0].losses), None)
    claim = Claim(
        KIND,
        Severity.NOTE,
        f"{_when([step.number for step in spikes])}: {_jump(first)}"
        + f" in step {first.number:,}" * (len(spikes) > 1),
        site=loss.root.site if loss else analysis.facts.grads.last_backward,
        label="this loss",
        fix="look at the batch of that step. If spikes are common, a lower learning rate may help",
        onset=first.number,
    )
    outliers = analysis.section(NonFiniteFacts).outliers
    if outlier := next((each for each in outliers if each.step == first.number), None):
        blame_outlier(analysis, claim, outlier)
    yield claim


def _finite_spikes(steps: list[Step]) -> list[Step]:
    """The spikes, except those that lead straight to a NaN, which that NaN's finding reports."""
    spikes: list[Step] = []
    since = 0  # the position among `spikes` of the run that is under way
    for step in steps:
        if not math.isfinite((step.loss or 0) + (step.grad_norm or 0)):
            return spikes[:since]
        if step.is_spike:
            spikes.append(step)
        elif spikes and (step.grad_norm or 0) < (spikes[-1].grad_norm or math.inf):
            since = len(spikes)
    return spikes


def _when(steps: list[int]) -> str:
    if len(steps) == 1:
        return f"a spike at step {steps[0]:,}"
    runs = [f"{a}-{b}" if b > a else str(a) for a, b in ranges(steps)]
    more = f" and {len(runs) - _LISTED:,} more times" * (len(runs) > _LISTED)
    return f"spikes at steps {', '.join(runs[:_LISTED])}{more}"


def _jump(step: Step) -> str:
    if step.usual_norm is None:
        return f"the loss jumped from {step.usual_loss:.3g} to {step.loss:.3g}"
    norm = "the gradient norm" + " before clipping" * step.is_clipped
    return f"{norm} jumped from {step.usual_norm:.3g} to {step.grad_norm:.3g}"
