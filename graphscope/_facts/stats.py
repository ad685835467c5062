"""The one summary of a tensor's elements."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """`zeros` and `non_finite` are shares, from 0 to 1."""

    min: float
    max: float
    mean: float
    std: float
    norm: float
    zeros: float
    non_finite: float

    def __str__(self) -> str:
        text = f"{self.min:.4g}"
        if self.min < self.max:
            text = f"{self.min:.3g}..{self.max:.3g}, mean {self.mean:.3g}, std {self.std:.3g}"
            text += f", {self.zeros:.0%} zeros" * bool(self.zeros)
        return text + f", {self.non_finite:.0%} not finite" * (0 < self.non_finite < 1)
