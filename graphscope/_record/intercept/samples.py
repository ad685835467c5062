"""A bounded sample of a weight's elements, so that the model is never copied."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from graphscope._record.intercept.norms import values_of

SIZE = 1024  # elements


def spread(tensor: Tensor) -> Tensor | None:
    """A view of evenly spaced elements; of all, if there are few. Call it under `no_dispatch`."""
    values = values_of(tensor)
    if values is None or not values.numel():
        return None
    if values.numel() <= SIZE:
        return values
    if not values.is_contiguous():
        order = sorted(range(values.dim()), key=values.stride, reverse=True)
        values = values.permute(order)
        if not values.is_contiguous():
            return values[(slice(4),) * (values.dim() - 1)][..., :SIZE]
    count, stride = _spacing(values.numel())
    return values.as_strided((count,), (stride,))


@functools.lru_cache(maxsize=1024)
def _spacing(elements: int) -> tuple[int, int]:
    """A stride that shares no factor with any axis, or it would stay in a few columns."""
    stride = -(-elements // SIZE)
    while math.gcd(stride, elements) > 1:
        stride += 1
    return (elements - 1) // stride + 1, stride


def copies(views: Sequence[Tensor]) -> list[Tensor]:
    """Each of these, flattened. Those of one device and type take one launch together."""
    groups: defaultdict[object, list[int]] = defaultdict(list)
    for position, view in enumerate(views):
        groups[view.device, view.dtype].append(position)
    flat = [view if view.dim() == 1 else view.reshape(-1) for view in views]
    for positions in groups.values():
        parts = [flat[position] for position in positions]
        pieces = torch.cat(parts).split_with_sizes([part.numel() for part in parts])
        for position, piece in zip(positions, pieces, strict=True):
            flat[position] = piece
    return flat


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


def row(tensor: Tensor, index: Tensor) -> Tensor | None:
    values = values_of(tensor)
    return None if values is None or not values.numel() else values.index_select(0, index)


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
