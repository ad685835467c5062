"""One recording, from its start to its report.

`Trace` is the user's face of a `Session`. The commands and the integrations, which cannot put a
`with` block around the loop, drive a session directly.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import linecache
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import TypeAlias

from graphscope import _probe
from graphscope._api.alerts import PATIENCE, Alerts, tell
from graphscope._api.debugger import Debugger
from graphscope._api.diagnose import Told, diagnose
from graphscope._api.options import Options
from graphscope._record.keeper import Keeper
from graphscope._record.monitor import Monitor
from graphscope._record.peak import Peak
from graphscope._record.recorder import NO_LISTENER, Listener, Recorder
from graphscope._record.values import Values
from graphscope._report.claims import publish
from graphscope._report.finding import Severity
from graphscope._report.graph import Graph
from graphscope._report.names import spellings
from graphscope._report.report import Report

Watched: TypeAlias = tuple[object, ...]

_SUPERSEDED = "This trace was still running when another was started, and was stopped then."
_CONCURRENT = (
    "Another trace is running in another thread or task, and torch's hooks are global. "
    "Trace one at a time, or put one trace around both."
)

_open: list[Session] = []  # the outermost first
# Tokens of the sessions around the running code. A task that merely runs meanwhile has none.
_enclosing: contextvars.ContextVar[tuple[object, ...]]
_enclosing = contextvars.ContextVar("graphscope", default=())


class Session:
    """Owns a recorder while it runs, and its report afterwards.

    A session that is opened inside another has a recorder of its own, so each follows its own
    options and reports on its own block.
    """

    def __init__(
        self, options: Options, watch: Watched = (), listener: Listener = NO_LISTENER
    ) -> None:
        self.options = options
        self.watch = watch
        self.recorder: Recorder | None = None
        self.trace: object = None  # its `Trace`, which the user is given in the debugger
        self.trace_variable = ""  # the user's name for that, once the block has ended
        self._listener = listener
        self._debugger: Debugger | None = None
        self._monitor: Monitor | None = None
        self._told: list[Told] = []
        self._final: Report | None = None
        self._has_no_block = False
        self._earlier_error: object = None
        self._thread = 0
        self._token = object()

    @property
    def is_open(self) -> bool:
        return self.recorder is not None and self._final is None

    @property
    def updates(self) -> int:
        return self.recorder.facts.clock.updates if self.recorder else 0

    @property
    def report(self) -> Report:
        """The final one, or else what has been found so far."""
        if self._final is not None:
            return self._final
        if self.recorder is None:
            return Report((), (), ("This trace has not been started.",), 0, False)
        self.recorder.catch_up()
        return self._diagnose(self.recorder)

    def open(self, *, has_no_block: bool = False) -> None:
        """With no block, nothing is sure to close it, so the next such session does that."""
        if self.recorder is not None:
            state = "is already running" if self.is_open else "has ended, and keeps its findings"
            raise RuntimeError(f"This trace {state}. Call graphscope.trace() again for a new one.")
        for other in _open[::-1]:
            if other._has_no_block and (has_no_block or other.unhandled_error):
                other.close(None)
                other.add_gap(_SUPERSEDED)
        if not all(other._encloses_caller() for other in _open):
            raise RuntimeError(_CONCURRENT)
        linecache.checkcache()
        self._has_no_block, self._earlier_error = has_no_block, getattr(sys, "last_value", None)
        self._thread = threading.get_ident()
        _enclosing.set((*(each._token for each in _open), self._token))
        self.recorder = self._make_recorder()
        self._monitor = Monitor(self.recorder.state) if self.options.pdb else None
        _open.append(self)
        watch, self.watch = self.watch, ()
        try:
            self.recorder.start(watch)
        except BaseException:
            self.close(None)
            raise

    def _make_recorder(self) -> Recorder:
        options, listener = self.options, self._listener
        is_eager = listener.at_error or options.pdb
        alerts = Alerts(options, 1 if is_eager else PATIENCE, is_heard=self._tells or options.pdb)
        values = [functools.partial(Values, steps=options.steps)]
        names = [each for name in options.keep for each in spellings(name)]
        keeper = [functools.partial(Keeper, names=names)]
        if options.pdb:
            listener = listener._replace(around_backward=self._around_backward)
            self._debugger = Debugger(self.trace, _paused)
        return Recorder(
            steps=options.steps,
            threads=options.threads,
            every=options.every,
            eager=options.eager,
            listener=listener,
            alert=functools.partial(self._alert, alerts),
            more=[
                *(_probe.DETECTORS if options.probe else ()),
                *(values if options.values else ()),
                *([Peak] if options.memory else ()),
                *(keeper if options.values or options.keep else ()),
            ],
        )

    @property
    def _tells(self) -> bool:
        return self.options.show or self._listener.shows

    def _alert(self, alerts: Alerts, recorder: Recorder) -> bool:
        """Pass on what is new after an update, and return whether there is an error in it."""
        news, step = alerts.news(recorder), recorder.facts.clock.iterations
        errors = [each for each in news if each.claim.severity is Severity.ERROR]
        if step >= PATIENCE:  # so that the verdict is the same whether or not anyone listens
            self._told += errors
        if self._debugger:
            self._debugger.wait_for([publish(each.claim) for each in news], step)
        elif self._tells:
            for each in errors:
                tell(publish(each.claim), step)
        return bool(errors)

    def _around_backward(self, frame: FrameType) -> None:
        assert self.recorder and self._debugger and self._monitor
        symptom, step = self._monitor.take_symptom(), self.recorder.facts.clock.iterations
        self._debugger.around_backward(frame, symptom, step)

    def close(self, error: BaseException | None) -> None:
        """`error` is what ended the program. Closing again does nothing."""
        if self.recorder is None or self not in _open:
            return
        _open.remove(self)
        self._earlier_error = None
        self.recorder.stop(error)
        self._final = replace(self._diagnose(self.recorder), trace_variable=self.trace_variable)
        for name in self.options.keep:
            if complaint := _not_kept(self._final.graph, name):
                self.add_gap(complaint)
        if self._debugger:
            self._debugger.at_end(self._final.alarms, error)

    @property
    def unhandled_error(self) -> BaseException | None:
        """What has failed in a notebook's cell, or at a prompt, since the session was opened."""
        last = getattr(sys, "last_value", None)
        return None if last is self._earlier_error else last

    def add_gap(self, sentence: str) -> None:
        self._final = replace(self.report, gaps=(*self.report.gaps, sentence))

    def _encloses_caller(self) -> bool:
        assert self.recorder is not None
        if not self.recorder.is_recording:
            return True  # it has reached its limit, or this is a forked child
        if threading.get_ident() != self._thread:
            return self.recorder.follows_this_thread
        return self._has_no_block or self._token in _enclosing.get()

    def _diagnose(self, recorder: Recorder) -> Report:
        with recorder.state.guard.lock:
            try:
                return diagnose(recorder.facts, self.options, recorder.state.guard.note, self._told)
            except Exception as error:
                recorder.state.guard.note("making the diagnosis", error)
                gaps = tuple(gap.sentence for gap in recorder.facts.gaps if gap.sentence)
                errors = recorder.facts.foreign_errors
                return Report((), (), gaps, 0, False, faulty=True, foreign_errors=errors)


def _not_kept(graph: Graph, name: str) -> str:
    try:
        is_kept = graph[name].tensor is not None
    except KeyError as error:
        return f"Nothing was kept for {name!r}. {error.args[0]}"
    return (
        "" if is_kept else f"Nothing was kept for {name!r}, because its tensor could not be read."
    )


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    """No trace records what the user types in the debugger, an outer one neither."""
    with contextlib.ExitStack() as pauses:
        for recorder in filter(None, (session.recorder for session in _open)):
            pauses.enter_context(recorder.paused())
        yield
