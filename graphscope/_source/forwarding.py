"""Functions that only hand their arguments on, as a framework's wrappers around torch do.

The line of such a function is shared by all its callers, so the caller has the line to change.
"""

from __future__ import annotations

import ast
import dis
from types import CodeType

from graphscope._facts import operations
from graphscope._source import files
from graphscope._source.files import Function

_LONGEST = 512  # bytes of bytecode
# How a sample is drawn decides whether it has a gradient, and that is mended for all callers.
_DRAWS = ("normal", "sample")
_COMPUTES = ("BINARY_", "STORE_ATTR", "STORE_SUBSCR", "FOR_ITER")


def only_forwards(code: CodeType) -> bool:
    """Whether a function does no more than convert its arguments and pass them to another."""
    # Most functions are ruled out by their bytecode, which spares parsing their file.
    if len(code.co_code) > _LONGEST or code.co_name == "forward" or not code.co_argcount:
        return False
    if any(each.opname.startswith(_COMPUTES) for each in dis.get_instructions(code)):
        return False
    source = files.read(code.co_filename)
    function = source.scope_at(code.co_firstlineno) if source else None
    if not isinstance(function, Function) or function.name != code.co_name:
        return False
    parameters = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
    is_returned = isinstance(function.body[-1], ast.Return)
    return is_returned and all(_hands_on(each, parameters - {"self"}) for each in function.body)


def _hands_on(statement: ast.stmt, parameters: set[str]) -> bool:
    match statement:
        case ast.Expr(value=ast.Constant()) | ast.Raise():
            return True
        case ast.If(body=body, orelse=orelse):
            return all(_hands_on(each, parameters) for each in (*body, *orelse))
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            return name in parameters and _is_conversion(value)
        case ast.Return(value=ast.Call(func=callee, args=args, keywords=keywords)):
            given = [each.value if isinstance(each, ast.Starred) else each for each in args]
            given += [keyword.value for keyword in keywords]
            is_draw = files.called_name(statement.value) in _DRAWS
            return (
                not is_draw
                and _is_fixed(callee)
                and all(
                    getattr(each, "id", None) in parameters or _is_conversion(each)
                    for each in given
                )
            )
    return False


def _is_conversion(node: ast.expr) -> bool:
    """Such as `torch.as_tensor(x)`, `convert_to_tensor(x)` or `x.float()`."""
    name = files.called_name(node)
    return name.endswith("_tensor") or name in operations.CONVERTS | {"cast", "contiguous"}


def _is_fixed(callee: ast.expr) -> bool:
    """Whether a callee is reached by names alone, and is not a layer of the caller's own."""
    match callee:
        case ast.Attribute(value=inner) | ast.Call(func=inner, args=[], keywords=[]):
            return _is_fixed(inner) and not isinstance(getattr(inner, "func", None), ast.Attribute)
        case ast.Name(id=name):
            return name != "self"
    return False
