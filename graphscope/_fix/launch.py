"""Starting one trial run in a child process, and checking what it left behind."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from graphscope._cli.program import Program
from graphscope._fix.edits.editor import Patch
from graphscope._fix.measurements import Effect, Measurements, Setup
from graphscope._fix.sandbox.tree import Tree
from graphscope._report.finding import Finding

ANSWER = "answer"  # the file in the scratch folder that the child leaves its result in
_START = f"""\
import sys; sys.path[0] = {str(Path(__file__).parents[2])!r}
from graphscope._fix.sandbox.redirect import redirect; redirect(sys.argv[1])
from graphscope._fix.trial.child import serve; serve()
"""
_TAIL = 12  # lines of standard error
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
}


@dataclass(frozen=True)
class Trial:
    """What the child is to do: trace the program or, given a `setup`, measure it."""

    program: Program
    steps: int
    texts: dict[str, str]  # the edited files, by their real path
    setup: Setup | None = None


class Alarm(NamedTuple):
    """An error or a warning, and the edits to try for it."""

    finding: Finding
    patches: tuple[Patch, ...] = ()
    effect: Effect = Effect.NONE
    inferred: bool = False


@dataclass
class Outcome:
    """What a traced run came to."""

    error: str | None = None
    alarms: list[Alarm] = field(default_factory=list)
    healthy: set[str] = field(default_factory=set)  # the parameters with a finite gradient
    coverage: str = ""
    has_grad: str = ""  # "2 of 4"
    steps: int = 0
    doubt: str = ""  # why nothing can be concluded
    faulty: bool = False  # graphscope's own fault may have hidden findings
    stderr: str = ""  # its last lines


class TrialError(Exception):
    """The run gave no result. It holds the reason, and the end of the standard error."""


class FilesChangedError(Exception):
    """Files changed during a run, so there must be no other. It holds their paths."""


class Launcher:
    """Runs one program again and again, each time from the same files. The mender calls it."""

    def __init__(self, program: Program, steps: int, seconds: float) -> None:
        self.program = program
        self.steps = steps
        self.runs = 0
        self.checked_all = True  # no folder held more files than a `Tree` takes
        self._seconds = seconds
        home = "." if program.is_module else os.path.dirname(os.path.realpath(program.target))
        self._folders = [os.path.realpath("."), os.path.realpath(home)]

    def trace(self, texts: dict[str, str]) -> Outcome:
        outcome, stderr = self._run(Trial(self.program, self.steps, texts))
        assert isinstance(outcome, Outcome)
        outcome.stderr = stderr
        return outcome

    def measure(self, texts: dict[str, str], setup: Setup) -> Measurements:
        measurements, _ = self._run(Trial(self.program, self.steps, texts, setup))
        assert isinstance(measurements, Measurements)
        return measurements

    def _run(self, trial: Trial) -> tuple[object, str]:
        self.runs += 1
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            scratch = Path(folder).resolve()
            child = _start(scratch)
            failure = None
            try:
                before = Tree(self._folders, str(scratch))  # the child waits for its trial
                child.communicate(pickle.dumps(trial), self._seconds)
            except subprocess.TimeoutExpired:
                failure = f"it did not finish {trial.steps} steps in {self._seconds:g} s"
            finally:
                _end(child)
            self.checked_all &= before.complete
            if changed := Tree(self._folders, str(scratch)).changes_since(before):
                raise FilesChangedError(*changed)
            stderr = _tail(scratch / "stderr")
            if (scratch / ANSWER).exists():
                return pickle.loads((scratch / ANSWER).read_bytes()), stderr
        failure = failure or f"it ended with status {child.returncode} before it could report"
        raise TrialError(failure, stderr)


def environment(scratch: Path) -> dict[str, str]:
    (scratch / "tmp").mkdir()
    return {
        **_TRACKERS_OFF,
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch / 'mlflow.db'}",
        "TMPDIR": str(scratch / "tmp"),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONIOENCODING": "utf-8",
    }


def _start(scratch: Path) -> subprocess.Popen[bytes]:
    with (scratch / "stderr").open("wb") as stderr:
        return subprocess.Popen(
            [sys.executable, "-c", _START, scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            env=os.environ | environment(scratch),
            start_new_session=True,  # so that its workers can be ended with it
        )


def _end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # all of them have ended
        os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
    child.wait()


def _tail(path: Path) -> str:
    lines = path.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    return "\n".join(lines[-_TAIL:])
