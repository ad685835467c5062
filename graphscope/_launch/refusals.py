"""Recognising an error that the sandbox caused, and that is no fault of the program."""

from __future__ import annotations

import os
import re
import subprocess
import traceback

from graphscope._launch import redirect

# Compiled code and subprocesses tell of a refused write only in words.
_REFUSED = re.compile(r"Permission denied|cannot be opened|readonly database|cross-device link")
_MISSING = re.compile(r"No such file|does not exist|Directory nonexistent")


def explanation(error: BaseException | None, stderr: str = "") -> str:
    """What the sandbox did to cause this error, and what to do about it. Otherwise empty."""
    sandbox = redirect.installed
    if error is None or sandbox is None:
        return ""
    words = "".join(traceback.format_exception(error))  # with its causes
    if isinstance(error, subprocess.CalledProcessError):
        words += f"{error.stderr or ''} {stderr}"
    named = re.findall(r"""[^\s'",:]+""", f"{error} {stderr}")
    paths = (path for each in named for path in (each, os.path.dirname(each)) if path)
    if _MISSING.search(words) and (path := next(filter(sandbox.made, paths), None)):
        return (
            f"The program made {path} in this run, so it exists only in a scratch folder, where "
            "compiled code and other commands do not look.\n"
            "Create it beforehand, and then run graphscope again."
        )
    if sandbox.confined and _REFUSED.search(words):
        return (
            "This run was not allowed that side effect, so nothing was touched.\n"
            "To allow it, run graphscope on a copy of your files, with --allow-side-effects."
        )
    return ""
