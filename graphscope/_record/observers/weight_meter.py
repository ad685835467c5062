"""Sampling the weights once on each side of an update, for all the detectors that compare them."""

from __future__ import annotations

import functools
import math

from torch import Tensor

from graphscope._facts.flow import LeafSet
from graphscope._facts.training import Leaf
from graphscope._record.events import Update, WeightChange, WeightSample
from graphscope._record.intercept import compat, norms, samples
from graphscope._record.state.scalars import Numbers, ScalarQueue


class WeightMeter:
    """Fills in an update's `samples` and `changes`.

    An even sample of a large embedding may miss the few rows that a batch has used. So where one
    has stood still, the next update is also measured on the row with the largest gradient.
    """

    def __init__(self, scalars: ScalarQueue) -> None:
        self._scalars = scalars
        self._measured: LeafSet = 0
        self._missed: LeafSet = 0  # their last sample stood still
        self._sparse: LeafSet = 0  # a row of them has moved while their sample stood still

    def before(self, update: Update) -> None:
        # An optimizer goes by `.grad`, and so moves a frozen parameter that still has one.
        movable = (
            (parameter, leaf)
            for parameter, leaf in update.held
            if parameter.requires_grad or not update.optimizer or parameter.grad is not None
        )
        rows = update.notes[self] = {}
        with compat.no_dispatch():
            taken = [(p, leaf, v) for p, leaf in movable if (v := samples.spread(p)) is not None]
            copies = samples.copies([view for _, _, view in taken])
            for (parameter, leaf, _), copy in zip(taken, copies, strict=True):
                update.samples[leaf] = WeightSample(parameter, leaf, copy)
                is_aimed = update.optimizer and self._may_miss(parameter, leaf)
                if is_aimed and (index := samples.busiest(parameter.grad)) is not None:
                    rows[leaf] = index, samples.row(parameter, index)

    def _may_miss(self, parameter: Tensor, leaf: Leaf) -> bool:
        """Finding the row is a pass over the gradient, so at first only embeddings get one."""
        if parameter.numel() <= samples.SIZE:
            return False
        if leaf.bit & self._measured:
            return bool(leaf.bit & (self._missed | self._sparse))
        return leaf.module is not None and "Embedding" in leaf.module.class_name

    def after(self, update: Update) -> None:
        rows = update.notes.get(self, {})
        with compat.no_dispatch():
            again = [
                (sample, view)
                for sample in update.samples.values()
                if (view := samples.spread_like(sample.parameter, sample.before)) is not None
            ]
            if not again:
                return
            befores, afters = [s.before for s, _ in again], samples.copies([v for _, v in again])
            for (sample, _), after in zip(again, afters, strict=True):
                sample.after = after
            aimed = {
                sample.leaf: samples.row(sample.parameter, index) - row
                for sample, _ in again
                for index, row in ([rows[sample.leaf]] if sample.leaf in rows else ())
            }
            sizes = norms.norms([*befores, *compat.foreach_sub(afters, befores), *aimed.values()])
        shares = {sample.leaf: len(view) / sample.parameter.numel() for sample, view in again}
        self._scalars.later(sizes, functools.partial(self._came, update.changes, shares, [*aimed]))

    def _came(
        self,
        changes: dict[Leaf, WeightChange],
        shares: dict[Leaf, float],
        aimed: list[Leaf],
        numbers: Numbers,
    ) -> None:
        count = len(shares)
        of_rows = dict(zip(aimed, numbers[2 * count :], strict=True))
        for (leaf, share), size, step in zip(
            shares.items(), numbers, numbers[count:], strict=False
        ):
            if size is None or step is None:
                continue
            row, scale = of_rows.get(leaf), 1 / math.sqrt(share)
            # Only the row shows that it moved, or that it is no longer finite.
            by_row = bool(row and (not step or (math.isfinite(step) and not math.isfinite(row))))
            is_sure = share == 1 or row is not None
            step = row if row and by_row else step * scale
            changes[leaf] = WeightChange(size * scale, step, is_sure, by_row)
            self._measured |= leaf.bit
            self._missed = self._missed & ~leaf.bit if step else self._missed | leaf.bit
            self._sparse |= leaf.bit * by_row
