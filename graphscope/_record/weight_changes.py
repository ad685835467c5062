"""For `diff`: what happens to each gradient after backward, and to each weight after that."""

from __future__ import annotations

import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from graphscope._facts.flow import bits
from graphscope._facts.places import Site
from graphscope._facts.stats import Measured
from graphscope._facts.training import Leaf
from graphscope._facts.values import Access, StepValues, WeightValues
from graphscope._record import events
from graphscope._record.detector import on
from graphscope._record.intercept import compat, settings
from graphscope._record.intercept.frames import GradContext
from graphscope._record.op_values import OpValues
from graphscope._record.state.shared import State

_MAX_ACCESSES = 12  # lines that are noted for one leaf in one step


@dataclass
class _Updating:
    """One leaf, from just before its update."""

    before: Measured
    edits: list[Access]
    weighted: Measured | None = None
    gradient: tuple[int, int] | None = None  # the `id` and the version of what weighted it


class WeightChanges(OpValues):
    """Sketches each weight on both sides of its update. No weight is copied.

    Sketches are linear, so their difference is the sketch of the change. A write between two
    backward passes, such as one to a moving average, belongs to the step before it.
    """

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._edits: dict[int, list[Access]] = {}  # by leaf, since its last backward
        self._open: StepValues | None = None  # the step that a write now belongs to
        self._opened = 0  # when that step had its first update
        self._scaler: Site | None = None  # the line at which a GradScaler last read a gradient
        self._clipping: tuple[Site, dict[str, str]] | None = None
        self._updating: dict[Leaf, _Updating] = {}

    # From backward to the update

    @on(events.AfterBackward)
    def after_backward(self, event: events.AfterBackward) -> None:
        super().after_backward(event)
        self._clipping = None
        for index in bits(event.filled) if self._edits else ():
            self._edits.pop(index, None)

    @on(events.GradRead)
    def gradient_read(self, event: events.GradRead) -> None:
        """A line reads `.grad` before it changes it, so this is the gradient ahead of that line."""
        if event.context is GradContext.SCALER:
            self._scaler = event.site.plain
        elif event.leaf and event.gradient is not None and event.leaf not in self._updating:
            measured = self._note_edit(event.leaf, event.site)
            if measured and event.context is GradContext.CLIP:
                if not (self._clipping and self._clipping[0] == event.site.plain):
                    self._clipping = event.site.plain, settings.of_clipping(sys._getframe())
                measured.settings = self._clipping[1]
            if measured:
                is_scaled = event.leaf.bit & self.state.grads.scaled
                self._measure(
                    event.gradient, measured, "of_value", self._loss if is_scaled else None
                )

    @on(events.GradChanged)
    def gradient_changed(self, event: events.GradChanged) -> None:
        """Such a line may not have read `.grad` itself, and so has no summary."""
        for index in bits(event.unused) if self.takes_sketches else ():
            self._note_edit(self.facts.leaves.all[index], event.site, is_waiting=True)

    def _note_edit(self, leaf: Leaf, site: Site, *, is_waiting: bool = False) -> Measured | None:
        if not (self.takes_sketches and (is_waiting or leaf.bit & self.state.grads.unapplied)):
            return None
        edits = self._edits.setdefault(leaf.index, [])
        if len(edits) >= _MAX_ACCESSES or (edits and edits[-1].site.place[:2] == site.place[:2]):
            return None
        edits.append(Access(site.plain, "", Measured()))
        return edits[-1].measured

    # The update, and other writes

    @on(events.BeforeUpdate)
    def before_update(self, event: events.BeforeUpdate) -> None:
        update = event.update
        is_scaled = isinstance(getattr(update.optimizer, "grad_scale", None), Tensor)
        for weight, leaf in update.held if self.takes_sketches else ():
            gradient = weight.grad if update.optimizer else None
            if update.optimizer and gradient is None and not weight.requires_grad:
                continue
            updating = _Updating(Measured(), self._edits.pop(leaf.index, []))
            self._updating[leaf] = updating
            self._measure(weight, updating.before)
            if gradient is not None and is_scaled:  # a fused optimizer unscales as it steps
                number = self.facts.leaves.ops[leaf.index].id
                if measured := self.state.log.graph.values.get(number):
                    self._measure(gradient, measured, "of_grad", self._loss)
            elif gradient is not None and _lines_up(gradient, weight):
                updating.weighted, updating.gradient = Measured(), _identity(gradient)
                self._measure(weight, updating.weighted, weighted_by=gradient)

    def _note_changes(
        self, update: events.Update, step: StepValues, groups: dict[int, int]
    ) -> None:
        """`groups` has the index of each parameter's group, by the parameter's `id`."""
        if step is not self._open:
            self._open, self._opened = step, self.state.now()
        for weight, leaf in update.held:
            if (updating := self._updating.pop(leaf, None)) is None:
                continue
            is_first = leaf.index not in step.weights or not step.weights[leaf.index].is_update
            change = step.weights.setdefault(leaf.index, WeightValues(0))
            change.after, change.weighted = Measured(), None
            self._measure(weight, change.after)
            if not is_first:
                continue
            change.time, change.before, change.is_update = self.state.now(), updating.before, True
            change.group, step.edits[leaf.index] = groups.get(id(weight)), updating.edits
            gradient = weight.grad if updating.weighted else None
            if (
                updating.weighted
                and gradient is not None
                and _identity(gradient) == updating.gradient
            ):
                change.weighted = updating.weighted, Measured()
                self._measure(weight, change.weighted[1], weighted_by=gradient)

    def _note_write(self, event: events.Written, step: StepValues) -> None:
        leaf, source = event.leaf, event.source
        change = step.weights.setdefault(leaf.index, WeightValues(self.state.now()))
        whole = (event.tensor, compat.base_of(event.tensor))
        weight = next((t for t in whole if t is not None and t.shape == leaf.shape), None)
        change.after, change.weighted = Measured(), None
        if weight is not None:
            self._measure(weight, change.after)
        if source and (known := self.state.log.graph.values.get(source.id)):
            change.after.settings = known.settings
        if len(change.writes) < _MAX_ACCESSES:
            change.writes.append(Access(event.site, source.name if source else "", change.after))


def _identity(gradient: Tensor) -> tuple[int, int]:
    return id(gradient), compat.version_of(compat.local_shard(gradient))


def _lines_up(gradient: Tensor, weight: Tensor) -> bool:
    is_dense = gradient.layout is weight.layout is torch.strided
    return is_dense and compat.local_shard(gradient).shape == compat.local_shard(weight).shape
