"""Converting a report's dataclasses to JSON values and back, whatever fields they have."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import math
import struct
from typing import Any

import msgspec

from graphscope._facts.stats import Shard, Stats

# A summary that has a sketch is saved as bytes. They begin with its seven figures, its size, the
# lengths of its `sketch` and its `samples`, and the code in `struct` of the sums that follow.
_PACKED = "$stats"
_HEAD = struct.Struct("<7dQ2Ic")
_UNCHANGED = frozenset({str, int, bool, type(None)})


class MalformedError(Exception):
    """What is wrong with a file, in words that follow its name."""


def encoded(value: Any, *, compact: bool = False) -> Any:
    """A value that `json.dumps` accepts. A float that is not finite becomes a string.

    `compact` is for graphs, which may have tens of thousands of nodes. It leaves out the fields
    that have their default value, and packs sketches without losing any digit.
    """
    if type(value) in _UNCHANGED:
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if compact and isinstance(value, Stats) and value.sketch:
        return _packed(value)
    if isinstance(value, tuple):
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


def _packed(stats: Stats) -> dict[str, Any]:
    code, sums = _narrowest(stats.sketch + stats.samples + stats.rows)
    figures = stats.min, stats.max, stats.mean, stats.std, stats.norm, stats.zeros, stats.non_finite
    head = _HEAD.pack(*figures, stats.size, len(stats.sketch), len(stats.samples), code)
    packed = {_PACKED: base64.b64encode(head + sums).decode()}
    return packed | {"shard": encoded(stats.shard)} if stats.shard else packed


def _narrowest(floats: tuple[float, ...]) -> tuple[bytes, bytes]:
    """The code in `struct` of the narrowest type that holds them exactly, and their bytes."""
    with contextlib.suppress(OverflowError):
        packed = struct.pack(f"<{len(floats)}f", *floats)
        if struct.unpack(f"<{len(floats)}f", packed) == floats:
            return b"f", packed
    return b"d", struct.pack(f"<{len(floats)}d", *floats)


def unpacked(item: dict[str, Any]) -> Any:
    """The `object_hook` for `json.loads`, which restores the packed summaries."""
    if _PACKED not in item:
        return item
    try:
        packed = base64.b64decode(item[_PACKED], validate=True)
        *figures, sketch, samples, code = _HEAD.unpack_from(packed)
        count = (len(packed) - _HEAD.size) // {b"f": 4, b"d": 8}[code]
        sums = struct.unpack(b"<%d%b" % (count, code), packed[_HEAD.size :])
    except (TypeError, ValueError, KeyError, struct.error):
        raise MalformedError(f"is damaged: a value of {_PACKED!r} cannot be unpacked") from None
    shard = decoded(item, "shard", Shard) if "shard" in item else None
    parts = sums[:sketch], sums[sketch : sketch + samples], sums[sketch + samples :]
    return Stats(*figures, *parts, shard)  # type: ignore[call-arg]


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
