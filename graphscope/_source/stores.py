"""Where the source keeps a value for later, sets a rate, or uses a gradient that it has read."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from graphscope._facts.places import Place
from graphscope._source import bindings, files, lookup


def kept_at(made: Place) -> Place | None:
    """The statement that stores the variable made here: on an attribute, or in a container."""
    found, name = files.find(made), lookup.result_name(made)
    if found is None or name is None or not name.isidentifier():
        return None
    source, node = found
    later = [
        each
        for each in ast.walk(source.scope(node))
        if isinstance(each, ast.Assign)
        and each.lineno > made.line
        and any(isinstance(target, ast.Attribute | ast.Subscript) for target in each.targets)
        and name in _as_they_are(each.value)
    ]
    places = [*map(source.place, later), *lookup.keepers(made, name)]
    return min((p for p in places if p.line > made.line), key=lambda p: p.line, default=None)


def _as_they_are(value: ast.expr) -> set[str]:
    parts = value.elts if isinstance(value, ast.Tuple | ast.List) else [value]
    return {part.id for part in parts if isinstance(part, ast.Name)}


def uses_result(read: Place, line: int) -> bool:
    """Whether a later line names what the statement at `read` assigned or filled."""
    found = files.find(read)
    if found is None:
        return False
    statement = found[0].statement(found[1])
    match statement:
        case ast.Assign(targets=targets):
            filled: list[ast.expr] = targets
        case ast.For(target=target) | ast.Expr(value=ast.Call(func=ast.Attribute(value=target))):
            filled = [target]
        case _:
            return False
    names = {
        each.id for target in filled for each in ast.walk(target) if isinstance(each, ast.Name)
    }
    there = (n for n in ast.walk(found[0].scope(statement)) if isinstance(n, ast.Name))
    return any(each.lineno == line and each.id in names for each in there)


def call_of(paths: Iterable[str], name: str) -> Place | None:
    """The only call of a class or function of this name, in the first file that has one."""
    for source in filter(None, map(files.read, paths)):
        if len(calls := bindings.of(source).calls.get(name, [])) == 1:
            return source.place(calls[0].node)  # type: ignore[arg-type]
    return None


def rate_assignment(paths: Iterable[str]) -> Place | None:
    """The only `group["lr"] = ...`, in the first file that has one."""
    for source in filter(None, map(files.read, paths)):
        found = [
            source.statement(node)
            for node in source.parent
            if isinstance(node, ast.Subscript)
            and isinstance(node.ctx, ast.Store)
            and getattr(node.slice, "value", None) == "lr"
        ]
        if len(found) == 1:
            return source.place(found[0])
    return None


def spells_zero_rate(built: Place) -> bool:
    """Whether the call has a group with `"lr": 0` written out."""
    found = files.find(built)
    groups = (node for node in ast.walk(found[1]) if isinstance(node, ast.Dict)) if found else ()
    return any(
        getattr(key, "value", None) == "lr" and getattr(value, "value", None) == 0
        for group in groups
        for key, value in zip(group.keys, group.values, strict=True)
    )
