"""Reducing a tensor to a few numbers that two processes can compare."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from graphscope._fix.measurements import Reading

_WIDTH = 32
_CHUNK = 2**20


def read(tensor: Tensor) -> Reading:
    """Any change of the elements, a swap too, moves the sketch by about the change's own norm."""
    flat = tensor.detach().to_dense()
    flat = (torch.view_as_real(flat.resolve_conj()) if flat.is_complex() else flat).reshape(-1)
    precision = max(1e-5, 2 * torch.finfo(flat.dtype).eps) if flat.is_floating_point() else 0
    if len(flat) <= _WIDTH:
        exact = flat.cpu().double()
        values = exact.nan_to_num(0, 0, 0).tolist()
        return Reading(len(flat), tuple(values), int((~exact.isfinite()).sum()), precision)
    sums, non_finite = [], []
    for chunk in flat.split(_CHUNK):
        signed = chunk.float() * _signs(flat.device)[: len(chunk)]
        non_finite.append((~signed.isfinite()).sum())
        padded = torch.nn.functional.pad(signed.nan_to_num(0, 0, 0), (0, -len(chunk) % _WIDTH))
        sums.append(padded.view(-1, _WIDTH).sum(0))
    sketch = torch.stack(sums).cpu().double().sum(0).nan_to_num(0).tolist()
    return Reading(len(flat), tuple(sketch), int(torch.stack(non_finite).sum()), precision)


@functools.cache
def _signs(device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)  # the program's own must not advance
    bits = torch.randint(2, (_CHUNK,), generator=generator, device="cpu", dtype=torch.int8)
    return (2 * bits - 1).to(device)
