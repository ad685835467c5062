"""Telling whether memory changed, where no version counter would say."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from graphscope._record.intercept import compat

WHOLE = 64 * 1024  # bytes: up to here a fingerprint is a copy, and past it a sample
_SAMPLES = 64
_SAMPLE = 64  # bytes


class Fingerprint(NamedTuple):
    """A storage's bytes, or a sample of them."""

    size: int
    content: bytes


def _offsets(size: int) -> range:
    return range(0, size - _SAMPLE + 1, (size - _SAMPLE) // (_SAMPLES - 1))


def take(storage: UntypedStorage) -> Fingerprint | None:
    """None on a device, where reading memory would synchronise."""
    if storage.device.type != "cpu":
        return None
    size, start = storage.nbytes(), storage.data_ptr()
    if not size or not start:
        return None
    if size <= WHOLE:
        return Fingerprint(size, ctypes.string_at(start, size))
    samples = (ctypes.string_at(start + offset, _SAMPLE) for offset in _offsets(size))
    return Fingerprint(size, b"".join(samples))


def differs(before: Fingerprint, tensor: Tensor) -> bool:
    """Whether this tensor's own elements changed: others may share its storage."""
    now = take(tensor.untyped_storage())
    if now is None or now.size != before.size:
        return True
    if now == before:
        return False
    width = tensor.element_size()
    first = int(tensor.storage_offset()) * width
    if before.size <= WHOLE:
        shape, strides = (*tensor.shape, width), (*(s * width for s in tensor.stride()), 1)
        with compat.no_dispatch():
            old, new = (
                torch.frombuffer(bytearray(each.content), dtype=torch.uint8)
                for each in (before, now)
            )
            return bool((old != new).as_strided(shape, strides, first).any())
    extent = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    if extent > tensor.numel():
        return False  # with gaps between its elements, a changed sample proves nothing
    return any(
        before.content[i * _SAMPLE : (i + 1) * _SAMPLE]
        != now.content[i * _SAMPLE : (i + 1) * _SAMPLE]
        for i, offset in enumerate(_offsets(before.size))
        if first <= offset <= first + extent * width - _SAMPLE
    )
