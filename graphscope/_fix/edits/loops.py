"""Edits to a training loop: what it piles up, what it forgot, and the states that it carries."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterable, Iterator

from graphscope._fix.edits import intent
from graphscope._fix.edits.editor import Editor, Patch
from graphscope._source.files import Function, Positioned, Source, called_name


def detach_addend(editor: Editor, node: Positioned) -> Iterator[Patch]:
    statement = editor.source.statement(node)
    match statement:
        case ast.AugAssign(target=total, op=ast.Add(), value=addend):
            pass
        case ast.Assign(targets=[total], value=ast.BinOp(left=left, op=ast.Add(), right=addend)):
            if editor.text(total) not in map(editor.text, ast.walk(left)):
                return
        case _:
            return
    if not intent.reaches_backward(editor.source, total):
        yield [editor.replace(addend, f"{editor.operand(addend)}.detach()")]


def detach_stored(editor: Editor, node: Positioned) -> Iterator[Patch]:
    match node:
        case ast.Call(func=ast.Attribute(attr="append", value=pile), args=[ast.Name() as stored]):
            if not intent.reaches_backward(editor.source, pile):
                yield [editor.replace(stored, f"{stored.id}.detach()")]


def zero_grad(editor: Editor, step: Positioned) -> Iterator[Patch]:
    statement = editor.source.statement(step)
    match step:
        case ast.Call(func=ast.Attribute(attr="step", value=optimizer), args=[], keywords=[]):
            yield from _on_every_path(editor, statement, f"{editor.operand(optimizer)}.zero_grad()")
        case ast.Call(func=ast.Attribute(attr="step", value=owner), args=[argument]):
            scope = ast.walk(editor.source.scope(step))
            closures = [
                f for f in scope if isinstance(f, Function) and f.name == editor.text(argument)
            ]
            if closures:
                first = closures[0].body[bool(ast.get_docstring(closures[0]))]
                yield [editor.insert_before(first, f"{editor.operand(owner)}.zero_grad()")]
            elif f"{editor.text(owner)}.scale(" in editor.source.text:
                call = f"{editor.operand(argument)}.zero_grad()"
                yield from _on_every_path(editor, statement, call)


def _on_every_path(editor: Editor, step: ast.stmt, call: str) -> Iterator[Patch]:
    """Where the call runs also when the step is skipped, but not between accumulated batches."""
    levels, backward = _up_to_backward(editor, step)
    between = [
        each
        for level in levels
        for statement in editor.block_of(level)
        if (backward.lineno if backward else 0) <= statement.lineno <= level.lineno
        for each in ast.walk(statement)
    ]
    accumulates = any(isinstance(n, ast.If) and _counts_batches(n.test) for n in between)
    if backward and not accumulates:
        yield [editor.insert_before(backward, call)]
    exits = (
        n for n in between if isinstance(n, ast.Continue | ast.Return) and n.lineno < step.lineno
    )
    if not all(_counts_batches(getattr(editor.source.parent[n], "test", n)) for n in exits):
        return
    for level in reversed(levels):
        test = level.test if isinstance(level, ast.If) else None
        if test is None or not _counts_batches(test):
            yield [editor.insert_after(level, call)]
        if test is not None and not (
            _counts_batches(test) or isinstance(test, ast.Name | ast.Attribute)
        ):
            return  # it guards the step, and what is inside it may never run again


def _up_to_backward(editor: Editor, step: ast.stmt) -> tuple[list[ast.stmt], ast.stmt | None]:
    """The statements around a step, up to the one that follows its backward; and that backward."""
    levels = []
    for level in (step, *editor.source.ancestors(step)):
        if isinstance(level, ast.For | ast.While | Function):
            break
        if not isinstance(level, ast.stmt):
            continue
        levels.append(level)
        block = editor.block_of(level)
        backward = None
        for earlier in reversed(block[: block.index(level)]):
            called = set(map(called_name, ast.walk(earlier)))
            if "step" in called and backward:
                break
            backward = earlier if "backward" in called else backward
        if backward:
            return levels, backward
    return levels, None


def _counts_batches(test: ast.AST) -> bool:
    """`if (i + 1) % every == 0`, with no second condition that could skip a due step."""
    parts = list(ast.walk(test))
    guarded = any(isinstance(p, ast.And) or called_name(p) not in ("", "len") for p in parts)
    return any(isinstance(part, ast.Mod) for part in parts) and not guarded


def unscale(editor: Editor, clip: Positioned, step: Positioned) -> Iterator[Patch]:
    match step:
        case ast.Call(func=ast.Attribute(attr="step", value=scaler), args=[optimizer, *_]):
            call = f"{editor.operand(scaler)}.unscale_({editor.text(optimizer)})"
            yield [editor.insert_before(editor.source.statement(clip), call)]


# Edits that detach a state where its window ends. Where it is used, that could cut the window.

_GIVE_NUMBERS = {"time", "perf_counter", "monotonic", "now", "item", "float", "int", "len"}
_LEAVING = ast.Return | ast.Continue | ast.Break


def detach(
    editor: Editor, backward: Positioned, holders: list[tuple[Source, Positioned]]
) -> Iterator[Patch]:
    """`holders` are where the state was made and used, which may be in a model's method."""
    block = _window_end(editor, editor.source.statement(backward))
    scope = editor.source.scope(backward)
    around = editor.source.ancestors(backward)
    loop = next((n for n in around if isinstance(n, ast.For | ast.While | Function)), scope)
    names = _carried(loop) if isinstance(loop, ast.For | ast.While) else _handed_on(loop)
    piles = _piles(editor, backward)
    names = [name for name in names if name not in piles]
    methods = [(source, source.scope(node)) for source, node in holders]
    pairs = any("LSTM" in source.text for source in (editor.source, *(s for s, _ in holders)))
    groups = [names, *([name] for name in names[:3])] if names else []
    for source, method in methods:
        if attributes := [n for n in _own_state(method) if f"self.{n}" not in piles]:
            owners = ["self"] if method is scope else _owners(editor, loop, source, method)
            groups += [[f"{owner}.{name}" for name in attributes] for owner in owners[:2]]
    for group in groups:
        for text in _detaching(group, pairs):
            last = block[-1]
            insert = editor.insert_before if isinstance(last, _LEAVING) else editor.insert_after
            yield [insert(last, text)]


def _detaching(names: list[str], pairs: bool) -> list[str]:
    """A single name may hold an LSTM's pair, or a list with a state for each layer."""
    plain = f"{', '.join(names)} = {', '.join(f'{name}.detach()' for name in names)}"
    if len(names) > 1:
        return [plain]
    pair = f"{names[0]} = tuple(s.detach() for s in {names[0]})"
    listed = f"{names[0]} = [s.detach() for s in {names[0]}]"
    return [pair, plain, listed] if pairs else [plain, listed]


def _piles(editor: Editor, backward: Positioned) -> set[str]:
    """The loss, and lists that grow. If those are carried on, what they lack is a fresh start."""
    calls = (n for n in ast.walk(editor.source.tree) if isinstance(n, ast.Call))
    return {
        ast.unparse(call.func.value)
        for call in calls
        if isinstance(call.func, ast.Attribute) and (call is backward or call.func.attr == "append")
    }


def _window_end(editor: Editor, backward: ast.stmt) -> list[ast.stmt]:
    """The block that runs just when backward does: under `if t % 20 == 19`, not the whole loop."""
    parent = editor.source.parent[backward]
    if isinstance(parent, ast.With | ast.Try):
        return _window_end(editor, parent)
    return editor.block_of(backward)


def _carried(loop: ast.For | ast.While | Function) -> list[str]:
    """The variables and attributes that one round assigns, and the next reads before assigning."""
    targets = [loop.target] if isinstance(loop, ast.For) else []
    assigned = set(map(ast.unparse, _in_order(targets)))
    read_first: dict[str, None] = {}
    for each in _in_order(loop.body):
        if isinstance(each.ctx, ast.Store):
            assigned.add(ast.unparse(each))
        elif ast.unparse(each) not in assigned:
            read_first[ast.unparse(each)] = None
    return [name for name in read_first if name in assigned - _numbers(loop)]


def _in_order(nodes: Iterable[ast.AST]) -> Iterator[ast.Name | ast.Attribute]:
    for node in nodes:
        if isinstance(node, ast.Assign):
            yield from _in_order([node.value, *node.targets])
        elif isinstance(node, ast.AugAssign):  # a counter or a total, not a state
            yield from _in_order([node.value])
        elif not isinstance(node, ast.ListComp | ast.GeneratorExp):
            yield from _in_order(ast.iter_child_nodes(node))
        else:  # its own variables are not the loop's
            yield from (n for n in _in_order(ast.iter_child_nodes(node)) if _is_read(n))
        if isinstance(node, ast.Name | ast.Attribute):
            yield node


def _is_read(node: ast.Name | ast.Attribute) -> bool:
    return isinstance(node.ctx, ast.Load)


def _numbers(scope: ast.AST) -> set[str]:
    """What is ever set to a plain number there: a counter, a clock, a sum that starts again."""
    found = set()
    for statement in ast.walk(scope):
        if isinstance(statement, ast.Assign):
            targets, values = _elements(statement.targets[0]), _elements(statement.value)
            for target, value in zip(targets, values, strict=False):
                literal = isinstance(value, ast.Constant) and value.value is not None
                operands = [value.left, value.right] if isinstance(value, ast.BinOp) else [value]
                if literal or _GIVE_NUMBERS & set(map(called_name, operands)):
                    found.add(ast.unparse(target))
    return found


def _elements(node: ast.expr) -> list[ast.expr]:
    return [n for e in node.elts for n in _elements(e)] if isinstance(node, ast.Tuple) else [node]


def _handed_on(helper: ast.AST) -> list[str]:
    """What a function that takes one step leaves for its next call: results and attributes."""
    if not isinstance(helper, Function):
        return []
    last = helper.body[-1]
    results = _elements(last.value) if isinstance(last, ast.Return) and last.value else []
    returned = [r.id for r in results if isinstance(r, ast.Name)]
    shared = {n for s in helper.body if isinstance(s, ast.Global | ast.Nonlocal) for n in s.names}
    kept = [name for name in _carried(helper) if "." in name or name in shared]
    return [name for name in returned if name not in _numbers(helper)] + kept


def _own_state(method: ast.AST) -> list[str]:
    """The attributes of `self` that a method both reads and assigns."""
    if not isinstance(method, Function):
        return []
    own = [n for n in _in_order(method.body) if isinstance(n, ast.Attribute)]
    own = [n for n in own if ast.unparse(n.value) == "self"]
    read = {n.attr for n in own if _is_read(n) and ast.unparse(n) not in _numbers(method)}
    return list(dict.fromkeys(n.attr for n in own if not _is_read(n) and n.attr in read))


def _owners(editor: Editor, loop: ast.AST, source: Source, method: ast.AST) -> list[str]:
    """What the loop may call the object with that method: what is built from its class, first."""
    cls = getattr(source.parent.get(method), "name", "<module>")
    built = [
        ast.unparse(statement.targets[0])
        for statement in ast.walk(editor.source.tree)
        if isinstance(statement, ast.Assign) and cls in map(called_name, ast.walk(statement.value))
    ]
    callees = [n.func for n in ast.walk(loop) if isinstance(n, ast.Call)]
    functions = {each.name for each in editor.source.functions} | set(vars(builtins))
    direct = [f.id for f in callees if isinstance(f, ast.Name) and f.id not in functions]
    used = set(map(ast.unparse, _in_order([loop])))
    members = [ast.unparse(f) for f in callees if isinstance(f, ast.Attribute)]
    members = [name for name in members if name.startswith("self.") and name.count(".") == 1]
    return list(dict.fromkeys([*(name for name in built if name in used), *direct, *members]))
