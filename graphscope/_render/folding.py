"""Folding a graph into boxes and arrows, for the SVG and for the page alike.

The caller cuts the graph into *pieces*, such as calls of modules and lines of code. Pieces that
repeat then share a box. The arrows are exactly the edges between pieces, so each arrow exists, and
no edge is hidden: one that leads from a turn to the next is an arrow back, or from a box to itself.
"""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from graphscope._render import repeats, wording
from graphscope._render.calls import CallTree
from graphscope._report.graph import Graph, Node

_LONG_LOOP = 8  # turns
_MOST_UNFOLDED = 64  # turns, at each end of a run
_MOST_LENGTH = 4000  # boxes that all the arrows pass, which is what Graphviz's time depends on


@dataclass(eq=False)
class Piece:
    """Nodes that are always drawn together. `item` is the call, or else the last of the nodes."""

    item: str
    nodes: list[Node]
    port: str = ""  # "from" or "to", for an item outside the level that the page shows
    via: str = ""  # the item beside that level which a port leads to


# For each pair of pieces, the operands in the first and their users in the second.
Links: TypeAlias = Mapping[tuple[Piece, Piece], Sequence[tuple[Node, Node]]]


@dataclass(eq=False)
class Box:
    """One piece; or the same piece of each turn of a run; or else a stretch of other pieces."""

    pieces: list[Piece]
    run: Hashable = None  # the same for all the boxes of one run
    is_stretch: bool = False

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return [node for piece in self.pieces for node in piece.nodes]


class Flow(enum.StrEnum):
    """What becomes of the gradient on its way back along an arrow."""

    FLOWS = "flows"
    CUT = "cut"
    OFF = "off"


@dataclass
class Arrow:
    """All the edges from one box to another."""

    tail: Box
    head: Box
    edges: list[tuple[Node, Node]] = field(default_factory=list)
    links: int = 0  # pairs of pieces
    leads_back: bool = False  # to a later turn

    @property
    def label(self) -> str:
        """An arrow with no label enters a run at its first turn, or leaves it at its last."""
        if self.leads_back:
            return "next"
        if self.tail.is_stretch or self.head.is_stretch:
            return ""
        fewest, most = sorted((len(self.tail.pieces), len(self.head.pieces)))
        usual = fewest if self.tail.run == self.head.run else 1  # within a run, one in each turn
        return "" if self.links <= usual else "each" if self.links >= most else "some"


@dataclass(frozen=True)
class Picture:
    """Boxes, in the order in which they ran, and the arrows between them."""

    boxes: list[Box]
    arrows: list[Arrow]


def flow_of(graph: Graph, edges: Iterable[tuple[Node, Node]]) -> Flow:
    path, flow = graph.on_gradient_path, Flow.OFF
    for tail, head in edges:
        if tail.id in path and head.id in path:
            return Flow.FLOWS
        if head.cut and (tail.live or head.marks):
            flow = Flow.CUT
    return flow


def hidden_cuts(graph: Graph, picture: Picture) -> dict[Box, list[str]]:
    """For each box, the cuts that no dashed arrow shows, because they lie inside the box.

    A cut is hidden too if it shares its arrow with an edge along which the gradient flows.
    """
    dashed = (each for each in picture.arrows if flow_of(graph, each.edges) is Flow.CUT)
    shown = {head for arrow in dashed for _, head in arrow.edges}
    return {
        box: wording.cuts(graph, (node for node in box.nodes if node.cut and node not in shown))
        for box in picture.boxes
    }


def fold(tree: CallTree, pieces: Sequence[Piece], links: Links, crowd: int) -> list[Box]:
    """Past `crowd` boxes, a long loop is folded even if its turns differ in shape or in wiring."""
    boxes = [Box([piece]) for piece in pieces]
    # A stack of layers inside a loop is found once the loop has been folded.
    while len(fewer := _with_runs_folded(tree, boxes, links)) < len(boxes):
        boxes = fewer
    return _by_site(tree, boxes) if len(boxes) > crowd else boxes


def _with_runs_folded(tree: CallTree, boxes: list[Box], links: Links) -> list[Box]:
    def likeness(box: Box) -> Hashable:
        first = box.pieces[0]
        return box.run, first.port, len(box.pieces), tree.likeness(first.item, first.nodes)

    numbers = {box: number for number, box in enumerate(boxes)}
    kinds = {
        (numbers[each.tail], numbers[each.head]): (flow_of(tree.graph, each.edges), each.links)
        for each in connect(boxes, links).arrows
    }
    folded = dict(enumerate(boxes))
    for run in repeats.find(list(map(likeness, boxes)), kinds):
        outermost = boxes[run.start].run or object()
        for column in run.columns():
            pieces = [piece for number in column for piece in folded.pop(number).pieces]
            folded[column[0]] = Box(sorted(pieces, key=lambda p: p.nodes[-1].id), outermost)
    return [folded[number] for number in sorted(folded)]


def _by_site(tree: CallTree, boxes: list[Box]) -> list[Box]:
    sites = defaultdict(list)
    for box in boxes:
        first = box.pieces[0]
        sites[first.port, tree.site(first.item, first.nodes)].append(box)
    for alike in sites.values():
        if len(alike) >= _LONG_LOOP:
            alike[0].pieces, alike[0].run = [p for box in alike for p in box.pieces], "loop"
            for box in alike[1:]:
                box.pieces = []
    return [box for box in boxes if box.pieces]


def connect(boxes: list[Box], links: Links) -> Picture:
    box_of = {piece: box for box in boxes for piece in box.pieces}
    order = {box: number for number, box in enumerate(boxes)}
    arrows: dict[tuple[Box, Box], Arrow] = {}
    for (tail_piece, head_piece), edges in links.items():
        tail, head = box_of[tail_piece], box_of[head_piece]
        if tail is head and tail.is_stretch:
            continue
        arrow = arrows.get((tail, head)) or arrows.setdefault((tail, head), Arrow(tail, head))
        arrow.edges += edges
        arrow.links += 1
        arrow.leads_back = head.run is not None and order[head] <= order[tail]
    return Picture(boxes, list(arrows.values()))


def unfolded(boxes: list[Box], pieces: Sequence[Piece], links: Links) -> list[Box]:
    """A box for each piece of each run. A run too long to lay out keeps its middle folded."""
    order = {piece: number for number, piece in enumerate(pieces)}
    ends = _MOST_UNFOLDED
    while True:
        opened = [part for box in boxes for part in _split(box, ends)]
        opened.sort(key=lambda box: order[box.pieces[0]])
        rank = {piece: number for number, box in enumerate(opened) for piece in box.pieces}
        arrows = {(rank[tail], rank[head]) for tail, head in links}
        if ends == 1 or sum(abs(head - tail) for tail, head in arrows) <= _MOST_LENGTH:
            return opened
        ends //= 2


def _split(box: Box, ends: int) -> list[Box]:
    pieces = box.pieces
    if len(pieces) <= 2 * ends + 1:
        return [Box([each]) for each in pieces]
    singles = (Box([each]) for each in (*pieces[:ends], *pieces[-ends:]))
    return [*singles, Box(pieces[ends:-ends], box.run)]
