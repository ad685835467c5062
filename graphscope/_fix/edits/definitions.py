"""Edits to how a module defines its parts."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphscope._fix.edits.editor import Editor, Patch
from graphscope._source.files import Positioned, called_name


def parameter_last(editor: Editor, node: Positioned) -> Iterator[Patch]:
    """`nn.Parameter(x).to(d)` becomes `nn.Parameter(x.to(d))`."""
    statement = editor.source.statement(node)
    if not isinstance(statement, ast.Assign):
        return
    whole = statement.value
    calls = [each for each in ast.walk(whole) if called_name(each) == "Parameter"]
    match calls:
        case [ast.Call(func=constructor, args=[data, *more], keywords=keywords) as call] if (
            call is not whole
        ):
            inside = editor.text(whole).replace(editor.text(call), editor.operand(data), 1)
            arguments = ", ".join([inside, *map(editor.text, [*more, *keywords])])
            yield [editor.replace(whole, f"{editor.text(constructor)}({arguments})")]


def registered(editor: Editor, node: Positioned) -> Iterator[Patch]:
    """A plain list or dict becomes the container of torch's that fits what is in it."""
    nn = editor.imported("torch.nn")
    value = node.value if isinstance(node, ast.Assign | ast.AnnAssign) else None
    if nn is None or not isinstance(value, ast.List | ast.ListComp | ast.Dict | ast.DictComp):
        return
    shape = "List" if isinstance(value, ast.List | ast.ListComp) else "Dict"
    content = "" if editor.text(value) in ("[]", "{}") else editor.text(value)
    for holds in ("Parameter",) if "Parameter" in content else ("Module", "Parameter"):
        yield [editor.replace(value, f"{nn}.{holds}{shape}({content})")]
