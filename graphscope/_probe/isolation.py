"""Running a custom Function's code where it can change nothing.

Its code is the user's, and may count, log, cache, draw random numbers or talk to other ranks. So
what runs is a copy, whose globals, closure and `ctx` are copies too. Whatever cannot be copied is
left out, and code that then asks for it fails.
"""

from __future__ import annotations

import builtins
import contextlib
import dis
import enum
import inspect
import re
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable

from graphscope._record.intercept import compat

_MAX_ITEMS = 256
_LIBRARIES = ("torch", "numpy", "scipy", "math", "operator", "_operator", "itertools", "functools")
_IMMUTABLE = (
    *(int, float, complex, str, bytes, type(None), type(...), slice, range, enum.Enum),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format),
)
# The parts of those libraries that have state, or that reach outside the process.
_STATEFUL = re.compile(
    r"random|rvs|seed|rng|distributed|backends|^(set|use)_(?!materialize|grad_enabled)|^seterr"
    r"|^save(?!_for_|d_)|^tofile|^dump|^load|^ops$|^compile$|^jit$|^hub$|^__dict__|^__class__"
)
_BUILTINS: dict[str, Any] = {
    name: getattr(builtins, name)
    for name in (
        *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "filter", "float", "getattr"),
        *("hasattr", "int", "isinstance", "len", "list", "map", "max", "min", "pow", "range"),
        *("reversed", "round", "slice", "sorted", "str", "sum", "tuple", "zip"),
    )
} | {"print": lambda *args, **kwargs: None, "__import__": __import__}


class Unsafe(Exception):
    """Says why something cannot be run a second time."""


class FakeCtx(types.SimpleNamespace):
    """Stands in for the `ctx` of a Function."""

    def save_for_backward(self, *saved: Tensor | None) -> None:
        self.saved_tensors = self.saved_variables = saved

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self.non_differentiable = outputs

    def _ignore(self, *args: object) -> None:
        """Only autograd cares."""

    mark_dirty = save_for_forward = set_materialize_grads = _ignore


class Copier:
    """Copies values and functions for one isolated run. `convert` copies a tensor."""

    def __init__(self, convert: Callable[[Tensor], Tensor] = torch.clone) -> None:
        self._convert = convert
        self._copies: dict[int, tuple[object, Any]] = {}  # holding the original keeps its id

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value, self._copy(value)
        return self._copies[id(value)][1]

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, _IMMUTABLE):
            return value
        if kind in (Tensor, nn.Parameter):
            return self._convert(value.detach())
        if kind in (tuple, list, dict) and len(value) <= _MAX_ITEMS:
            if kind is dict:
                return {key: self(item) for key, item in value.items()}
            return kind(map(self, value))
        if kind.__module__ == "numpy" and hasattr(kind, "copy"):
            return value.copy()
        if _is_of_a_library(value):
            return value
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType and _is_function_class(value.__self__):
            return types.MethodType(self(value.__func__), self(value.__self__))
        if _is_function_class(value):
            return self._class(value)
        raise Unsafe(f"it uses a {kind.__name__}, which cannot be copied")

    def _function(self, original: Any) -> Any:
        function = inspect.unwrap(original)  # once_differentiable, custom_bwd and their like
        if not inspect.isfunction(function):
            raise Unsafe(f"it uses a {type(function).__name__}, which cannot be copied")
        names = names_in(function.__code__)
        if stateful := next(filter(_STATEFUL.search, sorted(names)), None):
            raise Unsafe(f"it uses `{stateful}`")
        if uses(function.__code__, "IMPORT_NAME"):
            raise Unsafe("it imports a module")
        scope: dict[str, Any] = {"__builtins__": _BUILTINS, "__name__": __name__}
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        copy = types.FunctionType(function.__code__, scope, closure=cells)
        self._copies[id(original)] = original, copy  # it may call itself
        scope |= self._some({n: function.__globals__[n] for n in names & set(function.__globals__)})
        for cell, theirs in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self(theirs.cell_contents)
        copy.__defaults__ = self(function.__defaults__)
        copy.__kwdefaults__ = self(function.__kwdefaults__)
        return copy

    def _class(self, function: type) -> types.SimpleNamespace:
        """A Function may keep settings, counters and helpers on its class."""
        copy = types.SimpleNamespace()
        self._copies[id(function)] = function, copy
        own = (name for name in vars(function) if not name.startswith("__"))
        vars(copy).update(self._some({name: getattr(function, name) for name in own}))
        return copy

    def _some(self, values: dict[str, Any]) -> dict[str, Any]:
        """Those that can be copied: the others may never be asked for."""
        copies = {}
        for name, value in values.items():
            try:
                copies[name] = self(value)
            except Unsafe:
                self._copies.pop(id(value), None)  # a function that was only half copied
        return copies

    def context(self, node: Any) -> FakeCtx:
        """The `ctx` of a node on the program's graph."""
        return FakeCtx(
            **self._some(vars(node)),
            saved_tensors=self(node.saved_tensors),
            needs_input_grad=node.needs_input_grad,
        )


def _is_function_class(value: object) -> bool:
    return inspect.isclass(value) and issubclass(value, torch.autograd.Function)


def _is_of_a_library(value: Any) -> bool:
    if inspect.ismodule(value):
        name = value.__name__
    elif inspect.isroutine(value) and not inspect.ismethod(value):
        if not inspect.ismodule(getattr(value, "__self__", None) or builtins):
            return False  # such as the `append` of one of the program's lists
        # A wrapper may call the user's code, as the backward that `custom_op` generates does.
        held = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
        if not all(isinstance(each, _IMMUTABLE) or _is_of_a_library(each) for each in held):
            return False
        name = f"{getattr(value, '__module__', '')}.{value.__name__}"
    else:
        return type(value).__name__ == "ufunc" or value is Tensor or value is Variable
    parts = name.split(".")
    return parts[0] in _LIBRARIES and not any(map(_STATEFUL.search, parts))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def names_in(code: types.CodeType) -> set[str]:
    """The globals and attributes that a function mentions."""
    return {name for each in _codes(code) for name in each.co_names}


def uses(code: types.CodeType, instruction: str) -> bool:
    return any(instruction in i.opname for each in _codes(code) for i in dis.get_instructions(each))


class _OnlyArithmetic(compat.DispatchMode):  # type: ignore[misc]
    """Refuses what copying cannot make harmless: random numbers, collectives, extensions."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unsafe("it draws random numbers")
        if func.namespace not in ("aten", "prim", "prims"):
            raise Unsafe(f"it calls {func}")
        return func(*args, **(kwargs or {}))


def on_this_thread() -> contextlib.AbstractContextManager[None]:
    """Keep any backward pass that the probe starts off the device's own backward thread.

    The probe holds the lock that graphscope's hooks take. If the device's thread were waiting for
    that lock in another thread's backward, a probe that waited for the device would never end.
    """
    return torch.autograd.set_multithreading_enabled(False)


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run copied code in here. Any failure of it comes out as `Unsafe`."""
    try:
        with (
            _OnlyArithmetic(),
            torch.no_grad(),
            on_this_thread(),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    except Unsafe:
        raise
    except (NameError, AttributeError) as error:
        raise Unsafe(f"it uses `{error.name}`, which cannot be copied") from None
    except Exception as error:
        raise Unsafe(f"a copy of it raised {type(error).__name__}") from None
