"""One result that the verdict rests on, and the account of one that differs."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from graphscope._compare.tolerance import Outcome
from graphscope._report.finding import Location
from graphscope._report.graph import Node


class Phase(enum.IntEnum):
    """The parts of a step, in the order in which a difference is looked for."""

    WEIGHTS = enum.auto()
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    UPDATE = enum.auto()


@dataclass
class Divergence:
    """What a search has found. `location` and `spans` are in the other run."""

    where: str  # completes "the runs diverge in ..."
    how: str
    fix: str
    location: Location | None = None
    counterpart: Location | None = None  # in the reference
    spans: list[Location | None] = field(default_factory=list)
    node: Node | None = None
    parameters: tuple[str, ...] = ()
    rank: int | None = None  # of the other run
    is_numerical: bool = (
        False  # nothing but a distance speaks for it, so round-off might explain it
    )


@dataclass
class Result:
    """A layer's input or output, an output, a loss, a gradient, or a change to a tensor."""

    phase: Phase
    time: float  # on the scale of the other run's node ids
    name: str  # what a message calls it
    outcome: Outcome
    distance: float
    explain: Callable[[], Divergence]
    cell: tuple[str, str] | None = None  # its row and its column in the table of distances
    # For a layer: its weights, whose gradients show whether a difference in it matters.
    weights: frozenset[str] = frozenset()
    is_reshaped: bool = False  # the layer's batch is padded or laid out otherwise


def labelled(location: Location | None, label: str) -> Location | None:
    return location and replace(location, label=label)
