"""Where the elements that a sparse tensor or a DTensor stores lie in the whole tensor.

Sketches are linear. So a part that is sketched at these positions needs no collective: the ranks'
sketches are added up when the runs are compared. Call all of this under `no_dispatch`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphscope._facts.stats import Shard


class Part(NamedTuple):
    """The stored elements of a tensor that has others too."""

    size: int  # of the whole
    positions: Callable[[int, int], Tensor]  # of `count` stored elements, from `start` on
    shard: Shard | None = None
    factor: float = 1.0  # by which this part goes into the whole


def is_whole(tensor: Tensor) -> bool:
    """Whether this process holds all the elements, in order."""
    placements = getattr(tensor, "placements", ())
    return tensor.layout is torch.strided and all(each.is_replicate() for each in placements)


def part_of(tensor: Tensor, values: Tensor) -> Part | None:
    """None if `values` are the whole tensor. Raises `RuntimeError` for an unknown placement."""
    if is_whole(tensor):
        return None
    return _of_dtensor(tensor, values) if tensor.layout is torch.strided else _of_sparse(tensor)


def _of_sparse(tensor: Tensor) -> Part:
    stored = tensor.detach()
    if stored.layout in (torch.sparse_bsr, torch.sparse_bsc, torch.sparse_csc):
        raise RuntimeError("its values are not stored in the order of their positions")
    indices = (stored if stored.is_sparse else stored.to_sparse_coo()).coalesce().indices()
    first = torch.zeros_like(indices[0])
    for index, size in zip(indices, tensor.shape, strict=False):
        first = first * size + index
    width = math.prod(tensor.shape[len(indices) :])

    def positions(start: int, count: int) -> Tensor:
        at = torch.arange(start, start + count, device=first.device)
        return first[at // width] * width + at % width

    return Part(tensor.numel(), positions)


def _of_dtensor(tensor: Any, values: Tensor) -> Part:
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        raise RuntimeError("this rank is not in its mesh")
    held = [torch.arange(size, device=values.device) for size in tensor.shape]  # along each axis
    group: list[int | slice] = []
    factor = 1.0
    for placement, count, index in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        group.append(index if placement.is_replicate() else slice(None))
        if placement.is_partial():
            if placement.reduce_op not in ("sum", "avg") or type(placement).__name__ != "Partial":
                raise RuntimeError("its parts do not add up")
            factor /= count if placement.reduce_op == "avg" else 1
        elif not placement.is_replicate():
            # Under FSDP2 with tensor parallelism, a rank has a chunk of each of several blocks.
            blocks = held[placement.dim].chunk(getattr(placement, "split_factor", 1))
            held[placement.dim] = torch.cat([_chunk(each, count, index) for each in blocks])
    if tuple(map(len, held)) != values.shape:
        raise RuntimeError("its shard is not where its placements say")
    ranks = tuple(mesh.mesh[tuple(group)].flatten().tolist())
    shard = Shard(tensor.numel(), ranks, any(each.is_partial() for each in tensor.placements))
    shape, device = tensor.shape, values.device

    def positions(start: int, count: int) -> Tensor:
        return _positions(torch.arange(start, start + count, device=device), held, shape)

    return Part(tensor.numel(), positions, shard, factor)


def _chunk(indices: Tensor, count: int, index: int) -> Tensor:
    size = -(-len(indices) // count)
    return indices[index * size : (index + 1) * size]


def _positions(local: Tensor, held: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    positions, stride = torch.zeros_like(local), 1
    for indices, size in zip(reversed(held), reversed(shape), strict=True):
        positions += indices[local % len(indices)] * stride
        local, stride = local // len(indices), stride * size
    return positions
