"""The table of what is kept for backward."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._facts.flow import Module
from graphscope._facts.memory import Keeper, MemoryFacts
from graphscope._facts.places import Place
from graphscope._report.claims import locate
from graphscope._report.rows import MemoryRow


def rows(analysis: Analysis) -> Iterator[MemoryRow]:
    """A row for each line in each module, largest first. It points at the line's largest part."""
    sizes: Counter[tuple[object, str]] = Counter()
    places: dict[object, Place | None] = {}
    for (site, module, _), size in _kept(analysis):
        key: tuple[object, str] = (site and site.place[:2], analysis.names.path(module))
        sizes[key] += size
        places.setdefault(key, site and site.place)
    for key, size in sizes.most_common():
        place = places[key]
        yield MemoryRow(place and locate(place), key[1], size)


def saved_by_module(analysis: Analysis) -> dict[Module, int]:
    """Each module's own bytes, without those of its children."""
    sizes: Counter[Module] = Counter()
    for keeper, size in _kept(analysis):
        if keeper.module:
            sizes[keeper.module] += size
    return dict(sizes)


def _kept(analysis: Analysis) -> Iterator[tuple[Keeper, int]]:
    leaves = analysis.facts.leaves.all
    for keeper, size in analysis.section(MemoryFacts).kept.most_common():
        leaf = None if keeper.leaf is None else leaves[keeper.leaf]
        if not (leaf and (leaf.is_parameter or leaf.bit & analysis.parameters)):
            yield keeper, size
