"""Comparing an edited program with its reference, both measured with the weights held equal.

The reference is the program as written. Where that cannot run, it is the program as meant: with
its saved tensors copied, or with each backward stopped at the earlier window.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field, replace

from graphscope._fix.measurements import Effect, Gradients, Measurements, Setup, Variables
from graphscope._report.names import listed

_ROUND_OFF = 1e-6  # of a term's largest gradient; a bias before a norm gets less than that
_VANISHED = 1e-3  # of what a gradient was
_NOISE_MARGIN = 4  # times the largest difference between two runs of the original
_MAX_NOISE = 0.05  # of the largest gradient; beyond that, a wrong edit could hide in it


def reference_setup(effect: Effect, loss_scales: Iterable[float | None] = ()) -> Setup:
    """`loss_scales` are those at which the traced runs no longer overflowed."""
    truncate = effect is Effect.CLOSES_WINDOW
    scale = min((each / 4 for each in loss_scales if each), default=None)
    return Setup(effect.opens, truncate or effect is Effect.SPARES_SAVED, truncate, scale)


def edited_setup(setup: Setup, reference: Measurements) -> Setup:
    """An edit may hand more parameters to an optimizer, and those must stay equal as well."""
    movable = frozenset(itertools.chain(*reference.steps))
    return replace(setup, copy_saved=False, truncate=False, movable=movable)


@dataclass
class Noise:
    """What differs between two runs of one program, through clocks or a GPU's atomic additions."""

    values: set[str] = field(default_factory=set)
    gradients: dict[str, float] = field(default_factory=dict)  # by leaf: the distance to allow
    too_much: str = ""  # why no comparison is possible


def measure_noise(old: Measurements, again: Measurements) -> Noise:
    noise, largest = Noise(set(_changed_values(old, again))), 0.0
    for a, b in zip(old.backwards, again.backwards, strict=False):
        for first, second in zip([a.total, *a.terms], [b.total, *b.terms], strict=False):
            largest = max(largest, _largest_norm(first))
            for name in first.keys() & second.keys():
                distance = math.dist(first[name].value.sketch, second[name].value.sketch)
                noise.gradients[name] = max(noise.gradients.get(name, 0), _NOISE_MARGIN * distance)
    if any(_changed_losses(old, again)):
        noise.too_much = "the loss differs between two runs even without it"
    elif max(noise.gradients.values(), default=0) > _MAX_NOISE * largest:
        noise.too_much = "the gradients differ between two runs even without it"
    return noise


def objections(effect: Effect, old: Measurements, new: Measurements, noise: Noise) -> Iterator[str]:
    """Why the edit is not to be kept."""
    if noise.too_much:
        yield noise.too_much
    if new.error and new.error != old.error:
        yield f"with the weights held, the program then raised {new.error}"
    if not old.backwards:
        yield "the program as written reached no backward to compare it with"
    if old.error and not new.error and effect in (Effect.SPARES_SAVED, Effect.CLOSES_WINDOW):
        yield f"there was nothing to compare it with: the reference raised {old.error}"
    if not any(each.total for each in new.backwards):
        yield "no parameter's gradient could be measured"
    # As when the program divides by the norm of the zeros that it finds in `.grad`.
    broken = [any(loss.non_finite for loss in each.losses) for each in old.backwards]
    if broken and broken[-1] and 2 * sum(broken) >= len(broken):
        yield "with the weights held, the loss was not finite, which leaves nothing to compare"
    ran, runs = len(old.backwards), len(new.backwards)
    if runs < ran or (runs > ran and not old.error):
        yield f"it changed the number of backward passes from {ran} to {runs}"
    yield from _changed_losses(old, new)
    for name in _changed_values(old, new):
        if name not in noise.values:
            yield f"it changed `{name}`, which the program keeps"
    for before, after in _moments(old, new):
        for name in sorted(after.old_graphs - before.old_graphs):
            yield f"`{name}` would hold on to an earlier step's graph"
    yield from _changed_gradients(effect, old, new, noise)
    if effect is Effect.CLEARS:
        yield from _misplaced_clearing(old, new)


def _changed_losses(old: Measurements, new: Measurements) -> Iterator[str]:
    for number, (before, after) in enumerate(zip(old.backwards, new.backwards, strict=False), 1):
        for was, now in zip(before.losses, after.losses, strict=False):
            if not was.matches(now):
                values = f" from {was.sketch[0]:.6g} to {now.sketch[0]:.6g}" * (was.size == 1)
                yield f"it changed the loss of backward pass {number}{values}"


def _changed_values(old: Measurements, new: Measurements) -> Iterator[str]:
    for before, after in _moments(old, new):
        for name, value in before.values.items():
            if name in after.values and not value.matches(after.values[name]):
                yield name


def _moments(old: Measurements, new: Measurements) -> Iterator[tuple[Variables, Variables]]:
    yield from (
        (a.variables, b.variables) for a, b in zip(old.backwards, new.backwards, strict=False)
    )
    if old.error == new.error:
        yield old.variables, new.variables


def _changed_gradients(
    effect: Effect, old: Measurements, new: Measurements, noise: Noise
) -> Iterator[str]:
    # A cut that no leaf suffers from may be a stop-gradient or a baseline. Opening it may give a
    # term new parameters to train, but not alter what the term does to those that it trains.
    may_alter = effect is Effect.OPENS_PATH and bool(_newly_reached(old, new))
    gained = False
    for before, after in zip(old.backwards, new.backwards, strict=False):
        leaves = after.variables.leaves  # a re-wrapped tensor is a leaf no more
        for term in before.terms:
            # Terms have no names, and the edit may add one: any of the new ones may be this one.
            faults = [
                list(_faults(term, each, leaves, noise, may_alter)) for each in after.terms or [{}]
            ]
            yield from (f"for one loss term, {fault}" for fault in min(faults, key=len))
        altered = list(_faults(before.total, after.total, leaves, noise, may_alter=False))
        reached = _live(after.total) - before.total.keys()
        gained |= bool(altered or reached)
        if effect.opens:
            yield from _faults(before.total, after.total, leaves, noise, may_alter=True)
        else:
            yield from altered
            yield from (
                f"it gave `{n}` a gradient" for n in sorted(reached & before.variables.leaves)
            )
    if effect.opens and not gained:
        yield "no parameter's gradient gained anything"


def _faults(
    old: Gradients, new: Gradients, leaves: Set[str], noise: Noise, may_alter: bool
) -> Iterator[str]:
    round_off = _ROUND_OFF * _largest_norm(old)
    for name, was in old.items():
        now, floor = new.get(name), round_off + noise.gradients.get(name, 0)
        if name not in leaves:
            continue
        if now is None:
            yield f"`{name}` then got no gradient"
        elif was.value.matches(now.value, floor=floor, slack=10):
            continue
        elif now.value.non_finite > was.value.non_finite:
            yield f"the gradient of `{name}` was then not finite"
        elif now.value.norm < _VANISHED * was.value.norm:
            yield f"the gradient of `{name}` became zero"
        elif not (may_alter and now.paths > was.paths):
            yield f"it changed the gradient of `{name}`"


def _largest_norm(gradients: Gradients) -> float:
    return max((each.value.norm for each in gradients.values()), default=0)


def _live(gradients: Gradients) -> set[str]:
    floor = _ROUND_OFF * _largest_norm(gradients)
    return {name for name, each in gradients.items() if each.value.norm > floor}


def _newly_reached(old: Measurements, new: Measurements) -> set[str]:
    """The leaves that had no gradient, throughout or from some step on, and now get one."""
    pairs = list(zip(old.backwards, new.backwards, strict=False))
    later = pairs[len(pairs) // 2 :]
    had = {name for before, _ in later for name in _live(before.total)}
    return {name for _, after in later for name in _live(after.total)} - had


def _misplaced_clearing(old: Measurements, new: Measurements) -> Iterator[str]:
    before, after = _applied(old), _applied(new)
    for name, steps in after.items():
        if steps == before.get(name, steps):
            continue
        if any(not set(a) <= set(b) for a, b in itertools.pairwise(before[name])):
            yield f"the program does clear `{name}`, so some other call is out of place"
        if max(Counter(itertools.chain(*steps)).values(), default=0) > 1:
            yield f"a gradient of `{name}` was still applied twice"
    was, now = ({n for step in run.steps for ns in step.values() for n in ns} for run in (old, new))
    for number in sorted(was - now):
        if not any(each.value.non_finite for each in old.backwards[number].total.values()):
            yield f"it threw away the gradients of backward pass {number + 1}"


def _applied(run: Measurements) -> dict[str, list[tuple[int, ...]]]:
    by_leaf: dict[str, list[tuple[int, ...]]] = {}
    for step in run.steps:
        for name, backwards in step.items():
            by_leaf.setdefault(name, []).append(backwards)
    return by_leaf


def not_compared(old: Measurements, new: Measurements, noise: Noise) -> Iterator[str]:
    if names := listed(f"`{name}`" for name in sorted(noise.values)):
        yield f"what differs from run to run anyway ({names})"
    if not all(a.complete and b.complete for a, b in _moments(old, new)):
        yield "some variables that were too many, too large or out of reach"
