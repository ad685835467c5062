"""Saving and loading."""

import json
import math
import os
from pathlib import Path

import pytest

import graphscope
from graphscope._report import storage

SAMPLE = Path(__file__).parent / "formats" / "1.json"
PROGRAM = """
    first, last = nn.Linear(2, 2), nn.Linear(2, 1)
    secret = torch.full((2,), 12345.678)
    hidden = first(secret).detach()
    (last(hidden) * 0).sqrt().backward()
"""


def test_a_loaded_report_is_the_same_report(run, tmp_path):
    trace = run(PROGRAM).trace
    path = trace.save(tmp_path / "report.json")
    loaded = graphscope.load(path)
    assert (loaded.findings, loaded.gaps, str(loaded)) == (trace.findings, trace.gaps, str(trace))
    assert str(loaded.parameters) == str(trace.parameters)
    assert math.isnan(loaded.parameters[-1].norm)
    assert str(loaded.why("first")) == str(trace.why("first"))
    for view in ("focus", "full"):
        assert loaded.to_dot(view).source == trace.to_dot(view).source
    assert loaded.save(tmp_path / "again.json").read_bytes() == path.read_bytes()


def test_the_file_is_strict_json_with_no_tensor_values(run, tmp_path):
    text = run(PROGRAM).trace.save(tmp_path / "report.json").read_text(encoding="utf-8")
    data = json.loads(text, parse_constant=pytest.fail)
    assert data["format"] == 1
    assert list(data["findings"][0]) == list(graphscope.Finding.__dataclass_fields__)
    assert "12345" not in text


def test_the_sample_of_format_1_opens_whole(tmp_path):
    loaded = graphscope.load(SAMPLE)
    assert [(f.kind, f.location.line) for f in loaded.findings] == [("graph-cut", 19)]
    assert "cut by .detach()" in loaded.to_dot().source
    again = json.loads(loaded.save(tmp_path / "again.json").read_bytes())
    for row in again["parameters"]:  # fields that the sample lacks have their defaults
        assert (row.pop("update"), row.pop("history")) == (None, [])
    assert again == json.loads(SAMPLE.read_bytes())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf(tmp_path, encoding):
    path = tmp_path / "report.json"
    path.write_text(json.dumps(json.loads(SAMPLE.read_bytes()), indent=1), encoding, newline="\r\n")
    assert graphscope.load(path).findings == graphscope.load(SAMPLE).findings


def changed(**fields):
    return json.dumps(json.loads(SAMPLE.read_bytes()) | fields).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: SAMPLE.read_bytes()[:200], "truncated"),
        (lambda: b"\x89PNG\r\n\x1a\n", "not a graphscope report"),
        (lambda: b'{"name": "package"}', "no format number"),
        (lambda: b'{"format": 1}', "no findings"),
        (lambda: changed(format=2), "format 2, newer"),
        (lambda: b"[" * 100_000, "nested more than 32"),
        (lambda: b"[" * 40 + b"]" * 40, "nested more than 32"),
        (lambda: b" " * (storage.MAX_BYTES + 1), "larger than 64 MiB"),
        (lambda: changed(steps="three"), 'steps cannot be "three"'),
        (lambda: changed(findings=[{}]), r"findings\[0\] has no 'kind'"),
        (lambda: changed(findings=[]), "refers to something that is not there"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, content, cause):
    path = tmp_path / "report.json"
    path.write_bytes(content())
    with pytest.raises(ValueError, match=cause) as raised:
        graphscope.load(path)
    assert str(raised.value).startswith(str(path))
    assert "\n" not in str(raised.value)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "report.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*report\.json"):
        graphscope.load(SAMPLE).save(path)
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [
        ("report.json", "old")
    ]
