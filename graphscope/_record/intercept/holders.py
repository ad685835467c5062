"""Searching the program's objects for the tensors that they hold.

The search goes forward from the program's variables, so every tensor comes with a name that the
user can read, such as `trainer.outputs[3]`. It runs none of the program's code. It is slow, and so
it is only used once there is something to explain.
"""

from __future__ import annotations

import ast
import functools
import gc
import itertools
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import (
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from graphscope._facts.memory import Holder
from graphscope._facts.places import Place
from graphscope._record.intercept import compat
from graphscope._record.intercept.frames import Frames, Owner, owner_of
from graphscope._record.intercept.variables import local_variables

MAX_ITEMS = 10_000  # of one container
MAX_OBJECTS = 200_000

_CONTAINERS = (list, tuple, dict, deque, set, frozenset)
_HOLD_NOTHING = {int, float, bool, complex, str, bytes, type(None), CodeType, ModuleType}
# These lead back to frames, whose variables are searched only if they are the program's.
_HOLD_NOTHING |= {FrameType, TracebackType}

# The code of a function; or a module's name with the `id` of its globals, because a runner's own
# module is called `__main__` too.
Scope: TypeAlias = CodeType | tuple[str, int]


@dataclass(eq=False, slots=True)
class Reference:
    """One way in which the program reaches an object. It keeps that alive, so it is not kept."""

    value: Any
    step: str  # `model`, `.cache` or `[3]`; or `<3>`, for a part that Python has no syntax for
    parent: Reference | None = None
    scope: Scope = ("", 0)  # if the step is a variable
    seen_at: Place | None = None  # a line in that scope
    length: int | None = None  # if it is a container

    def path(self) -> Iterator[Reference]:
        """Yield this reference, and then those that lead to it."""
        reference: Reference | None = self
        while reference is not None:
            yield reference
            reference = reference.parent

    @property
    def name(self) -> str:
        """It begins at the nearest variable, which may be one of a function's closure."""
        steps = []
        for each in self.path():
            steps.append("" if each.step.startswith("<") else each.step)
            if each.seen_at:
                break
        return "".join(reversed(steps))


@dataclass
class Search:
    """The tensors that were found. One that has several names is listed under each."""

    tensors: list[Reference] = field(default_factory=list)
    files: tuple[str, ...] = ()  # the program's
    is_complete: bool = True  # no limit was reached

    def describe(self, reference: Reference) -> Holder:
        """What the source is searched by, for the statement that stores into it."""
        named = next(each for each in reference.path() if each.seen_at or each.step[0] == ".")
        owner = type(named.parent.value) if named.parent and not named.seen_at else object
        scope = named.seen_at
        if scope and named.parent:  # a closure's variable belongs to a function further out
            scope = Place(scope.file, 0)
        homes = (getattr(sys.modules.get(cls.__module__), "__file__", "") for cls in owner.__mro__)
        files = [file for file in homes if file and owner_of(file) in (Owner.USER, Owner.LIBRARY)]
        is_string = reference.step.startswith(("['", '["'))
        return Holder(
            reference.name,
            named.step.removeprefix("."),
            ast.literal_eval(reference.step[1:-1]) if is_string else None,
            scope,
            tuple(cls.__name__ for cls in owner.__mro__[:-1]),
            tuple(dict.fromkeys([*files, *self.files])),
        )


def search(frames: Iterable[FrameType], known: Frames) -> Search:
    """Go breadth first, so that each object gets its shortest name."""
    program, found = _Program(known), Search()
    todo = deque(program.variables(frames))
    files = [
        *(each.seen_at.file for each in todo if each.seen_at),
        *sorted(known.files_calling_torch),
    ]
    found.files = tuple(dict.fromkeys(files))
    seen: dict[int, object] = {}
    while todo and len(seen) < MAX_OBJECTS:
        reference = todo.popleft()
        value = reference.value
        # Not isinstance: it would run the `__class__` of a proxy.
        if issubclass(type(value), Tensor):
            found.tensors.append(reference)
            if not object.__getattribute__(value, "__dict__"):
                continue
        if id(value) not in seen:
            seen[id(value)] = value
            if program.owns(value):
                reference.length = length_of(value)
                found.is_complete &= (reference.length or 0) <= MAX_ITEMS
                todo += _parts(reference)
    found.is_complete &= not todo
    return found


class _Program:
    """The program's variables, and the objects that are its own."""

    def __init__(self, known: Frames) -> None:
        self._known = known
        self._modules: dict[str, dict[str, Any]] = {}
        self._packages = {"torch", "numpy", *sys.stdlib_module_names}
        self._classes: dict[type, bool] = {}
        for name, module in list(sys.modules.items()):
            names = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
            if type(file := names.get("__file__")) is str and known.is_programs(file):
                self._modules[name] = names
                self._packages.add(name.partition(".")[0])

    def variables(self, frames: Iterable[FrameType]) -> list[Reference]:
        """The plainest names come first."""
        found = []
        scopes: set[int] = set()
        for frame in self._known.of_program(frames):
            code, shared = frame.f_code, frame.f_globals
            here = Place(code.co_filename, frame.f_lineno or 0, function=code.co_qualname)
            if id(shared) not in scopes:
                scopes.add(id(shared))
                module = str(shared.get("__name__")), id(shared)
                found += _variables(shared, module, Place(here.file, 0))
            local = local_variables(frame)
            if code.co_name != "<module>" or local.keys() != shared.keys():
                found += _variables(local, code, here)
        for name, names in self._modules.items():
            if id(names) not in scopes:
                found += _variables(names, (name, id(names)), Place(names["__file__"], 0))
        return sorted(found, key=lambda each: each.step == "self" or each.step.startswith("_"))

    def owns(self, value: object) -> bool:
        """Whether to look inside it."""
        if issubclass(type(value), type):
            return getattr(value, "__module__", None) in self._modules
        kind = type(value)
        if kind not in self._classes:
            package = str(kind.__module__).partition(".")[0]
            is_known = package in self._packages or package not in sys.modules
            is_plain = is_known or package == "__main__" or issubclass(kind, _OPEN)
            self._classes[kind] = is_plain and package != "graphscope" and not _is_module(value)
        return self._classes[kind]


_OPEN = (*_CONTAINERS, nn.Module)  # these are searched whoever wrote their class


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _variables(names: dict[str, Any], scope: Scope, seen_at: Place) -> list[Reference]:
    return [
        Reference(value, name, None, scope, seen_at)
        for name, value in list(names.items())
        if type(value) not in _HOLD_NOTHING and type(name) is str and not name.startswith("__")
    ]


def _parts(whole: Reference) -> Iterator[Reference]:
    scope = None
    if type(whole.value) is FunctionType:
        code = whole.value.__code__
        scope = Place(code.co_filename, code.co_firstlineno, function=code.co_qualname)
    for step, value in _steps(whole.value):
        yield Reference(value, step, whole, seen_at=scope if step.isidentifier() else None)


def _steps(value: Any) -> list[tuple[str, Any]]:
    """What an object holds, each with the step that leads to it."""
    kind = type(value)
    if kind is FunctionType:
        pairs = _closure(value)
    elif issubclass(kind, _CONTAINERS):
        pairs = _items(value) + (_attributes(value) if kind not in _CONTAINERS else [])
    elif kind.__name__ == "ndarray":  # the result of `.numpy()` keeps its tensor
        pairs = [("<0>", value.base)]
    elif issubclass(kind, nn.Module):
        pairs = _members(value)
    else:
        pairs = _attributes(value)
        # A generator, a partial or the wrapper of `functools.cache` has parts with no name.
        if not pairs or str(kind.__module__) in sys.stdlib_module_names:
            pairs += [(f"<{n}>", part) for n, part in enumerate(gc.get_referents(value))]
    return [pair for pair in pairs if type(pair[1]) not in _HOLD_NOTHING]


def _base(container: object) -> Any:
    """The built-in class of a container, whose methods no subclass can have replaced."""
    return next((each for each in _CONTAINERS if issubclass(type(container), each)), None)


def length_of(value: object) -> int | None:
    """The number of items of a container, and None for anything else."""
    return base.__len__(value) if (base := _base(value)) else None


def _items(container: Any) -> list[tuple[str, Any]]:
    """Of a long container only the last items, because those are the newest."""
    base = _base(container)
    first = max(base.__len__(container) - MAX_ITEMS, 0)
    values = dict.items(container) if base is dict else base.__iter__(container)
    # One call copies them, so that no other thread can change the container meanwhile.
    numbered = enumerate(list(itertools.islice(values, first, None)), first)
    if base is not dict:
        return [(f"[{n}]", item) for n, item in numbered if type(item) not in _HOLD_NOTHING]
    pairs = []
    for n, (key, item) in numbered:
        if type(key) in (int, str):
            pairs.append((f"[{key!r}]", item))
        else:  # a key may be a tensor too, as in a cache of a function's results
            pairs += [(f"[<key {n}>]", item), (f"<key {n}>", key)]
    return pairs


def _attributes(value: object) -> list[tuple[str, Any]]:
    try:
        names = dict(object.__getattribute__(value, "__dict__"))
    except (AttributeError, TypeError):
        names = {}
    for slot in _slots(type(value)):
        try:
            names[slot.__name__] = slot.__get__(value)
        except AttributeError:  # it has not been set
            continue
    return [(f".{name}", part) for name, part in names.items() if not str(name).startswith("__")]


def _slots(kind: type) -> Iterator[MemberDescriptorType]:
    for cls in kind.__mro__:
        if "__slots__" in vars(cls):
            yield from (each for each in vars(cls).values() if type(each) is MemberDescriptorType)


def _members(module: nn.Module) -> list[tuple[str, Any]]:
    """torch keeps parameters, buffers and submodules in dicts, and shows them as attributes."""
    tables = compat.own_parameters(module), compat.own_buffers(module), compat.own_modules(module)
    members = [pair for table in tables for pair in list(table.items())]
    members += [
        (name, part)
        for name, part in list(vars(module).items())
        if not any(part is table for table in tables)
    ]
    return [(f"[{name}]" if name.isdigit() else f".{name}", part) for name, part in members]


def _closure(function: FunctionType) -> list[tuple[str, Any]]:
    """The variables that a function has captured, and the defaults of its arguments."""
    code, defaults = function.__code__, function.__defaults__ or ()
    names = dict(zip(reversed(code.co_varnames[: code.co_argcount]), defaults[::-1], strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        names |= dict.fromkeys([name], *gc.get_referents(cell))  # an empty cell refers to nothing
    return list(names.items())


# Finding the same place again in a later step, without keeping anything alive in between.

GONE = object()


class Address(NamedTuple):
    """A place that holds an object: an owner or a scope, and the steps that lead on from it."""

    start: _Owner | Scope
    steps: tuple[str, ...]

    @property
    def is_local(self) -> bool:
        """Whether it ends when a function returns."""
        return type(self.start) is CodeType

    def read(self, frames: Iterable[FrameType]) -> Any:
        """What is there now: None if it is empty, and `GONE` if its owner or its scope is."""
        steps = iter(self.steps)
        if isinstance(self.start, _Owner):
            value = self.start.reference()
            if value is None:
                return GONE
        elif (names := _names_in(self.start, frames)) is not None:
            value = names.get(next(steps))
        else:
            return GONE
        return functools.reduce(lambda whole, step: dict(_steps(whole)).get(step), steps, value)


@dataclass(frozen=True)
class _Owner:
    """Compared by its `id`, because a weak reference would call the object's own `__eq__`."""

    id: int
    reference: weakref.ref[Any] = field(compare=False)


def address_of(reference: Reference) -> Address:
    """It starts at the nearest object, so it is the same whichever variable the search came by."""
    steps = []
    for each in reference.path():
        steps.append(each.step)
        owner = each.parent.value if each.parent else None
        if owner is not None and _can_own(owner):
            return Address(_Owner(id(owner), weakref.ref(owner)), tuple(reversed(steps)))
    return Address(each.scope, tuple(reversed(steps)))


def _can_own(value: object) -> bool:
    """A container may be replaced, and a weak reference to a tensor would break `swap_tensors`."""
    kind = type(value)
    return bool(kind.__weakrefoffset__) and not issubclass(kind, (*_CONTAINERS, Tensor))


def _names_in(scope: Scope, frames: Iterable[FrameType]) -> dict[str, Any] | None:
    if isinstance(scope, CodeType):
        return next((local_variables(frame) for frame in frames if frame.f_code is scope), None)
    name, identity = scope
    imported = [vars(module)] if _is_module(module := sys.modules.get(name)) else []
    running = (frame.f_globals for frame in frames)
    return next((each for each in itertools.chain(imported, running) if id(each) == identity), None)


def all_tensors() -> list[Tensor]:
    """Every plain tensor that Python has an object for, whether or not the program can reach it."""
    return [each for each in gc.get_referrers(Tensor) if type(each) is Tensor and _is_defined(each)]


def _is_defined(tensor: Tensor) -> bool:
    """In torch 2.9, an object may outlive its tensor, and then every attribute raises."""
    try:
        return tensor.is_leaf is not None
    except RuntimeError:
        return False


def place_of(hook: object) -> Place | None:
    """The lines of the function behind a hook, which may be a method, a partial or an object."""
    while isinstance(hook, functools.partial | MethodType):
        hook = hook.func if isinstance(hook, functools.partial) else hook.__func__
    function = hook if type(hook) is FunctionType else type(hook).__call__
    if type(function) is not FunctionType:
        return None
    code = function.__code__
    last = max((line for _, _, line in code.co_lines() if line), default=code.co_firstlineno)
    return Place(code.co_filename, code.co_firstlineno, None, last, None, code.co_qualname)
