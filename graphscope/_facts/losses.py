"""What the loss functions were handed, and the addends of each loss."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from graphscope._facts.flow import LeafSet, Module, Op, Shape, union
from graphscope._facts.gaps import Gap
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
    # Shapes that `broadcast_tensors` has crossed, as it does inside a distribution.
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
    """`binary_cross_entropy` was given values outside 0 to 1, which ends the program."""

    source: Op | None = field(compare=False)


def are_crossed(first: Shape, second: Shape) -> bool:
    """Whether they would match but for an axis of size 1, for want of which they multiply."""
    sizes = [[size for size in shape if size != 1] for shape in (first, second)]
    if len(first) == len(second) or sizes[0] != sizes[1] or not sizes[0] or 0 in sizes[0]:
        return False
    short, long = sorted((tuple(first), tuple(second)), key=len)
    return long != (1,) * (len(long) - len(short)) + short


@dataclass
class LostTurns:
    """A line made a loss in several turns of a loop, and some of those were not differentiated."""

    first: Op  # of those
    lost: int
    turns: int
    steps: int = 0  # in a row, of those that were examined
    # Whether the program read their values, and may have chosen by those in every step.
    takes_smallest: bool = True
    takes_largest: bool = True


@dataclass
class TurnFacts:
    """By the loss's line, for as long as it lasts. The detector `Turns` writes it."""

    lost: dict[Site, LostTurns] = field(default_factory=dict)


# The addends of each loss.

TOO_MANY_TERMS = Gap("The losses have too many terms to list: the table has the latest of them.")


class LossKey(NamedTuple):
    """What tells one loss from another, over the steps."""

    backward: Site
    root: Site | None
    leaves: LeafSet  # when it was first seen


TermKey: TypeAlias = tuple[LossKey, Site | None, str]  # with the term's line, and its key in a dict


class TermValue(NamedTuple):
    """A value on a term's way into the loss."""

    op: Op | None  # None for a constant that owes nothing to any leaf
    value: float | None  # of a vector, its sum
    weight: float | None  # by which the loss takes each element, without a scaler's factor

    @property
    def size(self) -> int:
        return math.prod(self.op.shape or ()) or 1 if self.op else 1


@dataclass(eq=False, slots=True)
class Addend:
    """One operand of a sum in a loss, or the whole of a loss that has no sum."""

    op: Op | None  # as the sum took it, its own weights included
    origin: Op | None  # what those weights were applied to
    added_by: Op | None = None
    position: int = 0  # among the tensors and numbers that the sum's line added
    is_alone: bool = True  # that line added only once
    beside_number: Op | None = None  # the sum's tensor, where its other operand was a number
    samples: int = 1  # over which a vector was summed: its weights count them
    key: str = ""  # in the dict that it was taken from
    # From `op` down to `origin`. Empty until the numbers have been read.
    stages: tuple[TermValue, ...] = ()


@dataclass(eq=False, slots=True)
class LossTerm:
    """One addend, or all those that a loop made on one line."""

    addends: list[Addend]
    key: tuple[TermKey, int]  # with its position among its line's terms; the same in every step
    step: int
    passes: int = 1  # of its update so far, under gradient accumulation
    earlier: float | None = 0.0  # the sum of its values in the earlier ones of those

    @property
    def leaves(self) -> LeafSet:
        return union(each.op.leaves for each in self.addends if each.op)

    @property
    def value(self) -> float | None:
        """Its share of the loss of this backward pass."""
        total = 0.0
        for addend in self.addends:
            _, value, weight = addend.stages[0] if addend.stages else (None, None, None)
            if value is None or weight is None:
                return None
            total += value * weight
        return total

    @property
    def total(self) -> float | None:
        """Its share of the loss of its update."""
        value = self.value
        return None if value is None or self.earlier is None else self.earlier + value


@dataclass
class EqualSides:
    """The two sides of this difference have been equal in every examined pass since a step."""

    op: Op
    since: int
    passes: int = 1


@dataclass
class CancellingFacts:
    """By the line of the difference. The detector `CancellingSides` writes it."""

    equal: dict[Site | None, EqualSides] = field(default_factory=dict)


@dataclass
class TermFacts:
    """The detector `Terms` writes it, before each backward."""

    latest: list[LossTerm] = field(default_factory=list)  # of the last loss
    # The last that each line made for each loss, in the order in which they were first met.
    by_line: dict[TermKey, list[LossTerm]] = field(default_factory=dict)
    # By the same keys: the passes in which it was 0 before any weight, or -1 once it was not.
    zeros: dict[TermKey, int] = field(default_factory=dict)
    learn_from_data: LeafSet = 0  # reached by a term that depends on a batch
    penalised: LeafSet = 0  # reached by one that does not
    # The leaves that only such terms have reached since a step, by that step and its start time.
    without_data: dict[tuple[int, int], LeafSet] = field(default_factory=dict)
    came_back: LeafSet = 0  # were among those, and then got a gradient from the data
