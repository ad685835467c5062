"""Whether anything reads the value of an expression. In doubt, the answer is that it is read."""

from __future__ import annotations

import ast
import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from graphscope._facts.places import Place
from graphscope._source import bindings, files
from graphscope._source.files import Function, Source

_READ_EVERYTHING = {"locals", "globals", "vars", "eval", "exec", "save_hyperparameters"}
_NAMESPACES = {"torch", "th", "F", "nn", "functional"}
_BLOCKS = ("body", "orelse", "finalbody")


class Unread(NamedTuple):
    """A value that nothing reads."""

    name: str = ""  # that takes it; none for a bare statement
    overwritten: ast.stmt | None = None  # where the name gets its next value


class _Outcome(enum.Enum):
    """How a search for a name's next use ends, unless at an assignment to it."""

    READ = enum.auto()
    RETURNED = enum.auto()  # the function ends first


def unread(source: Source, value: ast.AST, item: int | None = None) -> Unread | None:
    """What becomes of this value, or of this element of it, if it is never read.

    A name that starts with an underscore says that this is meant, and counts as read.
    """
    statement = source.statement(value)
    if isinstance(statement, ast.Expr) and statement.value is value:
        return None if _is_trial(source.parent[statement]) else Unread()
    target = target_of(source, value)
    if target is None:
        return None
    takers = target.elts if isinstance(target, ast.Tuple) else [target]
    if any(isinstance(each, ast.Starred) for each in takers):
        return None
    if isinstance(target, ast.Tuple) and item is not None:
        takers = takers[item : item + 1]
    fates = [_fate(source, statement, each) for each in takers]
    named = [fate for fate in fates if fate and not fate.name.startswith("_")]
    return named[0] if named and all(fates) else None


def _is_trial(around: ast.AST) -> bool:
    """Whether a statement that stands in this one is there to see whether it fails."""
    match around:
        case ast.With(items=[item]):
            return "raises" in ast.unparse(item).lower()
    return isinstance(around, ast.Try) and len(around.body) == 1


def target_of(source: Source, value: ast.AST) -> ast.expr | None:
    """What takes this value, also in `a, b = f(), g()`."""
    parent = source.parent.get(value)
    match parent:
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) if parent.value is value:
            return target
        case ast.Tuple(elts=values, ctx=ast.Load()):
            targets = target_of(source, parent)
            if isinstance(targets, ast.Tuple) and len(targets.elts) == len(values):
                return targets.elts[values.index(value)]  # type: ignore[arg-type]
    return None


def left_unchanged(place: Place, *, calls_layer: bool) -> str | None:
    """The operand of the bare statement at this place, if the program goes on with it."""
    found = files.find(place)
    if found is None or unread(*found) != Unread():
        return None
    source, node = found
    given = node.args[:1] if calls_layer and isinstance(node, ast.Call) else [node]
    operand = next(map(_first_operand, given), None)
    return ast.unparse(operand) if operand and _goes_on(source, operand) else None


def _first_operand(node: ast.AST) -> ast.expr | None:
    """`x` in `x.abs().sqrt()`, `F.relu(x)`, `torch.cat([x, y])` and `x + y`."""
    match node:
        case ast.Call(func=ast.Attribute(value=owner)) if not _is_namespace(owner):
            return _first_operand(owner)
        case ast.Call(args=[first, *_]) | ast.UnaryOp(operand=first):
            return _first_operand(first)
        case ast.BinOp(left=ast.Name() | ast.Attribute() | ast.BinOp() as first):  # for `x += y`
            return _first_operand(first)
        case ast.List(elts=[first, *_]) | ast.Tuple(elts=[first, *_]):
            return _first_operand(first)
        case ast.Name() | ast.Attribute() | ast.Subscript():
            return node
    return None


def _is_namespace(node: ast.expr) -> bool:
    return ast.unparse(node).partition(".")[0] in _NAMESPACES and not isinstance(node, ast.Call)


def _goes_on(source: Source, operand: ast.expr) -> bool:
    """Whether the program still has a use for this operand after its statement."""
    if isinstance(operand, ast.Name):
        statement = source.statement(operand)
        is_member = any(
            isinstance(loop, ast.For) and _mentions(loop.target, operand.id, ast.Store)
            for loop in source.ancestors(statement)
        )
        scope = source.scope(operand)
        is_given = isinstance(scope, Function) and operand.id in bindings.parameters(scope)
        return is_member or is_given or _fate(source, statement, operand) is None
    return True


def ignores(function: Function, parameter: str) -> bool:
    """Whether a function never reads the argument that it is given under this name."""
    return not parameter.startswith("_") and not _reads(function.body, parameter)


def returned_as(source: Source, value: ast.AST) -> Iterator[int | None]:
    """Each position at which its function returns this value: None, if not in a tuple."""
    target = target_of(source, value)
    name = target.id if isinstance(target, ast.Name) else None
    for node in ast.walk(source.scope(value)):
        if isinstance(node, ast.Return) and node.value:
            is_tuple = isinstance(node.value, ast.Tuple)
            for position, part in enumerate(getattr(node.value, "elts", [node.value])):
                if part is value or (isinstance(part, ast.Name) and part.id == name):
                    yield position if is_tuple else None


def is_returned(place: Place) -> bool:
    found = files.find(place)
    return bool(found and not unread(*found) and list(returned_as(*found)))


def is_unpacked(place: Place) -> bool:
    """Whether each element of the value made here gets a name, as in `y, aux = model(x)`."""
    found = files.find(place)
    return bool(found and isinstance(target_of(*found), ast.Tuple))


def is_returned_by_name(place: Place) -> bool:
    """Whether the value made here is returned as a field, as in `Output(pooled=value)`."""
    found = files.find(place)
    if found is None:
        return False
    source, node = found
    statement = source.statement(node)
    names = {ast.unparse(each) for each in getattr(statement, "targets", ())}
    returns = (each for each in ast.walk(source.scope(node)) if isinstance(each, ast.Return))
    return any(
        ast.unparse(each.value) in names
        for returned in returns
        for each in ast.walk(returned)
        if isinstance(each, ast.keyword)
    )


def keeps_state(function: ast.AST) -> bool:
    stores = (n for n in ast.walk(function) if isinstance(n, ast.Attribute))
    return any(isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self" for n in stores)


def has_effects(function: ast.AST) -> bool:
    """Whether a function stores something, or has a call that stands as a statement."""
    return any(
        isinstance(node.ctx, ast.Store)
        if isinstance(node, ast.Attribute | ast.Subscript)
        else isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        for node in ast.walk(function)
    )


def _fate(source: Source, statement: ast.stmt, target: ast.expr) -> Unread | None:
    if not isinstance(target, ast.Name | ast.Attribute):
        return None
    name, scope = ast.unparse(target), source.scope(statement)
    is_variable = isinstance(target, ast.Name)
    if is_variable and _is_shared(scope, name):
        return None
    outcome = _after(source, statement, name)
    if isinstance(outcome, ast.stmt):
        return Unread(name, outcome)
    outlives = not is_variable or (scope is source.tree and files.cell_name(source.file))
    return None if outcome is _Outcome.READ or outlives else Unread(name)


def _is_shared(scope: ast.AST, name: str) -> bool:
    """Whether code in another scope could read the variable."""
    for node in ast.walk(scope):
        if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
            return True
        is_inner = node is not scope and isinstance(node, Function | ast.Lambda | ast.GeneratorExp)
        if is_inner and _reads([node], name):
            return True
    return False


def _after(source: Source, statement: ast.stmt, name: str) -> _Outcome | ast.stmt:
    """Follow the control flow from a statement to the end of its scope."""
    child: ast.AST = statement
    scope = source.scope(statement)
    for parent in source.ancestors(statement):
        if isinstance(parent, ast.ClassDef) or (
            isinstance(parent, ast.Try) and _reads([parent], name)
        ):
            return _Outcome.READ
        blocks = (getattr(parent, part, []) for part in _BLOCKS)
        block: list[Any] = next((block for block in blocks if child in block), [child])
        if outcome := _through(block[block.index(child) + 1 :], name, scope):
            return outcome
        if isinstance(parent, ast.For | ast.AsyncFor | ast.While):
            head = [parent.test] if isinstance(parent, ast.While) else []
            again = _through(parent.body, name, scope)
            if again is _Outcome.READ or _reads([*head, *parent.orelse], name):
                return _Outcome.READ
        if parent is scope:
            break
        child = parent
    return _Outcome.RETURNED


def _through(block: Sequence[ast.stmt], name: str, scope: ast.AST) -> _Outcome | ast.stmt | None:
    """None if some way leads through the block with the name unread and unchanged."""
    for statement in block:
        outcome: _Outcome | ast.stmt | None = None
        match statement:
            case ast.If(test=test) if not _reads([test], name):
                ways = [_through(way, name, scope) for way in (statement.body, statement.orelse)]
                outcome = _Outcome.READ if _Outcome.READ in ways else ways[1] and ways[0]
            case ast.With(items=items) if not _reads(items, name):
                outcome = _through(statement.body, name, scope)
            case _ if _reads([statement], name):
                outcome = _Outcome.READ
            case ast.Assign() | ast.AnnAssign() if _mentions(statement, name, ast.Store):
                outcome = statement
            case ast.Return() | ast.Raise():
                outcome = _Outcome.READ if "." in name else _Outcome.RETURNED
            case ast.Break() | ast.Continue():
                outcome = _Outcome.READ if _reads([scope], name) else _Outcome.RETURNED
        if outcome:
            return outcome
    return None


def _reads(nodes: Iterable[ast.AST], name: str) -> bool:
    for node in (each for top in nodes for each in ast.walk(top)):
        if files.called_name(node) in _READ_EVERYTHING:
            return True
        if isinstance(node, ast.AugAssign) and _is(node.target, name, ast.Store):
            return True
        if _is(node, name, ast.Load) or _is(node, name, ast.Del):
            return True
    return False


def _mentions(top: ast.AST, name: str, context: type[ast.expr_context]) -> bool:
    return any(_is(node, name, context) for node in ast.walk(top))


def _is(node: ast.AST, name: str, context: type[ast.expr_context]) -> bool:
    match node:
        case ast.Name(id=found, ctx=ctx):
            return found == name and isinstance(ctx, context)
        case ast.Attribute(attr=found, ctx=ctx) if name.endswith(f".{found}"):
            return isinstance(ctx, context) and ast.unparse(node) == name
    return False
