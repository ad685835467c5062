"""Changing the interpreter's state for a while: an attribute, or the garbage collector."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_ABSENT = object()


@dataclass(eq=False)
class _Patch:
    """One that is in force."""

    owner: object
    name: str
    original: object


_patches: list[_Patch] = []  # the oldest first


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: object) -> Iterator[None]:
    """Set an attribute of a module, class or object, and put the old one back on leaving.

    If someone else has patched over the replacement meanwhile, their patch calls it, so both stay.
    A replacement must therefore be harmless once its block has ended.
    """
    patch = _Patch(owner, name, vars(owner).get(name, _ABSENT))
    setattr(owner, name, replacement)
    _patches.append(patch)
    try:
        yield
    finally:
        later = _patches[_patches.index(patch) + 1 :]
        _patches.remove(patch)
        over = next((each for each in later if each.owner is owner and each.name == name), None)
        if over and over.original is replacement:
            over.original = patch.original  # an inner trace's, which takes both off when it ends
        elif vars(owner).get(name) is replacement:
            if patch.original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, patch.original)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For code that builds many objects and keeps them, such as the nodes of a large graph.

    Each full collection would walk all of those objects and all of torch's, and free nothing. For a
    deep model, that takes as long as the work itself.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
