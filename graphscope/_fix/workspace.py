"""The user's files: read as they are, edited in memory, and written only on request."""

from __future__ import annotations

import difflib
import io
import os
import stat
import sysconfig
import time
import tokenize
from dataclasses import dataclass
from pathlib import Path

from graphscope._facts.places import is_installed
from graphscope._fix.edits import editor
from graphscope._fix.edits.editor import Patch
from graphscope._report.storage import write_atomically

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


class WorkspaceError(Exception):
    """Why a file cannot be edited."""


def relative_name(path: str) -> str:
    try:
        return os.path.relpath(path)
    except ValueError:  # it is on another drive
        return path


@dataclass(frozen=True)
class _OriginalFile:
    """A file as it was first read."""

    content: bytes
    encoding: str

    @property
    def text(self) -> str:
        return self.content.decode(self.encoding)


class Workspace:
    """Holds the original of each file that an edit touches."""

    def __init__(self, started: float) -> None:
        self._started = started
        self._originals: dict[str, _OriginalFile] = {}

    def edited(self, texts: dict[str, str], patch: Patch) -> dict[str, str]:
        """The edited files' texts, with one more patch."""
        result = dict(texts)
        for file in dict.fromkeys(edit.file for edit in patch):
            path = os.path.realpath(file)
            text = texts.get(path) or self._original(path).text
            result[path] = editor.apply(text, (edit for edit in patch if edit.file == file))
        return result

    def _original(self, path: str) -> _OriginalFile:
        if path not in self._originals:
            if is_installed(path) or Path(path).is_relative_to(sysconfig.get_path("stdlib")):
                raise WorkspaceError(f"{path} is installed code, not one of your files")
            content = Path(path).read_bytes()
            # A file may be dated in the future. Its ctime tells then, except on Windows.
            modified, changed = os.path.getmtime(path), os.path.getctime(path)
            if modified > self._started and (modified <= time.time() or changed > self._started):
                raise WorkspaceError(f"{path} changed while the program was running")
            encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
            if content.decode(encoding).encode(encoding) != content:
                raise WorkspaceError(f"{path} would not keep its bytes if written as {encoding}")
            self._originals[path] = _OriginalFile(content, encoding)
        return self._originals[path]

    def diff(self, texts: dict[str, str]) -> bytes:
        """A unified diff in each file's own bytes, for `git apply` in the current folder."""
        chunks = []
        for path, text in texts.items():
            original = self._originals[path]
            name = os.fsencode(Path(relative_name(path)).as_posix())
            old, new = (
                io.BytesIO(b).readlines()
                for b in (original.content, text.encode(original.encoding))
            )
            for line in difflib.diff_bytes(
                difflib.unified_diff, old, new, b"a/" + name, b"b/" + name
            ):
                chunks.append(
                    line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
                )
        return b"".join(chunks)

    def write(self, texts: dict[str, str]) -> None:
        for path in texts:
            if Path(path).read_bytes() != self._originals[path].content:
                raise WorkspaceError(f"{path} changed in the meantime")
            # The mode as well: neither root nor a rename would be stopped by it.
            if not (os.access(path, os.W_OK) and os.stat(path).st_mode & _WRITABLE):
                raise WorkspaceError(f"{path} is read-only")
        for path, text in texts.items():
            content = text.encode(self._originals[path].encoding)
            if os.stat(path).st_nlink > 1:  # a rename would part it from its other names
                Path(path).write_bytes(content)
            else:
                write_atomically(Path(path), content)
