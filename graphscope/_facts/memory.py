"""What the graphs kept for their backward passes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import Module
from graphscope._facts.places import Site


class Keeper(NamedTuple):
    """The line and the module whose operation was the first to save a storage."""

    site: Site | None
    module: Module | None
    leaf: int | None  # whose values the storage holds: it may turn out to be a parameter


@dataclass
class MemoryFacts:
    """The detector `Memory` writes it."""

    # The most that each kept in any one of the graphs that were measured.
    kept: Counter[Keeper] = field(default_factory=Counter)
