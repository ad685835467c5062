"""A bounded sample of a weight's elements, so that the model is never copied."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from graphscope._record.intercept import compat
from graphscope._record.intercept.norms import is_capturing, values_of

SIZE = 1024  # elements


def spread(tensor: Tensor | None) -> Tensor | None:
    """Evenly spaced elements, or all if there are few. Call it under `no_dispatch`.

    Tensors of one shape give the same elements, whatever their strides. It is a view if it can be.
    """
    values = values_of(tensor) if tensor is not None and tensor.layout is torch.strided else None
    if values is None or not values.numel():
        return None
    size, stride = _layout(values.numel())
    if values.is_contiguous():
        return values.as_strided(size, stride)
    return values[_indices(values.shape, stride[0], values.device)]


def views_of(weights: Sequence[Tensor]) -> list[Tensor] | None:
    """The same for many weights at once. None unless all are ordinary, contiguous parameters."""
    if set(map(type, weights)) != {nn.Parameter} or is_capturing(weights[0]):
        return None
    with contextlib.suppress(RuntimeError), compat.no_autograd():  # as for freed memory
        sizes = list(map(Tensor.numel, weights))
        if all(sizes) and all(map(Tensor.is_contiguous, weights)):
            return list(map(Tensor.as_strided, weights, *zip(*map(_layout, sizes), strict=True)))
    return None


@functools.lru_cache(maxsize=1024)
def _layout(elements: int) -> tuple[tuple[int], tuple[int]]:
    """The size and stride of a sample, which shares no factor with any axis of the tensor.

    Any other stride would keep the sample in a few columns.
    """
    stride = -(-elements // SIZE)
    while math.gcd(stride, elements) > 1:
        stride += 1
    return ((elements - 1) // stride + 1,), (stride,)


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
    copied: dict[int, Tensor] = {}
    for group, positions in compat.by_device_and_dtype(views) if views else ():
        pieces = torch.cat(group).split_with_sizes(list(map(Tensor.numel, group)))
        copied.update(zip(positions, pieces, strict=True))
    return list(map(copied.__getitem__, range(len(views))))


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
    if not rest or values.is_complex():
        sizes = values.abs().reshape(len(values), -1).amax(1) if rest else values.abs()
    else:  # on the CPU, these two passes take a tenth of the time of an infinity norm
        sizes = torch.maximum(values.amax(rest), -values.amin(rest))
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
