"""Measuring tensors with no copy of them, and without waiting for a device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from graphscope._record.intercept import compat


class Norm(NamedTuple):
    """A norm that is still on its device. Squares overflow and vanish, so its maximum comes too."""

    euclidean: Tensor
    largest: Tensor


# A number; or one that stays on its device until `resolve`; or None for what cannot be measured.
Reading: TypeAlias = float | Tensor | Norm | None

_PLAIN = (Tensor, torch.nn.Parameter)


def values_of(tensor: Tensor | None) -> Tensor | None:
    """The plain, dense tensor that holds these values. None if looking would run other code."""
    if tensor is None:
        return None
    if type(tensor) not in _PLAIN:
        tensor = compat.local_shard(tensor)
    if type(tensor) not in _PLAIN or tensor.is_meta or compat.is_transformed(tensor):
        return None
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return None  # a CUDA graph allows no reading back
    if tensor.requires_grad or tensor.layout is not torch.strided:
        with compat.no_dispatch():
            tensor = tensor.detach()
            if tensor.layout is not torch.strided:
                return compat.sparse_values(tensor)
    return None if tensor.is_nested else tensor


def norm(tensor: Tensor | None) -> Reading:
    """The 2-norm: zero only for all zeros, and not finite only if an element is not."""
    return norms([tensor])[0]


def norms(tensors: Sequence[Tensor | None]) -> list[Reading]:
    """The norm of each, with two launches for each device."""
    readings: list[Reading] = [None] * len(tensors)
    waiting: dict[torch.device, dict[int, Tensor]] = {}
    with compat.no_dispatch():
        for position, tensor in enumerate(tensors):
            values = values_of(tensor)
            if values is None or not (values.is_floating_point() or values.is_complex()):
                continue
            if not values.numel():
                readings[position] = 0.0
            elif values.is_cpu:
                readings[position] = _norm_on_cpu(values)
            else:
                waiting.setdefault(values.device, {})[position] = values
        for group in waiting.values():
            try:
                pairs = [compat.foreach_norm(list(group.values()), p) for p in (2, math.inf)]
            except RuntimeError:  # out of memory, or a type that has no norm
                continue
            for position, euclidean, largest in zip(group, *pairs, strict=True):
                readings[position] = Norm(euclidean, largest)
    return readings


def _norm_on_cpu(values: Tensor) -> float | None:
    try:
        if values.dtype.itemsize < 4:  # for these, the CPU's norm takes a float32 copy of it all
            return math.hypot(*(_norm_on_cpu(part.float()) or 0 for part in _parts(values)))
        quick: float = torch.linalg.vector_norm(values).item()
        if 0 < quick < math.inf or math.isnan(quick):
            return quick
        return float(torch.linalg.vector_norm(values, math.inf))
    except RuntimeError:
        return None


def _parts(values: Tensor, most: int = 2**20) -> list[Tensor]:
    if values.numel() <= most:
        return [values]
    longest = max(range(values.dim()), key=values.size)
    return list(values.chunk(values.numel() // most + 1, longest))


def number(tensor: Tensor) -> Reading:
    """The value of a tensor with one real element, as it is now."""
    values = values_of(tensor)
    if values is None or values.numel() != 1 or values.is_complex():
        return None
    with compat.no_dispatch():
        return float(values) if values.is_cpu else values.reshape(()).clone()


def is_waiting(reading: Reading) -> bool:
    return isinstance(reading, Tensor | Norm)


def resolve(readings: Sequence[Reading]) -> list[float | None]:
    """Turn readings into numbers, with one transfer for each device."""
    waiting: dict[torch.device, list[Tensor]] = {}
    for reading in readings:
        if isinstance(reading, Tensor | Norm):
            parts = reading if isinstance(reading, Norm) else (reading,)
            waiting.setdefault(parts[0].device, []).extend(parts)
    if not waiting:
        return list(readings)  # type: ignore[arg-type]
    with compat.no_dispatch():
        arrived = {device: iter(torch.stack(parts).tolist()) for device, parts in waiting.items()}

    def arrival(reading: Reading) -> float | None:
        if isinstance(reading, Norm):
            numbers = arrived[reading.largest.device]
            euclidean, largest = next(numbers), next(numbers)
            return float(
                euclidean if 0 < euclidean < math.inf or math.isnan(euclidean) else largest
            )
        return float(next(arrived[reading.device])) if isinstance(reading, Tensor) else reading

    return list(map(arrival, readings))


def badness(size: Reading) -> int:
    """0 for a finite or unknown number, 1 for an infinity, 2 for NaN."""
    if not isinstance(size, float):
        return 0
    return 2 if math.isnan(size) else int(math.isinf(size))
