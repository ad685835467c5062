"""Between dataclasses and JSON, going by their annotations alone.

It knows records (dataclasses and named tuples), tuples, frozensets, dicts with `str` or `int` keys,
`X | None`, enums and the scalars.
"""

from __future__ import annotations

import bisect
import dataclasses
import enum
import functools
import inspect
import itertools
import json
import math
import operator
import re
import types
import typing
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeAlias

_NOT_FINITE = ("nan", "inf", "-inf")  # JSON has no numbers for them
_LARGEST = 2**63
_INDEX = re.compile(r"-?[0-9]{1,18}")

# From a position in a column of values to that value's place in the file: `.findings[2].kind`.
Where: TypeAlias = Callable[[int], str]


class MismatchError(Exception):
    """A value is not what its annotation says. `storage` tells the user."""


@functools.cache
def fields(record: type) -> dict[str, Any]:
    """The annotation of each field."""
    hints = typing.get_type_hints(record)
    return {name: hints[name] for name in inspect.signature(record).parameters}


@functools.cache
def required(record: type) -> tuple[str, ...]:
    """A field with a default may be missing, so that a report can gain one."""
    parameters = inspect.signature(record).parameters.values()
    return tuple(each.name for each in parameters if each.default is each.empty)


@functools.cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    """The outermost type, and its arguments."""
    origin, arguments = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return types.UnionType, tuple(each for each in arguments if each is not types.NoneType)
    return origin, (arguments[0], ...) if origin is frozenset else arguments


@functools.cache
def _is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def encode(value: Any) -> Any:
    kind: type = type(value)
    if _is_record(kind):
        # A file has tens of thousands of some records, so those leave out what they do not have.
        parts = ((name, getattr(value, name)) for name in fields(kind))
        sparse = getattr(kind, "is_sparse", False)
        return {name: encode(part) for name, part in parts if not (sparse and part is None)}
    if isinstance(value, tuple | frozenset):
        return list(map(encode, value if isinstance(value, tuple) else sorted(value)))
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def decode(kind: Any, value: Any) -> Any:
    """Build `kind` from parsed JSON that has passed `check`."""
    if value is None or kind in (str, int, bool):
        return value
    outer, arguments = _parts(kind)
    if outer is types.UnionType:
        return decode(arguments[0], value)
    if outer in (tuple, frozenset):
        kinds = itertools.repeat(arguments[0]) if ... in arguments else arguments
        return outer(map(decode, kinds, value))
    if outer is dict:
        return {arguments[0](key): decode(arguments[1], item) for key, item in value.items()}
    if _is_record(outer):
        return outer(**decode_fields(fields(outer), value))
    return outer(value)


def decode_fields(kinds: dict[str, Any], value: dict[str, Any]) -> dict[str, Any]:
    return {name: decode(kind, value[name]) for name, kind in kinds.items() if name in value}


def check(kind: Any, column: list[Any], where: Where) -> None:
    """Check all the values of one field together: one at a time, a large file takes too long."""
    outer, arguments = _parts(kind)
    if outer is types.UnionType:
        _check_some(arguments[0], column, [value is not None for value in column], where)
    elif outer in (tuple, frozenset):
        _expect(column, where, list)
        if ... in arguments:
            _check_items(arguments[0], column, column, where)
        else:
            _check_places(arguments, column, where)
    elif outer is dict:
        _expect(column, where, dict)
        if arguments[0] is int:
            _demand(column, (all(map(_INDEX.fullmatch, each)) for each in column), where)
        _check_items(arguments[1], column, map(dict.values, column), where)
    elif _is_record(outer):
        _expect(column, where, dict)
        check_fields(fields(outer), required(outer), column, where)
    elif issubclass(outer, enum.Enum):
        _demand(column, map([member.value for member in outer].__contains__, column), where)
    elif outer is float:
        if _expect(column, where, float, int, str) != {float}:
            _demand(column, map(_is_float, column), where)
    else:
        _expect(column, where, outer)
        if outer is int and max(map(abs, column), default=0) >= _LARGEST:
            _demand(column, (abs(value) < _LARGEST for value in column), where)


def check_fields(
    kinds: dict[str, Any], needed: Collection[str], column: list[dict[str, Any]], where: Where
) -> None:
    given = set().union(*column)
    for name, kind in kinds.items():
        if name in given or name in needed:
            present = [name in value for value in column]
            if name in needed and not all(present):
                place = where(present.index(False))[1:] or "the report"
                raise MismatchError(f"{place} has no {name!r}")
            values = [value.get(name) for value in column]
            _check_some(kind, values, present, _below(where, f".{name}"))


def _check_some(kind: Any, column: list[Any], chosen: list[bool], where: Where) -> None:
    def among_all(index: int) -> str:
        return where(list(itertools.compress(itertools.count(), chosen))[index])

    check(kind, list(itertools.compress(column, chosen)), among_all)


def _check_items(kind: Any, owners: list[Any], items: Iterable[Any], where: Where) -> None:
    def in_owner(index: int) -> str:
        starts = [0, *itertools.accumulate(map(len, owners))]
        number = bisect.bisect(starts, index) - 1
        owner, offset = owners[number], index - starts[number]
        return f"{where(number)}[{list(owner)[offset] if type(owner) is dict else offset!r}]"

    check(kind, list(itertools.chain.from_iterable(items)), in_owner)


def _check_places(kinds: tuple[Any, ...], column: list[Any], where: Where) -> None:
    _demand(column, map(len(kinds).__eq__, map(len, column)), where)
    for place, kind in enumerate(kinds):
        check(kind, [value[place] for value in column], _below(where, f"[{place}]"))


def _below(where: Where, step: str) -> Where:
    return lambda index: where(index) + step


def _is_float(value: float | str) -> bool:
    if isinstance(value, str):
        return value in _NOT_FINITE
    return isinstance(value, float) or abs(value) < _LARGEST


def _expect(column: list[Any], where: Where, *kinds: type) -> set[type]:
    found = set(map(type, column))
    if not found.issubset(kinds):
        _demand(column, map(kinds.__contains__, map(type, column)), where)
    return found


def _demand(column: list[Any], passed: Iterable[bool], where: Where) -> None:
    for index in itertools.compress(itertools.count(), map(operator.not_, passed)):
        start = itertools.islice(json.JSONEncoder().iterencode(column[index]), 40)
        raise MismatchError(f"{where(index)[1:]} cannot be {''.join(start)[:40]}")
