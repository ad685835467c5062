"""One concern a file. The files are found by looking, so a new one needs no entry anywhere."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator

from graphscope._record.detector import Detector


def classes() -> Iterator[type[Detector]]:
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{found.name}")
        for value in vars(module).values():
            if isinstance(value, type) and Detector in value.__bases__:
                yield value
