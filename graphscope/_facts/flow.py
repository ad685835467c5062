"""The flow of values, which goes on where autograd's graph stops.

Each value carries a summary of its past: the leaves that it has a path to (`leaves`), and the
leaves that shaped it but lie behind a cut (`detached_leaves`). So a backward is judged by its
root alone, and no value keeps its history alive.
"""

from __future__ import annotations

import enum
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from msgspec import Struct

from graphscope._facts import operations
from graphscope._facts.places import ClassSource, Place, Site

LeafSet: TypeAlias = int  # a set of leaves: bit i stands for the leaf with index i
Shape: TypeAlias = tuple[int, ...]
DetachedLeaves: TypeAlias = Mapping["Cut", LeafSet]

NOTHING_DETACHED: DetachedLeaves = MappingProxyType({})
BEFORE_THE_TRACE = -1
NO_GRAPH = sys.maxsize  # the `oldest_op_id` of a value that has no graph behind it


def bits(mask: LeafSet) -> Iterator[int]:
    """Yield the index of each leaf in the set, lowest first."""
    digits, index = bin(mask)[:1:-1], -1
    while (index := digits.find("1", index + 1)) >= 0:
        yield index


def union(masks: Iterable[LeafSet]) -> LeafSet:
    total = 0
    for mask in masks:
        total |= mask
    return total


def merge(first: DetachedLeaves, second: DetachedLeaves) -> DetachedLeaves:
    """Join two summaries. They are never changed in place, so most values can share one."""
    if not first:
        return second
    joined = None
    for cut, mask in second.items():
        known = first.get(cut, 0)
        if known | mask != known:
            joined = joined or dict(first)
            joined[cut] = known | mask
    return joined or first


class CutKind(enum.IntEnum):
    """The ways to leave the graph, the one most likely to be a slip first."""

    BACKWARD_NONE = enum.auto()  # a custom backward returned None
    EXPLICIT = enum.auto()  # detach, item, numpy, ...
    FIRST_ORDER = enum.auto()  # autograd.grad without create_graph
    NO_GRAD = enum.auto()
    INFERENCE = enum.auto()
    SAMPLE = enum.auto()  # Distribution.sample where rsample exists
    SAMPLER = enum.auto()  # stays on the graph, with a derivative of zero
    FUNCTION = enum.auto()  # ran inside a custom Function, as reentrant checkpointing does
    DISCRETE = enum.auto()
    FROZEN = enum.auto()
    # These cut nothing. They travel with the value to show where it has been.
    REWRAP = enum.auto()
    HIGHER_ORDER = enum.auto()
    COMPILED = enum.auto()

    @property
    def cuts(self) -> bool:
        return self < CutKind.REWRAP

    @property
    def is_region(self) -> bool:
        """Whether it takes a whole stretch of operations off the graph, and not one value."""
        return self in (CutKind.NO_GRAD, CutKind.INFERENCE, CutKind.SAMPLE, CutKind.FUNCTION)


class Reentry(enum.IntEnum):
    """How graphscope knows that a value which left torch has come back, the surest way last."""

    NOT_SEEN = enum.auto()
    INFERRED_FROM_SOURCE = enum.auto()
    OBSERVED = enum.auto()


@dataclass(eq=False, slots=True)
class Cut:
    """All the times that one line took values off the graph in one way.

    Only the methods below change a cut, so they are the whole list of what can happen to one.
    """

    kind: CutKind
    name: str
    site: Site | None
    effect: Site | None = None  # the first operation affected, where `site` only set a mode
    callers: tuple[Place, ...] = ()

    count: int = 0
    latest: int = 0  # the time
    leaves: LeafSet = 0  # the leaves behind it
    source_op_ids: tuple[int, ...] = ()  # of the value that it last cut, and of that sum's operands
    of_computed: bool = False  # it has cut a value that an operation had put on the graph

    losses: int = 0  # backward passes whose loss it had a part in
    first_loss: int = -1  # the time of the first of those
    last_loss: int = -1
    in_loss: LeafSet = 0  # the leaves behind it whose value went on into such a loss
    bypassed: LeafSet = 0  # those of these that the same backward reached by another path

    escapes: bool = False  # the value left torch altogether
    reentry: Reentry = Reentry.NOT_SEEN
    added_back: bool = False  # to the value that it was cut from, as in a straight-through
    scored: bool = False  # the value is a sample, whose log-probability was taken

    def note_first_effect(self, site: Site | None, callers: tuple[Place, ...] = ()) -> None:
        self.effect, self.callers = site, callers

    def note_leaves(self, leaves: LeafSet) -> None:
        self.leaves |= leaves

    def note_call(self, leaves: LeafSet, time: int) -> None:
        self.count += 1
        self.latest = time
        self.leaves |= leaves

    def note_value(self, value: Op) -> None:
        """`value`, which is on the graph, is what the cut has just taken off it."""
        self.source_op_ids = (value.id, *(value.parents if value.name in operations.SUMS else ()))
        self.of_computed |= value.leaf is None

    def note_loss(self, behind: LeafSet, reached: LeafSet, time: int) -> None:
        """A backward pass begins at a value that depends on the leaves `behind` this cut."""
        self.losses += 1
        self.first_loss, self.last_loss = time if self.losses == 1 else self.first_loss, time
        self.in_loss |= behind
        if behind & reached == behind:
            self.bypassed |= behind

    def note_escape(self) -> None:
        self.escapes = True

    def note_reentry(self, reentry: Reentry) -> None:
        self.reentry = max(self.reentry, reentry)

    def note_added_to(self, op_ids: set[int]) -> None:
        """`x + (y - x).detach()` and its kin: the constant is there to set the value."""
        if self.kind is CutKind.EXPLICIT and not op_ids.isdisjoint(self.source_op_ids):
            self.added_back = True

    def note_scored(self) -> None:
        self.scored = True


class DetachedTerm(NamedTuple):
    """An addend of a scalar sum that depends on leaves which it has no path to."""

    site: Site
    leaves: LeafSet
    detached_leaves: tuple[tuple[Cut, LeafSet], ...]
    judges_sample: bool = False  # it is a network's value of a sample


@dataclass(eq=False, slots=True)
class Module:
    """One `nn.Module`."""

    class_name: str
    name: str = ""  # the attribute that holds it; for a root, the variable
    parent: Module | None = None
    classes: tuple[ClassSource, ...] = ()
    is_collection: bool = False  # a ModuleList or ModuleDict
    in_plain_container: bool = False  # the parent holds it where torch does not look
    compiled: bool = False
    scripted: bool = False
    newer_class: ClassSource | None = None  # that has taken its class's name since
    allows_unused: bool = False  # find_unused_parameters=True
    sharded: bool = False  # by FSDP
    slots: dict[str, int] = field(default_factory=dict)  # its own leaves, by attribute
    named_in: Place | None = None  # a line in the scope of a root's variable
    defined: Site | None = None
    called: Site | None = None

    def lineage(self) -> Iterator[Module]:
        """Yield this module, then its ancestors."""
        module: Module | None = self
        while module is not None:
            yield module
            module = module.parent


class ModuleCall(Struct, eq=False, gc=False):
    """One call of a module. A layer that runs twice in a step has two."""

    module: Module
    site: Site  # the line that called it
    parent: ModuleCall | None


@dataclass(eq=False, slots=True)
class Checkpoint:
    """One call of `torch.utils.checkpoint.checkpoint`."""

    site: Site
    is_reentrant: bool


class Result(NamedTuple):
    """One of the several tensors that an operation such as `chunk` returns."""

    id: int
    shape: Shape
    dtype: str


class Op(Struct, eq=False, gc=False):
    """One operation and the value that it made. `id` is also its time.

    A step makes thousands of these, which live long enough to set off full garbage collections. So
    the collector does not track them, and nothing that an `Op` refers to may refer back to one.
    """

    id: int
    name: str
    site: Site | None
    call: ModuleCall | None
    parents: tuple[int, ...]  # that made its operands, in their order
    shape: Shape | None
    leaves: LeafSet  # zero for a value that is off the graph
    detached_leaves: DetachedLeaves
    oldest_op_id: int = NO_GRAPH  # the oldest operation in its graph
    dtype: str = ""
    grad_fn: str | None = None
    sees_data: bool = False  # it depends on a batch, and not on weights and numbers alone
    origin: object = None  # shared by the values that are alike as operands. `Repeats` sets it.
    cut: Cut | None = None  # set on the operation that leaves the graph
    gradless: bool = False  # ran with grad mode off
    leaf: int | None = None  # set on the stand-in for a leaf
    results: tuple[Result, ...] = ()  # all of them, if there are several; the first has its id
    result_ids: Mapping[int, int] | None = None  # by each of those tensors' `id`
    overwrites: int | None = None  # the id of the operand whose tensor it changed in place
    operands: tuple[int, ...] = ()  # `parents` by the ids of `results`, if a parent has those
    checkpoint: Checkpoint | None = None  # the reentrant one whose function ran it
    returns: Checkpoint | None = None  # the reentrant one whose results it stands for

    @property
    def module(self) -> Module | None:
        return self.call.module if self.call else None

    @property
    def calls(self) -> Iterator[ModuleCall]:
        """The calls of modules that it ran in, the innermost first."""
        call = self.call
        while call:
            yield call
            call = call.parent

    @property
    def sites(self) -> Iterator[Site]:
        """Its own line, and then the calls of modules that led there."""
        if self.site:
            yield self.site
        yield from (call.site for call in self.calls)

    @property
    def is_data(self) -> bool:
        """Whether it owes nothing to any leaf: a batch, a mask or a constant."""
        return not self.leaves and not self.detached_leaves
