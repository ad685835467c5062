"""What a check hands to `_fix`: the sort of slip, and the expressions that take part in it."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphscope._facts.places import Place


@dataclass(frozen=True)
class FixHint:
    """Where an edit would start. A cut that may be meant, such as `no_grad`, gets none."""

    place: Place
    inferred: bool = field(default=False, kw_only=True)  # the link to the symptom was not observed


@dataclass(frozen=True)
class ExplicitCut(FixHint):
    """`.detach()`, `.item()` or their like, and the new leaf that was made of it."""

    rewrap: Place | None = None


class PlainSample(FixHint):
    """`.sample()` of a distribution that has `.rsample()`."""


class FirstOrderGradient(FixHint):
    """`autograd.grad` without `create_graph=True`."""


class FunctionCall(FixHint):
    """A custom Function, such as a reentrant checkpoint, that hides what its forward uses."""


@dataclass(frozen=True)
class CarriedState(FixHint):
    """The backward at `place` entered an earlier step's graph, through a state."""

    made: Place | None = None
    used: Place | None = None


class SummedWithGraph(FixHint):
    """An addition to a running total."""


class StoredWithGraph(FixHint):
    """A call that stores each step's value."""


class NeverCleared(FixHint):
    """The optimizer's step, whose gradients no `zero_grad` clears."""


@dataclass(frozen=True)
class ClippedWhileScaled(FixHint):
    """A clip ahead of `unscale_`, and the step that follows it."""

    step: Place


class NonLeaf(FixHint):
    """An expression that was computed from a parameter, and is kept in its place."""


class Unregistered(FixHint):
    """A plain list or dict of modules."""


@dataclass(frozen=True)
class InPlaceWrite(FixHint):
    """A write to a saved tensor, the operation that saved it, and torch's line if torch wrote."""

    save: Place | None = None
    torch_frame: Place | None = None
