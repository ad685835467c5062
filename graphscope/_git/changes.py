"""What has changed in the files that two runs used.

Python files are compared statement by statement, so that a comment or another layout is no change,
and a changed argument counts as run whichever line of its call Python reports.
"""

from __future__ import annotations

import ast
import copy
import difflib
import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from graphscope._git.revision import Revision
from graphscope._launch.usage import COMPILED, Usage
from graphscope._report.finding import NOT_CODE, Location

_MAX_BYTES = 2**18  # a larger file is data, and is named without a line
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Statement:
    """A statement without the block under it, or a line of a file that is not Python."""

    key: str  # equal for statements that do the same
    lines: range = field(compare=False)
    runs_with: range = field(compare=False)  # it had an effect if one of these lines ran
    scope: str = field(default=NOT_CODE, compare=False)  # such as "Block.forward"
    is_inert: bool = field(default=False, compare=False)  # such as an import, or a `print`


@dataclass(frozen=True)
class Change:
    """A statement that one of the runs executed, or a line that it read, and the other lacks."""

    location: Location  # with a revision, if the statement has been removed
    statement: Statement
    is_certain: bool  # otherwise it ran only if torch.compile compiled it
    before: Location | None = None  # the statement that it replaced

    def covers(self, place: Location | None) -> bool:
        ours = self.location
        return (
            place is not None
            and (Path(place.file).resolve(), place.revision) == (Path(ours.file), ours.revision)
            and place.line in self.statement.lines
        )


def changes_used(revision: Revision, old_usage: Usage, new_usage: Usage) -> list[Change]:
    changes: list[Change] = []
    for path, old in revision.changed.items():
        ran_before, ran_now = old_usage.get(str(path)), new_usage.get(str(path))
        if ran_before is not None or ran_now is not None:
            is_code = bool(ran_before or ran_now)
            before = _Version(path, old, is_code, ran_before, revision.name)
            changes += _changes(before, _Version(path, path, is_code, ran_now, ""))
    return changes


class _Version:
    """One file as one of the runs had it."""

    def __init__(
        self, path: Path, content: Path | None, is_code: bool, ran: set[int] | None, revision: str
    ) -> None:
        self.path, self.revision = path, revision
        self._is_code, self._ran = is_code, ran
        self.lines: list[str] = []
        self.statements: list[Statement] = []
        if content is None or not content.is_file():
            return
        try:
            if not is_code and content.stat().st_size > _MAX_BYTES:
                raise ValueError("it is data")
            text = importlib.util.decode_source(content.read_bytes())
            self.statements = list(_statements(ast.parse(text), "") if is_code else _lines(text))
            self.lines = text.split("\n")
        except (ValueError, SyntaxError):  # so the whole file is one statement
            self.statements, self.lines = [Statement(revision, range(1, 2), range(1, 2))], [""]

    def used(self, statement: Statement) -> bool:
        may_be_compiled = COMPILED in (self._ran or ()) and statement.scope != "<module>"
        return may_be_compiled or self.surely_used(statement)

    def surely_used(self, statement: Statement) -> bool:
        if self._ran is None:
            return False
        return not self._is_code or not self._ran.isdisjoint(statement.runs_with)

    def locate(self, statement: Statement, other: _Version) -> Location:
        """Of its lines, the first that the other version does not have."""
        known = {line.strip() for line in other.lines}
        new = (n for n in statement.lines if self.lines[n - 1].strip() not in known)
        number = next(new, statement.lines[0])
        source = self.lines[number - 1]
        return Location(
            str(self.path),
            number,
            column=len(source) - len(source.lstrip()),
            function=statement.scope,
            source=source,
            end_column=len(source.rstrip()),
            revision=self.revision,
        )


def _changes(old: _Version, new: _Version) -> Iterator[Change]:
    matcher = difflib.SequenceMatcher(None, old.statements, new.statements, autojunk=False)
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if tag == "equal":
            continue
        removed = list(filter(old.used, old.statements[start:end]))
        for statement in filter(new.used, new.statements[new_start:new_end]):
            replaced = _most_alike(statement, removed)
            if replaced:
                removed.remove(replaced)
            before = old.locate(replaced, new) if replaced else None
            yield Change(new.locate(statement, old), statement, new.surely_used(statement), before)
        for statement in removed:
            yield Change(old.locate(statement, new), statement, old.surely_used(statement))


def _most_alike(statement: Statement, candidates: Sequence[Statement]) -> Statement | None:
    if len(candidates) == 1:
        return candidates[0]
    by_key = {each.key: each for each in candidates}
    return next((by_key[key] for key in difflib.get_close_matches(statement.key, by_key, 1)), None)


def _lines(text: str) -> Iterator[Statement]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            here = range(number, number + 1)
            yield Statement(line.rstrip().rstrip(","), here, here)


def _statements(parent: ast.AST, scope: str, path: str = "") -> Iterator[Statement]:
    """`path` names the blocks around them, because a statement changes by moving into an `if`."""
    for block in _BLOCKS:
        for node in getattr(parent, block, ()):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                continue  # a docstring
            head = copy.copy(node)
            vars(head).update({name: [] for name in _BLOCKS if hasattr(node, name)})
            parts = [part for part in ast.walk(head) if hasattr(part, "lineno")]
            first = min(vars(part)["lineno"] for part in parts)
            last = max(vars(part)["lineno" if part is head else "end_lineno"] for part in parts)
            lines = runs_with = range(first, last + 1)
            inner = scope
            if isinstance(node, (*_DEFINITIONS, ast.ClassDef)):
                inner = f"{scope}.{node.name}".lstrip(".")
            if isinstance(node, _DEFINITIONS):  # its defaults matter only if it is called
                runs_with = range(node.body[0].lineno, (node.end_lineno or last) + 1)
            key = f"{path}{block[0]} {ast.unparse(head)}"
            yield Statement(key, lines, runs_with, inner or "<module>", _is_inert(node))
            yield from _statements(node, inner, path + block[0])


def _is_inert(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return ast.unparse(node.value.func) == "print"
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0]) in ("__version__", "__all__")
    return isinstance(node, ast.Import | ast.ImportFrom | ast.Assert)
