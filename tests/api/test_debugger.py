"""`pdb=True`, with the real pdb. Most of these talk to it through a pseudo-terminal."""

import io
import os
import pdb
import re
import select
import subprocess
import sys

import pytest

import graphscope

# It is seeded, because a weight near zero would hide a bad batch.
LOOP = """
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    def train(steps):
        for step in range(steps):
            x = torch.randn(64, 4)
            {batch}
            h = model[0](x)
            {slip}
            loss = model[1](h).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print("finished", step)
"""
HEALTHY = LOOP.format(batch="pass", slip="pass")
CUT = LOOP.format(batch="pass", slip="h = h.detach()")
BAD_BATCH = LOOP.format(batch="x[3, 3] = {} if step == 30 else 0", slip="pass")
# The tanh turns the infinity into 1, so the loss is finite and only the gradient is NaN.
HIDDEN_INF = LOOP.format(batch="x[3, 3] = math.inf if step == 30 else 0", slip="h = h.tanh()")


class Terminal:
    """A process on a pseudo-terminal."""

    def __init__(self, words, cwd, environment):
        self._ours, theirs = pytest.importorskip("pty").openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        plain = {"TERM": "dumb", "NO_COLOR": "1", "HOME": str(cwd)}  # and no .pdbrc
        command = [sys.executable, *map(str, words)]
        self._process = subprocess.Popen(
            command, cwd=cwd, env=os.environ | plain | environment, **streams
        )
        os.close(theirs)

    def read(self, prompt="(Pdb) "):
        """What it prints up to the next prompt, or up to its end."""
        screen = b""
        while not screen.endswith(prompt.encode()):
            assert select.select([self._ours], [], [], 200)[0], screen
            try:
                chunk = os.read(self._ours, 4096)
            except OSError:  # the other side has closed
                chunk = b""
            if not chunk:
                break
            screen += chunk
        return screen.decode().replace("\r", "")

    def type(self, line, **options):
        os.write(self._ours, f"{line}\n".encode())
        return self.read(**options).partition("\n")[2]

    def value(self, expression):
        return self.type(f"p {expression}").splitlines()[0]

    def finish(self, line="c"):
        rest = self.type(line)
        assert not rest.endswith("(Pdb) "), rest
        return self._process.wait(), rest

    def close(self):
        self._process.kill()
        self._process.wait()
        os.close(self._ours)


@pytest.fixture
def terminal(tmp_path):
    opened = []

    def open_(*words, **environment):
        opened.append(Terminal(words, tmp_path, environment))
        return opened[-1]

    yield open_
    for each in opened:
        each.close()


RUN = ("-m", "graphscope", "run", "--pdb")


@pytest.mark.slow
def test_it_stops_on_the_blamed_line_once_and_can_step(script, terminal):
    screen = terminal(*RUN, script(CUT, "train(30)"))
    stop = screen.read()
    assert "train.py:10: error[graph-cut]" in stop
    assert re.search(r"train\.py\(10\)train\(\)\n-> h = h.detach\(\)", stop)
    assert screen.value("h.grad_fn.name(), __trace__.verdict") == "('AddmmBackward0', 'problems')"
    assert "-> loss = " in screen.type("next")
    assert screen.value("h.grad_fn") == "None"
    status, rest = screen.finish()
    assert (status, "finished 29" in rest, "1 error" in rest) == (1, True, True)


@pytest.mark.slow
@pytest.mark.parametrize("value", ["-9999.0", "math.nan"])
def test_it_stops_at_backward_while_the_bad_batch_exists(script, terminal, value):
    screen = terminal(*RUN, script(BAD_BATCH.format(value), "train(31)"))
    assert "-> loss.backward()" in screen.read()
    assert screen.value("step, x[3, 3].item()") == f"(30, {value.removeprefix('math.')})"
    assert screen.value("model[0].weight.isfinite().all().item()") == "True"
    assert "-> optimizer.step()" in screen.type("next")
    assert "finished 30" in screen.finish()[1]


@pytest.mark.slow
def test_a_crash_is_examined_in_the_users_frame_and_is_still_raised(script, terminal):
    program = LOOP.format(batch="pass", slip="h = h.exp(); h += 1")
    traced = "import graphscope\nwith graphscope.trace(pdb=True):\n    train(3)"
    screen = terminal(script(program, traced))
    stop = screen.read()
    assert "[inplace-conflict]" in stop
    assert "-> loss.backward()" in stop
    assert screen.value("h._version") == "1"
    status, rest = screen.finish()
    assert (status, "\nRuntimeError: one of the variables" in rest) == (1, True)


@pytest.mark.slow
def test_a_nan_in_the_gradient_alone_stops_once_and_before_the_update(script, terminal):
    screen = terminal(*RUN, script(HIDDEN_INF, "train(40)"))
    stop = screen.read()
    assert "a NaN or an infinity in 1 of 4 gradients in step 31" in stop
    assert "-> loss.backward()" in stop
    assert screen.value("step, x[3, 3].item()") == "(30, inf)"
    assert screen.value("model[0].weight.isfinite().all().item()") == "True"
    assert "finished 39" in screen.finish()[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "before"), [(30, []), (30, ["next"]), (1, [])], ids=["stop", "stepped", "end"]
)
def test_quitting_ends_the_program_quietly_and_the_diagnosis_still_comes(
    script, terminal, steps, before
):
    traced = f"import graphscope\nwith graphscope.trace(pdb=True):\n    train({steps})\nprint('on')"
    screen = terminal(script(CUT, traced))
    screen.read()
    for line in before:
        screen.type(line)
    status, rest = screen.finish("quit")
    assert (status, "error[graph-cut]" in rest) == (1, True)
    assert not re.search("Quit|Traceback|finished|^on$", rest, re.MULTILINE)


@pytest.mark.slow
def test_quitting_the_command(script, terminal):
    screen = terminal(*RUN, script(CUT, "train(30)"))
    screen.read()
    status, rest = screen.finish("quit")
    assert (status, "error[graph-cut]" in rest) == (1, True)
    assert not re.search("Quit|Traceback|finished", rest)


@pytest.fixture(scope="module")
def kernel():
    """Runs a cell in a real kernel, types these lines at its prompts, and returns its output."""
    manager, client = pytest.importorskip("jupyter_client.manager").start_new_kernel()

    def execute(cell, *lines):
        waiting, screen = list(lines), []

        def answer(request):
            screen.append(request["content"]["prompt"])
            client.input(waiting.pop(0) if waiting else "quit")

        def note(message):
            content = message["content"]
            screen.append(content.get("text") or content.get("data", {}).get("text/plain", ""))
            screen.extend(content.get("traceback", ()))

        client.execute_interactive(cell, output_hook=note, stdin_hook=answer, timeout=300)
        output = re.sub(r"\x1b\[[\d;]*m", "", "".join(screen))
        assert output.count("ipdb> ") == len(lines), output
        return output

    execute("%load_ext graphscope")
    yield execute
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_in_a_kernel_three_steps_stop_on_the_blamed_line_and_next_is_quiet(script, kernel):
    kernel(script(CUT).read_text())
    output = kernel("%%graphscope --pdb\ntrain(3)", "next", "next", "next", "next", "continue")
    assert re.findall(r"-> +\d+ +(\S+ ?\S?)", output)[:2] == ["h =", "loss ="]
    assert "skipped" not in output
    assert "finished 2" in output


@pytest.mark.slow
@pytest.mark.parametrize("lines", [["quit"], ["next", "quit"]])
def test_in_a_kernel_quitting_is_quiet(script, kernel, lines):
    kernel(script(CUT).read_text())
    output = kernel("%%graphscope --pdb\ntrain(3)", *lines)
    assert "graphscope: 1 error" in output
    assert not re.search("Quit|Traceback|finished", output)


@pytest.mark.slow
def test_in_a_kernel_a_nan_stops_once_with_its_batch(script, kernel):
    kernel(script(HIDDEN_INF).read_text())
    output = kernel("%%graphscope --pdb\ntrain(40)", "p step, x[3, 3].item()", "continue")
    assert "(30, inf)" in output
    assert "finished 39" in output


@pytest.mark.slow
def test_the_magic_never_stops_in_ipythons_own_line(script, kernel):
    kernel(script(CUT).read_text())
    assert "error[graph-cut]" in kernel("%%graphscope --pdb\ntrain(1)")


@pytest.mark.slow
def test_the_magic_uses_ipythons_debugger(script, terminal):
    pytest.importorskip("IPython")
    cells = [script(CUT).read_text(), "%load_ext graphscope", "%%graphscope --pdb\ntrain(30)"]
    shell = f"""
        from IPython.core.interactiveshell import InteractiveShell
        for cell in {cells!r}:
            InteractiveShell.instance(colors="nocolor").run_cell(cell, store_history=True)
    """
    screen = terminal(script(shell))
    assert "Cell In[1], line 10" in screen.read("ipdb> ")
    assert "AddmmBackward0" in screen.type("p h.grad_fn", prompt="ipdb> ")
    assert "finished 29" in screen.finish()[1]


@pytest.mark.slow
def test_under_pytest_the_prompt_is_not_captured(script, terminal):
    test = "import pytest\n@pytest.mark.graphscope(pdb=True)\ndef test_it():\n    train(30)"
    screen = terminal("-m", "pytest", script(CUT, test, name="test_it.py"))
    assert "-> h = h.detach()" in screen.read()
    assert "1 failed" in screen.finish()[1]


@pytest.mark.slow
@pytest.mark.parametrize("closing", ["pass", "import sys; sys.stdin.close()"])
def test_with_no_input_the_program_goes_on(script, cli, closing):
    path = script(CUT, closing, "train(30)")
    done = cli("run", "--pdb", path, stdin=subprocess.DEVNULL, timeout=200)
    assert (done.returncode, done.stderr, "finished 29" in done.stdout) == (1, "", True)


@pytest.fixture
def typed(monkeypatch):
    """Have `breakpoint()` open a pdb that reads these lines. Return all that it prints."""

    def type_(*lines):
        given, output = io.StringIO("".join(f"{line}\n" for line in lines)), io.StringIO()

        def hook():
            pdb.Pdb(stdin=given, stdout=output, readrc=False).set_trace()

        monkeypatch.setattr(sys, "breakpointhook", hook)
        return output

    tracer = sys.gettrace()
    yield type_
    assert sys.gettrace() is tracer


def stops(output):
    return re.findall(r"^-> (.*)", output.getvalue(), re.MULTILINE)


def test_what_is_typed_is_not_recorded_and_nothing_changes(run, typed):
    plain = run(CUT, "train(12)")
    typed_in = "!other = nn.Linear(2, 1, device='meta').to_empty(device='cpu')"
    output = typed(
        typed_in,
        "!other(torch.ones(2)).detach().requires_grad_().backward()",
        "!other(torch.ones(2)).backward(); torch.optim.SGD(other.parameters()).step()",
        "next",
        "!other(torch.ones(2)).backward(); torch.optim.SGD(other.parameters()).step()",
        "continue",
    )
    stopped = run(CUT, "train(12)", pdb=True)
    assert (len(stops(output)), "***" in output.getvalue()) == (2, False)
    assert repr(stopped.trace) == repr(plain.trace)
    assert str(stopped.trace.layers) == str(plain.trace.layers)
    assert stopped.names["model"][1].weight.equal(plain.names["model"][1].weight)


def test_a_healthy_run_never_stops(run, typed):
    output = typed()
    run(HEALTHY, "train(40)", pdb=True).assert_quiet()
    assert output.getvalue() == ""


def test_a_scalers_overflow_is_no_reason_to_stop(run, typed):
    output = typed()
    program = HEALTHY.replace("loss.backward()", "scaler.scale(loss).backward()")
    program = program.replace("optimizer.step()", "scaler.step(optimizer); scaler.update()")
    overflow = "model[0].bias.register_hook(lambda gradient: gradient * math.inf)"
    scaler = "scaler = torch.amp.GradScaler('cpu', init_scale=8.0)"
    done = run(program, scaler, overflow, "train(1)", pdb=True)
    assert done.names["scaler"].get_scale() == 4
    assert output.getvalue() == ""


def test_a_line_that_does_not_run_again_stops_at_a_later_backward(run, typed):
    output = typed("continue")
    stale = "model[0] = nn.Linear(4, 4)"
    (alarm,) = run(HEALTHY, stale, "train(12)", pdb=True).alarms
    assert (alarm.kind, stops(output)) == ("optimizer-mismatch", ["loss.backward()"])


def test_each_finding_stops(run, typed):
    output = typed("continue", "continue")
    program = CUT.replace("optimizer.step()", "optimizer.step(); kept.append(loss)")
    done = run(program, "kept = []", "train(20)", pdb=True)
    assert len(stops(output)) == len(done.alarms) == 2


def test_a_block_of_one_step_stops_at_its_end(run, typed):
    output = typed("p __trace__.findings[0].kind", "continue")
    train = run(CUT, traced=False).names["train"]
    with graphscope.trace(show=False, pdb=True):
        train(1)
    assert stops(output) == ["with graphscope.trace(show=False, pdb=True):"]
    assert "'graph-cut'" in output.getvalue()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_compiled_layers_do_not_compile_the_watch_for_the_line(run, typed):
    output = typed("continue")
    compiled = """
        graphs = []
        class Head(nn.Linear):
            def forward(self, x):
                return super().forward(x).tanh()
        model[1].__class__ = Head
        model[1].compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    """
    done = run(CUT, compiled, "train(12)", pdb=True)
    assert (done.error, stops(output), len(done.names["graphs"])) == (None, ["h = h.detach()"], 1)


def test_pythonbreakpoint_turns_it_off(run, monkeypatch, capsys):
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    assert run(CUT, "train(12)", pdb=True).error is None
    assert "(Pdb)" not in capsys.readouterr().out
