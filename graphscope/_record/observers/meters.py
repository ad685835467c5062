"""Measuring the loss, the gradients and the weights once, for all the detectors that go by them."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from torch import Tensor

from graphscope._facts import gaps
from graphscope._facts.chain import Loss, Range
from graphscope._facts.flow import LeafSet, union
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.events import Backward, Moment, Update, WeightChange, WeightSample
from graphscope._record.intercept import compat, norms, samples
from graphscope._record.intercept.norms import DeferredScalar
from graphscope._record.state.scalars import Numbers, ScalarQueue
from graphscope._record.state.shared import State


class GradMeter:
    """`Backwards` and `Updates` call it. Its events come when the numbers do, in their order.

    A gradient is measured where the update uses it. Only one that no optimizer is known to
    apply is measured as it arrives too.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._read: dict[Leaf, DeferredScalar] = {}  # as the program read them, to update by hand
        self._loss: Loss | None = None
        self._zero: LeafSet = 0  # when they were last applied
        self._ranges: defaultdict[object, Range] = defaultdict(Range)
        self.may_wait = True  # for the device before a backward: the step itself does not

    def loss(self, this: Backward) -> None:
        state, self._loss = self._state, this.loss
        self._read.clear()
        state.scalars.is_capturing = any(map(norms.is_capturing, this.outputs))
        are_scalars = all(output.numel() == 1 for output in this.outputs)
        values = [norms.number(each) if are_scalars else norms.norm(each) for each in this.outputs]
        scale = state.grads.scale if this.loss.scaled else 1.0
        came = functools.partial(self._loss_came, this.loss, are_scalars, this.is_loss)
        state.scalars.later([*values, scale], came)
        state.scalars.before_backward(may_wait=self.may_wait)

    def _loss_came(self, loss: Loss, are_scalars: bool, is_loss: bool, numbers: Numbers) -> None:
        """Several scalars count as their sum. Of a larger tensor only a NaN means anything."""
        loss.scale = numbers.pop() or 1.0
        total = None if None in numbers else sum(filter(None, numbers), 0.0) / loss.scale
        loss.value = total if are_scalars or (total and math.isnan(total)) else None
        if loss.value is not None and is_loss:
            usual = self._ranges[loss.lines]
            usual.add(loss.step, loss.value)
            loss.left_range = usual.left
        self._state.bus.emit(events.LossMeasured(loss))

    def arrived(self, arrivals: list[tuple[Leaf, DeferredScalar]], *, accumulates: bool) -> None:
        moment = Moment.ARRIVED if accumulates else Moment.RETURNED
        self._emit(moment, {leaf: norm for leaf, norm in arrivals if not leaf.is_applied})
        for leaf, _ in arrivals:
            if leaf.waiting > leaf.most_waiting + 2:  # its updates have stopped
                leaf.is_applied = False

    def read(self, leaf: Leaf, gradient: Tensor) -> None:
        if leaf not in self._read:
            (self._read[leaf],) = self._norms([leaf], [gradient]).values()

    def _norms(self, leaves: list[Leaf], gradients: list[Tensor]) -> dict[Leaf, DeferredScalar]:
        if self._state.bus.wants(events.GradientSeen):
            for leaf, gradient in zip(leaves, gradients, strict=True):
                self._state.bus.emit(events.GradientSeen(leaf, gradient))
        return dict(zip(leaves, norms.norms(gradients), strict=True))

    def changed(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves if self._read else ():
            self._read.pop(leaf, None)

    def is_skipped(self, update: Update) -> bool:
        """Whether a fused optimizer will skip this step. Reading `found_inf` is its one sync."""
        found = getattr(update.optimizer, "found_inf", None)
        self.may_wait = not isinstance(found, Tensor)
        if not isinstance(found, Tensor):
            return False
        answer: Numbers = []
        self._state.scalars.later([norms.number(found)], answer.extend)
        self._state.scalars.flush()
        return any(answer)

    def applying(self, update: Update, *, is_over: bool = False) -> None:
        """Best before the update, which may change `.grad`."""
        if update.optimizer is None:
            read = {leaf: self._read[leaf] for _, leaf in update.held if leaf in self._read}
            self._emit(Moment.APPLIED, read)
            return
        old = self._state.facts.grads.ever_filled & ~update.unapplied
        leaves, gradients, missing = [], [], 0
        for parameter, leaf in update.held:
            gradient = parameter.grad
            if gradient is not None and not (old and leaf.bit & old):
                leaves.append(leaf)
                gradients.append(gradient)
            elif parameter.requires_grad:
                missing |= leaf.bit
        # A fused optimizer divides the gradients by this, in place.
        scale = None if is_over else getattr(update.optimizer, "grad_scale", None)
        divisor = norms.number(scale) if isinstance(scale, Tensor) else 1.0
        self._emit(Moment.APPLIED, self._norms(leaves, gradients), missing, divisor)

    def passed_over(self, mask: LeafSet) -> None:
        """An update by hand had no gradient for these, which earlier ones have moved."""
        self._emit(Moment.APPLIED, {}, mask)

    def left_over(self) -> None:
        """What is in `.grad` when a report is made, and has not been applied."""
        state = self._state
        known = (p for module, _ in state.modules for p in compat.own_parameters(module).values())
        held = (p for optimizer, _ in state.optimizers for p, _ in state.optimizers.held(optimizer))
        parameters = [*known, *held] if state.grads.unapplied or state.scalars.is_capturing else []
        state.scalars.is_capturing = any(map(norms.is_capturing, parameters))
        waiting = {
            leaf: parameter.grad
            for parameter in parameters
            if (leaf := state.leaves.find(parameter))
            and leaf.bit & state.grads.unapplied & ~state.grads.scaled
            and parameter.grad is not None
        }
        self._emit(Moment.LEFT, self._norms(list(waiting), list(waiting.values())))

    def _emit(
        self,
        moment: Moment,
        readings: Mapping[Leaf, DeferredScalar],
        missing: LeafSet = 0,
        divisor: DeferredScalar = 1.0,
    ) -> None:
        if not (readings or missing):
            return
        if self._state.scalars.is_capturing:
            self._state.facts.gap(gaps.CAPTURED)
            return
        clock = self._state.clock
        step = clock.step if moment is Moment.APPLIED else clock.step_or_pass
        event = events.GradientsMeasured(moment, step, clock.tick(), {}, missing, self._loss)
        came = functools.partial(self._came, event, list(readings))
        self._state.scalars.later([*readings.values(), divisor], came)

    def _came(self, event: events.GradientsMeasured, leaves: list[Leaf], numbers: Numbers) -> None:
        factor = numbers.pop() or 1.0
        if event.loss and event.moment is Moment.ARRIVED:
            factor = event.loss.scale
        if factor != 1:
            numbers = [number and number / factor for number in numbers]
        event.norms.update(zip(leaves, numbers, strict=True))
        if 0 in numbers:
            event.zero = union(leaf.bit for leaf, norm in event.norms.items() if norm == 0)
        if not math.isfinite(sum(filter(None, numbers))):
            event.non_finite = union(
                leaf.bit for leaf, n in event.norms.items() if norms.badness(n)
            )
        if event.moment is Moment.APPLIED and leaves:
            usual = self._ranges[leaves[0]]
            usual.add(event.step, math.hypot(*filter(None, numbers)))
            event.left_range = usual.left
            if event.zero or self._zero:
                # New zeros may only have been made after the gradient arrived.
                self._state.leaves.measure_on_arrival(event.zero & ~self._zero)
                self._zero = self._zero & ~union(leaf.bit for leaf in leaves) | event.zero
        self._state.bus.emit(event)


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
