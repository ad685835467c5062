"""What a diagnosis reads like."""

import contextlib
import io
import math
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import reports
from rich.console import Console

from graphscope._render import terminal
from graphscope._report.names import summarise

CONFLICT = """
    class Field(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(3, 1), nn.Tanh())
        def forward(self, x):
            energy = self.body(x)
            for _ in range(3):
                energy += x[:, :1]
            return energy
    Field()(torch.ones(100, 3)).sum().backward()
"""
REINFORCE = """
    policy, other = nn.Sequential(nn.Linear(3, 4), nn.LogSoftmax(-1)), torch.ones(1)
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
    for _ in range(3):
        log_probs = policy(torch.randn(8, 3))
        log_probs.retain_grad()
        reward = torch.tensor(np.cos(log_probs.detach().numpy()))
        loss = -(log_probs * reward).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
CUT = """
    first, last = nn.Linear(2, 2), nn.Linear(2, 1)
    hidden = first(torch.ones(2))
    last(hidden.detach()).backward()
"""


def test_a_conflict_is_said_once_on_one_screen(run):
    trace = run(CONFLICT).trace
    text, (finding,) = str(trace).partition("\n\nnot checked: This torch")[0], trace.findings
    assert " ".join(text.split()).count(finding.message) == 1
    assert "severity" not in text
    assert len(text.splitlines()) <= 30
    assert max(map(len, text.splitlines())) <= 80
    assert re.search(
        r"train.py:9 in Field.forward\n"
        r"   7 \|         energy = self.body\(x\)\n"
        r"     \|                  -{12}\s.*"
        r"   9 \|             energy \+= x\[:, :1\]\n"
        r"     \|             \^{18}\s.*"
        r"    - energy \+= x\[:, :1\]\n    \+ energy = energy \+ x\[:, :1\]$",
        text,
        re.DOTALL,
    )


@pytest.mark.parametrize("count", [1, 2, 3])
def test_only_many_findings_get_an_index_and_no_sentence_is_repeated(count):
    findings = [replace(reports.finding(), message=f"fault {n} is here") for n in range(count)]
    diagnosis = reports.diagnosis(findings=tuple(findings))
    assert ("severity" in str(diagnosis)) == (count > 2)
    html = diagnosis._repr_html_()
    for finding in findings:
        assert str(diagnosis).count(finding.message) == html.count(finding.message) == 1
    rows = re.findall(
        r"<details( open)?><summary>fault.*?train.py:7.*?remove it.*?</details>", html, re.S
    )
    assert rows == [" open" * (count < 3)] * count


def test_torchs_own_frames_are_left_out():
    inside = replace(reports.place(134), file="/env/site-packages/torch/nn/modules/linear.py")
    library = replace(reports.place(20), file="/env/site-packages/timm/layers/mlp.py")
    diagnosis = reports.diagnosis(findings=(replace(reports.finding(), spans=(inside, library)),))
    for shown in (str(diagnosis), diagnosis._repr_html_()):
        assert ("linear.py" in shown, "mlp.py" in shown) == (False, True)


@pytest.mark.parametrize("width", [60, 80, 140])
def test_the_diagnosis_fits_the_terminal_and_loses_no_word(run, width):
    trace, screen = run(CONFLICT).trace, io.StringIO()
    Console(file=screen, width=width, force_terminal=True).print(terminal.diagnosis(trace._report))
    lines = re.sub(r"\x1b\[[\d;]*m", "", screen.getvalue()).splitlines()
    assert "\x1b[1;31m" in screen.getvalue()
    assert max(map(len, lines)) <= width
    assert "…" not in screen.getvalue()


def test_piped_output_is_plain_even_in_ascii(run, monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr("sys.stdout", stream)
    run(CUT, show=True)
    output = stream.buffer.getvalue()
    assert b"4 | last(hidden.detach()).backward()" in output
    assert b"\x1b" not in output


def test_a_note_gets_one_line_unless_more_is_asked_for(run, capsys):
    trace = run(CUT.replace("hidden.detach()", "hidden"), "hidden.grad").trace
    (note,) = trace.findings
    (line,) = [line for line in str(trace).splitlines() if line.startswith("note")]
    assert line.startswith(f"note: {note.location}: {note.message[:30]}")
    assert line.removesuffix(" ...").split()[-1] in note.message.split()
    trace.show(notes=True)
    assert "note[none-gradient]" in capsys.readouterr().out


def test_a_finding_is_frozen_and_its_columns_count_characters(run):
    (finding,) = run(CUT.replace("last(", "größe = last(")).alarms
    place = finding.location
    assert place.source[place.column : place.end_column] == "hidden.detach()"
    assert (finding.severity, place.function) == ("warning", "<module>")
    with pytest.raises(AttributeError):
        finding.kind = "other"


def test_assert_clean_raises_with_the_diagnosis(run):
    with pytest.raises(AssertionError, match=r"warning\[graph-cut\]"):
        run(CUT).trace.assert_clean()


def test_the_table_of_parameters(run):
    result = run(CUT)
    rows = result.trace.parameters
    assert [(row.name, row.shape, row.steps, row.reason) for row in rows[1:3]] == [
        ("first.bias", (2,), 0, "cut off by `.detach()` at train.py:4"),
        ("last.weight", (1, 2), 1, None),
    ]
    assert math.isclose(rows[2].norm, result.names["last"].weight.grad.norm(), rel_tol=1e-6)
    assert re.search(r"last\.bias +\[1\] +1 +1$", str(rows), re.MULTILINE)
    assert "2 parameters, cut off by `.detach()` at train.py:4: first.*" in str(rows)


def test_why_on_a_healthy_run(run):
    result = run(REINFORCE)
    why, names = result.trace.why, result.names
    assert str(why("policy")).startswith(
        "The gradient reaches `policy` through `loss` (train.py:8), `log_probs` (train.py:5), in 3 of 3"
    )
    assert "`reward` is a constant (since `.detach()` at train.py:7), and that is fine." in str(
        why("policy")
    )
    assert why(names["policy"]).reached
    assert "reaches `policy.0.weight`" in str(why(names["policy"][0].weight))
    assert "It retains its gradient" in str(why(names["log_probs"]))
    assert "retain_grad()" in str(why("log_probs"))
    assert "`reward` is a constant" in str(why(names["reward"]))
    assert "plain data" in str(why(names["other"]))


def test_why_on_a_broken_run(run):
    result = run(CUT)
    why = result.trace.why
    assert str(why("first.*")).startswith("No gradient reaches `first.*`: cut off by `.detach()`")
    assert (
        str(why(result.names["hidden"]))
        == "No gradient reaches `hidden`: it stops at `.detach()`, train.py:4."
    )
    with pytest.raises(ValueError, match=r"Did you mean 'first\.bias'"):
        why("frist.bias")
    with pytest.raises(TypeError, match="cannot look up a int"):
        why(3)


def test_many_names_in_few_words():
    every = [f"layers.{i}.{part}.{p}" for i in range(12) for part in ("attn", "mlp") for p in "wb"]
    assert summarise([name for name in every if "attn" in name], every) == "layers.{0..11}.attn.*"
    assert summarise([f"layers.{i}.mlp.w" for i in (1, 2, 3, 7)], every) == "layers.{1..3,7}.mlp.w"
    assert summarise(every, every) == "layers.*"


def test_all_that_str_adds_is_ascii(run):
    trace = run(CUT).trace
    shown = (trace, trace.parameters, trace.findings[0], trace.why("first"))
    assert all(str(each).isascii() and repr(each).isascii() for each in shown)


def test_a_saved_reports_escapes_do_not_reach_the_terminal():
    row = reports.missing_grad("a.weight", "cut at \x1b[31m")
    finding = replace(reports.finding(parameters=[row.name]), message="\x1b[2J\x9b")
    diagnosis = reports.diagnosis(findings=(finding,), parameters=(row,))
    for each in (diagnosis, diagnosis.parameters, finding, diagnosis.why("a")):
        assert str(each).replace("\n", "").isprintable()


@pytest.mark.parametrize("is_none", [False, True])
def test_with_no_stdout_the_diagnosis_goes_to_stderr(capsys, is_none):
    with io.StringIO() as closed:
        pass
    with contextlib.redirect_stdout(None if is_none else closed):
        reports.diagnosis(findings=(reports.finding(),)).show()
    assert "error[graph-cut]" in capsys.readouterr().err


@pytest.mark.slow
def test_importing_and_showing_draw_no_random_number(tmp_path):
    program = """
import random, torch, graphscope
before = random.getstate()
[getattr(graphscope, name) for name in graphscope.__all__]
with graphscope.trace() as t:
    torch.nn.Linear(2, 1)(torch.nn.Linear(2, 2)(torch.ones(2)).detach()).backward()
str(t), str(t.parameters), t.save("report.json"), t.render("report.html")
assert random.getstate() == before
"""
    environment = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}
    command = [sys.executable, "-c", program]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=False)
    assert (done.returncode, b"\x1b[1" in done.stdout) == (0, True), done.stderr


def coloured(diagnosis):
    screen = io.StringIO()
    console = Console(file=screen, force_terminal=True, color_system="standard", no_color=False)
    console.print(terminal.diagnosis(diagnosis._report))
    return screen.getvalue()


@pytest.mark.parametrize("fields", [{}, {"faulty": True}, {"doubt": "it failed"}, {"steps": 0}])
def test_only_a_clean_verdict_is_green(fields):
    assert ("32m" in coloured(reports.diagnosis(**fields))) == (not fields)


def test_an_edit_has_context_and_a_notebook_no_command():
    diagnosis = reports.diagnosis(
        findings=(reports.finding(),), edits={0: " keep\n-old\n+new\n..."}
    )
    assert str(diagnosis).endswith("it):\n      keep\n    - old\n    + new\n      ...")
    assert all(part in coloured(diagnosis) for part in ("[2mkeep", "[31mold", "[32mnew"))
    assert "graphscope fix --write" in str(diagnosis)
    bundle = diagnosis._repr_mimebundle_()
    assert '0.65"> keep' in bundle["text/html"]
    assert not any("graphscope fix" in text for text in bundle.values())


def test_why_takes_every_name_that_a_finding_or_a_table_uses(run):
    trace = run("""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)), nn.Tanh())
                self.head = nn.Linear(3, 1)
            def forward(self, rows):
                pooled = self.layers(rows).mean(0) if self.training else rows
                pooled = pooled.detach().float()
                return self.head(pooled)
        net = Net()
        net(torch.ones(2, 3)).backward()
    """).trace
    quoted = re.findall(r"`([^`]+)`", trace.findings[0].message)
    assert "pooled" in quoted
    for name in (*quoted, "layers.3", "net.layers.3", "self.layers[1]", "layers.{0..1}.*"):
        assert not trace.why(name).reached
    assert "reaches `layers.{0,2}.bias`: cut off" in str(trace.why("layers.{0,2}.bias"))
    assert "No gradient reaches `layers.0.bias`" in str(trace.why("layers.0.bias, head.*"))
    with pytest.raises(ValueError, match="No parameter"):
        trace.why("layers.{5..9}.*")


def test_why_calls_a_module_what_its_user_does(run):
    result = run(REINFORCE.replace("nn.LogSoftmax", "nn.Tanh(), nn.Linear(4, 4), nn.LogSoftmax"))
    assert str(result.trace.why(result.names["policy"])).startswith(
        "The gradient reaches `policy` "
    )


def test_why_does_not_call_a_constant_addend_fine(run):
    answer = str(run(REINFORCE.replace("* reward", "+ reward")).trace.why("policy"))
    assert "`reward` is a constant" in answer
    assert "fine" not in answer


def test_why_knows_a_module_with_no_parameters(run):
    result = run("""
        model, spare = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1)), nn.Tanh()
        model(torch.ones(2)).backward()
    """)
    assert result.trace.why(result.names["model"][1]).reached
    assert not result.trace.why(result.names["spare"]).reached


def test_why_takes_the_end_of_a_name(run):
    trace = run("""
        class Agent:
            def __init__(self):
                self.actor, self.critic = nn.Linear(3, 2), nn.Linear(2, 1)
        agent = Agent()
        agent.critic(agent.actor(torch.ones(3))).backward()
    """).trace
    assert str(trace.why("actor")).startswith("The gradient reaches `agent.actor`")


@pytest.mark.parametrize("is_classic", [False, True])
def test_the_classic_console_of_windows_gets_no_escape_codes(monkeypatch, capsys, is_classic):
    monkeypatch.setattr("rich.console.detect_legacy_windows", lambda: is_classic)
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    terminal.emit("[bold]graphscope[/bold]")
    assert ("\x1b[" in capsys.readouterr().out) != is_classic
