"""`trace()`: starting and stopping the recorder, and showing what it found."""

from __future__ import annotations

import contextvars
import functools
import inspect
import linecache
import os
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar

from graphscope import _probe
from graphscope._api.alerts import PATIENCE, Alerts
from graphscope._api.diagnose import diagnose
from graphscope._api.diagnosis import Diagnosis, StrPath
from graphscope._api.options import Options
from graphscope._record.identify import identify_all
from graphscope._record.recorder import Listener, Recorder, check_watchable
from graphscope._render import formats
from graphscope._report import why
from graphscope._report.claims import locate
from graphscope._report.report import Report

P = ParamSpec("P")
R = TypeVar("R")

_NESTED = "This trace was opened inside another, and shares its record: it covers the outer block."
_SUPERSEDED = "This trace was still running when another was started, and was stopped then."

_OUTLIVED = "The trace whose record this one shares ended first, and what ran after was not seen."
_BESIDE = (
    "Another trace is running in another thread or task, and torch's hooks are global. "
    "Trace one at a time, or put one trace around both."
)

_outermost: Trace | None = None
# The same for the code inside its block, and not for a task that merely runs meanwhile.
_around: contextvars.ContextVar[object] = contextvars.ContextVar("graphscope", default=None)


def trace(
    *watch: object,
    show: bool = True,
    svg: StrPath | None = None,
    ignore: Iterable[str] = (),
    steps: int | None = None,
    threads: bool = True,
    probe: bool = False,
    eager: bool = False,
    every: int | None = None,
) -> Trace:
    """Watch autograd in a `with` block or a decorated function, and diagnose it on leaving.

    Args:
        watch: Modules, optimizers or tensors to know of even if the block never touches them.
        show: Whether to show the diagnosis on leaving.
        svg: Where to write the picture on leaving, even after an exception.
        ignore: Kinds of finding, or globs of parameter names, to leave out.
        steps: Stop recording after so many optimizer steps.
        threads: Whether to follow threads that are started inside the block.
        probe: Whether to test the model's own structure, with a few extra backward passes.
        eager: Whether to run `torch.compile`d code eagerly, to see inside it.
        every: For a long run: record in full only the first steps, every Nth, and odd ones.
    """
    for thing in watch:
        check_watchable(thing)
    patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore or ())
    if svg is not None:
        formats.suffix_of(svg)
    return Trace(watch, Options(show, svg, patterns, steps, threads, probe, eager, every))


class Trace(Diagnosis):
    """What `trace()` returns. Inside the block it tells what has been found so far."""

    def __init__(self, watch: tuple[object, ...], options: Options) -> None:
        self._watch = watch
        self._options = options
        self._recorder: Recorder | None = None
        self._final: Report | None = None
        self._remarks: list[str] = []
        self._started_by_hand = False
        self._earlier_error: object = None
        self._listener = Listener()
        self._outer: Trace | None = None  # whose record it shares
        self._thread = 0
        self._token = object()  # stands for it in a context, which may outlive it

    def __enter__(self) -> Self:
        global _outermost
        if self._recorder is not None:
            state = (
                "is already running" if self._final is None else "has ended, and keeps its findings"
            )
            raise RuntimeError(f"This trace {state}. Call graphscope.trace() again for a new one.")
        if _outermost and _outermost._was_left_by_error():
            _outermost._supersede()
        outer = _outermost and _outermost._recorder
        if _outermost and outer and outer.is_recording and not _outermost._encloses_caller():
            raise RuntimeError(_BESIDE)
        watch, self._watch = self._watch, ()
        if outer and outer.is_recording:
            self._recorder, self._outer = outer, _outermost
            self._remarks.append(_NESTED)
            outer.watch(watch)
            return self
        linecache.checkcache()
        options, listener = self._options, self._listener
        alerts = Alerts(functools.partial(_diagnose, options), 1 if listener.at_error else PATIENCE)
        self._recorder = Recorder(
            steps=options.steps,
            threads=options.threads,
            every=options.every,
            eager=options.eager,
            listener=listener,
            alert=alerts.tell if options.show or listener.shows else None,
            more=_probe.DETECTORS if options.probe else (),
        )
        _outermost = self
        self._thread = threading.get_ident()
        _around.set(self._token)
        try:
            self._recorder.start(watch)
        except BaseException:
            self._recorder.stop(None)
            raise
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._close(error)
        if self._options.show:
            self._attempt("show the diagnosis", self.show)
        if (svg := self._options.svg) is not None:
            self._attempt(f"write {os.fspath(svg)}", functools.partial(self.render, svg))

    def start(self) -> Self:
        """The same as entering the block. A trace that an earlier `start()` left running ends."""
        if _outermost and _outermost is not self and _outermost._started_by_hand:
            _outermost._supersede()
        self.__enter__()
        self._started_by_hand = True
        self._earlier_error = getattr(sys, "last_value", None)
        return self

    def stop(self) -> None:
        """The same as leaving the block. Stopping again does nothing."""
        if self._recorder is None:
            raise RuntimeError("This trace has not been started: call start() first.")
        if self._final is None:
            # What failed in a cell, or at a prompt, since start().
            last = getattr(sys, "last_value", None)
            self.__exit__(
                None, sys.exception() or (None if last is self._earlier_error else last), None
            )

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        """Trace each call of a function."""
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"{function.__name__} returns before its body runs, so decorating it would trace "
                "nothing. Put `with graphscope.trace():` inside it, or around its use."
            )
        watch = self._watch

        @functools.wraps(function)
        def traced(*args: P.args, **kwargs: P.kwargs) -> R:
            with Trace(watch, self._options):
                return function(*args, **kwargs)

        return traced

    @property
    def _steps_so_far(self) -> int:
        return self._recorder.facts.clock.updates if self._recorder else 0

    def _encloses_caller(self) -> bool:
        if threading.get_ident() != self._thread:
            return self._recorder is not None and self._recorder.follows_this_thread
        return self._started_by_hand or _around.get() is self._token

    def _was_left_by_error(self) -> bool:
        """As when a cell fails between `start()` and `stop()`."""
        return self._started_by_hand and getattr(sys, "last_value", None) is not self._earlier_error

    def _supersede(self) -> None:
        self._remarks.append(_SUPERSEDED)
        self._close(None)

    def _close(self, error: BaseException | None) -> None:
        global _outermost
        if self._recorder is None or self._final is not None:
            return
        self._earlier_error = None
        outer, self._outer = self._outer, None
        if outer:
            self._recorder.catch_up(error)
        else:
            _outermost = None if _outermost is self else _outermost
            self._recorder.stop(error)
        self._final = self._diagnose(self._recorder)
        if outer and outer._final is not None:
            gaps = (*self._final.gaps, _OUTLIVED)
            self._final = replace(self._final, gaps=gaps, faulty=True)

    def _attempt(self, what: str, action: Callable[[], object]) -> None:
        """Nothing that goes wrong on leaving may replace the program's own result or exception."""
        try:
            action()
        except Exception as error:
            if not isinstance(error, OSError) and os.environ.get("GRAPHSCOPE_STRICT") == "1":
                raise
            sentence = f"graphscope could not {what}: {error}"
            if self._final:
                self._final = replace(self._final, gaps=(*self._final.gaps, sentence))
            print(sentence, file=sys.stderr)

    @property
    def _report(self) -> Report:
        if self._final is not None:
            return self._final
        if self._recorder is None:
            return Report((), (), ("This trace has not been started.",), 0, False)
        self._recorder.catch_up(None)
        return self._diagnose(self._recorder)

    def _diagnose(self, recorder: Recorder) -> Report:
        report = _diagnose(self._options, recorder)
        return replace(report, gaps=(*report.gaps, *self._remarks))

    def why(self, subject: Any) -> why.Explanation:
        """How the gradient reached a parameter, module or tensor, or where it stopped."""
        found = identify_all(self._recorder.state, subject) if self._recorder else None
        if found is None:
            return super().why(subject)
        report = self._report
        leaves = {op.id for op, _ in found if op and op.leaf is not None}
        if leaves or len(found) != 1:
            return why.of_leaves(report, leaves)
        op, retained = found[0]
        if op is None:
            return why.of_stranger()
        return why.of_value(report, op.id, op.name, op.site and locate(op.site.place), retained)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        if self._recorder and self._final is None and not self._recorder.facts.clock.backwards:
            return {"text/plain": "graphscope is tracing. Call stop() for the diagnosis."}
        return super()._repr_mimebundle_()


def _diagnose(options: Options, recorder: Recorder) -> Report:
    with recorder.state.clock.lock:
        try:
            return diagnose(recorder.facts, options, recorder.state.guard.note)
        except Exception as error:
            recorder.state.guard.note("making the diagnosis", error)
            gaps = tuple(gap.sentence for gap in recorder.facts.gaps if gap.sentence)
            return Report((), (), gaps, 0, False, faulty=True)
