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
        # An optimizer goes by `.grad`, and so moves a frozen parameter that still has one.
        movable = {
            leaf: parameter
            for parameter, leaf in update.held
            if parameter.requires_grad or not update.optimizer or parameter.grad is not None
        }
        with compat.no_dispatch():
            views = samples.views_of(list(movable.values()))
            # A view would keep the old memory alive under a step that sets `.data`.
            kept = views if update.is_plain else None
            if views is None:
                spread = ((leaf, samples.spread(each)) for leaf, each in movable.items())
                readable = {leaf: view for leaf, view in spread if view is not None}
                movable, views = {leaf: movable[leaf] for leaf in readable}, [*readable.values()]
            taken = map(WeightSample, movable.values(), movable, samples.copies(views))
            update.samples = dict(zip(movable, taken, strict=True))
            update.notes[self] = kept, self._busiest_rows(update)

    def _busiest_rows(self, update: Update) -> dict[Leaf, tuple[Tensor, Tensor]]:
        """The index and the values of one row, for each weight whose sample may miss its change."""
        new, self._met = update.leaves & ~self._met, self._met | update.leaves
        if new and update.optimizer:
            self._sparse |= self._looked_up()
        may_miss, rows = new | self._missed | self._sparse, {}
        for leaf, sample in update.samples.items() if may_miss and update.optimizer else ():
            weight = sample.parameter
            is_aimed = leaf.bit & may_miss and weight.numel() > samples.SIZE
            if is_aimed and (index := samples.busiest(weight.grad)) is not None:
                rows[leaf] = index, samples.row(weight, index)
        return rows

    def _looked_up(self) -> LeafSet:
        graph = self._state.log.graph
        lookups = (op for op in list(graph.by_id.values()) if op.name in _LOOKS_UP_ROWS)
        return union(
            each.leaves for op in lookups for each in graph.inputs(op) if each.leaf is not None
        )

    def after(self, update: Update) -> None:
        views, rows = update.notes.get(self, (None, {}))
        update.row.rates = _rates(update)
        taken = list(update.samples.values())
        with compat.no_dispatch():
            if views is None:
                again = ((s, samples.spread_like(s.parameter, s.before)) for s in taken)
                fitting = [(sample, view) for sample, view in again if view is not None]
                taken, views = [sample for sample, _ in fitting], [view for _, view in fitting]
            if not taken:
                return
            befores, changes = [sample.before for sample in taken], samples.copies(views)
            compat.foreach_sub_(changes, befores)
            shares, aimed = {}, {}
            for sample, change in zip(taken, changes, strict=True):
                sample.change, leaf, weight = change, sample.leaf, sample.parameter
                shares[leaf] = change.numel() / compat.local_shard(weight).numel()
                if leaf in rows:
                    aimed[leaf] = samples.row(weight, rows[leaf][0]) - rows[leaf][1]
            sizes = norms.norms([*befores, *changes, *aimed.values()], are_plain=not aimed)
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
            row, scale = of_rows.get(leaf), share**-0.5
            change = WeightChange(size * scale, step * scale, share == 1 or row is not None, False)
            # Only the row shows that it moved, or that it is no longer finite.
            if row and (not step or (math.isfinite(step) and not math.isfinite(row))):
                change.step, change.is_of_one_row = row, True
                self._sparse |= leaf.bit
            into.changes[leaf.index] = change
            if not change.step:
                self._missed |= leaf.bit
            elif self._missed:
                self._missed &= ~leaf.bit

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
