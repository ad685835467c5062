"""Everything that one trace saw, in sections. The docstring of each names what writes it."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, TypeVar

from graphscope._facts.flow import Cut, CutKind, LeafSet, Op
from graphscope._facts.gaps import Gap
from graphscope._facts.graph import OpGraph
from graphscope._facts.history import History
from graphscope._facts.incidents import Incident
from graphscope._facts.masking import masked_message
from graphscope._facts.places import Place, Site
from graphscope._facts.training import GradFacts, Leaf, Optimizer

S = TypeVar("S")


@dataclass
class ClockFacts:
    """How much ran. `Clock` writes it."""

    backwards: int = 0  # calls of backward() and autograd.grad()
    full_backwards: int = 0  # those that ended, and were for every leaf
    failed_backwards: int = 0
    updates: int = 0  # by an optimizer or by hand
    skipped: int = 0  # updates that a GradScaler left out
    unrecorded: int = 0  # updates that were measured, with nothing else of their steps recorded
    iterations: int = 0  # the steps that users read of: each may hold several optimizers' updates
    overlapped: bool = False  # threads trained side by side, or an update ran inside a backward


@dataclass
class LeafFacts:
    """The leaves that were met. `Leaves` writes it."""

    all: list[Leaf] = field(default_factory=list)
    ops: dict[int, Op] = field(default_factory=dict)  # each as an operand, by its index
    trainable: LeafSet = 0  # required grad at some backward or update
    trainable_now: LeafSet = 0
    watched: LeafSet = 0
    retired: LeafSet = 0  # taken out of its module
    flat: dict[int, LeafSet] = field(default_factory=dict)  # those that are views of each flat one
    inherited: LeafSet = 0  # had a `.grad` already when first seen
    parameters: LeafSet = 0  # each an `nn.Parameter`
    devices: dict[int, str] = field(default_factory=dict)  # of each, by its index
    shards: LeafSet = 0  # this rank has only a part of each

    def loss_identity(self, reach: LeafSet) -> LeafSet:
        """The parameters that a loss reaches, which tell apart the losses of one line.

        Other leaves only count if there is no parameter, because inputs come and go.
        """
        return reach & self.parameters or reach


@dataclass
class FlowFacts:
    """What the forward passes used, and where values left the graph.

    The parts of the state that give a value its `Op` write it, and no detector does.
    """

    cuts: dict[tuple[CutKind, str, Site | None], Cut] = field(default_factory=dict)
    used: LeafSet = 0  # an operand of some operation on the graph
    used_in_forward: LeafSet = 0  # an operand of any operation inside a module's call
    replicated: LeafSet = 0  # by DataParallel, whose backward fills in zeros for those with no path
    got_empty: LeafSet = 0  # met an operand with no elements, which sends zeros back
    pointwise: set[str] = field(default_factory=set)  # the names of such operations, of those seen
    variables: dict[int, str] = field(default_factory=dict)  # that held data, by its operation's id
    custom_backwards: dict[str | None, Place] = field(default_factory=dict)  # by their nodes' name

    def cut(self, kind: CutKind, name: str, site: Site | None) -> Cut:
        key = (kind, name, site)
        return self.cuts.get(key) or self.cuts.setdefault(key, Cut(kind, name, site))


@dataclass
class PathFacts:
    """Which leaves the backward passes reached. `Backwards` writes it."""

    got_gradient: LeafSet = 0
    last_filled: LeafSet = 0  # by the latest backward
    had_path: LeafSet = 0  # in a backward that failed, or that left them out on purpose
    had_any_path: LeafSet = 0
    left_out: dict[Site, LeafSet] = field(default_factory=dict)  # of each `backward(inputs=...)`
    asked_about: LeafSet = 0  # behind an input of autograd.grad


@dataclass
class Ending:
    """How the recording ended, and in which process. `Recorder` writes it."""

    cut_short: bool = False  # by an exception or a step limit
    error: str = ""  # the type and first line of the exception that did
    interrupted: bool = False
    out_of_memory: bool = False
    started_processes: bool = False
    eager: bool = False  # compiled code was run eagerly
    torch_version: str = ""
    rank: tuple[int, int] | None = None  # this process's, and how many there are


@dataclass
class Facts:
    """What the recorder hands to the analysis."""

    clock: ClockFacts = field(default_factory=ClockFacts)
    leaves: LeafFacts = field(default_factory=LeafFacts)
    flow: FlowFacts = field(default_factory=FlowFacts)
    paths: PathFacts = field(default_factory=PathFacts)
    grads: GradFacts = field(default_factory=GradFacts)
    history: History = field(default_factory=History)
    ending: Ending = field(default_factory=Ending)
    optimizers: list[Optimizer] = field(default_factory=list)  # by `Optimizers`
    graphs: list[OpGraph] = field(default_factory=list)  # of the steps that `OpLog` has kept
    latest_graph: OpGraph | None = None  # of the latest step with a backward
    gaps: dict[Gap, None] = field(default_factory=dict)  # an ordered set, which only grows
    places: dict[str, set[Place]] = field(default_factory=dict)  # that called torch, by `Frames`
    foreign_errors: dict[str, str] = field(default_factory=dict)  # by `quote`
    # The detectors' own: each type of incident, and each further section, belongs to one of them.
    incidents: defaultdict[type, Counter[Any]] = field(default_factory=lambda: defaultdict(Counter))
    sections: dict[type, Any] = field(default_factory=dict)

    def section(self, kind: type[S]) -> S:
        """A detector's section, which is empty until it has written to it."""
        if kind not in self.sections:
            self.sections[kind] = kind()
        section: S = self.sections[kind]
        return section

    def count(self, incident: Incident) -> bool:
        """Count an incident, and return whether it is the first of its like."""
        counts = self.incidents[type(incident)]
        counts[incident] += 1
        return counts[incident] == 1

    def quote(self, error: BaseException, *, is_torchs: bool) -> str:
        """An exception's type and first line. It may hold a secret, so files get a masked form."""
        kind = type(error).__name__
        text, shareable = (
            _shortened(f"{kind}: {message}".splitlines()[0].removesuffix(": "))
            for message in (str(error), masked_message(error) if is_torchs else "")
        )
        if shareable != text:
            self.foreign_errors[text] = shareable
        return text

    def gap(self, gap: Gap) -> None:
        self.gaps[gap] = None

    @property
    def has_untraced_ops(self) -> bool:
        """Whether operations ran unseen."""
        return any(gap.hides_ops for gap in list(self.gaps))

    @property
    def has_unknown_order(self) -> bool:
        """Whether the order of backward, update and `zero_grad` is unknown."""
        return self.clock.overlapped or any(gap.hides_order for gap in list(self.gaps))


def _shortened(line: str) -> str:
    """A headline may quote it, so it ends between two words."""
    return line if len(line) <= 200 else textwrap.shorten(line, 200, placeholder=" ...")
