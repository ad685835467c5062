"""`t.graph`: what feeds a value, what it feeds, what it saves, and which line made it."""

import subprocess
import sys

import pandas
import pytest

import graphscope

MODEL = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher, self.body, self.head = nn.Linear(4, 1), nn.Linear(4, 8), nn.Linear(8, 1)
        def forward(self, x):
            h = self.body(x).tanh()
            with torch.no_grad():
                target = self.teacher(x)
            return self.head(h), target
    model = Net()
    model.teacher.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        x = torch.randn(5, 4) * 2
        y, target = model(x)
        loss = F.mse_loss(y, target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


@pytest.fixture(params=["live", "loaded"])
def graph(request, run, tmp_path):
    trace = run(MODEL).trace
    if request.param == "loaded":
        trace.save(tmp_path / "report.json")
        trace = graphscope.load(tmp_path / "report.json")
    return trace.graph


def names(nodes):
    return [node.name for node in nodes]


def test_a_node_says_what_torch_says(graph):
    h = graph["h"]
    assert (h.name, h.shape, h.dtype, h.grad_fn) == ("tanh", (5, 8), "float32", "TanhBackward0")
    assert (h.variable, h.location.line, h.value, h.grad) == ("h", 7, None, None)
    assert [(each.shape, each.size) for each in h.saved] == [((5, 8), 160)]
    assert repr(h) == "<h = tanh  float32[5, 8]  TanhBackward0  at train.py:7>"


def test_inputs_and_users(graph):
    assert graph["h"].inputs == [graph["body"]]
    assert graph["h"].users == [graph["head"]]
    assert names(graph["body"].inputs) == ["mul", "body.weight", "body.bias"]
    assert all(node in each.users for node in graph for each in node.inputs)


def test_it_has_what_is_off_autograds_graph(graph):
    assert [graph[name].grad_fn for name in ("x", "target")] == [None, None]
    assert graph["target"] in graph["loss"].inputs


def test_a_line_and_a_path(graph):
    assert names(graph.at("train.py:7")) == ["linear", "tanh"]
    assert graph.at("other.py:7") == []
    way = ["body.weight", "linear", "tanh", "linear", "mse_loss"]
    assert names(graph.path("body.weight", "loss")) == way
    assert graph.path("target", "loss") == graph.path("loss", "h") == []


def test_bad_questions_get_an_error_that_names_the_cause(graph):
    with pytest.raises(KeyError, match="Did you mean 'head'"):
        graph["haed"]
    with pytest.raises(ValueError, match="a file and a line"):
        graph.at("train.py")


def test_it_goes_into_pandas(graph):
    assert list(pandas.DataFrame(graph)["name"]) == names(graph)


def test_it_is_of_the_step_of_the_first_finding(run):
    cut = "h = self.body(x).tanh(); h = h.detach() if step >= 5 else h"
    trace = run(
        MODEL.replace("h = self.body(x).tanh()", cut).replace("range(4)", "range(12)")
    ).trace
    assert trace.graph.step == 6
    assert trace.graph.path("body.weight", "loss") == []
    assert run(MODEL).trace.graph.step == 4


def test_past_the_cap_it_says_what_it_left_out(run):
    trace = run("""
        h = nn.Parameter(torch.ones(2))
        for _ in range(60_000):
            h = h + 1
        h.sum().backward()
    """).trace
    assert 0 < len(trace.graph) < 60_000
    assert f"{trace.graph.left_out:,}" in str(trace.graph)
    assert trace.graph.left_out + len(trace.graph) == pytest.approx(60_000, abs=5)


@pytest.mark.slow
def test_a_loaded_graph_needs_no_torch(run, tmp_path):
    run(MODEL, values=True).trace.save(tmp_path / "report.json")
    code = """
import sys, graphscope
sys.modules["torch"] = None
print(graphscope.load("report.json").graph["h"].value.size)
print(graphscope.diff("report.json", "report.json").verdict)
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path) == b"40\nclean\n"


def test_a_buffer_has_its_name_and_is_no_input_of_the_model(run):
    graph = run("""
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        model(torch.randn(4, 3)).square().sum().backward()
    """).trace.graph
    assert graph["1.running_mean"].users == [graph["1"]]
    assert (graph["1.running_mean"].inputs, graph["1.running_mean"].module) == ([], "1")
