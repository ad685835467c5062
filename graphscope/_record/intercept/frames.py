"""From the Python stack to the user's line."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeAlias

import torch

from graphscope._facts.places import Place, Site, is_installed
from graphscope._record.intercept import compat
from graphscope._source import forwarding

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = str(Path(__file__).parents[2]) + os.sep
_CHECKPOINT = os.path.join(_TORCH, "utils", "checkpoint.py")
_STDLIB = os.path.dirname(ast.__file__) + os.sep  # sysconfig's path may lead there by a link
_PLUMBING = {"overrides.py", "_tensor.py", "_jit_internal.py", "_contextlib.py", "grad_mode.py"}
_MONITORING = getattr(sys, "monitoring", None)  # from Python 3.12
NEVER = -1  # no phase of the clock
DISPATCHER = torch.overrides.handle_torch_function.__code__


class Owner(enum.Enum):
    """Whose code a file is."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    TORCH = enum.auto()
    PLUMBING = enum.auto()  # never worth showing


# An enum's attributes are slow to read, and these are read for every frame.
_USER, _LIBRARY, _IN_TORCH = Owner.USER, Owner.LIBRARY, Owner.TORCH


class GradContext(enum.Enum):
    """Code whose dealings with gradients have a known meaning."""

    NONE = enum.auto()
    OPTIMIZER = enum.auto()
    ZERO_GRAD = enum.auto()
    CLIP = enum.auto()
    SCALER = enum.auto()
    SHARDING = enum.auto()


@functools.lru_cache(maxsize=4096)
def owner_of(file: str) -> Owner:
    if file.startswith(_TORCH):
        return Owner.PLUMBING if os.path.basename(file) in _PLUMBING else Owner.TORCH
    if is_installed(file) and not file.startswith(_OURS):
        return Owner.LIBRARY
    if file.startswith((_OURS, _STDLIB, "<frozen ", "<eval_with_key>")):
        return Owner.PLUMBING
    return Owner.USER


def _context_of(code: CodeType) -> GradContext:
    if code.co_name == "zero_grad":
        return GradContext.ZERO_GRAD
    if not code.co_filename.startswith(_TORCH):
        return GradContext.NONE
    path = code.co_filename.removeprefix(_TORCH)
    if path.startswith("optim" + os.sep):
        return GradContext.OPTIMIZER
    if path.startswith(os.path.join("distributed", "fsdp", "_")):
        return GradContext.SHARDING
    if path.endswith("grad_scaler.py"):
        return GradContext.SCALER
    return GradContext.CLIP if path.endswith("clip_grad.py") else GradContext.NONE


class _Code:
    """What is known of one code object. Holding it keeps its `id` from being reused."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        handler = code.co_name == "__torch_function__"
        self.owner = Owner.PLUMBING if handler else owner_of(code.co_filename)
        self.context = _context_of(code)
        self.only_forwards = self.owner in (_USER, _LIBRARY) and forwarding.only_forwards(code)
        self.calls_module = code is compat.MODULE_CALL
        self.points: dict[int, Point] = {}
        self._by_place: dict[Place, Point] = {}

    @functools.cached_property
    def _positions(self) -> list[tuple[int | None, ...]]:
        return list(self.code.co_positions())

    def add_point(self, frame: FrameType) -> Point:
        code = self.code
        line, end_line, column, end_column = self._positions[frame.f_lasti // 2]
        line = line or frame.f_lineno or code.co_firstlineno
        function = code.co_qualname.replace(".<locals>", "")
        place = Place(code.co_filename, line, column, end_line, end_column, function)
        # Specialised bytecode makes the same call from another offset.
        point = self._by_place.setdefault(place, Point(place, self.owner, self.context))
        self.points[frame.f_lasti] = point
        return point


@dataclass(eq=False, slots=True)
class Point:
    """One instruction that calls into torch."""

    place: Place
    owner: Owner
    context: GradContext
    invoke: Callable[[Any, Any, Any], Any] | None = None
    own_call: CallSite | None = None  # the only one, if the line is the user's
    calls: dict[Callers, CallSite] = field(default_factory=dict)


# The innermost frames of torch, of a library, and of the user. A function of the user's that only
# forwards its arguments counts as a library's.
Callers: TypeAlias = tuple[Point | None, Point | None, Point | None]
_ITSELF: Callers = (None, None, None)


@dataclass(eq=False, slots=True)
class CallSite:
    """A point as reached from one line of the user's, with what was learnt there before."""

    site: Site
    context: GradContext
    met: bool = False  # `FirstComputed` has been emitted for it
    recorded: bool = False
    inspected: int = NEVER  # the clock's phase when its result was last `OpInspected`
    routine: Any = None  # its operator, once that has run out of place and made a `grad_fn`
    recorded_calls: dict[object, Any] = field(default_factory=dict)  # by the operands' origins
    counted: int = NEVER  # the clock's phase that `turns` is of
    turns: int = 0
    shape: tuple[int, ...] = ()  # of its last result
    leaves: int = 0  # of that result
    operator: object = None  # that `has_wanted_nodes` was worked out for
    has_wanted_nodes: bool = False
    is_wanted: bool = False  # a detector gets each of its results, or each of its nodes
    asked_by: frozenset[object] = frozenset()  # the detectors that want its next result
    followed_by: frozenset[object] = frozenset()  # those that want its first result in a repeat
    variants: set[int] = field(default_factory=set)  # a hash of each set of inputs that it has had
    links: tuple[int, list[Place]] = (0, [])


class Frames:
    """Turns frames into sites, and remembers each, so that a line is only worked out once."""

    def __init__(self, places: dict[str, set[Place]]) -> None:
        self._places = places
        self.files_calling_torch: set[str] = set()  # the files whose lines have called into torch
        self._codes: dict[int, _Code] = {}
        self._by_text: dict[object, _Code] = {}
        self._key = f"graphscope.callers.{id(self)}"
        self._resumed: dict[FrameType, Callers] = {}

    def forget(self) -> None:
        """Let go of the trampolines, which hold the user's globals."""
        self._codes.clear()
        self._by_text.clear()

    def _code(self, frame: FrameType) -> _Code:
        code = frame.f_code
        if known := self._codes.get(id(code)):
            return known
        # `eval` compiles the same text anew each time, and its copies must not pile up.
        text = (
            code.co_filename,
            code.co_qualname,
            code.co_firstlineno,
            code.co_code,
            code.co_linetable,
        )
        if text not in self._by_text:
            self._by_text[text] = self._codes[id(code)] = _Code(code)
        return self._by_text[text]

    def point(self, frame: FrameType) -> Point:
        code = self._codes.get(id(frame.f_code)) or self._code(frame)
        return code.points.get(frame.f_lasti) or code.add_point(frame)

    def call(self, frame: FrameType, point: Point) -> CallSite:
        is_own = point.owner is _USER and not self._code(frame).only_forwards
        key = _ITSELF if is_own else self.nearest_callers(frame)
        call = point.calls.get(key)
        if call is None:
            in_torch, in_library, user = key
            author = in_library or user or in_torch or point
            library = in_torch.place if in_torch and in_torch is not author else None
            site = Site(author.place, library, user.place if user and in_library else None)
            call = point.calls[key] = CallSite(site, point.context)
            point.own_call = call if key is _ITSELF else None
            self.files_calling_torch.add(author.place.file)
            if user or key is _ITSELF:
                self._places.setdefault(site.own.file, set()).add(site.own)
        return call

    def site(self, frame: FrameType) -> Site:
        return self.call(frame, self.point(frame)).site

    def nearest_callers(self, start: FrameType) -> Callers:
        codes, resumed = self._codes, self._resumed
        in_torch = in_library = None
        frame: FrameType | None = start
        while frame is not None:
            code = codes.get(id(frame.f_code)) or self._code(frame)
            owner = code.owner
            if code.only_forwards and frame.f_back and self._code(frame.f_back).owner is owner:
                if owner is _USER:
                    in_library = in_library or self.point(frame)
            elif owner is _USER:
                break
            elif resumed and frame in resumed:
                _, library, user = resumed[frame]
                return in_torch, in_library or library, user
            elif code.calls_module and frame is not start:
                outer_torch, library, user = self._callers_of_module(frame)
                return (
                    in_torch or (None if in_library else outer_torch),
                    in_library or library,
                    user,
                )
            elif in_library is None:
                if owner is _LIBRARY:
                    in_library = self.point(frame)
                elif owner is _IN_TORCH and in_torch is None:
                    in_torch = self.point(frame)
            frame = frame.f_back
        return in_torch, in_library, self.point(frame) if frame else None

    def _callers_of_module(self, frame: FrameType) -> Callers:
        """These are the same for all that a module's call does, so its frame keeps them."""
        variables = frame.f_locals
        if (callers := variables.get(self._key)) is None:
            callers = variables[self._key] = self.nearest_callers(frame)
        return callers

    @contextlib.contextmanager
    def resuming(self, frame: FrameType, callers: Callers) -> Iterator[None]:
        """Treat a frame as if these had called it: a recompute has the callers of its forward."""
        self._resumed[frame] = callers
        try:
            yield
        finally:
            del self._resumed[frame]

    def checkpoint_call(self, start: FrameType) -> Site | None:
        """The line that called `checkpoint`, if this frame runs inside that."""
        inside = (frame for frame in stack(start) if frame.f_code.co_filename == _CHECKPOINT)
        return next((self.site(frame).plain for frame in inside), None)

    def raised_in_torch(self, error: BaseException) -> bool:
        """Whether torch wrote this error's text. An `OSError` only quotes the user's path."""
        last = error.__traceback__
        while last and last.tb_next:
            last = last.tb_next
        if last is None or isinstance(error, OSError):
            return False
        # An error from torch's compiled code has the line that called it as its last frame.
        code = self._code(last.tb_frame)
        point = code.points.get(last.tb_lasti)
        return code.code.co_filename.startswith(_TORCH) or bool(point and point.invoke)

    @staticmethod
    def place_in_program(code: CodeType, line: int) -> Place | None:
        """For a line of a traceback: None if it is torch's or ours."""
        is_outside = owner_of(code.co_filename) in (Owner.USER, Owner.LIBRARY)
        return Place(code.co_filename, line, function=code.co_qualname) if is_outside else None

    def is_programs(self, file: str) -> bool:
        """Of installed code, only the files that have called into torch are part of the program.

        The rest merely runs it, as a test runner or a notebook's kernel does.
        """
        owner = owner_of(file)
        return owner is _USER or (owner is _LIBRARY and file in self.files_calling_torch)

    def of_program(self, frames: Iterable[FrameType]) -> list[FrameType]:
        """The frames with the plainest names come first: the user's, from the outermost inwards."""
        own = [frame for frame in frames if self.is_programs(frame.f_code.co_filename)]
        own.reverse()
        return sorted(own, key=lambda frame: is_installed(frame.f_code.co_filename))

    def callers(self, frame: FrameType) -> tuple[Place, ...]:
        """The lines outside torch that led here, innermost first."""
        shown = (Owner.USER, Owner.LIBRARY)
        return tuple(self.point(f).place for f in stack(frame) if self._code(f).owner in shown)


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def true_caller(dispatcher: FrameType) -> FrameType:
    """Who called the Python function that is asking the mode to take over."""
    function = dispatcher.f_back or dispatcher
    return function.f_back or function


def trampoline(frame: FrameType, place: Place) -> Callable[[Any, Any, Any], Any]:
    """A function that makes a call as if from `place`.

    Warnings go by their caller's file, line and globals. Without this they would all point at
    the mode's handler, and all but the first would be dropped as repeats.
    """
    lines = max((place.end_line or 0) - place.line, 0)
    code = _template(place.column or 0, lines, place.end_column or 0).replace(
        co_filename=place.file,
        co_firstlineno=place.line,
        co_name=frame.f_code.co_name,
        co_qualname=frame.f_code.co_qualname,
    )
    return FunctionType(code, frame.f_globals)


@functools.lru_cache(maxsize=1024)
def _template(column: int, lines: int, end_column: int) -> CodeType:
    tree = ast.parse("lambda function, args, kwargs: function(*args, **kwargs)", mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.expr | ast.arg | ast.keyword):
            node.end_lineno, node.col_offset, node.end_col_offset = 1 + lines, column, end_column
    code: CodeType = eval(compile(tree, "<trampoline>", "eval"), {}).__code__
    return code


def is_debugging() -> bool:
    """Whether a debugger is stepping, or has breakpoints. A coverage tool is none."""
    if _MONITORING and _MONITORING.get_tool(_MONITORING.DEBUGGER_ID):
        return True
    tracer = sys.gettrace()
    return tracer is not None and "coverage" not in repr(tracer).lower()
