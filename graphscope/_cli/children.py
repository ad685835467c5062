"""Following a program into the processes that it starts with `multiprocessing`.

Each child traces itself, and leaves its report in a folder that `run` reads at the end. A child's
file is `.running` at first, and then `.json`, or `.idle` if it had nothing to say.
"""

from __future__ import annotations

import _thread
import contextlib
import functools
import importlib
import multiprocessing
import multiprocessing.util
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NoReturn

import psutil

from graphscope._api.diagnosis import read_report
from graphscope._api.options import Options
from graphscope._api.session import Session
from graphscope._api.trace import Trace
from graphscope._cli.descendants import Descendants, release_semaphores
from graphscope._cli.exits import HALT, ExitHandler
from graphscope._cli.handover import Handover
from graphscope._cli.open_files import OpenFiles
from graphscope._launch.seeds import seed
from graphscope._patching import patched
from graphscope._record.perturb import perturbed_weights
from graphscope._record.recorder import Listener
from graphscope._report import storage
from graphscope._report.names import counted
from graphscope._report.report import Report

_DATA_LOADERS = ("torch.utils.data.", "torchdata.")
_GRACE_SECONDS = 10
_POLL_SECONDS = 0.05

_start = BaseProcess.start


@dataclass(frozen=True)
class Plan:
    """How each process of a run is traced. It is pickled, to reach a spawned one."""

    folder: Path
    options: Options
    until_error: bool
    handover: Handover | None  # in a run of `diff`

    @property
    def limit_mark(self) -> Path:
        """This file says that a child has reached the end that was asked for."""
        return self.folder / "limit"

    def session(self, end: Callable[[], None]) -> Session:
        """One that calls `end` at its step limit, and if that was asked for, at its first error."""
        if self.handover:
            with contextlib.suppress(ImportError):
                importlib.import_module("numpy")
            seed(0)
            if self.handover.is_perturbed:
                _perturb_from_now_on()
        at_error = end if self.until_error else None
        listener = Listener(at_limit=end, at_error=at_error, shows=not self.handover)
        session = Session(self.options, listener=listener)
        session.trace = Trace(session)
        return session


@functools.cache
def _perturb_from_now_on() -> contextlib.ExitStack:
    """The cache keeps the block open, and keeps a forked child from entering it a second time."""
    block = contextlib.ExitStack()
    block.enter_context(perturbed_weights())
    return block


class Children:
    """The traced processes that this one has started. `run` has one, and so has each child."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.count = 0
        self._pids: set[int | None] = set()

    @contextlib.contextmanager
    def followed(self, at_limit: Callable[[], object] | None = None) -> Iterator[None]:
        """Trace those that are started in the block. Another thread calls `at_limit`."""

        def start(process: BaseProcess) -> None:
            target = getattr(process, "_target", None)
            if str(getattr(target, "__module__", "")).startswith(_DATA_LOADERS):
                return _start(process)
            self.count += 1
            if self.count == 1 and at_limit:
                _thread.start_new_thread(self._await_limit, (at_limit,))
            own = vars(process).get("run")
            vars(process)["run"] = _TracedRun(self.plan, process, own, time.time_ns())
            try:
                _start(process)
            finally:
                vars(process).update(run=own) if own else vars(process).pop("run")
            return self._pids.add(process.pid)

        with patched(BaseProcess, "start", start):
            yield

    @property
    def alive(self) -> list[BaseProcess]:
        children = multiprocessing.active_children() if self._pids else ()
        return [each for each in children if each.pid in self._pids]

    def halt(self) -> None:
        """Have those that still run, and their own children, leave their reports and wait."""
        asked: set[int] = set()
        deadline = time.monotonic() + _GRACE_SECONDS
        while HALT and time.monotonic() < deadline:
            running = set(filter(_is_alive, self._pids_in("running")))
            if not running:
                return
            for pid in running - asked:
                with contextlib.suppress(OSError):
                    os.kill(pid, HALT)
            asked |= running
            time.sleep(_POLL_SECONDS)

    def _pids_in(self, *states: str) -> set[int]:
        files = (path for state in states for path in self.plan.folder.glob(f"*.{state}"))
        return {int(path.stem.partition("-")[2]) for path in files}

    def terminate(self) -> None:
        """End those that still run. SIGTERM makes each leave its report."""
        # Pools end their own workers: they would replace one that they saw die. And queues give
        # back their semaphores, or the resource tracker warns of a leak.
        multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]
        alive, deadline = self.alive, time.monotonic() + _GRACE_SECONDS
        for process in alive:
            process.terminate()
        for process in alive:
            process.join(max(0, deadline - time.monotonic()))

    def _await_limit(self, at_limit: Callable[[], object]) -> None:
        folder = self.plan.folder
        while not self.plan.limit_mark.exists():
            if not folder.exists():
                return
            time.sleep(_POLL_SECONDS)
        deadline = time.monotonic() + _GRACE_SECONDS  # for the others to get as far
        while time.monotonic() < deadline and self._are_busy():
            time.sleep(_POLL_SECONDS)
        at_limit()

    def _are_busy(self) -> bool:
        states = [path.suffix for path in self.plan.folder.glob("*.*")]
        return len(states) < self.count or ".running" in states

    def reports_with(self, own: Report) -> list[Report]:
        """The reports of all the processes that trained, or else that of this process."""
        reports = [own] if _says_something(own) else []
        unfinished = self._pids_in("running") | {each.pid for each in self.alive}
        lost = len(unfinished - self._pids_in("json", "idle"))
        for path in sorted(self.plan.folder.glob("*.json")):
            try:
                reports.append(read_report(path))
            except ValueError:  # it was killed while it wrote
                lost += 1
        gap = f"No report came from {counted(lost, 'child process')}: killed, or still running."
        return [
            replace(each, program=own.program, gaps=(*each.gaps, gap) if lost else each.gaps)
            for each in reports or [own]
        ]


@contextlib.contextmanager
def planned(options: Options, until_error: bool, handover: Handover | None) -> Iterator[Plan]:
    # No TemporaryDirectory: the exit handlers that end the children would remove it first.
    folder, pid = Path(tempfile.mkdtemp(prefix="graphscope-")), os.getpid()
    try:
        yield Plan(folder, options, until_error, handover)
    finally:
        if os.getpid() == pid:
            shutil.rmtree(folder, ignore_errors=True)


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _says_something(report: Report) -> bool:
    return bool(report.steps or report.alarms or report.faulty)


@dataclass
class _TracedRun:
    """Stands in for a process's `run`, and is called in the child."""

    plan: Plan
    process: BaseProcess
    own_run: Callable[[], None] | None
    started: int

    def __call__(self) -> None:
        file = self.plan.folder / f"{self.started}-{os.getpid()}.running"
        children, descendants = Children(self.plan), Descendants()
        files = OpenFiles(descendants, say=lambda _: None)  # the parent says what it waits for

        def leave_report(report: Report, ending: BaseException | None) -> int:
            # Whatever goes wrong leaves the file `.running`, which the parent tells as a gap.
            with contextlib.suppress(Exception):
                if says := _says_something(report):
                    file.write_bytes(storage.dumps(report).encode())
                file.rename(file.with_suffix(".json" if says else ".idle"))
            return 0

        def halt() -> NoReturn:
            """Wait to be killed: a parent that saw this one end would carry on without it."""
            if HALT and threading.current_thread() is threading.main_thread():
                signal.signal(HALT, signal.SIG_IGN)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the program's handler may save
            with contextlib.suppress(OSError, ValueError, AttributeError):
                self.plan.limit_mark.touch()
                sys.stdout.flush()
            exits.close(None)
            files.wait_for_writers()
            files.close()
            # One that is still starting would fail aloud on a semaphore that has been released.
            descendants.suspend_children(but=lambda pid: any(self.plan.folder.glob(f"*-{pid}.*")))
            release_semaphores()
            exits.conclude(None)
            if parent := multiprocessing.parent_process():
                parent.join()
            exits.exit(None)

        session = self.plan.session(halt)
        with ExitHandler(session, leave_report, halt) as exits, children.followed():
            with contextlib.suppress(OSError):  # the parent has gone, and the folder with it
                file.touch()
            session.open()
            try:
                self.own_run() if self.own_run else type(self.process).run(self.process)
            except BaseException as error:
                # torch's `spawn` answers an exception with `sys.exit(1)`.
                failed = isinstance(error, SystemExit) and error.code and error.__context__
                exits.conclude(failed or error)
                raise
            exits.conclude(None)
