"""`graphscope diff`: comparing two runs, each a saved report or a program that it runs."""

from __future__ import annotations

import contextlib
from argparse import Namespace
from pathlib import Path

from graphscope._api.diagnosis import read_report
from graphscope._cli.handover import Handover
from graphscope._cli.misuse import MisuseError
from graphscope._cli.outputs import deliver, output_paths, say
from graphscope._cli.show import merged
from graphscope._cli.sides import Command, side_of
from graphscope._compare.runs import compare
from graphscope._launch.confine import find_obstacle
from graphscope._launch.sandbox import Sandbox, sandbox
from graphscope._report.names import counted, printable
from graphscope._report.report import Report


def main(options: Namespace) -> int:
    # Both are checked now, so that the second is not refused only after the first has run.
    sides = [side_of(options.reference), side_of(options.other)]
    commands = [side for side in sides if isinstance(side, Command)]
    paths = output_paths(options, [name for side in sides for name in _inputs(side)])
    try:
        runs = {n: list(map(read_report, s)) for n, s in enumerate(sides) if isinstance(s, list)}
        with _sandbox_for(commands, options) if commands else contextlib.nullcontext() as box:
            for number, side in enumerate(sides):
                if box and isinstance(side, Command):
                    runs[number] = _traced(side, box, options)
        report = compare(merged(runs[0]), merged(runs[1]))
    except (ValueError, OSError) as error:
        raise MisuseError(printable(str(error))) from None
    return deliver(report, paths, options)


def _inputs(side: Command | list[Path]) -> list[str]:
    return side.program.inputs() if isinstance(side, Command) else list(map(str, side))


def _sandbox_for(
    commands: list[Command], options: Namespace
) -> contextlib.AbstractContextManager[Sandbox]:
    confined = not options.allow_side_effects
    folders = [folder for command in commands for folder in command.program.folders()]
    if confined and (obstacle := find_obstacle(folders)):
        confined = False
        say(
            "What Python writes goes to a scratch folder, but compiled code and other commands "
            f"can still change your files, because they cannot be confined here: {obstacle}."
        )
    return sandbox(confined=confined, network=True)


def _traced(command: Command, box: Sandbox, options: Namespace) -> list[Report]:
    say(f"Running {command} for {counted(options.steps, 'step')}.")
    box.reset()
    flags = ["--values", "--steps", str(options.steps), *["--eager"] * options.eager]
    return command.traced(box, Handover(box.run_folder / "handover"), flags)
