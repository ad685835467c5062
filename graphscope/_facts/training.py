"""The things that get trained, the things that train them, and what becomes of `.grad`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import DetachedTerm, LeafSet, Module, Shape
from graphscope._facts.places import Place, Site


@dataclass(eq=False, slots=True)
class Leaf:
    """A parameter, or any other leaf that requires grad.

    When it dies, the next leaf from the same line takes over its record, so that a loop which
    makes one in every step stays flat in memory.
    """

    index: int
    shape: Shape
    is_parameter: bool
    name: str = ""  # the attribute of `module`, or else the variable
    module: Module | None = None
    in_plain_container: bool = False  # `module` holds it where torch does not look
    named_in: Place | None = None
    defined: Site | None = None
    made: int = -1  # when, if inside the trace
    made_in_forward: bool = False
    reuse_count: int = 0
    copy_of: int | None = None
    replaces: int | None = None
    rewraps: bool = False  # made from a computed value
    first_step: int = 1  # in which it existed
    frozen_at: Site | None = None
    frozen_in: int = 0  # the first step that found it frozen, or 0 if that was not seen
    cast_at: Site | None = None  # to another dtype
    zeroed_at: Site | None = None
    thawed: tuple[int, Site | None] | None = None  # when, and where if that was seen
    initialised: int = -1  # when it was last overwritten, or drawn afresh
    overwritten: int = -1  # when its whole value was last replaced

    backwards: int = 0  # that gave it a gradient
    steps: int = 0  # in which it got one
    last_step: int = 0
    first_gradient_in: int = 0  # the step
    is_applied: bool = False  # an optimizer has been stepping it, so it is measured there
    waiting: int = 0  # gradients that have arrived since its last update
    most_waiting: int = 0  # at any update

    bit: LeafSet = field(init=False)

    def __post_init__(self) -> None:
        self.bit = 1 << self.index

    def got_gradient_in(self, step: int) -> None:
        if step > self.last_step:
            self.steps += 1
            self.first_gradient_in, self.last_step = self.first_gradient_in or step, step


@dataclass(eq=False, slots=True)
class Optimizer:
    """An optimizer, or all those that one line built over the same leaves."""

    class_name: str
    held: LeafSet
    created: Site | None = None
    made: int = -1
    active: bool = False  # the block built, cleared, stepped or watched it
    cleared: bool = False
    stepped_at: Site | None = None
    steps: int = 0
    last_step: int = -1  # its time
    name: str = ""  # of its variable
    named_in: Place | None = None
    is_torchs: bool = True  # its class is
    twice: LeafSet = 0  # listed more than once


@dataclass
class StepFacts:
    """What each optimizer's steps had to work with. The detector `Steps` writes it."""

    empty: Counter[Optimizer] = field(default_factory=Counter)  # with no fresh gradient to apply
    with_closure: LeafSet = 0  # a step of theirs has run several backward passes itself
    early: set[Optimizer] = field(default_factory=set)  # before any backward reached what it holds
    # What the backward before an empty step had filled, if that was none of its own.
    beside: dict[Optimizer, LeafSet] = field(default_factory=dict)
    # Times that a rebuilt one threw its predecessor's state away.
    fresh_starts: Counter[Optimizer] = field(default_factory=Counter)
    # Updates in a row after which the leaves were built again, and never used.
    discarded: dict[Site | None, Tally] = field(default_factory=dict)


# What became of the gradients in `.grad`: read, applied, clipped or cleared.


class AccumulationOutcome(NamedTuple):
    """What became of an `Accumulation`. Equal ones are counted."""

    backward: Site | None
    filled: LeafSet
    used: LeafSet
    gone: LeafSet
    held: LeafSet  # by any optimizer in sight, at that time
    cleared_at: Site | None
    terms: frozenset[DetachedTerm]
    hooked: bool


@dataclass(eq=False, slots=True)
class Accumulation:
    """The gradients that one backward, or a run of them from one line, left in `.grad`."""

    backward: Site | None
    filled: LeafSet
    terms: frozenset[DetachedTerm] = frozenset()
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

    def outcome(self, held: LeafSet) -> AccumulationOutcome:
        return AccumulationOutcome(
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
    # By the line that clears: the updates in a row, up to the latest, that it cost a whole pass.
    wiped_in_a_row: Counter[Site] = field(default_factory=Counter)
    open: list[Accumulation] = field(default_factory=list)
    closed: Counter[AccumulationOutcome] = field(default_factory=Counter)

    def outcomes(self) -> Counter[AccumulationOutcome]:
        """Everything so far, as if the program ended here."""
        outcomes = self.closed.copy()
        for each in self.open:
            outcomes[each.outcome(self.held)] += each.count
        return outcomes
