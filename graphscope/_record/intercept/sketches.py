"""Sums of a tensor's elements with fixed random weights, by which two runs are compared.

Saved reports hold these sums, so the weights must never change. Call all of this under
`no_dispatch`. It multiplies matrices only by vectors, because a GPU never does that in TF32.
"""

from __future__ import annotations

import functools
import math
import random

import torch
from torch import Tensor

from graphscope._facts.stats import ROW_SUMS, row_sums

SKETCH = 16  # sums. A tensor with no more elements is its own sketch.
MAX_ROWS = 256  # A tensor with more rows gets no sums for each of them.
_COLUMNS, _ROWS = 1021, 1024  # a prime, so that no axis of a tensor lines up with them
_MAX_WIDTH = 2**20


class Sketch:
    """Adds up the sketch of one tensor from pieces of it.

    The elements are laid out in a table with `_COLUMNS` columns. An element's weight is its row's
    times its column's, so one pass over the elements is enough for all the sums.
    """

    def __init__(self, size: int, like: Tensor) -> None:
        self._size = size * (2 if like.is_complex() else 1)
        self._device = like.device
        self._columns: Tensor | None = None

    def add(self, piece: Tensor, at: int | Tensor) -> None:
        """`at` is the position of the first element in the whole tensor, or that of each."""
        if piece.is_complex():  # the real and the imaginary part are elements side by side
            piece = torch.view_as_real(piece).reshape(-1)
            at = 2 * at if isinstance(at, int) else torch.stack([2 * at, 2 * at + 1], 1).view(-1)
        if isinstance(at, int):
            columns = self._of_run(piece, at)
        else:
            weighted = piece if self._size < _COLUMNS else piece * _by_row(at // _COLUMNS, piece)
            columns = piece.new_zeros(min(self._size, _COLUMNS))
            columns.index_add_(0, at % _COLUMNS, weighted)
        self._columns = columns if self._columns is None else self._columns + columns

    def _of_run(self, piece: Tensor, start: int) -> Tensor:
        if self._size < _COLUMNS:
            return piece
        first, ahead = divmod(start, _COLUMNS)
        rows = -(-(ahead + len(piece)) // _COLUMNS)
        table = torch.constant_pad_nd(piece, (ahead, rows * _COLUMNS - ahead - len(piece)))
        if first + rows <= _ROWS:
            by_row = _weights(piece.device, piece.dtype)[0][first : first + rows]
        else:
            by_row = _by_row(torch.arange(first, first + rows, device=piece.device), piece)
        return table.view(rows, _COLUMNS).t().mv(by_row)

    def sums(self) -> Tensor:
        columns = self._columns
        if columns is None:  # an empty shard, or a sparse tensor that is all zeros
            return torch.zeros(min(self._size, SKETCH), device=self._device, dtype=torch.float32)
        if self._size <= SKETCH:
            return columns
        return _weights(columns.device, columns.dtype)[1][:, : len(columns)].mv(columns)


def of_rows(piece: Tensor, width: int) -> Tensor:
    """`ROW_SUMS` sums for each run of `width` elements of a flat tensor."""
    rows = piece.view(-1, width)
    return torch.stack([rows.mv(each) for each in _of_width(width, piece.device, piece.dtype)], 1)


def of_samples(rows: Tensor, count: int, width: int) -> Tensor:
    """The sums of `count` equal shares of the rows, each share with `width` elements."""
    if len(rows) > count:
        weights = _of_width(len(rows) // count, rows.device, rows.dtype)[0] * math.sqrt(ROW_SUMS)
        rows = (rows.view(count, -1, ROW_SUMS) * weights[:, None]).sum(1)
    return trimmed(rows, width)


def trimmed(sums: Tensor, width: int) -> Tensor:
    """As a flat tensor, with only as many sums for each row as its width allows."""
    kept = row_sums(width)
    return (sums if kept == ROW_SUMS else sums[:, :kept] * math.sqrt(ROW_SUMS / kept)).reshape(-1)


def has_sums_for(shape: torch.Size) -> bool:
    """Whether a tensor of this shape has few enough samples, and ones that are not too large."""
    if len(shape) < 2 or not 0 < shape[0] <= MAX_ROWS:
        return False
    return shape[1:].numel() > 1 and max(shape[-1], shape[1:-1].numel()) <= _MAX_WIDTH


def _of_width(width: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    if width <= _COLUMNS:
        return _narrow(width, device, dtype)
    by_row, by_column = _weights(device, dtype)
    table = by_row[: -(-width // _COLUMNS), None] * by_column[:ROW_SUMS, None, :]
    return (table.view(ROW_SUMS, -1)[:, :width] * math.sqrt(SKETCH / ROW_SUMS)).unbind()


@functools.cache
def _narrow(width: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, ...]:
    with torch.inference_mode(False):
        by_column = _weights(device, dtype)[1]
        return (by_column[:ROW_SUMS, :width] * math.sqrt(SKETCH / ROW_SUMS)).unbind()


def _by_row(rows: Tensor, like: Tensor) -> Tensor:
    """The weights of these rows. Each further block of rows has them shifted by one."""
    return _weights(like.device, like.dtype)[0][rows // _ROWS % _ROWS + rows % _ROWS]


@functools.cache
def _weights(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Python's generator gives the same on every machine, and torch's own is left where it is."""
    draw = random.Random(0).random

    def table(count: int) -> Tensor:
        # Of unequal sizes, or two elements could trade places unnoticed.
        numbers = [math.copysign(0.46 + draw(), draw() - 0.5) for _ in range(count)]
        return torch.tensor(numbers, dtype=dtype, device="cpu").to(device)

    with torch.inference_mode(False):
        return table(2 * _ROWS), table(SKETCH * _COLUMNS).view(SKETCH, -1) / math.sqrt(SKETCH)
