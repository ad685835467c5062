"""What a write in place means, by what the storage holds: a gradient, a leaf, or any value."""

from __future__ import annotations

import math

from torch import Tensor

from graphscope._facts.flow import LeafSet, Op
from graphscope._facts.incidents import Write
from graphscope._record.intercept.fingerprints import Fingerprint
from graphscope._record.intercept.frames import GradContext
from graphscope._record.intercept.operators import Invocation
from graphscope._record.observers.updates import Updates
from graphscope._record.state.shared import State

_REPLACES = {"copy_", "foreach_copy_"}
_INITIALISES = _REPLACES | {
    "zero_",
    "fill_",
    "constant_",
    "normal_",
    "uniform_",
    "kaiming_uniform_",
}
_FILLS = _REPLACES | {"add_", "foreach_add_"}
_CLEARS = {"zero_", "foreach_zero_"}
_CLEARS_BY_ZERO = {"fill_", "mul_", "constant_"}


class InPlaceWrites:
    """`Operations` calls it for each operand whose version has changed."""

    def __init__(self, state: State, updates: Updates) -> None:
        self._state = state
        self._updates = updates

    def before(self, invocation: Invocation, targets: list[Tensor]) -> None:
        """Any of these writes may be to a leaf, and then an update by hand."""
        for tensor in targets:
            record = self._state.storages.find(tensor)
            for leaf in record.leaves_in(tensor) if record and not record.gradient_of else ():
                self._updates.writing_leaf(leaf, tensor, invocation.call.site)

    def wrote(
        self,
        invocation: Invocation,
        tensor: Tensor,
        op: Op | None,
        before: Fingerprint | None,
        *,
        in_function: bool,
    ) -> None:
        name, site = invocation.operator.name, invocation.call.site
        module = op.module if op else None
        write = Write(
            site, name, 1, module, op.id if op else None, bool(invocation.kwargs.get("inplace"))
        )
        record = self._state.writes.log(tensor, write, before, in_function=in_function)
        if record and record.gradient_of:
            self._wrote_gradient(invocation, tensor, record.gradient_of)
            return
        for leaf in record.leaves_in(tensor) if record else ():
            if _clears(invocation):
                leaf.zeroed_at = site.plain
            if name in _INITIALISES:
                leaf.initialised = self._state.clock.tick()
            self._updates.wrote_leaf(leaf, tensor, site, op, whole=name in _REPLACES)

    def _wrote_gradient(self, invocation: Invocation, tensor: Tensor, mask: LeafSet) -> None:
        grads, call = self._state.grads, invocation.call
        unused = mask & grads.unapplied
        leaf = self._state.facts.leaves.all[mask.bit_length() - 1]
        is_part = mask == leaf.bit and tensor.numel() < math.prod(leaf.shape)
        if _clears(invocation) and not is_part:
            grads.clear(mask, call.site, to_none=False)
        elif call.context is not GradContext.NONE:
            return
        elif invocation.operator.name in _FILLS:
            grads.assign(mask)
        else:
            grads.edit(mask)
        self._updates.gradient_changed(call.site, mask, unused)


def _clears(invocation: Invocation) -> bool:
    name, args = invocation.operator.name, invocation.args
    value = invocation.kwargs.get("val", args[-1] if args else None)
    by_zero = isinstance(value, int | float) and value == 0
    return name in _CLEARS or (by_zero and name in _CLEARS_BY_ZERO)
