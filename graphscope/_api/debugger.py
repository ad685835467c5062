"""`pdb=True`: stopping in the user's own frame, while the tensors are alive.

A cause is known only after its backward, so the stop comes when the blamed line next runs. If it
does not run again, as a constructor's does not, the stop comes at a later backward, or at the end.
"""

from __future__ import annotations

import bdb
import builtins
import contextlib
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any, NoReturn

from graphscope._patching import patched
from graphscope._record.intercept import compat
from graphscope._record.intercept.frames import Owner, is_debugging, owner_of, stack
from graphscope._report.finding import Finding, line_of

_WAIT = 2  # steps, for a blamed line to run again
_HELP = "__trace__ is the trace so far; c continues."
_Pause = Callable[[], contextlib.AbstractContextManager[object]]


class _Quit(SystemExit, bdb.BdbQuit):
    """Ends a script without a traceback."""


class Debugger:
    """Decides where to stop, and opens the user's debugger there. Each finding stops once."""

    def __init__(self, trace: object, paused: _Pause) -> None:
        """`trace` is handed to the user. Nothing is recorded inside `with paused():`."""
        self._trace = trace
        self._paused = paused
        self._known: set[object] = set()
        self._waiting: dict[Finding, int] = {}  # each with the step in which it was found
        self._earlier_tracer: Any = None  # a coverage tool's
        self._has_input = True
        self._has_shown_symptom = False

    def wait_for(self, findings: Iterable[Finding], step: int) -> None:
        """Stop when the line of one of these next runs."""
        self._waiting |= dict.fromkeys(self._new(findings), step)
        self._watch_lines()

    def around_backward(self, frame: FrameType, symptom: str | None, step: int) -> None:
        """It is called on both sides of a backward pass, where the batch still exists."""
        overdue = self._take(lambda finding: step >= self._waiting[finding] + _WAIT)
        self._has_shown_symptom |= bool(symptom)
        if symptom or overdue:
            reasons = [*filter(None, [symptom]), *map(_describe, overdue)]
            self._stop(reasons, _users(frame) or frame)

    def at_end(self, alarms: Iterable[Finding], error: BaseException | None) -> None:
        """Post mortem after a crash; or else the last chance for the alarms that never stopped."""
        alarms = list(alarms)
        left = [*self._take(lambda _: True), *self._new(alarms)]
        self._unwatch_lines()
        if isinstance(error, Exception) and not isinstance(error, bdb.BdbQuit):
            reasons = [traceback.format_exception_only(error)[0].rstrip(), *map(_describe, alarms)]
            if frames := _down_to_users_frame(error.__traceback__):
                self._interact(reasons, None, frames)
        elif error is None and (frame := _users(sys._getframe())):
            # A finding of the first steps may have been withdrawn since.
            standing = [each for each in alarms if _identity(each) in map(_identity, left)]
            try:
                if standing:
                    self._stop(list(map(_describe, standing)), frame)
            except bdb.BdbQuit:  # the diagnosis is still to be shown, so the program ends after it
                frame.f_trace = _quit
                sys.settrace(lambda *_: None)

    def _new(self, findings: Iterable[Finding]) -> list[Finding]:
        new = [each for each in findings if _identity(each) not in self._known]
        self._known.update(map(_identity, new))
        # The stop at the backward pass of a spike or a NaN was the best one for this finding too.
        return [f for f in new if not (self._has_shown_symptom and f.kind == "non-finite-gradient")]

    def _take(self, is_due: Callable[[Finding], bool]) -> list[Finding]:
        due = list(filter(is_due, self._waiting))
        for finding in due:
            del self._waiting[finding]
        return due

    def _watch_lines(self) -> None:
        if not (self._waiting and self._has_input):
            return
        if sys.gettrace() != self._on_event:
            if is_debugging():
                return  # the user is stepping, or has breakpoints, and a thread has only one tracer
            self._earlier_tracer = sys.gettrace()
            sys.settrace(self._on_event)
        for frame in filter(self._is_watched, stack(sys._getframe())):
            frame.f_trace = self._on_event

    def _unwatch_lines(self) -> None:
        if sys.gettrace() == self._on_event:
            sys.settrace(self._earlier_tracer)

    def _is_watched(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        return any(each.location and each.location.file == file for each in self._waiting)

    def _on_event(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "call":
            return self._on_event if self._is_watched(frame) else None
        here = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and (due := self._take(lambda each: line_of(each.location) == here)):
            self._stop(list(map(_describe, due)), frame)
        return None

    def _stop(self, reasons: list[str], frame: FrameType) -> None:
        """Open the debugger on a running frame, and then do what the user asked of it."""
        self._unwatch_lines()
        debugger = self._interact(reasons, frame, None)
        if debugger and debugger.quitting:
            _quit()
        if debugger and (debugger.stoplineno != -1 or debugger.breaks):  # `next`, `step`, `break`
            interaction = debugger.interaction

            def later_prompt(*args: object) -> None:
                interaction(*args)
                if debugger.quitting:
                    _quit()

            debugger.interaction = later_prompt
            for each in stack(frame):
                each.f_trace = debugger.trace_dispatch
            sys.settrace(debugger.trace_dispatch)
        self._watch_lines()

    def _interact(
        self, reasons: list[str], frame: FrameType | None, frames: TracebackType | None
    ) -> Any:
        """Return the debugger, unless there is none, or it could not be talked to."""
        if not self._has_input:
            return None
        tracer = sys.gettrace()
        try:
            debugger = _users_debugger()
            print(*(f"graphscope: {each}" for each in reasons), sep="\n", flush=True)
            if debugger is None:
                return None
            self._prepare(debugger, frame)
            print(_HELP, flush=True)
            debugger.interaction(frame, frames)
        except (OSError, ValueError, RuntimeError):  # stdin is closed, or a kernel has none
            self._has_input = False
            return None
        if sys.gettrace() is None:  # `continue` takes off any tracer, not only the debugger's own
            sys.settrace(tracer)
        return debugger

    def _prepare(self, debugger: Any, frame: FrameType | None) -> None:
        @contextlib.contextmanager
        def at_prompt() -> Iterator[None]:
            with self._paused(), patched(builtins, "__trace__", self._trace):
                yield

        def end_of_input(_: str) -> object:
            self._has_input = False
            print()
            return debugger.do_continue("")

        stop_here = debugger.stop_here

        def stops_outside_graphscope(candidate: FrameType) -> bool:
            # Not bdb's `skip`, because IPython prints a line for each frame that this skips.
            is_ours = str(candidate.f_globals.get("__name__")).startswith("graphscope.")
            return not is_ours and bool(stop_here(candidate))

        debugger.reset()
        debugger.botframe = [None, *stack(frame)][-1]
        debugger.stop_here, debugger.report_skipped = stops_outside_graphscope, False
        debugger.nosigint = True  # or after `continue`, Ctrl-C would no longer end the program
        debugger.mode = None  # from Python 3.14, an "inline" pdb answers `quit` with `sys.exit`
        # Wrapped, not just called: stepping leads to further prompts.
        debugger.interaction = at_prompt()(debugger.interaction)
        if not (sys.stdin and sys.stdin.isatty()):
            debugger.do_EOF = end_of_input  # it would quit, and end a job that nobody is watching


compat.hide_from_dynamo(Debugger._on_event)


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()


def _quit(*_: object) -> NoReturn:
    """IPython ends a cell quietly on a plain `BdbQuit`, and would warn of a `SystemExit`."""
    raise bdb.BdbQuit if _shell() else _Quit(1)


def _users_debugger() -> Any:
    """The one that IPython or `breakpoint()` would use, not yet started."""
    if shell := _shell():
        return shell.InteractiveTB.debugger_cls()
    # `breakpoint()` would stop in this function. pdb, ipdb, pdb++ and pytest all end up in this
    # method, so it tells which of them is wanted. Any other kind starts in its own way.
    made: list[bdb.Bdb] = []
    with patched(bdb.Bdb, "set_trace", lambda debugger, *_, **__: made.append(debugger)):
        sys.breakpointhook()
    return made[0] if made else None


def _identity(finding: Finding) -> object:
    return finding.kind, line_of(finding.location)


def _describe(finding: Finding) -> str:
    return f"{finding}\n  fix: {finding.fix}" if finding.fix else str(finding)


def _is_users(frame: FrameType) -> bool:
    """What starts `graphscope`, `pytest` or a magic is in no library, but is not the user's."""
    file = frame.f_code.co_filename
    is_launcher = os.path.dirname(file) == sysconfig.get_path("scripts")
    is_magic = "run_cell_magic" in frame.f_code.co_names
    return owner_of(file) is Owner.USER and not (is_launcher or is_magic)


def _users(frame: FrameType) -> FrameType | None:
    return next(filter(_is_users, stack(frame)), None)


def _down_to_users_frame(frames: TracebackType | None) -> TracebackType | None:
    """A post mortem opens on a traceback's last frame, which is otherwise deep inside torch."""
    shortened = None
    for frame, line in reversed(list(traceback.walk_tb(frames))):
        if shortened or _is_users(frame):
            shortened = TracebackType(shortened, frame, frame.f_lasti, line)
    return shortened
