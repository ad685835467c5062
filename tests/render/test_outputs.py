"""Values belong to a call: the rows of `t.layers` under `values=True`, and the heat map."""

import html
import re
from dataclasses import replace

import pytest
import reports

from graphscope._facts.history import ParameterState
from graphscope._render import heat_map, plots

BLOCKS = """
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.fc, self.act = nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh()
        def forward(self, x):
            self.h = {}(self.fc(self.norm(x)))
            return x + 0.1 * self.h
    model = nn.Sequential()
    model.blocks = nn.Sequential(*(Block() for _ in range(24)))
    {}
    model(torch.randn(64, 16)).square().mean().backward()
"""


def outputs(trace):
    """The first word of each printed row, and the rest of it."""
    table = str(trace.layers).partition("output of")[2]
    return dict(re.findall(r"^(blocks\S*) +(.*)$", table, re.MULTILINE))


@pytest.mark.parametrize("dead", [0, 2])
def test_a_module_that_runs_twice_shows_its_worst_call(run, dead):
    done = run(
        f"""
        relu, zeros = nn.ReLU(inplace=True), []
        model = nn.Sequential(nn.Linear(16, 32), relu, nn.Linear(32, 32), relu, nn.Linear(32, 1))
        model[{dead}].bias.data.fill_(-0.6)
        relu.register_forward_hook(lambda _, x, y: zeros.append((y == 0).float().mean().item()))
        model(torch.randn(64, 16)).square().mean().backward()
        """,
        values=True,
    )
    (row,) = [each for each in done.trace.layers if each.output.zeros]
    zeros = done.names["zeros"]
    assert (row.name, row.output.zeros) == ("1", pytest.approx(max(zeros)))
    assert f"{zeros.index(max(zeros)) + 1} of 2" in str(done.trace.layers)


def test_a_functional_activation_has_a_row_and_a_dead_one_is_not_folded(run):
    done = run(BLOCKS.format("F.relu", "model.blocks[17].fc.bias.data.fill_(-0.95)"), values=True)
    names = [row.name for row in done.trace.layers]
    row = done.trace.layers[names.index("blocks.17.fc") + 1]
    zeros = (done.names["model"].blocks[17].h == 0).float().mean().item()
    assert (row.name, row.output.zeros) == ("blocks.17.relu()", pytest.approx(zeros))
    assert outputs(done.trace)["blocks.17.relu()"].endswith(f"{zeros:.0%}")
    assert "<B>blocks.{0..16} ×17</B>" in done.trace.to_dot().source


@pytest.mark.parametrize("factor", [1, 8])
def test_only_a_saturated_layer_is_set_apart(run, factor):
    scaled = f"model.blocks[9].fc.weight.data.mul_({factor})"
    rows = outputs(run(BLOCKS.format("self.act", scaled), values=True).trace)
    assert ("blocks.9.act" in rows, "blocks.{0..23}.act" in rows) == (factor > 1, factor == 1)


def readings(report, most_rows=24):
    titles = re.findall(r'title="([^"]*)"', heat_map.table(report, most_rows))
    return dict(html.unescape(each).split(": ") for each in titles)


def test_the_heat_map_has_the_step_at_which_a_layer_fades(run):
    done = run("""
        model, norms = nn.Sequential(nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 1)), {}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(1, 201):
            if step == 173:
                model[0].bias.data.fill_(-11)
            optimizer.zero_grad()
            (model(torch.randn(16, 8)) - torch.randn(16, 1)).square().mean().backward()
            norms[step] = math.hypot(*(each.grad.norm() for each in model[0].parameters()))
            optimizer.step()
    """)
    cells = readings(done.trace._report)
    for step in (172, 173):
        assert cells[f"model.0, step {step}"] == f"gradient norm {done.names['norms'][step]:.3g}"
    assert "heat-map" in done.trace.history._repr_html_()


def test_a_large_model_is_joined_but_a_layer_that_stopped_keeps_its_row():
    report = reports.stack([1.0] * 100)._report
    rows = list(report.parameters)
    stopped = {"history": rows[81].history[:11], "state": ParameterState.FROZEN, "since": 12}
    rows[81] = replace(rows[81], **stopped)
    cells = readings(replace(report, parameters=tuple(rows)))
    assert len(cells) <= 24 * 30
    assert cells["blocks.40.mlp, step 12"] == "frozen"
    assert cells["blocks.40.mlp, step 11"].startswith("gradient norm")


def test_each_plot_labels_both_axes():
    charts = plots.every(reports.stack([1.0] * 4)._report)
    labels = {tuple(re.findall(r'class="axis"[^>]*>([^<]*)', each.svg())) for each in charts}
    assert {("step", "loss"), ("layer, in forward order", "gradient norm (log)")} <= labels
    assert {len(each) for each in labels} == {2}
