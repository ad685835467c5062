"""One trial run, in a child process. `graphscope._cli.trial_run` is the child's side."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from graphscope._cli.program import Program
from graphscope._fixes.edits import Patch
from graphscope._report.finding import Finding

_HOME = str(Path(__file__).parents[2])


@dataclass(frozen=True)
class Trial:
    program: Program
    steps: int
    seconds: float
    texts: dict[str, str] = field(default_factory=dict)  # the edited files, by their real path


@dataclass
class Outcome:
    error: str | None
    alarms: list[tuple[Finding, list[Patch]]]
    losses: list[float]  # those before the first step
    healthy: set[str]  # the parameters with a finite gradient
    coverage: str
    finished: bool = True  # some backward ran to its end
    stopped: bool = False  # at the step limit


class TrialError(Exception):
    pass


def run(trial: Trial) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder) / "trial"
        exchange.write_bytes(pickle.dumps(trial))
        start = "from graphscope._cli.trial_run import serve; serve()"
        child = subprocess.Popen(
            [sys.executable, "-B", "-c", f"import sys; sys.path[0] = {_HOME!r}; {start}", exchange],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONHASHSEED": "0"},
            start_new_session=True,  # so that its workers can be ended with it
        )
        try:
            child.wait(trial.seconds)
        except subprocess.TimeoutExpired:
            raise TrialError(
                f"it did not finish {trial.steps} steps in {trial.seconds:g} s"
            ) from None
        finally:
            _end(child)
        outcome = pickle.loads(exchange.read_bytes())
    if not isinstance(outcome, Outcome):
        raise TrialError(f"it ended with status {child.returncode} before it could report")
    return outcome


def _end(child: subprocess.Popen[bytes]) -> None:
    if child.poll() is None:
        os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
        child.wait()
