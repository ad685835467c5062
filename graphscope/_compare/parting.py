"""Where two runs part, and the words that all the searches use for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from graphscope._compare.pairing import factor
from graphscope._facts.stats import Stats, distance, unordered_distance
from graphscope._report.finding import Location
from graphscope._report.graph import Graph, Node, Role


@dataclass
class Parting:
    """What a search has found. `location` and `spans` are in the other run."""

    where: str  # completes "the runs part in step 1, in ..."
    how: str
    fix: str
    location: Location | None = None
    counterpart: Location | None = None  # in the reference
    spans: list[Location | None] = field(default_factory=list)
    node: Node | None = None
    parameters: tuple[str, ...] = ()


def labelled(location: Location | None, label: str) -> Location | None:
    return location and replace(location, label=label)


def lines_of(graph: Graph, node: Node) -> list[Location]:
    """Its own line, and then the calls of modules that led there."""
    calls = (graph.calls[call].where for call in graph.enclosing_calls(node))
    return [graph.locations[at] for at in (node.where, *calls, node.caller) if at is not None]


def name_of(node: Node) -> str:
    if node.role in (Role.PARAMETER, Role.LEAF):
        return f"`{node.name}`"
    return f"`{node.variable}`" if node.variable else f"the result of `{node.name}`"


def inside(node: Node) -> str:
    return f" of `{node.module}`" * bool(node.module)


def listed(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))[:4]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def difference(value: Stats | None, reference: Stats | None) -> str:
    """Completes a sentence whose subject is the other run's value."""
    if value is None or reference is None or value.size != reference.size:
        return "has no equal in the reference"
    if value.size == 1:
        return f"is {value.mean:.6g}, against {reference.mean:.6g} in the reference"
    if value.non_finite != reference.non_finite:
        return f"is {value.non_finite:.0%} NaN or infinite, against {reference.non_finite:.0%}"
    if not value.norm:
        return "is all zeros, unlike the reference's"
    if times := factor(value, reference):
        return f"is {times:.4g} times the reference's"
    apart = distance(value, reference)
    if apart > 0.05 and unordered_distance(value, reference) < 1e-5:
        return "has the reference's values in another order"
    return f"differs by {100 * apart:.2g}%" if apart < 0.99 else "is nothing like the reference's"
