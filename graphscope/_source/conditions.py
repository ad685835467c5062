"""Whether the program itself decides when a line runs."""

from __future__ import annotations

import ast

from graphscope._facts.places import Place
from graphscope._source import files, lookup
from graphscope._source.files import Function


def switch_of(place: Place) -> str | None:
    """The text of the condition that switches this expression on, if one is there just for it.

    That is a conditional expression, or an `if` with no other statement in its branch.
    """
    found = files.find(place)
    if found is None:
        return None
    source, node = found
    inner: ast.AST = node
    for outer in source.ancestors(node):
        if isinstance(outer, ast.IfExp) and inner is not outer.test:
            return _text(outer.test)
        if isinstance(outer, ast.If) and [inner] in (outer.body, outer.orelse):
            return _text(outer.test)
        if isinstance(inner, ast.stmt) or isinstance(outer, Function):
            return None
        inner = outer
    return None


def _text(test: ast.expr) -> str:
    text = lookup.short_text(test)
    return f"`{text}`" if text else f"the condition on line {test.lineno}"
