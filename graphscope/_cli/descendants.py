"""Ending the processes that a program has started, without running any more of them."""

from __future__ import annotations

import contextlib
import multiprocessing.synchronize
import multiprocessing.util
import os
import signal
import sys
from collections.abc import Callable, Iterator

import psutil

_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)  # on Windows, no handler sees that one either
# These free shared memory once the others have gone, and then end by themselves.
_JANITORS = ("resource_tracker", "torch_shm_manager")


class Descendants:
    """Those that start after this is made. An earlier one, as in `> >(tee)`, is the shell's.

    A process that has started a session of its own is meant to outlive the program, so it does not
    count.
    """

    def __init__(self) -> None:
        self._earlier = set(psutil.Process().children())

    def __iter__(self) -> Iterator[psutil.Process]:
        for child in self._children():
            with contextlib.suppress(psutil.Error):  # it has ended meanwhile
                yield from filter(_ends_with_us, [child, *child.children(recursive=True)])

    def _children(self) -> set[psutil.Process]:
        return set(psutil.Process().children()) - self._earlier

    def suspend_children(self, but: Callable[[int], bool] = lambda _: False) -> None:
        for child in filter(_ends_with_us, self._children()):
            if not but(child.pid):
                with contextlib.suppress(psutil.Error):
                    child.suspend()

    def kill(self) -> None:
        """SIGKILL, as a handler of SIGTERM may save a checkpoint. The caller must exit at once."""
        release_semaphores()
        pids = [process.pid for process in self]
        # Keep the GIL from here on: a thread that waits for a child would go on to its `finally`.
        sys.setswitchinterval(1)
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, _KILL)


def _ends_with_us(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        if hasattr(os, "getsid") and os.getsid(process.pid) != os.getsid(0):
            return False
        return not any(name in " ".join(process.cmdline()) for name in _JANITORS)
    return True


def release_semaphores() -> None:
    """The one exit handler that still runs, or the resource tracker would warn of a leak."""
    cleanup = multiprocessing.synchronize.SemLock._cleanup  # type: ignore[attr-defined]
    for finalizer in list(multiprocessing.util._finalizer_registry.values()):  # type: ignore[attr-defined]
        if finalizer._callback is cleanup:
            finalizer()
