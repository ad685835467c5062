"""What became of the gradients in `.grad`: read, applied, clipped or cleared."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import LeafSet, Term
from graphscope._facts.places import Site


class Outcome(NamedTuple):
    """What became of an `Accumulation`. Equal ones are counted."""

    backward: Site | None
    filled: LeafSet
    used: LeafSet
    gone: LeafSet
    held: LeafSet  # by any optimizer in sight, at that time
    cleared_at: Site | None
    terms: frozenset[Term]
    hooked: bool


@dataclass(eq=False, slots=True)
class Accumulation:
    """The gradients that one backward, or a run of them from one line, left in `.grad`."""

    backward: Site | None
    filled: LeafSet
    terms: frozenset[Term] = frozenset()
    loss: tuple[Site | None, LeafSet] = (None, 0)  # its line, and its reach
    hooked: bool = False  # a hook of the program's saw gradients of it
    count: int = 1
    applied: LeafSet = 0
    gone: LeafSet = 0  # cleared since
    used: LeafSet = 0  # read or applied before that
    cleared_at: Site | None = None

    @property
    def remaining(self) -> LeafSet:
        return self.filled & ~self.gone

    def outcome(self, held: LeafSet) -> Outcome:
        return Outcome(
            self.backward,
            self.filled,
            self.used,
            self.gone,
            held,
            self.cleared_at,
            self.terms,
            self.hooked,
        )


class Use(NamedTuple):
    """An update or a clip at `site`, of the gradients that the backward at `backward` left."""

    site: Site
    backward: Site | None


@dataclass
class Tally:
    """How often something happened, and to which leaves."""

    count: int = 0
    leaves: LeafSet = 0
    in_a_row: int = 0  # of the recorded updates of those leaves, up to the latest

    def add(self, mask: LeafSet, count: int = 1) -> None:
        self.count += count
        self.leaves |= mask


@dataclass
class Clip:
    """All the clipping that one line did."""

    leaves: LeafSet = 0
    effective: bool = False
    after_step: bool = False
    given_nothing: int = 0  # updates in a row, up to the latest, before which it had no parameter
    turn: int = -1  # the last update before which it ran


@dataclass
class GradFacts:
    """Totals, which stay small over a long run. `GradState` writes them."""

    held: LeafSet = 0  # by any optimizer in sight
    ever_filled: LeafSet = 0
    ever_read: LeafSet = 0
    ever_assigned: LeafSet = 0
    ever_zeroed: LeafSet = 0  # cleared, and not to None
    ever_stepped: LeafSet = 0
    unrecorded: LeafSet = 0  # applied in a step that was not recorded in full
    last_backward: Site | None = None
    clips: dict[Site, Clip] = field(default_factory=dict)
    hooks: dict[int, Site] = field(default_factory=dict)  # the program's last, on each leaf
    applied_again: dict[Use, Tally] = field(default_factory=dict)  # on top of applied ones
    applied_scaled: dict[Use, Tally] = field(default_factory=dict)  # with a scaler's factor
    clipped_scaled: dict[Use, Tally] = field(default_factory=dict)
    # With those of another loss still in them, which another optimizer had already stepped for.
    applied_with_leftovers: dict[Use, Tally] = field(default_factory=dict)
    open: list[Accumulation] = field(default_factory=list)
    closed: Counter[Outcome] = field(default_factory=Counter)

    def outcomes(self) -> Counter[Outcome]:
        """Everything so far, as if the program ended here."""
        outcomes = self.closed.copy()
        for each in self.open:
            outcomes[each.outcome(self.held)] += each.count
        return outcomes
