"""The command line, as a real process."""

import os
import re
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import graphscope
from graphscope._api.diagnosis import Loaded
from graphscope._cli.main import main
from graphscope._report.report import Rank, Report

SAMPLE = Path(__file__).parents[1] / "report" / "formats" / "1.json"
LOOP = """
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    def step():
        optimizer.zero_grad()
        model[1](model[0](torch.ones(2)){}).sum().backward()
        optimizer.step()
"""
HEALTHY, BROKEN = LOOP.format(""), LOOP.format(".detach()")


@pytest.mark.slow
def test_a_script_runs_as_python_would_run_it(script, cli, tmp_path):
    (tmp_path / "src").mkdir()
    script("def double(x):\n    return 2 * x", name="src/helper.py")
    script(
        """
        import multiprocessing, sys, helper
        from concurrent.futures import ThreadPoolExecutor
        def work(x):
            return helper.double(x)
        if __name__ == "__main__":
            print(sys.argv, sys.path[0], __file__, sys.modules["__main__"].work.__name__, __spec__)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(work, [21]))
            idle = ThreadPoolExecutor(1)
            idle.submit(int)
            threading.Timer(0.2, print, ["late"]).start()
        """,
        name="src/main.py",
    )
    words = ["src/main.py", "--steps", "x y", "-m"]
    bare = subprocess.run(
        [sys.executable, *words], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    traced = cli("run", *words)
    assert traced.returncode == 3  # it trains nothing
    assert traced.stdout.partition("graphscope:")[0] == bare.stdout


@pytest.mark.slow
def test_a_module_with_every_output_and_a_step_limit(script, cli, tmp_path):
    script(BROKEN, "import os; os.chdir('/')", "while True:\n    step()", name="endless.py")
    outputs = ["--svg", "g.svg", "--html", "g.html", "--json", "r{rank}.json"]
    done = cli("run", "--steps", 3, *outputs, "-m", "endless")
    assert done.returncode == 1
    assert "2 of 4 parameters get no gradient" in done.stdout
    assert all(
        "graph-cut" in (tmp_path / name).read_text("utf-8")
        for name in ("g.svg", "g.html", "r0.json")
    )


def test_torch_sees_a_variable_that_the_script_sets_before_importing_it(cli, tmp_path):
    lines = ["import os", "os.environ['TORCH_LOGS'] = 'guards'"]
    lines += [
        "import torch",
        "print(torch._logging._internal.log_state.is_artifact_enabled('guards'))",
    ]
    lines += ["print(os.environ.get('LATE'))", "os.environ['LATE'] = 'set'"]
    (tmp_path / "train.py").write_text("\n".join(lines))
    assert cli("run", "train.py").stdout.splitlines()[:2] == ["True", "None"]


@pytest.mark.parametrize(
    ("model", "end", "flags", "status"),
    [
        (HEALTHY, "raise SystemExit", [], 0),
        (BROKEN, "pass", ["--ignore", "graph-cut"], 0),
        (BROKEN, "raise SystemExit(7)", [], 7),
        (HEALTHY, "raise SystemExit('words')", [], 1),
    ],
)
@pytest.mark.slow
def test_the_exit_status(script, cli, model, end, flags, status):
    assert cli("run", *flags, script(model, "step()", end)).returncode == status


@pytest.mark.slow
def test_a_failure_shows_its_own_traceback_and_the_diagnosis(script, cli):
    done = cli("run", script(BROKEN, "step()", "raise KeyError('mine')"))
    assert (
        done.returncode,
        done.stderr.count("File "),
        done.stderr.endswith("KeyError: 'mine'\n"),
    ) == (1, 1, True)
    assert "graph-cut" in done.stdout


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["run"], "name a script"),
        (["run", "nowhere.py"], "no such file"),
        (["run", "-m", "nowhere"], "no module named"),
        (["run", "--steps", "0", __file__], "positive whole number"),
        (["run", "--svg", "g.jpg", __file__], "ends in .svg"),
        (["run", "--json", "no/r.json", __file__], "no folder"),
        (["show", __file__], "not a graphscope report"),
        (["show", "nowhere.json"], "No such file"),
        (["explain", "graph-cat"], "Did you mean graph-cut?"),
    ],
)
@pytest.mark.slow
def test_misuse(cli, words, complaint):
    done = cli(*words)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--help"], "explain"),
        (["explain", "step-order"], "## When it can be wrong"),
        (["explain"], "zero-gradient"),
        (["show", "--svg", "g.svg", SAMPLE], "error[graph-cut]"),
    ],
)
@pytest.mark.slow
def test_commands_that_need_no_torch(cli, words, expected):
    done = cli(*words, flags=["-X", "importtime"])
    assert expected in done.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def on_a_terminal(words, cwd, environment, interrupt_at=None):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    child = subprocess.Popen(
        [sys.executable, "-m", "graphscope", *map(str, words)],
        cwd=cwd,
        stdout=theirs,
        stderr=theirs,
        env={k: v for k, v in os.environ.items() if k != "NO_COLOR"}
        | {"TERM": "xterm", **environment},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    os.close(theirs)
    screen, deadline = b"", time.monotonic() + 120
    try:
        while select.select([ours], [], [], 120)[0] and (chunk := os.read(ours, 4096)):
            screen += chunk
            assert time.monotonic() < deadline, screen[-2000:]
            if interrupt_at and re.search(interrupt_at, screen):
                interrupt_at = child.send_signal(signal.SIGINT)
    except OSError:  # the other side has closed
        child.wait()
    finally:
        child.kill()
        os.close(ours)
    return child.wait(), screen


@pytest.mark.slow
def test_a_long_run_shows_progress_and_ctrl_c_reports(script, tmp_path):
    path = script(BROKEN, "while True:\n    step()")
    status, screen = on_a_terminal(
        ["run", "--json", "r.json", path], tmp_path, {}, rb": [1-9][\d,]* steps traced"
    )
    assert (status, b"error[graph-cut]" in screen) == (130, True)
    assert graphscope.load(tmp_path / "r.json").findings[0].kind == "graph-cut"


@pytest.mark.slow
def test_no_color_is_honoured(tmp_path):
    assert b"31m" in on_a_terminal(["show", SAMPLE], tmp_path, {})[1]
    assert b"31m" not in on_a_terminal(["show", SAMPLE], tmp_path, {"NO_COLOR": "1"})[1]


@pytest.mark.parametrize(
    ("ranks", "complaint"),
    [
        ([None, None], "a whole run"),
        ([(0, 2), None], "a whole run"),
        ([(0, 2), (0, 2)], "both of rank 0"),
        ([(0, 2), (1, 4)], "2 and 4 ranks"),
        ([(0, 2), (1, 2)], ""),
    ],
)
def test_show_merges_only_the_ranks_of_one_job(tmp_path, capsys, ranks, complaint):
    reports = [Report((), (), (), 1, True, rank=each and Rank(*each, False, {})) for each in ranks]
    paths = [str(Loaded(each).save(tmp_path / f"{n}.json")) for n, each in enumerate(reports)]
    assert main(["show", *paths]) == (2 if complaint else 0)
    assert complaint in capsys.readouterr().err
