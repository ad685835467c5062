"""Units that are equal and get equal gradients, so that training cannot tell them apart."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from graphscope._facts.flow import LeafSet
from graphscope._facts.models import EqualUnits, SymmetryFacts
from graphscope._facts.training import Leaf, Optimizer
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, norms, samples
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_UNITS, _COLUMNS = 16_384, 16
_ROUNDING = 1e-4  # a product of matrices may round equal rows differently


class Symmetry(Detector):
    """Looks once at each weight, after its first update, and again only if it had equals then."""

    doing = "looking for units that stay equal"
    writes = (SymmetryFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(SymmetryFacts)
        self._screened: LeafSet = 0
        self._suspects: LeafSet = 0
        self._first_with: dict[object, int] = {}  # a leaf's index, by a digest of its first values
        self._pairs: dict[int, int] = {}
        self._digests: dict[int, Numbers] = {}  # of each suspect's latest values and gradient

    @on(events.Written)
    def written(self, event: events.Written) -> None:
        if not event.leaf.bit & self._screened:
            self._own.initialised[event.leaf.index] = event.site.plain

    @on(events.AfterUpdate)
    def after(self, event: events.AfterUpdate) -> None:
        update = event.update
        suspects = self._suspects if self.state.schedule.is_full_step else 0
        wanted = update.unapplied & (suspects | ~self._screened)
        for tensor, leaf in update.held if wanted else ():
            if leaf.bit & wanted and len(leaf.shape) > 1:
                self._look(tensor, leaf, update.fact)
        self._screened |= update.unapplied

    def _look(self, tensor: Tensor, leaf: Leaf, optimizer: Optimizer | None) -> None:
        axis, is_first = _axis_of_units(leaf), not leaf.bit & self._screened
        with compat.no_dispatch():
            weights = samples.grid(tensor, _UNITS, _COLUMNS, axis)
            gradient = None if is_first else samples.grid(tensor.grad, _UNITS, _COLUMNS, axis)
            if weights is None or (gradient is None and not is_first):
                return
            keys = _digest(weights)
            order = keys.argsort()
            equal = _equal_to_next(weights[order])
            results = [equal.sum(), _digest(keys)]
            if gradient is not None:
                alike = _equal_to_next(gradient[order]) & gradient[order[1:]].any(1)
                # Not a plain sum of the rows: under a softmax their gradients cancel.
                results += [(equal & alike).sum(), _digest(_digest(gradient))]
            readings = [norms.number(each.float()) for each in results]
        if is_first:
            self.after_device_sync(readings, functools.partial(self._screen, leaf, optimizer))
        else:
            self.after_device_sync(
                readings, functools.partial(self._note, leaf, len(weights), leaf.steps)
            )

    def _screen(self, leaf: Leaf, optimizer: Optimizer | None, numbers: Numbers) -> None:
        equal, digest = numbers
        first = self._first_with.setdefault((optimizer, tuple(leaf.shape), digest), leaf.index)
        if optimizer and digest and first != leaf.index:
            self._pairs[leaf.index] = first
            self._suspects |= leaf.bit | 1 << first
        if equal:
            self._suspects |= leaf.bit

    def _note(self, leaf: Leaf, units: int, steps: int, numbers: Numbers) -> None:
        equal, digest, copies, gradient = numbers
        index, own = leaf.index, self._own
        self._digests[index] = [digest, gradient]
        own.equal[index] = EqualUnits(units, int(copies or 0), steps)
        own.twins.pop(index, None)
        if index in self._pairs and gradient:
            if self._digests.get(self._pairs[index]) == [digest, gradient]:
                own.twins[index] = self._pairs[index]
            else:
                del self._pairs[index]
        if not equal and index not in self._pairs and index not in self._pairs.values():
            self._suspects &= ~leaf.bit


def _axis_of_units(leaf: Leaf) -> int:
    """A weight that no layer of torch's holds is most often used as `x @ weight`."""
    owner = leaf.module.class_name if leaf.module else ""
    is_torchs = leaf.module and (not leaf.module.classes or leaf.name == "weight")
    return int("Transpose" in owner or (not is_torchs and len(leaf.shape) == 2))


def _digest(rows: Tensor) -> Tensor:
    """A number for each row, which rows that differ hardly ever share."""
    factors = torch.arange(2, rows.size(-1) + 2, dtype=rows.dtype, device=rows.device).sqrt()
    return (rows * factors).sum(-1)


def _equal_to_next(rows: Tensor) -> Tensor:
    return (rows[1:] - rows[:-1]).abs().amax(1) <= _ROUNDING * rows[1:].abs().amax(1)
