"""Looking at tensors without disturbing them, and without keeping them alive."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from graphscope._facts.flow import Shape
from graphscope._record.intercept import compat

_SHORT = 64
_SCALARS = frozenset({int, float, bool, type(None)})
_SEQUENCES = (list, tuple)


def gather(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among some arguments, lists of them included."""
    found = []
    for value in values:
        kind = type(value)
        if kind is Tensor or (kind not in _SCALARS and isinstance(value, Tensor)):
            found.append(value)
        elif isinstance(value, _SEQUENCES) and (len(value) <= _SHORT or _has_tensors(value)):
            found += gather(value)
    return found


def _has_tensors(value: Any) -> bool:
    """Judge a long list by its first element, or a data set would be walked number by number."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, Tensor)


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return list(map(compat.version_of, tensors))
    except RuntimeError:
        return [0 if t.is_inference() else compat.version_of(t) for t in tensors]


def shape_of(tensor: Tensor) -> Shape:
    try:
        shape = tensor.shape
    except RuntimeError:  # nested
        return ()
    if type(tensor) is Tensor:
        return shape
    return tuple(size if type(size) is int else -1 for size in shape)  # jagged, or symbolic


def is_true_leaf(tensor: Tensor) -> bool:
    """For a tensor with no node: a view made under no_grad says it requires grad, and gets none."""
    if not tensor.requires_grad:
        return False
    base = compat.base_of(tensor)
    return base is None or not base.requires_grad


@functools.cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_plain(tensor: Tensor) -> bool:
    """An ordinary dense tensor, on which any operation is local and means what it says."""
    dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    return type(tensor) in (Tensor, nn.Parameter) and dense


# Weak references that keep a table up to date.
#
# Their callbacks run no Python code. A signal handler can run inside any that does, and Python
# discards what a callback raises: the program would lose a Ctrl-C.

T = TypeVar("T")


def drop_on_death(thing: T, table: dict[int, Any], key: int) -> weakref.ref[T]:
    return weakref.ref(thing, functools.partial(table.pop, key))


def add_on_death(thing: T, table: dict[int, object], key: int) -> weakref.ref[T]:
    return weakref.ref(thing, functools.partial(table.__setitem__, key))
