"""One concern a file. The files are found by looking, so a new one needs no entry anywhere."""

from __future__ import annotations

import functools
import importlib
import pkgutil

from graphscope._record.detector import Detector


def classes() -> list[type[Detector]]:
    return _classes_in(*__path__)


@functools.cache
def _classes_in(*folders: str) -> list[type[Detector]]:
    names = (found.name for found in pkgutil.iter_modules(folders))
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    values = (value for module in modules for value in vars(module).values())
    return [value for value in values if isinstance(value, type) and Detector in value.__bases__]
