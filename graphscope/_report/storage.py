"""Reports as versioned JSON. docs/reports.md describes the format."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import json
import math
import os
import secrets
import shutil
import types
import typing
from pathlib import Path
from typing import Any

from graphscope._report.finding import Finding
from graphscope._report.graph import Graph
from graphscope._report.report import Rank, Report
from graphscope._report.rows import ParameterRow

FORMAT = 1
MAX_BYTES = 64 * 2**20
MAX_NESTING = 32
_TOOL = "graphscope"


@dataclasses.dataclass
class _File:
    findings: tuple[Finding, ...]
    parameters: tuple[ParameterRow, ...]
    gaps: tuple[str, ...]
    steps: int
    stepped: bool
    graph: Graph
    edits: tuple[str | None, ...]  # one for each finding
    aliases: dict[str, str]
    rank: Rank | None


class _MalformedError(Exception):
    pass


def dumps(report: Report) -> str:
    edits = tuple(report.edits.get(number) for number in range(len(report.findings)))
    content = _File(
        report.findings,
        report.parameters,
        report.gaps,
        report.steps,
        report.stepped,
        report.graph,
        edits,
        report.aliases,
        report.rank,
    )
    return json.dumps({"tool": _TOOL, "format": FORMAT, **_encode(content)}, allow_nan=False) + "\n"


def read(path: Path) -> Report:
    try:
        with path.open("rb") as file:
            return _loads(file.read(MAX_BYTES + 1))
    except _MalformedError as error:
        raise ValueError(f"{path} {error}") from None


def _loads(raw: bytes) -> Report:
    if len(raw) > MAX_BYTES:
        raise _MalformedError(f"is larger than {MAX_BYTES >> 20} MiB, the limit for a report")
    if not raw.strip():
        raise _MalformedError("is empty")
    too_deep = _MalformedError(f"is nested more than {MAX_NESTING} deep, the limit for a report")
    try:
        data = json.loads(raw)  # from bytes, it takes a byte-order mark in its stride
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        if f'"{_TOOL}"'.encode() in raw[:64].replace(b"\0", b""):
            raise _MalformedError(f"is a truncated or damaged report ({error})") from None
        raise _MalformedError("is not a graphscope report: it is not whole JSON") from None
    if _nesting(data) > MAX_NESTING:
        raise too_deep
    if not isinstance(data, dict) or type(data.get("format")) is not int or data["format"] < 1:
        raise _MalformedError("is not a graphscope report: it has no format number")
    if data["format"] > FORMAT:
        raise _MalformedError(
            f"has format {data['format']}, newer than this graphscope reads ({FORMAT}): "
            "upgrade torch-graphscope"
        )
    if "findings" not in data:
        raise _MalformedError("is not a graphscope report: it has no findings")
    file: _File = _decode(_File, data, "")
    _check_references(file)
    edits = {number: edit for number, edit in enumerate(file.edits) if edit}
    return Report(
        file.findings,
        file.parameters,
        file.gaps,
        file.steps,
        file.stepped,
        lambda: file.graph,
        edits,
        aliases=file.aliases,
        rank=file.rank,
    )


def _nesting(data: object) -> int:
    depth, level = 0, [data]
    while (level := [v for v in level if isinstance(v, dict | list)]) and depth <= MAX_NESTING:
        depth += 1
        level = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
    return depth


def _check_references(file: _File) -> None:
    seen: set[int] = set()
    for node in file.graph.nodes:
        placed = node.where is None or 0 <= node.where < len(file.graph.locations)
        marked = all(0 <= mark.finding < len(file.findings) for mark in node.marks)
        if not (placed and marked and seen.issuperset(node.parents)):
            raise _MalformedError(
                f"is damaged: node {node.id} refers to something that is not there"
            )
        seen.add(node.id)


@functools.cache
def _fields(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


@functools.cache
def _required(kind: type) -> list[str]:
    """A field with a default may be missing, so that a report can gain one."""
    parameters = inspect.signature(kind).parameters.values()
    return [each.name for each in parameters if each.default is each.empty]


def _is_record(kind: object) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def _encode(value: Any) -> Any:
    if _is_record(type(value)):
        return {name: _encode(getattr(value, name)) for name in _fields(type(value))}  # type: ignore[arg-type]
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no NaN
    return value


def _decode(kind: Any, value: Any, path: str) -> Any:
    """Build `kind` from parsed JSON, checking it against the annotations."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, path)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(arguments[0], item, f"{path}[{i}]") for i, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item, f"{path}[{key!r}]") for key, item in value.items()}
    if origin is None and _is_record(kind) and isinstance(value, dict):
        fields = _fields(kind)
        if missing := [name for name in _required(kind) if name not in value]:
            raise _MalformedError(f"is damaged: {path[1:] or 'the report'} has no {missing[0]!r}")
        given = (name for name in fields if name in value)
        return kind(
            **{name: _decode(fields[name], value[name], f"{path}.{name}") for name in given}
        )
    if origin is None and issubclass(kind, enum.Enum) and value in list(kind):
        return kind(value)
    if kind is float and (value in ("nan", "inf") or (type(value) is int and abs(value) < 2**63)):
        return float(value)
    if type(value) is kind and (kind is not int or abs(value) < 2**63):
        return value
    raise _MalformedError(f"is damaged: {path[1:]} cannot be {json.dumps(value)[:40]}")


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the whole new one, with the old one's permissions."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{secrets.token_hex(6)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        if os.path.lexists(temporary):
            temporary.unlink()
