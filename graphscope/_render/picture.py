"""A picture before it is drawn: boxes of nodes, and the edges between them."""

from __future__ import annotations

import enum
import functools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from graphscope._facts import operations
from graphscope._facts.graph import walk
from graphscope._report.graph import Call, Graph, Node, Role


class Sort(enum.Enum):
    """What a box stands for."""

    MARKED = enum.auto()
    LOSS = enum.auto()
    MODULE = enum.auto()
    LEAF = enum.auto()
    CODE = enum.auto()


@dataclass(eq=False)
class Box:
    """Nodes of the graph that are drawn as one. `folding` makes it, and `labels` fills it."""

    sort: Sort
    title: str = ""  # of a module or leaf
    copies: int = 1  # layers that it stands for
    call: Call | None = None  # of its module; the first, if it stands for several
    nodes: list[Node] = field(default_factory=list)

    @functools.cached_property
    def operations(self) -> list[Node]:
        return [node for node in self.nodes if node.role in (Role.OPERATION, Role.DATA)]

    @property
    def parameters(self) -> list[str]:
        return [node.name for node in self.nodes if node.role is Role.PARAMETER]

    @functools.cached_property
    def rounds(self) -> int:
        """How often a loop came through here."""
        turns = {(n.module, n.where, n.name, n.call, n.parents) for n in self.operations}
        calls = Counter(turn[:3] for turn in turns)  # one operation may have several results
        return statistics.median_low(calls.values() or [1])

    @property
    def repeats(self) -> bool:
        return self.copies > 1 or self.rounds > 1


@dataclass
class Edge:
    """All the ways from one box straight to another, or through nodes that are left out."""

    flows: bool = False  # the gradient comes back along one of them
    is_direct: bool = False  # one of them passes nothing that is left out
    cut: Node | None = None  # the operation that takes one of them off the graph


@dataclass(frozen=True)
class Picture:
    """The boxes that `dot` draws. A node that is in none is left out, and edges bridge it."""

    boxes: list[Box]
    accused: dict[str, frozenset[int]]  # for each parameter, the findings that name it
    remark: str = ""
    is_trimmed: bool = False  # more than plumbing is left out

    @functools.cached_property
    def box_of(self) -> dict[int, Box]:
        return {node.id: box for box in self.boxes for node in box.nodes}

    def ties(self) -> list[tuple[Box, Box]]:
        """Pairs of different modules, the second of which uses a parameter of the first."""
        pairs = (
            (self.box_of[operand.id], head)
            for head in self.boxes
            for node in head.nodes
            for operand in node.inputs
            if _is_shared(operand, self.box_of.get(operand.id), head)
        )
        return list(dict.fromkeys((a, b) for a, b in pairs if a.title != b.title))

    def edges(self, graph: Graph) -> dict[tuple[Box, Box], Edge]:
        edges: defaultdict[tuple[Box, Box], Edge] = defaultdict(Edge)
        # The boxes that each node's value comes from, and whether the gradient goes back there.
        sources: dict[int, dict[Box, bool]] = {}
        for node in graph.nodes:
            head, is_on_path = self.box_of.get(node.id), node.id in graph.on_gradient_path
            passed: defaultdict[Box, bool] = defaultdict(bool)
            for parent in node.inputs:
                for tail, flows in sources[parent.id].items():
                    if head is None:
                        passed[tail] |= flows and is_on_path
                    elif tail is not head and not _is_shared(parent, tail, head):
                        edge = edges[tail, head]
                        edge.flows |= flows and is_on_path
                        edge.is_direct |= parent.id in self.box_of
                        if node.cut and (parent.live or node.marks):
                            edge.cut = edge.cut or node
            sources[node.id] = {head: is_on_path} if head else passed
        return _thinned(edges) if self.is_trimmed else edges


def _thinned(edges: dict[tuple[Box, Box], Edge]) -> dict[tuple[Box, Box], Edge]:
    """Drop the bridges that other edges imply. Past a residual stream, all would join all."""
    onward: defaultdict[Box, dict[Box, Edge]] = defaultdict(dict)
    for (tail, head), edge in edges.items():
        onward[tail][head] = edge
    for (tail, head), edge in edges.items():
        if edge.is_direct:
            continue
        del onward[tail][head]

        def ahead(box: Box, flows: bool = edge.flows) -> list[Box]:
            return [to for to, way in onward[box].items() if way.flows >= flows]

        if head not in walk([tail], ahead):
            onward[tail][head] = edge
    return {(tail, head): edge for (tail, head), edge in edges.items() if head in onward[tail]}


def _is_shared(operand: Node, tail: Box | None, head: Box) -> bool:
    """An arrow for a parameter that two module boxes use would look like a path for their data."""
    if operand.role is not Role.PARAMETER or tail is None or tail is head:
        return False
    return tail.sort is head.sort is Sort.MODULE and bool(tail.operations)


# Keeping the picture's paths true: two boxes are joined only if their operations are.

T = TypeVar("T")

_PLUMBING = operations.SAME_NUMBERS | operations.SLICES | operations.DROPOUTS | {"add", "add_"}


class _Neighbours:
    """The boxes before and after each box."""

    def __init__(self, picture: Picture, graph: Graph) -> None:
        self.before: defaultdict[Box, set[Box]] = defaultdict(set)
        self.after: defaultdict[Box, set[Box]] = defaultdict(set)
        for tail, head in picture.edges(graph):
            self.after[tail].add(head)
            self.before[head].add(tail)

    def is_in_loop(self, box: Box) -> bool:
        """Whether it is one of several boxes that the program really went round."""
        ahead = (head for head in self.after[box] if head.repeats)
        return box.repeats and box in walk(ahead, self.after.__getitem__)


def untangled(picture: Picture, graph: Graph, call_of: Callable[[Node], int | None]) -> Picture:
    """Split each box in which some way in does not lead to every way out. Calls stay whole."""
    while True:
        neighbours, boxes = _Neighbours(picture, graph), []
        for box in picture.boxes:
            pieces = _pieces(box, picture, graph, call_of)
            boxes += [box] if len(pieces) < 2 or neighbours.is_in_loop(box) else pieces
        if len(boxes) == len(picture.boxes):
            return picture
        picture = replace(picture, boxes=sorted(boxes, key=lambda box: box.nodes[0].id))


def _pieces(
    box: Box, picture: Picture, graph: Graph, call_of: Callable[[Node], int | None]
) -> list[Box]:
    if box.sort not in (Sort.CODE, Sort.MODULE) or box.copies > 1:
        return [box]
    path, box_of = graph.on_gradient_path, picture.box_of
    # The boxes that each operation leads to; each also with True, if the gradient comes back.
    exits: dict[Node, frozenset[tuple[Box, bool]]] = {}

    def exits_through(user: Node, node: Node) -> frozenset[tuple[Box, bool]]:
        head = box_of[user.id]
        found = exits[user] if user in exits else frozenset({(head, False), (head, True)})
        return found if node.id in path and user.id in path else _for_data(found)

    for node in reversed(box.operations):
        exits[node] = _union(exits_through(u, node) for u in node.users if u.id in box_of)
    drawn = _union(exits.values())
    entries = defaultdict(list)
    for node in box.operations:
        for operand in node.inputs:
            if box_of.get(operand.id, box) is not box and operand.role is Role.OPERATION:
                entries[operand].append(exits_through(node, operand))

    def reaches_all(operand: Node, ways: list[frozenset[tuple[Box, bool]]]) -> bool:
        return _union(ways) == (drawn if operand.id in path else _for_data(drawn))

    if all(reaches_all(*entry) for entry in entries.items()):
        return [box]
    together = defaultdict(list)
    for node in box.operations:
        call = call_of(node) if box.sort is Sort.MODULE else None
        together[node if call is None else call].append(node)
    groups: defaultdict[object, list[Node]] = defaultdict(list)
    for nodes in together.values():
        groups[_union(exits[node] for node in nodes)] += nodes
    pieces = [replace(box, nodes=sorted(nodes, key=lambda n: n.id)) for nodes in groups.values()]
    # The parameters go with a call that trains them.
    owner = max(pieces, key=lambda piece: piece.nodes[-1].id in path)
    owner.nodes[:0] = [node for node in box.nodes if node not in exits]
    return pieces


def _union(sets: Iterable[frozenset[T]]) -> frozenset[T]:
    return frozenset[T]().union(*sets)


def _for_data(exits: frozenset[tuple[Box, bool]]) -> frozenset[tuple[Box, bool]]:
    return frozenset(way for way in exits if not way[1])


def without_plumbing(picture: Picture, graph: Graph) -> Picture:
    """Leave out the boxes that only pass one value on, unless they touch a finding.

    A box in which two values meet stays, or what follows it would seem to take both.
    """
    neighbours = _Neighbours(picture, graph)

    def is_needed(box: Box) -> bool:
        before, after = neighbours.before[box], neighbours.after[box]
        is_chain = len(before) == 1 and after and not before & after
        is_marked = any(each.sort is Sort.MARKED for each in before | after)
        return is_marked or not (is_chain and _is_plumbing(box))

    return replace(picture, boxes=list(filter(is_needed, picture.boxes)))


def _is_plumbing(box: Box) -> bool:
    return box.sort in (Sort.CODE, Sort.MODULE) and all(
        node.role is Role.OPERATION and node.name in _PLUMBING and not node.cut
        for node in box.nodes
    )
