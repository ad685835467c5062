"""Ending the processes that a program has started, without running any more of it."""

from __future__ import annotations

import contextlib

import psutil

# These free shared memory once the others have gone, and then end by themselves.
_JANITORS = ("resource_tracker", "torch_shm_manager")


class Descendants:
    """Those that start after this is made. An earlier one, as in `> >(tee)`, is the shell's."""

    def __init__(self) -> None:
        self._earlier = set(psutil.Process().children())

    def kill(self) -> None:
        """SIGKILL, as a handler of SIGTERM may save a checkpoint."""
        doomed = []
        for child in set(psutil.Process().children()) - self._earlier:
            with contextlib.suppress(psutil.Error):  # it has ended meanwhile
                doomed += [child, *child.children(recursive=True)]
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                if not any(name in " ".join(process.cmdline()) for name in _JANITORS):
                    process.kill()
