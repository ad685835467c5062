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
            if folder not in seen:
                seen.add(folder)
                queue += self._add(folder, streams)
        self.complete = not queue

    def _add(self, folder: str, streams: set[tuple[int, int]]) -> list[str]:
        """Note the files in a folder, and return the folders in it."""
        folders = []
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                if not entry.is_dir(follow_symlinks=False):
                    if (status.st_dev, status.st_ino) not in streams:
                        self._files[entry.path] = status.st_size, status.st_mtime_ns
                elif entry.name not in _SKIPPED and not os.path.exists(f"{entry.path}/pyvenv.cfg"):
                    folders.append(entry.path)
        return folders

    def changes_since(self, earlier: Tree) -> list[str]:
        differing = self._files.items() ^ earlier._files.items()
        both = self._files.keys() & earlier._files.keys()
        whole = self.complete and earlier.complete  # or else the two may have stopped apart
        return sorted({path for path, _ in differing if whole or path in both})


def _own_streams() -> set[tuple[int, int]]:
    """`graphscope fix train.py > edits.diff` changes that file itself."""
    return {(at.st_dev, at.st_ino) for at in map(os.fstat, (1, 2)) if at.st_ino}
