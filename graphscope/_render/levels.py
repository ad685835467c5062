"""The graph as the page explores it: one level of boxes for each call of a module.

An item is a node (`n12`) or a call (`c3`). A level holds the operations that its call ran itself,
the calls that it made, and a port for each value that comes in or goes out.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from graphscope._report.graph import Graph, Node, Role
from graphscope._report.names import prefixes, without_index

TOP = "top"  # the level of the whole step
_SHORTEST_RUN = 3
_CROWDED = 120  # boxes in a level, past which the turns of a loop share theirs


class Slot(NamedTuple):
    """An item's place in a level."""

    item: str
    side: str = ""  # "from" or "to" for a port, whose item lies outside; "idle" if nothing uses it
    via: str = ""  # the module or operation beside this level that a port leads to


@dataclass
class Level:
    """What one call holds. For each pair of slots, `edges` has the nodes that join them."""

    slots: dict[Slot, None] = field(default_factory=dict)
    edges: dict[tuple[Slot, Slot], list[tuple[Node, Node]]] = field(default_factory=dict)

    def join(self, tail: Slot, head: Slot, nodes: tuple[Node, Node]) -> None:
        self.slots |= {tail: None, head: None}
        self.edges.setdefault((tail, head), []).append(nodes)


def item_of(node: Node) -> str:
    return f"n{node.id}"


class Levels(dict[str, Level]):
    """Every level of a graph, by its call's item."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.calls = {f"c{number}": call for number, call in enumerate(graph.calls)}
        self.parent = {
            i: TOP if c.parent is None else f"c{c.parent}" for i, c in self.calls.items()
        }
        self.nodes: defaultdict[str, list[Node]] = defaultdict(list)  # of each item, at any depth
        for node in graph:
            self.nodes[item_of(node)].append(node)
            if not _is_held(node):
                self._add(node)
        for node in filter(_is_held, graph):
            if not node.users:
                self._add_idle(node)

    def trail(self, item: str) -> list[str]:
        """From the top down to the item itself."""
        return [TOP] if item == TOP else [*self.trail(self.parent[item]), item]

    def _add(self, node: Node) -> None:
        item = item_of(node)
        self.parent[item] = TOP if node.call is None else f"c{node.call}"
        heads = self.trail(item)
        for outer, inner in itertools.pairwise(heads):
            self.nodes[outer].append(node)
            self.setdefault(outer, Level()).slots[Slot(inner)] = None
        for source in node.inputs:
            pair, origin = (source, node), item_of(source)
            if _is_held(source):
                self.parent.setdefault(origin, heads[-2])
                self[heads[-2]].join(Slot(origin), Slot(item), pair)
                continue
            tails = self.trail(origin)
            fork = sum(a == b for a, b in zip(tails, heads, strict=False))
            self[heads[fork - 1]].join(Slot(tails[fork]), Slot(heads[fork]), pair)
            for outer, inner in itertools.pairwise(heads[fork:]):
                self[outer].join(Slot(origin, "from", tails[fork]), Slot(inner), pair)
            for outer, inner in itertools.pairwise(tails[fork:]):
                self[outer].join(Slot(inner), Slot(heads[fork], "to", heads[fork]), pair)

    def _add_idle(self, node: Node) -> None:
        """A parameter that no operation read goes into the innermost module that did run."""
        around = {"", node.module, *prefixes(node.module)}
        hosts = (i for i, call in self.calls.items() if call.module in around and i in self)
        host = max(hosts, key=lambda item: len(self.calls[item].module), default=TOP)
        self.parent[item_of(node)] = host
        self.setdefault(host, Level()).slots[Slot(item_of(node), "idle")] = None

    def boxes(self, level: str, traits: Callable[[str], Hashable]) -> list[list[Slot]]:
        """The slots that share a box: a run of layers with equal `traits`, or a loop's turns."""
        boxes: list[list[Slot]] = []
        idle: defaultdict[str, list[Slot]] = defaultdict(list)
        run: list[Slot] = []  # the latest, which a port does not interrupt
        for slot in self[level].slots:
            if slot.side == "idle":
                idle[self.idle_module(slot.item)].append(slot)
            elif run and self._follows(level, run[-1], slot, traits):
                run.append(slot)
            else:
                boxes.append([slot])
                run = run if slot.side else boxes[-1]
        boxes = [b for run in boxes for b in ([run] if run[_SHORTEST_RUN - 1 :] else _apart(run))]
        if len(boxes) > _CROWDED:
            turns = defaultdict(list)
            for slot in itertools.chain(*boxes):
                turns[slot.side, self._site(slot.item)].append(slot)
            boxes = list(turns.values())
        return [*boxes, *idle.values()]

    def idle_module(self, item: str) -> str:
        """The outermost module that holds this parameter, inside the level that shows it."""
        host, name = self.calls.get(self.parent[item]), self.nodes[item][0].name
        depth = len(host.module) if host else 0
        return next((path for path in prefixes(name) if len(path) > depth), name)

    def _follows(
        self, level: str, one: Slot, other: Slot, traits: Callable[[str], Hashable]
    ) -> bool:
        return (
            all(slot.item in self.calls and not slot.side for slot in (one, other))
            and (one, other) in self[level].edges
            and self._site(one.item) == self._site(other.item)
            and traits(one.item) == traits(other.item)
        )

    def _site(self, item: str) -> Hashable:
        """What the turns of a loop have in common."""
        if call := self.calls.get(item):
            path = call.module.rstrip("0123456789")
            return call.where, without_index(path), self._graph.modules.get(call.module)
        node = self.nodes[item][0]
        return node.where, without_index(node.name), node.marks


def _is_held(node: Node) -> bool:
    """A parameter or a buffer is no input of its module, so it is drawn beside what reads it.

    Data that was made unseen counts as an input if it has a variable, or a layer takes it first.
    """
    if node.role is Role.DATA and node.module and node.call is None:
        return True
    if node.role is Role.DATA and not (node.location or node.parents or node.call is not None):
        takers = (user for user in node.users if user.parents[0] == node.id)
        is_input = (node.variable or "").isidentifier() or any(u.role != Role.DATA for u in takers)
        return not is_input
    return node.role is Role.PARAMETER


def _apart(run: list[Slot]) -> list[list[Slot]]:
    return [[slot] for slot in run]
