"""The four tables and their plots, on hand-built reports."""

import argparse
import base64
import math
import pickle
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import reports

from graphscope._cli import tables
from graphscope._render import plots
from graphscope._report.merge import merge
from graphscope._report.rows import MemoryRow, TermRow

LORA = "base_model.model.transformer.h.{}.attn.c_attn.{}.weight"
VANISHING = [10.0 ** (depth / 2 - 10) for depth in range(24)]


def lora():
    rows = []
    for layer in range(12):
        rows.append(reports.missing_grad(LORA.format(layer, "base_layer")))
        rows += [reports.fed(LORA.format(layer, f"lora_{side}.default")) for side in "AB"]
    return reports.diagnosis(parameters=tuple(rows))


def test_frozen_rows_and_like_layers_fold():
    table = lora().parameters
    assert len(table) == 36
    assert str(table).splitlines()[2:] == [
        LORA.format("{0..11}", "lora_A.default"),
        "[8, 8]  30     1     0.001   ~------.".rjust(80),
        LORA.format("{0..11}", "lora_B.default"),
        "[8, 8]  30     1     0.001   ~------.".rjust(80),
        "12 parameters, frozen:",
        "  " + LORA.format("{0..11}", "base_layer"),
    ]


def test_folding_hides_no_odd_layer():
    text = str(reports.stack([1.0] * 9 + [1e-7, math.nan, 0.0] + [1.0, 2.0] * 6).layers)
    rows = re.findall(r"^(blocks\S*)\.mlp +(\S+)", text, re.MULTILINE)
    assert rows == [
        ("blocks.{0..8}", "1"),
        ("blocks.9", "1e-07"),
        ("blocks.10", "nan"),
        ("blocks.11", "0"),
        ("blocks.{12..23}", "1..2"),
    ]


def test_the_bars_grow_with_the_norm():
    rows = str(reports.stack(VANISHING).layers).splitlines()
    bars = [row.count("#") for row in rows if ".mlp" in row]
    assert bars == sorted(bars)
    assert bars[0] < 3 < 8 < bars[-1]


@pytest.mark.parametrize("name", tables.TABLES)
def test_a_table_is_ascii_in_80_columns_and_breaks_no_word(name):
    words = ["a_long_module_name"] * 6
    long = ".".join(words)
    report = reports.stack(VANISHING)._report
    diagnosis = reports.stack(
        VANISHING,
        parameters=(replace(reports.fed(long), shape=(1024, 512, 3, 3)), *report.parameters),
        layers=(replace(report.layers[1], name=long), *report.layers),
        terms=(TermRow(" + ".join(words), reports.place(3), -1.5e-7, (long,), 0.25),),
        memory=(MemoryRow(reports.place(3, "y = f(x)" + " * scale" * 20), long, 2**33),),
    )
    text = str(getattr(diagnosis, name))
    assert text.isascii()
    assert max(map(len, text.splitlines())) <= 80
    assert text.count(words[0]) >= len(words)


@pytest.mark.parametrize("name", tables.TABLES)
def test_a_table_is_plain_rows(name):
    diagnosis = reports.stack([1.0] * 20)
    table = getattr(diagnosis, name)
    assert tuple(table) == getattr(diagnosis._report, name)
    assert str(pickle.loads(pickle.dumps(table))) == str(table)
    assert "<table" in table._repr_html_()
    assert str(getattr(reports.diagnosis(), name)).endswith("seen.")
    frame = pytest.importorskip("pandas").DataFrame(table)
    assert (len(frame), list(frame)) == (len(table), list(vars(table[0])))


def test_terms_show_that_the_policy_loss_trains_the_critic():
    names = tuple(f"{net}.{part}" for net in ("actor", "critic") for part in ("weight", "bias"))
    terms = (
        TermRow("policy_loss", reports.place(8), -0.25, names),
        TermRow("value_loss", reports.place(9), 1.5, names[2:]),
        TermRow("entropy", None, 0.01, ()),
    )
    diagnosis = reports.diagnosis(parameters=tuple(map(reports.fed, names)), terms=terms)
    assert str(diagnosis.terms).splitlines()[2:] == [
        "policy_loss  train.py:8  -0.25  actor.*, critic.* (4)",
        "value_loss   train.py:9  1.5    critic.* (2)",
        "entropy      unknown     0.01   nothing",
    ]


def test_memory_adds_up_a_line_and_counts_what_it_leaves_out():
    rows = [MemoryRow(reports.place(4, "s = q @ k"), f"h.{n}", 2**28) for n in range(12)]
    rows += [MemoryRow(reports.place(line), "", 1024) for line in range(10, 30)]
    lines = str(reports.diagnosis(memory=tuple(rows)).memory).splitlines()
    assert re.fullmatch(r"train.py:4 +3 GiB +100% #{10} +h.\{0..11\}", lines[2])
    assert lines[3] == "    s = q @ k"
    assert lines[-2] == "and 5 more lines, with 5 KiB"


@pytest.mark.parametrize("ran_out", [False, True])
def test_memory_shows_by_itself_after_running_out(ran_out):
    diagnosis = reports.stack([1.0], out_of_memory=ran_out)
    shown = ["kept for backward" in text for text in (str(diagnosis), diagnosis._repr_html_())]
    assert shown == [ran_out] * 2


def test_the_flags_print_tables_and_answers(capsys):
    parser, diagnosis = argparse.ArgumentParser(), reports.stack([1.0])
    tables.add_flags(parser)
    assert tables.show(diagnosis, parser.parse_args(["--table", "terms", "--why", "blocks.0"]))
    assert capsys.readouterr().out == f"\n{diagnosis.terms}\n\n{diagnosis.why('blocks.0')}\n"
    assert not tables.show(diagnosis, parser.parse_args(["--why", "nothing"]))
    assert "'nothing'" in capsys.readouterr().err


def parts(chart, tag):
    return list(ElementTree.fromstring(chart.svg()).iter(f"{{http://www.w3.org/2000/svg}}{tag}"))


def test_depth_is_plotted_on_a_log_axis():
    norms, _ = plots.by_depth(reports.stack([1e-8, 1e-4, 1.0])._report)
    dots = {dot[0].text: float(dot.get("cy")) for dot in parts(norms, "circle")}
    low, middle, high = (dots[f"blocks.{n}.mlp: {v}"] for n, v in enumerate(("1e-08", "0.0001", 1)))
    assert len(dots) == 6  # no containers
    assert low - middle == pytest.approx(middle - high, abs=0.2)
    assert low > high


def test_a_finding_is_marked_at_its_step():
    report = reports.stack([1.0], findings=(reports.finding(),), onsets={0: 12})._report
    loss, norms = plots.over_steps(report)
    for chart in (loss, norms):
        (flag,) = (path for path in parts(chart, "path") if path.get("stroke-dasharray"))
        dot = next(dot for dot in parts(chart, "circle") if dot[0].text.startswith("step 12:"))
        assert flag.get("d").startswith(f"M{dot.get('cx')} ")
        assert "1 graph-cut" in [text.text for text in parts(chart, "text")]


@pytest.mark.parametrize(
    "values",
    [
        [0.0, 0.0],
        [math.nan] * 2,
        [1.0, math.inf, -math.inf],
        [5e-324, 1e308],
        [-3.0, -3.0],
        [1e9, 1e9],
    ],
)
def test_any_value_has_a_place_on_the_card(values):
    diagnosis = reports.stack([abs(each) for each in values], losses=reports.curve(values))
    for chart in plots.every(diagnosis._report):
        assert all(0 < float(dot.get("cy")) < 200 for dot in parts(chart, "circle"))
    assert all(str(getattr(diagnosis, name)) for name in tables.TABLES)


def test_a_notebook_gets_the_plots_as_images():
    html = reports.stack(VANISHING).layers._repr_html_()
    first = re.search(r'src="data:image/svg\+xml;base64,([^"]*)', html)[1]
    assert b"Gradient norm by depth" in base64.b64decode(first)
    assert "<svg" not in html


def test_a_merged_report_keeps_each_ranks_doubts_and_onsets():
    cut, zeros = reports.finding(), reports.finding("zero-gradient")
    first = reports.diagnosis(findings=(cut,))._report
    second = reports.stack([1.0], findings=(zeros,), onsets={0: 7}, out_of_memory=True)._report
    merged = merge([first, second], ())
    assert (merged.onsets, merged.out_of_memory, merged.memory) == ({1: 7}, True, second.memory)
    sound = reports.diagnosis()._report
    assert merge([sound, replace(sound, faulty=True)], ()).exit_status == 3
