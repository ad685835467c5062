"""A bounded sample of a weight or a gradient that keeps its rows apart."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from graphscope._record.intercept import norms


def grid(tensor: Tensor | None, rows: int, columns: int, axis: int = 0) -> Tensor | None:
    """A copy of at most so many rows and columns, evenly spaced. Call it under `no_dispatch`.

    The rows lie along `axis`. Tensors of one shape give the same elements.
    """
    values = norms.values_of(tensor) if tensor is not None and not tensor.is_sparse else None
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
