"""A program that was written against a release keeps working. Add to this file; change nothing."""

import importlib.metadata
import json
import sys
from pathlib import Path

import graphviz
import pytest
import torch
from torch import nn

import graphscope
from graphscope._cli.main import main

TESTS = Path(__file__).parent
KINDS = {
    "constant-loss-term",
    "detached-leaf",
    "freed-graph",
    "graph-cut",
    "graph-leak",
    "hidden-write",
    "inplace-conflict",
    "non-finite-gradient",
    "non-leaf-parameter",
    "none-gradient",
    "optimizer-mismatch",
    "rank-mismatch",
    "step-order",
    "unreachable-parameter",
    "zero-gradient",
}
PROGRAM = """
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(4):
        optimizer.zero_grad()
        hidden = model[0](torch.ones(2)).detach()
        model[1](hidden).sum().backward()
        optimizer.step()
"""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(2, 3), nn.Linear(3, 1)

    def forward(self, x):
        features = self.encoder(x).detach()
        return self.head(features)


@pytest.fixture
def model():
    return Net()


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.ones(4, 2)).square().mean()
        loss.backward()
        optimizer.step()
    return loss


@pytest.fixture(params=["live", "loaded"])
def diagnosis(request, model, tmp_path):
    with graphscope.trace(show=False) as t:
        train(model)
    if request.param == "live":
        return t
    return graphscope.load(path=t.save(path=tmp_path / "report.json"))


def test_the_public_names():
    released = {"Finding", "load", "make_dot", "trace"}
    types = {"Graph", "Location", "Node", "Severity", "Trace"}
    assert set(dir(graphscope)) == {*released, *types, "diff", "__version__"}
    assert graphscope.__version__ == importlib.metadata.version("torch-graphscope")
    assert isinstance(graphscope.trace(), graphscope.Trace)
    assert list(graphscope.Severity) == ["error", "warning", "note"]


def test_every_argument_of_trace(model, tmp_path, capsys):
    scale = torch.ones(1, requires_grad=True)
    watched = model, torch.optim.SGD([scale], lr=0.1), scale
    options = {"show": True, "svg": tmp_path / "g.svg", "steps": 2, "threads": False}
    with graphscope.trace(*watched, ignore=["graph-leak"], **options) as t:
        train(model)
    assert "error[graph-cut]" in capsys.readouterr().out
    assert "<svg" in (tmp_path / "g.svg").read_text(encoding="utf-8")
    assert max(row.steps for row in t.parameters) == 2


@pytest.mark.parametrize("ignore", ["graph-cut", ["encoder.*"], ("graph-cut", "graph-leak")])
def test_ignoring(model, ignore):
    with graphscope.trace(show=False, ignore=ignore) as t:
        train(model)
    assert t.findings == ()
    t.assert_clean()


def test_start_stop_and_the_decorator(model, capsys):
    t = graphscope.trace(show=False).start()
    train(model)
    assert t.findings[0].kind == "graph-cut"
    t.stop()
    t.stop()
    assert graphscope.trace()(train)(model, steps=1).shape == ()
    assert capsys.readouterr().out.count("error[graph-cut]") == 1


def test_a_finding_and_its_location(diagnosis):
    (finding,) = diagnosis.findings
    assert isinstance(finding, graphscope.Finding)
    assert (finding.kind, finding.severity, finding.count) == ("graph-cut", "error", 3)
    assert finding.parameters == ("encoder.weight", "encoder.bias")
    assert "detach" in finding.message and "detach" in finding.fix
    where = finding.location
    assert all(isinstance(each, graphscope.Location) for each in (where, *finding.spans))
    assert Path(where.file).expanduser().samefile(__file__)
    assert (where.function, where.cell) == ("Net.forward", None)
    assert where.line == Net.forward.__code__.co_firstlineno + 1
    assert where.source[where.column : where.end_column] == "self.encoder(x).detach()"
    assert isinstance(where.label, str)
    assert str(finding).startswith(f"test_interface.py:{where.line}: error[graph-cut] ")
    assert graphscope.Finding("graph-cut", finding.severity, "words", None, (), (), "", 1).count


def test_parameters_and_gaps(diagnosis):
    rows = {row.name: row for row in diagnosis.parameters}
    head, encoder = rows["head.weight"], rows["encoder.weight"]
    assert (head.shape, head.steps, head.reason, head.norm > 0) == ((1, 3), 3, None, True)
    assert (encoder.steps, encoder.norm, bool(encoder.reason)) == (0, None, True)
    assert "head.weight" in repr(diagnosis.parameters)
    assert "head.weight" in diagnosis.parameters._repr_html_()
    assert diagnosis.gaps == ()


def test_words(diagnosis, capsys):
    diagnosis.show(notes=True)
    for text in (capsys.readouterr().out, str(diagnosis), diagnosis._repr_html_()):
        assert "graph-cut" in text
    assert repr(diagnosis).startswith("<graphscope: 1 error")
    with pytest.raises(AssertionError, match="graph-cut"):
        diagnosis.assert_clean()
    assert (diagnosis.why("head").reached, diagnosis.why(subject="enc*").reached) == (True, False)
    assert "detach" in str(diagnosis.why("encoder.bias"))


def test_why_takes_modules_and_tensors(model):
    with graphscope.trace(show=False) as t:
        loss = train(model)
    asked = model.head, model.head.bias, loss, model.encoder
    assert [t.why(each).reached for each in asked] == [True, True, True, False]


def test_pictures(diagnosis, tmp_path):
    for suffix in (".svg", ".png", ".pdf", ".dot", ".html"):
        path = tmp_path / f"graph{suffix}"
        assert diagnosis.render(path=str(path), view="full") == path
        assert path.stat().st_size
    assert isinstance(diagnosis.to_dot(), graphviz.Digraph)
    assert "encoder" in diagnosis.to_dot(view="focus").source


def test_make_dot(model):
    with graphscope.trace(show=False) as t:
        output = model(torch.ones(4, 2))
    named = dict(model.named_parameters())
    assert "AddmmBackward0" in graphscope.make_dot((output,), named, True, True, 20).source
    options = {"show_attrs": False, "show_saved": False, "max_attr_chars": 50, "trace": t}
    assert "test_interface.py" in graphscope.make_dot(var=output, params=named, **options).source


def test_a_report_of_the_first_format_opens():
    assert graphscope.load(TESTS / "report" / "formats" / "1.json").findings[0].kind == "graph-cut"


def test_run_and_show(script, cli, tmp_path, monkeypatch, capsys):
    script(PROGRAM)
    outputs = ["--svg", "g.svg", "--html", "g.html", "--json", "r{rank}.json", "--view", "full"]
    done = cli("run", "--steps", 2, "--ignore", "graph-leak", *outputs, "--notes", "-m", "train")
    assert (done.returncode, "error[graph-cut]" in done.stdout) == (1, True)
    assert json.loads((tmp_path / "r0.json").read_bytes())["steps"] == 2
    (tmp_path / "r0.json").rename(tmp_path / "saved.json")
    monkeypatch.chdir(tmp_path)
    assert main(["show", *outputs, "--notes", "saved.json"]) == 1
    assert "error[graph-cut]" in capsys.readouterr().out
    assert {"g.svg", "g.html", "r0.json"} <= {path.name for path in tmp_path.iterdir()}


def test_fix(script, cli):
    path = script(PROGRAM)
    assert cli("fix", "--write", "--steps", 2, "--timeout", 250, path).returncode == 0
    assert "detach" not in path.read_text(encoding="utf-8")


def test_explain_knows_every_kind(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["graphscope", "explain"])
    assert main() == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} >= KINDS
    assert [main(["explain", kind]) for kind in KINDS] == [0] * len(KINDS)
    assert main(["explain", "no-such-kind"]) == 2


def test_the_cell_magic(tmp_path):
    shell = pytest.importorskip("IPython").InteractiveShell(ipython_dir=str(tmp_path))
    shell.user_ns.update(train=train, model=Net())
    shell.run_line_magic("load_ext", "graphscope")
    flags = f"t --steps 2 --svg {tmp_path.as_posix()}/g.svg --ignore graph-leak"
    shell.run_cell_magic("graphscope", flags, "train(model)")
    assert [finding.kind for finding in shell.user_ns["t"].findings] == ["graph-cut"]
    assert (tmp_path / "g.svg").exists()


def test_the_marker_and_the_flag_of_pytest(pytester):
    pytester.makepyfile(
        """
        import pytest, torch
        layer = torch.nn.Linear(2, 1)
        def test_unmarked():
            layer(torch.ones(2)).detach().requires_grad_().backward()
        @pytest.mark.graphscope(layer, ignore=["*"], steps=1)
        def test_marked():
            test_unmarked()
        """
    )
    pytester.runpytest("--graphscope", "--strict-markers").assert_outcomes(passed=1, failed=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_the_callbacks(library, model):
    pytest.importorskip(library)
    module = importlib.import_module(f"graphscope.integrations.{library}")
    callback = module.GraphscopeCallback(steps=2, show=False, ignore=["graph-leak"])
    if library == "lightning":
        callback.on_train_start(None, model)
    else:
        callback.on_train_begin(None, None, None, model=model)
    train(model)
    callback.on_train_end(None, None)
    assert [(each.kind, each.count) for each in callback.trace.findings] == [("graph-cut", 2)]
