"""A checksum of all of a tensor's elements, taken on its own device and with no copy of it."""

from __future__ import annotations

import functools
import random
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphscope._record.intercept import compat, norms
from graphscope._record.intercept.norms import DeferredScalar

_COLUMNS = 4096
# Of words in one chunk, which is widened to 64 bits. The CPU's should stay in its cache, while a
# device's should be worth its launches.
_ROWS_ON_CPU, _ROWS_ON_DEVICE = 16, 1024
_WORDS = {1: torch.int8, 2: torch.int16}


class PendingChecksum(NamedTuple):
    """Its numbers may still be on their device. Each has 24 bits, which a float32 holds exactly."""

    layout: str
    numbers: Sequence[DeferredScalar]

    def text(self, numbers: Sequence[float | None]) -> str:
        return self.layout + "".join(f"{int(number or 0):06x}" for number in numbers)


def checksum(tensor: Tensor) -> PendingChecksum | None:
    """The sum of its words, each times an odd random number for its position, modulo 2**64.

    A plain sum would stay the same for elements that change places, or whose changes cancel. This
    one misses a change about once in four billion times.
    """
    values = norms.values_of(tensor)
    if values is None or values.is_quantized:
        return None
    with compat.no_dispatch():
        flat = values.resolve_conj().resolve_neg().contiguous().view(-1)
        words = flat.view(_WORDS.get(flat.element_size(), torch.int32))
        by_column, by_row = _factors(words.device)
        whole, rest = divmod(len(words), _COLUMNS)
        total = (words[whole * _COLUMNS :] * by_column[:rest]).sum()
        if whole:
            rows = words[: whole * _COLUMNS].view(whole, _COLUMNS)
            chunks = rows.split(_ROWS_ON_CPU if words.is_cpu else _ROWS_ON_DEVICE)
            # With a new tensor for each chunk, the C heap would grow by the whole tensor's size.
            wide, sums = by_column.new_empty(chunks[0].shape), by_column.new_empty(whole)
            for chunk, into in zip(chunks, sums.split(len(chunks[0])), strict=True):
                torch.sum(wide[: len(chunk)].copy_(chunk).mul_(by_column), 1, out=into)
            turn, position = _positions(whole, words.device)
            total = total + (sums * by_row[position] * (2 * turn + 1)).sum()
        bits = int(total) if total.is_cpu else total
        parts = [bits >> shift & 0xFFFFFF for shift in (40, 16)]
        numbers = [each.float() if isinstance(each, Tensor) else float(each) for each in parts]
    return PendingChecksum(f"{str(tensor.dtype)[6:]}{list(tensor.shape)}", numbers)


def _positions(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """There is a factor for each of 4,096 rows, and each further turn through them scales it."""
    rows = torch.arange(count, device=device)
    return rows // _COLUMNS, rows % _COLUMNS


@functools.cache
def _factors(device: torch.device) -> Sequence[Tensor]:
    """Python's generator gives the same on every rank, and torch's own is left where it is."""
    draw = random.Random(0).getrandbits
    numbers = [(draw(64) | 1) - 2**63 for _ in range(2 * _COLUMNS)]
    with torch.inference_mode(False):
        return torch.tensor(numbers, device="cpu").to(device).chunk(2)
