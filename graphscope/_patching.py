"""Replacing an attribute for a while, in a way that other libraries' patches survive."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: object) -> Iterator[None]:
    """Set an attribute of a module, class or object, and put the old one back on leaving.

    If someone else has patched over the replacement meanwhile, their patch calls it, so both stay.
    A replacement must therefore be harmless once its block has ended.
    """
    original = vars(owner).get(name, _ABSENT)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if vars(owner).get(name) is replacement:
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
