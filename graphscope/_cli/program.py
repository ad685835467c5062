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
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphscope._cli.misuse import MisuseError

if TYPE_CHECKING:
    from graphscope._api.trace import Trace


class _StepLimit(SystemExit):
    """Ends the program at the step limit. Like `sys.exit`, it gets past `except Exception`."""


@dataclass(frozen=True)
class Program:
    target: str  # a script's path, or a module's name
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def run(self, trace: Trace) -> BaseException | None:
        """Return what the program failed with, if it did. The trace has ended by then."""
        from graphscope._record.recorder import Listener

        at_limit = threading.Event()

        def end() -> None:
            at_limit.set()
            if threading.current_thread() is not threading.main_thread():
                _thread.interrupt_main()
            raise _StepLimit

        trace._listener = Listener(at_limit=end)
        try:
            with trace:
                self._execute()
                _wait_for_threads()
        except BaseException as error:
            exited = isinstance(error, SystemExit) and not error.code
            return None if exited or at_limit.is_set() else _without_our_frames(error)
        return None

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


def _wait_for_threads() -> None:
    """As Python does before it exits; but a pool's idle workers wait for that very exit."""
    for thread in threading.enumerate():
        work = getattr(thread, "_target", None) or thread
        pooled = str(getattr(work, "__module__", "")).startswith("concurrent.futures")
        if thread is not threading.current_thread() and not thread.daemon and not pooled:
            thread.join()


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
    return Program(target, tuple(arguments), options.is_module)
