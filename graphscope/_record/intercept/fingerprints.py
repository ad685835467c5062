"""Telling whether memory has changed, where no version counter would say."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from graphscope._record.intercept import compat
from graphscope._record.intercept.checksums import PendingChecksum, checksum

WHOLE = 64 * 1024  # bytes: up to here a fingerprint is a copy, and past it has a row for each block
_BLOCKS = 64
_ROW = 64  # bytes


class Fingerprint(NamedTuple):
    """A storage's bytes, or a digest of them, on its own device. Only comparing waits for that."""

    size: int
    content: Tensor

    def holds_for(self, storage: UntypedStorage | None) -> bool:
        return self.matches(None if storage is None else fingerprint(storage))

    def matches(self, other: Fingerprint | None) -> bool:
        with compat.no_dispatch():
            return other is not None and self._is_like(other) and self.content.equal(other.content)

    def _is_like(self, other: Fingerprint) -> bool:
        return self.size == other.size and self.content.device == other.content.device


class Region(NamedTuple):
    """Where a tensor's elements lie in its storage, as those of a batch do in a data set."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Region:
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    @property
    def extent(self) -> int:
        """The number of elements from its first to its last, with the gaps between them."""
        return 1 + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def byte_range(self) -> range:
        width = self.dtype.itemsize
        return range(self.offset * width, (self.offset + self.extent) * width)

    @property
    def has_gaps(self) -> bool:
        return self.extent > math.prod(self.shape)

    def is_part_of(self, other: Region) -> bool:
        own, others = self.byte_range, other.byte_range
        if other.has_gaps:
            return own == others and math.prod(self.shape) == math.prod(other.shape)
        return others.start <= own.start and own.stop <= others.stop

    def checksum(self, storage: UntypedStorage) -> PendingChecksum | None:
        with compat.no_dispatch():
            empty = torch.empty(0, dtype=self.dtype, device=storage.device)
            return checksum(empty.set_(storage, self.offset, self.shape, self.strides))


def _block_size(size: int) -> int:
    return size // (_BLOCKS * _ROW) * _ROW


def fingerprint(storage: UntypedStorage) -> Fingerprint | None:
    """None for a storage with no memory of its own, such as a wrapper subclass has."""
    try:
        if not storage.nbytes() or not storage.data_ptr():
            return None
    except RuntimeError:
        return None
    size = storage.nbytes()
    with compat.no_dispatch():
        content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if size <= WHOLE:
            return Fingerprint(size, content.clone())
        blocks, rest = content.tensor_split([_BLOCKS * _block_size(size)])
        words = blocks.view(torch.int32).view(_BLOCKS, -1, _ROW // 4)
        rows = words.sum(1, dtype=torch.int32)
        rows[-1, 0] += rest.sum(dtype=torch.int32)
        return Fingerprint(size, rows)


def differs(before: Fingerprint | Region, tensor: Tensor) -> bool:
    """Whether this tensor's own elements changed: others may share its storage."""
    if isinstance(before, Region):
        return before.is_part_of(Region.of(tensor))
    now = fingerprint(tensor.untyped_storage())
    if now is None or not now._is_like(before):
        return True
    width = tensor.element_size()
    first = int(tensor.storage_offset()) * width
    with compat.no_dispatch():
        changed = before.content != now.content
        if before.size <= WHOLE:
            shape, strides = (*tensor.shape, width), (*(s * width for s in tensor.stride()), 1)
            return bool(changed.as_strided(shape, strides, first).any())
        region = Region.of(tensor)
        if region.has_gaps:
            return False  # with gaps between its elements, a changed block proves nothing
        block, end = _block_size(before.size), region.byte_range.stop
        last = _BLOCKS if end == before.size else min(end // block, _BLOCKS - 1)
        return bool(changed[-(-first // block) : last].any())
