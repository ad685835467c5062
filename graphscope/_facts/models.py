"""How the model was put together: what was built, dropped, repeated, or meant to stay fixed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import LeafSet, Module, Op
from graphscope._facts.incidents import Incident
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf, Optimizer


@dataclass(frozen=True)
class BareCall(Incident):
    """An operation stood as a statement, so that nothing took its result."""

    name: str
    has_twin: bool  # `name_` does it in place
    same_shape: bool  # as its first operand
    changed: bool  # the result is not that operand as it was
    op: Op | None = field(compare=False)


class Repeat(NamedTuple):
    """One parameter, or one layer with parameters, which a module holds in several places."""

    holder: Module
    name: str  # of the plain list that holds it, or "" if `holder` itself is the container
    member: Module | Leaf
    times: int


@dataclass
class LayerFacts:
    """The layers that the block built or met. The detector `Layers` writes it."""

    built: dict[Site, Module] = field(default_factory=dict)  # the first that each call made
    # Those of them that died when another took their attribute, and where that was set.
    replaced: dict[Module, Site] = field(default_factory=dict)
    repeats: dict[Repeat, None] = field(default_factory=dict)
    ran: dict[str, Module] = field(default_factory=dict)  # one of each class, by its name
    hooked: set[Module] = field(default_factory=set)
    files: set[str] = field(default_factory=set)  # of the program, as far as it was seen


class FreezeFlag(NamedTuple):
    """An attribute that is spelt like a way to freeze, and that torch does not read."""

    name: str
    module: Module | None = None  # that has it, unless a tensor does
    site: Site | None = None  # where it was seen being set, on an alias of the parameter


class StaleGradient(NamedTuple):
    """A frozen parameter whose `.grad` is not None, so that its optimizer goes on."""

    frozen_at: Site | None
    optimizer: Optimizer
    is_zero: bool


@dataclass
class FreezeFacts:
    """The leaves that moved, by what was to hold them still. The detector `Freezes` writes it."""

    moved: dict[FreezeFlag | StaleGradient, LeafSet] = field(default_factory=dict)
    files: set[str] = field(default_factory=set)  # in which a flag may have been set


class MaskedDrift(NamedTuple):
    """Of a sample of one parameter's elements, those whose gradient the program set to zero."""

    site: Site  # the hook, or the write to `.grad`
    optimizer: Optimizer
    decays: bool
    let_through: int  # of those, in some other step
    moved: int  # of those, by a step, and were not put back


@dataclass
class MaskFacts:
    """By the leaf's index. The detector `MaskedRows` writes it."""

    drifts: dict[int, MaskedDrift] = field(default_factory=dict)


class EqualUnits(NamedTuple):
    """The latest look at a weight in which some units were equal after its first update."""

    units: int  # that were looked at
    copies: int  # that equal another, in their weights and in a gradient that is not zero
    steps: int


@dataclass
class SymmetryFacts:
    """By the leaf's index. The detector `Symmetry` writes it."""

    equal: dict[int, EqualUnits] = field(default_factory=dict)
    # Whole weights that equal an earlier one of their optimizer, and whose gradients do too.
    twins: dict[int, int] = field(default_factory=dict)
    initialised: dict[int, Site] = field(default_factory=dict)  # the last write before training


@dataclass
class ChecksumFacts:
    """Of each module's own parameters and buffers, by name. The detector `Checksums` writes it."""

    first: dict[Module, dict[str, str | None]] = field(default_factory=dict)
    last: dict[Module, dict[str, str | None]] = field(default_factory=dict)  # of those alive
    replicated: dict[Module, Module] = field(default_factory=dict)  # each with its DDP wrapper

    def has_changed(self, leaf: Leaf) -> bool:
        first, last = (
            sums.get(leaf.module, {}).get(leaf.name) if leaf.module else None
            for sums in (self.first, self.last)
        )
        return bool(first and last and first != last) and leaf.replaces is None


@dataclass
class BufferFacts:
    """The detector `Buffers` writes it."""

    owners: dict[int, tuple[Module, str]] = field(default_factory=dict)  # by the operation's id
