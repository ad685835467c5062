"""What a check hands to `_fix`: the sort of mistake, and the expressions that take part in it."""

from __future__ import annotations

import enum
from typing import NamedTuple

from graphscope._facts.places import Place


class Mistake(enum.Enum):
    """Each comment says what is at a hint's `place`, and then at its `others`."""

    EXPLICIT_CUT = enum.auto()  # `.detach()` or its like; the new leaf that was made of it
    PLAIN_SAMPLE = enum.auto()  # `.sample()` of a distribution that has `.rsample()`
    FIRST_ORDER_GRADIENT = enum.auto()  # `autograd.grad` without `create_graph=True`
    FUNCTION_CALL = enum.auto()  # a Function, such as a reentrant checkpoint, that hides its inputs
    CARRIED_STATE = enum.auto()  # a backward into an old graph; where the state was made, and used
    SUMMED_WITH_GRAPH = enum.auto()  # an addition to a running total
    STORED_WITH_GRAPH = enum.auto()  # a call that stores each step's value
    NEVER_CLEARED = enum.auto()  # the optimizer's step, whose gradients no `zero_grad` clears
    CLIPPED_WHILE_SCALED = enum.auto()  # a clip ahead of `unscale_`; the step that follows it
    NON_LEAF = enum.auto()  # what was computed from a parameter, and is kept in its place
    UNREGISTERED = enum.auto()  # a plain list or dict of modules
    IN_PLACE_WRITE = enum.auto()  # a write; the operation that saved the tensor; torch's own line


class FixHint(NamedTuple):
    """Where an edit would start. A cut that may be meant, such as `no_grad`, gets none."""

    mistake: Mistake
    place: Place
    others: tuple[Place | None, ...] = ()
    inferred: bool = False  # the link to the symptom was not observed
