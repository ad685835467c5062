"""What a measured run hands to the proof: plain numbers, so that comparing them needs no torch."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias


class Effect(enum.Enum):
    """What an edit is meant to do to the gradients. The proof allows it that, and nothing else."""

    NONE = enum.auto()
    SPARES_SAVED = enum.auto()  # keeps a write away from a saved tensor
    OPENS_PATH = enum.auto()
    OPENS_SAMPLE = enum.auto()  # opens a path that a score-function estimator needs shut
    CLOSES_WINDOW = enum.auto()
    CLEARS = enum.auto()

    @property
    def opens(self) -> bool:
        return self in (Effect.OPENS_PATH, Effect.OPENS_SAMPLE)


@dataclass(frozen=True)
class Setup:
    """How to measure one run. `proof` derives it from the edit's effect."""

    by_term: bool = False  # take each loss term's gradient too
    copy_saved: bool = False  # as `allow_mutation_on_saved_tensors` does
    truncate: bool = False  # stop each backward where it would enter an earlier window
    loss_scale: float | None = None  # the factor at which to hold a GradScaler
    movable: frozenset[str] | None = None  # the only leaves that a step may move, if not all


class TensorSketch(NamedTuple):
    """A number or a tensor. A large one is reduced to its sketch."""

    size: int
    sketch: tuple[float, ...]
    non_finite: int = 0
    precision: float = 1e-5  # the relative error that round-off explains

    @property
    def norm(self) -> float:
        return math.hypot(*self.sketch)

    def matches(self, other: TensorSketch, *, floor: float = 1e-6, slack: float = 1) -> bool:
        if (self.size, self.non_finite) != (other.size, other.non_finite):
            return False
        relative = min(slack * max(self.precision, other.precision), 0.05)
        return math.dist(self.sketch, other.sketch) <= relative * self.norm + floor


class MeasuredGradient(NamedTuple):
    """One leaf's gradient, and along how many paths of the graph it came."""

    value: TensorSketch
    paths: int


Gradients: TypeAlias = dict[str, MeasuredGradient]  # by the leaf's name in the program


@dataclass
class Variables:
    """What the program holds at one moment, by name: variables, attributes, buffers, items."""

    values: dict[str, TensorSketch] = field(default_factory=dict)
    leaves: set[str] = field(default_factory=set)  # those values that require grad
    old_graphs: set[str] = field(default_factory=set)  # list items on an earlier backward's graph
    complete: bool = True


@dataclass
class MeasuredBackward:
    """One call of backward."""

    losses: list[TensorSketch]
    variables: Variables
    total: Gradients = field(default_factory=dict)
    terms: list[Gradients] = field(default_factory=list)


@dataclass
class Measurements:
    """One run with the weights held. `Measurer` fills it in, and `proof` compares two."""

    backwards: list[MeasuredBackward] = field(default_factory=list)
    steps: list[dict[str, tuple[int, ...]]] = field(default_factory=list)  # backwards applied
    variables: Variables = field(default_factory=Variables)  # at the end
    error: str | None = None
