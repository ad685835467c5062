"""Two hooks into Python's import system, for the redirect."""

from __future__ import annotations

import importlib
import io
import os
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def follow_redirect() -> None:
    """Have `import` find and read modules through the redirected functions of `os` and `io`.

    The import system calls the built-in modules behind those two, which are not redirected.
    """
    system: Any = importlib.import_module("importlib._bootstrap_external")
    for attribute, redirected, names in (
        ("_os", os, ("stat", "listdir")),
        ("_io", io, ("open_code",)),
    ):
        original = vars(getattr(system, attribute))
        changed = {
            name: _unless_installed(getattr(redirected, name), original[name]) for name in names
        }
        setattr(system, attribute, types.SimpleNamespace(**original | changed))
    system._os.getcwd = os.getcwd
    importlib.invalidate_caches()


def _unless_installed(
    redirected: Callable[[str], object], original: Callable[[str], object]
) -> Callable[[str], object]:
    """To look each of torch's thousands of files up in the overlay would take seconds."""

    def choose(path: str) -> object:
        text = os.fspath(path)
        installed = text.startswith(_STANDARD_LIBRARY) or {"site-packages", "dist-packages"} & set(
            text.split(os.sep)
        )
        return (original if installed else redirected)(path)

    return choose


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Call `callback` as soon as this top-level package has been imported, if it ever is."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher:
    """A finder that leaves the finding to the others, and only wraps their loader's last step."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        loader: Any = spec and spec.loader
        if loader is None:
            return spec
        execute = loader.exec_module

        def exec_module(module: types.ModuleType) -> None:
            del loader.exec_module
            execute(module)
            self._callback()

        loader.exec_module = exec_module
        return spec
