"""The addends of each loss."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from graphscope._facts.flow import LeafSet, Op, union
from graphscope._facts.gaps import Gap
from graphscope._facts.places import Site

TOO_MANY_TERMS = Gap("The losses have too many terms to list: the table has the latest of them.")


class LossKey(NamedTuple):
    """What tells one loss from another, over the steps."""

    backward: Site
    root: Site | None
    leaves: LeafSet  # when it was first seen


TermKey: TypeAlias = tuple[LossKey, Site | None, str]  # with the term's line, and its key in a dict


class Stage(NamedTuple):
    """A value on a term's way into the loss."""

    op: Op | None  # None for a constant that owes nothing to any leaf
    value: float | None  # of a vector, its sum
    weight: float | None  # by which the loss takes each element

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
    stages: tuple[Stage, ...] = ()


@dataclass(eq=False, slots=True)
class LossTerm:
    """One addend, or all those that a loop made on one line."""

    addends: list[Addend]

    @property
    def leaves(self) -> LeafSet:
        return union(each.op.leaves for each in self.addends if each.op)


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
