"""Things that went wrong, or may have. Equal incidents are counted, not stored again.

Operations differ from step to step, so they take no part in equality; their sites do.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import Cut, LeafSet, Module, Op, Shape
from graphscope._facts.places import Place, Site
from graphscope._facts.training import Optimizer


@dataclass(frozen=True)
class Incident:
    """Something that a detector saw at one line, for a check to judge."""

    site: Site | None


class Write(NamedTuple):
    """Writes in a row to one tensor, from one line."""

    site: Site | None
    name: str
    times: int = 1
    module: Module | None = None
    op: int | None = None
    by_flag: bool = False  # inplace=True


@dataclass(frozen=True)
class Overwrite(Incident):
    """A tensor saved at `site` changed before the backward at `needed`."""

    needed: Site
    first_write: Site | None
    leaf: int | None
    saver: Op | None = field(compare=False)
    shape: Shape = field(compare=False)
    writes: tuple[Write, ...] = field(compare=False)


@dataclass(frozen=True)
class Conflict(Overwrite):
    """An overwrite that torch's version check notices."""

    saved_version: int = field(compare=False)
    version: int = field(compare=False)
    carried: Op | None = field(compare=False)  # what brought an earlier step's graph along


class Bypass(enum.Enum):
    """How a write got past torch's version check."""

    DATA = enum.auto()
    OUTSIDE = enum.auto()
    OPTIMIZER = enum.auto()
    FUNCTION = enum.auto()
    HOOKS = enum.auto()


@dataclass(frozen=True)
class HiddenWrite(Overwrite):
    """An overwrite that got past the version check."""

    bypass: Bypass


class RefusalKind(enum.Enum):
    """What torch refused to do."""

    LEAF_WRITE = enum.auto()
    VIEW_WRITE = enum.auto()
    NUMPY = enum.auto()
    INFERENCE_TENSOR = enum.auto()
    NON_LEAF = enum.auto()  # by an optimizer


@dataclass(frozen=True)
class Refusal(Incident):
    """torch raised at once, at `site`."""

    what: RefusalKind
    subject: Op | None = field(compare=False)


@dataclass(frozen=True)
class NoGraph(Incident):
    """Backward was asked of a value that does not require grad."""

    root: Op | None = field(compare=False)


@dataclass(frozen=True)
class NotInGraph(Incident):
    """`autograd.grad` was asked about a tensor that the output has no path to."""

    subject: Op | None = field(compare=False)
    root: Op | None = field(compare=False)
    is_sibling: bool = False  # the output comes from another result of the same node


@dataclass(frozen=True)
class FreedGraph(Incident):
    """The backward at `site` entered a graph that the one at `freed` had freed."""

    freed: Site | None
    carried: Op | None = field(compare=False)
    reused: Op | None = field(compare=False)
    across_iterations: bool = field(compare=False)
    taken: Op | None = field(compare=False)  # by the first loss, which has no use for its past


@dataclass(frozen=True)
class NoneRead(Incident):
    """`.grad` was None at `site`."""

    crashed: Site | None
    subject: Op | None = field(compare=False)
    cleared: Site | None = field(compare=False, default=None)


@dataclass(frozen=True)
class NonLeafHeld(Incident):
    """What the program holds under `name` is computed from a leaf that nothing holds."""

    name: str
    module: Module | None
    value: Op = field(compare=False)


@dataclass(frozen=True)
class StepWithoutGradients(Incident):
    """An optimizer stepped after a backward that reached nothing held by any."""

    detached_leaves: tuple[tuple[Cut, LeafSet], ...]


@dataclass(frozen=True)
class WorkingCopiesHeld(Incident):
    """The optimizer stepped on `copies`, whose gradients had been moved to the `originals`."""

    optimizer: Optimizer
    copies: LeafSet
    originals: LeafSet


@dataclass(frozen=True)
class GraphCopiedIntoLeaf(Incident):
    """A value computed with `create_graph=True` was copied into a parameter."""

    gradient: Cut


@dataclass(frozen=True)
class StaleCast(Incident):
    """After the update at `site`, a forward pass read autocast's older copies of these leaves."""

    leaves: LeafSet
    callers: tuple[Place, ...]


class RaiseReason(enum.Enum):
    """What the text of an error from a node's backward says about its cause."""

    NO_DERIVATIVE = enum.auto()
    INVALID_GRADIENT = enum.auto()  # a custom backward returned the wrong number, or a wrong shape
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class NodeRaised(Incident):
    """The backward of the operation at `site` raised; or, with no `op`, a hook there did."""

    backward: Site
    inside: Site | None  # the custom backward, or the hook
    error: str
    reason: RaiseReason
    op: Op | None = field(compare=False)
    is_inferred: bool = False  # the node was not seen to raise, and is the first that has not run


@dataclass(frozen=True)
class HookDropped(Incident):
    """A write in place gave a view a new node. Its gradient hooks stayed on the old one."""

    write: Op = field(compare=False)


@dataclass(frozen=True)
class UnfinishedReduction(Incident):
    """DistributedDataParallel raised, still waiting for these leaves' gradients."""

    leaves: LeafSet


# Layers that ran in the wrong one of `train()` and `eval()`, or may have.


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
