"""Keeping the picture's paths true: two boxes are joined only if their operations are."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

from graphscope._facts import operations
from graphscope._facts.graph import walk
from graphscope._render.picture import Box, Picture, Sort
from graphscope._report.graph import Graph, Node, Role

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
