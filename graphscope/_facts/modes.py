"""Layers that ran in the wrong one of `train()` and `eval()`, or may have."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphscope._facts.flow import Cut, LeafSet, Module, Op
from graphscope._facts.incidents import Incident
from graphscope._facts.places import Site


@dataclass(frozen=True)
class TrainedInEval(Incident):
    """After the `eval()` at `site` and a pass with no backward, an update came from that mode."""

    module: Module  # that `eval()` was called on
    layer: Module = field(compare=False)  # the first that behaves otherwise for it
    op: Op = field(compare=False)  # its result
    leaves: LeafSet = field(compare=False)  # the leaves that were updated
    step: int = field(compare=False)


@dataclass(frozen=True)
class UntrainedPass(Incident):
    """A layer that is otherwise trained ran in `train()` with grad mode off, under this cut."""

    cut: Cut
    keeps_statistics: bool
    layer: Module = field(compare=False)
    op: Op = field(compare=False)


@dataclass(frozen=True)
class DroppedInEval(Incident):
    """Dropout was on, in a module that was in `eval()`."""

    name: str  # of the function
    by_layer: bool  # an `nn.Dropout` that is no submodule, and not a call of the function
    owner: Module = field(compare=False)
    op: Op | None = field(compare=False)


@dataclass(frozen=True)
class DropoutLost(Incident):
    """An evaluation set the rate to 0, and training went on without it."""

    rate: float
    owner: Module = field(compare=False)
    op: Op = field(compare=False)
    step: int = field(compare=False)


@dataclass
class ModeFacts:
    """The detector `Modes` writes it."""

    scored: dict[Cut, Site] = field(default_factory=dict)  # where its values met a loss or a label
