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
from torch import Tensor, UntypedStorage

from graphscope._facts.flow import BEFORE_THE_TRACE, LeafSet, Op, Shape
from graphscope._facts.incidents import Bypass, Write
from graphscope._facts.training import Leaf
from graphscope._record.intercept import compat, tensors
from graphscope._record.intercept.fingerprints import Fingerprint
from graphscope._record.intercept.lifetimes import drop_on_death

_MAX_ALIASES = 32
_MAX_VIEWS = 1024
_MAX_WRITES = 16
_MAX_UNCHECKED = 4


class Versioned(NamedTuple):
    """A run of writes, and the version that it led to."""

    write: Write
    shape: Shape
    dtype: torch.dtype
    version: int  # after the last write of the run


class Unchecked(NamedTuple):
    """A write that torch's version check may not see."""

    time: int
    write: Write
    bypass: Bypass
    before: Fingerprint | None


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
        start = int(tensor.storage_offset())
        end = (
            start + 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        )
        return [
            leaf
            for at, leaf in self.leaves.items()
            if at < end and start < at + math.prod(leaf.shape)
        ]

    def log(self, write: Write, tensor: Tensor, time: int) -> None:
        self.written = time
        writes = self.writes
        if writes and writes[-1].write[:2] == write[:2]:
            site, name, times, *rest = writes.pop().write
            write = Write(site, name, times + 1, *rest)  # type: ignore[arg-type]
        version = compat.version_of(tensor)
        writes.append(Versioned(write, tensors.shape_of(tensor), tensor.dtype, version))
        del writes[:-_MAX_WRITES]

    def log_unchecked(self, write: Unchecked) -> None:
        if len(self.unchecked) >= _MAX_UNCHECKED:
            self.forgotten = self.unchecked[0].time
        self.unchecked[:] = [*self.unchecked[1 - _MAX_UNCHECKED :], write]

    def writes_since(self, version: int) -> tuple[Write, ...]:
        return tuple(
            write._replace(times=min(write.times, after - version))
            for write, _, _, after in self.writes
            if after > version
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
