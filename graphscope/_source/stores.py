"""Finding the statement that puts a value into a variable, an attribute or a container."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphscope._facts.memory import Holder
from graphscope._facts.places import Place, is_installed
from graphscope._source import bindings, files
from graphscope._source.files import Function, Positioned, Source

_SETS_BY_NAME = {"setattr", "register_buffer"}
_LOOKS_UP = {"get", "setdefault"}
_LEAVES_THE_GRAPH = {"detach", "item", "tolist", "numpy", "float", "int"}
_MAKES_EMPTY = {"list", "dict", "set", "deque", "defaultdict", "OrderedDict", "zeros", "zeros_like"}


class _Store(NamedTuple):
    """An assignment, or a call such as `append`."""

    source: Source
    node: Positioned
    target: ast.expr  # what is assigned to, or filled
    value: ast.expr
    fills: bool  # it adds to what is there


def likeliest(holder: Holder, trail: Sequence[Place], *, with_graph: bool) -> list[Place]:
    """The statements that may have stored a value in `holder`. Several are equally likely.

    `trail` has the line that computed the value, and then the calls that led there.
    """
    ranked: dict[Place, tuple[int, ...]] = {}
    paths = dict.fromkeys([*(place.file for place in trail), *holder.files])
    for source in files.mentioning(holder.identifier, paths):
        stores = list(_stores(source))
        for store in [*stores, *(call for each in stores for call in _calls_of(each))]:
            if _is_into(store, holder) and _may_hold_a_result(store.value, with_graph):
                place = store.source.place(store.node)
                ranked[place] = _rank(store, place, holder, trail)
    best = min(ranked.values(), default=None)
    return [place for place, rank in ranked.items() if rank == best]


def _stores(source: Source) -> Iterator[_Store]:
    for node in source.parent:
        match node:
            case ast.Assign(targets=targets, value=value):
                for target, part in (pair for each in targets for pair in _paired(each, value)):
                    yield _Store(source, node, target, part, isinstance(target, ast.Subscript))
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                yield _Store(source, node, target, value, False)
            case ast.AugAssign(target=target, value=value):
                yield _Store(source, node, target, value, True)
            case ast.Call(func=ast.Attribute(attr=name, value=target), args=[*_, value]) if (
                name in bindings.FILLERS or (name.endswith("_") and not name.startswith("_"))
            ):
                yield _Store(source, node, target, value, True)
            case ast.Call(args=[*_, ast.Constant(value=str(name)), value]) if (
                files.called_name(node) in _SETS_BY_NAME
            ):
                yield _Store(source, node, ast.Attribute(ast.Name("self"), name), value, False)


def _calls_of(store: _Store) -> Iterator[_Store]:
    """A function that fills one of its arguments stores into whatever each call passes for it."""
    source, function = store.source, store.source.scope(store.node)
    if store.fills and isinstance(store.target, ast.Name) and isinstance(function, Function):
        parameter = bindings.Parameter(source, function, store.target.id)
        for call in bindings.of(source).calls.get(function.name, ()):
            for argument in parameter.arguments(call):
                if isinstance(call.node, ast.Call) and isinstance(argument.node, ast.expr):
                    yield store._replace(node=call.node, target=argument.node)


def _paired(target: ast.expr, value: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target of an unpacking with its own value, where the source spells that out."""
    if not isinstance(target, ast.Tuple | ast.List):
        yield target, value
        return
    parts = value.elts if isinstance(value, ast.Tuple | ast.List) else []
    for position, each in enumerate(target.elts):
        yield from _paired(each, parts[position] if len(parts) == len(target.elts) else value)


def _is_into(store: _Store, holder: Holder) -> bool:
    target, keys = store.target, []
    while True:
        match target:
            case ast.Subscript(value=inner, slice=key):
                target = inner
                keys.append(key)
            case ast.Call(func=ast.Attribute(attr=name, value=inner), args=[key, *_]) if (
                name in _LOOKS_UP
            ):
                target = inner
                keys.append(key)
            case ast.Call(func=ast.Attribute(attr=name, value=inner)) if name.endswith("_"):
                target = inner  # an in-place method returns its tensor
            case _:
                break
    literals = [getattr(key, "value", None) for key in keys if isinstance(key, ast.Constant)]
    if holder.key is not None and 0 < len(keys) == len(literals) and holder.key not in literals:
        return False
    is_global = holder.scope is not None and holder.scope.function == "<module>"
    if isinstance(target, ast.Attribute):
        return target.attr == holder.identifier and (holder.scope is None or is_global)
    is_named = isinstance(target, ast.Name) and target.id == holder.identifier
    return is_named and holder.scope is not None and _is_in_scope(store, holder.scope)


def _is_in_scope(store: _Store, scope: Place) -> bool:
    """Whether the name in this statement can be that scope's variable."""
    source = store.source
    function = source.place(store.node).function
    if scope.function != "<module>":
        own = scope.function.replace(".<locals>", "")
        return source.file == scope.file and f"{function}.".startswith(f"{own}.")
    if source.file != scope.file and is_installed(source.file):
        return False
    declarations = (n for n in ast.walk(source.scope(store.node)) if isinstance(n, ast.stmt))
    is_shared = any(isinstance(each, ast.Global | ast.Nonlocal) for each in declarations)
    return function == "<module>" or is_shared or not _binds(store)


def _binds(store: _Store) -> bool:
    return isinstance(store.target, ast.Name) and isinstance(store.target.ctx, ast.Store)


def _may_hold_a_result(value: ast.expr, with_graph: bool) -> bool:
    """Whether it is more than the `None`, `0` or `[]` with which a holder begins or is reset."""
    match value:
        case ast.Constant():
            return False
        case ast.List(elts=parts) | ast.Tuple(elts=parts) | ast.Dict(values=parts):
            return any(_may_hold_a_result(part, with_graph) for part in parts)
        case ast.Call(args=arguments) if files.called_name(value) in _MAKES_EMPTY:
            is_copy = files.called_name(value) in ("list", "dict")
            return is_copy and bool(arguments or value.keywords)
        case ast.Call(func=ast.Attribute(attr="float" | "int")):
            return True  # a cast, unlike Python's own `float(x)`
    return not (with_graph and files.called_name(value) in _LEAVES_THE_GRAPH)


def _rank(store: _Store, place: Place, holder: Holder, trail: Sequence[Place]) -> tuple[int, ...]:
    """Lowest first. A store is likelier the nearer it is to where the value was computed."""
    statement = store.source.place(store.source.statement(store.node))
    for depth, made in enumerate(trail):
        if made.file == place.file and statement.line <= made.line <= (statement.end_line or 0):
            return 0, depth
    for depth, made in enumerate(trail):
        if (made.file, made.function) == (place.file, place.function) and place.line > made.line:
            return 1, depth, place.line
    scopes = place.function.split(".")
    is_of_self = ast.unparse(store.target).startswith("self.") and holder.scope is None
    if is_of_self and not set(scopes).intersection(holder.classes):
        return (4,)  # another class has an attribute of the same name
    return (3 if "__init__" in scopes else 2, not store.fills)


def is_read_in(holder: Holder, place: Place) -> bool:
    """Whether the statement at `place` reads the holder by its name."""
    found = files.find(place)
    nodes = ast.walk(found[0].statement(found[1])) if found else iter(())
    return any(
        getattr(node, "id", None) == holder.identifier
        or getattr(node, "attr", None) == holder.identifier
        for node in nodes
        if isinstance(getattr(node, "ctx", None), ast.Load)
    )
