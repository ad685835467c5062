"""The child process of `graphscope fix`: it traces the program with edited files swapped in."""

from __future__ import annotations

import importlib.machinery
import linecache
import math
import os
import pickle
import random
import sys
from pathlib import Path
from typing import Any

from graphscope._api.trace import trace
from graphscope._cli.trial import Outcome, Trial
from graphscope._facts.training import SizeFacts
from graphscope._fixes import suggest
from graphscope._fixes.edits import lines_of
from graphscope._record.recorder import seed
from graphscope._report.finding import is_alarm

_MAX_CANDIDATES = 6


def serve() -> None:
    exchange = Path(sys.argv[1])
    trial: Trial = pickle.loads(exchange.read_bytes())
    _install_hook(trial.texts)
    random.seed(0)
    seed(0)
    traced = trace(show=False, steps=trial.steps)
    error = trial.program.run(traced)
    report = traced._report
    alarms = []
    for number, finding in enumerate(filter(is_alarm, report.findings)):
        lead = report.leads.get(number)
        alarms.append((finding, list(suggest.patches(lead))[:_MAX_CANDIDATES] if lead else []))
    outcome = Outcome(
        None if error is None else f"{type(error).__name__}: {error}".splitlines()[0],
        alarms,
        traced._recorder.facts.section(SizeFacts).losses if traced._recorder else [],
        {r.name for r in report.parameters if r.reason is None and math.isfinite(r.norm or 0)},
        report.coverage,
        bool(report.steps),
        error is None and report.steps >= trial.steps,
    )
    exchange.write_bytes(pickle.dumps(outcome))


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
        return [line.rstrip("\r\n") + "\n" for line in lines_of(text)]

    loader.source_to_code, loader.get_code = source_to_code, code_of
    linecache.updatecache = updatecache
