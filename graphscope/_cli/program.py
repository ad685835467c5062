"""Running an unedited program as Python would, under a trace."""

from __future__ import annotations

import _thread
import builtins
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import threading
import types
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphscope._cli.misuse import MisuseError

if TYPE_CHECKING:
    from graphscope._api.trace import Trace

# A pool's idle workers wait for Python's exit.
_POOLS = ("concurrent.futures", "joblib", "loky")


class Limit(SystemExit):
    """Ends the program where the user asked. Like `sys.exit`, it gets past `except Exception`."""


def listen(trace: Trace, end: Callable[[], None], *, until_error: bool, shows: bool = True) -> None:
    """Have the trace call `end` at its step limit, and if asked at its first error."""
    from graphscope._record.recorder import Listener

    trace._listener = Listener(at_limit=end, at_error=end if until_error else None, shows=shows)


@dataclass(frozen=True)
class Program:
    """What follows the options of `run` or `fix`, which run it in this process."""

    target: str  # a script's path, or a module's name
    arguments: tuple[str, ...] = ()
    is_module: bool = False
    owns_process: bool = True  # or else a Python program has called the command, and will go on
    until_error: bool = False

    def run(self, trace: Trace) -> BaseException | None:
        """Return what the program failed with, if it did. The trace has ended by then."""
        error = self.run_to_limit(trace, shows=False)
        return None if isinstance(error, Limit) else error

    def run_to_limit(self, trace: Trace, *, shows: bool = True) -> BaseException | None:
        """The same, but return a `Limit` if that is what ended the program."""
        interrupted = threading.Event()

        def end() -> None:
            if threading.current_thread() is not threading.main_thread():
                interrupted.set()
                _thread.interrupt_main()
            raise Limit

        listen(trace, end, until_error=self.until_error, shows=shows)
        try:
            with trace:
                try:
                    self._execute()
                except SystemExit as leaving:
                    if leaving.code or isinstance(leaving, Limit):
                        raise
                self.wait_for_threads()
        except BaseException as error:
            ours = interrupted.is_set() and isinstance(error, KeyboardInterrupt)
            return Limit() if ours else _without_our_frames(error)
        return None

    def wait_for_threads(self) -> None:
        """As Python does before it exits."""
        if self.owns_process:
            threading._shutdown()  # type: ignore[attr-defined]
            return
        # That cannot be undone: no pool would take work again.
        for thread in threading.enumerate():
            work = getattr(thread, "_target", None) or thread
            pooled = str(getattr(work, "__module__", "")).startswith(_POOLS)
            if thread is not threading.current_thread() and not thread.daemon and not pooled:
                thread.join()

    def inputs(self) -> list[str]:
        """What may be the paths of files that it reads: its script, and its arguments."""
        values = (word.partition("=")[2] for word in self.arguments)
        return [self.target, *self.arguments, *values]

    def _execute(self) -> None:
        sys.argv = [self.target, *self.arguments]
        path = os.path.abspath(self.target)
        home = os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(path))
        if not sys.flags.safe_path:
            sys.path[0] = home
        if self.is_module:
            runpy.run_module(self.target, run_name="__main__", alter_sys=True)
        elif os.path.isdir(path):
            runpy.run_path(self.target, run_name="__main__")
        else:
            # Not runpy: it puts `__main__` back before threads and exit handlers have run.
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            main = sys.modules["__main__"] = types.ModuleType("__main__")
            vars(main).update(
                __file__=path, __cached__=None, __loader__=loader, __builtins__=builtins
            )
            exec(loader.source_to_code(loader.get_data(path), path), vars(main))


def _without_our_frames(error: BaseException) -> BaseException:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename.startswith((__file__, "<frozen ")):
        traceback = traceback.tb_next
    return error.with_traceback(traceback)


def program_of(options: Namespace) -> Program:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise MisuseError(f"{options.command} needs a script, or -m and a module")
    target, *arguments = words
    if options.is_module:
        top = target.partition(".")[0]
        here = importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]) if top else None
        if not top or (here is None and importlib.util.find_spec(top) is None):
            raise MisuseError(f"there is no module named {target!r}")
    elif not os.path.exists(target):
        raise MisuseError(f"cannot open {target!r}: no such file")
    return Program(target, tuple(arguments), options.is_module, options.owns_process)
