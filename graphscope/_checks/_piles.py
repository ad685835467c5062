"""What `graph-leak` and `memory-growth` share: one entry for each line that fills a pile."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.keepers import Keeper, keeper_of
from graphscope._facts.memory import Course, Growth, Pile, Use
from graphscope._facts.places import Site
from graphscope._report.names import counted, size_text


def piles(analysis: Analysis) -> list[Pile]:
    """The growing piles, except those that stopped growing or that a later backward used."""
    if analysis.facts.has_unknown_order:
        return []  # a step of one thread says nothing about the tensors of another
    found = (growth.pile for growth, _ in analysis.incidents(Growth))
    return [p for p in found if p.course is not Course.STOPPED and p.use is not Use.DIFFERENTIATED]


@dataclass
class Leak:
    """The piles that one line fills, such as a list in each of a model's layers."""

    piles: list[Pile]  # sorted by how fast they grow
    keeper: Keeper | None  # what holds the first pile

    @property
    def pile(self) -> Pile:
        return self.piles[0]

    @property
    def stored(self) -> Site | None:
        return self.keeper.site if self.keeper else None

    @property
    def made(self) -> Site | None:
        return self.pile.made.site if self.pile.made else None

    @property
    def site(self) -> Site | None:
        """The line that stores the tensors, or else the nearest line that was observed."""
        computed = self.pile.kept.site if self.pile.kept else None
        return self.stored or computed or next(iter(self._candidates), None)

    @property
    def _candidates(self) -> list[Site]:
        return self.keeper.candidates if self.keeper else []

    @property
    def label(self) -> str:
        return (
            "stored here" if self.stored else "computed here" if self.made else "may be stored here"
        )

    @property
    def spans(self) -> list[tuple[Site | None, str]]:
        stores = ((each, "may be stored here") for each in self._candidates)
        spans = [(self.made, "computed here"), *stores]
        line = self.site and self.site.place[:2]
        return [(site, label) for site, label in spans if site and site.place[:2] != line]

    @property
    def rate(self) -> str:
        """`memory grows by 19.5 MiB in each step`."""
        size, nodes = (sum(p.size for p in self.piles), sum(p.nodes for p in self.piles))
        parts = [size_text(size)] if size or not nodes else []
        parts += [counted(max(round(nodes), 1), "graph node")] if nodes else []
        return f"memory grows by {' and '.join(parts)} in each {self.pile.turn}"

    def value(self, analysis: Analysis) -> str:
        """What to call the stored tensors.

        A layer inside a `Sequential` has the line of the whole call, so that line's variable would
        name another tensor.
        """
        made = self.pile.made
        outer = made.call.parent if made and made.call else None
        shares_its_line = made and made.site and outer and made.site.place == outer.site.place
        if made and made.module and shares_its_line and self.pile.feeds_a_layer:
            return f"the output of {analysis.names.module(made.module)}"
        return analysis.names.value(made, "a tensor")

    def holder(self, verb: str) -> str:
        """The names of the holders followed by the verb, which agrees with them in number."""
        if self.keeper is None:
            return f"something that graphscope could not find {verb}s"
        if others := len(self.piles) - 1:
            return f"`{self.keeper.holder.name}` and {counted(others, 'other holder')} {verb}"
        return f"`{self.keeper.holder.name}` {verb}s"


def by_line(found: Iterable[Pile]) -> list[Leak]:
    """Group the piles by the line that fills them, with the fastest growth first."""
    leaks: dict[object, Leak] = {}
    for pile in sorted(found, key=lambda each: (-each.size, -each.nodes)):
        keeper = pile.holder and keeper_of(pile.holder, pile.kept, with_graph=pile.nodes > 0)
        leak = Leak([], keeper)
        line = Leak([pile], keeper).site
        key = (line.place[:2] if line else pile.holder, pile.hook, pile.turn)
        leaks.setdefault(key, leak).piles.append(pile)
    return list(leaks.values())
