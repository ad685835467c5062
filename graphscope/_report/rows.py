"""The rows of a report's four tables."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from graphscope._facts.stats import Stats
from graphscope._report.finding import Location

# Pairs of a step, counted from 1, and a value. A long run keeps an even sample, and the last.
History: TypeAlias = tuple[tuple[int, float], ...]

FROZEN = "frozen"


@dataclass(frozen=True)
class ParameterRow:
    """One parameter. `reason` says why it got no gradient, and is None if it got one."""

    name: str
    shape: tuple[int, ...]
    steps: int  # in which it got a gradient
    norm: float | None  # of the last gradient, as the update used it
    reason: str | None
    update: float | None = None  # the size of its last step, over its own
    history: History = ()  # of the norm
    lr: float | None = None  # the learning rate that its last update used
    step: int | None = None  # that `norm`, `update` and `lr` are of
    optimizer: str = ""


@dataclass(frozen=True)
class LayerRow:
    """One module, with all the parameters and operations inside it."""

    name: str
    norm: float | None
    update: float | None
    saved: int  # bytes kept for backward
    output: Stats | None = None  # under values=True


@dataclass(frozen=True)
class TermRow:
    """One addend of a loss."""

    name: str
    location: Location | None
    value: float | None
    trains: tuple[str, ...]  # the parameters to which its gradient is applied
    norm: float | None = None  # of its own gradient, under probe=True
    loss: str = ""  # the name of the loss that it is a term of


@dataclass(frozen=True)
class MemoryRow:
    """What one line keeps for backward. A storage counts once, and parameters do not count."""

    location: Location | None
    module: str
    bytes: int


@dataclass(frozen=True)
class LossCurve:
    """One loss over the steps, summed over the backward passes of each update."""

    name: str
    history: History
    trains: tuple[str, ...] = ()
