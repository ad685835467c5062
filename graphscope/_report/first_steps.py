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
class Access:
    """A line that wrote a weight, or that read or wrote a gradient."""

    location: Location
    name: str = ""  # of the operation, if that is known
    stats: Stats | None = None  # of a weight after the write, or of a gradient before the line
    settings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Change:
    """What a parameter or a buffer held at the end of a step.

    In format 3, `stats` of a parameter is of a sample of its update, and there is no `time`.
    """

    stats: Stats | None
    group: int | None = None  # an index into the step's groups
    location: Location | None = None  # of a buffer: the call of its module
    before: Stats | None = None  # ahead of its update
    # Before and after its update, with each element multiplied by the magnitude of its gradient.
    weighted: tuple[Stats, Stats] | None = None
    is_update: bool = True  # by its gradient, unlike a moving average
    time: int | None = None  # on the scale of the nodes' ids
    writes: tuple[Access, ...] = ()  # outside torch's own optimizers


@dataclass(frozen=True)
class Draw:
    """An operation that advanced one of torch's default random generators."""

    id: int
    name: str
    location: Location | None


@dataclass(frozen=True)
class ModuleRecord:
    """One module, as the first forward pass found it."""

    built: Location | None = None
    settings: dict[str, str] = field(default_factory=dict)  # its attributes that are numbers


@dataclass(frozen=True)
class RunRecord:
    """What holds for all the steps of a run."""

    process: dict[str, str] = field(default_factory=dict)  # versions and precision flags
    modules: dict[str, ModuleRecord] = field(default_factory=dict)  # by path
    compiled: Location | None = None  # the call of `torch.compile` on a module
    was_stopped: bool = False  # by its limit on steps, and so before the program's own end
    failure: str = ""  # completes "the run ...", if an exception ended it


@dataclass(frozen=True)
class StepRecord:
    """One step. Each `Stats` in it has its sketch."""

    graph: Graph
    loss: float | None = None  # summed over its backward passes
    groups: tuple[Group, ...] = ()
    updates: dict[str, Change] = field(default_factory=dict)  # by the parameter's name
    buffers: dict[str, Change] = field(default_factory=dict)
    draws: tuple[Draw, ...] = ()
    backwards: tuple[Location, ...] = ()  # the calls of backward
    # By the parameter's name, the lines that touched `.grad` between backward and the update.
    edits: dict[str, tuple[Access, ...]] = field(default_factory=dict)
    skips: tuple[Location, ...] = ()  # where a GradScaler skipped an update
    is_rest: bool = False  # it is no step, but what ran after the last one
    run: RunRecord | None = None  # in the first step only, and not in format 3
