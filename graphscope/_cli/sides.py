"""The two sides of `graphscope diff`: reading each from its argument, and running it."""

from __future__ import annotations

import contextlib
import glob
import importlib
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TypeAlias

import psutil

from graphscope._cli.handover import Handover
from graphscope._cli.misuse import MisuseError
from graphscope._cli.program import join_command, program_of, split_command
from graphscope._launch.program import Program
from graphscope._launch.sandbox import Sandbox
from graphscope._report.report import Report

_TORCHRUN = "torch.distributed.run"


@dataclass(frozen=True)
class Command:
    """A program, which may be started by `torchrun`."""

    words: tuple[str, ...]  # as the user gave them
    program: Program
    torchrun: tuple[str, ...] | None = None  # its options

    def __str__(self) -> str:
        return join_command(self.words)

    def traced(self, sandbox: Sandbox, handover: Handover, flags: list[str]) -> list[Report]:
        """Run it under `graphscope run`, and return a report, or one for each of its ranks."""
        handover.folder.mkdir()
        launcher = [] if self.torchrun is None else ["-m", _TORCHRUN, *self.torchrun]
        run = ["-m", "graphscope", "run", *flags, *handover.flags()]
        program = self.program
        words = [*["-m"] * program.is_module, program.target, *program.arguments]
        process = sandbox.start([sys.executable, *launcher, *run, *words], stdout=sys.__stderr__)
        try:
            status = process.wait()
        except BaseException:
            _kill_with_descendants(process)
            raise
        if not (reports := handover.reports()):
            raise MisuseError(f"{self} left no record: it ended with status {status}")
        return reports


Side: TypeAlias = Command | list[Path]


def side_of(text: str) -> Side:
    """A command, or the saved reports of one run. A job's ranks are `rank*.json`, or a list."""
    if os.path.exists(text):
        words = [text]
    else:
        try:
            words = split_command(text)
        except ValueError as error:
            raise MisuseError(f"cannot read the command {text!r}: {error}") from None
    if words and all(word.lower().endswith(".json") for word in words):
        return [path for word in words for path in _matching(word)]
    return _command(words)


def _matching(pattern: str) -> list[Path]:
    matches = [] if os.path.exists(pattern) else glob.glob(pattern.replace("{rank}", "[0-9]*"))
    return list(map(Path, sorted(matches) or [pattern]))


def _command(words: list[str]) -> Command:
    rest = words[1:] if words and re.fullmatch(r"python[\d.]*", words[0]) else words
    if rest[:2] == ["-m", _TORCHRUN]:
        return _job(words, rest[2:])
    if rest and Path(rest[0]).name in ("torchrun", "torchrun.exe"):
        return _job(words, rest[1:])
    is_module = rest[:1] == ["-m"]
    return Command(tuple(words), program_of(rest[is_module:], is_module))


def _job(words: list[str], arguments: list[str]) -> Command:
    """torchrun's own parser knows where its options end and the program begins."""

    def refuse(reason: str) -> NoReturn:
        raise MisuseError(f"cannot run {join_command(words)}: {reason}")

    parser = importlib.import_module(_TORCHRUN).get_args_parser()
    parser.error = refuse
    options = parser.parse_args(arguments)
    if options.no_python or options.run_path:
        refuse("graphscope cannot trace a job that has --no-python or --run-path")
    if options.nnodes not in ("1", "1:1"):
        refuse(
            "diff starts jobs on this machine only. Trace this one with `graphscope run --values "
            "--json`, and give diff the reports of its ranks"
        )
    program = [options.training_script, *options.training_script_args]
    launcher = tuple(arguments[: len(arguments) - len(program)])
    return Command(tuple(words), program_of(program, options.module), launcher)


def _kill_with_descendants(process: subprocess.Popen[bytes]) -> None:
    """torchrun gives each rank a session of its own, which Ctrl-C does not reach."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(process.pid)
        for each in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                each.kill()
    process.wait()
