"""Measuring tensors with no copy of them, and without waiting for a device."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from graphscope._record.intercept import compat


class Norm(NamedTuple):
    """A norm that is still on its device. Squares overflow and vanish, so its maximum comes too."""

    euclidean: Tensor
    largest: Tensor


# A number; or one that stays on its device until `resolve`; or None for what cannot be measured.
DeferredScalar: TypeAlias = float | Tensor | Norm | None

_PLAIN = (Tensor, torch.nn.Parameter)
_ARRIVED = frozenset({float, int, bool, type(None)})
_is_on_cpu = operator.attrgetter("is_cpu")
_traits = operator.attrgetter("is_cpu", "layout", "is_nested", "requires_grad")


def is_capturing(tensor: Tensor | None) -> bool:
    """Whether this tensor's device is capturing a CUDA graph, which allows no reading back."""
    return tensor is not None and tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def values_of(tensor: Tensor | None) -> Tensor | None:
    """The plain, dense tensor that holds these values. None if looking would run other code."""
    if tensor is None:
        return None
    if type(tensor) not in _PLAIN:
        tensor = compat.local_shard(tensor)
    if type(tensor) not in _PLAIN or tensor.is_meta or compat.is_transformed(tensor):
        return None
    if is_capturing(tensor):
        return None
    if tensor.requires_grad or tensor.layout is not torch.strided:
        with compat.no_dispatch():
            tensor = tensor.detach()
            if tensor.layout is not torch.strided:
                return compat.sparse_values(tensor)
    # FSDP and DeepSpeed free a weight's memory between its uses, and reading it then would crash.
    is_freed = tensor.numel() and not (tensor.is_nested or tensor.untyped_storage().nbytes())
    return None if tensor.is_nested or is_freed else tensor


def norm(tensor: Tensor | None) -> DeferredScalar:
    """The 2-norm: zero only for all zeros, and not finite only if an element is not."""
    return norms([tensor])[0]


def norms(tensors: Sequence[Tensor | None], *, are_plain: bool = False) -> list[DeferredScalar]:
    """The norm of each, with two launches for each device and dtype.

    The caller may know that they `are_plain`: dense, off the graph, and of no subclass.
    """
    if tensors and (all(map(_is_on_cpu, tensors)) if are_plain else _are_simple(tensors)):
        try:
            with compat.no_dispatch():
                return _norms_on_cpu(tensors)  # type: ignore[arg-type]
        except RuntimeError:
            pass  # not all of them are floats
    readings: list[DeferredScalar] = [None] * len(tensors)
    groups: dict[tuple[torch.device, torch.dtype], dict[int, Tensor]] = {}
    with compat.no_dispatch():
        for position, tensor in enumerate(tensors):
            values = values_of(tensor)
            if values is None or not (values.is_floating_point() or values.is_complex()):
                continue
            if values.numel():
                groups.setdefault((values.device, values.dtype), {})[position] = values
            else:
                readings[position] = 0.0
        for (device, _), group in groups.items():
            try:
                measure = _norms_on_cpu if device.type == "cpu" else _norms_on_device
                found = measure(list(group.values()))
            except RuntimeError:  # out of memory, or a type that has no norm
                continue
            for position, reading in zip(group, found, strict=True):
                readings[position] = reading
    return readings


def _is_readable(tensor: Tensor) -> bool:
    """Whether `item` can be called on it as it is, as on nearly every loss on the CPU."""
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or compat.is_transformed(tensor))
    )


def _are_simple(tensors: Sequence[Any]) -> bool:
    """Whether all are readable and off the graph, as the gradients on the CPU nearly always are."""
    return (
        set(map(type, tensors)) == {Tensor}
        and set(map(_traits, tensors)) == {(True, torch.strided, False, False)}
        and not any(map(compat.is_transformed, tensors))
    )


def _norms_on_cpu(tensors: list[Tensor]) -> list[DeferredScalar]:
    sizes: list[DeferredScalar] = list(map(Tensor.item, compat.foreach_norm(tensors, 2)))
    if 0 in sizes or math.inf in sizes:
        pairs = zip(tensors, sizes, strict=True)
        return [_wide_norm(each) if size in (0, math.inf) else size for each, size in pairs]
    return sizes


def _wide_norm(tensor: Tensor) -> float:
    """For squares that overflow or vanish in their dtype. Chunks keep the float64 copy small."""
    largest: float = compat.foreach_norm([tensor], math.inf)[0].item()
    if not 0 < largest < math.inf or tensor.is_complex():
        return largest
    chunks = tensor.reshape(-1).split(2**16)
    return largest * math.hypot(*((chunk.double() / largest).norm().item() for chunk in chunks))


def _norms_on_device(tensors: list[Tensor]) -> Sequence[DeferredScalar]:
    # CUDA widens each element as it reads it. Elsewhere that would copy the whole tensor.
    wide = torch.float32 if tensors[0].is_cuda and tensors[0].dtype.itemsize == 2 else None
    return list(map(Norm, *(compat.foreach_norm(tensors, p, dtype=wide) for p in (2, math.inf))))


def extremes(tensor: Tensor) -> Sequence[DeferredScalar]:
    """The smallest and the largest element, or nothing."""
    values = values_of(tensor)
    if values is None or not values.numel() or not values.is_floating_point():
        return ()
    with compat.no_dispatch():
        low, high = (
            torch.aminmax(values) if values.is_contiguous() else (values.amin(), values.amax())
        )
        return (low.item(), high.item()) if low.is_cpu else (low, high)


def number(tensor: Tensor) -> DeferredScalar:
    """The value of a tensor with one real element, as it is now."""
    values = tensor if _is_readable(tensor) else values_of(tensor)
    if values is None or values.numel() != 1 or values.is_complex():
        return None
    with compat.no_dispatch():
        return float(values.item()) if values.is_cpu else values.reshape(()).clone()


def is_waiting(reading: DeferredScalar) -> bool:
    return type(reading) is not float and isinstance(reading, (Tensor, Norm))


def any_waiting(readings: Sequence[DeferredScalar]) -> bool:
    """Nearly all readings are plain numbers, which need no call each."""
    return not _ARRIVED.issuperset(map(type, readings)) and any(map(is_waiting, readings))


def resolve(readings: Sequence[DeferredScalar]) -> list[float | None]:
    """Turn readings into numbers, with one transfer for each device."""
    waiting: defaultdict[object, list[Tensor]] = defaultdict(list)
    for reading in readings:
        if type(reading) is not float and isinstance(reading, Tensor | Norm):
            for part in reading if isinstance(reading, Norm) else (reading,):
                waiting[part.device].append(part)
    if not waiting:
        return list(readings)  # type: ignore[arg-type]
    arrived: dict[int, float] = {}
    with compat.no_dispatch():
        for parts in waiting.values():
            # CUDA joins tensors in one launch only if they are of one dtype.
            parts.sort(key=lambda part: str(part.dtype))
            alike = itertools.groupby(parts, lambda part: part.dtype)
            stacks = [torch.stack(list(group)) for _, group in alike]
            numbers = (torch.cat(stacks) if len(stacks) > 1 else stacks[0]).tolist()
            arrived.update(zip(map(id, parts), numbers, strict=True))

    def arrival(reading: DeferredScalar) -> float | None:
        if isinstance(reading, Norm):
            euclidean, largest = (arrived[id(part)] for part in reading)
            return float(
                euclidean if 0 < euclidean < math.inf or math.isnan(euclidean) else largest
            )
        return float(arrived[id(reading)]) if isinstance(reading, Tensor) else reading

    return list(map(arrival, readings))


def badness(size: DeferredScalar) -> int:
    """0 for a finite or unknown number, 1 for an infinity, 2 for NaN."""
    if not isinstance(size, float):
        return 0
    return 2 if math.isnan(size) else int(math.isinf(size))
