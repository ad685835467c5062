"""Leaving a program's files whole when `run` ends it early.

Nothing tells a checkpoint that is half written from a log that stays open for the whole run. So a
file is waited for while another thread or a child has it open and it keeps changing.
"""

from __future__ import annotations

import _thread
import contextlib
import gc
import io
import os
import stat
import subprocess
import sys
import tarfile
import threading
import time
import traceback
import types
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import psutil

# All in seconds.
_POLL = 0.02
_GLANCE = 0.5  # for a file that no other thread is known to use, and between a writer's files
_UNCHANGED = 10  # after which a file that stays open counts as idle
_TEXT = 30  # after which a text file that keeps growing counts as a log
_TOTAL = 600

_WAITING_MODULES = (
    *("threading", "queue", "selectors", "concurrent.futures.thread", "multiprocessing."),
    "graphscope._cli.",
)
_REFERENCE_DEPTH = 5  # from a thread's variable to a raw file, as in `self.writer.fp.buffer.raw`
_NOT_FOLLOWED = (types.ModuleType, type, types.FunctionType, types.FrameType)
_ARCHIVES = (zipfile.ZipFile, tarfile.TarFile)


@dataclass
class _Watch:
    """A file that is open for writing."""

    version: object  # its size and time
    first_seen: float
    last_change: float
    patience: float  # how long it may stay unchanged


class OpenFiles:
    """The files that a program opens. Make this before the program starts.

    What is open by then is not the program's to close: a forked child that flushed its parent's
    buffers would write their contents twice.
    """

    def __init__(self, children: Iterable[psutil.Process], say: Callable[[str], object]) -> None:
        self._children = children
        self._say = say
        self._started = time.time()
        self._inherited = {(each.fd, each.path) for each in _files_of(psutil.Process())}
        self._watches: dict[str, _Watch] = {}
        self._said: set[str] = set()
        self._deadline: float | None = None

    def wait_for_writers(self) -> None:
        """Let other threads and the children finish their files. Ctrl-C ends the wait for good."""
        now = time.monotonic()
        is_first = self._deadline is None
        self._deadline = now + _TOTAL if self._deadline is None else self._deadline
        calm_at = now + _GLANCE * (is_first and any(map(_is_busy, _other_threads())))
        try:
            while (now := time.monotonic()) < self._deadline:
                if self._is_any_unfinished(now):
                    calm_at = now + _GLANCE
                elif now >= calm_at:
                    return
                time.sleep(_POLL)
        except KeyboardInterrupt:
            self._deadline = 0

    def _is_any_unfinished(self, now: float) -> bool:
        own = self._written_by(psutil.Process())
        # A forked child, such as a DataLoader worker, has all the files of its parent too.
        writers = {
            path: child for child in self._children for _, path in self._written_by(child) - own
        }
        paths = {path for _, path in own} | set(writers)
        if new := paths - set(self._watches):
            patience = _patience_for(new - set(writers)) | dict.fromkeys(writers, _UNCHANGED)
            self._watches |= {p: _Watch(_version(p), now, now, patience[p]) for p in new}
            _close_input_of({writers[path].pid for path in new & set(writers)})
        unfinished = [path for path in sorted(paths) if self._is_unfinished(path, now)]
        for path in set(unfinished) - self._said:
            if now - self._watches[path].first_seen > _GLANCE:
                self._said.add(path)
                self._say(f"graphscope: waiting for {path} to be written; Ctrl-C ends the wait")
        return bool(unfinished)

    def _is_unfinished(self, path: str, now: float) -> bool:
        watch, version = self._watches[path], _version(path)
        if version != watch.version:
            watch.version, watch.last_change, watch.patience = version, now, _UNCHANGED
        is_log = now - watch.first_seen > _TEXT and _is_text(path)
        return now - watch.last_change < watch.patience and not is_log

    def _written_by(self, process: psutil.Process) -> set[tuple[int, str]]:
        """The descriptor and the path of each file. Only Linux tells how a file was opened."""
        inherited = {path for number, path in self._inherited if number in (1, 2)}
        return {
            (each.fd, each.path)
            for each in _files_of(process)
            if not (each.path.startswith("/dev/shm/") or each.path in inherited)
            and (each.mode != "r" if hasattr(each, "mode") else _changed(each.path) > self._started)
        } - self._inherited

    def close(self) -> None:
        """Flush and close the program's Python files, as leaving their `with` blocks would."""
        threading.excepthook = lambda _: None  # a thread may still try to write to one
        now_open = {(each.fd, each.path) for each in _files_of(psutil.Process())}
        spared = {None, *(number for number, _ in now_open & self._inherited)}
        files = [
            each for each in _instances(io.IOBase, *_ARCHIVES) if _descriptor(each) not in spared
        ]
        files.sort(key=_depth)
        for method in ("flush", "close"):
            for file in files:
                with contextlib.suppress(Exception):  # it may be of any class, and in any state
                    getattr(file, method)()


def _patience_for(paths: set[str]) -> dict[str, float]:
    """For how long each of this process's files may stay unchanged, and still be waited for."""
    threads = _other_threads()
    if not (paths and threads):
        return dict.fromkeys(paths, 0)
    is_any_busy = any(map(_is_busy, threads))
    in_python = set(map(_identity, _instances(io.FileIO)))
    in_use = {_identity(file) for thread in threads for file in _files_used_by(thread)}

    def patience(path: str) -> float:
        identity = _identity(path)
        # torch.save writes from compiled code, and so has no Python file.
        if identity in in_use or (is_any_busy and identity not in in_python):
            return _UNCHANGED
        return _GLANCE * is_any_busy

    return {path: patience(path) for path in paths}


def _other_threads() -> list[types.FrameType]:
    """The innermost frame of each."""
    return [frame for each, frame in sys._current_frames().items() if each != threading.get_ident()]


def _is_busy(thread: types.FrameType) -> bool:
    return not str(thread.f_globals.get("__name__")).startswith(_WAITING_MODULES)


def _files_used_by(thread: types.FrameType) -> list[Any]:
    """The files in its variables. If it is busy, also those that these variables lead to."""
    frames = (frame for frame, _ in traceback.walk_stack(thread))
    level = [value for frame in frames for value in list(frame.f_locals.values())]
    reached: dict[int, object] = {}
    for _ in range(_REFERENCE_DEPTH if _is_busy(thread) else 1):
        new = {id(each): each for each in level if id(each) not in reached}
        reached |= new
        level = gc.get_referents(
            *(v for v in new.values() if not issubclass(type(v), _NOT_FOLLOWED))
        )
    return [each for each in reached.values() if issubclass(type(each), io.IOBase)]


def _close_input_of(children: set[int]) -> None:
    """A child such as `gzip` or `ffmpeg` finishes its file only when its input ends."""
    if children:
        in_use = [file for thread in _other_threads() for file in _files_used_by(thread)]
        for process in _instances(subprocess.Popen):
            if process.pid in children and process.stdin and process.stdin not in in_use:
                _thread.start_new_thread(process.stdin.close, ())  # the pipe may be full


def _instances(*kinds: Any) -> list[Any]:
    """By `type`, because `isinstance` would make a lazy proxy load its target."""
    everything = gc.get_objects()
    wanted = {kind for kind in set(map(type, everything)) if issubclass(kind, kinds)}
    return [each for each in everything if type(each) in wanted]


def _depth(file: object) -> int:
    """An archive or a compressor writes a trailer as it closes, so it closes before its file."""
    if isinstance(file, io.TextIOWrapper):
        return 0
    if isinstance(file, _ARCHIVES):
        return 1
    return 3 if isinstance(file, io.BufferedWriter | io.BufferedRandom | io.FileIO) else 2


def _descriptor(file: Any) -> int | None:
    """That of a regular file which is open for writing."""
    with contextlib.suppress(Exception):  # it is closed, or has no descriptor
        if isinstance(file, _ARCHIVES):
            file = file.fp if isinstance(file, zipfile.ZipFile) else file.fileobj
        if file.writable() and stat.S_ISREG(os.fstat(number := file.fileno()).st_mode):
            return int(number)
    return None


def _files_of(process: psutil.Process) -> list[Any]:
    """None for a process that has been suspended, because it will write no more."""
    try:
        return [] if process.status() == psutil.STATUS_STOPPED else process.open_files()
    except psutil.Error:  # it has ended
        return []


def _status(file: Any) -> os.stat_result | None:
    with contextlib.suppress(OSError, TypeError):
        return os.stat(file if isinstance(file, str) else _descriptor(file))  # type: ignore[arg-type]
    return None


def _identity(file: Any) -> object:
    return (status := _status(file)) and (status.st_dev, status.st_ino)


def _version(path: str) -> object:
    return (status := _status(path)) and (status.st_size, status.st_mtime_ns)


def _changed(path: str) -> float:
    return status.st_mtime if (status := _status(path)) else 0


def _is_text(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return b"\0" not in file.read(4096)
    return False
