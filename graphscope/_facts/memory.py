"""What fills the memory, what piles up in it, and what holds on to that."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import Op, Shape
from graphscope._facts.incidents import Incident
from graphscope._facts.places import Place, Site


class Holder(NamedTuple):
    """A variable, an attribute or a container through which the program holds a tensor."""

    name: str  # such as `trainer.outputs["loss"]`
    identifier: str  # its last attribute, or else its variable: `outputs`
    key: str | None  # the string that it ends with, if it ends with one: "loss"
    scope: Place | None  # of the variable; None if the identifier is an attribute
    classes: tuple[str, ...]  # of the object that has the attribute, with its bases
    files: tuple[str, ...]  # in which a statement may store into it


@dataclass
class CarrierFacts:
    """What held tensors with a graph when a backward failed. The detector `Carriers` writes it."""

    # By the line that computed the tensor, because a state has been replaced by its successor.
    holders: dict[Site | None, list[tuple[Op, Holder]]] = field(default_factory=dict)
    of_earlier_steps: set[int] = field(default_factory=set)  # ids of values that a step carried on


# Tensors that pile up.


class Turn(enum.StrEnum):
    """What repeats in a loop."""

    STEP = "step"
    BACKWARD = "backward pass"  # in a block that has had no update
    FORWARD = "forward pass"  # with no backward in between, as in an evaluation


class Course(enum.Enum):
    """What has become of a pile since it was found."""

    GROWING = enum.auto()
    STOPPED = enum.auto()  # as a window or a cache does
    EMPTIED = enum.auto()


class Use(enum.Enum):
    """How a later computation has used a pile."""

    DIFFERENTIATED = enum.auto()
    READ_BY_MODEL = enum.auto()  # as a cache of keys and values is
    READ = enum.auto()


@dataclass(eq=False)
class Pile:
    """Tensors or graphs of which one holder has had more and more."""

    holder: Holder | None  # None if the program's variables do not lead to them
    hook: Place | None  # the saved-tensor hook through which they hold themselves
    kept: Op | None  # one of the tensors
    made: Op | None  # the same, or the value of which it is a detached copy
    turn: Turn
    size: float  # the bytes that each turn adds
    saved: float  # those of them that only the graph keeps
    nodes: float  # of autograd's graph, that each turn adds
    is_chain: bool  # it is one tensor, whose graph gets longer
    is_spent: bool  # a backward has freed its graphs, so no other backward can use them
    in_eval: bool  # the model was in `eval()` mode
    feeds_a_layer: bool  # the value is an inner activation of a model
    module_hooks: tuple[Place, ...] = ()  # the functions that were forward hooks
    course: Course = Course.GROWING
    use: Use | None = None
    saw_the_end: bool = False  # of the block, so nothing can use it later


@dataclass(frozen=True)
class Growth(Incident):
    """A pile of tensors from `site` was found. The detector keeps the pile up to date."""

    pile: Pile


# What is alive at one moment.


class Category(enum.StrEnum):
    """What a storage is used for."""

    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer state"
    SAVED = "saved for backward"
    OTHER = "other"


class Phase(enum.StrEnum):
    """The part of a step that is running."""

    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"


class Allocation(NamedTuple):
    """One storage, with the line that made it and the shape of its tensor."""

    category: Category
    site: Site | None
    shape: Shape
    size: int  # in bytes
    name: str  # by which the program reached it, if it was found among the variables


@dataclass
class PeakFacts:
    """What was alive on one device at one moment.

    The detector `Peak` writes it under `memory=True`. After an out-of-memory error, the detector
    `OutOfMemory` replaces it with what was alive when the allocation failed.
    """

    alive: list[Allocation] = field(default_factory=list)
    device: str = ""
    step: int = 0
    phase: Phase = Phase.FORWARD
    site: Site | None = None  # in backward, the forward line of the node that was running
    allocated: int | None = None  # bytes, according to the device's allocator
    failed: bool = False
    requested: int | None = None  # the bytes that the allocator refused
