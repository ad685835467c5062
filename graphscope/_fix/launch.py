"""Running trials in a confined process, each from the same files."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from graphscope._fix.edits.editor import Patch
from graphscope._fix.measurements import Effect, Measurements, Setup
from graphscope._launch.program import Program
from graphscope._launch.sandbox import sandbox
from graphscope._report.finding import Finding

# The working folder is taken off the path, because a file there could hide a module of torch's.
_SERVER = f"""\
import sys; sys.path[0] = {str(Path(__file__).parents[2])!r}
from graphscope._fix.trial.child import serve; serve()
"""
_TAIL = 12  # lines of standard error


@dataclass(frozen=True)
class Trial:
    """What the child is to do: trace the program or, given a `setup`, measure it."""

    program: Program
    steps: int
    texts: dict[str, str]  # the edited files, by their real path
    setup: Setup | None
    answer: Path  # where the child leaves its result
    errors: Path  # its standard error

    def stderr(self) -> str:
        text = self.errors.read_text(encoding="utf-8", errors="replace")
        return "\n".join(text.strip().splitlines()[-_TAIL:])


class Alarm(NamedTuple):
    """An error or a warning, and the edits to try for it."""

    finding: Finding
    patches: tuple[Patch, ...] = ()
    effect: Effect = Effect.NONE
    inferred: bool = False


@dataclass
class TrialOutcome:
    """What a traced run came to."""

    error: str | None = None
    alarms: list[Alarm] = field(default_factory=list)
    healthy: set[str] = field(default_factory=set)  # the parameters with a finite gradient
    coverage: str = ""
    with_grad: int = 0  # how many parameters got a gradient that is not zero
    trainable: int = 0
    steps: int = 0
    doubt: str = ""  # why nothing can be concluded
    faulty: bool = False  # graphscope's own fault may have hidden findings
    stderr: str = ""  # its last lines
    refusal: str = ""  # the line and the error, if a refused write or connection ended the run
    refusal_advice: str = ""
    loss_scale: float | None = None  # where a GradScaler settled


class TrialError(Exception):
    """The run gave no result. It holds the reason, and the end of the standard error."""


class Launcher:
    """Runs one program again and again, inside `with launcher.started():`.

    A server process imports torch in a sandbox. On Linux it then forks for each trial, which
    saves seconds. Elsewhere that is unsafe, so it runs one trial itself, and is started again.
    """

    def __init__(self, program: Program, steps: int, seconds: float, confined: bool = True) -> None:
        self.program = program
        self.steps = steps
        self.runs = 0
        self._seconds = seconds
        self._confined = confined
        self._server: subprocess.Popen[bytes] | None = None

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        with sandbox(confined=self._confined, network=False) as self._sandbox:
            self._errors = self._sandbox.scratch / "stderr"
            try:
                yield
            finally:
                self._stop_server()

    def trace(self, texts: dict[str, str]) -> TrialOutcome:
        outcome: TrialOutcome = self._run(texts, None)
        return outcome

    def measure(self, texts: dict[str, str], setup: Setup) -> Measurements:
        measurements: Measurements = self._run(texts, setup)
        return measurements

    def _run(self, texts: dict[str, str], setup: Setup | None) -> Any:
        self.runs += 1
        answer = self._sandbox.run_folder / "answer"
        trial = Trial(self.program, self.steps, texts, setup, answer, self._errors)
        answer.unlink(missing_ok=True)
        self._sandbox.reset()
        self._errors.write_bytes(b"")
        if self._server is None or self._server.poll() is not None:
            self._stop_server()
            self._server = self._start_server()
        ending = self._wait_for(self._server, trial)
        if not trial.answer.exists():
            raise TrialError(ending, trial.stderr())
        return pickle.loads(trial.answer.read_bytes())

    def _wait_for(self, server: subprocess.Popen[bytes], trial: Trial) -> str:
        """The server replies with the trial's process id, and later its exit status."""
        assert server.stdin and server.stdout
        with contextlib.suppress(BrokenPipeError):  # it could not start: its status is read below
            server.stdin.write(pickle.dumps(trial))
            server.stdin.flush()
        process = int(server.stdout.readline() or server.pid)
        late = threading.Event()

        def give_up() -> None:
            late.set()
            _kill_group(process)

        timer = threading.Timer(self._seconds, give_up)
        timer.start()
        try:
            status = int(server.stdout.readline() or server.wait())
        finally:
            timer.cancel()
            _kill_group(process)  # its workers, and after Ctrl-C the trial itself
        if late.is_set():
            return f"it did not finish {trial.steps} steps in {self._seconds:g} s"
        return f"it ended with status {status} before it could report"

    def _start_server(self) -> subprocess.Popen[bytes]:
        with self._errors.open("ab") as stderr:
            return self._sandbox.start(
                [sys.executable, "-c", _SERVER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,
            )

    def _stop_server(self) -> None:
        if self._server:
            self._server.kill()
            self._server.communicate()


def _kill_group(process: int) -> None:
    with contextlib.suppress(OSError):  # all of them have ended
        os.killpg(process, signal.SIGKILL) if hasattr(os, "killpg") else os.kill(process, 9)
