"""Measuring what each update does to the weights, and adding its row to the history."""

from __future__ import annotations

import functools
import math

from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.flow import LeafSet, union
from graphscope._facts.history import Row, WeightChange
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.events import Update, WeightSample
from graphscope._record.intercept import compat, norms, samples
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_LOOKS_UP_ROWS = operations.RENORMALISES | operations.PICKS | {"index_select"}


class RowMeter:
    """Compares a sample of each weight before and after an update, all weights at once.

    An even sample of a large embedding may miss the few rows that a batch has used. So a weight
    is also measured on the row with the largest gradient in its first update, if it is looked up by
    row, and if its sample has stood still.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._met: LeafSet = 0
        self._missed: LeafSet = 0  # their last sample stood still
        self._sparse: LeafSet = 0  # only some of their rows get a gradient

    def before(self, update: Update) -> None:
        if new := update.leaves & ~self._met:
            self._met |= update.leaves
            self._sparse |= self._looked_up() if update.optimizer else 0
        # An optimizer goes by `.grad`, and so moves a frozen parameter that still has one.
        movable = [
            (parameter, leaf)
            for parameter, leaf in update.held
            if parameter.requires_grad or not update.optimizer or parameter.grad is not None
        ]
        rows = update.notes[self] = {}
        may_miss = new | self._missed | self._sparse if update.optimizer else 0
        with compat.no_dispatch():
            views = samples.spread_all([parameter for parameter, _ in movable])
            taken = [(*pair, v) for pair, v in zip(movable, views, strict=True) if v is not None]
            copies = samples.copies([view for _, _, view in taken])
            for (parameter, leaf, view), copy in zip(taken, copies, strict=True):
                # A view would keep the old memory alive under a step that sets `.data`.
                is_kept = update.is_plain and samples.is_view_of(view, parameter)
                update.samples[leaf] = WeightSample(
                    parameter, leaf, copy, view if is_kept else None
                )
                is_aimed = leaf.bit & may_miss and parameter.numel() > samples.SIZE
                if is_aimed and (index := samples.busiest(parameter.grad)) is not None:
                    rows[leaf] = index, samples.row(parameter, index)

    def _looked_up(self) -> LeafSet:
        graph = self._state.log.graph
        lookups = (op for op in list(graph.by_id.values()) if op.name in _LOOKS_UP_ROWS)
        return union(
            each.leaves for op in lookups for each in graph.inputs(op) if each.leaf is not None
        )

    def after(self, update: Update) -> None:
        rows = update.notes.get(self, {})
        update.row.rates = _rates(update)
        again, views, shares, aimed = [], [], {}, {}
        with compat.no_dispatch():
            for leaf, sample in update.samples.items():
                parameter, view = sample.parameter, sample.view
                if view is None:
                    if (view := samples.spread_like(parameter, sample.before)) is None:
                        continue
                    parameter = compat.local_shard(parameter)
                again.append(sample)
                views.append(view)
                shares[leaf] = view.numel() / parameter.numel()
                if leaf in rows:
                    aimed[leaf] = samples.row(parameter, rows[leaf][0]) - rows[leaf][1]
            if not again:
                return
            befores, afters = [sample.before for sample in again], samples.copies(views)
            for sample, after in zip(again, afters, strict=True):
                sample.after = after
            steps = compat.foreach_sub(afters, befores)
            sizes = norms.norms([*befores, *steps, *aimed.values()], are_plain=not aimed)
        came = functools.partial(self._came, update.row, shares, [*aimed])
        self._state.scalars.later(sizes, came)

    def _came(
        self, into: Row, shares: dict[Leaf, float], aimed: list[Leaf], numbers: Numbers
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
            into.changes[leaf.index] = WeightChange(size * scale, step, is_sure, by_row)
            self._missed = self._missed & ~leaf.bit if step else self._missed | leaf.bit
            self._sparse |= leaf.bit * by_row

    def add(self, row: Row) -> None:
        """Add the row to the history, once all the numbers that were asked for so far have come."""
        state = self._state
        row.step, row.time = state.clock.step, state.clock.tick()
        state.scalars.later([], functools.partial(self._add, row))

    def _add(self, row: Row, _: Numbers) -> None:
        state = self._state
        if state.facts.history.add(row):
            state.schedule.examine()
        state.bus.emit(events.RowAdded(row))


def _rates(update: Update) -> dict[int, float]:
    """The learning rate of each leaf, where that can be had without waiting for a device."""
    by_id: dict[int, float] = {}
    for group in update.optimizer.param_groups if update.optimizer else ():
        rate = group.get("lr")
        if isinstance(rate, int | float) or (isinstance(rate, Tensor) and rate.is_cpu):
            by_id |= dict.fromkeys(map(id, group["params"]), float(rate))
    return {leaf.index: by_id[id(p)] for p, leaf in update.held if id(p) in by_id}
