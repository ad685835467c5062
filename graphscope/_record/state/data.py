"""Tensors that owe nothing to any leaf: batches, masks and constants."""

from __future__ import annotations

import math
import weakref
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from graphscope._facts.flow import NOTHING_DETACHED, Op
from graphscope._facts.places import Site
from graphscope._record.intercept import tensors
from graphscope._record.intercept.lifetimes import drop_on_death
from graphscope._record.state.clock import Clock
from graphscope._record.state.op_log import OpLog
from graphscope._record.state.storages import storage_of

_MAX_VIEWS = 256  # of one storage, such as the samples of a data set


class _Memory(NamedTuple):
    """The operations behind one storage's tensors."""

    storage: weakref.ref[UntypedStorage]
    whole: Op  # that made it, or last wrote it
    views: dict[int, Op]  # by the tensor's id


class DataValues:
    """Knows the `Op` of each data tensor by its storage, so that no tensor is kept or marked."""

    def __init__(self, clock: Clock, log: OpLog) -> None:
        self._clock = clock
        self._log = log
        self._known: dict[int, _Memory] = {}  # by the storage's id

    def find(self, tensor: Tensor) -> Op | None:
        memory = self._known.get(id(storage_of(tensor)))
        if memory is None:
            return None
        view = memory.views.get(id(tensor))
        # A view that was made unseen may have the `id` of one that has died.
        return view if view and view.shape == tensors.shape_of(tensor) else memory.whole

    def op_of(self, tensor: Tensor) -> Op:
        """A tensor that was made unseen, as before the block, gets an operation called `data`."""
        op = self.find(tensor)
        if op is None or op.shape != tensors.shape_of(tensor):
            op = self._add("data", None, tensor, (op.id,) if op else ())
        return op

    def note_gradient(self, gradient: Tensor, site: Site) -> None:
        """The program has read a `.grad`, as it does to write its own update."""
        self._add("grad", site, gradient, (), written=True)

    def _add(
        self,
        name: str,
        site: Site | None,
        tensor: Tensor,
        parents: tuple[int, ...],
        *,
        written: bool = False,
    ) -> Op:
        op = Op(
            self._clock.tick(),
            name,
            site,
            None,
            parents,
            tensors.shape_of(tensor),
            0,
            NOTHING_DETACHED,
        )
        op.dtype, op.sees_data = tensors.dtype_name(tensor.dtype), math.prod(op.shape or ()) > 1
        self._log.append(op)
        self.hold(tensor, op, written=written)
        return op

    def hold(self, tensor: Tensor, op: Op, *, written: bool = False) -> None:
        storage = storage_of(tensor)
        if storage is None:
            return
        known, key = self._known, id(storage)
        memory = known.get(key)
        if memory is None or written:
            known[key] = _Memory(drop_on_death(storage, known, key), op, {})
            return
        if len(memory.views) >= _MAX_VIEWS:
            del memory.views[next(iter(memory.views))]
        memory.views[id(tensor)] = op
