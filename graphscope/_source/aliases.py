"""Whether `a.x` may read what was stored in `b.x`: more than the name `x` has to say so.

Each expression gets the clues to which object it is: where that was made, its class, or failing
those its spelling. Two expressions may be one object if a clue of one answers a clue of the other.
"""

from __future__ import annotations

import ast
import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import UnionType
from typing import Any, TypeAlias

from graphscope._source import bindings, files
from graphscope._source.bindings import Parameter, Value
from graphscope._source.files import Function, Source

_MAX_HOPS = 16
_MAX_PATH = 4  # attributes in a row: `node = node.left` in branches would double the paths
_SUBMODULES = {"modules", "children", "named_modules", "named_children", "get_submodule"}
_ANY_MODULE = "forward"  # stands for the name of any class that has this method


class _Says(enum.Enum):
    """What a clue says of an object."""

    MADE_AT = enum.auto()  # this call made it
    PART_OF = enum.auto()  # it is this attribute, of an object with that clue
    INSTANCE = enum.auto()  # it is one instance of this class
    SELF = enum.auto()  # it is any instance of this class
    SPELT = enum.auto()  # the variable has this name
    UNKNOWN = enum.auto()  # nothing is known of the variable of this name


Clue: TypeAlias = tuple[_Says, Any]

# Two instances of a class are two objects, and so are two variables that were made apart.
_ANSWERS = {
    _Says.MADE_AT: (_Says.MADE_AT,),
    _Says.INSTANCE: (_Says.SELF,),
    _Says.SELF: (_Says.SELF, _Says.INSTANCE),
    _Says.SPELT: (_Says.UNKNOWN,),
    _Says.UNKNOWN: (_Says.UNKNOWN, _Says.SPELT),
}


class Aliases:
    """What is known of the objects in a few files. The data flow asks it about attributes."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._sources = list(sources)
        self._known: dict[Value | Parameter, set[Clue]] = {}
        self._stores: dict[str, defaultdict[Clue, list[Value]]] = {}
        self._heirs: defaultdict[str, list[str]] | None = None
        self._hops = 0

    def stored(self, owner: Value, attribute: str) -> set[Value]:
        """The values that are put into this attribute, of an object that may be `owner`."""
        if attribute not in self._stores:
            self._stores[attribute] = defaultdict(list)
            for source in self._sources:
                for store in bindings.of(source).stores.get(attribute, ()):
                    for clue in self._clues(store.owner):
                        self._stores[attribute][clue].append(store.value)
        stores = self._stores[attribute]
        answers = (each for clue in self._clues(owner) for each in _answers(clue)) if stores else ()
        return {value for answer in answers for value in stores.get(answer, ())}

    def _clues(self, value: Value | Parameter) -> set[Clue]:
        if value not in self._known and self._hops < _MAX_HOPS:
            self._known[value] = set()  # for a search that comes round to it again
            self._hops += 1
            found = self._passed(value) if isinstance(value, Parameter) else self._find(value)
            self._known[value] = set(found)
            self._hops -= 1
        return self._known.get(value, set())

    def _all(self, values: Iterable[Value | Parameter]) -> set[Clue]:
        return {clue for value in values for clue in self._clues(value)}

    def _find(self, value: Value) -> Iterator[Clue]:
        """A container shares the clues of its elements."""
        source, node, item = value
        match node:
            case ast.Name(id=name):
                clues = self._all(bindings.of(source).reaching(node))
                yield from (clue for clue in clues if clue[0] is not _Says.SPELT)
                if name not in ("self", "cls"):
                    placed = any(says in (_Says.MADE_AT, _Says.PART_OF) for says, _ in clues)
                    yield (_Says.SPELT if placed else _Says.UNKNOWN), name
                    yield from [(_Says.SELF, name)] if self._defined(name, ast.ClassDef) else ()
            case ast.Attribute(value=owner, attr=name):
                whole = Value(source, owner)
                short = (clue for clue in self._clues(whole) if _length(clue) < _MAX_PATH)
                yield from ((_Says.PART_OF, (name, clue)) for clue in short)
                yield from self._all(self.stored(whole, name))
            case ast.Call():
                yield from self._returned(source, node, item)
            case ast.Tuple(elts=elements) if item is not None and item < len(elements):
                yield from self._clues(Value(source, elements[item]))
            case ast.Subscript(value=container):
                yield from self._clues(Value(source, container))
            case _:
                yield from self._all(Value(source, child) for child in ast.iter_child_nodes(node))

    def _returned(self, source: Source, call: ast.Call, item: int | None) -> Iterator[Clue]:
        name = files.called_name(call)
        yield _Says.MADE_AT, (call, item)
        yield _Says.INSTANCE, _ANY_MODULE if name in _SUBMODULES else name
        functions = self._defined(name, Function)
        yield from self._all(v for s, f in functions for v in bindings.results(s, f, item))
        if functions or self._defined(name, ast.ClassDef):
            return
        # A method may give back its object, or an element: `.to(device)`, `.values()`.
        if isinstance(call.func, ast.Attribute) and not name[:1].isupper():
            whole = self._clues(Value(source, call.func.value))
            yield from (clue for clue in whole if clue[0] in (_Says.MADE_AT, _Says.INSTANCE))
        # A wrapper or a copy has its argument's class: `Sequential(layer)`, `enumerate(layers)`.
        wrapped = self._all(Value(source, argument) for argument in call.args)
        passes_on = name in ("enumerate", "zip", "reversed", "list", "sorted")
        yield from (clue for clue in wrapped if passes_on or clue[0] is _Says.INSTANCE)

    def _passed(self, parameter: Parameter) -> Iterator[Clue]:
        source, function, name = parameter
        home = source.parent[function]
        if isinstance(home, ast.ClassDef) and name in ("self", "cls"):
            yield from ((_Says.SELF, each) for each in self._family(home.name))
            yield from [(_Says.SELF, _ANY_MODULE)] if _is_module(home) else ()
            return
        for declared in function.args.args:
            if declared.arg == name and declared.annotation:
                yield _Says.INSTANCE, ast.unparse(declared.annotation).strip("'").rpartition(".")[2]
        for index in map(bindings.of, self._sources):
            callees = {function.name}
            if isinstance(home, ast.ClassDef) and function.name == "__init__":
                callees = self._family(home.name)
            elif function.name in ("forward", "__call__"):  # called by the object's name
                callees |= index.calls.keys() & {*index.variables, *index.stores}
            calls = (call for callee in callees for call in index.calls.get(callee, ()))
            yield from self._all(value for call in calls for value in parameter.arguments(call))
            if name == next(each for each in bindings.parameters(function) if each != "self"):
                yield from self._all(index.hooked.get(function.name, ()))

    def _defined(self, name: str, kind: type | UnionType) -> list[tuple[Source, ast.AST]]:
        found = ((s, node) for s in self._sources for node in s.definitions.get(name, ()))
        return [(source, node) for source, node in found if isinstance(node, kind)]

    def _family(self, name: str) -> set[str]:
        """A class, and those that inherit from it."""
        if self._heirs is None:
            self._heirs = defaultdict(list)
            every = (n for s in self._sources for nodes in s.definitions.values() for n in nodes)
            for node in every:
                for base in getattr(node, "bases", ()):
                    self._heirs[ast.unparse(base).rpartition(".")[2]].append(node.name)
        family, todo = {name}, [name]
        while todo:
            fresh = set(self._heirs.get(todo.pop(), ())) - family
            family |= fresh
            todo += fresh
        return family


def _is_module(cls: ast.ClassDef) -> bool:
    return any(getattr(node, "name", "") == _ANY_MODULE for node in cls.body)


def _length(clue: Clue) -> int:
    return 1 + _length(clue[1][1]) if clue[0] is _Says.PART_OF else 0


def _answers(clue: Clue) -> Iterator[Clue]:
    says, about = clue
    if says is _Says.PART_OF:
        name, whole = about
        yield from ((says, (name, answer)) for answer in _answers(whole))
    elif clue == (_Says.SELF, _ANY_MODULE):  # two modules need not be one
        yield _Says.INSTANCE, about
    else:
        yield from ((answer, about) for answer in _ANSWERS[says])
