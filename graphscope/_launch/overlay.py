"""A copy-on-write view of the file system: writes land in a scratch folder, reads fall through."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import shutil

_LARGE = 2**25  # bytes; a larger file is not copied merely because it was opened for updating
_MAX_LINKS = 40


class Overlay:
    """Says which path stands for the one that the program names.

    Each real path has a twin in `folder`, unless it is a device or lies in a `writable` folder.
    The program is shown the twin if that exists, or if the program has removed the real one. All of
    this is kept on disk, so every process of a run sees the same files.
    """

    def __init__(self, folder: str, writable: list[str]) -> None:
        self._twins = os.path.join(folder, "files")
        self._writable = frozenset(writable)
        self._removals = os.path.join(folder, "removed")  # real paths, each ended by a zero byte
        self._removed: set[str] = set()
        self._bytes_read = 0

    def is_writable(self, path: str) -> bool:
        return _is_device(path) or not self._writable.isdisjoint(_lineage(path))

    def is_large_original(self, path: str) -> bool:
        shown = self._shown(self._resolve(path, True))
        large = os.path.isfile(shown) and os.path.getsize(shown) > _LARGE
        return large and not self.is_writable(shown)

    def reading(self, path: str, *, follow: bool = True) -> str:
        if not os.path.isdir(self._twins):  # nothing has been written or removed yet
            return path
        shown = self._shown(self._resolve(path, follow))
        untouched = os.path.realpath(path) if follow else os.path.abspath(path)
        return path if shown == untouched or _is_device(path) else shown

    def writing(self, path: str, *, keep: bool = True, follow: bool = True) -> str:
        """The twin, ready to be written. With `keep`, it starts as a copy of the file."""
        real = self._resolve(path, follow)
        if _is_device(path) or self.is_writable(real):
            return path
        twin, shown = self._twin(real), self._shown(real)
        if os.path.isdir(self._shown(os.path.dirname(real))):
            os.makedirs(os.path.dirname(twin), exist_ok=True)
        if shown != twin and os.path.isdir(real) and not os.path.islink(real):
            os.makedirs(twin, exist_ok=True)
        elif shown != twin and keep and os.path.lexists(real):
            shutil.copy2(real, twin, follow_symlinks=False)
        return twin

    def names_in(self, path: str) -> list[str] | None:
        """A folder's listing, or None if the program has changed nothing in it."""
        real = self._resolve(path, True)
        twin = self._twin(real)
        if not os.path.isdir(twin) and not self._removed:
            return None
        names = dict.fromkeys(os.listdir(self._shown(real)))
        names.update(dict.fromkeys(os.listdir(twin) if os.path.isdir(twin) else ()))
        return [name for name in names if os.path.lexists(self._shown(os.path.join(real, name)))]

    def remove(self, path: str) -> None:
        """A file, a link, or a folder with all that is in it."""
        real = self._resolve(path, False)
        if not os.path.lexists(self._shown(real)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        twin = self._twin(real)
        if os.path.isdir(twin) and not os.path.islink(twin):
            shutil.rmtree(twin)
        elif os.path.lexists(twin):
            os.remove(twin)
        if twin != real:
            self._note_removed(real)

    def rename(self, source: str, target: str) -> None:
        moved = self._copy_whole(source)
        destination = self.writing(target, keep=False, follow=False)
        if moved == destination:
            return
        try:
            os.replace(moved, destination)
        except OSError as error:
            if error.errno != errno.EXDEV:  # a cache may be on another disk than the twins
                raise
            shutil.move(moved, destination)
        self._note_removed(*(self._resolve(each, False) for each in (source, target)))

    def _note_removed(self, *paths: str) -> None:
        os.makedirs(self._twins, exist_ok=True)
        with open(self._removals, "ab", buffering=0) as file:
            file.write(b"".join(os.fsencode(path) + b"\0" for path in paths))
        self._removed.update(paths)

    def _read_removals(self) -> None:
        """Catch up with what the other processes of this run have removed."""
        start = self._bytes_read
        with contextlib.suppress(FileNotFoundError):
            if os.path.getsize(self._removals) > start:
                with open(self._removals, "rb") as file:
                    file.seek(start)
                    *paths, unfinished = file.read().split(b"\0")
                    self._removed.update(map(os.fsdecode, paths))
                    self._bytes_read = file.tell() - len(unfinished)

    def _copy_whole(self, path: str) -> str:
        twin = self.writing(path, follow=False)
        if os.path.isdir(twin) and not os.path.islink(twin):
            for name in self.names_in(path) or ():
                self._copy_whole(os.path.join(path, name))
        return twin

    def _resolve(self, path: str, follow: bool) -> str:
        self._read_removals()
        return self._real_path(path, follow, 0)

    def _real_path(self, path: str, follow: bool, links: int) -> str:
        """`realpath` as the program sees it: through its own links, and from a twin's inside."""
        whole = path if os.path.isabs(path) else os.path.join(self.unmapped(os.getcwd()), path)
        parent, name = os.path.split(self.unmapped(whole))
        if parent == self.unmapped(whole):
            return parent
        parent = self._real_path(parent, True, links)
        real = os.path.normpath(os.path.join(parent, name))
        if not (follow and os.path.islink(shown := self._shown(real))):
            return real
        if links == _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        return self._real_path(os.path.join(parent, os.readlink(shown)), True, links + 1)

    def _shown(self, real: str) -> str:
        twin = self._twin(real)
        if self._removed and not self._removed.isdisjoint(_lineage(real)):
            return twin
        # A real folder stays itself, for the sake of what reads from it unseen.
        return twin if os.path.lexists(twin) and not os.path.isdir(real) else real

    def _twin(self, real: str) -> str:
        if self.is_writable(real):
            return real
        drive, rest = os.path.splitdrive(real)
        return os.path.join(self._twins, drive.encode().hex() or "_", rest.lstrip(os.sep))

    def unmapped(self, path: str) -> str:
        """The real path that a twin stands for."""
        if not path.startswith(self._twins + os.sep):
            return path
        drive, _, rest = path[len(self._twins) + 1 :].partition(os.sep)
        return bytes.fromhex(drive.strip("_")).decode() + os.sep + rest


def _is_device(path: str) -> bool:
    """Ask before following links: `/dev/stdout` means something else once it is followed."""
    if os.path.basename(path).lower() == os.devnull:  # on Windows, "nul" is in every folder
        return True
    return path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm/")


@functools.lru_cache(maxsize=4096)
def _lineage(path: str) -> tuple[str, ...]:
    parent = os.path.dirname(path)
    return (path,) if parent == path else (path, *_lineage(parent))
