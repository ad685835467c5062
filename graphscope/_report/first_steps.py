"""A trace's first steps under `values=True`: all that `diff` has of a run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import final

from graphscope._facts.stats import Stats
from graphscope._report.finding import Location
from graphscope._report.graph import Graph


@final
@dataclass(frozen=True)
class Group:
    """One of an optimizer's `param_groups`."""

    optimizer: str  # its class
    settings: dict[str, str]
    built: Location | None
    stepped: Location
    scheduled: Location | None


@dataclass(frozen=True)
class Change:
    """What an update did to a sample of a parameter, or what a buffer held after it."""

    stats: Stats
    group: int | None = None  # an index into the step's groups
    location: Location | None = None  # of a buffer: the call of its module


@dataclass(frozen=True)
class Draw:
    """An operation that advanced torch's global random generator."""

    id: int
    name: str
    location: Location | None


@dataclass(frozen=True)
class StepRecord:
    """One step. Each `Stats` in it has its sketch."""

    graph: Graph
    loss: float | None = None  # summed over its backward passes
    groups: tuple[Group, ...] = ()
    updates: dict[str, Change] = field(default_factory=dict)  # by the parameter's name
    buffers: dict[str, Change] = field(default_factory=dict)
    draws: tuple[Draw, ...] = ()
