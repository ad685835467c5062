"""Which variables receive a result, through unpacking and through `return`."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from graphscope._facts.places import Place
from graphscope._source import files
from graphscope._source.files import Function, Source
from graphscope._source.lookup import short_text

_FIELDS = {"values": 0, "indices": 1}  # of what `max`, `topk`, `sort` and their like return


class Position(NamedTuple):
    """Where a tensor stands among the results of an expression."""

    at: int = 0
    among: int = 1


class Destination(NamedTuple):
    """What a statement does with one result of an expression."""

    variable: str | None = None
    returned: Position | None = None  # among the results of the function around the statement


class Assignments:
    """Answers from the source, and remembers each answer. It lasts for one trace or one report."""

    def __init__(self) -> None:
        self._known: dict[tuple[Place, Position], Destination] = {}

    def destination(self, place: Place, position: Position) -> Destination:
        if (place, position) not in self._known:
            found = files.find(place)
            self._known[place, position] = _follow(*found, position) if found else Destination()
        return self._known[place, position]

    def variables(self, places: Iterable[Place], position: Position) -> Iterator[tuple[Place, str]]:
        """`places` are an expression and the calls that led to it, innermost first."""
        for place in places:
            variable, returned = self.destination(place, position)
            if variable:
                yield place, variable
            if returned is None:
                return
            position = returned


def _follow(source: Source, node: ast.AST, position: Position) -> Destination:
    parent = node if isinstance(node, ast.AugAssign) else source.parent[node]
    match parent:
        case ast.IfExp(test=test) if node is not test:
            return _follow(source, parent, position)
        case ast.Tuple(elts=elements) if position.among == 1 and not _has_star(elements):
            at = next(at for at, each in enumerate(elements) if each is node)
            return _follow(source, parent, Position(at, len(elements)))
        case ast.Attribute(attr=field) if position.among > 1 and _FIELDS.get(field) == position.at:
            return _follow(source, parent, Position())
        case ast.Subscript(slice=ast.Constant(value=position.at)) if position.among > 1:
            return _follow(source, parent, Position())
        case ast.Return() | ast.Lambda():
            return Destination(returned=position)
        case (
            ast.Assign(targets=[target, *_])
            | ast.AugAssign(target=target)
            | ast.AnnAssign(target=target)
            | ast.NamedExpr(target=target)
        ):
            variable = _receiver(target, position)
            return Destination(variable, _returned(source, parent, variable) if variable else None)
    return Destination()


def _has_star(elements: list[ast.expr]) -> bool:
    return any(isinstance(each, ast.Starred) for each in elements)


def _receiver(target: ast.expr, position: Position) -> str | None:
    """A variable that takes a whole tuple stands for the first tensor in it."""
    targets = list(_flattened(target))
    star = next((at for at, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
    at = position.at
    if star is not None and at >= star:
        at = max(star, len(targets) - (position.among - at))
    if at >= len(targets) or at == star:
        return None
    name = short_text(targets[at])
    return None if name == "_" else name


def _flattened(target: ast.expr) -> Iterator[ast.expr]:
    if isinstance(target, ast.Tuple | ast.List):
        for each in target.elts:
            yield from _flattened(each)
    else:
        yield target


def _returned(source: Source, statement: ast.AST, variable: str) -> Position | None:
    """Where the function returns this variable, if all its `return`s that name it agree."""
    scope = source.scope(statement)
    positions = set()
    for node in ast.walk(scope) if isinstance(scope, Function) else ():
        if isinstance(node, ast.Return) and node.value and source.scope(node) is scope:
            results = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
            names = list(map(short_text, results))
            if variable in names:
                positions.add(Position(names.index(variable), len(names)))
    return positions.pop() if len(positions) == 1 else None
