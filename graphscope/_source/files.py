"""Lines and syntax trees, and the way from a place to its node."""

from __future__ import annotations

import ast
import functools
import io
import linecache
import os
import re
import sys
import tokenize
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import psutil

from graphscope._facts.places import Place

Positioned: TypeAlias = ast.expr | ast.stmt
Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef

MAX_KEPT = 256  # parsed files


class Source:
    """One parsed file, with the indexes that spare a look-up a walk of its tree."""

    def __init__(self, file: str, text: str, tree: ast.Module) -> None:
        self.file = file
        self.text = text
        self.tree = tree
        self.parent: dict[ast.AST, ast.AST] = {}
        self._ending: defaultdict[tuple[int | None, int | None], list[Positioned]]
        self._ending = defaultdict(list)
        for node in ast.walk(self.tree):
            self.parent.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, Positioned):
                self._ending[node.end_lineno, node.end_col_offset].append(node)

    def node_at(self, place: Place) -> Positioned | None:
        """The innermost node that covers exactly this place."""
        ending = self._ending.get((place.end_line, place.end_column), [])
        start = (place.line, place.column)
        return next(
            (node for node in reversed(ending) if any(start == s for s in starts(node))), None
        )

    def ends_call(self, place: Place) -> bool:
        """Whether anything ends where this call did. Python also calls for `with` and `@`."""
        return place.end_column is None or (place.end_line, place.end_column) in self._ending

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parent:
            node = self.parent[node]
            yield node

    def statement(self, node: ast.AST) -> ast.stmt:
        return next(n for n in (node, *self.ancestors(node)) if isinstance(n, ast.stmt))

    def scope(self, node: ast.AST) -> ast.AST:
        """The function around a node, or else the module."""
        return next((n for n in self.ancestors(node) if isinstance(n, Function)), self.tree)

    def scope_at(self, line: int) -> ast.AST:
        return self._scopes.get(line, self.tree)

    @functools.cached_property
    def _scopes(self) -> dict[int, Function]:
        return {
            line: each
            for each in self.functions
            for line in range([*each.decorator_list, each][0].lineno, (each.end_lineno or 0) + 1)
        }

    @functools.cached_property
    def functions(self) -> list[Function]:
        return [node for node in ast.walk(self.tree) if isinstance(node, Function)]

    @functools.cached_property
    def definitions(self) -> dict[str, list[Function | ast.ClassDef]]:
        """The functions and classes, by name."""
        found = defaultdict(list)
        for node in self.parent:
            if isinstance(node, Function | ast.ClassDef):
                found[node.name].append(node)
        return dict(found)

    @functools.cached_property
    def comments(self) -> dict[int, str]:
        tokens = tokenize.generate_tokens(io.StringIO(self.text).readline)
        return {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}

    def place(self, node: Positioned) -> Place:
        owners = [n.name for n in self.ancestors(node) if isinstance(n, Function | ast.ClassDef)]
        function = ".".join(reversed(owners)) or "<module>"
        return Place(
            self.file, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset, function
        )


def starts(node: Positioned) -> Iterator[tuple[int, int]]:
    """Where bytecode may say that a node starts: a chain over several lines starts at its name."""
    yield node.lineno, node.col_offset
    named = node.func if isinstance(node, ast.Call) else node
    if isinstance(named, ast.Attribute) and named.end_lineno and named.end_col_offset:
        yield named.end_lineno, named.end_col_offset - len(named.attr)


def called_name(node: ast.AST | None) -> str:
    """`f` for `f(...)` and for `a.b.f(...)`."""
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name
    return ""


_edited: set[str] = set()


def distrust_edited(calls: Mapping[str, Collection[Place]]) -> None:
    """Withhold the files in which a call that has run is no longer where it was."""
    _edited.clear()
    changed = [file for file, places in list(calls.items()) if _has_moved(file, list(places))]
    _edited.update(changed)


def edited() -> list[str]:
    return sorted(_edited)


@functools.cache
def _process_start() -> float:
    return psutil.Process().create_time()


def _has_moved(file: str, calls: list[Place]) -> bool:
    if not os.path.isfile(file) or os.path.getmtime(file) < _process_start() - 1:
        return False
    source = read(file)
    return source is not None and not all(source.ends_call(place) for place in calls)


def line(file: str, number: int) -> str:
    return "" if file in _edited else linecache.getline(file, number).rstrip("\r\n")


@dataclass
class _Reading:
    """The lines that `linecache` last gave for a file, and what `read` made of them."""

    lines: list[str] = field(default_factory=list)
    source: Source | None = None


@functools.lru_cache(maxsize=MAX_KEPT)
def _last_reading(file: str) -> _Reading:
    return _Reading()


def read(file: str) -> Source | None:
    if file in _edited:
        return None
    lines, last = linecache.getlines(file), _last_reading(file)
    if lines is not last.lines and lines != last.lines:  # it is one list until the file changes
        text = "".join(lines)
        tree = parse(text) if text else None
        last.source = Source(file, text, tree) if tree else None
    last.lines = lines
    return last.source


def mentioning(text: str, paths: Iterable[str]) -> Iterator[Source]:
    """The files that contain this text. Parsing is slow, so the others are not parsed."""
    for file in paths:
        if any(text in line for line in linecache.getlines(file)) and (source := read(file)):
            yield source


def find(place: Place) -> tuple[Source, Positioned] | None:
    source = read(place.file)
    node = source.node_at(place) if source else None
    return (source, node) if source and node else None


def parse(text: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave these once already
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return None


def cell_name(file: str) -> str | None:
    """`Cell In[3]`, if the file is a cell of the running IPython."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    if shell is None:
        return None
    if hasattr(shell.compile, "format_code_name"):
        return " ".join(shell.compile.format_code_name(file) or ()) or None
    # Colab's IPython 7 keeps a cell's lines. Its number is in its name, unless a kernel named it.
    if file not in getattr(linecache, "_ipython_cache", ()):
        return None
    if named := re.match(r"<ipython-input-(\d+)-", file):
        return f"Cell In[{named[1]}]"
    text, history = "".join(linecache.getlines(file)).strip(), shell.history_manager
    inputs = zip(history.input_hist_raw, history.input_hist_parsed, strict=False)
    for number, (raw, parsed) in reversed(list(enumerate(inputs))):
        is_magic = raw.startswith("%%") and text.endswith(raw.partition("\n")[2].strip() or raw)
        if is_magic or parsed.strip() == text:
            return f"Cell In[{number}]"
    return "Cell"
