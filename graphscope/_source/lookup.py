"""Questions that a diagnosis asks of the source: what is this called, and where was it set?"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from graphscope._facts.places import ClassSource, Place
from graphscope._source import bindings, files
from graphscope._source.files import Function

_LONGEST_NAME = 40
_CALLS_ON_ARGUMENT = ("torch", "F", "np", "numpy", "math", "self")  # `F.relu(x)` acts on `x`
_IGNORE = re.compile(r"#.*\bgraphscope:\s*ignore(?:\[([^\]]*)\])?")


def result_name(place: Place) -> str | None:
    """The variable that takes the value of the expression at `place`."""
    found = files.find(place)
    if found is None:
        return None
    source, node = found
    match node if isinstance(node, ast.AugAssign) else source.parent[node]:
        case ast.Assign(targets=[target]) | ast.AugAssign(target=target):
            return short_text(target)
        case ast.AnnAssign(target=target) | ast.NamedExpr(target=target):
            return short_text(target)
    return None


def subject_name(place: Place) -> str | None:
    """What the expression at `place` acts on: `x` in `x.detach()`, `x += 1` or `float(x)`."""
    found = files.find(place)
    if found is None:
        return None
    node: ast.AST = found[1]
    match node:
        case ast.Call(keywords=keywords) if out := [k for k in keywords if k.arg == "out"]:
            node = out[0].value
        case ast.Call(func=ast.Attribute(value=ast.Name(id=owner)), args=[first, *_]) if (
            owner in _CALLS_ON_ARGUMENT
        ):
            node = first
        case ast.Call(func=ast.Attribute(value=subject)) | ast.Call(args=[subject, *_]):
            node = subject
        case ast.AugAssign(target=subject) | ast.Attribute(value=subject):
            node = subject
        case ast.Subscript(value=subject) | ast.Compare(left=subject):
            node = subject
        case _:
            return None
    while True:
        match node:
            case ast.Call(func=ast.Attribute(attr="cpu" | "detach" | "clone", value=inner)):
                node = inner
            case ast.Attribute(attr="data", value=inner):
                node = inner
            case _:
                return short_text(node)


def short_text(node: ast.AST) -> str | None:
    text = ", ".join(map(ast.unparse, node.elts if isinstance(node, ast.Tuple) else [node]))
    return text if len(text) <= _LONGEST_NAME else None


def attribute_definition(classes: Iterable[ClassSource], name: str) -> tuple[Place, bool] | None:
    """Where one of these classes sets `self.<name>`, and whether that is installed code."""
    for cls in classes:
        source = files.read(cls.file)
        stores = bindings.of(source).stores.get(name, ()) if source else ()
        found = [
            home.place(home.statement(owner))
            for (home, owner, _), _ in stores
            if ast.unparse(owner) == "self"
            if isinstance(getattr(home.parent[owner], "ctx", None), ast.Store)
        ]
        if own := [place for place in found if cls.name in place.function.split(".")]:
            return min(own, key=lambda place: place.line), cls.installed
    return None


def variable_definition(seen_at: Place, name: str) -> Place | None:
    """The last assignment to a variable before the line at which it was seen."""
    source = files.read(seen_at.file)
    if source is None:
        return None
    for scope in (source.scope_at(seen_at.line), source.tree):
        if statement := bindings.of(source).last_assignment(scope, name, seen_at.line):
            return source.place(statement)
    return None


def enclosing_mode(places: Iterable[Place], name: str) -> Place | None:
    """The `with` item or decorator that mentions `name` around one of these places."""
    for source, node in filter(None, map(files.find, places)):
        for parent in source.ancestors(node):
            switches: list[ast.expr] = []
            if isinstance(parent, ast.With):
                switches = [item.context_expr for item in parent.items]
            elif isinstance(parent, Function):
                switches = parent.decorator_list
            for switch in switches:
                if name in ast.unparse(switch):
                    return source.place(switch)
    return None


def last_return(function: Place) -> Place | None:
    """The last `return` of the function whose first line, or first decorator, is at this place."""
    source = files.read(function.file)
    node = source.scope_at(function.line) if source else None
    if source is None or not isinstance(node, Function) or function.line > node.lineno:
        return None
    returns = [each for each in ast.walk(node) if isinstance(each, ast.Return)]
    return source.place(max(returns, key=lambda each: each.lineno, default=node))


def is_in_statement(place: Place, line: int) -> bool:
    """Whether the line belongs to the simple statement, or the head of the block, at `place`."""
    found = files.find(place)
    if found is None:
        return line == place.line
    statement = found[0].statement(found[1])
    last = place.end_line if hasattr(statement, "body") else statement.end_lineno
    return statement.lineno <= line <= (last or place.line)


def is_ignored(place: Place, kind: str) -> bool:
    """Whether a `# graphscope: ignore[kind]` comment stands on the place's first or last line."""
    for number in {place.line, place.end_line or place.line}:
        source = files.read(place.file) if _IGNORE.search(files.line(place.file, number)) else None
        comment = _IGNORE.search(source.comments.get(number, "")) if source else None
        if comment and (comment[1] is None or kind in re.split(r"[\s,]+", comment[1])):
            return True
    return False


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


def switch_of(place: Place) -> str | None:
    """The text of the condition that switches this expression on, if one is there just for it.

    That is a conditional expression, or an `if` with no other statement in its branch.
    """
    found = files.find(place)
    if found is None:
        return None
    inner: ast.AST = found[1]
    for outer in found[0].ancestors(inner):
        if (isinstance(outer, ast.IfExp) and inner is not outer.test) or (
            isinstance(outer, ast.If) and [inner] in (outer.body, outer.orelse)
        ):
            text = short_text(outer.test)
            return f"`{text}`" if text else f"the condition on line {outer.test.lineno}"
        if isinstance(inner, ast.stmt) or isinstance(outer, Function):
            break
        inner = outer
    return None
