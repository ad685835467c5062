"""Keeping the picture's paths true: two boxes are joined only if their operations are."""

from __future__ import annotations

import functools
import operator
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from graphscope._render.picture import Box, Picture, Sort
from graphscope._report.graph import Graph, Node, Role

_PLUMBING = re.compile(
    "(add|chunk|clone|contiguous|dropout|expand|flatten|getitem|permute|reshape|split|squeeze|t"
    "|transpose|unbind|unflatten|unsqueeze|view)(_|_as)?"
)


class _Neighbours:
    """The boxes before and after each box."""

    def __init__(self, picture: Picture, graph: Graph) -> None:
        self.before: defaultdict[Box, set[Box]] = defaultdict(set)
        self.after: defaultdict[Box, set[Box]] = defaultdict(set)
        for tail, head in picture.edges(graph):
            self.join(tail, head)

    def join(self, tail: Box, head: Box) -> None:
        if tail is not head:
            self.after[tail].add(head)
            self.before[head].add(tail)

    def is_in_loop(self, box: Box) -> bool:
        """Whether it is one of several boxes that the program really went round."""
        todo = [head for head in self.after[box] if head.repeats] if box.repeats else []
        seen = set(todo)
        for each in todo:
            todo += self.after[each] - seen
            seen |= self.after[each]
        return box in seen


def untangled(picture: Picture, graph: Graph) -> Picture:
    """Split each box in which some way in does not lead to every way out."""
    children = defaultdict(list)
    for node in graph.nodes:
        for parent in node.parents:
            children[parent].append(node.id)
    while True:
        neighbours, boxes = _Neighbours(picture, graph), []
        for box in picture.boxes:
            pieces = _pieces(box, picture, graph, children)
            boxes += [box] if len(pieces) < 2 or neighbours.is_in_loop(box) else pieces
        if len(boxes) == len(picture.boxes):
            return picture
        picture = replace(picture, boxes=sorted(boxes, key=lambda box: box.nodes[0].id))


def _pieces(box: Box, picture: Picture, graph: Graph, children: dict[int, list[int]]) -> list[Box]:
    if box.sort not in (Sort.CODE, Sort.MODULE) or box.copies > 1:
        return [box]
    operations = box.operations
    bits: dict[Box, int] = {}
    exits: dict[int, int] = {}  # a mask of the boxes that each one leads to, from within this one

    def exits_through(child: int) -> int:
        if child in exits:
            return exits[child]
        return bits.setdefault(picture.box_of[child], 1 << len(bits))

    for node in reversed(operations):
        exits[node.id] = _union(map(exits_through, children[node.id]))
    entries: defaultdict[Box, int] = defaultdict(int)
    for node in operations:
        for source in (picture.box_of[parent] for parent in node.parents):
            if source is not box and source.operations:
                entries[source] |= exits[node.id]
    if set(entries.values()) <= {_union(bits.values())}:
        return [box]
    for call in _calls(operations) if box.sort is Sort.MODULE else ():
        exits |= dict.fromkeys(call, _union(map(exits.__getitem__, call)))
    groups: defaultdict[int, list[Node]] = defaultdict(list)
    for node in operations:
        groups[exits[node.id]].append(node)
    pieces = [replace(box, nodes=nodes) for nodes in groups.values()]
    # The parameters go with a call that trains them.
    owner = max(pieces, key=lambda piece: piece.nodes[-1].id in graph.on_gradient_path)
    owner.nodes[:0] = [node for node in box.nodes if node.role is not Role.OPERATION]
    return pieces


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _calls(operations: list[Node]) -> Iterable[list[int]]:
    """A module's operations, in the groups that hang together."""
    call_of: dict[int, list[int]] = {}
    for node in operations:
        call = call_of[node.id] = [node.id]
        for parent in node.parents:
            if (other := call_of.get(parent, call)) is not call:
                smaller, call = sorted((call, other), key=len)
                call += smaller
                call_of |= dict.fromkeys(smaller, call)
    return {id(call): call for call in call_of.values()}.values()


def without_plumbing(picture: Picture, graph: Graph) -> Picture:
    """Leave out the boxes that only pass values on, unless they touch a finding or save edges."""
    neighbours, kept = _Neighbours(picture, graph), []
    for box in picture.boxes:
        before, after = neighbours.before[box], neighbours.after[box]
        is_chain = before and after and min(len(before), len(after)) == 1 and not before & after
        if (
            is_chain
            and _is_plumbing(box)
            and all(b.sort is not Sort.MARKED for b in before | after)
        ):
            for tail in before:
                neighbours.after[tail].remove(box)
                for head in after:
                    neighbours.before[head].discard(box)
                    neighbours.join(tail, head)
        else:
            kept.append(box)
    return replace(picture, boxes=kept)


def _is_plumbing(box: Box) -> bool:
    return box.sort in (Sort.CODE, Sort.MODULE) and all(
        node.role is Role.OPERATION and _PLUMBING.fullmatch(node.name) and not node.cut
        for node in box.nodes
    )
