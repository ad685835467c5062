"""Edits that keep a write away from a saved tensor."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphscope._facts import operations
from graphscope._fix.edits.editor import Editor, Patch
from graphscope._source import bindings
from graphscope._source.files import Function, Positioned, called_name

_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.MatMult: "@"}
_VIEWS = (operations.SAME_NUMBERS | operations.SLICES) - {"clone"}
_NO_TWIN = operations.named("copy fill zero set normal uniform random bernoulli exponential")


def out_of_place(editor: Editor, node: Positioned) -> Iterator[Patch]:
    statement = editor.source.statement(node)
    match node:
        case ast.AugAssign(target=ast.Name() | ast.Attribute() as target, op=op, value=value):
            if type(op) in _SIGNS and _is_private(editor, target):
                name = editor.text(target)
                binds_tighter = isinstance(op, ast.Add | ast.Sub) and _is_product(value)
                right = editor.text(value) if binds_tighter else editor.operand(value)
                yield [editor.replace(node, f"{name} = {name} {_SIGNS[type(op)]} {right}")]
        case ast.Call(func=ast.Attribute(attr=name, value=target) as function) if _has_twin(name):
            if isinstance(target, ast.Attribute) and target.attr == "data":
                target = target.value
            pure = f"{editor.operand(target)}.{name[:-1]}"
            chain = _whole_chain(editor, node)
            if not _is_dropped(editor, chain):
                if not isinstance(target, ast.Attribute | ast.Subscript):  # those outlive the line
                    yield [editor.replace(function, pure)]
            elif isinstance(target, ast.Name) and _is_private(editor, target):
                bare = editor.source.parent[chain] is statement
                if bare and (chain is node or _has_twin(called_name(chain))):
                    yield [editor.replace(function, f"{target.id} = {pure}")]
        case ast.Call(keywords=keywords) if any(k.arg == "inplace" for k in keywords):
            if not _is_dropped(editor, _whole_chain(editor, node)):
                yield [editor.replace(k.value, "False") for k in keywords if k.arg == "inplace"]
    indexed = node.target if isinstance(node, ast.AugAssign) else node
    whole = indexed.value if isinstance(indexed, ast.Subscript) else None
    if isinstance(whole, ast.Name) and _is_private(editor, whole) and not _is_lent(editor, whole):
        yield [editor.insert_before(statement, f"{whole.id} = {whole.id}.clone()")]


def _has_twin(method: str) -> bool:
    """Whether it writes in place, and is the same without its underscore."""
    return method.endswith("_") and not method.endswith("__") and method[:-1] not in _NO_TWIN


def _whole_chain(editor: Editor, call: ast.expr) -> ast.expr:
    """`x.mul_(a).add_(b)`, for its first call."""
    method = editor.source.parent[call]
    outer = editor.source.parent.get(method)
    if isinstance(method, ast.Attribute) and isinstance(outer, ast.Call) and outer.func is method:
        return _whole_chain(editor, outer)
    return call


def _is_dropped(editor: Editor, node: ast.AST) -> bool:
    """Whether an expression is there for its effect alone."""
    parent = editor.source.parent[node]
    if isinstance(parent, ast.Tuple | ast.List | ast.ListComp | ast.IfExp | ast.BoolOp):
        return _is_dropped(editor, parent)
    if isinstance(parent, ast.Assign):
        return list(map(editor.text, parent.targets)) == ["_"]
    return isinstance(parent, ast.Expr | ast.Lambda)


def _is_lent(editor: Editor, name: ast.Name) -> bool:
    """An argument that is not handed back: writing its items is how the caller gets them."""
    scope = editor.source.scope(name)
    if not isinstance(scope, Function):
        return False
    arguments = {each.arg for each in ast.walk(scope.args) if isinstance(each, ast.arg)}
    returned = (each.value for each in ast.walk(scope) if isinstance(each, ast.Return))
    return name.id in arguments and not any(v and _binds(v, name.id) for v in returned)


def is_through_data(node: Positioned) -> bool:
    """A copy for the save would leave the write hidden from the gradient, and silence it."""
    match node:
        case (
            ast.Call(func=ast.Attribute(value=target))
            | ast.AugAssign(target=target)
            | ast.Subscript(value=target)
        ):
            return any(getattr(each, "attr", "") == "data" for each in ast.walk(target))
    return False


def _is_product(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div | ast.MatMult)


def _is_private(editor: Editor, target: ast.expr) -> bool:
    """Whether rebinding this name loses nobody a write that they expect to see."""
    if not isinstance(target, ast.Name):
        return True
    scope = editor.source.scope(target)
    if values := bindings.of(editor.source).assigned(target):
        return not any(_may_alias(value.node) for value in values)
    returns = [node for node in ast.walk(scope) if isinstance(node, ast.Return) and node.value]
    return isinstance(scope, Function) and any(_mentions(node, target.id) for node in returns)


def _binds(target: ast.expr, name: str) -> bool:
    if isinstance(target, ast.Tuple):
        return any(_binds(element, name) for element in target.elts)
    return isinstance(target, ast.Name) and target.id == name


def _mentions(node: ast.AST, name: str) -> bool:
    return any(isinstance(each, ast.Name) and each.id == name for each in ast.walk(node))


def _may_alias(value: ast.AST) -> bool:
    return (
        isinstance(value, ast.Name | ast.Attribute | ast.Subscript) or called_name(value) in _VIEWS
    )


def layer_out_of_place(editor: Editor, layer: str) -> Iterator[Patch]:
    """Turn `inplace` off where a layer of this class is built: at one place, or else at all."""
    edits = []
    for node in ast.walk(editor.source.tree):
        if isinstance(node, ast.Call) and called_name(node) == layer:
            flags = [keyword.value for keyword in node.keywords if keyword.arg == "inplace"]
            flags += [a for a in node.args if isinstance(a, ast.Constant) and a.value is True]
            edits += [
                editor.replace(flag, "False") for flag in flags if editor.text(flag) != "False"
            ]
    yield from ([edit] for edit in edits[:3])
    if len(edits) > 1:
        yield edits


def cloned_for_the_save(editor: Editor, node: Positioned) -> Iterator[Patch]:
    """Let the saving operation keep a copy: of one operand, or of its result."""
    match node:
        case ast.BinOp(left=left, right=right):
            operands = [right, left]
        case ast.Call(args=arguments):
            operands = list(arguments)
        case _:
            return
    for operand in operands[:3]:
        if not isinstance(operand, ast.Constant | ast.Starred | ast.List | ast.Tuple):
            yield [editor.replace(operand, f"{editor.operand(operand)}.clone()")]
    yield [editor.replace(node, f"{editor.operand(node)}.clone()")]
