"""Reports as versioned JSON. docs/reports.md describes the format."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import secrets
import shutil
from functools import partial
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from graphscope._report.first_steps import StepRecord
from graphscope._report.graph import Graph, Node
from graphscope._report.report import Report
from graphscope._report.sharing import quoted_errors

FORMAT = 3
MAX_BYTES = 64 * 2**20

_TOOL = "graphscope"
_UNSAVED = ("draw", "record", "hints", "kinds")
_KEYS = {name: kind for name, kind in get_type_hints(Report).items() if name not in _UNSAVED}
_KEYS |= {"graph": Graph, "first_steps": tuple[StepRecord, ...]}
_NEEDED = ("findings", "parameters", "gaps", "steps", "stepped", "graph")


class _MalformedError(Exception):
    """What is wrong with a file, in words that follow its name."""


def dumps(report: Report) -> str:
    # The verdict follows from the rest. It is there for other programs, and is never read back.
    head = {"tool": _TOOL, "format": FORMAT, "verdict": report.verdict}
    content = {name: _encoded(getattr(report, name)) for name in _KEYS}
    # Other programs read `losses`, which has been the main loss's history since format 2.
    content |= {
        "curves": content["losses"],
        "losses": next((c["history"] for c in content["losses"]), []),
    }
    return json.dumps(head | content, allow_nan=False) + "\n"


def _encoded(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        parts = ((f.name, getattr(value, f.name)) for f in dataclasses.fields(value) if f.init)
        is_sparse = isinstance(value, Node)  # a file has tens of thousands of them
        return {name: _encoded(part) for name, part in parts if not (is_sparse and part is None)}
    if isinstance(value, tuple):
        return list(map(_encoded, value))
    if isinstance(value, dict):
        return {key: _encoded(item) for key, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def read(path: Path) -> Report:
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    try:
        return _build(_upgraded(_parse(raw)))
    except _MalformedError as error:
        raise ValueError(f"{path} {error}") from None


def _parse(raw: bytes) -> Any:
    if len(raw) > MAX_BYTES:
        raise _MalformedError(f"is larger than {MAX_BYTES >> 20} MiB, the limit for a report")
    if not raw.strip():
        raise _MalformedError("is empty")
    try:
        return json.loads(raw, parse_int=_integer)
    except RecursionError:
        raise _MalformedError("is not a graphscope report: it is nested too deeply") from None
    except ValueError as error:
        if f'"{_TOOL}"'.encode() in raw[:64].replace(b"\0", b""):
            raise _MalformedError(f"is a truncated or damaged report ({error})") from None
        raise _MalformedError("is not a graphscope report: it is not whole JSON") from None


def _integer(digits: str) -> int:
    if len(digits) > 19:  # no count is so large, and working with it could overflow a float
        raise _MalformedError(f"is damaged: it has a number of {len(digits)} digits")
    return int(digits)


def _value(data: dict[str, Any], key: str, kind: Any) -> Any:
    if key not in data:
        raise _MalformedError(f"is damaged: it has no {key!r}")
    try:
        return msgspec.convert(data[key], kind, strict=False, str_keys=True)  # as NaN is "nan"
    except msgspec.ValidationError as error:
        raise _MalformedError(f"is damaged in {key!r}: {error}") from None
    except IndexError:  # of a node, among its graph's locations
        raise _dangling("a node") from None


def _upgraded(data: Any) -> dict[str, Any]:
    if not isinstance(data, dict) or type(data.get("format")) is not int or data["format"] < 1:
        raise _MalformedError("is not a graphscope report: it has no format number")
    if data["format"] > FORMAT:
        raise _MalformedError(
            f"has format {data['format']}, newer than this graphscope reads ({FORMAT}): "
            "upgrade torch-graphscope"
        )
    if "findings" not in data:
        raise _MalformedError("is not a graphscope report: it has no findings")
    upgraded: dict[str, Any] = data
    for migrate in (_from_format_1, _from_format_2)[data["format"] - 1 :]:
        upgraded = migrate(upgraded)
    return upgraded | {"losses": upgraded.get("curves", [])}


def _from_format_1(data: dict[str, Any]) -> dict[str, Any]:
    """It lists an edit or null for each finding, and tells of its own fault only in a gap."""
    edits, gaps = _value(data, "edits", list[str | None]), _value(data, "gaps", list[str])
    return data | {
        "edits": {str(number): edit for number, edit in enumerate(edits) if edit},
        "faulty": "graphscope itself failed" in "\n".join(gaps),
    }


def _from_format_2(data: dict[str, Any]) -> dict[str, Any]:
    """It has the history of only one loss, with no name."""
    history = data.get("losses")
    return data | {"curves": [{"name": "loss", "history": history}] if history else []}


def _build(data: dict[str, Any]) -> Report:
    given = (key for key in _KEYS if key in data or key in _NEEDED)
    parts = {key: _value(data, key, _KEYS[key]) for key in given}
    graph, steps = parts.pop("graph"), parts.pop("first_steps", ())
    _check_references(graph, len(parts["findings"]))
    for step in steps:
        _check_references(step.graph, 0)
    report = Report(**parts, draw=partial(_given, graph), record=partial(_given, steps))
    if "foreign_errors" in data:
        return report
    # Formats 1 and 2 quote the program's exceptions, which are not to be written out again.
    sentences = (report.doubt, *report.gaps, *(each.message for each in report.findings))
    return dataclasses.replace(report, foreign_errors=quoted_errors(sentences))


def _given(part: Any) -> Any:
    """For a part that is built already. With a lambda, a loaded report could not be pickled."""
    return part


def _check_references(graph: Graph, findings: int) -> None:
    def are_among(count: int, *indices: int | None) -> bool:
        return all(index is None or 0 <= index < count for index in indices)

    seen, places = set[int](), len(graph.locations)
    for number, call in enumerate(graph.calls):
        if not (are_among(places, call.where) and are_among(number, call.parent)):
            raise _dangling(f"call {number}")
    for node in graph:
        if not (
            are_among(places, node.where, node.caller, node.checkpoint, node.backward)
            and are_among(findings, *(mark.finding for mark in node.marks))
            and are_among(len(graph.calls), node.call)
            and seen.issuperset(node.parents)
        ):
            raise _dangling(f"node {node.id}")
        seen.add(node.id)


def _dangling(what: str) -> _MalformedError:
    return _MalformedError(f"is damaged: {what} refers to something that is not there")


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the whole new one, with the old one's permissions."""
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(content)
        return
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
