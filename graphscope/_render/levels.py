"""The pieces that the page shows: one level for each call of a module.

A level holds the operations that its call ran itself, the calls that it made, the parameters that
it read, and a port for each value that comes in or goes out.
"""

from __future__ import annotations

import itertools

from graphscope._render.calls import TOP, CallTree, item_of
from graphscope._render.folding import Piece
from graphscope._report.graph import Node


class Level:
    """What one call holds."""

    def __init__(self, tree: CallTree) -> None:
        self._tree = tree
        self._pieces: dict[tuple[str, str, str], Piece] = {}
        self.links: dict[tuple[Piece, Piece], list[tuple[Node, Node]]] = {}

    def piece(self, item: str, port: str = "", via: str = "") -> Piece:
        key = item, port, via
        if key not in self._pieces:
            self._pieces[key] = Piece(item, self._tree.nodes[item], port, via)
        return self._pieces[key]

    def link(self, tail: Piece, head: Piece, edge: tuple[Node, Node]) -> None:
        self.links.setdefault((tail, head), []).append(edge)

    @property
    def pieces(self) -> list[Piece]:
        """Ports and parameters stand apart, because only a loop's first turn would meet them."""

        def position(piece: Piece) -> int:
            if piece.port:
                return 0 if piece.port == "from" else 3
            return 1 if self._tree.held.issuperset(piece.nodes) else 2

        return sorted(self._pieces.values(), key=position)


class Levels(dict[str, Level]):
    """Every level of a graph, by the item that opens to it."""

    def __init__(self, tree: CallTree) -> None:
        self.tree = tree
        for node in tree.nodes[TOP]:
            heads = tree.trail(item_of(node))
            for outer, inner in itertools.pairwise(heads):
                self[outer].piece(inner)
        for node in tree.nodes[TOP]:
            for operand in node.inputs:
                self._link(operand, node)

    def __missing__(self, item: str) -> Level:
        return self.setdefault(item, Level(self.tree))

    def _link(self, operand: Node, user: Node) -> None:
        edge, origin, heads = (operand, user), item_of(operand), self.tree.trail(item_of(user))
        if operand in self.tree.held:
            level = self[heads[-2]]
            level.link(level.piece(origin), level.piece(heads[-1]), edge)
            return
        tails = self.tree.trail(origin)
        fork = sum(a == b for a, b in zip(tails, heads, strict=False))
        level = self[heads[fork - 1]]
        level.link(level.piece(tails[fork]), level.piece(heads[fork]), edge)
        for outer, inner in itertools.pairwise(heads[fork:]):
            level = self[outer]
            level.link(level.piece(origin, "from", tails[fork]), level.piece(inner), edge)
        for outer, inner in itertools.pairwise(tails[fork:]):
            level = self[outer]
            level.link(level.piece(inner), level.piece(heads[fork], "to", heads[fork]), edge)
