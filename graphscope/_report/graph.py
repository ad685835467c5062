"""The graph that a report carries: enough to draw it, and no tensor's values."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._facts.flow import Saved
from graphscope._report.finding import Location


class Role(enum.StrEnum):
    """What a node is."""

    OPERATION = "operation"
    PARAMETER = "parameter"
    LEAF = "leaf"  # requires grad, and is no parameter


class Mark(NamedTuple):
    """What a finding says of a node."""

    finding: int  # its index
    text: str


@dataclass(frozen=True)
class Node:
    """One operation or leaf."""

    id: int
    role: Role
    name: str
    parents: tuple[int, ...] = ()
    shape: tuple[int, ...] | None = None
    module: str = ""  # the path of the module that ran or holds it
    where: int | None = None  # an index into the graph's locations
    variable: str | None = None
    live: bool = True  # on autograd's graph
    cut: str | None = None  # how it left the graph
    is_loss: bool = False
    data: tuple[int, ...] | None = None  # the shape of an operand that is plain data
    saved: tuple[Saved, ...] = ()
    marks: tuple[Mark, ...] = ()


@dataclass(frozen=True)
class Graph:
    """A step's operations. `drawing` builds it; the picture and `why` read it."""

    nodes: tuple[Node, ...] = ()  # parents first
    locations: tuple[Location, ...] = ()
    modules: dict[str, str] = field(default_factory=dict)  # each path's class
    truncated: bool = False

    def location(self, node: Node) -> Location | None:
        return None if node.where is None else self.locations[node.where]

    @functools.cached_property
    def by_id(self) -> dict[int, Node]:
        return {node.id: node for node in self.nodes}

    @functools.cached_property
    def on_gradient_path(self) -> frozenset[int]:
        """The nodes that a loss has a path to."""
        wanted, found = {node.id for node in self.nodes if node.is_loss}, set()
        for node in reversed(self.nodes):
            if node.live and node.id in wanted:
                found.add(node.id)
                wanted.update(node.parents)
        return frozenset(found)
