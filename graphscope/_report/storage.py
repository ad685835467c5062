"""Reports as versioned JSON. docs/reports.md describes the format."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graphscope._report import schema
from graphscope._report.graph import Graph
from graphscope._report.report import Report
from graphscope._report.sharing import quoted_errors
from graphscope._report.steps import StepRecord

FORMAT = 3
MAX_BYTES = 64 * 2**20
MAX_NESTING = 32
_TOOL = "graphscope"
_UNSAVED = ("draw", "record", "leads", "kinds")
_FIELDS = {name: kind for name, kind in schema.fields(Report).items() if name not in _UNSAVED}
_STEPS: Any = tuple[StepRecord, ...]
_KEYS = _FIELDS | {"graph": Graph, "first_steps": _STEPS}
_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


class _MalformedError(Exception):
    """What is wrong with a file, in words that follow its name."""


def dumps(report: Report) -> str:
    # The verdict follows from the rest. It is there for other programs, and is never read back.
    head = {"tool": _TOOL, "format": FORMAT, "verdict": report.verdict}
    content = {name: schema.encode(getattr(report, name)) for name in _KEYS}
    # Other programs read `losses`, which has been the main loss's history since format 2.
    content |= {
        "curves": content["losses"],
        "losses": next((c["history"] for c in content["losses"]), []),
    }
    return json.dumps(head | content, allow_nan=False) + "\n"


def read(path: Path) -> Report:
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    with _no_collections():
        try:
            return _build(_upgraded(_parse(raw)))
        except _MalformedError as error:
            cause = str(error)
        except schema.MismatchError as error:
            cause = f"is damaged: {error}"
    raise ValueError(f"{path} {cause}")


@contextlib.contextmanager
def _no_collections() -> Iterator[None]:
    """JSON has no cycles, and searching millions of new lists for them takes most of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _parse(raw: bytes) -> Any:
    if len(raw) > MAX_BYTES:
        raise _MalformedError(f"is larger than {MAX_BYTES >> 20} MiB, the limit for a report")
    if not raw.strip():
        raise _MalformedError("is empty")
    too_deep = _MalformedError(f"is nested more than {MAX_NESTING} deep, the limit for a report")
    try:
        text = raw.decode(json.detect_encoding(raw))
        data = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        if f'"{_TOOL}"'.encode() in raw[:64].replace(b"\0", b""):
            raise _MalformedError(f"is a truncated or damaged report ({error})") from None
        raise _MalformedError("is not a graphscope report: it is not whole JSON") from None
    if _is_too_deep(text):
        raise too_deep
    return data


def _is_too_deep(text: str) -> bool:
    """Keep only the brackets that stand outside strings, and peel them from the inside."""
    unescaped = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(bytes.maketrans(b"{}", b"[]"), _NO_STRUCTURE)
    brackets = re.sub(rb'"[^"]*"', b"", marks.replace(b'""', b""))
    for _ in range(MAX_NESTING):
        brackets = brackets.replace(b"[]", b"")
    return bool(brackets)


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
    kinds = {"edits": tuple[str | None, ...], "gaps": tuple[str, ...]}
    schema.check_fields(kinds, kinds, [data], lambda _: "")
    return data | {
        "edits": {str(number): edit for number, edit in enumerate(data["edits"]) if edit},
        "faulty": "graphscope itself failed" in "\n".join(data["gaps"]),
    }


def _from_format_2(data: dict[str, Any]) -> dict[str, Any]:
    """It has the history of only one loss, with no name."""
    history = data.get("losses")
    return data | {"curves": [{"name": "loss", "history": history}] if history else []}


def _build(data: dict[str, Any]) -> Report:
    schema.check_fields(_KEYS, (*schema.required(Report), "graph"), [data], lambda _: "")
    _check_references(data["graph"], len(data["findings"]))
    steps = data.get("first_steps", [])
    for step in steps:
        _check_references(step["graph"], 0)
    draw = functools.partial(schema.decode, Graph, data["graph"])
    record = functools.partial(schema.decode, _STEPS, steps)
    report = Report(**schema.decode_fields(_FIELDS, data), draw=draw, record=record)
    if "foreign_errors" in data:
        return report
    # Formats 1 and 2 quote the program's exceptions, which are not to be written out again.
    sentences = (report.doubt, *report.gaps, *(each.message for each in report.findings))
    return dataclasses.replace(report, foreign_errors=quoted_errors(sentences))


def _check_references(graph: dict[str, Any], findings: int) -> None:
    seen: set[int] = set()
    places = len(graph.get("locations", ()))
    calls = graph.get("calls", ())
    for number, call in enumerate(calls):
        if not (
            0 <= (call["where"] or 0) < max(places, 1)
            and 0 <= (call["parent"] or 0) < max(number, 1)
        ):
            raise schema.MismatchError(f"call {number} refers to something that is not there")
    for node in graph.get("nodes", ()):
        lines, marks = (
            map(node.get, ("where", "caller", "checkpoint", "backward")),
            node.get("marks"),
        )
        placed = all(where is None or 0 <= where < places for where in lines)
        marked = not marks or all(0 <= mark["finding"] < findings for mark in marks)
        called = node.get("call") is None or 0 <= node["call"] < len(calls)
        if not (placed and marked and called and seen.issuperset(node.get("parents", ()))):
            raise schema.MismatchError(f"node {node['id']} refers to something that is not there")
        seen.add(node["id"])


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
