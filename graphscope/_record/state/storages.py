"""What is known of each storage: the values in it, and the writes to it.

Storages are the handle on tensors that are off the graph. A weak reference to a tensor would
break `swap_tensors`, and an attribute on it would be pickled.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from msgspec import Struct
from torch import Tensor, UntypedStorage

from graphscope._facts.flow import BEFORE_THE_TRACE, NOTHING_DETACHED, LeafSet, Op, Shape
from graphscope._facts.incidents import Bypass, Write
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf
from graphscope._record.intercept import compat, tensors
from graphscope._record.intercept.fingerprints import Fingerprint, Region
from graphscope._record.intercept.tensors import drop_on_death
from graphscope._record.state.clock import Clock
from graphscope._record.state.op_log import OpLog

_MAX_ALIASES = 32
_MAX_VIEWS = 1024
_MAX_WRITES = 16
_MAX_UNCHECKED = 4


class Versioned(Struct):
    """A run of writes from one line, and the version that it led to."""

    first: Write
    times: int
    shape: Shape
    dtype: torch.dtype
    version: int  # after the last write of the run


class Unchecked(NamedTuple):
    """A write that torch's version check may not see."""

    time: int
    write: Write
    bypass: Bypass
    before: Fingerprint | Region | None  # the memory as it was, or the region that has changed


@dataclass(eq=False, slots=True)
class StorageRecord:
    """One live storage. `Flow` notes the values in it, and `Writes` the writes to it."""

    storage: weakref.ref[UntypedStorage]
    content: Op | None = None
    aliases: dict[int, Op] = field(default_factory=dict)  # by the tensor's id
    views: dict[int, int] = field(default_factory=dict)  # by id, the version at which each was made
    leaf: Leaf | None = None
    leaves: dict[int, Leaf] = field(default_factory=dict)  # by offset: a flat buffer holds several
    gradient_of: LeafSet = 0
    writes: list[Versioned] = field(default_factory=list)
    written: int = BEFORE_THE_TRACE
    unchecked: list[Unchecked] = field(default_factory=list)
    forgotten: int = BEFORE_THE_TRACE  # the time of the last one that was dropped from that list
    bypass: Bypass | None = None  # by which a write could get past the version check
    fingerprint: Fingerprint | None = None
    fingerprinted: int = BEFORE_THE_TRACE
    # In place of a fingerprint: the checksum of each small part that was read, with its time.
    batches: dict[Region, tuple[object, int]] = field(default_factory=dict)

    @property
    def is_shared_with_numpy(self) -> bool:
        return bool(self.fingerprint or self.batches)

    @property
    def holds_only_data(self) -> bool:
        """Whether nothing is known of it but its writes."""
        return not (
            self.content
            or self.leaf
            or self.gradient_of
            or self.is_shared_with_numpy
            or self.bypass
        )

    def hold(self, tensor: Tensor, op: Op) -> None:
        if len(self.aliases) >= _MAX_ALIASES:
            self.aliases = {}
        self.aliases[id(tensor)] = op
        if not (self.leaf and self.leaf.is_parameter):
            self.content = op

    def note_view(self, view: Tensor, version: int) -> None:
        if len(self.views) >= _MAX_VIEWS:
            self.views = {}
        self.views[id(view)] = version

    def leaves_in(self, tensor: Tensor) -> list[Leaf]:
        """The leaves whose memory this tensor shares."""
        if len(self.leaves) < 2:
            return [self.leaf] if self.leaf else []
        region = Region.of(tensor)
        start, end = region.offset, region.offset + region.extent
        return [
            leaf
            for at, leaf in self.leaves.items()
            if at < end and start < at + math.prod(leaf.shape)
        ]

    def log(self, write: Write, tensor: Tensor, time: int) -> None:
        self.written, writes = time, self.writes
        first, times = write, write.times
        if writes and writes[-1].first[:2] == write[:2]:
            run = writes.pop()
            first, times = run.first, run.times + 1
        elif len(writes) == _MAX_WRITES:
            del writes[0]
        version = compat.version_of(tensor)
        writes.append(Versioned(first, times, tensors.shape_of(tensor), tensor.dtype, version))

    def log_unchecked(self, write: Unchecked) -> None:
        if len(self.unchecked) >= _MAX_UNCHECKED:
            self.forgotten = self.unchecked[0].time
        self.unchecked[:] = [*self.unchecked[1 - _MAX_UNCHECKED :], write]

    def writes_since(self, version: int) -> tuple[Write, ...]:
        return tuple(
            run.first._replace(times=min(run.times, run.version - version))
            for run in self.writes
            if run.version > version
        )


def storage_of(tensor: Tensor) -> UntypedStorage | None:
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # sparse, batched or lazy
        return None


class Storages:
    """Knows each live storage that matters by its `id`."""

    def __init__(self) -> None:
        self.known: dict[int, StorageRecord] = {}  # by the storage's id

    def find(self, tensor: Tensor) -> StorageRecord | None:
        return self.known.get(id(storage_of(tensor)))

    def of(self, tensor: Tensor) -> StorageRecord | None:
        storage = storage_of(tensor)
        if storage is None:
            return None
        known, key = self.known, id(storage)
        record = known.get(key)
        if record is None:
            record = known[key] = StorageRecord(drop_on_death(storage, known, key))
        return record


# Tensors that owe nothing to any leaf: batches, masks and constants.

_MAX_DATA_VIEWS = 256  # of one storage, such as the samples of a data set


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

    def note_written(self, name: str, site: Site, tensor: Tensor) -> None:
        """Its values come from this line, by a way that was not recorded, as a `.grad` does."""
        self._add(name, site, tensor, (), written=True)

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
        if len(memory.views) >= _MAX_DATA_VIEWS:
            del memory.views[next(iter(memory.views))]
        memory.views[id(tensor)] = op
