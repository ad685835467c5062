"""Reducing a whole tensor to its `Stats` and its sketch, in chunks so that little is copied."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphscope._facts.stats import Stats, joined
from graphscope._record.intercept import compat, norms
from graphscope._record.intercept.norms import DeferredScalar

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
