"""Saving and loading reports as versioned JSON. docs/reports.md describes the format."""

from __future__ import annotations

import base64
import dataclasses
import json
import os
import secrets
import shutil
import zlib
from functools import partial
from pathlib import Path
from typing import Any, get_type_hints

from graphscope._patching import collector_paused
from graphscope._report.encoding import MalformedError, dangling, decoded, encoded, unpacked
from graphscope._report.first_steps import StepRecord
from graphscope._report.graph import Graph
from graphscope._report.migrations import FORMAT, upgraded
from graphscope._report.report import Report, Verdict
from graphscope._report.sharing import quoted_errors

_TOOL = "graphscope"
# A report may have any size. A file that does not begin as one does, such as a checkpoint that was
# named by mistake, is not read beyond this.
_MAX_UNKNOWN_BYTES = 64 * 2**20
_UNSAVED = ("draw", "record", "hints", "kinds")
_GRAPHS = {"graph": Graph, "first_steps": tuple[StepRecord, ...]}
_KEYS = {name: kind for name, kind in get_type_hints(Report).items() if name not in _UNSAVED}
_KEYS |= _GRAPHS
_NEEDED = ("findings", "parameters", "gaps", "steps", "stepped", "graph")
_WORST_FIRST = (Verdict.PROBLEMS, Verdict.INCONCLUSIVE, Verdict.CLEAN)


@collector_paused()
def dumps(report: Report) -> str:
    head = {"tool": _TOOL, "format": FORMAT, "verdict": report.verdict}
    content = {name: encoded(getattr(report, name), compact=name in _GRAPHS) for name in _KEYS}
    # Other programs read `losses`, which has been the main loss's history since format 2.
    content |= {
        "first_steps": content["first_steps"] and _compressed(content["first_steps"]),
        "curves": content["losses"],
        "losses": next((c["history"] for c in content["losses"]), []),
    }
    return _json(head | content) + "\n"


def _json(value: Any) -> str:
    return json.dumps(value, allow_nan=False, separators=(",", ":"))


def _compressed(value: Any) -> str:
    """For the first steps, which are most of a report that has values, and only `diff` reads."""
    return base64.b64encode(zlib.compress(_json(value).encode(), level=1)).decode()


def _decompressed(text: str) -> Any:
    try:
        return _parse(zlib.decompress(base64.b64decode(text, validate=True)))
    except (ValueError, zlib.error, MalformedError):
        raise MalformedError("is damaged in 'first_steps': it cannot be decompressed") from None


@collector_paused()
def read(path: Path) -> Report:
    """Raises `ValueError` for a file that is not a whole report."""
    try:
        data = _parse(_content(path))
        _check_format(data)
        if isinstance(data.get("first_steps"), str):
            data["first_steps"] = _decompressed(data["first_steps"])
        report = _build(upgraded(data))
        if data["format"] > 1:  # format 1 states no verdict
            _check_verdict(report, decoded(data, "verdict", Verdict))
    except MalformedError as error:
        raise ValueError(f"{path} {error}") from None
    return report


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        raw = file.read(_MAX_UNKNOWN_BYTES + 1)
        if len(raw) > _MAX_UNKNOWN_BYTES and not _begins_as_a_report(raw):
            raise MalformedError(
                f"is not a graphscope report: it is larger than {_MAX_UNKNOWN_BYTES >> 20} MiB, "
                f'and does not begin with "tool": "{_TOOL}"'
            )
        return raw + file.read()


def _begins_as_a_report(raw: bytes) -> bool:
    return f'"{_TOOL}"'.encode() in raw[:64].replace(b"\0", b"")  # it may be UTF-16


def _parse(raw: bytes) -> Any:
    if not raw.strip():
        raise MalformedError("is empty")
    try:
        return json.loads(raw, parse_int=_Integers().__getitem__, object_hook=unpacked)
    except RecursionError:
        raise MalformedError("is not a graphscope report: it is nested too deeply") from None
    except ValueError as error:
        if _begins_as_a_report(raw):
            raise MalformedError(f"is a truncated or damaged report ({error})") from None
        raise MalformedError("is not a graphscope report: it is not whole JSON") from None


class _Integers(dict[str, int]):
    """Parses and checks each distinct integer of a file once."""

    def __missing__(self, digits: str) -> int:
        if len(digits) > 19:  # no count is so large, and working with it could overflow a float
            raise MalformedError(f"is damaged: it has a number of {len(digits)} digits")
        return self.setdefault(digits, int(digits))


def _check_format(data: Any) -> None:
    if not isinstance(data, dict) or type(data.get("format")) is not int or data["format"] < 1:
        raise MalformedError("is not a graphscope report: it has no format number")
    if data["format"] > FORMAT:
        raise MalformedError(
            f"has format {data['format']}, newer than this graphscope reads ({FORMAT}): "
            "upgrade torch-graphscope"
        )
    if "findings" not in data:
        raise MalformedError("is not a graphscope report: it has no findings")


def _check_verdict(report: Report, stated: Verdict) -> None:
    """The verdict follows from the other keys, so a file that has lost one could pass a gate."""
    if _WORST_FIRST.index(report.verdict) > _WORST_FIRST.index(stated):
        raise MalformedError(
            f"is damaged: it states the verdict {stated!r}, but has lost the reason for it"
        )


def _build(data: dict[str, Any]) -> Report:
    data = data | {"losses": data.get("curves", [])}
    given = (key for key in _KEYS if key in data or key in _NEEDED)
    parts = {key: decoded(data, key, _KEYS[key]) for key in given}
    graph, steps = parts.pop("graph"), parts.pop("first_steps", ())
    _check_references(graph, len(parts["findings"]))
    for step in steps:
        _check_references(step.graph, 0)
    report = Report(**parts, draw=partial(_given, graph), record=partial(_given, steps))
    if data["format"] > 3:
        return report
    # An older file may quote exceptions in full, and those are not to be written out again.
    sentences = (report.doubt, *report.gaps, *(each.message for each in report.findings))
    return dataclasses.replace(
        report, foreign_errors=quoted_errors(sentences) | report.foreign_errors
    )


def _given(part: Any) -> Any:
    """For a part that is built already. With a lambda, a loaded report could not be pickled."""
    return part


def _check_references(graph: Graph, findings: int) -> None:
    places, calls = ({None, *range(len(each))} for each in (graph.locations, graph.calls))
    for number, call in enumerate(graph.calls):
        if call.where not in places or not (call.parent is None or 0 <= call.parent < number):
            raise dangling(f"call {number}")
    seen = set[int]()
    for node in graph:
        if not (
            places.issuperset((node.where, node.caller, node.checkpoint, node.backward))
            and all(0 <= mark.finding < findings for mark in node.marks)
            and node.call in calls
            and seen.issuperset(node.parents)
        ):
            raise dangling(f"node {node.id}")
        seen.add(node.id)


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
