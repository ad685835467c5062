"""Converting a report's dataclasses to JSON values and back, whatever fields they have."""

from __future__ import annotations

import base64
import dataclasses
import functools
import math
import struct
from typing import Any

import msgspec

# The key of a packed tuple of floats, and its code in `struct`. The narrower comes first.
_PACKINGS = {"$float32": "f", "$float64": "d"}
_MIN_PACKED = 4  # floats; fewer are no longer as text
_UNCHANGED = frozenset({str, int, bool, type(None)})


class MalformedError(Exception):
    """What is wrong with a file, in words that follow its name."""


def encoded(value: Any, *, compact: bool = False) -> Any:
    """A value that `json.dumps` accepts. A float that is not finite becomes a string.

    `compact` is for graphs, which may have tens of thousands of nodes. It leaves out the fields
    that have their default value, and packs tuples of floats without losing any digit.
    """
    if type(value) in _UNCHANGED:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, tuple):
        if compact and len(value) >= _MIN_PACKED and set(map(type, value)) == {float}:
            return _packed(value)
        return [encoded(item, compact=compact) for item in value]
    if isinstance(value, dict):
        return {key: encoded(item, compact=compact) for key, item in value.items()}
    defaults = field_defaults(value.__class__)
    if defaults is None:
        return value
    return {
        name: part if type(part) in _UNCHANGED else encoded(part, compact=compact)
        for name, default in defaults.items()
        if (part := getattr(value, name)) != default or not compact
    }


@functools.cache
def field_defaults(kind: type) -> dict[str, Any] | None:
    """The arguments of a dataclass, with their defaults. None for any other class."""
    if not dataclasses.is_dataclass(kind):
        return None
    return {field.name: field.default for field in dataclasses.fields(kind) if field.init}


def _packed(floats: tuple[float, ...]) -> dict[str, str]:
    try:
        key, packed = "$float32", struct.pack(f"<{len(floats)}f", *floats)
        is_exact = struct.unpack(f"<{len(floats)}f", packed) == floats
    except OverflowError:
        is_exact = False
    if not is_exact:
        key, packed = "$float64", struct.pack(f"<{len(floats)}d", *floats)
    return {key: base64.b64encode(packed).decode()}


def unpacked(item: dict[str, Any]) -> Any:
    """The `object_hook` for `json.loads`, which restores the packed tuples of floats."""
    if len(item) != 1 or (key := next(iter(item))) not in _PACKINGS:
        return item
    try:
        packed, code = base64.b64decode(item[key], validate=True), _PACKINGS[key]
        return struct.unpack(f"<{len(packed) // struct.calcsize(code)}{code}", packed)
    except (TypeError, ValueError, struct.error):
        raise MalformedError(f"is damaged: a value of {key!r} is not an array of floats") from None


def decoded(data: dict[str, Any], key: str, kind: Any) -> Any:
    """The value of one key of a file, checked against a type and converted to it."""
    if key not in data:
        raise MalformedError(f"is damaged: it has no {key!r}")
    try:
        return msgspec.convert(data[key], kind, strict=False, str_keys=True)  # as NaN is "nan"
    except msgspec.ValidationError as error:
        raise MalformedError(f"is damaged in {key!r}: {error}") from None
    except IndexError:  # of a node, among its graph's locations
        raise dangling("a node") from None


def dangling(what: str) -> MalformedError:
    return MalformedError(f"is damaged: {what} refers to something that is not there")
