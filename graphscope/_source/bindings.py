"""What is put into each name of a file, and which of those values reach a use of the name."""

from __future__ import annotations

import ast
import bisect
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._source import files
from graphscope._source.files import Function, Source

FILLERS = {"append", "appendleft", "extend", "insert", "add", "update", "put", "setdefault"}
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)


class Value(NamedTuple):
    """An expression, in its file."""

    source: Source
    node: ast.AST
    item: int | None = None  # only this element of the tuple matters


class Parameter(NamedTuple):
    """A name whose value came from a caller."""

    source: Source
    function: Function
    name: str

    def arguments(self, call: Value) -> Iterator[Value]:
        """What this call passes for it."""
        source, node, _ = call
        names = [name for name in parameters(self.function) if name not in ("self", "cls")]
        if isinstance(node, ast.Call) and self.name in names:
            yield from (Value(source, a) for a in node.args[names.index(self.name) :][:1])
            yield from (Value(source, k.value) for k in node.keywords if k.arg == self.name)


class Store(NamedTuple):
    """`owner.attribute = value`, or a value that is put into that attribute."""

    owner: Value
    value: Value


class _Binding(NamedTuple):
    """One value that is put into a variable."""

    statement: ast.stmt
    value: Value
    replaces: bool  # what the name held before is gone
    assigns: bool  # to the name itself, and not into its container


class Bindings:
    """The assignments and calls of one file, by name. `of` builds it once for all who ask."""

    def __init__(self, source: Source) -> None:
        self.stores: defaultdict[str, list[Store]] = defaultdict(list)  # by attribute
        self.calls: defaultdict[str, list[Value]] = defaultdict(list)
        self._source = source
        self._local: defaultdict[tuple[ast.AST, str], list[_Binding]] = defaultdict(list)
        self._shared: defaultdict[str, list[tuple[ast.AST, Value]]] = defaultdict(list)
        self._assigned: set[tuple[ast.AST, str]] = set()
        self._declared: set[tuple[ast.AST, str]] = set()  # as global or nonlocal
        for node in source.parent:
            self._note(node)
        for key, bindings in self._local.items():
            scope, name = key
            bindings.sort(key=_position)
            if key in self._declared or key not in self._assigned:
                self._shared[name] += [(scope, binding.value) for binding in bindings]

    def _note(self, node: ast.AST) -> None:
        match node:
            case ast.Assign():
                for target in node.targets:
                    self._bind(target, node.value, replaces=True)
            case ast.AnnAssign() | ast.NamedExpr() if node.value:
                self._bind(node.target, node.value, replaces=True)
            case ast.AugAssign():
                self._bind(node.target, node, replaces=False)
            case ast.For():
                self._bind(node.target, node.iter, replaces=False)
            case ast.Name(id=name, ctx=ast.Store()):
                self._assigned.add((self._source.scope(node), name))
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                self._declared.update((self._source.scope(node), name) for name in names)
            case ast.Call():
                self._note_call(node)

    def _note_call(self, call: ast.Call) -> None:
        self.calls[files.called_name(call)].append(Value(self._source, call))
        match call:
            case ast.Call(func=ast.Attribute(attr=name, value=container)) if name in FILLERS:
                for argument in call.args:
                    self._bind(container, argument, replaces=False)

    def _bind(self, target: ast.expr, to: ast.AST, replaces: bool, item: int | None = None) -> None:
        source = self._source
        match target:
            case ast.Name(id=name):
                value, assigns = Value(source, to, item), isinstance(target.ctx, ast.Store)
                binding = _Binding(source.statement(target), value, replaces, assigns)
                self._local[source.scope(target), name].append(binding)
            case ast.Attribute(attr=name, value=owner):
                self.stores[name].append(Store(Value(source, owner), Value(source, to, item)))
            case ast.Tuple(elts=targets) | ast.List(elts=targets):
                for position, each in enumerate(targets):
                    self._bind(each, to, replaces, position)
            case ast.Subscript(value=container) | ast.Starred(value=container):
                self._bind(container, to, replaces=False)

    def last_assignment(self, scope: ast.AST, name: str, line: int) -> ast.stmt | None:
        """The last statement of a scope, up to this line, that assigns a variable."""
        earlier = _between(self._local.get((scope, name), []), (0, 0), (line + 1, 0))
        return next((each.statement for each in earlier if each.assigns), None)

    def assigned(self, target: ast.expr) -> list[Value]:
        """The values that a variable or an attribute is given, anywhere in its scope."""
        source, scope = self._source, self._source.scope(target)
        if isinstance(target, ast.Name):
            return [each.value for each in self._local.get((scope, target.id), ()) if each.replaces]
        return [
            value
            for owner, value in self.stores.get(getattr(target, "attr", ""), ())
            if source.scope(owner.node) is scope
            if ast.unparse(source.parent[owner.node]) == ast.unparse(target)
        ]

    def reaching(self, use: ast.Name) -> Iterator[Value | Parameter]:
        """The values that a name can hold where it is used."""
        source = self._source
        scope = source.scope(use)
        local = self._local.get((scope, use.id), [])
        child: ast.AST = use
        for parent in source.ancestors(use):
            if isinstance(parent, _COMPREHENSIONS):
                for loop in parent.generators:
                    if any(getattr(n, "id", None) == use.id for n in ast.walk(loop.target)):
                        yield Value(source, loop.iter)
                        return
            if isinstance(child, ast.stmt):
                last = None
                for binding in _between(local, _start_of_block(child, parent), _start(child)):
                    if last and binding.statement is not last:
                        break
                    yield binding.value
                    if binding.replaces and source.parent[binding.statement] is parent:
                        last = binding.statement
                if last:
                    return
            if isinstance(parent, ast.For | ast.While):
                inside = list(_between(local, _start(parent), ((parent.end_lineno or 0) + 1, 0)))
                own = [binding for binding in inside if binding.statement is parent]
                yield from (binding.value for binding in own or inside)
                if own:
                    return
            if parent is scope:
                break
            child = parent
        yield from self._from_outside(scope, use.id)

    def _from_outside(self, scope: ast.AST, name: str) -> Iterator[Value | Parameter]:
        """An argument; or a global or a closure's cell, which any other scope may have filled."""
        if isinstance(scope, Function) and name in parameters(scope):
            yield Parameter(self._source, scope, name)
        elif (scope, name) in self._declared or not self._is_private(scope, name):
            for outer in self._source.ancestors(scope):
                yield from (binding.value for binding in self._local.get((outer, name), ()))
                if isinstance(outer, Function) and name in parameters(outer):
                    yield Parameter(self._source, outer, name)
            yield from (value for home, value in self._shared.get(name, ()) if home is not scope)

    def _is_private(self, scope: ast.AST, name: str) -> bool:
        """Whether a function owns the name, and has no inner function that could fill it."""
        owns = isinstance(scope, Function) and (scope, name) in self._assigned
        return owns and scope not in self._nesting

    @functools.cached_property
    def _nesting(self) -> set[ast.AST]:
        return set(map(self._source.scope, self._source.functions))


of = functools.lru_cache(maxsize=files.MAX_KEPT)(Bindings)


def parameters(function: Function) -> list[str]:
    declared = function.args
    return [each.arg for each in (*declared.posonlyargs, *declared.args, *declared.kwonlyargs)]


def results(source: Source, function: ast.AST, item: int | None) -> Iterator[Value]:
    for node in ast.walk(function):
        if isinstance(node, ast.Return | ast.Yield) and node.value:
            yield Value(source, node.value, item)


def _start(statement: ast.stmt) -> tuple[int, int]:
    return statement.lineno, statement.col_offset


def _position(binding: _Binding) -> tuple[int, int]:
    return _start(binding.statement)


def _start_of_block(child: ast.stmt, parent: ast.AST) -> tuple[int, int]:
    blocks = (getattr(parent, part, None) for part in ("body", "orelse", "finalbody"))
    starts = (_start(block[0]) for block in blocks if block)
    return max(start for start in starts if start <= _start(child))


def _between(
    bindings: list[_Binding], start: tuple[int, int], end: tuple[int, int]
) -> Iterator[_Binding]:
    """Those from `start` up to `end`, the last one first."""
    low, high = (bisect.bisect_left(bindings, at, key=_position) for at in (start, end))
    return map(bindings.__getitem__, reversed(range(low, high)))
