"""Reducing a tensor to a few numbers that two processes can compare."""

from __future__ import annotations

import torch
from torch import Tensor

from graphscope._fix.measurements import Reading
from graphscope._record.intercept import summaries


def read(tensor: Tensor) -> Reading:
    dense = tensor.detach().to_dense()
    real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    precision = max(1e-5, 2 * torch.finfo(real.dtype).eps) if real.is_floating_point() else 0
    stats = summaries.stats_now(real.as_subclass(Tensor))
    if stats is None:
        return Reading(real.numel(), (), 0, precision)
    return Reading(stats.size, stats.sketch, stats.size - stats.finite, precision)
