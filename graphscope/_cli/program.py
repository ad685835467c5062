"""Reading the program to run from a command line."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import shlex
import subprocess
from collections.abc import Sequence

from graphscope._cli.misuse import MisuseError
from graphscope._launch.program import Program


def program_of(words: Sequence[str], is_module: bool) -> Program:
    """`words` are a script or a module's name, and then its arguments."""
    words = words[1:] if words and words[0] == "--" else words
    if not words:
        raise MisuseError("there is no program to run: name a script, or -m and a module")
    target, *arguments = words
    if is_module:
        top = target.partition(".")[0]
        here = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) if top else None
        if not top or (here is None and importlib.util.find_spec(top) is None):
            raise MisuseError(f"there is no module named {target!r}")
    elif not os.path.exists(target):
        raise MisuseError(f"cannot open {target!r}: no such file")
    return Program(target, tuple(arguments), is_module)


def split_command(command: str, *, windows: bool = os.name == "nt") -> list[str]:
    """The words of a command. On Windows, a backslash separates folders and escapes nothing."""
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if windows:
        words.escape = ""
    return list(words)


def join_command(words: Sequence[str], *, windows: bool = os.name == "nt") -> str:
    """A command as the user would type it. cmd.exe does not remove single quotes."""
    return subprocess.list2cmdline(words) if windows else shlex.join(words)
