"""The prelude to a NaN: when the loss, the gradients, an input or a layer first went far out."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphscope._facts.chain import Excursion, Range
from graphscope._facts.flow import Op
from graphscope._facts.non_finite import NonFiniteFacts, Outlier, Spike
from graphscope._record.detector import Detector
from graphscope._record.detectors._first_non_finite import saved_results
from graphscope._record.events import Backward
from graphscope._record.intercept import compat, norms
from graphscope._record.state.scalars import Numbers

_MAX_KEPT = 16  # outliers, and spikes
_MAX_OPERATIONS = 5_000  # of a graph whose saved results are measured


class Ranges:
    """Keeps the usual range of each, for `NonFiniteValues`."""

    def __init__(self, detector: Detector, facts: NonFiniteFacts) -> None:
        self._detector = detector
        self._state = detector.state
        self._facts = facts
        self._inputs: dict[object, _Input] = {}
        self._results: dict[
            object, dict[object, float]
        ] = {}  # each loss's first, by line and module

    def input_measured(
        self,
        key: object,
        user: Op,
        source: Op | None,
        ends: tuple[float, float],
        tensor: Tensor | None,
    ) -> None:
        """`tensor` is given while it can be read without waiting for a device."""
        known = self._inputs.get(key) or self._inputs.setdefault(key, _Input(Range(), *ends))
        worst, step = max(ends, key=abs), self._state.clock.step_under_way
        if known.range.add(step, worst):
            index = None if tensor is None else _index_of(tensor, worst)
            known.outlier = Outlier(step, step, source, user, worst, index, (known.low, known.high))
            self._keep(self._facts.outliers, known.outlier, user)
        elif known.range.left and known.outlier:
            known.outlier.until = step
        elif math.isfinite(worst):
            known.low, known.high = min(known.low, ends[0]), max(known.high, ends[1])

    def measured(
        self, left: Excursion | None, step: int, root: Op | None, *, of_loss: bool
    ) -> None:
        spikes = self._facts.spikes
        if known := next((each for each in spikes if each.start is left), None):
            known.until = step
        elif left:
            self._keep(spikes, Spike(left, step, of_loss), root if left.is_jump else None)

    def before_backward(self, backward: Backward) -> None:
        """Compare what the graph has saved with what it first did, if this loss has just jumped."""
        loss, root = backward.loss, backward.root
        spike = next((each for each in self._facts.spikes if each.start is loss.left_range), None)
        is_first = loss.lines not in self._results and len(self._results) < _MAX_KEPT
        is_due = is_first or (spike and spike.start.step == loss.step)
        if not (is_due and backward.is_loss) or root.id - root.oldest_op_id > _MAX_OPERATIONS:
            return
        usual = self._results.setdefault(loss.lines, {})
        results = saved_results(self._state, backward.graph(self._state.key))
        ops = [op for op, _ in results]

        def came(sizes: Numbers) -> None:
            for op, size in zip(ops, sizes, strict=True):
                key = op.site, op.module
                if is_first:
                    usual[key] = max(usual.get(key, 0), size or 0)
                elif spike and not spike.grown and 0 < Range.FAR * usual.get(key, 0) < (size or 0):
                    spike.grown = op, (size or 0) / usual[key]

        self._detector.after_device_sync([norm for _, norm in results], came)

    def _keep(self, kept: list[Any], new: Outlier | Spike, op: Op | None) -> None:
        if op and len(kept) < 2:
            self._detector.keep_graph(op)
        kept[:] = [*kept[1 - _MAX_KEPT :], new]


@dataclass(slots=True)
class _Input:
    """One operand of one line."""

    range: Range
    low: float
    high: float
    outlier: Outlier | None = None


def _index_of(tensor: Tensor, value: float) -> tuple[int, ...] | None:
    values = norms.values_of(tensor)
    if values is None or tensor.layout is not torch.strided:
        return None
    with compat.no_dispatch():
        position = int(values.argmax() if value > 0 else values.argmin())
    index = []
    for size in reversed(values.shape):
        position, at = divmod(position, size)
        index.append(at)
    return tuple(reversed(index))
