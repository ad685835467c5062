"""`graphscope run`: an unedited program, under a trace."""

from __future__ import annotations

import contextlib
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

import graphscope
from graphscope._api.options import keywords
from graphscope._cli.outputs import deliver, output_paths
from graphscope._cli.program import program_of
from graphscope._report.names import counted

if TYPE_CHECKING:
    from graphscope._api.trace import Trace

_QUIET_SECONDS = 3


def main(options: Namespace) -> int:
    program, outputs = program_of(options), output_paths(options)
    trace = graphscope.trace(**keywords(options, show=False, svg=None))
    with _progress(trace):
        error = program.run(trace)
    status = _failure_status(error)
    ours = deliver(trace, outputs, options)
    return status or ours


def _failure_status(error: BaseException | None) -> int:
    """Report a program's failure as Python would, and return the status that Python would give."""
    if error is None:
        return 0
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return error.code
        print(error.code, file=sys.stderr)
        return 1
    sys.excepthook(type(error), error, error.__traceback__)
    return 130 if isinstance(error, KeyboardInterrupt) else 1


@contextlib.contextmanager
def _progress(trace: Trace) -> Iterator[None]:
    done, stream = threading.Event(), sys.stderr

    def tick() -> None:
        shown = False
        while not done.wait(1 if shown else _QUIET_SECONDS):
            if trace._recorder:
                steps = counted(trace._steps_so_far, "step")
                print(
                    f"\x1b[Kgraphscope: {steps} traced; Ctrl-C reports\r",
                    end="",
                    file=stream,
                    flush=True,
                )
                shown = True
        print("\x1b[K" if shown else "", end="", file=stream, flush=True)

    ticker = threading.Thread(target=tick, daemon=True)
    if stream.isatty():
        ticker.start()
    try:
        yield
    finally:
        done.set()
        if ticker.is_alive():
            ticker.join()
