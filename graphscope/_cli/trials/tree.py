"""Noticing the writes that no overlay sees: those of other processes, and of compiled code."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Iterable

MAX_FILES = 100_000
_SKIPPED = {".git", "__pycache__"}


class Tree:
    """The sizes and times of the files under some folders, nearest first. Taken around each run."""

    def __init__(self, folders: Iterable[str], scratch: str) -> None:
        self._files: dict[str, tuple[int, int]] = {}
        streams = _own_streams()
        queue, seen = deque(folders), {scratch}
        while queue and len(self._files) < MAX_FILES:
            folder = queue.popleft()
            if folder in seen or os.path.exists(os.path.join(folder, "pyvenv.cfg")):
                continue
            seen.add(folder)
            with contextlib.suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        queue += [entry.path] * (entry.name not in _SKIPPED)
                    elif (
                        (at := entry.stat(follow_symlinks=False)).st_dev,
                        at.st_ino,
                    ) not in streams:
                        self._files[entry.path] = at.st_size, at.st_mtime_ns
        self.complete = not queue

    def changes_since(self, earlier: Tree) -> list[str]:
        differing = self._files.items() ^ earlier._files.items()
        both = self._files.keys() & earlier._files.keys()
        whole = self.complete and earlier.complete  # or else the two may have stopped apart
        return sorted({path for path, _ in differing if whole or path in both})


def _own_streams() -> set[tuple[int, int]]:
    """`graphscope fix train.py > edits.diff` changes that file itself."""
    return {(at.st_dev, at.st_ino) for at in map(os.fstat, (1, 2)) if at.st_ino}
