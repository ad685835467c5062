"""Edits that put a value back on the graph, or a parameter where its module finds it."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphscope._fix.edits import intent
from graphscope._fix.edits.editor import Edit, Editor, Patch
from graphscope._source.files import Positioned, called_name

_LEAVES = {"detach", "item", "numpy", "tolist", "requires_grad_"}
_MOVES = {"cpu", "clone"}
_TO_PYTHON = {"item", "numpy", "tolist", "float"}
_WRAPPERS = {"float", "tensor", "as_tensor", "from_numpy", "Variable", "Tensor", "FloatTensor"}


def _inside(node: ast.AST) -> ast.expr | None:
    """What a cut or a re-wrap is applied to."""
    match node:
        case ast.Attribute(attr="data", value=inner):
            return inner
        case ast.Call(func=ast.Attribute(attr=name, value=inner)) if name in _LEAVES | _MOVES:
            return inner
        case ast.Call(args=[inner]) if called_name(node) in _WRAPPERS:
            return inner
    return None


def _outside(editor: Editor, node: ast.AST) -> ast.expr | None:
    parent = editor.source.parent[node]
    for candidate in (parent, editor.source.parent.get(parent)):
        if isinstance(candidate, ast.expr) and _inside(candidate) is node:
            return candidate
    return None


def unwrap(editor: Editor, node: Positioned) -> Iterator[Patch]:
    """Take off a whole chain, such as `torch.tensor(x.cpu().detach().numpy())`."""
    statement = editor.source.statement(node)
    match statement:
        case ast.Assign(targets=[ast.Attribute(attr="requires_grad") as target]) if target is node:
            yield [editor.remove(statement)]
            return
        case ast.Expr(value=value) if value is node and called_name(node) == "requires_grad_":
            yield [editor.remove(statement)]
            return
    if not isinstance(node, ast.expr) or _inside(node) is None:
        return
    outer = node
    while wrapper := _outside(editor, outer):
        outer = wrapper
    *layers, core = _chain(outer)
    source = editor.source
    if intent.is_wanted_plain(source, statement) or intent.is_straight_through(source, outer, core):
        return
    torch = editor.imported("torch")
    if isinstance(core, ast.List | ast.Tuple | ast.ListComp):
        if torch:
            yield [editor.replace(outer, _stacked(editor, core, torch))]
        return
    plain, stacked = [_without(editor, layers, core)], []
    if torch and called_name(layers[-1]) in _WRAPPERS - {"float"}:  # it may be given a list
        stacked = [[editor.replace(outer, f"{torch}.stack({editor.text(core)})")]]
    is_list = any(isinstance(v, ast.List | ast.ListComp) for v in intent.assigned(source, core))
    yield from stacked if is_list else plain + stacked


def _chain(node: ast.expr) -> list[ast.expr]:
    """From the outermost cut or re-wrap down to what they are applied to."""
    inner = _inside(node)
    return [node, *_chain(inner)] if inner else [node]


def _without(editor: Editor, layers: list[ast.expr], core: ast.expr) -> Patch:
    """A `.clone()` stays, since a write may follow; so does a `.cpu()` that is not for numpy."""
    outer = layers[0]
    names = list(map(called_name, layers))
    stay = {"clone"} if _TO_PYTHON & set(names) else _MOVES
    moves = "".join(f".{name}()" for name in reversed(names) if name in stay)
    indexed = editor.source.parent[outer]
    if isinstance(indexed, ast.Subscript) and indexed.value is outer and _outside(editor, indexed):
        whole: ast.expr = indexed  # the array is indexed, and comes straight back into torch
        while wrapper := _outside(editor, whole):
            whole = wrapper
        text = f"{editor.operand(core)}{moves}[{editor.text(indexed.slice)}]"
        return [editor.replace(whole, text)]
    if outer.lineno != outer.end_lineno and not _WRAPPERS & set(names):
        return [editor.drop_link(each) for each in layers if called_name(each) not in stay]
    if moves:
        return [editor.replace(outer, editor.operand(core) + moves)]
    return [editor.in_place_of(outer, core)]


def _stacked(editor: Editor, node: ast.expr, torch: str) -> str:
    match node:
        case ast.List(elts=elements) | ast.Tuple(elts=elements):
            return f"{torch}.stack([{', '.join(_stacked(editor, e, torch) for e in elements)}])"
        case ast.ListComp():
            return f"{torch}.stack({editor.text(node)})"
        case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
            return f"{torch}.tensor({editor.text(node)})"
    while inner := _inside(node):
        node = inner
    return editor.text(node)


def rsample(editor: Editor, node: Positioned) -> Iterator[Patch]:
    match node:
        case ast.Call(func=ast.Attribute(attr="sample", value=owner) as method):
            yield [editor.replace(method, f"{editor.operand(owner)}.rsample")]


def create_graph(editor: Editor, node: Positioned) -> Iterator[Patch]:
    if called_name(node) == "grad":
        yield from _with_keyword(editor, node, "create_graph", "True")


def non_reentrant(editor: Editor, node: Positioned) -> Iterator[Patch]:
    if called_name(node) == "checkpoint":
        yield from _with_keyword(editor, node, "use_reentrant", "False")


def _with_keyword(editor: Editor, call: Positioned, name: str, value: str) -> Iterator[Patch]:
    assert isinstance(call, ast.Call)
    given = [keyword for keyword in call.keywords if keyword.arg == name]
    if given and isinstance(given[0].value, ast.Constant):
        yield [editor.replace(given[0].value, value)]
    elif not given:
        arguments: list[ast.expr | ast.keyword] = [*call.args, *call.keywords]
        end = max((each.end_lineno or 0, each.end_col_offset or 0) for each in arguments)
        yield [Edit(editor.source.file, *end, *end, f", {name}={value}")]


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
