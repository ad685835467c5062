"""How the source tries to freeze parameters: by which flags, and set on what."""

from __future__ import annotations

import ast
import difflib
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from graphscope._facts.places import Place
from graphscope._source import files
from graphscope._source.files import Function, Source

_ALIKE = 0.84  # `require_grads` is that close to `requires_grad`, and `requires_bias` is not
_OF_OTHER_LIBRARIES = {"trainable", "is_trainable"}
_TENSORS = {"weight", "bias", "data", "grad"}


@functools.lru_cache(maxsize=4096)
def is_flag(name: str) -> bool:
    """Whether setting this attribute to False reads like freezing."""
    if name.startswith("_"):
        return False
    likeness = difflib.SequenceMatcher(None, name.lower(), "requires_grad")
    return name in _OF_OTHER_LIBRARIES or (
        likeness.quick_ratio() >= _ALIKE and likeness.ratio() >= _ALIKE
    )


class Setting(NamedTuple):
    """`owner.flag = value`, where the value may be False."""

    place: Place
    owner: str  # its last word: `head` in `self.model.head`
    on_tensor: bool  # by the look of it
    records: bool  # it keeps an argument that the function also acts on


def settings(flag: str, among: Iterable[str]) -> Iterator[Setting]:
    for source, node in _attributes(flag, among):
        statement = source.statement(node)
        if isinstance(node.ctx, ast.Store) and isinstance(statement, ast.Assign):
            value, owner = statement.value, _last_word(node.value)
            if not (isinstance(value, ast.Constant) and value.value):
                on_tensor = owner in _TENSORS or _loops_over_parameters(source, node, owner)
                yield Setting(source.place(statement), owner, on_tensor, _is_reused(source, value))


def readers(flag: str, among: Iterable[str]) -> Iterator[str]:
    """The last word of each owner whose flag the program reads; "" if that cannot be told."""
    among = list(among)
    for source, node in _attributes(flag, among):
        is_printed = isinstance(source.parent[node], ast.FormattedValue)
        if isinstance(node.ctx, ast.Load) and not is_printed:
            yield _last_word(node.value)
    for source in files.mentioning(flag, among):
        for call in source.parent:
            match call:
                case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(value=name), *_]):
                    if name == flag:
                        yield ""


def set_on_result(place: Place) -> tuple[Place, str, bool] | None:
    """Where a flag is set on the tensors that this expression gives, its name, and its value.

    That is `p.data.requires_grad = False`, or the same for each value of a `state_dict()`.
    """
    found = files.find(place)
    if found is None:
        return None
    source, node = found
    statement = source.statement(node)
    candidates: list[ast.AST] = [source.parent[node]]
    if isinstance(statement, ast.For) and files.called_name(node) == "state_dict":
        members = {each.id for each in ast.walk(statement.target) if isinstance(each, ast.Name)}
        attributes = (n for n in ast.walk(statement) if isinstance(n, ast.Attribute))
        candidates = [n for n in attributes if getattr(n.value, "id", None) in members]
    for each in candidates:
        if isinstance(each, ast.Attribute) and is_flag(each.attr):
            match statement := source.statement(each):
                case ast.Assign(value=ast.Constant(value=value)) if each in statement.targets:
                    return source.place(statement), each.attr, bool(value)
                case ast.Expr(value=ast.Call(func=called, args=[ast.Constant(value=value)])):
                    if called is each:
                        return source.place(statement), each.attr, bool(value)
    return None


def _attributes(name: str, among: Iterable[str]) -> Iterator[tuple[Source, ast.Attribute]]:
    for source in files.mentioning(f".{name}", sorted(among)):
        found = (n for n in source.parent if isinstance(n, ast.Attribute) and n.attr == name)
        yield from ((source, node) for node in sorted(found, key=lambda node: node.lineno))


def _last_word(node: ast.expr) -> str:
    match node:
        case ast.Name(id=word) | ast.Attribute(attr=word):
            return word
        case ast.Subscript(slice=ast.Constant(value=key)):
            return str(key)
    return ""


def _loops_over_parameters(source: Source, node: ast.AST, name: str) -> bool:
    return any(
        isinstance(loop, ast.For)
        and any(getattr(each, "id", None) == name for each in ast.walk(loop.target))
        and "parameters" in ast.unparse(loop.iter)
        for loop in source.ancestors(node)
    )


def _is_reused(source: Source, value: ast.expr) -> bool:
    scope = source.scope(value)
    if not (isinstance(value, ast.Name) and isinstance(scope, Function)):
        return False
    uses = (n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id == value.id)
    return any(not isinstance(source.parent[use], ast.Assign) for use in uses)
