"""Ending a program and the processes that it has started, without running any more of it."""

from __future__ import annotations

import contextlib
import multiprocessing.synchronize
import multiprocessing.util
import os
import signal
import sys
from collections.abc import Callable

import psutil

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
