"""The targets of a classification loss: whether any counts, and whether soft ones sum to 1."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from graphscope._facts.flow import Op
from graphscope._facts.losses import IgnoredTargets, TargetFacts, TargetRows
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, norms
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_LOOKS = 3  # at each line's soft targets
_OFF_ONE = 0.05  # in a sum of probabilities, which half precision and label smoothing blur


class Targets(Detector):
    """Looks at class indices until one counts, and at the first few soft targets."""

    doing = "measuring the targets of a loss"
    writes = (TargetFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(TargetFacts)
        self._looks: Counter[Site | None] = Counter()

    @on(events.Computed, ["cross_entropy", "nll_loss", "kl_div"])
    def loss(self, event: events.Computed) -> None:
        op, options = event.op, event.invocation.kwargs
        if not (op and op.leaves and len(event.operands) > 1) or options.get("log_target"):
            return
        target = event.operands[1]
        if target.is_floating_point():
            self._soft(op, target, -1 if op.name == "kl_div" else min(1, target.dim() - 1))
        else:
            self._indices(op, target, options.get("ignore_index", -100))

    @on(events.FirstComputed)
    def written_out(self, event: events.FirstComputed) -> None:
        """`target * logits.log_softmax(-1)`."""
        op, pairs = event.op, list(zip(event.operands, event.sources, strict=False))
        if (
            op
            and op.name == "mul"
            and any(s and s.leaves and s.name == "log_softmax" for _, s in pairs)
        ):
            for tensor, _ in pairs:
                if not tensor.requires_grad and tensor.shape == op.shape:
                    self._soft(op, tensor, -1)

    def _indices(self, op: Op, target: Tensor, index: int) -> None:
        ignored = self._own.ignored.setdefault(op.site, IgnoredTargets(op, index))
        values = None if ignored.ended else norms.values_of(target)
        if values is None or not values.numel():
            return

        def came(numbers: Numbers) -> None:
            ignored.ended |= numbers[0] != 0
            ignored.times += not ignored.ended

        with compat.no_dispatch():
            self.later([norms.number((values != index).any().float())], came)

    def _soft(self, op: Op, target: Tensor, axis: int) -> None:
        self._looks[op.site] += 1
        values = norms.values_of(target) if self._looks[op.site] <= _LOOKS else None
        if values is None or values.dim() < 2 or not values.numel():
            return
        made = self.state.op_of_tensor(target, op.site) if op.site else None
        made = made or self.state.op_of_data(target)

        def came(numbers: Numbers) -> None:
            lowest, whole, empty, short = (number or 0.0 for number in numbers)
            if lowest >= 0 and whole < 1:
                self._own.rows.setdefault(op.site, TargetRows(op, made, whole, empty, short))

        with compat.no_dispatch():
            sums = values.sum(axis, dtype=torch.float32)
            kinds = (sums - 1).abs() < _OFF_ONE, sums == 0, (sums > 0) & (sums <= 1 - _OFF_ONE)
            readings = [values.min(), *(each.float().mean() for each in kinds)]
            self.later([norms.number(each.float()) for each in readings], came)
