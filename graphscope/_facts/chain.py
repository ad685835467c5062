"""The chain from the loss to the weights, link by link, for each leaf and over time."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import LeafSet, Op
from graphscope._facts.places import Place, Site
from graphscope._facts.training import Optimizer

MAX_POINTS = 64


class Series:
    """A value over the steps. A long run keeps evenly spaced steps, and the latest."""

    __slots__ = ("_stride", "points")

    def __init__(self) -> None:
        self.points: list[tuple[int, float]] = []
        self._stride = 1

    def add(self, step: int, value: float) -> None:
        """A later measurement of a step replaces an earlier one."""
        points = self.points
        while points and points[-1][0] >= step:
            points.pop()
        if len(points) > 1 and points[-1][0] - points[-2][0] < self._stride:
            points.pop()  # it was only kept for being the latest
        if len(points) >= MAX_POINTS:
            points[:] = points[::2]
            self._stride = points[1][0] - points[0][0]
        points.append((step, value))


@dataclass(slots=True)
class Streak:
    """How long one link of one leaf has been broken, up to its latest turn."""

    length: int = 0
    since: int = 0  # the first step of it
    last_whole: int = -1  # the time of the turn before that
    whole: int = 0  # turns in which the link held
    longest: int = 0  # of the earlier streaks that came between such turns

    def note(self, broken: bool, step: int, time: int) -> None:
        if broken:
            self.since = self.since if self.length else step
            self.length += 1
            return
        if self.whole and self.length > self.longest:
            self.longest = self.length
        self.length, self.last_whole = 0, time
        self.whole += 1


@dataclass(slots=True)
class Loss:
    """What one backward began at. `value` comes later, and has no scaler's factor in it."""

    backward: Site
    root: Op
    step: int
    scaled: bool
    value: float | None = None
    scale: float = 1.0

    @property
    def lines(self) -> tuple[Site, Site | None]:
        """Equal for the same loss in another step."""
        return self.backward, self.root.site


@dataclass(slots=True)
class Gradient:
    """One leaf's gradient, as its updates used it; or as it arrived, if none did."""

    norm: float | None = None
    peak: float = 0.0
    history: Series = field(default_factory=Series)
    missing_grad: Streak = field(default_factory=Streak)  # updates that had none, or only zeros
    zeros: int = 0  # how many of those had zeros
    unapplied: Streak = field(default_factory=Streak)  # backward passes that no update followed
    arrived: tuple[int, float | None] = (0, None)  # the step and norm of the last that was measured
    zeroed_later: bool = False  # than its arrival, and before its update
    changed_at: Site | None = None  # by the program, between that backward and the update


@dataclass
class GradientFacts:
    """The loss, and the gradients. The detector `Gradients` writes it."""

    of: defaultdict[int, Gradient] = field(default_factory=lambda: defaultdict(Gradient))
    losses: dict[tuple[Site, Site | None], Series] = field(default_factory=dict)
    last_loss: float | None = None
    unmeasured: LeafSet = 0


@dataclass(slots=True)
class Movement:
    """What its updates did to one leaf, going by a sample of its elements."""

    size: float | None = None  # the norm before the last update
    step: float | None = None  # the norm of what that update changed
    moved: bool = False
    still: Streak = field(default_factory=Streak)  # updates with a gradient that left it as it was
    half: bool = False  # float16 or bfloat16
    elements_due: float = 0  # of a half-precision leaf: those that had a gradient, in all updates
    elements_moved: float = 0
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

    site: Site
    step: int
    leaves: LeafSet


@dataclass
class WeightFacts:
    """Whether the weights move, and stay finite. The detector `Weights` writes it."""

    of: defaultdict[int, Movement] = field(default_factory=lambda: defaultdict(Movement))
    schedulers: dict[Optimizer, Scheduler] = field(default_factory=dict)
    non_finite: NonFiniteUpdate | None = None  # the first


@dataclass
class Profile:
    """The gradient on its way back through one graph, by the ids of operations."""

    step: int
    root: Op
    ops: dict[int, Op] = field(default_factory=dict)
    gradient: dict[int, float] = field(default_factory=dict)  # its norm, at each one's result
    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)  # of that result
    weights: dict[int, float] = field(default_factory=dict)  # each leaf's RMS, by its index
    times_zero: set[int] = field(default_factory=set)  # were handed the plain number 0


@dataclass
class ProfileFacts:
    """The detector `Profiles` writes it."""

    first: list[Profile] = field(default_factory=list)  # of leaves that no backward had reached
    close: list[Profile] = field(default_factory=list)  # the latest that a suspect asked for
