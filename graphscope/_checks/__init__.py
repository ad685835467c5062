"""One kind of finding a file: its `KIND`, its `check`, and as its docstring its manual page.

The files are found by looking, so a new kind needs no entry anywhere else.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from types import ModuleType

from graphscope._report.finding import Kind


def modules() -> dict[str, ModuleType]:
    """Each kind's module, in the order of their ranks."""
    return _modules_in(*__path__)


@functools.cache
def _modules_in(*folders: str) -> dict[str, ModuleType]:
    names = (each.name for each in pkgutil.iter_modules(folders) if each.name[0] != "_")
    found = [importlib.import_module(f"{__name__}.{name}") for name in names]
    return {each.KIND.name: each for each in sorted(found, key=lambda each: each.KIND.rank)}


def kinds() -> dict[str, Kind]:
    return {name: module.KIND for name, module in modules().items()}


def page(kind: str) -> str:
    """The kind's page of the manual, in Markdown."""
    return f"# {kind}\n\n{modules()[kind].__doc__}"
