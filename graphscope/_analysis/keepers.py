"""Who keeps a tensor beyond its step, and which line stores it there.

The holder was observed. The line is the statement that stores into that holder, so the source is
only asked where a known name is assigned or filled.
"""

from __future__ import annotations

from typing import NamedTuple

from graphscope._analysis.analysis import Analysis
from graphscope._facts.flow import Op
from graphscope._facts.memory import CarrierFacts, Holder
from graphscope._facts.places import Place, Site, is_installed
from graphscope._source import stores


class Keeper(NamedTuple):
    """A holder, and the lines that store into it."""

    holder: Holder
    site: Site | None  # None if no line was found, or if several are equally likely
    candidates: list[Site]  # those several
    accumulates: bool = False  # it holds an earlier step's tensor beside this step's


def keeper_of(holder: Holder, value: Op | None, *, with_graph: bool) -> Keeper:
    trail = _trail(value)
    places = stores.likeliest(holder, trail, with_graph=with_graph)
    own = next((place for place in trail if not is_installed(place.file)), None)
    by_line = {place[:2]: place for place in reversed(places)}
    sites = [Site(p, None, own if is_installed(p.file) else None) for p in by_line.values()]
    return Keeper(holder, sites[0], []) if len(sites) == 1 else Keeper(holder, None, sites[::-1])


def _trail(value: Op | None) -> list[Place]:
    sites = value.sites if value else ()
    return [place for site in sites for place in (site.place, site.caller) if place]


def carrier_of(analysis: Analysis, carried: Op | None, reused: Op | None) -> Keeper | None:
    """What brought `carried` into the step in which the operation `reused` took it.

    A state has been replaced by then, so its holder is known by the next result of the same line.
    """
    held = analysis.section(CarrierFacts).holders.get(carried.site, []) if carried else []
    holders = {holder for _, holder in held}
    read = {each for each in holders if any(stores.is_read_in(each, p) for p in _trail(reused))}
    ranked = []
    for op, holder in held:
        is_read = holder in read
        outlives_calls = holder.scope is None or holder.name != holder.identifier
        is_alike = carried is not None and op.module is carried.module
        if op is carried or (is_alike and (is_read or outlives_calls)):
            ranked.append(((op is not carried, not is_read, not outlives_calls), holder))
    if not ranked:
        return None
    best = min(ranked, key=lambda pair: pair[0])[1]
    ages = {op.id > carried.id for op, holder in held if carried and holder == best}
    return keeper_of(best, carried, with_graph=True)._replace(accumulates=len(ages) > 1)
