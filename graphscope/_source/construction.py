"""How the source builds layers: which it throws away, which it repeats, and which are optional."""

from __future__ import annotations

import ast
import enum
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from graphscope._facts.graph import walk
from graphscope._facts.places import ClassSource, Place
from graphscope._source import bindings, files, liveness
from graphscope._source.files import Function, Source

_RETURN_THE_LAYER = {"to", "cuda", "cpu", "half", "float", "double", "train", "eval"}
_SETTERS = {"add_module", "register_module", "setattr"}
_REPEATERS = {"repeat", "fromkeys"}  # of itertools and of dict


class DiscardReason(enum.Enum):
    """The ways in which a layer is built and thrown away."""

    BARE = enum.auto()
    UNREAD = enum.auto()  # a local variable takes it
    OVERWRITTEN = enum.auto()
    REPEATED = enum.auto()  # overwritten by the same words, for one use: a line written twice
    IGNORED = enum.auto()  # by the constructor that is given it


class LostLayer(NamedTuple):
    """What the source does with a layer that it does not keep."""

    how: DiscardReason
    name: str = ""  # the variable, the attribute or the parameter
    where: Place | None = None  # the next assignment, or the constructor


def lost_layer(built: Place, classes: Iterable[ClassSource]) -> LostLayer | None:
    """How the layer that is built here is lost, or None if it may be kept.

    `classes` are those whose constructors may be given the layer, and may ignore it.
    """
    found = files.find(built)
    if found is None:
        return None
    source, node = found
    while isinstance(method := source.parent[node], ast.Attribute):
        call = source.parent[method]
        if method.attr not in _RETURN_THE_LAYER or not isinstance(call, ast.Call):
            return None
        node = call
    fate = liveness.unread(source, node)
    if fate is None:
        return _ignored(source, node, classes)
    if not fate.name:
        return LostLayer(DiscardReason.BARE)
    if fate.overwritten is None or not fate.name.startswith("self."):
        return LostLayer(DiscardReason.UNREAD, fate.name)
    is_copy = ast.dump(fate.overwritten) == ast.dump(source.statement(node))
    how = (
        DiscardReason.REPEATED
        if is_copy and _uses(source, node, fate.name) < 2
        else DiscardReason.OVERWRITTEN
    )
    return LostLayer(how, fate.name, source.place(fate.overwritten))


def replaced_at_once(built: Place, replaced: Place) -> LostLayer | None:
    """How a layer is lost that was seen to be replaced, in a loop or by `add_module`.

    It is only lost if one block of a constructor both builds and replaces it, because a subclass
    may override a default, and a finished model may get another head.
    """
    first, second = files.find(built), files.find(replaced)
    if first is None or second is None or not built.function.endswith("__init__"):
        return None
    source = first[0]
    old, new = (home.statement(node) for home, node in (first, second))
    is_alike = old is new or files.called_name(getattr(old, "value", None)) in _SETTERS
    if second[0] is source and is_alike and source.parent[old] is source.parent[new]:
        return LostLayer(DiscardReason.OVERWRITTEN, "", source.place(new))
    return None


def _uses(source: Source, node: ast.AST, name: str) -> int:
    """How many calls of this attribute the class around a node has."""
    around = next((n for n in source.ancestors(node) if isinstance(n, ast.ClassDef)), source.tree)
    return sum(isinstance(n, ast.Call) and ast.unparse(n.func) == name for n in ast.walk(around))


def _ignored(source: Source, value: ast.AST, classes: Iterable[ClassSource]) -> LostLayer | None:
    for argument in _uses_of(source, value):
        call = next(n for n in source.ancestors(argument) if not isinstance(n, ast.keyword))
        name = files.called_name(call)
        for home, constructor in methods(c for c in classes if c.name == name):
            for each in bindings.parameters(constructor) if constructor.name == "__init__" else ():
                passed = bindings.Parameter(home, constructor, each)
                given = [v.node for v in passed.arguments(bindings.Value(source, call))]
                if argument in given and liveness.ignores(constructor, each):
                    declared = (n for n in ast.walk(constructor.args) if isinstance(n, ast.arg))
                    at = next(n for n in declared if n.arg == each)
                    return LostLayer(DiscardReason.IGNORED, each, home.place(at))  # type: ignore[arg-type]
    return None


def _uses_of(source: Source, value: ast.AST) -> Sequence[ast.AST]:
    """The value itself, or the only use of the variable that takes it."""
    target = liveness.target_of(source, value)
    if not isinstance(target, ast.Name):
        return [value]
    names = (n for n in ast.walk(source.scope(value)) if isinstance(n, ast.Name))
    others = [n for n in names if n.id == target.id and n is not target]
    return others if len(others) == 1 else []


def methods(classes: Iterable[ClassSource]) -> Iterator[tuple[Source, Function]]:
    for cls in classes:
        if source := files.read(cls.file):
            for node in source.definitions.get(cls.name, ())[-1:]:
                yield from ((source, each) for each in node.body if isinstance(each, Function))


def built_name(built: Place) -> str:
    found = files.find(built)
    return files.called_name(found[1]) if found else ""


def repetition_around(built: Place) -> Place | None:
    """The `[...] * n` that has this very call in it."""
    found = files.find(built)
    if found is None:
        return None
    source, call = found
    around = (n for n in source.ancestors(call) if isinstance(n, ast.expr))
    return next((source.place(n) for n in around if call in _repeated_calls(n)), None)


def repetition_near(defined: Place, class_name: str) -> Place | None:
    """The `[Layer()] * n` that can have filled the container which is defined here.

    In that statement itself, any function may have built the layer. In the rest of its function,
    and in the functions that this calls, the source must show that the class is this one.
    """
    found = files.find(defined)
    if found is None:
        return None
    source, node = found
    statement, scope = list(ast.walk(source.statement(node))), source.scope(node)
    own = [each for each in ast.walk(scope) if source.scope(each) is scope]
    helpers = (n for each in own for n in _body_of(source, each))
    for each in (*statement, *own, *helpers):
        for call in _repeated_calls(each) if isinstance(each, ast.expr) else ():
            is_factory = each in statement and files.called_name(call).islower()
            if is_factory or class_name in map(files.called_name, (call, *_body_of(source, call))):
                return source.place(each)  # type: ignore[arg-type]
    return None


def _body_of(source: Source, call: ast.AST) -> Iterator[ast.AST]:
    """All that is in the functions of this file which have the called name."""
    named = source.definitions.get(files.called_name(call), ())
    return (node for each in named if isinstance(each, Function) for node in ast.walk(each))


def _repeated_calls(node: ast.expr) -> list[ast.Call]:
    """The calls that this expression makes once, and whose results it then repeats."""
    once: list[ast.expr] = []
    match node:
        case ast.BinOp(op=ast.Mult(), left=left, right=right):
            for side in (left, right):
                if isinstance(side, ast.List | ast.Tuple):
                    once += side.elts
                elif isinstance(side, ast.Call) and files.called_name(side) == "Sequential":
                    once += side.args
        case ast.Call(args=arguments) if files.called_name(node) in _REPEATERS:
            once += arguments[-1:] if files.called_name(node) == "fromkeys" else arguments[:1]
    made = (each for each in once if isinstance(each, ast.Call))
    return [n for each in made for n in ast.walk(each) if isinstance(n, ast.Call)]


def is_optional(
    own: Sequence[ClassSource], around: Sequence[ClassSource], attribute: str, ran: Container[str]
) -> bool:
    """Whether code that a forward pass can reach would use this attribute, which nothing did use.

    That code then lies on a branch which was not taken. `own` are the classes of the module that
    has the attribute, and `around` are those of the modules that hold that module. `ran` has the
    names of the functions that were seen.
    """
    by_name: defaultdict[str, list[tuple[Source, Function, bool]]] = defaultdict(list)
    for classes in (own, around):
        for source, method in methods(classes):
            by_name[method.name].append((source, method, classes is own))

    def reads(name: str) -> Iterator[tuple[Source, ast.Attribute, bool]]:
        for source, method, is_own in by_name.get(name, ()):
            for node in ast.walk(method):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                    yield source, node, is_own

    def is_use(source: Source, node: ast.Attribute, is_own: bool) -> bool:
        # In a module further out, `self.norm` is another layer of the same name.
        is_other = not is_own and isinstance(node.value, ast.Name) and node.value.id == "self"
        parent = source.parent[node]
        is_test = isinstance(parent, ast.Compare) or getattr(parent, "test", None) is node
        return node.attr == attribute and not (is_other or is_test)

    entries = [name for name in by_name if name == "forward" or name in ran]
    reached = walk(entries, lambda name: (node.attr for _, node, _ in reads(name)))
    return any(is_use(*read) for name in reached for read in reads(name))
