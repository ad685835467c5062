"""A trial's process: it runs the program with the edited files swapped in, and reports."""

from __future__ import annotations

import contextlib
import importlib.machinery
import itertools
import linecache
import math
import os
import pickle
import sys
import traceback
from dataclasses import replace
from typing import Any, NoReturn

import torch

from graphscope._api.options import Options
from graphscope._api.session import Session
from graphscope._fix.edits import suggest
from graphscope._fix.edits.editor import lines_of
from graphscope._fix.launch import Alarm, Trial, TrialOutcome
from graphscope._fix.measurements import Setup
from graphscope._fix.trial.measure import Measurer, loss_scalers
from graphscope._fix.trial.variables import is_own_file
from graphscope._fix.workspace import relative_name
from graphscope._launch import refusals
from graphscope._launch.seeds import seed
from graphscope._record.recorder import Listener
from graphscope._report.finding import is_alarm
from graphscope._report.headline import coverage
from graphscope._report.report import Report

_MAX_CANDIDATES = 6


def serve() -> None:
    """Carry out the launcher's trials, each in a fork of this process if that is safe."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    if torch.accelerator.current_accelerator() is None:  # or a fork might inherit a driver's state
        torch.optim.SGD([torch.zeros(1)])  # the first optimizer takes a second, to import dynamo
    while requests.peek():
        trial: Trial = pickle.load(requests)
        if sys.platform == "linux" and (process := os.fork()):
            print(os.waitstatus_to_exitcode(os.waitpid(process, 0)[1]), file=replies, flush=True)
            continue
        with contextlib.suppress(AttributeError, PermissionError):  # Windows; or it leads a group
            os.setsid()  # so that its workers can be ended with it
        print(os.getpid(), file=replies)
        replies.close()
        _install_hook(trial.texts)
        seed(0)
        _answer(trial, _measure(trial, trial.setup) if trial.setup else _trace(trial))


def _answer(trial: Trial, result: object) -> NoReturn:
    """Leave at once: the program's exit handlers would only save, upload, or wait."""
    trial.answer.write_bytes(pickle.dumps(result))
    os._exit(0)


def _measure(trial: Trial, setup: Setup) -> object:
    measurer: Measurer = Measurer(setup, trial.steps, lambda: _answer(trial, measurer.finish(None)))
    with measurer.installed():
        error = trial.program.run()
    is_refused = refusals.explanation(error, trial.stderr())
    return measurer.finish(None if is_refused else _describe(error))


def _trace(trial: Trial) -> TrialOutcome:
    def outcome(error: BaseException | None) -> TrialOutcome:
        session.close(error)
        scale = min((scaler.get_scale() for scaler in scalers), default=None)
        return replace(_outcome(session.report, error, trial), loss_scale=scale)

    listener = Listener(at_limit=lambda: _answer(trial, outcome(None)))
    session = Session(Options(show=False, steps=trial.steps), listener=listener)
    with loss_scalers() as scalers:
        session.open()
        return outcome(trial.program.run())


def _outcome(report: Report, error: BaseException | None, trial: Trial) -> TrialOutcome:
    # An error that the sandbox caused is no fault of the program, so the run counts up to there.
    refusal = refusals.explanation(error, trial.stderr())
    if error is not None and not (isinstance(error, SystemExit) and isinstance(error.code, int)):
        traceback.print_exception(error, file=sys.__stderr__)
    alarms = []
    for number, finding in enumerate(report.findings):
        if hint := report.hints.get(number):
            patches = tuple(itertools.islice(suggest.patches(hint), _MAX_CANDIDATES))
            alarms.append(Alarm(finding, patches, suggest.effect_of(hint), hint.inferred))
        elif is_alarm(finding):
            alarms.append(Alarm(finding))
    return TrialOutcome(
        error=None if refusal else _describe(error),
        alarms=alarms,
        healthy={
            r.name for r in report.parameters if r.reason is None and math.isfinite(r.norm or 0)
        },
        coverage=coverage(report),
        with_grad=report.counts.nonzero,
        trainable=report.counts.trained,
        steps=report.steps,
        doubt=report.doubt,
        faulty=report.faulty,
        stderr=trial.stderr(),
        refusal=_stopping_line(error) if error and refusal else "",
        refusal_advice=refusal,
    )


def _describe(error: BaseException | None) -> str | None:
    return None if error is None else f"{type(error).__name__}: {error}".splitlines()[0]


def _stopping_line(error: BaseException) -> str:
    """The program's last line, and the error that it raised."""
    frames = traceback.extract_tb(error.__traceback__)
    last = ([each for each in frames if is_own_file(each.filename)] or frames)[-1]
    return f"{relative_name(last.filename)}:{last.lineno}: {last.line}\n  {_describe(error)}"


def _install_hook(texts: dict[str, str]) -> None:
    """Make imports, and every reader of source lines, see the edited text."""
    loader: Any = importlib.machinery.SourceFileLoader
    to_code, get_code, read_lines = loader.source_to_code, loader.get_code, linecache.updatecache

    def source_to_code(self: Any, data: Any, path: str, *rest: Any, **options: Any) -> Any:
        return to_code(self, texts.get(os.path.realpath(path), data), path, *rest, **options)

    def code_of(self: Any, name: str) -> Any:
        edited = os.path.realpath(self.path) in texts  # then its cached bytecode is not to be used
        return self.source_to_code(b"", self.path) if edited else get_code(self, name)

    def updatecache(filename: str, module_globals: Any = None) -> list[str]:
        text = texts.get(os.path.realpath(filename))
        if text is None:
            return read_lines(filename, module_globals)
        lines = [line.rstrip("\r\n") + "\n" for line in lines_of(text)]
        linecache.cache[filename] = len(text), None, lines, filename  # no time: it never expires
        return lines

    loader.source_to_code, loader.get_code = source_to_code, code_of
    linecache.updatecache = updatecache
