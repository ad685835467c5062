"""What `values=True` keeps of a trace's first steps, so that another run can be compared."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.chain import Loss
from graphscope._facts.flow import Module, Op
from graphscope._facts.graph import OpGraph
from graphscope._facts.places import Site
from graphscope._facts.stats import Measured
from graphscope._facts.training import Optimizer

MAX_STEPS = 10  # unless `steps=` asks for more
MAX_NODES = 40_000  # in all of those. The first step is always kept.


class ParamGroup(NamedTuple):
    """One of an optimizer's `param_groups`, as its step found it."""

    optimizer: Optimizer
    settings: dict[str, str]  # those that are numbers
    stepped_at: Site
    scheduled_at: Site | None  # the last `step()` of its learning-rate scheduler


@dataclass
class StepValues:
    """The values on the graph are in the graph. These are the rest."""

    graph: OpGraph
    losses: list[Loss] = field(default_factory=list)
    groups: list[ParamGroup] = field(default_factory=list)
    updates: dict[int, tuple[int, Measured]] = field(default_factory=dict)  # by leaf: its group too
    buffers: dict[tuple[Module, str], Measured] = field(default_factory=dict)  # after the update
    draws: list[Op] = field(default_factory=list)  # that advanced torch's global generator


@dataclass
class ValueFacts:
    """The detector `Values` writes it."""

    steps: list[StepValues] = field(default_factory=list)
    unfinished: StepValues | None = None  # what ran after the last of those, up to the end
