"""What detectors can subscribe to, in the order in which a training step emits it.

An event is handed over at once, on the thread that caused it, and may hold tensors, nodes and
frames. A detector keeps none of those: they would keep the program's memory alive.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn

from graphscope._facts.chain import Excursion, Loss
from graphscope._facts.flow import DetachedTerm, LeafSet, Module, ModuleCall, Op
from graphscope._facts.history import Row
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf, Optimizer
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.frames import GradContext
from graphscope._record.intercept.nodes import Visit, by_op, walk
from graphscope._record.intercept.operators import Invocation
from graphscope._record.intercept.variables import Variable

# Set-up


class ModuleAssigned(Struct):
    """`child` is about to become an attribute of `parent`, in place of `old`."""

    parent: nn.Module
    name: str
    child: nn.Module
    old: nn.Module | None
    frame: FrameType


class ModuleMet(Struct):
    """The block has called this module, or one in the same model, or is to watch it."""

    module: nn.Module
    fact: Module


class OptimizerGiven(Struct):
    """An optimizer that is being built was given this tensor."""

    site: Site
    tensor: Tensor


class VariablesScanned(Struct):
    """The program's variables were searched: at a new loss, at the first update, and at the end."""

    variables: list[Variable]


# Forward


class ForwardBegan(Struct):
    """The first operation of a module's call has run, and that call is inside no other."""

    call: ModuleCall
    module: nn.Module
    inputs: tuple[Any, ...]


class FirstCalled(Struct):
    """An operation is about to run for the first time from its call site. Subscribe by its name."""

    invocation: Invocation
    operands: list[Tensor]
    sources: list[Op | None]


class Computed(Struct):
    """An operation has run, on the graph or off it. Subscribe by its name."""

    invocation: Invocation
    op: Op | None  # None if it owes nothing to any leaf
    operands: list[Tensor]
    sources: list[Op | None]  # of the operands, and then of numbers that came back into torch
    outputs: list[Tensor]


class FirstComputed(Computed):
    """The first operation from its call site, whatever its name."""


class OpRecorded(Struct):
    """Any operation has been given its `Op`: on the graph, off it, or on plain data."""

    invocation: Invocation
    op: Op
    operands: list[Tensor]
    outputs: list[Tensor]  # one for each of `op.results`, or else its only one
    nodes: list[Node | None]  # of the outputs


class NodeMade(Struct):
    """An operation has put a node on the graph. Subscribe by the node's type, such as `Sqrt`."""

    invocation: Invocation
    op: Op
    node: Node
    name: str
    operands: list[Tensor]
    output: Tensor


class OpInspected(Struct):
    """An operation on the graph, for detectors that cannot afford to look at all of them.

    In a full step, every subscriber gets a line's first result after each backward or update, and
    its first from leaves that no backward has reached. A detector gets more with `inspect_all_ops`,
    and gets a line's first result in a repeat if it has called `inspect_in_repeats`.
    """

    invocation: Invocation
    op: Op
    node: Node
    operands: list[Tensor]
    sources: list[Op | None]
    output: Tensor
    is_new: bool  # the first from its line in the trace, or in a first forward pass


class FunctionApplied(Struct):
    """The node of a custom Function, whose `backward` is not torch's, has been met."""

    op: Op
    node: Node
    function: Any
    backward: Site
    sources: list[Op | None]


class NodeAdopted(Struct):
    """A result whose node was made unseen has been met. Subscribe by the node's type."""

    op: Op
    node: Node
    output: Tensor


class CheckpointPacked(Struct):
    """The operation `name` saves a tensor, for which `checkpoint` keeps only a placeholder."""

    name: str
    tensor: Tensor
    packed: object
    checkpoint: object = None  # the same for all the tensors of one call


class Recomputed(Struct):
    """An operation has run again for a non-reentrant checkpoint. Its results get no `Op`."""

    site: Site
    outputs: list[Tensor]


class CheckpointUnpacked(Struct):
    """Backward is given the recomputed tensor for such a placeholder."""

    tensor: Tensor
    packed: object


class CheckpointReturned(Struct):
    """The function of a reentrant checkpoint has run: in forward, or again in backward."""

    call: object  # the same in both runs, and alive for as long as the checkpoint's node
    site: Site
    outputs: list[Tensor]
    is_recompute: bool


class BeforeWrite(Struct):
    """A leaf's values are about to be changed in place or through `.data`."""

    leaf: Leaf
    tensor: Tensor  # the leaf, or what shares its memory


class Written(Struct):
    """A leaf's values were changed in place or through `.data`, but not by an optimizer."""

    site: Site
    leaf: Leaf
    tensor: Tensor  # the leaf, or what shares its memory
    source: Op | None
    is_update: bool = False  # written by hand, from its gradient


class Refused(Struct):
    """An operation raised. The program may yet handle that."""

    site: Site
    error: BaseException
    sources: Sequence[Op | None]


# Backward


@dataclass(slots=True)
class Backward:
    """One call of `backward` or `autograd.grad`, which the next three events are about."""

    site: Site
    root: Op
    outputs: list[Tensor]
    ends: list[Op | None]  # of the outputs
    nodes: list[Node]  # of the outputs that have one
    inputs: list[tuple[Tensor, Op | None]]
    needs: Callable[[Op], bool]  # whether it runs an operation's nodes
    accumulates: bool  # into `.grad`
    is_loss: bool  # it is for parameters, unlike a derivative by the input
    creates_graph: bool
    frees: bool
    loss: Loss
    detached_terms: set[DetachedTerm] = field(default_factory=set)  # `Terms` fills it in beforehand
    # What a detector found beforehand and needs afterwards, by the detector.
    notes: dict[object, Any] = field(default_factory=dict)

    def graph(self, key: object) -> dict[Op, list[Node]]:
        """It is walked once, for all who ask."""
        if by_op not in self.notes:
            self.notes[by_op] = by_op(self.nodes, key)
        graph: dict[Op, list[Node]] = self.notes[by_op]
        return graph

    def walk(self, key: object) -> Iterator[Visit]:
        """The nodes that it runs, nearest first."""
        return walk(self.nodes, key, self.needs)

    def carried(self, key: object, border: int) -> Op | None:
        """A value from before the time `border` that a later operation has used."""
        for _, op, consumer in self.walk(key):
            if op and consumer and op.site and op.id < border < consumer.id:
                return op
        return None

    @property
    def is_full(self) -> bool:
        return self.accumulates and not self.inputs


class BeforeBackward(Struct):
    """The graph and what it saved are still whole."""

    backward: Backward


class BeforeInnerBackward(Struct):
    """A reentrant checkpoint is about to differentiate its recompute, inside `outer`."""

    backward: Backward
    outer: Backward


class AfterBackward(Struct):
    """It went through. `backward` is None for gradients that arrived outside any that was seen."""

    backward: Backward | None
    filled: LeafSet
    result: Any = None


class BackwardFailed(Struct):
    """It raised."""

    backward: Backward
    error: BaseException


# From backward to the update


class GradRead(Struct):
    """`.grad` was read. `leaf` is None for a tensor that is no known leaf."""

    site: Site
    context: GradContext
    tensor: Tensor
    leaf: Leaf | None
    gradient: Tensor | None


class GradientSeen(Struct):
    """A leaf's gradient is being measured: as it arrives, or as it stands in `.grad`."""

    leaf: Leaf
    gradient: Tensor
    is_arrival: bool = False


class GradChanged(Struct):
    """The program cleared, replaced or edited these leaves' gradients."""

    site: Site
    leaves: LeafSet
    unused: LeafSet = 0  # those that a backward had filled, and no update had applied


class WeightSample(Struct):
    """A few elements of a leaf: their values before its update, and what that added to them."""

    parameter: Tensor
    leaf: Leaf
    before: Tensor
    change: Tensor | None = None  # None too if the update changed its shape or its device


@dataclass(slots=True)
class Update:
    """An optimizer's step, a hand-written one, or one that only its traces show."""

    site: Site
    leaves: LeafSet
    held: list[tuple[Tensor, Leaf]] = field(default_factory=list)  # empty if they are out of sight
    optimizer: torch.optim.Optimizer | None = None
    fact: Optimizer | None = None
    unapplied: LeafSet = 0  # those with a gradient that no update had applied
    backwards: int = 0  # that ran inside it, in a closure
    is_first: bool = False  # of this optimizer object
    is_plain: bool = False  # torch's own step, with no closure and no hook of the program's
    samples: dict[Leaf, WeightSample] = field(default_factory=dict)
    notes: dict[object, Any] = field(default_factory=dict)  # as those of `Backward`
    # Its numbers have come before the callback of any `after_device_sync` from an `AfterUpdate`.
    row: Row = field(init=False)

    def __post_init__(self) -> None:
        self.row = Row(self.site)


class BeforeUpdate(Struct):
    """The weights are still as they were. Not emitted for an update that was not seen coming."""

    update: Update


class OptimizerComputed(Struct):
    """An optimizer or a clip has made a call. Subscribing keeps the mode on during each step."""

    site: Site
    outputs: list[Tensor]


class AfterUpdate(Struct):
    """The weights have been written, and the clock has not yet counted it."""

    update: Update


class UnrecordedBackward(Struct):
    """A backward pass in a step that `every=` leaves out. Its lines are those of an earlier one."""

    loss: Loss
    filled: LeafSet
    cleared: LeafSet  # their gradients from earlier passes are gone


class UnrecordedUpdate(Struct):
    """An update in such a step. Of that step, only the events of numbers are emitted besides."""

    update: Update


class UpdateSkipped(Struct):
    """A GradScaler found an overflow in these leaves' gradients, and left their update out."""

    leaves: LeafSet
    update: Update | None  # None if the program itself left out the call of `GradScaler.step`


# Numbers. On a device they come late, and always in the order in which they were measured.


class LossMeasured(Struct):
    """`loss.value` has come."""

    loss: Loss


class Moment(enum.Enum):
    """When gradients were measured."""

    ARRIVED = enum.auto()  # in a backward, after the program's hooks
    RETURNED = enum.auto()  # by `autograd.grad`
    APPLIED = enum.auto()  # by an update: accumulated, unscaled and edited
    LEFT = enum.auto()  # in `.grad`, when a report was made


class GradientsMeasured(Struct):
    """Their norms have come. None stands for one that could not be taken."""

    moment: Moment
    step: int
    time: int
    norms: dict[Leaf, float | None]
    missing: LeafSet  # trainable and held by the update's optimizer, with no new gradient
    loss: Loss | None  # the latest before them
    zero: LeafSet = 0
    non_finite: LeafSet = 0
    left_range: Excursion | None = None  # if their norm before clipping is far above the first ones


class RowAdded(Struct):
    """All the numbers of an update have come, and are in the history."""

    row: Row


# The end


class Finishing(Struct):
    """A report is wanted. Numbers that are asked for now will have come by `Reporting`."""


class Crashed(Struct):
    """An exception is leaving the block."""

    error: BaseException


class Reporting(Struct):
    """A report is about to be made: write down whatever is pending. It may be mid-block."""

    ended_normally: bool
