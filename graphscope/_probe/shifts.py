"""Whether the targets are the inputs shifted, going by their values."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from graphscope._probe.notes import Note
from graphscope._probe.step import Output, Step

_MAX_ELEMENTS = 1 << 22
_MAX_OFFSET = 256
_BITS = 20  # of agreement, to rule out chance


class Shift(NamedTuple):
    """The target at position `t` is an entry's input at `t + offset`."""

    entry: Note
    axis: int  # of time, in the entry's data
    offset: int
    # By position and then by the other axes: each scored target's flat index, and -1 for the rest.
    places: Tensor
    start: int = 0  # the entry's own position, in a sequence that is joined from several


def find_shifts(step: Step, output: Output) -> list[Shift]:
    """Each way in which the targets repeat an entry's data."""
    scored = _scored(output)
    if scored is None or output.target is None:
        return []
    target = output.target.cpu().flatten()
    places = torch.arange(len(target)).masked_fill(~scored.cpu().flatten(), -1)
    found: list[Shift] = []
    entries = step.entries_of(output)
    for entry in entries:
        if (data := _comparable(entry, target)) is not None:
            for axis in range(data.dim()):
                ways = (_match(data, axis, target, each) for each in _layouts(data, axis, places))
                if match := next(filter(None, ways), None):
                    found.append(Shift(entry, axis, *match))
    return found or list(_joined(entries, target, places))


def _joined(entries: list[Note], target: Tensor, places: Tensor) -> Iterator[Shift]:
    """Rows of tokens that follow one another, such as a caption's and then a picture's.

    The targets may number each part's tokens from a base of its own. The last part is probed.
    """
    parts = [(each, _comparable(each, target)) for each in entries if each.op.name == "embedding"]
    ids = [data for _, data in parts if data is not None and data.dim() == 2]
    if len(ids) != len(parts) or len(ids) < 2 or len({len(each) for each in ids}) > 1:
        return
    start, last = sum(each.size(1) for each in ids[:-1]) - 1, ids[-1].t()
    if len(places) % last.size(1):
        return
    own = places.view(last.size(1), -1).t()[start:][: len(last) - 1]  # the last is no input
    tokens = last[: len(own)][own >= 0]
    is_telling = len(own) > 1 and len(tokens) * math.log2(len(tokens.unique()) or 1) >= _BITS
    if is_telling and len((target[own[own >= 0]] - tokens).unique()) == 1:
        yield Shift(parts[-1][0], 1, 0, own, start + 1)


def _scored(output: Output) -> Tensor | None:
    """Which targets count: not padding, nor a prompt, however they were left out."""
    target, counts = output.target, output.edge.gradient != 0
    if target is None or not 1 < target.numel() <= _MAX_ELEMENTS:
        return None
    if (axis := class_axis(output)) is not None:
        counts = counts.any(axis)
    return counts if counts.numel() == target.numel() else None


def class_axis(output: Output) -> int | None:
    assert output.target is not None
    shape, target = output.edge.gradient.shape, output.target.shape
    if len(shape) == len(target) + 1:
        return min(1, len(target))
    pairs = enumerate(zip(shape, target, strict=False))
    return next((axis for axis, (size, chosen) in pairs if size != chosen), None)


def _comparable(entry: Note, target: Tensor) -> Tensor | None:
    data = entry.data
    if data is None or data.numel() > _MAX_ELEMENTS or data.is_complex():
        return None
    data = data.cpu()
    if data.is_floating_point() == target.is_floating_point():
        return data
    is_one_hot = data.dim() > 1 and bool(((data != 0).sum(-1) == 1).all())
    return data.argmax(-1) if data.is_floating_point() and is_one_hot else None


def _layouts(data: Tensor, axis: int, places: Tensor) -> Iterator[Tensor]:
    """The targets as (time, the rest): in the data's order, and with its first two axes traded."""
    shape = [-1 if each == axis else size for each, size in enumerate(data.shape)]
    if data.shape[axis] < 3 or len(places) % -math.prod(shape):
        return
    yield _by_time(places.view(shape), axis)
    if data.dim() > 1:
        yield _by_time(places.view([shape[1], shape[0], *shape[2:]]).transpose(0, 1), axis)


def _by_time(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)


def _match(data: Tensor, axis: int, target: Tensor, places: Tensor) -> tuple[int, Tensor] | None:
    inputs, targets, scored = _by_time(data, axis), target[places], places >= 0
    for offset in range(min(len(inputs) - 1, _MAX_OFFSET)):
        shared = min(len(targets), len(inputs) - offset)
        if shared < 2 or 2 * shared < len(targets):
            break
        later, counts = inputs[offset : offset + shared], scored[:shared]
        if ((later != targets[:shared]) & counts).any():
            continue
        if not offset:
            break  # an autoencoder, which is meant to see what it returns
        telling = later[counts & (later != inputs[offset - 1 : offset - 1 + shared])]
        if len(telling) and len(telling) * math.log2(len(telling.unique())) >= _BITS:
            return offset, places[:shared]
    return None
