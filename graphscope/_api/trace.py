"""`trace()`: starting and stopping the recorder, and showing what it found."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar

from graphscope._analysis.analysis import Analysis
from graphscope._api.diagnosis import Diagnosis, StrPath
from graphscope._api.holder import holder_of
from graphscope._api.options import Options
from graphscope._api.session import Session
from graphscope._record.identify import identify_all, operations_in, parts_of
from graphscope._record.recorder import check_watchable
from graphscope._render import formats
from graphscope._report import why
from graphscope._report.claims import locate
from graphscope._report.report import Report

P = ParamSpec("P")
R = TypeVar("R")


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
    values: bool = False,
    pdb: bool = False,
    memory: bool = False,
    keep: Iterable[str] = (),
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
        values: Whether to summarise each result and its gradient. No tensor is kept.
        pdb: Whether to stop in the debugger at the first alarm or loss spike, or after a crash.
        memory: Whether to follow every storage, so that `t.peak` can list those at the peak.
        keep: Names in `t.graph` whose tensors to copy, as `node.tensor` and `node.tensor_grad`.
    """
    for thing in watch:
        check_watchable(thing)
    patterns = (ignore,) if isinstance(ignore, str) else tuple(ignore or ())
    names = (keep,) if isinstance(keep, str) else tuple(keep)
    if svg is not None:
        formats.suffix_of(svg)
    options = Options(
        show, svg, patterns, steps, threads, probe, eager, every, values, pdb, memory, names
    )
    return Trace(Session(options, watch))


class Trace(Diagnosis):
    """What `trace()` returns. Inside the block it tells what has been found so far."""

    def __init__(self, session: Session) -> None:
        self._session = session
        if session.options.pdb:
            session.trace = self

    def __enter__(self) -> Self:
        self._session.open()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._session.trace_variable = holder_of(self, sys._getframe())
        self._session.close(error)
        options = self._session.options
        if options.show:
            self._attempt("show the diagnosis", self.show)
        if (svg := options.svg) is not None:
            self._attempt(f"write {os.fspath(svg)}", functools.partial(self.render, svg))

    def start(self) -> Self:
        """The same as entering the block. A trace that an earlier `start()` left running ends."""
        self._session.open(has_no_block=True)
        return self

    def stop(self) -> None:
        """The same as leaving the block. Stopping again does nothing."""
        if self._session.recorder is None:
            raise RuntimeError("This trace has not been started: call start() first.")
        if self._session.is_open:
            self.__exit__(None, sys.exception() or self._session.unhandled_error, None)

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        """Trace each call of a function."""
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(
                f"{function.__name__} returns before its body runs, so decorating it would trace "
                "nothing. Put `with graphscope.trace():` inside it, or around its use."
            )
        options, watch = self._session.options, self._session.watch

        @functools.wraps(function)
        def traced(*args: P.args, **kwargs: P.kwargs) -> R:
            with Trace(Session(options, watch)):
                return function(*args, **kwargs)

        return traced

    def _attempt(self, what: str, action: Callable[[], object]) -> None:
        """Nothing that goes wrong on leaving may replace the program's own result or exception."""
        try:
            action()
        except Exception as error:
            if not isinstance(error, OSError) and os.environ.get("GRAPHSCOPE_STRICT") == "1":
                raise
            sentence = f"graphscope could not {what}: {error}"
            self._session.add_gap(sentence)
            print(sentence, file=sys.stderr)

    @property
    def _report(self) -> Report:
        return self._session.report

    def why(self, subject: Any) -> why.Explanation:
        """How the gradient reached a parameter, module or tensor, or where it stopped."""
        recorder = self._session.recorder
        found = identify_all(recorder.state, subject) if recorder else None
        if found is None:
            return super().why(subject)
        report = self._report
        if recorder and not found:  # a module with no parameters
            return why.of_operations(report, operations_in(recorder.state, subject))
        leaves = {op.id for op, _ in found if op and op.leaf is not None}
        if leaves or len(found) != 1:
            return why.of_leaves(report, leaves)
        op, retained = found[0]
        if op is None:
            return why.of_unknown_tensor()
        return why.of_value(report, op.id, op.name, op.site and locate(op.site.place), retained)

    def _names(self, things: tuple[object, ...]) -> list[str]:
        recorder = self._session.recorder
        if recorder is None:
            raise RuntimeError("This trace has not been started.")
        names, found = Analysis(recorder.facts).names, []
        for thing in things:
            for part in [thing] if isinstance(thing, str) else parts_of(recorder.state, thing):
                found.append(part if isinstance(part, str) else names.member(*part))
        return found

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        recorder = self._session.recorder
        if self._session.is_open and recorder and not recorder.facts.clock.backwards:
            return {"text/plain": "graphscope is tracing. Call stop() for the diagnosis."}
        return super()._repr_mimebundle_()


def session_for(*watch: object, **options: Any) -> Session:
    """For an integration, whose user gives it the arguments of `trace`."""
    return trace(*watch, **options)._session
