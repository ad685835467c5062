"""`graphscope diff`: two reports, or two programs, which it runs."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from graphscope._api.diagnosis import read_report
from graphscope._cli.misuse import MisuseError
from graphscope._cli.outputs import deliver, output_paths, say
from graphscope._cli.program import program_of
from graphscope._compare.runs import compare
from graphscope._report.names import counted, printable
from graphscope._report.report import Report


def main(options: Namespace) -> int:
    runs = [options.reference, options.other]
    commands = [_command(run) for run in runs]
    paths = output_paths(options, [word for command in commands for word in command])
    try:
        reports = [
            read_report(run) if _is_report(run) else _traced(command, options)
            for run, command in zip(runs, commands, strict=True)
        ]
        report = compare(*reports)
    except (ValueError, OSError) as error:
        raise MisuseError(printable(str(error))) from None
    return deliver(report, paths, options)


def _is_report(run: str) -> bool:
    return run.lower().endswith(".json") and (os.path.exists(run) or " " not in run)


def _command(run: str) -> list[str]:
    """Checked now, so that the second is not refused only after the first has run."""
    if _is_report(run):
        return [run]
    try:
        words = [run] if os.path.exists(run) else shlex.split(run, posix=os.name != "nt")
    except ValueError as error:
        raise MisuseError(printable(f"cannot read the command {run!r}: {error}")) from None
    is_module = words[:1] == ["-m"]
    program_of(Namespace(command="diff", program=words[is_module:], is_module=is_module))
    return words


def _traced(command: list[str], options: Namespace) -> Report:
    """In a process of its own, whose output goes to standard error."""
    say(f"Running {shlex.join(command)} for {counted(options.steps, 'step')}.")
    with tempfile.TemporaryDirectory(prefix="graphscope-") as folder:
        file = Path(folder, "report.json")
        flags = ["--values", "--steps", str(options.steps), "--for-diff", str(file)]
        run = [sys.executable, "-m", "graphscope", "run", *flags, *["--eager"] * options.eager]
        status = subprocess.call([*run, *command], stdout=sys.__stderr__)
        if not file.exists():
            raise MisuseError(
                f"{shlex.join(command)} left no record: it ended with status {status}"
            )
        return read_report(file)
