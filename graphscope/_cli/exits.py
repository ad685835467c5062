"""How a traced program ends: by a signal, by `os._exit`, or by our stopping it."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import multiprocessing.synchronize
import multiprocessing.util
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any, NoReturn, Self

import psutil

from graphscope._patching import patched

# Giving the diagnosis even if a signal or `os._exit` ends the process without unwinding.

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Asks a child for its report. Programs handle SIGTERM, often by saving, and leave this one alone.
HALT = getattr(signal, "SIGURG", None)
_PATIENCE_SECONDS = 3
_CLI = os.path.dirname(__file__)
_PACKAGE = os.path.dirname(_CLI) + os.sep

_exit, _set_handler, _get_handler = os._exit, signal.signal, signal.getsignal
_installed: list[ExitHandler] = []
_forking = threading.local()


class Terminated(KeyboardInterrupt):
    """What a trace is told of a signal. It is never raised: no `finally` of the program runs."""


class ExitHandler:
    """Calls `callback` once, however the process ends. `run` and its children each have one.

    `callback` is given what ended the program, and returns an exit status. It stands in for a
    signal's default action only: a program that sets, reads or chains handlers never meets it.
    `halt` is called for the signal `HALT`.
    """

    def __init__(
        self,
        callback: Callable[[BaseException | None], int],
        halt: Callable[[], NoReturn] | None = None,
    ) -> None:
        self._callback = callback
        self._halt = halt
        self._status: int | None = None
        self._lock = threading.RLock()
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

    def conclude(self, ending: BaseException | None) -> int:
        if os.getpid() != self._pid:  # the program forked, and this copy has come to its end
            return 0
        with self._lock:
            if self._status is None:
                self._is_concluding, self._status = True, 0
                try:
                    self._status = self._callback(ending)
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
                        self.exit(Terminated(signal.Signals(number).name), 128 + number)
                    time.sleep(0.01)
                    if not self._is_concluding:
                        _thread.interrupt_main(signal.Signals(number))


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
    return any(file.startswith(_PACKAGE) for file in inner)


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


# Ending a program and the processes that it has started, without running any more of it.

_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, no handler sees that one either
# These free shared memory once the others have gone, and then end by themselves.
_JANITORS = ("resource_tracker", "torch_shm_manager")


class Descendants:
    """Those that start after this is made. An earlier one, as in `> >(tee)`, is the shell's."""

    def __init__(self) -> None:
        self._earlier = set(psutil.Process().children())

    def kill(self) -> None:
        """SIGKILL, as a handler of SIGTERM may save a checkpoint. The caller must exit at once."""
        suspend_children(but={child.pid for child in self._earlier}.__contains__)
        release_semaphores()
        doomed = []
        for child in set(psutil.Process().children()) - self._earlier:
            with contextlib.suppress(psutil.Error):  # it has ended meanwhile
                doomed += [child, *child.children(recursive=True)]
        pids = [process.pid for process in doomed if not _is_janitor(process)]
        # Keep the GIL from here on: a thread that waits for a child would go on to its `finally`.
        sys.setswitchinterval(1)
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, _KILL)


def suspend_children(but: Callable[[int], bool]) -> None:
    for child in psutil.Process().children():
        if not (but(child.pid) or _is_janitor(child)):
            with contextlib.suppress(psutil.Error):
                child.suspend()


def _is_janitor(process: psutil.Process) -> bool:
    try:
        return any(name in " ".join(process.cmdline()) for name in _JANITORS)
    except psutil.Error:
        return False


def release_semaphores() -> None:
    """The one exit handler that still runs, or the resource tracker would warn of a leak."""
    cleanup = multiprocessing.synchronize.SemLock._cleanup  # type: ignore[attr-defined]
    for finalizer in list(multiprocessing.util._finalizer_registry.values()):  # type: ignore[attr-defined]
        if finalizer._callback is cleanup:
            finalizer()
