"""Where the targets are the inputs shifted: does an output depend on its own target?"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._facts.places import Site
from graphscope._facts.probing import FutureLeak
from graphscope._probe.dependence import Dependence, Support
from graphscope._probe.shifts import Shift, class_axis
from graphscope._probe.step import Output, Step


class _Seen(NamedTuple):
    """One seeded position, and what it saw of the entries."""

    dependence: Dependence
    shift: Shift
    own_target: int  # its position in the input
    furthest: int


class FutureProbe:
    """Tests one output of one step. `Structure` runs it."""

    def __init__(
        self, step: Step, output: Output, shifts: list[Shift], masks: Sequence[Site]
    ) -> None:
        self.in_doubt = False
        self.lags: list[tuple[int, int]] = []  # of each try: the last input seen, and the target
        self._step = step
        self._output = output
        self._shifts = shifts
        self._masks = masks

    def run(self) -> FutureLeak | None:
        # The last sequence, so that no index along the batch's axis is mistaken for the past.
        shift = max(self._shifts, key=lambda each: each.axis)
        column = int((shift.places >= 0).any(0).nonzero().max())
        scored = (shift.places[:, column] >= 0).nonzero().flatten().tolist()
        tried = [self._try(shift, t, column) for t in {scored[len(scored) // 2], scored[-1]}]
        leaks = sorted(filter(None, tried), key=lambda seen: seen.own_target)
        return self._describe(leaks[0], len(leaks) == len(tried)) if leaks else None

    def _try(self, shift: Shift, position: int, column: int) -> _Seen | None:
        output, gradient = self._output, self._output.edge.gradient
        assert output.target is not None
        chosen = torch.zeros(output.target.numel(), dtype=torch.bool)
        chosen[shift.places[position, column]] = True
        axis = class_axis(output)
        shape = [1 if each == axis else size for each, size in enumerate(gradient.shape)]
        seed = gradient.masked_fill(~chosen.view(shape).to(gradient.device), 0)
        dependence = Dependence(self._step, output, seed)
        self.in_doubt |= dependence.has_idle_branch
        seen = None
        for each in self._shifts:
            arrived = dependence.at(each.entry)
            if each.axis != shift.axis or arrived is None or not _keeps_axis(each, arrived):
                continue
            if indices := Support(arrived).indices[each.axis]:
                if indices[-1] < position + each.offset:
                    self.lags.append((indices[-1], position + each.offset))
                    return None  # this is the decoder's input, and any other an encoder's
                seen = _Seen(dependence, each, position + each.offset, indices[-1])
        return seen

    def _describe(self, seen: _Seen, everywhere: bool) -> FutureLeak | None:
        step, shift = self._step, seen.shift
        assert shift.entry.data is not None
        length, width = shift.entry.data.shape[shift.axis], shift.places.shape[1]
        shortest = max(length - 1, seen.own_target + 1)

        def is_past(support: Support) -> bool:
            for size, indices in zip(support.shape, support.indices, strict=True):
                start = shift.start if size >= shift.start + shortest else 0
                if size >= shortest and indices[-1] < start + seen.own_target:
                    return True
                if width > 1 and size >= shortest * width and not size % width:  # with the batch
                    ways = ([i % (size // width) for i in indices], [i // width for i in indices])
                    if min(map(max, ways)) < seen.own_target:
                        return True
            return False

        sources = seen.dependence.sources([shift.entry], is_past)
        if not sources:
            return None
        op, operand = sources[0]
        behind = step.graph.ancestors_among(operand, step.fed.__contains__) if operand else []
        is_summary = operand is not None and self._is_summary(op, operand, shortest)
        encodes = any(each.name in operations.ATTENDS | operations.RECURRENT for each in behind)
        squares = [(n, n) for n in (length, shift.start + length, shift.start + length - 1)]
        op = seen.dependence.pooling(op, operand, length) or op
        if operand and operand.name == "pad" and op.name.startswith("conv"):
            op = operand
        elif op.name in operations.PRODUCTS and (op.shape or ())[-2:] in squares:
            op = self._softmax_of(op) or op
        attends = op.name in operations.ATTENDS | operations.PRODUCTS
        return FutureLeak(
            op.site,
            op.name,
            op,
            self._output.loss,
            shift.start + seen.own_target - 1,
            shift.start + seen.furthest,
            everywhere,
            encoded=is_summary and encodes,
            masks=tuple(self._masks) if attends else (),
            masked_at=self._masked_at(op) if attends else None,
        )

    def _is_summary(self, op: Op, operand: Op, length: int) -> bool:
        """What comes in has no axis of time: an encoder's last state, or a latent vector."""
        if operand.name in operations.RECURRENT and op.name in operations.RECURRENT:
            return (
                self._step.graph.notes[op].operand != operand.shape
                or len(self._step.fed_parents(op)) > 1
            )
        return not any(size in (length, length + 1) for size in operand.shape or ())

    def _softmax_of(self, scores: Op) -> Op | None:
        """All scores are computed in any attention. It is their softmax that must not use them."""
        later = (op for op in self._step.graph.notes if op.name == "softmax" and op.id > scores.id)
        return min((op for op in later if op.module is scores.module), key=_time, default=None)

    def _masked_at(self, op: Op) -> Site | None:
        behind = self._step.graph.ancestors_among(op, lambda each: each.module is op.module)
        return next((each.site for each in behind if each.name.startswith("masked_fill")), None)


def _time(op: Op) -> int:
    return op.id


def _keeps_axis(shift: Shift, gradient: Tensor) -> bool:
    """A layer that flattens time into its features leaves no position to read."""
    assert shift.entry.data is not None
    length = shift.entry.data.shape[shift.axis]
    is_feature = shift.entry.call is None and shift.axis >= gradient.dim() - 1
    return not is_feature and gradient.shape[shift.axis] == length
