"""Findings in the two forms that CI systems read: GitHub's annotations, and SARIF 2.1.0."""

from __future__ import annotations

import json
import os
import re
import urllib.parse
from pathlib import Path
from typing import Any

import graphscope
from graphscope import _checks
from graphscope._report.finding import Finding, Location
from graphscope._report.headline import headline
from graphscope._report.names import printable
from graphscope._report.report import Report, Verdict
from graphscope._report.sharing import shareable

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"


def github_annotations(report: Report) -> list[str]:
    """Under GitHub Actions, a line for each alarm. Once printed, it shows beside the source."""
    if os.environ.get("GITHUB_ACTIONS") != "true":
        return []
    return [_annotation(finding) for finding in shareable(report).alarms]


def _annotation(finding: Finding) -> str:
    properties: dict[str, object] = {}
    if (place := finding.location) and not place.cell:
        properties = {"file": _in_repository(place.file), "line": place.line}
        if place.end_column > place.column:
            properties |= {"col": place.column + 1, "endColumn": place.end_column}
    properties["title"] = f"graphscope {finding.kind}"
    listed = ",".join(f"{key}={_escaped(str(value), ':,')}" for key, value in properties.items())
    return f"::{finding.severity} {listed}::{_escaped(_text(finding))}"


def _escaped(text: str, also: str = "") -> str:
    """A line break would end the command, and let the user's text begin another."""
    return re.sub(f"[%\r\n{also}]", lambda found: f"%{ord(found[0]):02X}", text)


def sarif(report: Report, *, notes: bool) -> str:
    """The alarms, and the notes if asked. What was not checked is among the notifications."""
    report = shareable(report)
    findings = report.findings if notes else report.alarms
    rules = [_rule(kind) for kind in dict.fromkeys(finding.kind for finding in findings)]
    is_conclusive = report.verdict is not Verdict.INCONCLUSIVE
    remarks = report.gaps if is_conclusive else (headline(report), *report.gaps)
    invocation = {
        "executionSuccessful": is_conclusive,
        "toolExecutionNotifications": [{"message": _message(each)} for each in remarks],
    }
    run = {
        "tool": {
            "driver": {"name": "graphscope", "version": graphscope.__version__, "rules": rules}
        },
        "invocations": [invocation],
        "columnKind": "unicodeCodePoints",
        "results": [_result(finding, report.program) for finding in findings],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _rule(kind: str) -> dict[str, Any]:
    if kind not in _checks.kinds():  # a saved report may be of a later release
        return {"id": kind}
    return {"id": kind, "shortDescription": {"text": _checks.page(kind).splitlines()[2]}}


def _result(finding: Finding, program: str) -> dict[str, Any]:
    # GitHub refuses a whole file if one result has no location.
    place = finding.location or Location(program or "unknown", 0)
    return {
        "ruleId": finding.kind,
        "level": finding.severity,
        "message": _message(_text(finding)),
        "locations": [_location(place)],
        "relatedLocations": [
            {"id": number, **_location(span)} for number, span in enumerate(finding.spans, 1)
        ],
    }


def _location(place: Location) -> dict[str, Any]:
    uri = urllib.parse.quote(_in_repository(place.file), errors="replace")
    physical: dict[str, Any] = {"artifactLocation": {"uri": uri}}
    physical["region"] = {"startLine": max(place.line, 1)}  # GitHub requires a line
    if place.end_column > place.column:
        physical["region"].update(startColumn=place.column + 1, endColumn=place.end_column + 1)
    return {"physicalLocation": physical} | (
        {"message": _message(place.label)} if place.label else {}
    )


def _message(text: str) -> dict[str, str]:
    """SARIF takes `{0}` for a placeholder, and `layers[0](x)` for a link."""
    text = re.sub(r"\[([^][]*)\](?=\()", r"\\[\1\\]", text)
    return {"text": text.replace("{", "{{").replace("}", "}}")}


def _text(finding: Finding) -> str:
    lines = [finding.message, *([f"fix: {finding.fix}"] if finding.fix else [])]
    return "\n".join(map(printable, lines))


def _in_repository(file: str) -> str:
    """A job may run in a folder of the checkout, and GitHub counts from its root."""
    root = os.environ.get("GITHUB_WORKSPACE")
    path = Path(os.path.abspath(os.path.expanduser(file)))
    is_inside = root and path.is_relative_to(root) and not file.startswith("site-packages/")
    return path.relative_to(root).as_posix() if root and is_inside else file
