"""`graphscope diff`: comparing two runs, each a saved report or a program that it runs."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from graphscope._api.diagnosis import read_report
from graphscope._cli.handover import Handover
from graphscope._cli.misuse import MisuseError
from graphscope._cli.outputs import deliver, output_paths, say
from graphscope._cli.sides import Command, Side, side_of
from graphscope._compare.runs import compare
from graphscope._git import direct_reads
from graphscope._git.changes import changes_used
from graphscope._git.revision import Revision, find_revision
from graphscope._git.suspects import Stamper, with_changes
from graphscope._launch.confine import find_obstacle
from graphscope._launch.sandbox import Sandbox, sandbox
from graphscope._patching import collector_paused
from graphscope._report.names import counted
from graphscope._report.report import Report


@collector_paused()
def main(options: Namespace) -> int:
    atexit.register(gc.freeze)  # or Python would take seconds to free two large records as it ends
    # Both are checked now, so that the second is not refused only after the first has run.
    sides = _sides(options)
    paths = output_paths(options, [name for side in sides for name in _inputs(side)])
    try:
        with _runner(sides, options) as runner:
            report = (
                _compare_sides(runner, *sides)
                if options.git is None
                else _compare_with_revision(runner, sides[0], options.git)
            )
    except (ValueError, OSError) as error:
        raise MisuseError(str(error)) from None
    return deliver(report, paths, options)


def _sides(options: Namespace) -> list[Side]:
    if options.git is None and len(options.runs) != 2:
        raise MisuseError(
            "diff takes two runs, or --git REV and one. Put a program and its arguments in quotes."
        )
    if options.git is not None and len(options.runs) != 1:
        raise MisuseError("diff --git takes one program. Put it and its arguments in quotes.")
    return list(map(side_of, options.runs))


def _inputs(side: Side) -> list[str]:
    return side.program.inputs() if isinstance(side, Command) else list(map(str, side))


class _Runner:
    """Runs commands one after another, each from the same files."""

    def __init__(self, box: Sandbox, options: Namespace) -> None:
        self.sandbox = box
        self.options = options

    def run(
        self, command: Command, revision: Revision | None = None, *, is_perturbed: bool = False
    ) -> list[Report]:
        steps, when = self.options.steps, f" as of {revision.name}" if revision else ""
        again = " again, to measure its round-off," if is_perturbed else ""
        say(f"Running {command}{when}{again} for {counted(steps, 'step')}.")
        files = self.sandbox.reset()
        if revision:
            revision.show_in(files)
        flags = ["--values", "--steps", str(steps), *["--eager"] * self.options.eager]
        handover = Handover(self.sandbox.run_folder / "diff", is_perturbed)
        reports = command.traced(self.sandbox, handover, flags)
        return list(map(Stamper(revision).rewrite, reports)) if revision else reports

    def rerun(self, command: Command, revision: Revision | None = None) -> list[Report] | None:
        """The reference with its weights changed by one rounding, if that run leaves a record."""
        try:
            return self.run(command, revision, is_perturbed=True)
        except MisuseError:
            return None


@contextlib.contextmanager
def _runner(sides: Sequence[Side], options: Namespace) -> Iterator[_Runner]:
    folders = [f for side in sides if isinstance(side, Command) for f in side.program.folders()]
    confined = bool(folders) and not options.allow_side_effects
    if confined and (obstacle := find_obstacle(folders)):
        confined = False
        say(
            "What Python writes goes to a scratch folder, but compiled code and other commands "
            f"can still change your files, because they cannot be confined here: {obstacle}."
        )
    with sandbox(confined=confined, network=True) as box:
        yield _Runner(box, options)


def _compare_sides(runner: _Runner, reference: Side, other: Side) -> Report:
    # A saved report is read first, so that a damaged one is refused before anything runs.
    saved = [
        [] if isinstance(s, Command) else list(map(read_report, s)) for s in (reference, other)
    ]
    theirs = runner.run(reference) if isinstance(reference, Command) else saved[0]
    ours = runner.run(other) if isinstance(other, Command) else saved[1]
    rerun = functools.partial(runner.rerun, reference) if isinstance(reference, Command) else None
    report = compare(theirs, ours, rtol=runner.options.rtol, rerun=rerun)
    return replace(report, gaps=(*report.gaps, *_shared_folder(reference, other)))


def _shared_folder(*sides: Side) -> Iterator[str]:
    scripts = [s.program for s in sides if isinstance(s, Command) and not s.program.is_module]
    if len({Path(script.target).resolve().parent for script in scripts}) > 1:
        yield (
            f"The programs lie in two folders, but both ran in {os.getcwd()}. So a relative path, "
            "such as that of a config file, meant the same file for both. To compare two versions "
            "of one repository, use --git."
        )


def _compare_with_revision(runner: _Runner, command: Side, name: str) -> Report:
    if not isinstance(command, Command):
        raise MisuseError("diff --git takes a program, and not a saved report")
    box = runner.sandbox
    revision = find_revision(name, command.program, box.scratch / "revision")
    box.watched = list(map(str, revision.changed))
    with direct_reads.watched(revision.changed) as opened:
        theirs = runner.run(command, revision)
    old_usage = box.usage()
    ours = runner.run(command)
    changes = changes_used(revision, old_usage, box.usage())
    rerun = functools.partial(runner.rerun, command, revision)
    report = compare(theirs, ours, rtol=runner.options.rtol, rerun=rerun)
    return with_changes(report, revision, changes, opened)
