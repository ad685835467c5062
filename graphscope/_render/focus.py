"""The pieces that the SVG shows: which modules it opens, and which operations share a box."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from graphscope._facts.graph import walk
from graphscope._render import folding
from graphscope._render.calls import TOP, CallTree, item_of
from graphscope._render.folding import Box, Links, Picture, Piece
from graphscope._report.finding import line_of
from graphscope._report.graph import Graph, Node, Role
from graphscope._report.names import prefixes
from graphscope._report.report import Report

MAX_BOXES = 32  # leaves room for inputs and call-outs, in a picture of 40
MAX_OPERATIONS = 600  # in the full view
DOMINANT = 0.6  # of the operations: a module that ran so many is what the user came to see
_COMFORTABLE = 20
_SPARSE = 5
_EXAMPLES = 3  # of the places of one finding, so that it leaves room for the others


class View(NamedTuple):
    """A picture, the tree that it was folded from, and what its legend must say of it."""

    tree: CallTree
    picture: Picture
    is_detailed: bool = False
    remark: str = ""


def full(report: Report) -> View:
    graph = report.graph
    count = sum(node.role in (Role.OPERATION, Role.DATA) for node in graph)
    if count <= MAX_OPERATIONS:
        pieces = [Piece(item_of(node), [node]) for node in graph]
        picture = folding.connect([Box([each]) for each in pieces], _links(pieces))
        return View(CallTree(report, graph), picture, is_detailed=True)
    tree = CallTree(report, _essential(graph))
    view = View(tree, _folded(tree, set(tree.calls), _line, MAX_OPERATIONS // 2)[0])
    if len(view.picture.boxes) > MAX_OPERATIONS // 2:
        view = focus(report)
    remark = (
        f"The full view shows up to {MAX_OPERATIONS} operations, so these {count:,} are folded."
    )
    return view._replace(remark=remark)


def focus(report: Report) -> View:
    tree = CallTree(report, _essential(report.graph))
    opened = _around_findings(tree)
    picture, links = _folded(tree, opened, _line)
    while wider := _worth_opening(tree, picture):
        opened |= wider
        picture, links = _folded(tree, opened, _line)
    if len(picture.boxes) > _COMFORTABLE:
        picture, links = _folded(tree, opened, _function)
    if len(picture.boxes) > MAX_BOXES:
        picture = folding.connect(_in_stretches(tree, picture), links)
    return View(tree, picture)


def _essential(graph: Graph) -> list[Node]:
    """The parameters, and what leads to a loss or a finding. Data and dead ends are left out."""
    losses = [node for node in graph if node.is_loss] or [node for node in graph if node.live]
    leading = set(graph.ancestors([*losses, *(node for node in graph if node.marks)]))
    # A layer whose output is dropped is drawn where it ran.
    stranded = (n for n in graph if n.role is Role.PARAMETER and leading.isdisjoint(n.users))
    leading.update(graph.ancestors(u for n in stranded for u in n.users if u.call is not None))
    return [
        node
        for node in graph
        if node.marks or node.is_loss or node.role is Role.PARAMETER
        or (node in leading and node.role is not Role.DATA)
    ]  # fmt: skip


def _around_findings(tree: CallTree) -> set[str]:
    """The calls with a marked operation, and those of which only some parameters are at fault."""
    marked = (node for node in tree.shown if node.marks)
    opened = {item for node in marked for item in tree.trail(item_of(node))}
    at_fault = defaultdict(set)
    for node in tree.shown:
        for path in ("", *prefixes(node.name)) if node.role is Role.PARAMETER else ():
            at_fault[path].add(node.name in tree.accused)
    return opened | {item for item, call in tree.calls.items() if len(at_fault[call.module]) > 1}


def _worth_opening(tree: CallTree, picture: Picture) -> set[str]:
    """The calls of a module that is most of the step, or the largest in a picture of few boxes."""
    sizes: Counter[str] = Counter()
    items: defaultdict[str, set[str]] = defaultdict(set)
    containers = {tree.parent[item] for item in tree.calls if item in tree.nodes}
    for box in picture.boxes:
        modules = {tree.calls[each.item].module for each in box.pieces if each.item in containers}
        if len(modules) == 1:  # a run of several layers stays closed
            sizes[module := modules.pop()] += len(box.nodes)
            items[module].update(each.item for each in box.pieces)
    for module, size in sizes.most_common(1):
        is_dominant = size > DOMINANT * len(tree.nodes[TOP]) and len(picture.boxes) < _COMFORTABLE
        if is_dominant or len(picture.boxes) < _SPARSE:
            return items[module]
    return set()


def _line(node: Node) -> Hashable:
    return line_of(node.location)


def _function(node: Node) -> Hashable:
    return node.location and (node.location.file, node.location.function)


def _folded(
    tree: CallTree, opened: set[str], code: Callable[[Node], Hashable], crowd: int = MAX_BOXES
) -> tuple[Picture, Links]:
    pieces = _pieces(tree, opened, code)
    links = _links(pieces)
    return folding.connect(folding.fold(tree, pieces, links, crowd), links), links


def _links(pieces: list[Piece]) -> Links:
    piece_of = {node: piece for piece in pieces for node in piece.nodes}
    links = defaultdict(list)
    for user, head in piece_of.items():
        for operand in user.inputs:
            if (tail := piece_of.get(operand, head)) is not head:
                links[tail, head].append((operand, user))
    return links


def _pieces(tree: CallTree, opened: set[str], code: Callable[[Node], Hashable]) -> list[Piece]:
    """Each closed call, each stretch of code, and each parameter that such code reads."""
    pieces: dict[str, Piece] = {}
    code_of: dict[Node, Piece] = {}
    seen: defaultdict[Piece, set[Hashable]] = defaultdict(set)
    later = None
    for node in reversed(tree.nodes[TOP]):
        item = next(
            (each for each in tree.trail(item_of(node))[1:] if each not in opened), item_of(node)
        )
        piece = None
        if item == item_of(node) and node.role is Role.OPERATION and not node.marks:
            piece = _joined(tree, node, later, code_of, code)
            if piece is None or (node.dtype and (node.where, node.name) in seen[piece]):
                piece = pieces[item] = Piece(item, [])  # each turn of a loop is a piece of its own
            code_of[node] = piece
            seen[piece].add((node.where, node.name))
        (piece or pieces.setdefault(item, Piece(item, []))).nodes.append(node)
        later = node
    for piece in pieces.values():
        piece.nodes.reverse()
    in_the_open = {node for p in pieces.values() if p.item not in tree.calls for node in p.nodes}
    read = [
        Piece(item_of(node), [node])
        for node in tree.shown
        if node in tree.held and node not in in_the_open and tree.users(node)
        if node.marks or not in_the_open.isdisjoint(node.users)
    ]
    read.sort(key=lambda piece: tree.users(piece.nodes[0])[0].id)
    return [*read, *reversed(pieces.values())]


def _joined(
    tree: CallTree,
    node: Node,
    later: Node | None,
    code_of: dict[Node, Piece],
    code: Callable[[Node], Hashable],
) -> Piece | None:
    """The piece that has all the users of this operation, if it is of the same stretch of code.

    A piece then has only one result, so each arrow into it does lead to each arrow out of it.
    """
    if later in code_of and not (node.dtype or later.dtype) and node.where == later.where:
        return code_of[later]  # the nodes that one call of `autograd.grad` has made
    users = tree.users(node)
    targets = {code_of.get(user) for user in users}
    if len(targets) != 1 or node.is_loss or any(user.cut for user in users):
        return None
    is_same_call = tree.parent[item_of(node)] == tree.parent[item_of(users[0])]
    return targets.pop() if is_same_call and code(node) == code(users[0]) else None


def _in_stretches(tree: CallTree, picture: Picture) -> list[Box]:
    """Keep the boxes nearest to the findings, and join all that ran between two of them."""
    neighbours = defaultdict(list)
    for arrow in picture.arrows:
        neighbours[arrow.tail].append(arrow.head)
        neighbours[arrow.head].append(arrow.tail)
    marked = defaultdict(list)
    for box in picture.boxes:
        for mark in box.nodes[-1].marks:
            marked[mark.finding].append(box)
    nearest = [box for box in picture.boxes if any(n.is_loss for n in box.nodes)][-_EXAMPLES:]
    nearest += [
        box for n in range(_EXAMPLES) for boxes in marked.values() for box in boxes[n : n + 1]
    ]
    accused = (
        b for b in picture.boxes if any(n.name in tree.accused for n in tree.parameters(b.nodes))
    )
    nearest += itertools.islice(accused, _EXAMPLES)
    ranked = list(dict.fromkeys([*walk(nearest, neighbours.__getitem__), *picture.boxes]))

    def ran_at(box: Box) -> int:
        first = box.nodes[0]
        readers = tree.users(first) if first in tree.held else []
        return readers[0].id if readers else box.pieces[0].nodes[-1].id

    in_order, boxes = sorted(picture.boxes, key=ran_at), picture.boxes
    for count in range(MAX_BOXES - 1, 0, -1):
        boxes = []
        for is_kept, group in itertools.groupby(in_order, set(ranked[:count]).__contains__):
            members = list(group)
            if is_kept or len(members) == 1:
                boxes += members
            else:
                boxes.append(Box([p for box in members for p in box.pieces], is_stretch=True))
        if len(boxes) <= MAX_BOXES:
            break
    return boxes
