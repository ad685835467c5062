"""Reducing a tensor to a sample, a summary or a fingerprint, so that it is never kept or copied."""

from __future__ import annotations

import functools
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from graphscope._facts.stats import Stats, joined
from graphscope._record.intercept import compat, norms
from graphscope._record.intercept.norms import DeferredScalar, values_of

# A bounded sample of a weight's elements, so that the model is never copied.

SIZE = 1024  # elements


def spread(tensor: Tensor | None) -> Tensor | None:
    """Evenly spaced elements, or all if there are few. Call it under `no_dispatch`.

    Tensors of one shape give the same elements, whatever their strides. It is a view if it can be.
    """
    values = values_of(tensor) if tensor is not None and tensor.layout is torch.strided else None
    if values is None or not values.numel():
        return None
    count, stride = _spacing(values.numel(), SIZE)
    if values.is_contiguous():
        return values.as_strided((count,), (stride,))
    return values[_indices(values.shape, stride, values.device)]


@functools.lru_cache(maxsize=1024)
def _spacing(elements: int, most: int) -> tuple[int, int]:
    """A stride that shares no factor with any axis, or it would stay in a few columns."""
    stride = -(-elements // most)
    while math.gcd(stride, elements) > 1:
        stride += 1
    return (elements - 1) // stride + 1, stride


@functools.lru_cache(maxsize=256)
def _indices(shape: torch.Size, stride: int, device: torch.device) -> tuple[Tensor, ...]:
    flat = torch.arange(0, shape.numel(), stride, device=device)
    return tuple(flat // shape[axis + 1 :].numel() % size for axis, size in enumerate(shape))


def spread_like(tensor: Tensor | None, sample: Tensor) -> Tensor | None:
    """The elements that match a sample's. None if the shape or the device is another by now."""
    values = spread(tensor)
    fits = values is not None and (values.shape, values.device) == (sample.shape, sample.device)
    return values if fits else None


def copies(views: Sequence[Tensor]) -> list[Tensor]:
    """A copy of each sample. Those of one device and type take one launch together."""
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for position, view in enumerate(views):
        groups[view.device, view.dtype].append(position)
    copied = list(views)
    for positions in groups.values():
        parts = [views[position] for position in positions]
        pieces = torch.cat(parts).split_with_sizes([part.numel() for part in parts])
        for position, piece in zip(positions, pieces, strict=True):
            copied[position] = piece
    return copied


def busiest(gradient: Tensor | None) -> Tensor | None:
    """The index of the row with the largest gradient: that of an embedding is nearly all zeros."""
    if gradient is not None and gradient.is_sparse:
        return gradient.coalesce().indices()[0, :1]
    values = (
        values_of(gradient) if gradient is not None and gradient.layout is torch.strided else None
    )
    if values is None or not values.numel():
        return None
    rest = list(range(1, values.dim()))
    sizes = torch.linalg.vector_norm(values, math.inf, rest) if rest else values.abs()
    return sizes.argmax().reshape(1)


def row(tensor: Tensor, index: Tensor) -> Tensor:
    return compat.local_shard(tensor).detach().index_select(0, index)


def grid(tensor: Tensor | None, rows: int, columns: int, axis: int = 0) -> Tensor | None:
    """A copy of at most so many rows and columns, evenly spaced. Call it under `no_dispatch`.

    The rows lie along `axis`. Tensors of one shape give the same elements.
    """
    values = values_of(tensor) if tensor is not None and not tensor.is_sparse else None
    if values is None or not values.is_floating_point() or not values.numel():
        return None
    values = values.unsqueeze(-1).unsqueeze(-1).transpose(0, axis)
    # Thin every axis before they are joined, which may copy.
    steps = [math.ceil(n / (columns if i else rows)) for i, n in enumerate(values.shape)]
    values = values[tuple(slice(None, None, step) for step in steps)].flatten(1)
    wide = torch.promote_types(values.dtype, torch.float32)
    return values[:, :: math.ceil(values.size(1) / columns)].to(wide, copy=True)


def is_due(count: int) -> bool:
    """Whether to look again: the first few times, and then ever more rarely."""
    return count <= 4 or count.bit_count() == 1


# Reducing a whole tensor to its `Stats` and its sketch, in chunks so that little is copied.

SKETCH = 16  # sums. A tensor with no more elements is its own sketch.
_COLUMNS, _ROWS = 1021, 1024  # a prime, so that no axis of a tensor lines up with them
_CHUNK = _COLUMNS * _ROWS
_MOMENTS = 8  # numbers that `_moments` gives


class PendingStats(NamedTuple):
    """A tensor's numbers, which may still be on their device."""

    size: int
    counts: list[int]  # of each chunk's elements. Together they are fewer if it is sparse.
    numbers: list[DeferredScalar]

    def stats(self, numbers: Sequence[Any]) -> Stats:
        """`numbers` are its own, once they have come."""
        chunks = (numbers[_MOMENTS * n : _MOMENTS * (n + 1)] for n in range(len(self.counts)))
        parts = list(map(_chunk_stats, self.counts, chunks))
        if implied := self.size - sum(self.counts):
            parts.append(Stats(0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, implied))
        whole = parts[0] if len(parts) == 1 else joined(parts)
        sketch = numbers[_MOMENTS * len(self.counts) :]
        return replace(whole, sketch=tuple(sketch)) if sketch else whole


def summarise(tensor: Tensor, *, sketched: bool) -> PendingStats | None:
    """None for a tensor with no elements, or whose elements cannot be read."""
    values = norms.values_of(tensor)
    if values is None or values.is_quantized or not tensor.numel():
        return None
    with compat.no_dispatch(), compat.no_autocast():
        if values.is_complex():
            values = values.abs()
        elif not (sketched or values.is_contiguous()):  # any order will do, and this needs no copy
            values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
        flat, counts, numbers, sketch = values.reshape(-1), [], [], None
        for number, start in enumerate(range(0, len(flat), _CHUNK)):
            chunk = flat if len(flat) <= _CHUNK else flat[start : start + _CHUNK]
            chunk = chunk if chunk.dtype is torch.float64 else chunk.float()
            moments = _plain_moments(chunk) if chunk.is_cpu else None
            if moments is None:
                moments, chunk = _moments(chunk), chunk.nan_to_num(0.0, 0.0, 0.0)
            counts.append(len(chunk))
            numbers += moments
            if sketched:
                part = chunk if len(flat) <= SKETCH else _sketch(chunk, number)
                sketch = part if sketch is None else sketch + part
        if sketch is not None:
            numbers += sketch.tolist() if sketch.is_cpu else sketch.clone().unbind()
    size = tensor.numel() if tensor.layout is not torch.strided else len(flat)
    return PendingStats(size, counts, numbers)


def stats_now(tensor: Tensor) -> Stats | None:
    """With its sketch. It waits for the device."""
    summary = summarise(tensor, sketched=True)
    return summary and summary.stats(norms.resolve(summary.numbers))


def _plain_moments(chunk: Tensor) -> list[DeferredScalar] | None:
    """The same as `_moments` in a quarter of the passes, unless that would lose digits."""
    low, high = (each.item() for each in torch.aminmax(chunk))
    count = len(chunk)
    if low == high and math.isfinite(low):
        return [count, count * bool(low), low, high, low, 0.0, 1.0, 0.0]
    if not 1e-15 < max(high, -low) < 1e15:
        return None
    mean = chunk.sum().item() / count
    variance = chunk.dot(chunk).item() / count - mean * mean
    if variance < 0.1 * mean * mean:
        centred = chunk - mean
        variance = centred.dot(centred).item() / count
    # The CPU counts booleans twenty times as fast as it counts floats.
    nonzero = count if low > 0 or high < 0 else chunk.bool().count_nonzero().item()
    return [count, nonzero, low, high, mean, math.sqrt(variance * count), 1.0, 0.0]


def _moments(chunk: Tensor) -> list[DeferredScalar]:
    """With no branch on a value, which would wait for a device. `_chunk_stats` names them."""
    finite = chunk.isfinite()
    count, clean = finite.sum(dtype=chunk.dtype), chunk.nan_to_num(0.0, 0.0, 0.0)
    scale = clean.abs().max().clamp(min=1e-30)  # squares would overflow, or vanish
    clean /= scale
    mean = clean.sum() / count.clamp(min=1)
    moments = (
        count,
        chunk.count_nonzero().to(chunk.dtype),
        chunk.nan_to_num(math.inf, math.inf, math.inf).min(),
        chunk.nan_to_num(-math.inf, -math.inf, -math.inf).max(),
        mean,
        torch.linalg.vector_norm(clean.sub_(mean).mul_(finite)),
        scale,
        chunk.sum(),
    )
    return [each.item() for each in moments] if chunk.is_cpu else list(moments)


def _chunk_stats(size: int, moments: Sequence[float]) -> Stats:
    finite, nonzero, low, high, mean, deviation, scale, total = moments
    if not finite:
        return Stats(total, total, total, math.nan, abs(total), 0.0, 1.0, size)
    mean, deviation = mean * scale, deviation * scale
    std, norm = deviation / math.sqrt(max(finite - 1, 1)), math.hypot(deviation, mean * finite**0.5)
    return Stats(low, high, mean, std, norm, 1 - nonzero / size, 1 - finite / size, size)


def _sketch(chunk: Tensor, number: int) -> Tensor:
    """An element's weight is its row's times its column's, so one pass over them is enough."""
    by_row, by_column = _weights(chunk.device, chunk.dtype)
    rows, rest = divmod(len(chunk), _COLUMNS)
    by_row = by_row[number % _ROWS :]
    if not rows:
        return by_column[:, :rest].mv(chunk * by_row[0] if number else chunk)
    columns = chunk[: rows * _COLUMNS].view(rows, _COLUMNS).t().mv(by_row[:rows])
    columns[:rest] += by_row[rows] * chunk[rows * _COLUMNS :]
    return by_column.mv(columns)


@functools.cache
def _weights(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Python's generator gives the same on every machine, and torch's own is left where it is."""
    draw = random.Random(0).random

    def table(count: int) -> Tensor:
        # Of unequal sizes, or two elements could trade places unnoticed.
        numbers = [math.copysign(0.46 + draw(), draw() - 0.5) for _ in range(count)]
        return torch.tensor(numbers, dtype=dtype, device="cpu").to(device)

    with torch.inference_mode(False):
        return table(2 * _ROWS), table(SKETCH * _COLUMNS).view(SKETCH, -1) / math.sqrt(SKETCH)


# Telling whether memory changed, where no version counter would say.

WHOLE = 64 * 1024  # bytes: up to here a fingerprint is a copy, and past it has a row for each block
_BLOCKS = 64
_ROW = 64  # bytes
_PRIME = 2**24 - 3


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


def checksum(tensor: Tensor) -> DeferredScalar:
    """A number that nearly any change to the elements changes, and that a float32 holds exactly."""
    values = norms.values_of(tensor)
    if values is None or values.is_quantized:
        return None
    with compat.no_dispatch():
        flat = values.resolve_conj().contiguous().view(-1)
        words = flat.view({1: torch.int8, 2: torch.int16}.get(flat.element_size(), torch.int32))
        # The CPU widens all the narrow words before it adds any.
        parts = words.split(2**20) if words.is_cpu and words.itemsize < 4 else [words]
        total = functools.reduce(torch.add, (part.sum(dtype=torch.int32) for part in parts))
        return float(total) if total.is_cpu else (total % _PRIME).float()
