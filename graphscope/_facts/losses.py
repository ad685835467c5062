"""What the loss functions were handed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import Module, Op, Shape
from graphscope._facts.incidents import Incident
from graphscope._facts.places import Site


class InputRange(NamedTuple):
    """The range of a tensor, and the sums over the classes of its first sample."""

    low: float
    high: float
    total: float
    total_of_exps: float


@dataclass(eq=False, slots=True)
class LossCall:
    """What one loss function was given, the last time that it was measured."""

    times: int = 0
    input: InputRange | None = None
    target: InputRange | None = None  # of `kl_div` alone
    log_target: bool = False


@dataclass(slots=True)
class IgnoredTargets:
    """How often one line's class indices were all `ignore_index`, before any was not."""

    op: Op
    index: int
    times: int = 0
    ended: bool = False


class TargetRows(NamedTuple):
    """The shares of a soft target's rows that sum to 1, to 0, and to something between."""

    op: Op
    made: Op | None
    whole: float
    empty: float
    short: float


@dataclass
class LossFacts:
    """The detector `LossInputs` writes it."""

    # By the call's site, and that of the operation that made its input.
    calls: dict[tuple[Site | None, Site | None], LossCall] = field(default_factory=dict)
    # Shapes that were crossed off the graph, or by a distribution's `broadcast_tensors`.
    crossed: dict[Site, tuple[Shape, Shape]] = field(default_factory=dict)


@dataclass
class TargetFacts:
    """By the loss's line. The detector `Targets` writes it."""

    ignored: dict[Site | None, IgnoredTargets] = field(default_factory=dict)
    rows: dict[Site | None, TargetRows] = field(default_factory=dict)  # where some do not sum to 1


@dataclass
class ColumnFacts:
    """By a linear layer's line and module. The detector `Columns` writes it."""

    taken: dict[tuple[Site | None, Module | None], set[range]] = field(default_factory=dict)


@dataclass(frozen=True)
class NotProbabilities(Incident):
    """`binary_cross_entropy` ended the program, as its input was outside 0 to 1."""

    source: Op | None = field(compare=False)


def are_crossed(first: Shape, second: Shape) -> bool:
    """Whether they would match but for an axis of size 1, for want of which they multiply."""
    sizes = [[size for size in shape if size != 1] for shape in (first, second)]
    if len(first) == len(second) or sizes[0] != sizes[1] or not sizes[0] or 0 in sizes[0]:
        return False
    short, long = sorted((tuple(first), tuple(second)), key=len)
    return long != (1,) * (len(long) - len(short)) + short
