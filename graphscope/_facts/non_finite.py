"""Where a NaN or an infinity began, and what came of it."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from graphscope._facts.flow import LeafSet, Op
from graphscope._facts.places import Site


class Stage(enum.Enum):
    """The part of a step in which it first appears."""

    WEIGHT = enum.auto()  # a leaf that the operation used held it
    DATA = enum.auto()  # so did an operand that is off the graph
    FORWARD = enum.auto()  # the operation's result
    BACKWARD = enum.auto()  # the operation's backward
    EDIT = enum.auto()  # the program changed a gradient that was finite


class NonFiniteOrigin(NamedTuple):
    """The first value that is not finite."""

    stage: Stage
    site: Site | None
    op: Op | None
    overflow: bool = False  # in half precision, from a large gradient: a smaller scale cures it


class NonFinite(NamedTuple):
    """One step in which the loss or these leaves' gradients were not finite."""

    step: int
    origin: NonFiniteOrigin | None
    leaves: LeafSet
    root: Op | None
    in_loss: bool
    scale: float | None  # of the GradScaler, if there was one


@dataclass
class NonFiniteFacts:
    """The detector `NonFiniteValues` writes it."""

    kept: NonFinite | None = None  # the first that an update used, or that the program was given
    count: int = 0  # of those
    left: NonFinite | None = None  # still in `.grad`, and nothing has looked at it
    discarded: NonFinite | None = None  # the one that began the longest run below
    run: int = 0  # the most backward passes in a row that gave one, with no update between
