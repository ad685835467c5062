"""Weak references that keep a table up to date.

Their callbacks run no Python code. A signal handler can run inside any that does, and Python
discards what a callback raises: the program would lose a Ctrl-C.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, TypeVar

T = TypeVar("T")


def drop_on_death(thing: T, table: dict[int, Any], key: int) -> weakref.ref[T]:
    return weakref.ref(thing, functools.partial(table.pop, key))


def add_on_death(thing: T, table: dict[int, object], key: int) -> weakref.ref[T]:
    return weakref.ref(thing, functools.partial(table.__setitem__, key))
