"""The things that get trained, and the things that train them."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from graphscope._facts.flow import LeafSet, Module, Shape
from graphscope._facts.gradients import Tally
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
    frozen_at: Site | None = None
    cast_at: Site | None = None  # to another dtype
    zeroed_at: Site | None = None
    thawed: tuple[int, Site] | None = None
    initialised: int = -1  # when it was last overwritten, or drawn afresh
    overwritten: int = -1  # when its whole value was last replaced

    backwards: int = 0  # that gave it a gradient
    steps: int = 0  # in which it got one
    last_step: int = 0
    is_applied: bool = False  # an optimizer has been stepping it, so it is measured there
    waiting: int = 0  # gradients that have arrived since its last update
    most_waiting: int = 0  # at any update

    bit: LeafSet = field(init=False)

    def __post_init__(self) -> None:
        self.bit = 1 << self.index

    def got_gradient_in(self, step: int) -> None:
        self.steps += self.last_step != step
        self.last_step = step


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
    early: set[Optimizer] = field(default_factory=set)  # before any backward reached what it holds
    # What the backward before an empty step had filled, if that was none of its own.
    beside: dict[Optimizer, LeafSet] = field(default_factory=dict)
    # Times that a rebuilt one threw its predecessor's state away.
    fresh_starts: Counter[Optimizer] = field(default_factory=Counter)
    # Updates in a row after which the leaves were built again, and never used.
    discarded: dict[Site | None, Tally] = field(default_factory=dict)
