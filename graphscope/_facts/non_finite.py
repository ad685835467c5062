"""Where a NaN or an infinity began, and what came of it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.chain import Excursion
from graphscope._facts.flow import LeafSet, Op
from graphscope._facts.places import Site


class OriginKind(enum.Enum):
    """The part of a step in which it first appears."""

    WEIGHT = enum.auto()  # a leaf that the operation used held it
    DATA = enum.auto()  # so did an operand that is off the graph
    FORWARD = enum.auto()  # the operation's result
    BACKWARD = enum.auto()  # the operation's backward
    EDIT = enum.auto()  # the program changed a gradient that was finite


class NonFiniteOrigin(NamedTuple):
    """The first value that is not finite."""

    stage: OriginKind
    site: Site | None
    op: Op | None
    level: int = 0  # 1 for an infinity and 2 for NaN, if this very value was measured
    source: Op | None = None  # that made the data
    overflow: bool = False  # in half precision, from a large gradient: a smaller scale cures it


class NonFinite(NamedTuple):
    """One step in which the loss or these leaves' gradients were not finite."""

    step: int
    origin: NonFiniteOrigin | None
    leaves: LeafSet
    root: Op | None
    in_loss: bool
    scale: float | None  # of the GradScaler, if there was one
    is_nan: bool = True  # and not an infinity
    crashed: bool = False  # it made torch raise before any backward


@dataclass(slots=True)
class Outlier:
    """An operand that is off the graph, such as a batch, has left its first range."""

    step: int
    until: int  # the last step in which it was out
    source: Op | None  # that made it
    user: Op
    worst: float
    index: tuple[int, ...] | None  # of that element, unless it is on a device
    usual: tuple[float, float]


@dataclass(slots=True)
class Spike:
    """The loss, or else the gradients' joint norm, has left the range that it had at first."""

    start: Excursion
    until: int
    of_loss: bool
    grown: tuple[Op, float] | None = None  # the first module's result that had too, by this factor


@dataclass
class NonFiniteFacts:
    """The detector `NonFiniteValues` writes it."""

    kept: NonFinite | None = None  # the first that an update used, or that the program was given
    count: int = 0  # of those
    left: NonFinite | None = None  # still in `.grad`, and nothing has looked at it
    discarded: NonFinite | None = None  # the one that began the longest run below
    run: int = 0  # the most passes in a row that gave one, with no update between
    outliers: list[Outlier] = field(default_factory=list)  # the latest few
    spikes: list[Spike] = field(default_factory=list)
