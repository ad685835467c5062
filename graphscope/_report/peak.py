"""`t.peak`: what was alive at the step's highest point, or when the memory ran out."""

from __future__ import annotations

from dataclasses import dataclass

from graphscope._report.finding import Location


@dataclass(frozen=True)
class PeakRow:
    """The live tensors that share a category, a shape and the line that made them."""

    category: str
    location: Location | None  # None for a tensor that was made before the block
    shape: tuple[int, ...]
    bytes: int  # of all of them together
    tensors: int = 1
    holder: str = ""  # the name of one of them, in backticks, if it has no location


@dataclass(frozen=True)
class PeakMoment:
    """When and where the rows of `t.peak` were alive."""

    device: str
    step: int
    phase: str  # "forward", "backward" or "update"
    location: Location | None
    allocated: int | None = None  # bytes, according to the device's allocator
    failed: bool = False  # an allocation failed at this moment
    requested: int | None = None  # the bytes that it asked for
