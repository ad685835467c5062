"""Finding modules, optimizers and tensors among the user's variables."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from graphscope._facts.places import Place
from graphscope._record.intercept.frames import Frames, is_debugging

_WANTED = (nn.Module, Optimizer, Tensor, LRScheduler)
_DEPTH = 3
_MOST_ITEMS = 20_000  # of one container
_MOST_VALUES = 100_000
_NOTEBOOK_HISTORY = {"In", "Out"}


class Variable(NamedTuple):
    """Something that the program can name, and a line in whose scope it can."""

    name: str
    value: Any
    seen_at: Place


def local_variables(frame: FrameType) -> dict[str, Any]:
    """A copy of a frame's variables that leaves nothing behind.

    Before Python 3.13, `f_locals` stores a snapshot on the frame, which would keep alive tensors
    that the function has since dropped.
    """
    code = frame.f_code
    if _may_hold_its_locals(code):
        return {}
    snapshot = frame.f_locals
    copy = dict(snapshot)
    ours_alone = sys.getrefcount(snapshot) == 3  # the frame, this function, and the call
    # A debugger writes the snapshot back, and would unbind whatever is missing from it.
    ours_alone &= not is_debugging()
    if type(snapshot) is dict and code.co_flags & inspect.CO_OPTIMIZED and ours_alone:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return copy


@functools.lru_cache(maxsize=1024)
def _may_hold_its_locals(code: CodeType) -> bool:
    """Before Python 3.13, `locals()` gives a function the very dict that `f_locals` refills."""
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return False
    if "vars" not in code.co_names and "locals" not in code.co_names:
        return False
    return any(
        loaded.opname == "LOAD_GLOBAL"
        and loaded.argval in ("locals", "vars")
        and "CALL" in following.opname
        for loaded, following in itertools.pairwise(dis.get_instructions(code))
    )


def search(frames: Iterable[FrameType], program: Frames) -> Iterator[Variable]:
    """Yield what the program's frames can name, plainest names first."""
    level: list[Variable] = []
    for frame in program.of_program(frames):
        here = Place(frame.f_code.co_filename, frame.f_lineno or 0)
        for name, value in (dict(frame.f_globals) | local_variables(frame)).items():
            if str(name)[:1].isalpha() and name not in _NOTEBOOK_HISTORY:
                level.append(Variable(name, value, here))
    level.sort(key=lambda variable: variable.name == "self")
    seen: set[int] = set()
    for _ in range(_DEPTH):
        deeper: list[Variable] = []
        for name, value, here in level:
            if id(value) in seen:
                continue
            seen.add(id(value))
            # Not isinstance: it would run the `__class__` of a proxy.
            if issubclass(type(value), _WANTED):
                yield Variable(name, value, here)
            elif len(deeper) < _MOST_VALUES:
                for suffix, part in itertools.chain(items(value), _attributes(value, program)):
                    deeper.append(Variable(f"{name}{suffix}".removeprefix("self."), part, here))
        level = deeper


def tensors_in(frame: FrameType) -> Iterator[Tensor]:
    """Those that its variables hold, in lists and dicts too."""
    level = list(local_variables(frame).values())
    for _ in range(_DEPTH):
        # Not isinstance: it would run the `__class__` of a proxy.
        yield from (value for value in level if issubclass(type(value), Tensor))
        level = [item for value in level for _, item in items(value)]


def items(container: Any) -> Iterator[tuple[str, Any]]:
    """The contents of a plain list, tuple or dict, each with its subscript."""
    kind = type(container)
    if kind is list or kind is tuple:
        pairs: Iterable[tuple[Any, Any]] = enumerate(container)
    elif issubclass(kind, dict):
        pairs = dict.items(container)
    else:
        return
    for key, value in list(itertools.islice(pairs, _MOST_ITEMS)):
        if type(key) in (int, str) and type(value) not in (int, float, str):
            yield f"[{key!r}]", value


def _attributes(value: object, program: Frames) -> Iterator[tuple[str, Any]]:
    """The attributes of an instance of one of the program's classes."""
    home = sys.modules.get(type(value).__module__)
    file = getattr(home, "__file__", None)
    if program.is_programs(file) if file else type(value).__module__ == "__main__":
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        yield from ((f".{name}", part) for name, part in list(attributes.items()))
