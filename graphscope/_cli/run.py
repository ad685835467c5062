"""`graphscope run`: an unedited program, under a trace."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import shutil
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, TextIO

from graphscope._api.options import options_of
from graphscope._cli.children import Children, Plan, planned
from graphscope._cli.descendants import Descendants
from graphscope._cli.exits import ExitHandler, Terminated
from graphscope._cli.handover import Handover
from graphscope._cli.open_files import OpenFiles
from graphscope._cli.outputs import deliver, output_paths
from graphscope._cli.program import program_of
from graphscope._cli.show import merged
from graphscope._launch import refusals
from graphscope._launch.program import wait_for_threads
from graphscope._report.names import counted, printable
from graphscope._report.report import Report

_QUIET_SECONDS = 3
_RANK_VARIABLES = ("RANK", "WORLD_SIZE")


def main(options: Namespace) -> int:
    with (
        _kept(sys.stderr) as errors,
        _kept(sys.stdout) as output,
        planned(
            options_of(options, show=False, svg=None, way_in="shell"),
            options.until_error,
            Handover(Path(options.for_diff), options.perturbed) if options.for_diff else None,
        ) as plan,
    ):
        return _Run(options, plan, output or errors, errors).status()


class _Run:
    """One run of a program: its trace, its children, and where the diagnosis goes."""

    def __init__(
        self, options: Namespace, plan: Plan, output: TextIO | None, errors: TextIO | None
    ) -> None:
        self._options = options
        self._program = program_of(options.program, options.is_module)
        self._paths = output_paths(options, self._program.inputs())
        self._handover = plan.handover
        self._output, self._errors = output, errors
        self._unset = [name for name in _RANK_VARIABLES if name not in os.environ]
        self._session = plan.session(self._end_early)
        self._exits = ExitHandler(self._session, self._conclude)
        self._descendants = Descendants()
        self._files = OpenFiles(self._descendants, self._say)
        self._ends_early = False
        self._children = Children(plan)
        self._done = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def status(self) -> int:
        if self._errors and self._errors.isatty() and not self._options.pdb:
            self._ticker.start()
        with self._exits, self._children.followed(at_limit=self._end_early):
            self._session.open()
            error = self._program.run()
            # A program that does not wait for its children may get here past their limit.
            if self._children.plan.limit_mark.exists():
                self._end_early()
            self._exits.close(error)
            status = _failure_status(error)
            if self._children.alive:
                self._wait_for_children()
            ours = self._exits.conclude(error)
        return status or ours

    def _end_early(self) -> NoReturn:
        """No exception would do: `finally` and `atexit` would save a barely trained model."""
        self._ends_early = True
        self._exits.ignore_programs_handlers()
        self._exits.close(None)
        self._stop_ticker()
        self._wait_for_writers(None)
        self._exits.exit(None)

    def _wait_for_writers(self, ending: BaseException | None) -> None:
        # What a run of `diff` writes is thrown away.
        if not (self._handover or isinstance(ending, Terminated)):
            self._files.wait_for_writers()

    def _say(self, line: str) -> None:
        if self._errors:
            print(printable(line), file=self._errors, flush=True)

    def _stop_ticker(self) -> None:
        self._done.set()
        if self._ticker.is_alive():
            self._ticker.join()

    def _wait_for_children(self) -> None:
        """As Python does on its way out: the last exit handler joins them, or terminates them."""
        with contextlib.suppress(KeyboardInterrupt):
            wait_for_threads()
            atexit._run_exitfuncs()

    def _conclude(self, own: Report, ending: BaseException | None) -> int:
        self._stop_ticker()
        if self._ends_early:
            self._children.halt()
        elif self._children.alive and (ending is None or isinstance(ending, Terminated)):
            self._children.terminate()
        reports = self._children.reports_with(own)
        shutil.rmtree(self._children.plan.folder, ignore_errors=True)
        if self._children.count:  # set for the children, they would put a rank in the files' names
            for name in self._unset:
                os.environ.pop(name, None)
        if not isinstance(ending, Terminated):
            _flush(sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
        try:
            if self._handover:
                self._hand_over(self._handover, reports, ending)
                return 0
            report = merged(reports)
            with contextlib.redirect_stdout(self._output), contextlib.redirect_stderr(self._errors):
                return deliver(report, self._paths, self._options)
        finally:
            _flush(self._output, self._errors)
            if self._ends_early:
                self._wait_for_writers(ending)  # one may have begun during the diagnosis
                self._descendants.suspend_children()
                self._files.close()
                # Last of all: a DataLoader raises in the main thread when its worker dies.
                self._descendants.kill()

    def _hand_over(
        self, handover: Handover, reports: list[Report], ending: BaseException | None
    ) -> None:
        for line in refusals.explanation(ending).splitlines():
            self._say(line)
        atexit.register(gc.freeze)  # or Python would take seconds to free a large record as it ends
        are_ranks = all(report.rank for report in reports)
        handover.leave(reports if are_ranks else [merged(reports)])
        if self._ends_early:
            handover.wait_for_other_ranks()

    def _tick(self) -> None:
        """Spaces clear the line, because the classic Windows console shows escape codes as text."""
        line = ""
        while not self._done.wait(1 if line else _QUIET_SECONDS):
            steps, children = self._session.updates, self._children.count
            traced = counted(steps, "step")
            if children and not steps:
                traced = counted(children, "child process")
            line = f"graphscope: {traced} traced; Ctrl-C reports".ljust(len(line))
            print(line, end="\r", file=self._errors, flush=True)
        if line:
            print(" " * len(line), end="\r", file=self._errors, flush=True)


@contextlib.contextmanager
def _kept(stream: TextIO | None) -> Iterator[TextIO | None]:
    """A way to where the stream leads now: the program may close, replace or redirect its own."""
    if stream is None or id(stream) not in map(id, (sys.__stdout__, sys.__stderr__)):
        yield stream
        return
    with open(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors=stream.errors) as kept:
        yield kept


def _flush(*streams: TextIO | None) -> None:
    """What the program printed goes ahead of the diagnosis."""
    for stream in filter(None, streams):
        with contextlib.suppress(Exception):  # it may be closed, or any object at all
            stream.flush()


def _failure_status(error: BaseException | None) -> int:
    """Report a program's failure as Python would, and return the status that Python would give."""
    if error is None:
        return 0
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return error.code
    # Standard error may be closed, and the program's hook may be broken.
    with contextlib.suppress(Exception):
        if isinstance(error, SystemExit):
            print(error.code, file=sys.stderr)
        else:
            sys.excepthook(type(error), error, error.__traceback__)
    return 130 if isinstance(error, KeyboardInterrupt) else 1
