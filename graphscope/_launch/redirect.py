"""Sending this process's file operations through an `Overlay`, for as long as it lives.

This is what lets an ordinary program save its checkpoints and logs in a sandbox. A write that no
function here sees is refused by `confine`.

This module must not import `tempfile`, which would keep the real `os.unlink`.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import genericpath
import importlib
import itertools
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Self

from graphscope._launch import imports
from graphscope._launch.overlay import Overlay

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

# "module:function": the position and the keyword of its path.
_READERS = {
    **dict.fromkeys(["os:stat", "os:access", "os:chdir", "os:statvfs"], (0, "path")),
    **dict.fromkeys(["os:listxattr", "os:getxattr"], (0, "path")),
    "io:open_code": (0, "path"),
    "torch:load": (0, "f"),
    "torch.jit:load": (0, "f"),
    "safetensors:safe_open": (0, "filename"),
    "pyarrow:memory_map": (0, "path"),
}
_LINK_READERS = dict.fromkeys(["os:lstat", "os:readlink"], (0, "path"))
_UPDATERS = {"os:truncate": (0, "path")}
_ATTRIBUTE_SETTERS = ["os:chmod", "os:chown", "os:utime", "os:setxattr", "os:removexattr"]
_MAKERS = {"os:mkdir": (0, "path"), "os:mkfifo": (0, "path"), "os:symlink": (1, "dst")}
_WRITERS = {
    "torch:save": (1, "f"),
    "torch.jit:ScriptModule.save": (1, "f"),
    "torch.jit:RecursiveScriptModule.save": (1, "f"),
    "safetensors:serialize_file": (1, "filename"),
}

Function = Callable[..., Any]

installed: Redirection | None = None  # this process's, if it is in a sandbox


def install(overlay: Overlay, confined: bool) -> None:
    global installed
    installed = Redirection(overlay, confined)
    installed.install()


class Redirection:
    """Replaces the functions that take a path. `shutil`, `pathlib` and numpy rest on those."""

    def __init__(self, overlay: Overlay, confined: bool) -> None:
        self.confined = confined
        self._overlay = overlay
        self._thread = threading.local()

    def install(self) -> None:
        """Call this as Python starts, because a library keeps the `open` that it first finds."""
        # On Windows these are compiled, and do not go through `os.stat`.
        for name in {"exists", "lexists", "isdir", "isfile", "islink"} & set(vars(genericpath)):
            setattr(os.path, name, getattr(genericpath, name))
        mmap.mmap = _PrivateIfReadOnly  # type: ignore[misc]
        overlay, partial = self._overlay, functools.partial
        handlers: dict[str, Function] = {
            "io:open": self._open,
            "os:open": self._open_descriptor,
            "os:getcwd": lambda getcwd: overlay.unmapped(getcwd()),
            "os:listdir": self._listdir,
            "os:scandir": self._scandir,
            "os:link": self._link,
            **dict.fromkeys(["os:rename", "os:replace"], self._rename),
            **dict.fromkeys(["os:remove", "os:unlink"], self._remove),
            "os:rmdir": self._rmdir,
            "shutil:rmtree": self._rmtree,
            "_winapi:CopyFile2": self._copy_file,  # what `shutil.copy2` calls on Windows
            "sqlite3:connect": self._connect,
            **dict.fromkeys(_ATTRIBUTE_SETTERS, self._set_attribute),
        }
        for table, mapping in (
            (_READERS, overlay.reading),
            (_LINK_READERS, partial(overlay.reading, follow=False)),
            (_UPDATERS, overlay.writing),
            (_MAKERS, partial(overlay.writing, follow=False)),
            (_WRITERS, partial(overlay.writing, keep=False)),
        ):
            handlers |= {name: partial(self._mapped, mapping, *at) for name, at in table.items()}
        by_package: dict[str, dict[str, Function]] = {}
        for name, handler in handlers.items():
            package = name.partition(":")[0].partition(".")[0]
            is_standard = package in sys.stdlib_module_names
            by_package.setdefault("" if is_standard else package, {})[name] = handler
        self._replace(by_package.pop(""), "")
        imports.follow_redirect()
        for package, its_handlers in by_package.items():
            imports.when_imported(package, partial(self._replace, its_handlers, package))

    def made(self, path: str) -> bool:
        """Whether the program made this path in this run, so that only redirected code finds it."""
        with self._inside() as overlay:
            shown = overlay.reading(path)
            return shown != path and os.path.exists(shown) and not os.path.exists(path)

    def _replace(self, handlers: dict[str, Function], package: str) -> None:
        replacements = {}
        for name, handler in handlers.items():
            if found := _find(name):
                original = getattr(*found)
                replacements[id(original)] = self._wrapped(original, handler)
                setattr(*found, replacements[id(original)])
        _rebind(replacements, package)

    def _wrapped(self, original: Function, handler: Function) -> Function:
        @functools.wraps(original, updated=())
        def redirected(*args: Any, **kwargs: Any) -> Any:
            by_descriptor = any(k.endswith("dir_fd") and v is not None for k, v in kwargs.items())
            if by_descriptor or getattr(self._thread, "inside", False):
                return original(*args, **kwargs)
            return handler(original, *args, **kwargs)

        for name in ("supports_dir_fd", "supports_fd", "supports_follow_symlinks"):
            if original in getattr(os, name):
                getattr(os, name).add(redirected)
        return redirected

    @contextlib.contextmanager
    def _inside(self) -> Iterator[Overlay]:
        """The overlay's own calls must reach the real files."""
        before, self._thread.inside = getattr(self._thread, "inside", False), True
        try:
            yield self._overlay
        finally:
            self._thread.inside = before

    def _mapped(
        self,
        mapping: Function,
        position: int,
        keyword: str,
        original: Function,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        given = args[position] if position < len(args) else kwargs.get(keyword)
        path = _text(given)
        if path is None:
            return original(*args, **kwargs)
        options = {"follow": False} if kwargs.get("follow_symlinks") is False else {}
        with self._inside():
            mapped = mapping(path, **options)
        if mapped != path and position < len(args):
            args = (*args[:position], mapped, *args[position + 1 :])
        elif mapped != path:
            kwargs[keyword] = mapped
        try:
            return original(*args, **kwargs)
        except OSError as error:
            if error.filename == mapped:
                error.filename = path
            raise

    def _open(self, original: Function, file: Any, mode: str = "r", *args: Any, **kw: Any) -> Any:
        if opener := kw.pop("opener", None):  # it calls `os.open` with a path of its own choice
            descriptor = opener(file, _flags(mode))
            with self._inside():
                return original(file, mode, *args, opener=lambda *_: descriptor, **kw)
        if {"r", "+"} <= set(mode) and self._is_large_original(file):
            # As `numpy.memmap` opens a data set by default, though the program only reads it.
            kw["opener"] = lambda path, _: os.open(path, os.O_RDONLY)
            return _copy_at_first_write(self._open(original, file, mode, *args, **kw))
        if "r" not in mode and (_text(file) or "").endswith(".py"):
            importlib.invalidate_caches()  # a real folder's time does not tell of a new twin
        return self._mapped(self._for(_flags(mode)), 0, "", original, file, mode, *args, **kw)

    def _is_large_original(self, path: object) -> bool:
        with self._inside() as overlay:
            return bool((text := _text(path)) and overlay.is_large_original(text))

    def _connect(self, original: Function, database: Any, *args: Any, **kw: Any) -> Any:
        # SQLite opens a database read-only if it may not write to it.
        special = os.fsdecode(database).startswith((":memory:", "file:"))
        if special or self._is_large_original(database):
            return original(database, *args, **kw)
        return self._mapped(self._overlay.writing, 0, "", original, database, *args, **kw)

    def _set_attribute(self, original: Function, path: Any, *args: Any, **kw: Any) -> None:
        """A mode or a time is not worth a copy of the file, so an original is left as it is."""
        os.stat(path)  # `Path.touch` creates the file only if this raises
        with self._inside() as overlay:
            shown = (text := _text(path)) and os.path.realpath(overlay.reading(text))
            if shown and overlay.is_writable(shown):
                original(shown, *args, **kw)

    def _open_descriptor(self, original: Function, path: Any, flags: int, *a: Any, **k: Any) -> Any:
        return self._mapped(self._for(flags), 0, "", original, path, flags, *a, **k)

    def _for(self, flags: int) -> Function:
        if not flags & _WRITE_FLAGS:
            return self._overlay.reading
        replaces = flags & os.O_TRUNC and flags & os.O_CREAT and not flags & os.O_EXCL
        return functools.partial(self._overlay.writing, keep=not replaces)

    def _names(self, path: Any) -> list[Any] | None:
        with self._inside() as overlay:
            names = overlay.names_in(text) if (text := _text(path)) else None
        return list(map(os.fsencode, names)) if names and isinstance(path, bytes) else names

    def _listdir(self, original: Function, path: Any = ".") -> Any:
        names = self._names(path)
        return original(path) if names is None else names

    def _scandir(self, original: Function, path: Any = ".") -> Any:
        names = self._names(path)
        return original(path) if names is None else _Listing([_Entry(path, name) for name in names])

    def _rename(self, _: Function, src: Any, dst: Any, **__: Any) -> None:
        with self._inside() as overlay:
            overlay.rename(os.fsdecode(src), os.fsdecode(dst))

    def _link(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        with self._inside() as overlay:
            source, target = (overlay.writing(os.fsdecode(each)) for each in (src, dst))
            original(source, target, **options)

    def _copy_file(self, original: Function, src: str, dst: str, *flags: int) -> None:
        with self._inside() as overlay:
            original(overlay.reading(src), overlay.writing(dst, keep=False), *flags)

    def _remove(self, _: Function, path: Any, **__: Any) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        with self._inside() as overlay:
            overlay.remove(os.fsdecode(path))

    def _rmdir(self, _: Function, path: Any, **__: Any) -> None:
        if os.listdir(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        with self._inside() as overlay:
            overlay.remove(os.fsdecode(path))

    def _rmtree(self, _: Function, path: Any, ignore_errors: bool = False, **handlers: Any) -> None:
        try:
            with self._inside() as overlay:
                overlay.remove(os.fsdecode(path))
        except OSError:
            if not (ignore_errors or any(handlers.values())):
                raise


def _copy_at_first_write(file: Any) -> Any:
    """`file` was opened for updating, but its descriptor can only read the original."""
    buffer = getattr(file, "buffer", file)
    raw, path = getattr(buffer, "raw", buffer), os.path.abspath(file.name)

    def copy_then(method: str, *args: Any) -> Any:
        del raw.write, raw.truncate
        twin = os.open(path, os.O_RDWR)  # redirected, so this makes the copy
        os.lseek(twin, raw.tell(), os.SEEK_SET)
        os.dup2(twin, raw.fileno(), inheritable=False)
        os.close(twin)
        return getattr(raw, method)(*args)

    raw.write, raw.truncate = (functools.partial(copy_then, m) for m in ("write", "truncate"))
    return file


class _PrivateIfReadOnly(mmap.mmap):
    """A writable map of a file that has not been copied keeps its changes in memory."""

    def __new__(cls, fileno: int, length: int, *args: Any, **options: Any) -> Self:
        try:
            return super().__new__(cls, fileno, length, *args, **options)
        except PermissionError:
            # Without MAP_NORESERVE, Linux refuses a private map that is larger than its memory.
            linux = sys.platform == "linux"
            private = (
                {"flags": mmap.MAP_PRIVATE | 0x4000} if linux else {"access": mmap.ACCESS_COPY}
            )
            return super().__new__(cls, fileno, length, offset=options.get("offset", 0), **private)


class _Entry:
    """An `os.DirEntry` that asks the redirected functions, and keeps the program's own path."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name = name
        self.path = os.path.join(folder, name)
        self.stat = functools.partial(os.stat, self.path)
        self.is_symlink = functools.partial(os.path.islink, self.path)

    def __fspath__(self) -> Any:
        return self.path

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_junction(self) -> bool:
        return False


class _Listing(itertools.chain[_Entry], contextlib.AbstractContextManager["_Listing"]):
    """What `os.scandir` returns: an iterator that is a context manager too."""

    def close(self, *_: object) -> None:
        """It holds no descriptor."""

    __exit__ = close


def _text(path: object) -> str | None:
    """None for a file object, a descriptor or an empty name."""
    return os.fsdecode(path) or None if isinstance(path, str | bytes | os.PathLike) else None


def _flags(mode: str) -> int:
    by_letter = {
        "w": os.O_CREAT | os.O_TRUNC,
        "a": os.O_CREAT | os.O_APPEND,
        "x": os.O_CREAT | os.O_EXCL,
    }
    flags = sum(by_letter.get(letter, 0) for letter in mode)
    return flags | (os.O_RDWR if "+" in mode else os.O_WRONLY if flags else os.O_RDONLY)


def _find(name: str) -> tuple[object, str] | None:
    """The owner of a function and its name there, if this installation has it."""
    module, _, qualified = name.partition(":")
    *owners, attribute = qualified.split(".")
    try:
        owner = functools.reduce(getattr, owners, importlib.import_module(module))
    except (ImportError, AttributeError):
        return None
    return (owner, attribute) if hasattr(owner, attribute) else None


def _rebind(replacements: dict[int, Function], package: str) -> None:
    """Modules hold these functions under names of their own: `open`, or tarfile's `bltn_open`."""
    for name, module in list(sys.modules.items()):
        # The built-in modules behind `os` and `io` stay as they are, for the import system.
        if name.startswith(package) and name not in (os.name, "_io"):
            namespace = getattr(module, "__dict__", None)
            for key, value in list(namespace.items()) if isinstance(namespace, dict) else ():
                if id(value) in replacements:
                    module.__dict__[key] = replacements[id(value)]
