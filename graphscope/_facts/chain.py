"""The chain from the loss to the weights, link by link, for each leaf and over time."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from graphscope._facts.flow import LeafSet, Op
from graphscope._facts.graph import Dag
from graphscope._facts.places import Place, Site
from graphscope._facts.training import Optimizer


@dataclass(slots=True)
class Streak:
    """The unbroken run of updates, up to the latest, in which one leaf showed one symptom."""

    length: int = 0
    since: int = 0  # the first step of it
    last_healthy: int = -1  # the time of the last update before it
    healthy_updates: int = 0
    longest: int = 0  # of the earlier streaks that came between healthy updates

    def note(self, broken: bool, step: int, time: int) -> None:
        if broken:
            self.since = self.since if self.length else step
            self.length += 1
            return
        if self.healthy_updates and self.length > self.longest:
            self.longest = self.length
        self.length, self.last_healthy = 0, time
        self.healthy_updates += 1

    def copy(self) -> Streak:
        return replace(self)


class Range:
    """Tells when a magnitude leaves the range of its first few values, and whether it came back."""

    __slots__ = ("_count", "_last", "left", "usual")

    FIRST = 3  # values that set the range
    FAR = 10  # times the largest of those
    JUMP = 100  # times the value before

    def __init__(self) -> None:
        self.usual = 0.0
        self.left: Excursion | None = None  # the one that is under way
        self._count = 0
        self._last = 0.0

    def include(self, value: float) -> None:
        """Take this value as usual, however far it is from those before it."""
        if math.isfinite(value):
            self.usual = max(self.usual, abs(value))

    def add(self, step: int, value: float) -> bool:
        """Return whether an excursion begins with this value. One that is not finite is ignored."""
        if not math.isfinite(value):
            return False
        size, before, self._last = abs(value), self._last, value
        is_jump = size > self.JUMP * abs(before) > 0 and size > self.FAR * self.usual
        self._count += 1
        if not self.usual or (self._count <= self.FIRST and not is_jump and not self.left):
            self.usual = max(self.usual, size)
        elif size <= self.FAR * self.usual:
            self.left = None
        # A slow rise, as of a value function's loss, is not what a jump long after it came from.
        elif self.left is None or (
            is_jump and step > self.left.step + 10 and not self.left.is_jump
        ):
            self.left = Excursion(step, before, value, is_jump)
            return True
        return False


class Excursion(NamedTuple):
    """The step in which a value left its range."""

    step: int
    before: float
    value: float
    is_jump: bool


@dataclass(slots=True)
class Loss:
    """What one backward began at. `value` comes later, and has no scaler's factor in it."""

    backward: Site
    root: Op
    step: int
    scaled: bool
    value: float | None = None
    scale: float = 1.0
    left_range: Excursion | None = None  # if it is outside the range of this line's first losses

    @property
    def lines(self) -> tuple[Site, Site | None]:
        """Equal for the same loss in another step."""
        return self.backward, self.root.site


@dataclass(eq=False)
class LossHistory:
    """One loss, whose values are in the steps of the history."""

    root: Op  # the latest
    trains: LeafSet = 0


@dataclass(slots=True)
class Gradient:
    """One leaf's gradient, as its updates used it; or as it arrived, if none did."""

    norm: float | None = None  # the latest, however long ago
    step: int = 0  # of that
    peak: float = 0.0
    non_finite_since: int = 0  # the step
    first: float | None = None  # the norm of the first gradient that was finite
    missing_grad: Streak = field(default_factory=Streak)  # updates that had none, or only zeros
    zeros: int = 0  # how many of those had zeros
    unapplied: Streak = field(default_factory=Streak)  # backward passes that no update followed
    arrived: tuple[int, float | None] = (0, None)  # the step and norm of the last that was measured
    zeroed_later: bool = False  # than its arrival, and before its update
    changed_at: Site | None = None  # by the program, between that backward and the update

    def measured(self, step: int, norm: float) -> None:
        if self.first is None or not math.isfinite(self.first) or step == self.step == 1:
            self.first = norm
        if not math.isfinite(norm) and math.isfinite(self.norm or 0):
            self.non_finite_since = step
        self.norm, self.step = norm, step
        if self.peak < norm < math.inf:
            self.peak = norm


@dataclass
class GradientFacts:
    """The losses. The detector `Gradients` writes it."""

    # Those that updates applied, by their lines and by where the optimizer was built.
    losses: dict[Any, LossHistory] = field(default_factory=dict)
    passes: dict[object, LossHistory] = field(default_factory=dict)  # for a run that applies none
    last_loss: float | None = None
    awaiting_update: LeafSet = 0  # filled by a loss that used to be followed by their update


@dataclass(slots=True)
class Movement:
    """What its updates did to one leaf, going by a sample of its elements."""

    size: float | None = None  # the norm before the last update
    step: float | None = None  # the norm of what that update changed
    at: int = 0  # the step of that update
    gradient: float | None = None  # the norm of the gradient that it used
    is_sure: bool = True  # a step of 0 is no accident of which elements were sampled
    is_of_one_row: bool = False  # those sizes say whether it moves, and not how far
    moved: bool = False
    still: Streak = field(default_factory=Streak)  # updates with a gradient that left it as it was
    half: bool = False  # float16 or bfloat16
    elements: int = 0  # of a half-precision leaf
    elements_due: float = 0  # of a half-precision leaf: those that had a gradient, in all updates
    elements_moved: float = 0
    leaps: int = 0  # updates that were far larger than the learning rate accounts for
    rate: float | None = None
    earlier_rate: float | None = None
    peak_rate: float = 0.0
    undone: Streak = field(default_factory=Streak)  # updates that were reverted before any use
    written_at: Site | None = None  # by anything but its update
    updated_at: Site | None = None


class Scheduler(NamedTuple):
    """A variable of the program's that holds a learning-rate scheduler."""

    class_name: str
    variable: str
    seen_at: Place
    steps: int  # that it has taken


class NonFiniteUpdate(NamedTuple):
    """An update left NaN or infinity in weights that were finite."""

    site: Site | None
    step: int
    leaves: LeafSet


@dataclass
class WeightFacts:
    """What sets the learning rate, and what broke a weight. The detector `Weights` writes it."""

    schedulers: dict[Optimizer, Scheduler] = field(default_factory=dict)
    non_finite: NonFiniteUpdate | None = None  # the first
    initial_rate: float | None = None  # the highest that a scheduled optimizer was built with


@dataclass
class Profile(Dag[Op]):
    """The gradient on its way back through one graph, by the ids of operations."""

    root: Op
    by_id: dict[int, Op] = field(default_factory=dict)
    gradient: dict[int, float] = field(default_factory=dict)  # its norm, at each one's result
    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)  # of that result
    weights: dict[int, float] = field(default_factory=dict)  # each leaf's RMS, by its index
    times_zero: set[int] = field(default_factory=set)  # were handed the plain number 0


@dataclass
class ProfileFacts:
    """The detector `Profiles` writes it."""

    first: list[Profile] = field(default_factory=list)  # of leaves that no backward had reached
    close: list[Profile] = field(default_factory=list)  # the latest that a suspect asked for
