"""Running an unedited program as Python would."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import runpy
import sys
import threading
import types
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Program:
    """A script or a module with its arguments, which `run` executes in this process."""

    target: str  # a script's path, or a module's name
    arguments: tuple[str, ...] = ()
    is_module: bool = False

    def run(self) -> BaseException | None:
        """Return what the program failed with, if it did."""
        try:
            try:
                self._execute()
            except SystemExit as leaving:
                if leaving.code:
                    raise
            wait_for_threads()
        except BaseException as error:
            return _without_our_frames(error)
        return None

    def inputs(self) -> list[str]:
        """What may be the paths of files that it reads: its script, and its arguments."""
        values = (word.partition("=")[2] for word in self.arguments)
        return [self.target, *self.arguments, *values]

    def folders(self) -> list[Path]:
        """Where its own files are likely to be."""
        return [Path.cwd().resolve(), Path(self.target).resolve().parent]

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


def wait_for_threads() -> None:
    """As Python does before it exits."""
    threading._shutdown()  # type: ignore[attr-defined]


def _without_our_frames(error: BaseException) -> BaseException:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_code.co_filename.startswith((__file__, "<frozen ")):
        traceback = traceback.tb_next
    return error.with_traceback(traceback)
