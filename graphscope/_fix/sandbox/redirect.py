"""Sending this process's file operations through an `Overlay`, for as long as it lives."""

from __future__ import annotations

import contextlib
import errno
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from graphscope._fix.sandbox.listing import Entry, Listing
from graphscope._fix.sandbox.overlay import Overlay

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND

# "module:function": the position and the keyword of its path.
_READERS = {
    **dict.fromkeys(["os:stat", "os:access", "os:chdir", "os:statvfs"], (0, "path")),
    **dict.fromkeys(["os:listxattr", "os:getxattr"], (0, "path")),
    "torch:load": (0, "f"),
    "torch.jit:load": (0, "f"),
    "safetensors:safe_open": (0, "filename"),
}
_LINK_READERS = dict.fromkeys(["os:lstat", "os:readlink"], (0, "path"))
_UPDATERS = {
    **dict.fromkeys(["os:chmod", "os:chown", "os:utime", "os:truncate"], (0, "path")),
    **dict.fromkeys(["os:setxattr", "os:removexattr"], (0, "path")),
    "sqlite3:connect": (0, "database"),
}
_MAKERS = {"os:mkdir": (0, "path"), "os:mkfifo": (0, "path"), "os:symlink": (1, "dst")}
_WRITERS = {
    "torch:save": (1, "f"),
    "torch.jit:ScriptModule.save": (1, "f"),
    "torch.jit:RecursiveScriptModule.save": (1, "f"),
    "safetensors:serialize_file": (1, "filename"),
}
# Python's audit events, and which of their arguments are the paths that they change.
_AUDITED = {
    **dict.fromkeys(["open", "os.remove", "os.rmdir", "os.mkdir", "os.truncate"], (0,)),
    **dict.fromkeys(["os.rename", "os.link"], (0, 1)),
    "os.symlink": (1,),
}

Function = Callable[..., Any]


def redirect(scratch: str) -> None:
    """Call this before anything else is imported."""
    _Redirection(Overlay(scratch)).install()


class _Redirection:
    """Replaces the functions that take a path. `shutil`, `pathlib` and numpy rest on those."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._thread = threading.local()

    def install(self) -> None:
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
        }
        for table, mapping in (
            (_READERS, overlay.reading),
            (_LINK_READERS, partial(overlay.reading, follow=False)),
            (_UPDATERS, overlay.writing),
            (_MAKERS, partial(overlay.writing, follow=False)),
            (_WRITERS, partial(overlay.writing, keep=False)),
        ):
            handlers |= {name: partial(self._mapped, mapping, *at) for name, at in table.items()}
        # Python's own first: a library keeps whichever `open` it finds when it is imported.
        own = {n: h for n, h in handlers.items() if n.partition(":")[0] in sys.stdlib_module_names}
        self._replace(own)
        self._replace({name: handler for name, handler in handlers.items() if name not in own})
        sys.addaudithook(self._refuse_the_rest)

    def _replace(self, handlers: dict[str, Function]) -> None:
        replacements = {}
        for name, handler in handlers.items():
            if found := _find(name):
                original = getattr(*found)
                replacements[id(original)] = self._wrapped(original, handler)
                setattr(*found, replacements[id(original)])
        _rebind(replacements)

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
        if path is None or path.startswith((":memory:", "file:")):  # SQLite's, and no paths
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
        return self._mapped(self._for(_flags(mode)), 0, "", original, file, mode, *args, **kw)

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
        return original(path) if names is None else Listing([Entry(path, n) for n in names])

    def _rename(self, _: Function, src: Any, dst: Any, **__: Any) -> None:
        with self._inside() as overlay:
            overlay.rename(os.fsdecode(src), os.fsdecode(dst))

    def _link(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        with self._inside() as overlay:
            source, target = (overlay.writing(os.fsdecode(each)) for each in (src, dst))
            original(source, target, **options)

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

    def _refuse_the_rest(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A write that got past the functions above, as `io.FileIO` does, fails instead."""
        if event not in _AUDITED or getattr(self._thread, "inside", False):
            return
        if event == "open" and not arguments[2] & _WRITE_FLAGS:
            return
        for path in filter(None, (_text(arguments[at]) for at in _AUDITED[event])):
            with self._inside() as overlay:
                folder, name = os.path.split(path)
                free = overlay.is_free(path) or overlay.is_free(
                    os.path.join(os.path.realpath(folder), name)
                )
            if not free:
                raise PermissionError(errno.EPERM, "a trial run cannot redirect this write", path)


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


def _rebind(replacements: dict[int, Function]) -> None:
    """Modules hold these functions under names of their own: `open`, or tarfile's `bltn_open`."""
    for name, module in list(sys.modules.items()):
        if name not in (os.name, "_io"):  # the import system's, and it writes nothing here
            namespace = getattr(module, "__dict__", None)
            for key, value in list(namespace.items()) if isinstance(namespace, dict) else ():
                if id(value) in replacements:
                    module.__dict__[key] = replacements[id(value)]
