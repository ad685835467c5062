"""The `TorchFunctionMode` through which every call reaches its observer."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, Protocol

from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from graphscope._facts import gaps
from graphscope._facts.record import Facts
from graphscope._record.bus import ErrorGuard
from graphscope._record.intercept import compat
from graphscope._record.intercept.compat import is_jit_tracing, no_torch_function, transform_level
from graphscope._record.intercept.frames import (
    DISPATCHER,
    CallSite,
    Frames,
    GradContext,
    is_debugging,
    trampoline,
    true_caller,
)
from graphscope._record.intercept.operators import (
    CallType,
    Invocation,
    Observer,
    Operator,
    Raised,
    is_pointwise,
    operator_for,
)

# Most of what optimizers and clipping do is of no interest, and they do it for every parameter.
_WANTED_IN = {
    GradContext.OPTIMIZER: (CallType.IS_LEAF, CallType.GET_GRAD, CallType.SET_GRAD),
    GradContext.CLIP: (CallType.GET_GRAD,),
}
_PLAIN = GradContext.NONE
_recording: list[Mode] = []  # several, if traces are nested


class Shortcuts(Protocol):
    """The ways past an observer. `Repeats` describes each of them."""

    def is_routine(self, operator: Operator, call: CallSite, kwargs: dict[str, Any]) -> bool: ...

    def observe(
        self, call: CallSite, frame: FrameType, args: Any, kwargs: dict[str, Any], result: Any
    ) -> None: ...

    def is_left_out(
        self, operator: Operator, call: CallSite, args: Any, kwargs: dict[str, Any]
    ) -> bool: ...


class Mode(TorchFunctionMode):
    """Hands each call to its observer, and calls torch as if from the line that asked."""

    shortcuts: Shortcuts | None = None  # set together with the observers, which need the mode

    def __init__(
        self,
        facts: Facts,
        frames: Frames,
        guard: ErrorGuard,
        observers: Mapping[CallType, Observer],
    ) -> None:
        super().__init__()
        self.is_idle = False  # between two samples, on the threads that it is still on
        # For the calls of optimizers and of clipping, which are otherwise not observed at all.
        self.fallback: Observer | None = None
        self._suspended: set[int] = set()  # the threads
        self._facts = facts
        self._frames = frames
        self._guard = guard
        self._observers = observers
        self._routes: dict[object, tuple[Operator, Observer | None]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_compiling() or self.is_idle:  # Dynamo traces this method, and must get no further
            return func(*args, **kwargs)
        if not self._guard.active:
            self._leave_soon()
            return func(*args, **kwargs)

        invoke = observation = routine = None
        shortcuts = self.shortcuts
        try:
            operator, observer = self._routes.get(func) or self._route(func)
            if observer is not None:
                frame = sys._getframe(1)
                if frame.f_code is DISPATCHER:
                    frame = true_caller(frame)
                if len(_recording) > 1:
                    frame = _past_other_modes(frame)
                point = self._frames.point(frame)
                invoke = point.invoke = point.invoke or trampoline(frame, point.place)
                if is_debugging():
                    invoke = _call  # a breakpoint would stop in the trampoline too
                if transform_level() is not None:
                    self._facts.gap(gaps.TRANSFORMED)
                elif is_jit_tracing():
                    pass  # it would record our look at a shape into the program's graph
                elif (
                    point.context is _PLAIN
                    or operator.call_type in _WANTED_IN.get(point.context, CallType)
                    or (observer := self.fallback)
                ):
                    call = point.own_call or self._frames.call(frame, point)
                    if shortcuts and shortcuts.is_routine(operator, call, kwargs):
                        routine = call
                    else:
                        with no_torch_function():
                            if not (
                                shortcuts and shortcuts.is_left_out(operator, call, args, kwargs)
                            ):
                                invocation = Invocation(operator, call, frame, args, kwargs)
                                next(observation := observer(invocation))
        except Exception as error:
            observation = None
            self._guard.note("preparing to record an operation", error)
        if invoke is None:
            return func(*args, **kwargs)
        try:
            result = outcome = invoke(func, args, kwargs)
        except BaseException as error:
            _hide_own_frames(error, invoke)
            outcome = Raised(error)
            raise
        finally:
            try:
                if shortcuts and routine:
                    with no_torch_function():
                        shortcuts.observe(routine, frame, args, kwargs, outcome)
                elif observation is not None:
                    with no_torch_function():
                        observation.send(outcome)
            except StopIteration:
                pass
            except Exception as error:
                self._guard.note("recording an operation", error)
            del outcome  # an exception that its own frame holds would keep the graph alive
        return result

    def _route(self, func: object) -> tuple[Operator, Observer | None]:
        operator = operator_for(func)
        if operator.call_type is CallType.OPERATION and is_pointwise(operator.name):
            self._facts.flow.pointwise.add(operator.name)
        return self._routes.setdefault(func, (operator, self._observers.get(operator.call_type)))

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        _recording.append(self)
        self.install()
        try:
            yield
        finally:
            _recording.remove(self)

    def install(self) -> None:
        """Go under the user's modes, so that they can be closed in any order."""
        others = pop_all_modes()
        at = 1 if others and compat.is_default_device(others[0]) else 0  # it insists on the bottom
        push_all_modes([*others[:at], self, *others[at:]])

    def uninstall(self) -> bool:
        """Leave this thread's stack, wherever in it we are. Return whether we were there."""
        modes = pop_all_modes()
        push_all_modes([mode for mode in modes if mode is not self])
        return any(mode is self for mode in modes)

    def suspend(self) -> bool:
        """Leave this thread's stack until `resume`. Return whether it did."""
        if self.fallback or compat.mode_count() != 1 or compat.mode_at(0) is not self:
            return False
        compat.pop_mode()
        self._suspended.add(threading.get_ident())
        return True

    def resume(self) -> None:
        if (thread := threading.get_ident()) in self._suspended:
            self._suspended.remove(thread)
            self.install()

    def _leave_soon(self) -> None:
        """Leave a thread that outlived the block. torch has us off its stack until we return."""
        if sys.getprofile() is None:

            def leave(frame: FrameType, event: str, argument: object) -> None:
                if self.uninstall():
                    sys.setprofile(None)

            sys.setprofile(leave)


compat.hide_from_dynamo(Mode.__torch_function__)


def _past_other_modes(frame: FrameType) -> FrameType:
    """The mode of an outer trace is shown each call first, and makes it on the program's behalf."""
    handler = Mode.__torch_function__.__code__
    while (caller := frame.f_back) and handler in (frame.f_code, caller.f_code):
        frame = true_caller(caller) if caller.f_code is DISPATCHER else caller
    return frame


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _hide_own_frames(error: BaseException, invoke: Any) -> None:
    """The handler's frame and the trampoline's, which a debugger would take for the user's."""
    ours = error.__traceback__
    inner = ours and ours.tb_next
    if inner and inner.tb_frame.f_code is invoke.__code__:
        error.__traceback__ = inner.tb_next


def pop_all_modes() -> list[object]:
    return [compat.pop_mode() for _ in range(compat.mode_count())][::-1]


def push_all_modes(modes: list[object]) -> None:
    for mode in modes:
        compat.push_mode(mode)
