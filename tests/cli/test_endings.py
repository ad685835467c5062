"""However a program ends, `graphscope run` ends with it, and gives its diagnosis."""

import gzip
import os
import signal
import subprocess
import sys
import tarfile
import zipfile
from subprocess import PIPE

import psutil
import pytest

import graphscope
from graphscope._api.diagnosis import Loaded
from graphscope._cli.main import main
from graphscope._report.report import Report

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="signals and fork")]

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


WAYS_TO_SAVE = """
    import atexit, multiprocessing, pathlib, subprocess
    def save(*_):
        pathlib.Path("model.pt").write_text("barely trained")
    class SavesWhenFreed:
        __del__ = save
    def save_when_orphaned(parent):
        while os.getppid() == parent:
            time.sleep(0.01)
        save()
    keeper = SavesWhenFreed()
    atexit.register(save)
    signal.signal(signal.SIGTERM, save)
    threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()
    subprocess.Popen("trap 'echo > model.pt' TERM EXIT; sleep 999 & wait", shell=True)
    if not os.fork():
        save_when_orphaned(os.getppid())
    batches = iter(torch.utils.data.DataLoader(
        range(10**6), num_workers=2, multiprocessing_context="fork", persistent_workers=True
    ))
    print("buffered", end=" ")
    try:
        for _ in batches:
            try:
                step()
            except BaseException:
                save()
    finally:
        save()
"""
IN_BACKWARD = """
    optimizers = {p: torch.optim.SGD([p], lr=0.01) for p in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(
            lambda p: (optimizers[p].step(), optimizers[p].zero_grad()) and None
        )
    def step():
        model(torch.ones(2)).sum().backward()
"""


@pytest.mark.parametrize(
    ("flags", "loop", "status"),
    [(["--steps", 3], "", 1), (["--until-error"], "", 1), (["--steps", 3], IN_BACKWARD, 0)],
    ids=["steps", "until-error", "optimizer in backward"],
)
def test_at_the_limit_no_more_of_the_program_runs(script, cli, tmp_path, flags, loop, status):
    (tmp_path / "model.pt").write_text("trained")
    path = script(BROKEN.removesuffix("    step()\n"), loop, WAYS_TO_SAVE)
    # Every child holds the pipes, so this returns only once all of them have gone.
    done = cli("run", *flags, "--json", "r.json", path, timeout=120)
    assert (done.returncode, (tmp_path / "model.pt").read_text()) == (status, "trained")
    assert done.stdout.startswith("buffered graphscope: ")
    assert "Traceback" not in done.stderr
    assert graphscope.load(tmp_path / "r.json").verdict == ("problems" if status else "clean")


SLOW_SAVE = """
    import gzip, json, logging, multiprocessing, subprocess, tarfile, zipfile
    begun = multiprocessing.get_context("fork").Event()
    def save(name, pause=0.1):
        with open(name, "wb", buffering=0) as file:
            begun.set()
            for _ in range(10):
                time.sleep(pause)
                file.write(b"\\0")
"""
FOREVER = "while True: step()"
WRITERS = {
    "a thread": "threading.Thread(target=save, args=['last.pt']).start()",
    "a thread that writes two files": "threading.Thread(target=lambda: (save('first.pt'), save('last.pt'))).start()",
    "a traced child": "multiprocessing.get_context('fork').Process(target=save, args=['last.pt']).start()",
    "a bare fork": "os.fork() or (save('last.pt'), time.sleep(999))",
    "a command behind a pipe": """
        command = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=open("last.pt", "wb"))
        command.stdin.write(bytes(10))
        begun.set()
    """,
}


@pytest.mark.parametrize("name", WRITERS)
def test_at_the_limit_a_writer_finishes_its_file(script, cli, tmp_path, name):
    path = script(BROKEN, SLOW_SAVE, WRITERS[name], "begun.wait()", FOREVER)
    done = cli("run", "--steps", 3, path, timeout=120)
    assert (done.returncode, (tmp_path / "last.pt").read_bytes()) == (1, bytes(10)), done.stderr


def test_ctrl_c_ends_the_wait_and_runs_no_handler(script, tmp_path):
    writer = """
        signal.signal(signal.SIGINT, lambda *_: open("saved", "w"))
        threading.Thread(target=save, args=["last.pt", 999]).start()
        begun.wait()
    """
    path = script(BROKEN, SLOW_SAVE, writer, FOREVER)
    command = [sys.executable, "-m", "graphscope", "run", "--steps=3", path]
    with subprocess.Popen(command, cwd=tmp_path, stdout=PIPE, stderr=PIPE, text=True) as process:
        assert any("waiting for" in line and "last.pt" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate(timeout=120)
    assert ("error[graph-cut]" in output, errors) == (True, "")
    assert not (tmp_path / "saved").exists()


LOGS = """
    def train():
        with (
            open("log.txt", "a") as text, gzip.open("log.gz", "at") as packed,
            zipfile.ZipFile("log.zip", "a") as archive, tarfile.open("log.tgz", "w:gz") as tar,
        ):
            text.write("new"), packed.write("new"), archive.writestr("new", ""), tar.add("train.py")
            loader = iter(torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
            while True:
                step()
    parents = open("parent.txt", "w")
    parents.write("once")
"""


@pytest.mark.parametrize(
    "start",
    [
        "train()",
        "child = multiprocessing.get_context('fork').Process(target=train); child.start(); child.join()",
    ],
)
def test_at_the_limit_open_files_are_closed(script, cli, tmp_path, start):
    (tmp_path / "log.txt").write_text("old")
    (tmp_path / "log.gz").write_bytes(gzip.compress(b"old"))
    with zipfile.ZipFile(tmp_path / "log.zip", "w") as archive:
        archive.writestr("old", "")
    path = script(BROKEN.removesuffix("    step()\n"), SLOW_SAVE, LOGS, start)
    done = cli("run", "--steps", 3, path, timeout=120)
    assert done.returncode == 1, done.stderr
    assert [(tmp_path / name).read_text() for name in ("log.txt", "parent.txt")] == [
        "oldnew",
        "once",
    ]
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"oldnew"
    with (
        zipfile.ZipFile(tmp_path / "log.zip") as archive,
        tarfile.open(tmp_path / "log.tgz") as tar,
    ):
        assert (archive.namelist(), tar.getnames()) == (["old", "new"], ["train.py"])


def test_a_process_with_a_session_of_its_own_lives_on(script, cli, tmp_path):
    daemon = """
        import pathlib, subprocess
        quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        daemon = subprocess.Popen(["sleep", "200"], start_new_session=True, **quiet)
        pathlib.Path("pid").write_text(str(daemon.pid))
    """
    cli("run", "--steps", 3, script(BROKEN, daemon, FOREVER), timeout=120)
    daemon = psutil.Process(int((tmp_path / "pid").read_text()))
    status = daemon.status()
    daemon.kill()
    assert status == psutil.STATUS_SLEEPING


def test_sigterm_gives_a_report_while_the_recorder_waits_for_the_device(script, cli):
    """A read from the device blocks inside a hook of the recorder, which holds its lock."""
    stuck = """
        step()
        from graphscope._api.session import _open
        with _open[0].recorder.state.guard.lock:
            threading.Timer(0.1, os.kill, [os.getpid(), 15]).start()
            torch.futures.Future().wait()
    """
    done = cli("run", script(BROKEN, stuck), timeout=120)
    assert (done.returncode, done.stdout.count("error[graph-cut]")) == (143, 1), done.stderr
    assert "The device did not answer" in done.stdout


def test_the_progress_line_has_no_escape_codes(script):
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "graphscope", "run", script(BROKEN, "input()")]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=terminal) as process:
        os.close(terminal)  # so that reading fails if the command has ended
        shown = b""
        while b"1 step traced" not in shown:
            shown += os.read(screen, 4096)
        process.communicate(b"\n", timeout=120)
    os.close(screen)
    assert b"\x1b" not in shown


def test_a_program_that_ends_before_the_limit_saves_as_usual(script, cli, tmp_path):
    saves = "import atexit, pathlib; atexit.register(pathlib.Path('model.pt').write_text, 'new')"
    cli("run", "--steps", 3, script(BROKEN, saves))
    assert (tmp_path / "model.pt").read_text() == "new"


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
