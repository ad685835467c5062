"""Reducing a whole tensor to its `Stats` and its sketch, in pieces so that little is copied."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphscope._facts.stats import Elements, Shard, Stats, joined
from graphscope._record.intercept import compat, norms, shards, sketches
from graphscope._record.intercept.norms import DeferredScalar

_PIECE = 2**20  # elements
_SAFE_TO_ADD = 1e300  # larger numbers may overflow in a sum
_MOMENTS = 8  # numbers that `_moments` gives


class PendingStats(NamedTuple):
    """A tensor's numbers, which may still be on their device."""

    size: int
    counts: list[int]  # of each piece's elements. Together they are fewer if it is sparse.
    numbers: list[DeferredScalar]
    shard: Shard | None = None

    def stats(self, numbers: Sequence[Any]) -> Stats:
        """`numbers` are its own, once they have come."""
        if self.counts == [self.size]:
            return _chunk_stats(
                self.size, numbers[:_MOMENTS], tuple(numbers[_MOMENTS:]), self.shard
            )
        chunks = (numbers[_MOMENTS * n : _MOMENTS * (n + 1)] for n in range(len(self.counts)))
        parts = list(map(_chunk_stats, self.counts, chunks))
        if (implied := self.size - sum(self.counts)) or not parts:
            parts.append(Stats(0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, implied))
        whole = parts[0] if len(parts) == 1 else joined(parts)
        sketch = numbers[_MOMENTS * len(self.counts) :]
        return replace(whole, sketch=tuple(sketch), shard=self.shard) if sketch else whole


def summarise(
    tensor: Tensor, *, sketched: bool, weighted_by: Tensor | None = None
) -> PendingStats | None:
    """None for a tensor with no elements, or whose elements cannot be read.

    With `weighted_by`, which is dense and of the same shape, each element is first multiplied by
    the magnitude of the element at its position there.
    """
    values = norms.values_of(tensor)
    if values is None or values.is_quantized or not tensor.numel():
        return None
    try:
        with compat.no_dispatch(), compat.no_autocast():
            return _summarise(tensor, values, norms.values_of(weighted_by), sketched=sketched)
    except RuntimeError as error:  # a dtype with no cast to float32, or no memory for a piece
        if compat.is_device_lost(error):
            raise
        return None


def elements_of(tensor: Tensor, *, sketched: bool) -> Elements | None:
    """A few finite numbers on the CPU, which take less time to copy out than to reduce in torch."""
    is_small = type(tensor) is Tensor and tensor.is_cpu and 0 < tensor.numel() <= sketches.SKETCH
    if not (is_small and tensor.is_floating_point()) or compat.is_transformed(tensor):
        return None
    try:
        with compat.no_dispatch(), compat.no_autograd():
            numbers = tuple((tensor if tensor.dim() == 1 else tensor.reshape(-1)).tolist())
    except RuntimeError:  # it is sparse or nested
        return None
    return Elements(numbers, sketched) if math.hypot(*numbers) < _SAFE_TO_ADD else None


def _summarise(
    tensor: Tensor, values: Tensor, weights: Tensor | None, *, sketched: bool
) -> PendingStats:
    part = shards.part_of(tensor, values) if sketched else None
    sketch = sketches.Sketch(part.size if part else values.numel(), values) if sketched else None
    if not (sketched or values.is_contiguous()):  # any order will do, and this needs fewer copies
        values = values.permute(sorted(range(values.dim()), key=values.stride, reverse=True))
    counts: list[int] = []
    numbers: list[DeferredScalar] = []
    factors, start = None if weights is None else pieces(weights), 0
    for each in pieces(values) if values.numel() else ():
        piece = each * next(factors).abs() if factors else each
        real = piece.abs() if piece.is_complex() else piece
        moments = _plain_moments(real) if real.is_cpu else None
        if moments is None:
            moments, piece = _moments(real), piece.nan_to_num(0.0, 0.0, 0.0)
        counts.append(len(piece))
        numbers += moments
        if sketch:
            sketch.add(piece, part.positions(start, len(piece)) if part else start)
        start += len(piece)
    if sketch:
        sums = sketch.sums() * part.factor if part and part.factor != 1 else sketch.sums()
        numbers += sums.tolist() if sums.is_cpu else sums.clone().unbind()
    size = tensor.numel() if tensor.layout is not torch.strided else values.numel()
    return PendingStats(size, counts, numbers, part.shard if part else None)


def of_parts(tensor: Tensor, *, with_rows: bool) -> dict[str, Tensor]:
    """The `samples` and the `rows` of a tensor's `Stats`, as far as it has them."""
    values = norms.values_of(tensor) if tensor.dim() > 1 and tensor.is_floating_point() else None
    if values is None or not (shards.is_whole(tensor) and sketches.has_sums_for(values.shape)):
        return {}
    count, width = len(values), values.size(-1)
    with compat.no_dispatch(), compat.no_autocast():
        finite = (piece.nan_to_num(0.0, 0.0, 0.0) for piece in pieces(values))
        sums = [sketches.of_rows(piece, width) for piece in finite]
        rows = sums[0] if len(sums) == 1 else torch.cat(sums)
        parts = {"samples": sketches.of_samples(rows, count, values.numel() // count)}
        if with_rows and count < len(rows) <= sketches.MAX_ROWS and width > 1:
            parts["rows"] = sketches.trimmed(rows, width)
        elif with_rows and count == len(rows) and values.dim() > 2:
            parts["rows"] = parts["samples"]
    return parts


def pieces(values: Tensor) -> Iterator[Tensor]:
    """The elements in order, as flat tensors in at least single precision.

    Only one piece at a time is copied, even of a transposed or an expanded tensor.
    """
    if values.numel() <= _PIECE:
        flat = values.reshape(-1)
        if flat.is_complex():
            yield flat.resolve_conj().to(torch.promote_types(flat.dtype, torch.complex64))
        else:
            yield (flat if flat.dtype is torch.float64 else flat.float()).contiguous()
        return
    count = _PIECE // (values.numel() // len(values))
    for start in range(0, len(values), count or 1):
        yield from pieces(values[start : start + count] if count else values[start])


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


def _chunk_stats(
    size: int, moments: Sequence[float], sketch: tuple[float, ...] = (), shard: Shard | None = None
) -> Stats:
    finite, nonzero, low, high, mean, deviation, scale, total = moments
    if not finite:
        return Stats(total, total, total, math.nan, abs(total), 0.0, 1.0, size, sketch, shard=shard)
    mean, deviation = mean * scale, deviation * scale
    std, norm = deviation / math.sqrt(max(finite - 1, 1)), math.hypot(deviation, mean * finite**0.5)
    shares = 1 - nonzero / size, 1 - finite / size
    return Stats(low, high, mean, std, norm, *shares, size, sketch, shard=shard)
