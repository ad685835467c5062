"""From thousands of operations to the few boxes that a person would put on a whiteboard."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from graphscope._render import paths
from graphscope._render.layers import Layers
from graphscope._render.picture import Box, Picture, Sort
from graphscope._report.finding import is_alarm
from graphscope._report.graph import Graph, Node, Role
from graphscope._report.names import counted
from graphscope._report.report import Report

MAX_BOXES = 32  # leaves room for inputs and call-outs, in a picture of 40
MAX_OPERATIONS = 600  # in the full view
_COMFORTABLE = 20
_SPARSE = 5
_EXAMPLES = 3  # of the places of one finding, so that it leaves room for the others


Key = Callable[[Node], tuple[Sort, Hashable, str, int]]


def full(report: Report) -> Picture:
    graph = report.graph
    count = sum(node.role is Role.OPERATION for node in graph.nodes)
    if count <= MAX_OPERATIONS:
        return _group(report, lambda node: (_plain_sort(node), node.id, node.name, 1))
    layers = Layers(report, _accused(report))
    layers.opened.update(graph.modules)
    picture = _group(report, _key(graph, layers, _by_line(graph)))
    if len(picture.boxes) > MAX_OPERATIONS // 2:
        picture = focus(report)
    remark = (
        f"Folded: the full view shows up to {MAX_OPERATIONS} operations, and there are {count:,}."
    )
    return replace(picture, remark=f"{remark} {picture.remark}".rstrip())


def focus(report: Report) -> Picture:
    graph = report.graph
    layers = Layers(report, _accused(report))

    def folded(code: Callable[[Node], Hashable]) -> Picture:
        return paths.without_plumbing(_group(report, _key(graph, layers, code)), graph)

    picture = folded(_by_line(graph))
    # A model that is all one box says nothing: look inside, while there is room.
    while len(picture.boxes) < _SPARSE and (largest := _largest_module(picture, layers)):
        layers.opened.add(largest)
        picture = folded(_by_line(graph))
    if len(picture.boxes) > _COMFORTABLE:
        picture = folded(_by_side(graph))
    return _trimmed(report, picture) if len(picture.boxes) > MAX_BOXES else picture


def _accused(report: Report) -> dict[str, frozenset[int]]:
    accused: dict[str, frozenset[int]] = {}
    for number, finding in enumerate(report.findings):
        for name in finding.parameters if is_alarm(finding) else ():
            accused[name] = accused.get(name, frozenset()) | {number}
    return accused


def _plain_sort(node: Node) -> Sort:
    if node.marks:
        return Sort.MARKED
    if node.is_loss:
        return Sort.LOSS
    return Sort.CODE if node.role is Role.OPERATION else Sort.LEAF


def _group(report: Report, key: Key) -> Picture:
    boxes: dict[Hashable, Box] = {}
    for node in report.graph.nodes:
        sort, identity, title, copies = key(node)
        box = boxes.get((sort, identity)) or boxes.setdefault(
            (sort, identity), Box(sort, title, copies)
        )
        box.nodes.append(node)
    return paths.untangled(Picture(list(boxes.values()), _accused(report)), report.graph)


def _key(graph: Graph, layers: Layers, code: Callable[[Node], Hashable]) -> Key:
    def key(node: Node) -> tuple[Sort, Hashable, str, int]:
        sort = _plain_sort(node)
        closed = layers.closed_around(node.module) if sort in (Sort.CODE, Sort.LEAF) else None
        title, copies = layers.title(closed or node.module)
        if closed:
            return Sort.MODULE, title, title, copies
        if sort is Sort.LEAF:
            name = title + node.name.removeprefix(node.module)
            return sort, name, name, copies
        if sort is Sort.CODE:
            return sort, (title, code(node)), title, copies
        findings = frozenset(mark.finding for mark in node.marks)
        return sort, (title, findings, node.where), title, copies

    return key


def _by_line(graph: Graph) -> Callable[[Node], Hashable]:
    """One box for each line; two, if a finding stands in the middle of it."""
    ahead = _next_to_marks(graph)

    def line(node: Node) -> Hashable:
        where = graph.location(node)
        return where and (where.file, where.line, node.id in ahead)

    return line


def _next_to_marks(graph: Graph) -> set[int]:
    """The operations that lead to a marked one from within its own line."""
    found: set[int] = set()
    for node in reversed(graph.nodes):
        if (node.marks or node.id in found) and (here := graph.location(node)):
            for parent in node.parents:
                there = graph.location(graph.by_id[parent])
                if there and (there.file, there.line) == (here.file, here.line):
                    found.add(parent)
    return found


def _by_side(graph: Graph) -> Callable[[Node], Hashable]:
    """One box for what a function does before a finding, and one for what it does after."""
    marked = [place for node in graph.nodes if node.marks and (place := graph.location(node))]
    borders = {(place.file, place.line) for place in marked}

    def side(node: Node) -> Hashable:
        where = graph.location(node)
        if where is None:
            return None
        passed = sum(file == where.file and line < where.line for file, line in borders)
        return where.file, where.function, passed, (where.file, where.line) in borders

    return side


def _largest_module(picture: Picture, layers: Layers) -> str | None:
    for box in sorted(picture.boxes, key=lambda box: -len(box.nodes)):
        closed = layers.closed_around(box.nodes[0].module) if box.sort is Sort.MODULE else None
        if closed and box.copies == 1 and any(node.module != closed for node in box.nodes):
            return closed
    return None


def _trimmed(report: Report, picture: Picture) -> Picture:
    """Keep the boxes nearest to the findings, and leave the others out."""
    neighbours = defaultdict(list)
    for tail, head in picture.edges(report.graph):
        neighbours[tail].append(head)
        neighbours[head].append(tail)
    marked = defaultdict(list)
    for box in picture.boxes:
        for mark in box.nodes[-1].marks:
            marked[mark.finding].append(box)
    nearest = [box for box in picture.boxes if box.sort is Sort.LOSS][-_EXAMPLES:]
    nearest += [
        box for n in range(_EXAMPLES) for boxes in marked.values() for box in boxes[n : n + 1]
    ]
    nearest += [b for b in picture.boxes if any(n in picture.accused for n in b.parameters)][:8]
    order = dict.fromkeys(nearest)
    for box in nearest:
        nearest += _unseen(neighbours[box], order)
    kept = set([*order, *_unseen(picture.boxes, order)][:MAX_BOXES])
    rest = sum(len(box.operations) for box in picture.boxes if box not in kept)
    remark = f"Left out: {counted(rest, 'more operation')}. Arrows pass over them."
    boxes = [box for box in picture.boxes if box in kept]
    return replace(picture, boxes=boxes, remark=remark, is_trimmed=True)


def _unseen(boxes: Iterable[Box], seen: dict[Box, None]) -> list[Box]:
    fresh = [box for box in dict.fromkeys(boxes) if box not in seen]
    seen.update(dict.fromkeys(fresh))
    return fresh
