"""However a program ends, `graphscope run` ends with it, and gives its diagnosis."""

import os
import signal

import pytest

import graphscope
from graphscope._api.diagnosis import Loaded
from graphscope._cli.main import main
from graphscope._report.report import Report

pytestmark = pytest.mark.skipif(os.name != "posix", reason="signals and fork")

BROKEN = """
    import os, signal, sys, time
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    def step():
        optimizer.zero_grad()
        model[1](model[0](torch.ones(2)).detach()).sum().backward()
        optimizer.step()
    step()
"""
ENDINGS = {
    "SIGTERM in a loop": (
        """
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
        try:
            while True:
                step()
        finally:
            print("unwound", file=sys.stderr)
        """,
        -signal.SIGTERM,
    ),
    "SIGHUP": ("os.kill(os.getpid(), signal.SIGHUP); time.sleep(60)", -signal.SIGHUP),
    "SIGTERM while stuck in C": (
        "threading.Timer(0.1, os.kill, [os.getpid(), 15]).start(); torch.futures.Future().wait()",
        128 + signal.SIGTERM,
    ),
    "the program's handler": (
        """
        assert signal.getsignal(15) is signal.signal(15, lambda *_: sys.exit(9)) is signal.SIG_DFL
        os.kill(os.getpid(), 15); time.sleep(60)
        """,
        9,
    ),
    "a handler that dies by default": (
        """
        signal.signal(15, lambda *_: (signal.signal(15, signal.SIG_DFL), os.kill(os.getpid(), 15)))
        os.kill(os.getpid(), 15); time.sleep(60)
        """,
        -signal.SIGTERM,
    ),
    "os._exit": ("os._exit(0)", 1),
    "os._exit in a thread": (
        "threading.Thread(target=os._exit, args=[5]).start(); time.sleep(60)",
        5,
    ),
    "closed streams": ("sys.stdout.close(); sys.stderr.close(); os.close(1); sys.exit('bye')", 1),
    "a replaced stream": ("sys.stdout = open('log', 'w'); os.dup2(sys.stdout.fileno(), 1)", 1),
    "a fork that runs to the end": (
        "import warnings; warnings.simplefilter('ignore'); os.fork() and os.wait()",
        1,
    ),
    "a thread that waits for the exit": (
        "threading.Thread(target=threading.main_thread().join).start()",
        1,
    ),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_an_ending(script, cli, tmp_path, name):
    ending, status = ENDINGS[name]
    done = cli(
        *("run", "--json", "r.json", script(BROKEN, ending)),
        timeout=120,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # also under nohup
    )
    assert (done.returncode, done.stdout.count("error[graph-cut]")) == (status, 1), done.stderr
    said = [line for line in done.stderr.splitlines() if not line.startswith("graphscope: step")]
    assert said == [f"graphscope: wrote {tmp_path / 'r.json'}"]
    assert [each.kind for each in graphscope.load(tmp_path / "r.json").findings] == ["graph-cut"]


def test_the_programs_own_exception_after_the_step_limit(script, cli):
    path = script(BROKEN, "try:\n    step()\nfinally:\n    raise OSError('disk full')")
    done = cli("run", "--steps", 2, "--ignore", "graph-cut", path)
    assert (done.returncode, done.stderr.endswith("OSError: disk full\n")) == (1, True)


def test_graphscopes_own_fault_is_status_3(tmp_path):
    report = Report((), (), ("graphscope itself failed.",), 1, True, faulty=True)
    assert main(["show", str(Loaded(report).save(tmp_path / "r.json"))]) == 3


@pytest.mark.parametrize(
    "words",
    [
        "run --json train.py train.py",
        "run --json train.py -m train",
        "run --json soft.json train.py",
        "run --html hard.html train.py",
        "run --json r0.json train.py --config=r0.json",
        "run --json new.svg --svg ./new.svg train.py",
        "show --json r{rank}.json r0.json",
    ],
)
def test_an_output_never_replaces_an_input(script, run, tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    run("pass").trace.save("r0.json")
    os.symlink("train.py", "soft.json")
    os.link("train.py", "hard.html")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(words.split()) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
