"""What fills the memory, what piles up in it, and what holds on to that."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import Shape
from graphscope._facts.places import Site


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
