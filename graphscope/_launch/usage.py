"""Recording which of a few files a run opens, and which of their lines it executes.

Every process of the run appends to one log, at once, because any of them may be killed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias

# For each file that was opened, by its real path, the lines of it that ran.
Usage: TypeAlias = dict[str, set[int]]

_LOG = "usage"
# These two stand in place of a line's number.
_OPENED = 0
COMPILED = -1  # torch.compile was used, and Python does not see the lines that it compiles


def read(folder: str, files: list[str]) -> Usage:
    usage: Usage = {}
    compiled: set[int] = set()
    with contextlib.suppress(FileNotFoundError), open(os.path.join(folder, _LOG), "rb") as log:
        for file, line in (map(int, entry.split()) for entry in log):
            (compiled if line == COMPILED else usage.setdefault(files[file], set())).add(line)
    executed = {file: lines - {_OPENED} for file, lines in usage.items()}
    return {file: lines | compiled if lines else lines for file, lines in executed.items()}


def record(folder: str, files: list[str], unmapped: Callable[[str], str]) -> None:
    """From now on, in this process. `unmapped` gives the real path of a redirected one."""
    numbers = {file: number for number, file in enumerate(files)}
    names = set(map(os.path.basename, files))

    @functools.cache
    def note(number: int, line: int) -> None:
        with open(os.path.join(folder, _LOG), "ab", buffering=0) as log:
            log.write(b"%d %d\n" % (number, line))

    def number_of(path: str) -> int | None:
        if os.path.basename(path) not in names:
            return None
        return numbers.get(os.path.realpath(unmapped(path)))

    @functools.cache
    def tracer_for(filename: str) -> Any:
        if (number := number_of(filename)) is None:
            return None

        def on_line(frame: FrameType, event: str, _: object) -> Any:
            if event == "line":
                note(number, frame.f_lineno)
            return on_line

        return on_line

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        return tracer_for(frame.f_code.co_filename)

    def on_audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            if (number := number_of(os.fsdecode(arguments[0]))) is not None:
                note(number, _OPENED)
        elif event == "exec":
            on_exec(getattr(arguments[0], "co_filename", ""))

    def on_exec(filename: str) -> None:
        # Tracing slows every call, so it begins only when one of the files is about to run.
        if tracer_for(filename):
            threading.settrace(on_call)
            sys.settrace(on_call)
        elif filename.startswith("<eval_with_key>"):  # how torch.fx names the code of a graph
            note(0, COMPILED)

    sys.addaudithook(on_audit)
