"""Edits to a training loop: what it piles up, and the calls that it forgot."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from graphscope._fix.edits import intent
from graphscope._fix.edits.editor import Editor, Patch
from graphscope._source.files import Function, Positioned, called_name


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
