"""The `graphscope` command. Imports wait until a command needs them, so `--help` is instant."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import math
import os
import re
import sys
from collections.abc import Sequence

from graphscope._api.options import add_flags, positive
from graphscope._cli.misuse import MISUSE, MisuseError
from graphscope._launch.early_variables import set_early_variables
from graphscope._report.names import printable

TABLES = ("parameters", "history", "layers", "terms", "memory", "peak", "distances", "graph")


def _tolerance(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _add_program(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    command.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="script.py args...",
        help="the program and its own arguments",
    )


def _add_outputs(command: argparse.ArgumentParser) -> None:
    command.add_argument("--svg", metavar="F", help="write the picture (.svg, .png, .pdf or .dot)")
    command.add_argument("--html", metavar="F", help="write a self-contained page")
    command.add_argument("--json", metavar="F", help="save the report")
    command.add_argument("--sarif", metavar="F", help="write the findings as SARIF 2.1.0")
    command.add_argument("--view", choices=("focus", "full"), default="focus", help="what to draw")
    command.add_argument("--notes", action="store_true", help="list the notes too")
    command.add_argument(
        "--table",
        action="append",
        default=[],
        choices=TABLES,
        metavar="NAME",
        help=f"also print a table: {', '.join(TABLES)}",
    )
    command.add_argument(
        "--why", action="append", default=[], metavar="NAME", help="how the gradient reached NAME"
    )


def _add_side_effects(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--allow-side-effects",
        action="store_true",
        help="do not confine the runs; use it on a copy of your files",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="graphscope", description="Name the line that broke a PyTorch gradient."
    )
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="trace a program",
        usage="%(prog)s [options] (script.py | -m module) [args...]",
        epilog="Exit status: the program's own if it failed, else 1 for an error or a warning, "
        "3 if the run was inconclusive, else 0; 2 for misuse. "
        "{rank} in an output path is filled in.",
    )
    add_flags(run)
    run.add_argument("--until-error", action="store_true", help="end at the first error")
    # `diff` runs each program so: seeded, and with its reports left in this folder.
    run.add_argument("--for-diff", help=argparse.SUPPRESS)
    run.add_argument("--perturbed", action="store_true", help=argparse.SUPPRESS)
    _add_outputs(run)
    _add_program(run)

    show = commands.add_parser(
        "show", help="show or draw saved reports, merging those of several ranks"
    )
    show.add_argument("reports", nargs="+", metavar="REPORT")
    _add_outputs(show)

    diff = commands.add_parser(
        "diff",
        help="name the line at which two runs diverge",
        usage="%(prog)s [options] (REFERENCE | --git REV) OTHER",
        epilog='Each run is a report that has values (.json), a program such as "train.py '
        '--compile", or a torchrun command. The runs leave your files as they were. Exit status: '
        "0 if they agree, 1 if they diverge, 3 if inconclusive; 2 for misuse.",
    )
    diff.add_argument(
        "runs",
        nargs="+",
        metavar="REFERENCE OTHER",
        help="the run that is right, and the run in which to find the line",
    )
    diff.add_argument(
        "--git", metavar="REV", help="the reference is OTHER, with the tracked files as at REV"
    )
    diff.add_argument("--steps", type=positive, default=5, metavar="N", help="updates to run (5)")
    diff.add_argument("--eager", action="store_true", help="run torch.compile'd code eagerly")
    diff.add_argument(
        "--rtol", type=_tolerance, metavar="R", help="relative tolerance (by default, by precision)"
    )
    _add_side_effects(diff)
    _add_outputs(diff)

    explain = commands.add_parser("explain", help="print the page on a kind of finding")
    explain.add_argument("kind", nargs="?", metavar="KIND", help="without it, list the kinds")

    fix = commands.add_parser(
        "fix",
        help="try edits by running the program, and print those that work",
        usage="%(prog)s [options] (script.py | -m module) [args...]",
        epilog="The trial runs cannot change your files or use the network. Exit status: 0 if "
        "the diff leaves a clean run, 1 if a finding is left, 3 if inconclusive; 2 for misuse.",
    )
    fix.add_argument("--write", action="store_true", help="apply the edits to your files")
    fix.add_argument(
        "--steps", type=positive, default=10, metavar="N", help="optimizer steps in each run (10)"
    )
    fix.add_argument(
        "--timeout", type=positive, default=300, metavar="S", help="seconds for each run (300)"
    )
    _add_side_effects(fix)
    _add_program(fix)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if options.command == "diff":  # its options may stand between the two runs
        options.runs += [word for word in rest if not re.fullmatch(r"-\S*", word)]
        rest = [word for word in rest if word not in options.runs]
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    options.words = list(sys.argv[1:] if arguments is None else arguments)
    if options.command in ("run", "fix") and options.program and not options.is_module:
        set_early_variables(options.program[0])
    command = importlib.import_module(f"{__package__}.{options.command}")
    try:
        status: int = command.main(options)
    except MisuseError as error:
        print(printable(f"graphscope: {error}"), file=sys.stderr)
        return MISUSE
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
