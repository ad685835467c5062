"""What the source tells, and a trial of a few steps cannot: that a cut or a graph is needed."""

from __future__ import annotations

import ast

from graphscope._source import bindings
from graphscope._source.files import Source, called_name

_TAKE_NO_GRAPH = {"np", "numpy", "plt", "json", "pd"}


def assigned(source: Source, target: ast.expr) -> list[ast.AST]:
    """The whole values that a name is given in its scope."""
    return [node for _, node, item in bindings.of(source).assigned(target) if item is None]


def is_straight_through(source: Source, cut: ast.expr, core: ast.expr) -> bool:
    """`x + (q - x).detach()`, `q + x - x.detach()`, `p / p.detach()`: the cut cancels a value.

    The sum may be spread over statements.
    """
    parent = source.parent[cut]
    inside = _signed_parts(core, 1)
    for value in assigned(source, core)[:1] if isinstance(core, ast.Name) else ():
        inside += _signed_parts(value, 1)
    aliases = list(map(ast.unparse, parent.targets)) if isinstance(parent, ast.Assign) else []
    for whole in ast.walk(source.scope(cut)):
        parts = _signed_parts(whole, 1) if isinstance(whole, ast.BinOp | ast.AugAssign) else []
        cuts = [(s, part) for s, part in parts if part is cut or ast.unparse(part) in aliases]
        live = {(s, ast.unparse(part)) for s, part in parts if (s, part) not in cuts}
        if any((-sign * s, ast.unparse(part)) in live for sign, _ in cuts for s, part in inside):
            return True
    return False


def _signed_parts(node: ast.AST, sign: int) -> list[tuple[int, ast.AST]]:
    """The operands of some arithmetic, each with whether it raises or lowers the result."""
    match node:
        case ast.BinOp(left, op, right) | ast.AugAssign(left, op, right):
            if isinstance(op, ast.Add | ast.Mult | ast.Sub | ast.Div):
                second = sign if isinstance(op, ast.Add | ast.Mult) else -sign
                return _signed_parts(left, sign) + _signed_parts(right, second)
        case ast.UnaryOp(ast.USub(), operand):
            return _signed_parts(operand, -sign)
        case ast.Constant():
            return []
    return [(sign, node)]


def is_wanted_plain(source: Source, statement: ast.stmt) -> bool:
    """Whether code that a trial may never reach counts on the result having no graph.

    That is any code after the training loop, and whatever hands it to numpy or a plot, unless that
    code detaches it first. A loss has a graph with the edit or without it.
    """
    if not isinstance(statement, ast.Assign):
        return False
    names = {target.id for target in statement.targets if isinstance(target, ast.Name)}
    uses = [
        use
        for use in ast.walk(source.scope(statement))
        if isinstance(use, ast.Name)
        and use.id in names
        and use.lineno > (statement.end_lineno or 0)
    ]
    loops = (n for n in source.ancestors(statement) if isinstance(n, ast.For | ast.While))
    ends = [n.end_lineno or 0 for n in loops if "step" in map(called_name, ast.walk(n))]
    if any(_is_root_of_backward(source, use) for use in uses):
        return False
    return any(_needs_no_graph(source, use, bool(ends) and use.lineno > max(ends)) for use in uses)


def _is_root_of_backward(source: Source, use: ast.Name) -> bool:
    """`loss.backward()`, `accelerator.backward(loss)` or `scaler.scale(loss)`."""
    parent = source.parent[use]
    return (getattr(parent, "attr", None) or called_name(parent)) in ("backward", "scale")


def _needs_no_graph(source: Source, use: ast.Name, after_training: bool) -> bool:
    for around in source.ancestors(use):
        name = around.attr if isinstance(around, ast.Attribute) else called_name(around)
        if isinstance(around, ast.stmt):
            break
        if name in ("detach", "item", "tolist", "data"):
            return False
        library = ast.unparse(around.func).partition(".")[0] if isinstance(around, ast.Call) else ""
        if name == "numpy" or library in _TAKE_NO_GRAPH:
            return True
    return after_training


def reaches_backward(source: Source, pile: ast.expr) -> bool:
    """Whether a total or a list goes into some backward, perhaps only once in an epoch."""
    nodes = list(ast.walk(source.scope(pile)))
    queue = [node for node in nodes if called_name(node) == "backward"]
    sources: set[str] = set()
    while queue:
        for part in ast.walk(queue.pop()):
            if isinstance(part, ast.Name | ast.Attribute) and ast.unparse(part) not in sources:
                sources.add(ast.unparse(part))
                queue += assigned(source, part)
    return ast.unparse(pile) in sources
