"""Giving the diagnosis even if a signal or `os._exit` ends the process without unwinding."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import FrameType, ModuleType
from typing import Any, NoReturn, Self

from graphscope._api.diagnose import diagnose
from graphscope._api.session import Session
from graphscope._patching import patched
from graphscope._report.report import Report

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Asks a child for its report. Programs handle SIGTERM, often by saving, and leave this one alone.
HALT = getattr(signal, "SIGURG", None)
_PATIENCE_SECONDS = 3
_CLI = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(_CLI) + os.sep
_LAUNCH = _PACKAGE + "_launch"
_STUCK = (
    "The device did not answer when the program was terminated, as happens when a collective "
    "hangs. So what was measured on it in the last step is missing."
)

_exit, _set_handler, _get_handler = os._exit, signal.signal, signal.getsignal
_installed: list[ExitHandler] = []
_forking = threading.local()


class Terminated(KeyboardInterrupt):
    """What a trace is told of a signal. It is never raised: no `finally` of the program runs."""


class ExitHandler:
    """Closes a session and calls `callback` once, however the process ends.

    `run` and its children each have one. `callback` is given the report and what ended the program,
    and returns an exit status. It stands in for a signal's default action only: a program that
    sets, reads or chains handlers never meets it. `halt` is called for the signal `HALT`.
    """

    def __init__(
        self,
        session: Session,
        callback: Callable[[Report, BaseException | None], int],
        halt: Callable[[], NoReturn] | None = None,
    ) -> None:
        self._session = session
        self._callback = callback
        self._halt = halt
        self._status: int | None = None
        self._closing, self._reporting = threading.RLock(), threading.RLock()
        self._is_concluding = False
        self._deferred_signal: int | None = None  # a signal that came at a bad moment
        self._undo = contextlib.ExitStack()
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        _installed.append(self)
        self._undo.callback(_installed.remove, self)
        self._replace(os, "_exit", _conclude_and_exit)
        if threading.current_thread() is threading.main_thread():
            self._take_signals()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()
        if self._deferred_signal and os.getpid() == self._pid:
            signal.raise_signal(self._deferred_signal)

    def close(self, ending: BaseException | None) -> None:
        with self._closing:
            before, self._is_concluding = self._is_concluding, True
            try:
                self._session.close(ending)
            finally:
                self._is_concluding = before

    def conclude(self, ending: BaseException | None) -> int:
        if os.getpid() != self._pid:  # the program forked, and this copy has come to its end
            return 0
        self.close(ending)
        return self._report(ending)

    def _report(self, ending: BaseException | None) -> int:
        with self._reporting:
            if self._status is None:
                self._is_concluding, self._status = True, 0
                try:
                    self._status = self._callback(_report_so_far(self._session), ending)
                finally:
                    self._is_concluding = False
            return self._status

    def exit(self, ending: BaseException | None, status: int = 0) -> NoReturn:
        """Conclude, and end the process with no more of the program run. Any thread may call it."""
        ours = 1
        try:
            ours = self.conclude(ending)
        finally:
            _exit(status or ours)

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._is_concluding or _is_recording(frame):
            self._deferred_signal = number
            self._wakeup_writer.send(bytes([number]))  # `_watch` sends it again
            return
        if self._halt and number == HALT:
            self._halt()
        try:
            self.conclude(Terminated(signal.Signals(number).name))
        finally:
            _set_handler(number, signal.SIG_DFL)
            signal.raise_signal(number)
            _exit(128 + number)  # a container's first process does not die of its own signal

    def _replace(self, module: ModuleType, name: str, function: Callable[..., object]) -> None:
        # Named as the original, so that `Pool(initializer=signal.signal)` can be pickled.
        function.__module__, function.__qualname__ = module.__name__, name
        self._undo.enter_context(patched(module, name, function))

    def _take_signals(self) -> None:
        wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._undo.enter_context(self._wakeup_writer).setblocking(False)
        self._undo.callback(
            signal.set_wakeup_fd, signal.set_wakeup_fd(self._wakeup_writer.fileno())
        )
        # Not a `threading.Thread`, which the program would see, and might join.
        _thread.start_new_thread(self._watch, (wakeup_reader,))
        self._replace(signal, "signal", _set_hidden)
        self._replace(signal, "getsignal", _get_hidden)
        for number in [*_SIGNALS, HALT] if self._halt and HALT else _SIGNALS:
            self._undo.callback(_give_back, number)
            if _get_handler(number) == signal.SIG_DFL:
                _set_handler(number, _on_signal)

    def _watch(self, wakeup_reader: socket.socket) -> None:
        """Python handles a signal between two lines, and a hung collective has no next line."""
        with wakeup_reader, contextlib.suppress(OSError):  # a daemon closes every descriptor
            while received := wakeup_reader.recv(1):
                number, deadline = received[0], time.monotonic() + _PATIENCE_SECONDS
                while _get_handler(number) is _on_signal:
                    if time.monotonic() > deadline:
                        if self._halt and number == HALT:
                            self._halt()
                        self._exit_while_stuck(number)
                    time.sleep(0.01)
                    if not self._is_concluding:
                        _thread.interrupt_main(signal.Signals(number))

    def _exit_while_stuck(self, number: int) -> NoReturn:
        """Closing the session reads from the device, which may be the very thing that hangs."""
        ending = Terminated(signal.Signals(number).name)
        _thread.start_new_thread(self.exit, (ending, 128 + number))
        time.sleep(_PATIENCE_SECONDS)
        try:
            self._report(ending)
        finally:
            _exit(128 + number)

    def ignore_programs_handlers(self) -> None:
        """From here on a signal runs none of the program, whose handler may save a checkpoint."""
        if threading.current_thread() is threading.main_thread():
            _set_handler(signal.SIGINT, signal.default_int_handler)
            for number in _SIGNALS:
                if callable(_get_handler(number)):
                    _set_handler(number, _on_signal)


def _report_so_far(session: Session) -> Report:
    """A report from the facts that have arrived, made without the device or the recorder's lock."""
    if not (session.is_open and session.recorder):
        return session.report
    facts = session.recorder.facts
    facts.ending.cut_short = facts.ending.interrupted = True
    report = diagnose(facts, session.options, session.recorder.state.guard.note)
    return replace(report, gaps=(*report.gaps, _STUCK))


# The replacements are functions: a forked child may hold its parent's `from os import _exit`.


def _conclude_and_exit(status: int) -> NoReturn:
    if _installed:
        _installed[-1].exit(SystemExit(status), status)
    _exit(status)


def _on_signal(number: int, frame: FrameType | None) -> None:
    _installed[-1].on_signal(number, frame)


def _get_hidden(signalnum: int) -> Any:
    handler = _get_handler(signalnum)
    return signal.SIG_DFL if handler is _on_signal else handler


def _set_hidden(signalnum: int, handler: Any) -> Any:
    before = _get_hidden(signalnum)
    ours = _installed and signalnum in _SIGNALS and handler == signal.SIG_DFL
    _set_handler(signalnum, _on_signal if ours else handler)
    return before


def _give_back(number: int) -> None:
    if _get_handler(number) is _on_signal:
        _set_handler(number, signal.SIG_DFL)


def _is_recording(frame: FrameType | None) -> bool:
    """Whether the recorder is in the middle of something, such as a backward."""
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    inner = itertools.takewhile(lambda file: not file.startswith(_CLI), files)
    return any(file.startswith(_PACKAGE) and not file.startswith(_LAUNCH) for file in inner)


def _before_fork() -> None:
    """A child that is terminated at once would lose the signal, and wake its parent's watcher."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS if _installed else ())


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    for exits in _installed[::-1]:
        exits.__exit__()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
