"""Telling whether memory has changed, where no version counter would say."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from graphscope._record.intercept import compat

WHOLE = 64 * 1024  # bytes: up to here a fingerprint is a copy, and past it has a row for each block
_BLOCKS = 64
_ROW = 64  # bytes


class Fingerprint(NamedTuple):
    """A storage's bytes, or a digest of them, on its own device. Only comparing waits for that."""

    size: int
    content: Tensor
    is_sampled: bool  # each row is its block's first bytes, and not a checksum of all of them

    def holds_for(self, storage: UntypedStorage | None) -> bool:
        now = None if storage is None else fingerprint(storage, sampled=self.is_sampled)
        return self.matches(now)

    def matches(self, other: Fingerprint | None) -> bool:
        with compat.no_dispatch():
            return other is not None and self._is_like(other) and self.content.equal(other.content)

    def _is_like(self, other: Fingerprint) -> bool:
        return self.size == other.size and self.content.device == other.content.device


def _block_size(size: int) -> int:
    return size // (_BLOCKS * _ROW) * _ROW


def fingerprint(storage: UntypedStorage, *, sampled: bool = False) -> Fingerprint | None:
    """None for a storage with no memory of its own, such as a wrapper subclass has.

    A sample is for memory that is looked at on each use, and may be a whole data set.
    """
    try:
        if not storage.nbytes() or not storage.data_ptr():
            return None
    except RuntimeError:
        return None
    size = storage.nbytes()
    with compat.no_dispatch():
        content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if size <= WHOLE:
            return Fingerprint(size, content.clone(), is_sampled=False)
        blocks, rest = content.tensor_split([_BLOCKS * _block_size(size)])
        words = blocks.view(torch.int32).view(_BLOCKS, -1, _ROW // 4)
        rows = words[:, 0].clone() if sampled else words.sum(1, dtype=torch.int32)
        rows[-1, 0] += rest.sum(dtype=torch.int32)
        return Fingerprint(size, rows, sampled)


def differs(before: Fingerprint, tensor: Tensor) -> bool:
    """Whether this tensor's own elements changed: others may share its storage."""
    now = fingerprint(tensor.untyped_storage(), sampled=before.is_sampled)
    if now is None or not now._is_like(before):
        return True
    width = tensor.element_size()
    first = int(tensor.storage_offset()) * width
    with compat.no_dispatch():
        changed = before.content != now.content
        if before.size <= WHOLE:
            shape, strides = (*tensor.shape, width), (*(s * width for s in tensor.stride()), 1)
            return bool(changed.as_strided(shape, strides, first).any())
        extent = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
        if extent > tensor.numel():
            return False  # with gaps between its elements, a changed block proves nothing
        block, end = _block_size(before.size), first + extent * width
        last = _BLOCKS if end == before.size else min(end // block, _BLOCKS - 1)
        return bool(changed[-(-first // block) : last].any())
