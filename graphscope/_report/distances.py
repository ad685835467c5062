"""The table of a `diff`: how far apart two runs are in each layer."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class DistanceRow:
    """One layer. A distance is the norm of a difference, relative to the size of the values.

    It is 0 for equal values and 1 for unrelated ones, and None where nothing was compared.
    """

    name: str
    output: float | None = None
    gradient: float | None = None  # of its parameters, as the update used them
    update: float | None = None
