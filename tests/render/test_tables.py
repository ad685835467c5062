"""The four tables and their plots, on hand-built reports."""

import base64
import math
import pickle
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import reports

from graphscope._cli import main as cli
from graphscope._facts.stats import Stats
from graphscope._render import plots
from graphscope._report.merge import merge
from graphscope._report.report import LayerRow, MemoryRow, TermRow

TABLES = ("parameters", "layers", "terms", "memory")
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
    lines = str(table).partition("-\n")[2].splitlines()
    assert [line.split()[:2] for line in lines[:2]] == [
        ["base_model.model.transformer.h.{0..11}.", "[8,"],
        ["attn.c_attn.lora_A.default.weight"],
    ]
    assert lines[4:6] == ["12 parameters, frozen:", LORA.format("{0..11}", "base_layer")]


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


@pytest.mark.parametrize("name", TABLES)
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


@pytest.mark.parametrize("name", TABLES)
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
    assert re.fullmatch(r"train.py:4 +3 GiB +100% #{10} +s = q @ k", lines[2])
    assert lines[3].strip() == "h.{0..11}"
    assert lines[-2] == "and 5 more lines, with 5 KiB"


@pytest.mark.parametrize("ran_out", [False, True])
def test_memory_shows_by_itself_after_running_out(ran_out):
    diagnosis = reports.stack([1.0], out_of_memory=ran_out)
    shown = ["kept for backward" in text for text in (str(diagnosis), diagnosis._repr_html_())]
    assert shown == [ran_out] * 2


def test_the_flags_print_tables_and_answers(capsys, tmp_path):
    diagnosis = reports.stack([1.0])
    show = ["show", str(diagnosis.save(tmp_path / "report.json"))]
    assert cli.main([*show, "--table", "terms", "--why", "blocks.0"]) == 0
    assert capsys.readouterr().out.endswith(f"\n{diagnosis.terms}\n\n{diagnosis.why('blocks.0')}\n")
    assert cli.main([*show, "--why", "nothing"]) == 2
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
    assert all(str(getattr(diagnosis, name)) for name in cli.TABLES)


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


def keys(chart):
    return [text.text for text in parts(chart, "text") if text.get("class") == "key"]


def test_the_plot_by_depth_shows_the_dead_half_and_names_its_lines():
    norms, updates = plots.by_depth(reports.half_dead()._report)
    for chart in (norms, updates):
        assert keys(chart) == ["blocks.*.attn", "blocks.*.mlp", "no gradient"]
        (band,) = (path for path in parts(chart, "path") if path.get("class") == "dead")
        left, _, right = map(float, re.findall(r"[\d.]+", band.get("d"))[:3])
        dots = [float(dot.get("cx")) for dot in parts(chart, "circle")]
        assert right < min(dots)
        assert right - left == pytest.approx(max(dots) - right)


def test_each_loss_has_a_line_and_each_optimizer_a_plot():
    rows = tuple(replace(reports.fed(f"{net}.weight"), optimizer=f"opt_{net}") for net in "dg")
    losses = reports.curve([2, 1], "d_loss") + reports.curve([1, 3], "g_loss")
    loss, *norms = plots.over_steps(reports.diagnosis(parameters=rows, losses=losses)._report)
    assert keys(loss) == ["d_loss", "g_loss"]
    assert [chart.title.split(": ")[1] for chart in norms] == ["opt_d", "opt_g"]


def test_only_a_module_with_trainable_parameters_can_miss_a_gradient():
    report = reports.half_dead()._report
    layers = (*report.layers, LayerRow("blocks.9.gelu", None, None, 0))
    remark = str(reports.diagnosis(parameters=report.parameters, layers=layers).layers)
    assert "18 modules with no gradient: blocks.{0..5}," in remark
    assert "gelu" not in remark


def test_an_old_figure_has_its_step_and_a_lone_rate_is_said_once():
    rows = (replace(reports.fed("a.weight"), step=17), replace(reports.fed("b.weight"), step=30))
    rows = tuple(replace(row, lr=0.25) for row in rows)
    layers = tuple(LayerRow(name, 1.0, 0.1, 0) for name in "ab")
    diagnosis = reports.diagnosis(parameters=rows, layers=layers)
    for table in (diagnosis.parameters, diagnosis.layers):
        heading, _, old, current = str(table).splitlines()[:4]
        assert ("at step" in heading, "17" in old, "17" in current) == (True, True, False)
    assert str(diagnosis.parameters).count("0.25") == 1


def test_outputs_show_dead_units_and_growth_by_depth():
    def layer(depth):
        zeros, std = (0.999 if depth == 20 else 0.5), 1.5**depth
        return LayerRow(f"h.{depth}", None, None, 0, Stats(0, 4 * std, std, std, std, zeros, 0))

    diagnosis = reports.diagnosis(layers=tuple(map(layer, range(24))))
    rows = re.findall(r"^(h\S+) .* (\S+%)$", str(diagnosis.layers), re.MULTILINE)
    assert (rows[0], ("h.20", ">99%") in rows) == (("h.{0..5}", "50%"), True)
    std, zeros = plots.by_depth(diagnosis._report)
    assert [value for _, value in std.lines[0].points] == [1.5**depth for depth in range(24)]
    assert max(zeros.lines[0].points, key=lambda point: point[1])[0] == 20


def test_the_graph_prints_as_a_table(run):
    trace = run("""
        layer = nn.Linear(2, 3)
        h = layer(torch.ones(4, 2))
        loss = (h * h.detach()).sum()
        loss.backward()
    """).trace
    graph, lines = trace.graph, str(trace.graph).splitlines()
    numbers = ", ".join(f"#{graph.index(node)}" for node in graph["h"].inputs)
    row = lines[2 + graph.index(graph["h"])]
    assert re.fullmatch(rf"\d +h = linear\({numbers}\) +\[4, 3\] +train.py:3.*", row)
    assert sum("(no grad)" in line for line in lines) == 1
    assert lines[-1] == f"{len(graph)} nodes of step 1."
    assert trace.graph.path(graph["h"], "loss")[-1] is graph["loss"]
