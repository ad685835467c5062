"""`graphscope fix`: the edits that it derives, the evidence that it asks for, and the command."""

import os
import subprocess
import time

import pytest

from graphscope._fix.edits import editor, suggest
from graphscope._fix.edits.editor import Edit
from graphscope._fix.launch import Alarm, TrialOutcome
from graphscope._fix.measurements import Effect
from graphscope._fix.verify import objections
from graphscope._fix.workspace import Workspace, WorkspaceError
from graphscope._report.finding import Finding, Location, Severity

MODEL = """
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x, total, kept, scaler = torch.ones(8, 4), 0, [], torch.amp.GradScaler("cpu")
"""
LOSS = "loss = {}\nloss.backward()"
HIDDEN = "h = model[:2](x)\n{}\nmodel[2](h).sum().backward()"
LOOP = """
    for _ in range(4):
        optimizer.zero_grad()
        loss = model(x).mean()
        loss.backward()
        optimizer.step()
        {}
"""
NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.out = nn.Linear(4, 1)
            {}
        def forward(self, x):
            return self.out({})
    net = Net()
    other = torch.optim.SGD(net.parameters(), lr=0.1)
    net(x).sum().backward()
    other.step()
"""
SLOPE = "x.requires_grad_()\nfit = model(x).sum()\n(slope,) = {}\n(fit + slope.norm()).backward()"
STATE = """
    cell, state = nn.LSTMCell(4, 2), None
    other = torch.optim.SGD(cell.parameters(), lr=0.1)
    for _ in range(2):
        state = cell(x, state)
        other.zero_grad()
        state[0].sum().backward()
        other.step()  # apply
"""
SCALED = """
    scaler.scale(model(x).sum()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    scaler.step(optimizer)
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (HIDDEN.format("h *= x + 1  # gain"), "h = h * (x + 1)  # gain"),
        (HIDDEN.format("h.clamp_(min=0)"), "h = h.clamp(min=0)"),
        (HIDDEN.format("h = F.relu(h, inplace=True)"), "h = F.relu(h, inplace=False)"),
        (HIDDEN.format("h[0] = 0"), "h = h.clone()\nh[0] = 0"),
        (HIDDEN.format("row = h[0]\nrow += 1"), "h = model[:2](x).clone()\nrow = h[0]\nrow += 1"),
        (HIDDEN.format("drop = nn.Dropout(0.5, True)\nh = drop(h)"), "nn.Dropout(0.5, False)"),
        (HIDDEN.format("h = h.cpu().detach() * 2"), "h = h.cpu() * 2"),
        (HIDDEN.format("h = h.detach().clone()\nh[0] = 0"), "h = h.clone()\nh[0] = 0"),
        (HIDDEN.format("h.mul_(2).add_(1)"), "h = h.mul(2).add_(1)"),
        (HIDDEN.format("h = (\n    h  # kept\n    .detach()\n)"), "h = (\n    h  # kept\n)"),
        (HIDDEN.format("h = h.detach(); h = h + 1"), "(x)\nh = h + 1\n"),
        (HIDDEN.format("h = h + 1; h = h.detach()"), "(x)\nh = h + 1\n"),
        (HIDDEN.format("h = h.detach()  # why"), "(x)\n# why\n"),
        (HIDDEN.format("h = (h + 1).data.square()"), "h = (h + 1).square()"),
        (HIDDEN.format("h = torch.from_numpy(h.detach().numpy()[:2])"), "h = h[:2]"),
        (
            HIDDEN.format("h = torch.tensor([h[0, 0], h[0, 1], 0.0, -1.0])"),
            "h = torch.stack([h[0, 0], h[0, 1], torch.tensor(0.0), torch.tensor(-1.0)])",
        ),
        (HIDDEN.format("h = torch.distributions.Normal(h, 1).sample()"), ").rsample()"),
        (
            LOSS.format("model(x).sum() + float(model[0].weight.norm())"),
            "sum() + model[0].weight.norm()\n",
        ),
        (
            LOSS.format("model(x).sum().item()\nloss = torch.tensor(loss, requires_grad=True)"),
            "loss = model(x).sum()\nloss.backward()",
        ),
        (
            LOSS.format("model(x).sum().detach()\nloss.requires_grad = True"),
            "loss = model(x).sum()\nloss.backward()",
        ),
        (
            SLOPE.format("torch.autograd.grad(fit, x, retain_graph=True)"),
            "retain_graph=True, create_graph=True)",
        ),
        (LOOP.format("total += loss * 8"), "total += (loss * 8).detach()"),
        (LOOP.format("kept.append(loss)"), "kept.append(loss.detach())"),
        (
            LOOP.replace("optimizer.zero_grad()", "pass").format(""),
            "optimizer.zero_grad()\n    loss.backward()",
        ),
        (STATE, "other.step()  # apply\n    state = tuple(s.detach() for s in state)"),
        (SCALED, "scaler.unscale_(optimizer)\nnn.utils.clip"),
        (
            NET.format("self.w = nn.Parameter(torch.ones(4).double()).float()", "x * self.w"),
            "nn.Parameter(torch.ones(4).double().float())",
        ),
        (
            NET.format("self.parts = [nn.Linear(4, 4)]", "self.parts[0](x)"),
            "nn.ModuleList([nn.Linear(4, 4)])",
        ),
    ],
)
def test_an_edit_is_derived_and_mends_the_program(run, program, expected):
    broken = run(MODEL, program)
    text = broken.path.read_text(encoding="utf-8")
    candidates = [editor.apply(text, p) for p in suggest.patches(broken.trace._report.hints[0])]
    mended = [each for each in candidates if expected in each]
    assert mended, candidates
    run(mended[0]).assert_quiet()
    assert "not yet tried" in str(broken.trace)


@pytest.mark.parametrize(
    "slip",
    [
        "h = (h > 0).float()",
        "with torch.no_grad():\n    h = h * 2",
        "h = h.round()",
        "if model.training:\n    h = h.detach()",
        "if h.any():\n    h = h.detach()",
    ],
)
def test_where_intent_is_unclear_there_is_advice_and_no_edit(run, slip):
    result = run(MODEL, HIDDEN.format(slip))
    assert result.alarms[0].fix
    assert "not yet tried" not in str(result.trace)


def test_a_write_that_another_name_depends_on_is_not_made_out_of_place(run):
    broken = run(MODEL, HIDDEN.format("row = h[0]\nrow += 1"))
    patches = suggest.patches(broken.trace._report.hints[0])
    assert not any("row = row" in edit.text for patch in patches for edit in patch)


def finding(kind, source="x"):
    return Finding(kind, Severity.ERROR, "", Location("a.py", 1, source=source), parameters=("w",))


CUT = Alarm(finding("graph-cut"), effect=Effect.OPENS_PATH)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"error": "TypeError: no"}, "then raised TypeError"),
        ({"alarms": [CUT]}, "still there"),
        ({"alarms": [Alarm(finding("zero-gradient"))]}, "led to zero-gradient"),
        ({"healthy": {"b"}}, "without a finite gradient"),
        ({"healthy": {"w"}}, "without a finite gradient"),
        ({"faulty": True}, "inconclusive"),
        ({"steps": 0}, "inconclusive"),
        ({"doubt": "every update was skipped"}, "every update was skipped"),
    ],
)
def test_each_objection_of_the_traced_run(change, words):
    before, after = TrialOutcome(None, [CUT], {"b"}, steps=2), {"healthy": {"w", "b"}, "steps": 2}
    assert not list(objections(CUT, before, TrialOutcome(**after)))
    assert words in next(objections(CUT, before, TrialOutcome(**after | change)))


def test_a_cause_that_no_run_can_confirm_is_patched_only_if_it_was_observed():
    leak = Alarm(finding("graph-leak"))
    before, after = TrialOutcome(None, [leak], steps=2), TrialOutcome(steps=2)
    assert not list(objections(leak, before, after))
    assert "only inferred" in next(objections(leak._replace(inferred=True), before, after))


def test_only_the_users_own_unchanged_files_are_written(tmp_path):
    (tmp_path / "site-packages").mkdir()
    own, installed = tmp_path / "own.py", tmp_path / "site-packages" / "lib.py"
    for path in (own, installed):
        path.write_text("x = 1\n")
    workspace = Workspace(started=time.time() + 1)
    with pytest.raises(WorkspaceError, match="installed code"):
        workspace.edited({}, [Edit(str(installed), 1, 4, 1, 5, "2")])
    texts = workspace.edited({}, [Edit(str(own), 1, 4, 1, 5, "2")])
    own.write_text("x = 3\n")
    with pytest.raises(WorkspaceError, match="changed in the meantime"):
        workspace.write(texts)
    assert own.read_text() == "x = 3\n"


LIBRARY = """\
# -*- coding: latin-1 -*-
import torch

def objective(model, x):
\tvalues = []
\tfor row in x:
\t\tgrüße = "ß"; values.append(model(row).sum().item())  # naïve
\treturn torch.tensor(values).mean()"""


ASCII = {"PYTHONIOENCODING": "ascii"}


@pytest.mark.slow
def test_the_diff_applies_and_equals_what_write_writes(script, cli, tmp_path):
    library = tmp_path / "library.py"
    original = LIBRARY.replace("\n", "\r\n").encode("latin-1")
    library.write_bytes(original)
    library.chmod(0o750)
    loop = (
        "while True:\n    optimizer.zero_grad(); objective(model, x).backward(); optimizer.step()"
    )
    script(MODEL, "from library import objective", loop)
    mended = original.replace(b".item()", b"").replace(b"torch.tensor(", b"torch.stack(")

    shown = cli("fix", "--steps", 2, "train.py", encoding=None, env=os.environ | ASCII)
    assert (shown.returncode, library.read_bytes()) == (0, original), shown.stdout
    assert b"a few times, 2 steps each" in shown.stderr.splitlines()[0]
    assert shown.stdout.startswith(b"Fixed: the RuntimeError is gone, all 4 parameters get")
    assert b"To apply it: graphscope fix --write --steps 2 train.py" in shown.stderr
    subprocess.run(["git", "apply"], input=shown.stdout, cwd=tmp_path, check=True)
    assert library.read_bytes() == mended

    library.write_bytes(original)
    library.chmod(0o750)
    assert cli("fix", "--write", "--steps", 2, "train.py", encoding=None).returncode == 0
    assert (library.read_bytes(), library.stat().st_mode & 0o777) == (mended, 0o750)


@pytest.mark.slow
def test_one_fault_is_mended_and_the_other_gets_advice(script, cli):
    path = script(
        MODEL, LOOP.replace("model(x)", "model[2](model[:2](x).round())").format("total += loss")
    )
    done = cli("fix", "--write", path)
    assert done.returncode == 1
    assert "total += loss.detach()" in path.read_text()
    assert "Not fixed: train.py:7: warning[zero-gradient]" in done.stdout


OVERFLOWING = """
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18)
    for _ in range(20):
        optimizer.zero_grad()
        scaler.scale(model[2](model[:2](x).detach()).half().float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()
"""
REWRAPPED = LOOP.replace(
    "model(x).mean()", "torch.tensor(model(x).mean().item(), requires_grad=True)"
)


@pytest.mark.parametrize(
    "program",
    [OVERFLOWING, REWRAPPED.format("") + "    print(loss.item())"],
    ids=["scaler", "print"],
)
@pytest.mark.slow
def test_ordinary_habits_do_not_stand_in_the_way(script, cli, program):
    done = cli("fix", script(MODEL, program))
    assert (done.returncode, done.stdout[:6]) == (0, "Fixed:"), done.stdout


@pytest.mark.slow
def test_a_correct_program_is_left_alone(script, cli):
    done = cli("fix", "--write", script(MODEL, LOOP.format("")))
    assert (done.returncode, done.stdout.count("\n")) == (0, 1)
    assert done.stdout.startswith("Nothing to fix: ")


@pytest.mark.parametrize(
    ("program", "said", "stderr"),
    [
        (
            "import argparse; argparse.ArgumentParser().error('needs --data')",
            "failed",
            "needs --data",
        ),
        ("import sys; print('no data', file=sys.stderr)", "no backward ran", "no data"),
    ],
)
@pytest.mark.slow
def test_a_program_that_does_not_train_is_no_success(script, cli, program, said, stderr):
    done = cli("fix", script(program))
    assert (done.returncode, said in done.stdout, stderr in done.stderr) == (3, True, True)
    assert "Nothing to fix" not in done.stdout


@pytest.mark.slow
def test_a_notebook_is_refused(cli, tmp_path):
    (tmp_path / "x.ipynb").write_text("{}")
    done = cli("fix", "x.ipynb")
    assert (done.returncode, "notebook" in done.stderr, done.stdout) == (2, True, "")


@pytest.mark.slow
def test_a_run_that_never_ends_is_stopped(script, cli):
    done = cli("fix", "--timeout", 1, script("while True:\n    pass"))
    assert (done.returncode, "did not finish 10 steps in 1 s" in done.stderr) == (2, True)


def test_a_number_that_is_read_after_training_stays_a_number(run):
    loop = LOOP.replace(
        "loss = model(x).mean()",
        "size = model(x).norm().item()\n        loss = model(x).mean() + size",
    )
    assert "not yet tried" in str(run(MODEL, loop.format("")).trace)
    assert "not yet tried" not in str(run(MODEL, loop.format(""), "json = [size]").trace)


def test_a_closure_is_cleared_at_its_top(run):
    program = """
        lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=3)
        def closure():
            loss = model(torch.eye(4)).square().mean()
            loss.backward()
            return loss
        for _ in range(3):
            lbfgs.step(closure)
    """
    broken = run(MODEL.replace("optimizer =", "#"), program)
    (patch,) = suggest.patches(broken.trace._report.hints[0])
    mended = run(editor.apply(broken.path.read_text(encoding="utf-8"), patch))
    mended.assert_quiet()
    assert mended.trace.gaps == ()
