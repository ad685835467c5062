"""Having a say before the process ends without unwinding: by a signal, or by `os._exit`."""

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
from types import FrameType
from typing import Any, NoReturn, Self

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_PATIENCE_SECONDS = 3
_CLI = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(_CLI) + os.sep

_exit, _set_handler, _get_handler = os._exit, signal.signal, signal.getsignal
_installed: list[LastWords] = []


class Terminated(KeyboardInterrupt):
    """What a trace is told of a signal. It is never raised: no `finally` of the program runs."""


class LastWords:
    """Calls `speak` once, however the block's process ends. `run` and its children each have one.

    `speak` is given what ended the program, and returns an exit status. It stands in for a signal's
    default action only: a program that sets, reads or chains handlers never meets it.
    """

    def __init__(self, speak: Callable[[BaseException | None], int]) -> None:
        self._speak = speak
        self._status: int | None = None
        self._speaking = threading.RLock()
        self._undo = contextlib.ExitStack()
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        _installed.append(self)
        self._undo.callback(_installed.remove, self)
        self._replace(os, "_exit", self._on_exit)
        if threading.current_thread() is threading.main_thread():
            self._take_signals()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def say(self, ending: BaseException | None) -> int:
        if os.getpid() != self._pid:  # the program forked, and this copy has come to its end
            return 0
        with self._speaking:
            if self._status is None:
                self._status = 0
                self._status = self._speak(ending)
            return self._status

    def exit(self, ending: BaseException | None, status: int = 0) -> NoReturn:
        """Speak, and end the process. Any thread may call it."""
        try:
            ours = self.say(ending)
            status = status or ours
        finally:
            _exit(status)

    def _on_exit(self, status: int) -> NoReturn:
        self.exit(SystemExit(status), status)

    def _replace(self, owner: object, name: str, replacement: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, replacement)

    def _take_signals(self) -> None:
        bell, self._rope = socket.socketpair()
        self._undo.enter_context(self._rope).setblocking(False)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._rope.fileno()))
        # Not a `threading.Thread`, which the program would see, and might join.
        _thread.start_new_thread(self._watch, (bell,))

        def hidden(handler: Any) -> Any:
            return signal.SIG_DFL if handler == self._on_signal else handler

        def set_handler(number: int, handler: Any, /) -> Any:
            ours = number in _SIGNALS and handler == signal.SIG_DFL and self in _installed
            return hidden(_set_handler(number, self._on_signal if ours else handler))

        self._replace(signal, "signal", set_handler)
        self._replace(signal, "getsignal", lambda number, /: hidden(_get_handler(number)))
        for number in _SIGNALS:
            self._undo.callback(self._give_back, number)
            if _get_handler(number) == signal.SIG_DFL:
                _set_handler(number, self._on_signal)

    def _give_back(self, number: int) -> None:
        if _get_handler(number) == self._on_signal:
            _set_handler(number, signal.SIG_DFL)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._status is not None or _is_recording(frame):
            self._rope.send(bytes([number]))  # not now: `_watch` sends it again
            return
        try:
            self.say(Terminated(signal.Signals(number).name))
        finally:
            _set_handler(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _watch(self, bell: socket.socket) -> None:
        """Python handles a signal between two lines, and a hung collective has no next line."""
        with bell:
            while rung := bell.recv(1):
                number, deadline = rung[0], time.monotonic() + _PATIENCE_SECONDS
                while _get_handler(number) == self._on_signal:
                    if time.monotonic() > deadline:
                        self.exit(Terminated(signal.Signals(number).name), 128 + number)
                    time.sleep(0.01)
                    if self._status is None:
                        _thread.interrupt_main(signal.Signals(number))


def _is_recording(frame: FrameType | None) -> bool:
    """Whether the recorder is in the middle of something, such as a backward."""
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    inner = itertools.takewhile(lambda file: not file.startswith(_CLI), files)
    return any(file.startswith(_PACKAGE) for file in inner)


def _leave_in_child() -> None:
    for words in _installed[::-1]:
        words.__exit__()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
