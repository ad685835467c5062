"""One whole diagnosis, and the records in it."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeAlias

from graphscope._facts.history import ParameterState
from graphscope._facts.stats import Stats
from graphscope._report.finding import Finding, Kind, Location, is_alarm
from graphscope._report.first_steps import StepRecord
from graphscope._report.graph import Graph
from graphscope._report.hints import FixHint
from graphscope._report.names import summarise
from graphscope._report.outputs import WorstCall

# The rows of a report's tables.

# Pairs of a step, counted from 1, and a value. A long run keeps an even sample, and the last.
History: TypeAlias = tuple[tuple[int, float], ...]

FROZEN = "frozen"


@dataclass(frozen=True)
class ParameterRow:
    """One parameter. `reason` says why it got no gradient, and is None if it got one."""

    name: str
    shape: tuple[int, ...]
    steps: int  # in which it got a gradient
    norm: float | None  # of the last gradient, as the update used it
    reason: str | None
    update: float | None = None  # the size of its last step, over its own
    history: History = ()  # of the norm
    lr: float | None = None  # the learning rate that its last update used
    step: int | None = None  # that `norm`, `update` and `lr` are of
    optimizer: str = ""
    state: ParameterState = ParameterState.TRAINING  # in its last step
    since: int | None = None  # the step from which it has had that state. Old files do not say.
    location: Location | None = None  # of the cause, unless it trains


@dataclass(frozen=True)
class HistoryRow:
    """One step. If several optimizers stepped in it, the figures are of their updates together."""

    step: int
    loss: float | None
    lr: float | None  # the highest
    grad_norm: float | None  # of all gradients together, before clipping
    clipped_norm: float | None  # the same after clipping, or None if nothing clips
    spike: bool


@dataclass(frozen=True)
class LayerRow:
    """One module, with all the parameters and operations inside it."""

    name: str
    norm: float | None
    update: float | None
    saved: int  # bytes kept for backward
    output: Stats | None = None  # of its worst call, under values=True
    output_call: WorstCall | None = None


@dataclass(frozen=True)
class TermRow:
    """One addend of a loss."""

    name: str
    location: Location | None
    value: float | None
    trains: tuple[str, ...]  # the parameters to which its gradient is applied
    norm: float | None = None  # of its own gradient, under probe=True
    loss: str = ""  # the name of the loss that it is a term of
    cosine: float | None = None  # with the gradient of the other terms, under probe=True
    step: int | None = None  # that `value` is from
    norm_step: int | None = None  # that `norm` and `cosine` are from


@dataclass(frozen=True)
class MemoryRow:
    """What one line keeps for backward. A storage counts once, and parameters do not count."""

    location: Location | None
    module: str
    bytes: int


@dataclass(frozen=True)
class PeakRow:
    """The live tensors that share a category, a shape and the line that made them."""

    category: str
    location: Location | None  # None for a tensor that was made before the block
    shape: tuple[int, ...]
    bytes: int  # of all of them together
    tensors: int = 1
    holder: str = ""  # the name of one of them, in backticks, if it has no location


@dataclass(frozen=True)
class PeakMoment:
    """When and where the rows of `t.peak` were alive."""

    device: str
    step: int
    phase: str  # "forward", "backward" or "update"
    location: Location | None
    allocated: int | None = None  # bytes, according to the device's allocator
    failed: bool = False  # an allocation failed at this moment
    requested: int | None = None  # the bytes that it asked for


@dataclass(frozen=True)
class DistanceRow:
    """One layer of a `diff`. A distance is the norm of a difference, over the size of the values.

    It is 0 for equal values and 1 for unrelated ones, and None where nothing was compared.
    """

    name: str
    output: float | None = None
    gradient: float | None = None  # of its parameters, as the update used them
    update: float | None = None


@dataclass(frozen=True)
class LossCurve:
    """One loss over the steps, summed over the backward passes of each update."""

    name: str
    history: History
    trains: tuple[str, ...] = ()


# One whole diagnosis.


class Verdict(enum.StrEnum):
    """What a trace comes to."""

    PROBLEMS = "problems"
    CLEAN = "clean"
    INCONCLUSIVE = "inconclusive"

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Replica:
    """A model that DistributedDataParallel keeps equal on all ranks, as one rank left it."""

    checksums: dict[str, str]  # by parameter
    called: Location | None
    is_bypassed: bool  # the program called the model itself, and never the wrapper


@dataclass(frozen=True)
class Rank:
    """Which process of a distributed job this is, and what its own backwards reached."""

    rank: int
    size: int
    allows_unused: bool
    backwards: dict[str, int]  # by parameter
    replicas: tuple[Replica, ...] = ()


@dataclass(frozen=True)
class Summary:
    """How many parameters each link of the chain held for."""

    trained: int
    reached: int  # by a backward
    nonzero: int
    moved: int | None  # None if no update was measured
    noted: int = 0  # for which some link is broken, and a note says why
    frozen: int = 0
    apart: int = 0  # target networks, averages and unused copies
    peak_lr: float | None = None  # the highest learning rate that an update used
    set_lr: float | None = None  # the one that the optimizer was built with, if it has a schedule
    warming_up: bool = False  # the rate was still rising at the end
    training: int | None = None  # of `trained`, those that still were in their last step
    lapsed: int = 0  # of those, the ones that did not train in several steps before that
    duplicates: tuple[str, ...] = ()  # what an optimizer holds in place of the model's parameters
    failed_backwards: int = 0
    clipped_steps: int = 0  # in which clipping made the gradients smaller


@dataclass(frozen=True)
class Report:
    """All that one trace found. `diagnose` or `storage` builds it, and the renderers read it."""

    findings: tuple[Finding, ...]
    parameters: tuple[ParameterRow, ...]
    gaps: tuple[str, ...]
    steps: int  # or backward passes, if nothing stepped
    stepped: bool
    draw: Callable[[], Graph] = Graph  # the graph is built only if someone looks at it
    edits: dict[int, str] = field(default_factory=dict)  # untried diffs, by the finding's index
    hints: dict[int, FixHint] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # "model.fc.bias" for "fc.bias"
    rank: Rank | None = None
    is_sharded: bool = False  # each norm is that of one rank's shard
    kinds: dict[str, Kind] = field(default_factory=dict)  # by name; handed in, and never saved
    layers: tuple[LayerRow, ...] = ()
    terms: tuple[TermRow, ...] = ()
    memory: tuple[MemoryRow, ...] = ()
    peak: tuple[PeakRow, ...] = ()
    peak_moment: PeakMoment | None = None
    losses: tuple[LossCurve, ...] = ()
    history: tuple[HistoryRow, ...] = ()
    distances: tuple[DistanceRow, ...] = ()  # of a `diff`
    causes: dict[str, str] = field(default_factory=dict)  # why each parameter does not train
    onsets: dict[int, int] = field(default_factory=dict)  # the step at which a finding begins
    # The versions of graphscope, torch and Python, and the parameters' devices and dtypes.
    environment: dict[str, str] = field(default_factory=dict)
    program: str = ""  # the name of the script or notebook
    doubt: str = ""  # why nothing can be concluded, should there be no alarm
    faulty: bool = False  # graphscope's own fault may have hidden or lowered findings
    out_of_memory: bool = False  # that is what ended the block
    summary: Summary | None = None  # format 1 has none
    probed: bool = False
    record: Callable[[], tuple[StepRecord, ...]] = tuple  # built only for `diff`, or to be saved
    comparison: str = ""  # of a `diff`: how the runs compare, in place of the usual headline
    # Whether each parameter and buffer is as it was when first met; None if that is unknown.
    unchanged: dict[str, bool | None] = field(default_factory=dict)
    way_in: str = "python"  # or "shell" or "magic": advice is spelt for it
    trace_variable: str = "t"  # that holds the trace, for advice; "" if none does
    # The texts that quote an exception which is not torch's, each with what a file gets instead.
    foreign_errors: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def graph(self) -> Graph:
        return self.draw()

    @functools.cached_property
    def first_steps(self) -> tuple[StepRecord, ...]:
        return self.record()

    def kind_of(self, finding: Finding) -> Kind:
        """A saved report may hold a kind that this release does not know."""
        return self.kinds.get(finding.kind) or Kind(finding.kind, rank=0)

    @property
    def alarms(self) -> list[Finding]:
        return list(filter(is_alarm, self.findings))

    @property
    def verdict(self) -> Verdict:
        if self.alarms:
            return Verdict.PROBLEMS
        known = self.steps and not (self.doubt or self.faulty)
        return Verdict.CLEAN if known else Verdict.INCONCLUSIVE

    @property
    def exit_status(self) -> int:
        """What every gate goes by. Only "clean" passes."""
        return {Verdict.CLEAN: 0, Verdict.PROBLEMS: 1, Verdict.INCONCLUSIVE: 3}[self.verdict]

    @property
    def unit(self) -> str:
        return "step" if self.stepped else "backward pass"

    @property
    def counts(self) -> Summary:
        trainable = [row for row in self.parameters if row.reason != FROZEN]
        reached = [row for row in trainable if row.reason is None]
        frozen = len(self.parameters) - len(trainable)
        return self.summary or Summary(len(trainable), len(reached), len(reached), None, 0, frozen)


# Calling parameters and modules what the user calls them.


def variable(report: Report) -> str:
    """`policy.`, if names leave out the variable that holds the model."""
    full, name = next(iter(report.aliases.items()), ("", ""))
    return full.removesuffix(name)


def familiar(report: Report, name: str) -> str:
    """`policy.0.weight`, where a Sequential's own name for it says nothing."""
    return variable(report) + name if name[:1].isdigit() else name


def group(report: Report, names: Collection[str], limit: int = 4) -> str:
    """Many parameters in few words."""
    everything = [familiar(report, row.name) for row in report.parameters]
    return summarise([familiar(report, name) for name in names], everything, limit)
