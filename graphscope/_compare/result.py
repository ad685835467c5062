"""One result that the verdict rests on, and the account of one that differs."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace

from graphscope._compare.tolerance import Outcome
from graphscope._facts.stats import UNRELATED
from graphscope._report.finding import Location
from graphscope._report.graph import Node


class Phase(enum.IntEnum):
    """The parts of a step, in the order in which a difference is looked for."""

    WEIGHTS = enum.auto()
    FORWARD = enum.auto()
    LOSS = enum.auto()
    BACKWARD = enum.auto()
    UPDATE = enum.auto()


class Evidence(enum.Enum):
    """What a divergence rests on."""

    DISTANCE = enum.auto()  # alone, so round-off might explain it
    STRUCTURE = enum.auto()  # such as a factor, another order, or something that one run lacks
    SETTING = enum.auto()  # that both runs state


@dataclass
class Divergence:
    """What a search has found. `location` and `spans` are in the other run."""

    where: str  # completes "the runs diverge in ..."
    how: str
    fix: str
    location: Location | None = None
    counterpart: Location | None = None  # in the reference
    spans: list[Location | None] = field(default_factory=list)
    node: Node | None = None
    _: KW_ONLY
    parameters: tuple[str, ...] = ()
    evidence: Evidence = Evidence.STRUCTURE

    def move_to(self, location: Location | None, label: str) -> None:
        """Blame this line instead, and keep the present one as the first span."""
        if location:
            self.spans.insert(0, self.location)
            self.location = labelled(location, label)


@dataclass(slots=True)
class Result:
    """A layer's input or output, an output, a loss, a gradient, or a change to a tensor."""

    phase: Phase
    time: float  # on the scale of the other run's node ids
    name: str  # what a message calls it
    outcome: Outcome
    distance: float
    explain: Callable[[], Divergence]
    _: KW_ONLY
    rank: int | None = None  # an index into the other run's ranks, unless it is of them all
    cell: tuple[str, str] | None = None  # its row and its column in the table of distances
    weights: frozenset[str] = frozenset()  # of a layer that leads to a loss, or of a gradient
    is_padded: bool = False  # the layer's samples have another shape in each run
    is_noise: bool = False  # it is the update of a gradient that is mostly round-off

    @classmethod
    def of(cls, found: Divergence, phase: Phase, time: float, name: str) -> Result:
        """A difference whose cause is known without a search."""
        return cls(phase, time, name, Outcome.DIFFERS, UNRELATED, lambda: found)


def labelled(location: Location | None, label: str) -> Location | None:
    return location and replace(location, label=label)
