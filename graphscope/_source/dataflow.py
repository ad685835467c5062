"""Following a value backwards through the source, where it travelled outside torch.

A float or an array cannot be tagged without changing the program, so the source has to say that
the argument of `torch.tensor(total)` came from an `.item()` three lines up.
"""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Container, Hashable, Iterable, Iterator
from typing import TypeAlias

from graphscope._facts.places import Place
from graphscope._source import bindings, files
from graphscope._source.bindings import Parameter, Value
from graphscope._source.files import Function, Positioned, Source

Span: TypeAlias = tuple[str, int, int | None, int | None, int | None]

_METADATA = {"shape", "dtype", "device", "ndim", "size", "len", "range", "isinstance"}


def span(place: Place) -> Span:
    return place[:5]


class Exits:
    """The expressions at which values have left torch. The recorder adds to it, and asks it."""

    def __init__(self, places: Iterable[Place] = ()) -> None:
        self._places = {place[:5]: place for place in places}
        self.files = {place.file for place in self._places.values()}
        self._forwards: dict[Function, Source] = {}
        self._unread = list(self._places.values())

    def __len__(self) -> int:
        return len(self._places)

    def add(self, place: Place) -> None:
        if span(place) not in self._places:
            self._places[span(place)] = place
            self.files.add(place.file)
            self._unread.append(place)

    def origins(self, use: Place, callers: Iterable[Place], opaque: Container[Span]) -> list[Place]:
        """The exits whose value flows into the operands at `use`.

        The search ends at `opaque` expressions: tensor operations, whose flow is known exactly.
        """
        start = files.find(use)
        if start is None:
            return []
        sources = frozenset(filter(None, map(files.read, {use.file, *self.files})))
        tracer = _Tracer(sources, callers, self._find_forwards())
        source, node = start
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            node = source.statement(node)
        todo = [Value(source, child) for child in ast.iter_child_nodes(node)]
        seen, found = set(todo), []
        while todo:
            value = todo.pop()
            spans = list(_spans(value))
            if hits := [self._places[each] for each in spans if each in self._places]:
                found += hits
            elif not any(each in opaque for each in spans):
                fresh = set(tracer.inputs(value)) - seen
                seen |= fresh
                todo += fresh
        return sorted(found, key=lambda place: place[:2])

    def _find_forwards(self) -> Iterator[tuple[Function, Source]]:
        """The `forward` methods that hold an exit. Nothing is read until one is asked for."""
        while self._unread:
            for source, node in filter(None, [files.find(self._unread.pop())]):
                scope = source.scope(node)
                if isinstance(scope, Function) and scope.name == "forward":
                    self._forwards[scope] = source
        yield from self._forwards.items()


def _spans(value: Value) -> Iterator[Span]:
    source, node, _ = value
    if isinstance(node, Positioned):
        for line, column in files.starts(node):
            yield source.file, line, column, node.end_lineno, node.end_col_offset


class _Tracer:
    """Takes one step back from a value, in one search of `Exits.origins`."""

    def __init__(
        self,
        sources: frozenset[Source],
        callers: Iterable[Place],
        forwards: Iterator[tuple[Function, Source]],
    ) -> None:
        self._sources = sources
        self._callers = (Value(*at) for at in map(files.find, callers) if at)
        self._unread_forwards = forwards
        self._asked: set[Hashable] = set()

    @functools.cached_property
    def _caller(self) -> list[Value]:
        return list(itertools.islice(self._callers, 1))

    @functools.cached_property
    def _forwards(self) -> list[tuple[Function, Source]]:
        return list(self._unread_forwards)

    def _is_new(self, *question: Hashable) -> bool:
        """Whether this search has not asked the question yet. If it has, it has the answer too."""
        is_new = question not in self._asked
        self._asked.add(question)
        return is_new

    def inputs(self, value: Value) -> Iterator[Value]:
        source, node, item = value
        match node:
            case ast.Name():
                for each in bindings.of(source).reaching(node):
                    yield from self._arguments(each) if isinstance(each, Parameter) else [each]
            case ast.Attribute(attr=name, value=owner) if name not in _METADATA:
                yield from self._stored(Value(source, owner), name)
                yield Value(source, owner)
            case ast.Call() if files.called_name(node) not in _METADATA:
                yield from self._results(source, node, item)
            case ast.Tuple(elts=elements) if item is not None and item < len(elements):
                yield Value(source, elements[item])
            # An index or a condition picks a value; it does not make it.
            case ast.Subscript(value=picked) | ast.AugAssign(value=picked):
                yield Value(source, picked)
            case ast.IfExp(body=first, orelse=second):
                yield from (Value(source, first, item), Value(source, second, item))
            case ast.ListComp(elt=made) | ast.SetComp(elt=made) | ast.GeneratorExp(elt=made):
                yield Value(source, made)
            case ast.Attribute() | ast.Call() | ast.JoinedStr():
                pass
            case _:
                yield from (Value(source, child) for child in ast.iter_child_nodes(node))

    def _stored(self, owner: Value, attribute: str) -> Iterator[Value]:
        """What is put into this attribute, of an object that may be the same one."""
        if self._is_new(_holder(owner), attribute, "stored"):
            for source in self._sources:
                for store in bindings.of(source).stores.get(attribute, ()):
                    if _may_be_one(owner, store.owner):
                        yield store.value

    def _results(self, source: Source, call: ast.Call, item: int | None) -> Iterator[Value]:
        name = files.called_name(call)
        named = ((node, s) for s in self._sources for node in s.definitions.get(name, ()))
        functions = ((node, s) for node, s in named if isinstance(node, Function))
        first = next(functions, None)
        if first is None:
            yield from (Value(source, child) for child in ast.iter_child_nodes(call))
        # Any call that is not understood may be that of a module in which a value escapes.
        if self._is_new(name if first else None, item):
            for function, home in [first, *functions] if first else self._forwards:
                yield from bindings.results(home, function, item)

    def _arguments(self, parameter: Parameter) -> Iterator[Value]:
        function = parameter.function
        if self._is_new(function.name, parameter.name, *bindings.parameters(function)):
            calls = [c for s in self._sources for c in bindings.of(s).calls.get(function.name, ())]
            # Modules are called under another name than `forward`: only the stack knows by whom.
            for call in calls or self._caller:
                yield from parameter.arguments(call)


def _holder(owner: Value) -> ast.ClassDef | str:
    """The class, for `self`; and else the expression's text."""
    source, node, _ = owner
    name = ast.unparse(node)
    classes = (each for each in source.ancestors(node) if isinstance(each, ast.ClassDef))
    return next(classes, name) if name == "self" else name


def _may_be_one(read: Value, stored: Value) -> bool:
    """Whether two expressions may be the same object.

    They may if they are spelt alike, if they are `self` in related classes, or if a layer stores a
    value in its `forward` for other code to collect.
    """
    one, other = _holder(read), _holder(stored)
    if isinstance(one, ast.ClassDef) and isinstance(other, ast.ClassDef):
        families = ({each.name, *map(ast.unparse, each.bases)} for each in (one, other))
        return bool(set.intersection(*families) & {one.name, other.name})
    method = getattr(stored.source.scope(stored.node), "name", "")
    return one == other or (isinstance(other, ast.ClassDef) and method == "forward")
