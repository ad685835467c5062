"""The child process of a trial: it runs the program with the edited files swapped in."""

from __future__ import annotations

import importlib.machinery
import itertools
import linecache
import math
import os
import pickle
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn, Self

from graphscope._api.trace import Trace, trace
from graphscope._fix.edits import suggest
from graphscope._fix.edits.editor import lines_of
from graphscope._fix.launch import ANSWER, Alarm, Outcome, Trial
from graphscope._fix.measurements import Setup
from graphscope._fix.trial.measure import Measurer, seed
from graphscope._report.finding import is_alarm

_MAX_CANDIDATES = 6


class _Untraced(Trace):
    """Lets `Program.run` run a program with no recorder in it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def serve() -> None:
    carry_out(pickle.load(sys.stdin.buffer), Path(sys.argv[1]))


def carry_out(trial: Trial, scratch: Path) -> NoReturn:
    _install_hook(trial.texts)
    seed(0)
    _answer(scratch, _measured(trial, trial.setup, scratch) if trial.setup else _traced(trial))


def _answer(scratch: Path, result: object) -> NoReturn:
    """Leave at once: the program's exit handlers would only save, upload, or wait."""
    (scratch / ANSWER).write_bytes(pickle.dumps(result))
    os._exit(0)


def _measured(trial: Trial, setup: Setup, scratch: Path) -> object:
    measurer: Measurer = Measurer(
        setup, trial.steps, lambda: _answer(scratch, measurer.finish(None))
    )
    with measurer.installed():
        error = trial.program.run(_Untraced((), trace()._options))
    return measurer.finish(_describe(error))


def _traced(trial: Trial) -> Outcome:
    traced = trace(show=False, steps=trial.steps)
    error = trial.program.run(traced)
    if error is not None and not (isinstance(error, SystemExit) and isinstance(error.code, int)):
        traceback.print_exception(error, file=sys.__stderr__)
    report = traced._report
    alarms = []
    for number, finding in enumerate(report.findings):
        if lead := report.leads.get(number):
            patches = tuple(itertools.islice(suggest.patches(lead), _MAX_CANDIDATES))
            alarms.append(Alarm(finding, patches, suggest.effect_of(lead), lead.inferred))
        elif is_alarm(finding):
            alarms.append(Alarm(finding))
    return Outcome(
        _describe(error),
        alarms,
        {r.name for r in report.parameters if r.reason is None and math.isfinite(r.norm or 0)},
        report.coverage,
        f"{report.counts.nonzero:,} of {report.counts.trained:,}",
        report.steps,
        report.doubt,
        report.faulty,
    )


def _describe(error: BaseException | None) -> str | None:
    return None if error is None else f"{type(error).__name__}: {error}".splitlines()[0]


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
