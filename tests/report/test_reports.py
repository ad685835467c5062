"""Saving and loading."""

import contextlib
import dataclasses
import json
import math
import os
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import reports

import graphscope
from graphscope._facts.stats import Shard, Stats
from graphscope._report import encoding, migrations

FORMATS = Path(__file__).parent / "formats"
SAMPLE = FORMATS / "1.json"
NODE = {"id": 0, "role": "data", "name": "x"}
DEFAULTS = {"live": True, "function": "<module>"}  # a graph leaves these out
PROGRAM = """
    first, last = nn.Linear(2, 2), nn.Linear(2, 1)
    secret = torch.full((2,), 2 * 6172.839)
    hidden = first(secret).detach()
    (last(hidden) * 0).sqrt().backward()
"""


def test_a_loaded_report_is_the_same_report(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trace = run(PROGRAM).trace
    path = trace.save(tmp_path / "report.json")
    loaded = graphscope.load(path)
    assert (loaded.gaps, str(loaded)) == (trace.gaps, str(trace))
    assert list(map(str, loaded.findings)) == list(map(str, trace.findings))
    assert str(loaded.parameters) == str(trace.parameters)
    assert math.isnan(loaded.parameters[-1].norm)
    assert str(loaded.why("first")) == str(trace.why("first"))
    for view in ("focus", "full"):
        assert loaded.to_dot(view).source == trace.to_dot(view).source
    assert loaded.save(tmp_path / "again.json").read_bytes() == path.read_bytes()


def test_the_file_is_strict_json_with_no_tensor_values(run, tmp_path):
    text = run(PROGRAM).trace.save(tmp_path / "report.json").read_text(encoding="utf-8")
    data = json.loads(text, parse_constant=pytest.fail)
    assert (data["format"], data["verdict"]) == (migrations.FORMAT, "problems")
    assert list(data["findings"][0]) == list(graphscope.Finding.__dataclass_fields__)
    assert "12345" not in text


def holds(new, old):
    """Whether all of `old` is in `new`, whose objects may gain keys, and leave empty ones out."""
    if isinstance(old, dict):
        return all(
            holds(new.get(key, DEFAULTS.get(key, value and ...)), value)
            for key, value in old.items()
        )
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("number", range(1, migrations.FORMAT + 1))
def test_the_sample_of_each_format_opens_whole(tmp_path, number):
    path = FORMATS / f"{number}.json"
    sample, loaded = json.loads(path.read_bytes()), graphscope.load(path)
    assert sample.pop("format") == number
    assert [(f.kind, f.location.line) for f in loaded.findings] == [("graph-cut", 19)]
    assert loaded.verdict == "problems"
    assert [row.state for row in loaded.parameters] == ["no gradient"] * 4 + ["training"] * 2
    assert "cut by .detach()" in loaded.to_dot().source
    assert "- features = features.detach()" in str(loaded)
    if number == 1:
        sample["edits"] = {"0": sample["edits"][0]}
    if number >= 4:
        del sample["first_steps"]  # each version of zlib compresses in its own way
    assert holds(json.loads(loaded.save(tmp_path / "again.json").read_bytes()), sample)


@pytest.mark.parametrize("number", range(4, migrations.FORMAT + 1))
def test_the_values_of_each_format_can_still_be_compared(tmp_path, monkeypatch, number):
    monkeypatch.chdir(tmp_path)
    with graphscope.trace(show=False, values=True) as trace:
        runpy.run_path(str(FORMATS.parents[2] / "examples" / "frozen_encoder.py"))
    loaded = graphscope.load(FORMATS / f"{number}.json")
    assert loaded.graph["head"].value.norm == pytest.approx(trace.graph["head"].value.norm, 1e-4)
    graphscope.diff(loaded, trace).assert_clean()


@pytest.mark.parametrize(
    ("gaps", "verdict"),
    [([], "clean"), (["graphscope itself failed while recording (KeyError: 3)."], "inconclusive")],
)
def test_format_1_gets_a_verdict(tmp_path, gaps, verdict):
    path = tmp_path / "report.json"
    path.write_bytes(changed(findings=[], edits=[], graph={}, gaps=gaps))
    loaded = graphscope.load(path)
    assert loaded.verdict == verdict
    if gaps:
        with pytest.raises(AssertionError, match="itself failed"):
            loaded.assert_clean()
    else:
        loaded.assert_clean()


def test_every_field_comes_back(tmp_path):
    saved = reports.stack(
        [1.0, math.inf],
        findings=(reports.finding(),),
        losses=reports.curve([-math.inf, 0.5]),
        onsets={0: 2},
        edits={0: "-a\n+b"},
        gaps=("a file name that is not UTF-8: \udcff",),
        out_of_memory=True,
    )
    loaded = graphscope.load(saved.save(tmp_path / "report.json"))._report
    assert (
        replace(loaded, draw=saved._report.draw, record=saved._report.record, kinds={})
        == saved._report
    )


@pytest.mark.parametrize(
    "floats",
    [
        (0.5, -0.0, 2.0**-149, math.inf),
        (0.1, 1 / 3, 1e-300, 4.0),
        (1e300, 1.0, 2.0, 3.0),
        (math.nan, 1.0, 2.0, 3.0),
    ],
)
def test_packed_floats_lose_no_digit(floats):
    parts = (*floats, 0.1, 0.25, 0.5, 2**40, floats, floats[:1], floats[1:], Shard(7, (0, 1)))
    assert len(parts) == len(dataclasses.fields(Stats))
    text = json.dumps(encoding.encoded(Stats(*parts), compact=True), allow_nan=False)
    loaded = json.loads(text, object_hook=encoding.unpacked)
    assert repr(tuple(vars(loaded).values())) == repr(parts)


def test_values_come_back_exactly(run, tmp_path):
    trace = run(PROGRAM, values=True).trace
    loaded = graphscope.load(trace.save(tmp_path / "report.json"))

    def values(diagnosis):
        nodes = [node for step in diagnosis._report.first_steps for node in step.graph]
        return json.dumps([encoding.encoded((node.value, node.grad)) for node in nodes])

    assert "sketch" in values(trace)
    assert values(loaded) == values(trace)


def test_a_report_of_any_size_opens(tmp_path):
    gap = "x " * 2**25
    assert graphscope.load(reports.diagnosis(gaps=(gap,)).save(tmp_path / "r.json")).gaps == (gap,)


@pytest.mark.parametrize(
    "ending", ["raise OSError", "nn.Linear(1, 1)(y).detach().sum().backward()"]
)
def test_no_lost_key_improves_the_verdict(run, tmp_path, ending):
    trace = run("y = nn.Linear(2, 1)(torch.ones(2))", "y.sum().backward()", ending).trace
    path = trace.save(tmp_path / "report.json")
    data = json.loads(path.read_bytes())
    assert data["verdict"] != "clean"
    for key in data:
        for emptied in ({}, {key: type(data[key])()}):
            path.write_text(json.dumps({k: v for k, v in data.items() if k != key} | emptied))
            with contextlib.suppress(ValueError):
                assert graphscope.load(path).verdict == data["verdict"], key


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    pipe = tmp_path / "report.json"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        reports.diagnosis().save(pipe)
        assert json.loads(reader.read())["steps"] == 30
    assert pipe.is_fifo()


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
        (lambda: changed(edits=7), "in 'edits': Expected `array`, got `int`"),
        (lambda: changed(format=2, edits={"first": ""}), "in 'edits': Expected `int`"),
        (lambda: changed(losses=[[1, 0.5], [2]]), r"of length 2.*history\[1\]"),
        (lambda: changed(losses=[[1, 0.5], [2, "big"]]), r"`float`.*history\[1\]\[1\]"),
        (lambda: changed(aliases={"a": "b", "c": 3}), "in 'aliases': Expected `str`"),
        (lambda: changed(steps=2**70), "a number of 22 digits"),
        (lambda: changed(format=99), "format 99, newer"),
        (lambda: b"[" * 100_000, "nested too deeply"),
        (lambda: b" " * (2**26 + 1), "larger than 64 MiB, and does not begin"),
        (lambda: changed(first_steps="eJw="), "cannot be decompressed"),
        (lambda: changed(gaps={"$stats": "AAA="}), "cannot be unpacked"),
        (lambda: changed(steps="three"), "in 'steps': Expected `int`"),
        (lambda: changed(findings=[{}]), "missing required field `kind`"),
        (lambda: changed(graph={"nodes": [NODE | {"where": 3}]}), "a node refers to something"),
        (lambda: changed(graph={"nodes": [NODE | {"parents": [0]}]}), "node 0 refers to something"),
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
