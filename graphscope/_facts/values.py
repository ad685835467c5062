"""What `values=True` keeps of a trace's first steps, so that another run can be compared."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.chain import Loss
from graphscope._facts.flow import Module
from graphscope._facts.graph import OpGraph
from graphscope._facts.places import Site
from graphscope._facts.stats import Measured
from graphscope._facts.training import Optimizer

BACKWARD = "backward"  # the name of a draw inside a backward pass
MAX_STEPS = 10  # unless `steps=` asks for more
MAX_NODES = 40_000  # in all of those. The first step is always kept.


class ParamGroup(NamedTuple):
    """One of an optimizer's `param_groups`, as its step found it."""

    optimizer: Optimizer
    settings: dict[str, str]
    stepped_at: Site
    scheduled_at: Site | None  # the last `step()` of its learning-rate scheduler


class Draw(NamedTuple):
    """An operation or a backward pass that advanced one of torch's default generators."""

    time: int
    name: str
    site: Site | None


class Access(NamedTuple):
    """A line that wrote a weight, or that read or wrote a gradient."""

    site: Site
    name: str  # of the operation, if that is known
    measured: Measured  # a weight after the write, or a gradient before the line


@dataclass
class WeightValues:
    """What became of one leaf in a step, up to the next step's backward."""

    time: int  # of its update, or else of its first write
    before: Measured = field(default_factory=Measured)
    after: Measured = field(default_factory=Measured)
    # The same two, with each element multiplied by the magnitude of its gradient.
    weighted: tuple[Measured, Measured] | None = None
    group: int | None = None  # an index into the step's groups
    is_update: bool = False
    writes: list[Access] = field(default_factory=list)


@dataclass
class StepValues:
    """The values on the graph are in the graph. These are the rest."""

    graph: OpGraph
    losses: list[Loss] = field(default_factory=list)
    groups: list[ParamGroup] = field(default_factory=list)
    weights: dict[int, WeightValues] = field(default_factory=dict)  # by leaf
    edits: dict[int, list[Access]] = field(default_factory=dict)  # of each leaf's gradient
    buffers: dict[tuple[Module, str], Measured] = field(default_factory=dict)  # after the update
    draws: list[Draw] = field(default_factory=list)
    skips: list[Site] = field(default_factory=list)  # of updates, by a GradScaler


@dataclass
class ValueFacts:
    """The detector `Values` writes it."""

    steps: list[StepValues] = field(default_factory=list)
    unfinished: StepValues | None = None  # what ran after the last of those, up to the end
    modules: dict[Module, dict[str, str]] = field(default_factory=dict)  # their attributes
    built: dict[Module, Site] = field(default_factory=dict)  # where each was put in its parent
    process: dict[str, str] = field(default_factory=dict)  # versions and precision flags
    compiled_at: Site | None = None  # the call of `torch.compile` on a module
