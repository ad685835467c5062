"""How the recompute of a checkpointed function differed from its forward pass."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import LeafSet, Op, Shape
from graphscope._facts.incidents import Incident
from graphscope._facts.memory import Holder
from graphscope._facts.places import Site


class TensorInfo(NamedTuple):
    """An operand or a result, as one of the two runs had it."""

    shape: Shape
    dtype: str
    requires_grad: bool
    source: Op | None = None  # the operation that made it, if that was recorded


class Departure(enum.Enum):
    """The ways in which an operation can differ between the two runs."""

    OPERAND = enum.auto()  # it read another tensor
    LEFT_OVER = enum.auto()  # it read a tensor that the forward pass had computed and stored
    RESULT = enum.auto()  # its result had another shape or dtype
    DRAW = enum.auto()  # it is random, and its result had other values
    ADDED = enum.auto()  # only the recompute ran it
    SKIPPED = enum.auto()  # only the forward pass ran it


class Difference(NamedTuple):
    """The first operation at which a recompute differs from its forward pass."""

    how: Departure
    name: str
    site: Site | None
    forward: TensorInfo | None = None
    recompute: TensorInfo | None = None
    holder: Holder | None = None  # of a tensor that was left over


@dataclass
class LatestRecompute:
    """The recompute that ran last. `Recomputes` writes it."""

    checkpoint: Site | None = None
    leaves: LeafSet = 0  # that its forward pass read
    difference: Difference | None = None
    raised: bool = False


@dataclass(frozen=True)
class OtherRecompute(Incident):
    """The function that is checkpointed at `site` did not repeat its forward pass."""

    difference: Difference | None = field(compare=False)  # None if only the values differ
    leaves: LeafSet  # that the forward pass read
    error: str = ""  # that backward raised because of it
    backward: Site | None = None
