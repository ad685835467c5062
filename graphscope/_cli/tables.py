"""`--table` and `--why`, for `run` and `show`. `--help` uses it, so it imports nothing heavy."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from graphscope._api.diagnosis import Diagnosis

TABLES = ("parameters", "history", "layers", "terms", "memory", "peak", "distances", "graph")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    tables, name = f"also print a table: {', '.join(TABLES)}", "NAME"
    add("--table", action="append", default=[], choices=TABLES, metavar=name, help=tables)
    add("--why", action="append", default=[], metavar=name, help="how the gradient reached NAME")


def show(diagnosis: Diagnosis, flags: argparse.Namespace) -> bool:
    """Print what the flags ask for, and return whether every name of `--why` was known."""
    from graphscope._render import streams

    known = True
    for table in flags.table:
        streams.write(f"\n{getattr(diagnosis, table)}\n")
    for name in flags.why:
        try:
            streams.write(f"\n{diagnosis.why(name)}\n")
        except ValueError as error:
            streams.write(f"graphscope: --why: {error}\n", errors=True)
            known = False
    return known
