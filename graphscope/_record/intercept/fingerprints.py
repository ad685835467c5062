"""Telling whether memory changed, where no version counter would say."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from graphscope._record.intercept import compat

WHOLE = 64 * 1024  # bytes: up to here a fingerprint is a copy, and past it a sample
_SAMPLES = 64
_SAMPLE = 64  # bytes


class Fingerprint(NamedTuple):
    """A storage's bytes, or a sample of them, on its own device. Only comparing waits for that."""

    size: int
    content: Tensor

    def matches(self, other: Fingerprint | None) -> bool:
        with compat.no_dispatch():
            return other is not None and self._is_like(other) and self.content.equal(other.content)

    def _is_like(self, other: Fingerprint) -> bool:
        return self.size == other.size and self.content.device == other.content.device


def _spacing(size: int) -> int:
    return (size - _SAMPLE) // (_SAMPLES - 1)


def take(storage: UntypedStorage) -> Fingerprint | None:
    """None for a storage with no memory of its own, such as a wrapper subclass has."""
    try:
        if not storage.nbytes() or not storage.data_ptr():
            return None
    except RuntimeError:
        return None
    size = storage.nbytes()
    with compat.no_dispatch():
        content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if size > WHOLE:
            content = content.as_strided((_SAMPLES, _SAMPLE), (_spacing(size), 1))
        return Fingerprint(size, content.clone())


def differs(before: Fingerprint, tensor: Tensor) -> bool:
    """Whether this tensor's own elements changed: others may share its storage."""
    now = take(tensor.untyped_storage())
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
            return False  # with gaps between its elements, a changed sample proves nothing
        spacing = _spacing(before.size)
        inside = slice(
            -(-first // spacing), max(first + extent * width - _SAMPLE, 0) // spacing + 1
        )
        return bool(changed[inside].any())
