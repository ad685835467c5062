"""Noticing that the reference read one of the working tree's changed files, past the redirect.

Compiled code, such as a tokenizer's, opens files by itself. Both runs would then get the new file,
and agree. Linux's inotify tells of every `open` of a file, whoever makes it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

_IN_OPEN, _IN_DONT_FOLLOW, _IN_ONESHOT = 0x20, 0x0200_0000, 0x8000_0000  # from sys/inotify.h
_EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie, and the length of a name


@contextlib.contextmanager
def watched(paths: Iterable[Path]) -> Iterator[dict[Path, bool | None]]:
    """After the block, the result says whether each file was opened, or None if that is unknown."""
    opened: dict[Path, bool | None] = dict.fromkeys(path for path in paths if path.is_file())
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    queue = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if libc else -1
    if not libc or queue < 0:
        yield opened
        return
    mask = ctypes.c_uint32(_IN_OPEN | _IN_DONT_FOLLOW | _IN_ONESHOT)
    with open(queue, "rb", buffering=0) as events:
        watches = {path: libc.inotify_add_watch(queue, os.fsencode(path), mask) for path in opened}
        yield opened
        content = b"".join(iter(lambda: events.read(2**16), None))
    # An event has a name only if a folder is watched, so these all have the same size.
    seen = {watch for watch, kind, _, _ in _EVENT.iter_unpack(content) if kind & _IN_OPEN}
    opened.update({path: watch in seen for path, watch in watches.items() if watch >= 0})
