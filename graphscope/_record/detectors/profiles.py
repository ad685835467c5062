"""The size of the gradient at each operation, on its way back."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from graphscope._facts.chain import Profile, ProfileFacts
from graphscope._facts.flow import LeafSet, Op, union
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, norms, samples
from graphscope._record.intercept.norms import DeferredScalar
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_MAX_FIRST = 2_000  # operations that are measured with no suspect; only the blame gets less sharp
_MAX_KEPT = 6  # profiles of each sort
_WIDE = 1e4  # between two weights' gradients


class _Point(NamedTuple):
    """What was measured of one operation in the forward pass."""

    op: Op
    extremes: Sequence[DeferredScalar]
    weights: Sequence[
        tuple[int, int, DeferredScalar]
    ]  # a leaf's index, its sample's size, and its norm
    times_zero: bool


class Profiles(Detector):
    """Measures the first backward to reach a leaf, and more closely after an odd gradient."""

    doing = "following the gradient through the graph"
    writes = (ProfileFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(ProfileFacts)
        self._passed: list[tuple[_Point, list[DeferredScalar]]] = []
        self._hooked = 0
        self._profiled: LeafSet = 0
        self._found_wide: LeafSet = 0

    @on(events.OpInspected)
    def inspected(self, event: events.OpInspected) -> None:
        op = event.op
        closely = bool(op.leaves & self.inspected_leaves)
        if not (
            closely or (op.leaves & ~self.facts.paths.had_any_path and self._hooked < _MAX_FIRST)
        ):
            return
        self._hooked += 1
        with compat.no_dispatch():
            weights = [
                (source.leaf, sample.numel(), norms.norm(sample))
                for operand, source in zip(event.operands, event.sources, strict=False)
                if source
                and source.leaf is not None
                and (sample := samples.spread(operand)) is not None
            ]
        by_zero = any(type(each) in (int, float) and each == 0 for each in event.invocation.args)
        point = _Point(op, norms.extremes(event.output) if closely else (), weights, by_zero)
        self.hook_before(event.node, self._reached, point)

    @on(events.FunctionApplied)
    def applied(self, event: events.FunctionApplied) -> None:
        if event.op.leaves & (self.inspected_leaves | ~self.facts.paths.had_any_path):
            self.hook_before(event.node, self._reached, _Point(event.op, (), (), False))

    def _reached(self, point: _Point, gradients: Sequence[Tensor | None]) -> None:
        self._passed.append((point, norms.norms([each for each in gradients if each is not None])))

    @on(events.AfterBackward)
    def after(self, event: events.AfterBackward) -> None:
        passed, self._passed, self._hooked = self._passed, [], 0
        if event.backward is None or not passed or not event.backward.accumulates:
            return
        readings: list[DeferredScalar] = []
        for point, gradients in passed:
            readings += [*gradients, *point.extremes, *(norm for _, _, norm in point.weights)]
        profile = Profile(event.backward.root)
        self.after_device_sync(readings, functools.partial(self._came, profile, passed))

    @on(events.BackwardFailed)
    def failed(self, event: events.BackwardFailed) -> None:
        self._passed = []

    def _came(
        self, profile: Profile, passed: list[tuple[_Point, list[DeferredScalar]]], numbers: Numbers
    ) -> None:
        rest = iter(numbers)
        for (op, extremes, weights, times_zero), gradients in passed:
            sizes, ends = [next(rest) for _ in gradients], [next(rest) for _ in extremes]
            profile.by_id[op.id] = op
            if None not in sizes:
                profile.gradient[op.id] = math.hypot(*filter(None, sizes))
            if ends and ends[0] is not None and ends[1] is not None:
                profile.ranges[op.id] = ends[0], ends[1]
            for index, count, _ in weights:
                if (norm := next(rest)) is not None:
                    profile.weights[index] = norm / math.sqrt(count)
            if times_zero:
                profile.times_zero.add(op.id)
        is_first = profile.root.leaves & ~self._profiled
        self._profiled |= profile.root.leaves
        if is_first and len(self._own.first) < _MAX_KEPT:
            self._own.first.append(profile)
        elif profile.ranges:
            self._own.close[:] = [*self._own.close[1 - _MAX_KEPT :], profile]

    @on(events.GradientsMeasured)
    def gradients_came(self, event: events.GradientsMeasured) -> None:
        if not self.state.schedule.is_full_step:
            return
        if event.zero & ~self.inspected_leaves:
            self.inspect_all_ops(event.zero)
        # A first profile has one turn of each loop, and a gradient may fade over the others.
        sizes = {leaf.bit: n for leaf, n in event.norms.items() if n and len(leaf.shape) > 1}
        is_wide = sizes and max(sizes.values()) > _WIDE * min(sizes.values())
        if is_wide and union(sizes) & ~self._found_wide:
            self._found_wide |= union(sizes)
            self.inspect_all_ops(union(leaf.bit for leaf in event.norms))
