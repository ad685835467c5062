"""An edit to a stretch of source, and applying edits so that nothing else changes."""

from __future__ import annotations

import ast
import difflib
import io
import itertools
import re
import tokenize
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from graphscope._source.files import Positioned, Source

_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")  # as Python counts lines: not at form feeds
_TIGHT = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant, ast.List, ast.ListComp)


class Edit(NamedTuple):
    """Lines count from 1, and columns are UTF-8 bytes, as in `ast`."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int
    text: str


Patch: TypeAlias = list[Edit]  # edits that only make sense together


def lines_of(text: str) -> list[str]:
    return _LINE.findall(text)


def apply(text: str, edits: Iterable[Edit]) -> str:
    lines = [*lines_of(text), ""]
    starts = [0, *itertools.accumulate(map(len, lines))]

    def offset(line: int, column: int) -> int:
        return starts[line - 1] + len(lines[line - 1].encode()[:column].decode())

    for edit in sorted(edits, reverse=True):
        near = (lines[min(edit.line, len(lines) - 1) - 1], lines[0], "\n")
        ending = next(found[0] for line in near if (found := re.search(r"\r\n|\r|\n", line)))
        start, end = offset(edit.line, edit.column), offset(edit.end_line, edit.end_column)
        text = text[:start] + edit.text.replace("\n", ending) + text[end:]
    return text


def changed_lines(before: str, after: str, file: str, blamed: int | None) -> str:
    """A short diff, without the indentation that its lines share.

    A change of the blamed line speaks for itself. Any other says where it is, and one that only
    inserts shows its neighbours too. Such lines start with a space.
    """
    old, new = lines_of(before), lines_of(after)
    shown = []
    for tag, start, end, first, last in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag == "equal":
            continue
        rows = [
            *(("-", line) for line in old[start:end]),
            *(("+", line) for line in new[first:last]),
        ]
        if tag == "insert":
            above, below = old[max(start - 1, 0) : start], old[start : start + 1]
            rows = [*((" ", line) for line in above), *rows, *((" ", line) for line in below)]
        if blamed is None or not start < blamed <= end:
            shown.append(f" {file}:{start + 1}")
        rows = [(sign, line.rstrip()) for sign, line in rows if line.strip()]
        indent = min((len(line) - len(line.lstrip()) for _, line in rows), default=0)
        shown += [sign + line[indent:] for sign, line in rows]
    return "\n".join(shown)


def comments(text: str) -> Counter[str]:
    tokens = tokenize.generate_tokens(io.StringIO(text, newline=None).readline)
    return Counter(token.string for token in tokens if token.type == tokenize.COMMENT)


class Editor:
    """Makes edits from the nodes of one file."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._lines = lines_of(source.text)

    def text(self, node: ast.AST) -> str:
        return ast.get_source_segment(self.source.text, node) or ""

    def operand(self, node: ast.AST) -> str:
        """The node's text, fit to stand before a dot or beside an operator."""
        return self.text(node) if isinstance(node, _TIGHT) else f"({self.text(node)})"

    def replace(self, node: Positioned, text: str) -> Edit:
        return Edit(self.source.file, *_start(node), *_end(node), text)

    def in_place_of(self, node: ast.expr, inner: ast.expr) -> Edit:
        """Replace an expression by one of its parts, and drop the `x = x` that may be left."""
        parent = self.source.parent[node]
        if isinstance(parent, ast.Assign) and list(map(self.text, parent.targets)) == [
            self.text(inner)
        ]:
            return self.remove(parent)
        free = isinstance(parent, ast.stmt | ast.Call | ast.keyword | ast.List | ast.Tuple)
        one_line = inner.lineno == inner.end_lineno
        return self.replace(node, self.text(inner) if free and one_line else self.operand(inner))

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        parent = self.source.parent[statement]
        blocks = (getattr(parent, part, []) for part in ("body", "orelse", "finalbody"))
        return next(block for block in blocks if statement in block)

    def remove(self, statement: ast.stmt) -> Edit:
        """Delete a statement, and an `if` that held nothing else. Only a bare block gets `pass`."""
        block, parent = self.block_of(statement), self.source.parent[statement]
        if len(block) == 1:
            if isinstance(parent, ast.If) and self._can_go_whole(parent):
                return self.remove(parent)
            return self.replace(statement, "pass")
        file, start, end = self.source.file, _start(statement), _end(statement)
        index, rest = block.index(statement), self._rest_of_line(statement)
        if block[index + 1 :] and block[index + 1].lineno == end[0]:  # `this; next`
            return Edit(file, *start, *_start(block[index + 1]), "")
        if not self._starts_line(statement):  # `previous; this`
            return Edit(file, *_end(block[index - 1]), *end, "")
        if "#" not in rest:
            return Edit(file, statement.lineno, 0, end[0] + 1, 0, "")
        return Edit(file, *start, end[0], self._lines[end[0] - 1].encode().index(b"#", end[1]), "")

    def _can_go_whole(self, branch: ast.If) -> bool:
        acts = any(isinstance(n, ast.Call | ast.NamedExpr) for n in ast.walk(branch.test))
        return not (acts or branch.orelse or "#" in self.text(branch))

    def drop_link(self, link: ast.expr) -> Edit:
        """Take `.detach()` or `.data` out of a chain, and leave the comments around it."""
        named = link.func if isinstance(link, ast.Call) else link
        assert isinstance(named, ast.Attribute)
        line, column = _end(named)
        start = self._lines[line - 1].encode().rfind(b".", 0, column)
        whole_line = self._lines[line - 1].encode()[: max(start, 0)].isspace()
        if whole_line and not self._rest_of_line(link):
            return Edit(self.source.file, line, 0, _end(link)[0] + 1, 0, "")
        return Edit(self.source.file, line, max(start, 0), *_end(link), "")

    def insert_before(self, statement: ast.stmt, text: str) -> Edit:
        joint = f"\n{self._indent(statement)}" if self._starts_line(statement) else "; "
        return Edit(self.source.file, *_start(statement), *_start(statement), text + joint)

    def insert_after(self, statement: ast.stmt, text: str) -> Edit:
        line, column = _end(statement)
        if not self._starts_line(statement) or self._rest_of_line(statement).startswith(";"):
            return Edit(self.source.file, line, column, line, column, f"; {text}")
        column = len(self._lines[line - 1].rstrip("\r\n").encode())  # after any comment
        return Edit(
            self.source.file, line, column, line, column, f"\n{self._indent(statement)}{text}"
        )

    def _indent(self, statement: ast.stmt) -> str:
        return self._lines[statement.lineno - 1].encode()[: statement.col_offset].decode()

    def _starts_line(self, statement: ast.stmt) -> bool:
        return not self._indent(statement).strip()

    def _rest_of_line(self, node: Positioned) -> str:
        line, column = _end(node)
        return self._lines[line - 1].encode()[column:].decode().strip()

    def imported(self, module: str) -> str | None:
        """The name under which this file can reach `torch` or `torch.nn`."""
        through_torch = None
        for node in ast.walk(self.source.tree):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                origin = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                if origin + alias.name == module:
                    return alias.asname or alias.name
                if alias.name.partition(".")[0] == "torch" and not origin and not alias.asname:
                    through_torch = module
        return through_torch


def _start(node: Positioned) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _end(node: Positioned) -> tuple[int, int]:
    return node.end_lineno or node.lineno, node.end_col_offset or 0
