"""Finding all that the program holds, and a name for each that is the same in every run."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import numbers
import os
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType, FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from graphscope._facts.places import is_installed
from graphscope._fix.measurements import TensorSketch, Variables
from graphscope._record.intercept import compat, summaries
from graphscope._record.intercept.frames import stack

_MAX_VALUES = 20_000
_MAX_ITEMS = 200  # of one container: the first half, and the last
_MAX_ELEMENTS = 2**27  # of a tensor that is not trained
_NOT_OWN = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[2]) + os.sep)


class Inventory:
    """One walk from the program's variables. The measurer takes one before each backward."""

    def __init__(self, frame: FrameType | None) -> None:
        self.variables = Variables()
        self.leaves: dict[str, Tensor] = {}
        self.listed: dict[str, Tensor] = {}  # the items of lists that have a graph
        self._leaves: dict[int, tuple[int, str, Tensor]] = {}
        self._seen: dict[int, object] = {}
        self._walk(_variables(frame))
        for _, name, leaf in self._leaves.values():
            self.leaves[name] = leaf
            self._read(name, leaf)
        self.variables.leaves = set(self.leaves)

    def _walk(self, roots: Iterator[tuple[str, object]]) -> None:
        queue: deque[tuple[str, Any, object]] = deque((name, value, None) for name, value in roots)
        while queue:
            name, value, owner = queue.popleft()
            if isinstance(value, Tensor) and value.requires_grad and value.grad_fn is None:
                # A loop's variable, or a place in an optimizer, may mean another one next time.
                rank = 0 if isinstance(owner, nn.Module) else 1 + isinstance(owner, Optimizer)
                if id(value) not in self._leaves or rank < self._leaves[id(value)][0]:
                    self._leaves[id(value)] = rank, name, value
            elif isinstance(value, Tensor | numbers.Real) or type(value).__name__ == "ndarray":
                self._read(name, value)
                if isinstance(owner, list | deque) and getattr(value, "grad_fn", None):
                    self.listed[name] = value
            elif id(value) not in self._seen:
                self._seen[id(value)] = value
                queue += ((f"{name}.{key}", part, value) for key, part in self._parts(name, value))

    def _parts(self, name: str, value: Any) -> list[tuple[object, object]]:
        """A list and the ModuleList that replaces it name their parts alike."""
        if isinstance(value, nn.Module):
            owned = compat.own_parameters(value) | compat.own_buffers(value)
            plain = dict(compat.plain_attributes(value))
            plain.pop("inplace", None)  # an edit may turn that off
            return list((owned | compat.own_modules(value) | plain).items())
        if isinstance(value, Optimizer):
            groups = getattr(value, "param_groups", ())  # a wrapper may have none of its own
            return list(enumerate(leaf for group in groups for leaf in group["params"]))
        if isinstance(value, list | tuple | deque | dict):
            self.variables.values[f"len({name})"] = TensorSketch(1, (len(value),), precision=0)
            return self._items(value)
        if isinstance(value, FunctionType) and is_own_file(value.__code__.co_filename):
            return _closure(value)
        if isinstance(value, type):
            return list(vars(value).items()) if _is_own_class(value) else []
        if isinstance(value, Namespace | SimpleNamespace) or _is_own_class(type(value)):
            return list(getattr(value, "__dict__", {}).items())
        return []

    def _items(self, container: Any) -> list[tuple[object, object]]:
        keys = container if isinstance(container, dict) else range(len(container))
        values = container.values() if isinstance(container, dict) else container
        items: list[tuple[object, object]] = [
            (key if isinstance(key, str) else index, value)
            for index, (key, value) in enumerate(zip(keys, values, strict=False))
            if min(index, len(container) - 1 - index) < _MAX_ITEMS // 2
            or isinstance(value, nn.Parameter | nn.Module)
        ]
        self.variables.complete &= len(items) == len(container)
        return items

    def _read(self, name: str, value: Any) -> None:
        try:
            if isinstance(value, numbers.Real):
                finite = math.isfinite(value)
                precision = 0 if isinstance(value, numbers.Integral) else 1e-5
                sketch = TensorSketch(
                    1, (float(value) if finite else 0,), int(not finite), precision
                )
            elif name in self.leaves or self._has_room(value):
                tensor = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
                sketch = sketch_of(tensor)
            else:
                self.variables.complete = False
                return
        except (RuntimeError, TypeError, ValueError, OverflowError):  # lazy, quantized, text, ...
            self.variables.complete = False
        else:
            self.variables.values[name] = sketch

    def _has_room(self, array: Any) -> bool:
        return len(self.variables.values) < _MAX_VALUES and math.prod(array.shape) <= _MAX_ELEMENTS


def _variables(frame: FrameType | None) -> Iterator[tuple[str, object]]:
    """Those of the program's own files; and a library's models, which may have no other name."""
    frames = list(stack(frame))
    modules = itertools.chain(
        (each.f_globals for each in frames),  # `-m` runs outside of sys.modules
        (vars(module) for module in list(sys.modules.values()) if type(module) is type(sys)),
    )
    own = {id(each): each for each in modules if is_own_file(each.get("__file__"))}
    for namespace in own.values():
        module = namespace.get("__name__")
        yield from _named("" if module == "__main__" else f"{module}.", namespace)
    for each in reversed(frames):
        if each.f_locals is not each.f_globals:
            for name, value in _named(f"{each.f_code.co_qualname}: ", each.f_locals):
                if id(each.f_globals) in own or isinstance(value, nn.Module | Optimizer):
                    yield name, value


def _named(prefix: str, namespace: Mapping[str, object]) -> list[tuple[str, object]]:
    return [(prefix + name, v) for name, v in namespace.items() if not name.startswith("__")]


def _closure(function: FunctionType) -> list[tuple[object, object]]:
    held: list[tuple[object, object]] = []
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            held.append((name, cell.cell_contents))
    return held


def _is_own_class(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    return cls.__module__ == "__main__" or is_own_file(
        getattr(module, "__dict__", {}).get("__file__")
    )


@functools.cache
def is_own_file(file: object) -> bool:
    if not isinstance(file, str) or not os.path.isabs(file) or file.startswith(_NOT_OWN):
        return False
    return not is_installed(file)


def sketch_of(tensor: Tensor) -> TensorSketch:
    dense = tensor.detach().to_dense()
    real = torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
    precision = max(1e-5, 2 * torch.finfo(real.dtype).eps) if real.is_floating_point() else 0
    stats = summaries.stats_now(real.as_subclass(Tensor))
    if stats is None:
        return TensorSketch(real.numel(), (), 0, precision)
    return TensorSketch(stats.size, stats.sketch, stats.size - stats.finite, precision)
