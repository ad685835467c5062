"""What `probe=True` measured, and the operations that it tells apart."""

from __future__ import annotations

import enum
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import Op, Shape
from graphscope._facts.gaps import Gap
from graphscope._facts.incidents import Incident
from graphscope._facts.places import Place, Site


@dataclass(frozen=True)
class Mixing(Incident):
    """Behind the operation at `site`, one sample's gradient is in other samples' rows."""

    name: str
    op: Op = field(compare=False)
    operand: Shape = field(compare=False)
    samples: int = field(compare=False)
    is_batch: bool = field(compare=False)  # a DataLoader, or shifted targets, show the axis
    loss: Op = field(compare=False)
    precedes_layer: bool = field(default=False, compare=False)  # so it is no part of the loss
    is_context: bool = field(default=False, compare=False)  # all that a second input is for
    is_pairwise: bool = field(default=False, compare=False)  # it acts on samples by samples
    standardises: bool = field(default=False, compare=False)  # as a BatchNorm does
    keeps_statistics: bool = field(default=False, compare=False)  # its module has running ones
    batch_first: bool | None = field(default=None, compare=False)  # of a sequence layer
    others: tuple[Site | None, ...] = field(default=(), compare=False)  # reshapes like this one


@dataclass
class BatchSizes:
    """How many rows each probed step had, where they mixed. The detector `Structure` writes it."""

    at: defaultdict[Site | None, list[int]] = field(default_factory=lambda: defaultdict(list))


@dataclass(frozen=True)
class FutureLeak(Incident):
    """Through the operation at `site`, an output depends on the input that is its own target."""

    name: str
    op: Op = field(compare=False)
    position: int = field(compare=False)  # the last input that this output may depend on
    furthest: int = field(compare=False)  # and the last that it does
    everywhere: bool = field(compare=False)  # at each position that was tried
    encoded: bool = field(compare=False)  # by way of an encoder's summary of the whole sequence
    masks: tuple[Site, ...] = field(compare=False)  # where triangles were made, if it attends
    masked_at: Site | None = field(compare=False)


@dataclass(frozen=True)
class SkippedToken(Incident):
    """The loss at `site` scores an output against the input two past the last that it has seen."""

    loss: Op = field(compare=False)
    position: int = field(compare=False)


class Collapse(NamedTuple):
    """In one step, all samples had the same output, and had become equal at `op`."""

    op: Op
    samples: int
    updates: int  # before it
    by_zeros: bool  # a parameter of that operation held nothing else


@dataclass
class Collapses:
    """By the line of each loss. The detector `Structure` writes it."""

    seen: dict[Site | None, list[Collapse]] = field(default_factory=dict)
    ended: set[Site | None] = field(default_factory=set)  # the outputs came to differ


class Slope(NamedTuple):
    """A custom backward's answer for one input, against finite differences of its forward."""

    argument: str
    error: float = 0.0  # relative
    factor: float | None = None  # the one by which it is off, if that is all
    ignores_upstream: bool = False
    passes_upstream: bool = False  # it returns the incoming gradient as it came
    is_linear: bool = True  # in the incoming gradient
    error_where_sloped: float = 0.0  # without the outputs on which the forward is flat
    error_for_ones: float = 0.0  # as the incoming gradient


class Forward(enum.Flag):
    """What a custom forward does that is a reason for a backward of another kind."""

    IDENTITY = enum.auto()
    DISCRETE = enum.auto()  # it rounds, or is flat in one of its inputs
    ITERATES = enum.auto()  # as a solver does, whose result is approximate
    SCALAR = enum.auto()  # it returns a loss


@dataclass(frozen=True)
class TestedFunction(Incident):
    """The Function that is applied at `site` was compared with finite differences."""

    name: str
    backward: Place
    op: Op = field(compare=False)
    slopes: tuple[Slope, ...] = field(compare=False)
    forward: Forward = field(compare=False)
    numbers: tuple[float, ...] = field(compare=False)  # arguments that its forward does not use


@dataclass(frozen=True)
class WeightedLoss(Incident):
    """The scalar result of the Function whose backward is at `site` got a gradient other than 1."""


@dataclass
class TermGradient:
    """The gradient of one term over all parameters, in the last backward pass that was probed."""

    step: int
    norm: float
    cosine: float | None  # with the gradient of the loss's other terms, where they share parameters
    # The term's value in each of the latest passes in which that was not 0, and its gradient was.
    idle_values: list[float] = field(default_factory=list)


@dataclass
class TermGradients:
    """By `LossTerm.key`. The detector `TermNorms` writes it."""

    of: dict[object, TermGradient] = field(default_factory=dict)


def unprobed(what: str, why: str) -> Gap:
    return Gap(f"probe=True did not test {what}: {why}.")
