"""The options of a trace, as keywords and as flags. Nothing heavy is imported: `--help` uses it."""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass, fields
from typing import Any, Literal


@dataclass(frozen=True)
class Options:
    """What `trace()` was asked for. The flags, the magic and the callbacks all end up here."""

    show: bool = True
    svg: str | os.PathLike[str] | None = None
    ignore: tuple[str, ...] = ()
    steps: int | None = None
    threads: bool = True
    probe: bool = False
    eager: bool = False
    every: int | None = None
    values: bool = False
    pdb: bool = False
    memory: bool = False
    keep: tuple[str, ...] = ()
    way_in: Literal["python", "shell", "magic"] = "python"  # advice is spelt for it

    def __post_init__(self) -> None:
        if not all(isinstance(pattern, str) for pattern in self.ignore):
            raise TypeError(
                "ignore= takes kinds of finding and globs of parameter names, as strings"
            )
        if not all(isinstance(name, str) and name for name in self.keep):
            raise TypeError('keep= takes the names of variables and modules, such as ["h", "fc"]')
        for name, count in (("steps", self.steps), ("every", self.every)):
            if count is not None and (type(count) is not int or count < 1):
                raise ValueError(f"{name}= must be a positive whole number or None, not {count!r}")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Give a parser the flags that say what to record."""
    add = parser.add_argument
    add("--steps", type=positive, metavar="N", help="end after N updates")
    add("--ignore", action="append", default=[], metavar="X", help="a kind, or a parameter glob")
    add("--probe", action="store_true", help="test the model's structure with extra backwards")
    add("--eager", action="store_true", help="run torch.compile'd code eagerly, to see inside")
    add("--every", type=positive, metavar="N", help="record only every Nth step in full")
    add("--values", action="store_true", help="summarise each result and its gradient")
    add("--memory", action="store_true", help="measure what is alive at the peak of a step")
    add("--keep", action="append", default=[], metavar="NAME", help="copy this tensor, for t.graph")
    add("--pdb", action="store_true", help="stop in the debugger at the first alarm or loss spike")


def options_of(flags: argparse.Namespace, **instead: Any) -> Options:
    """The options among parsed flags."""
    names = (field.name for field in fields(Options))
    given = {name: getattr(flags, name) for name in names if hasattr(flags, name)}
    return Options(**given | instead)
