"""Which modules the picture opens up, and which runs of layers it draws as one."""

from __future__ import annotations

import itertools
from collections import defaultdict

from graphscope._report.graph import Node, Role
from graphscope._report.names import prefixes
from graphscope._report.report import Report

_COLLECTIONS = ("ModuleList", "ModuleDict")


def lineage(path: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    return [*prefixes(path), path] if path else []


class Layers:
    """The modules as the picture sees them. `folding` asks it for each node's box and title."""

    def __init__(self, report: Report, accused: dict[str, frozenset[int]]) -> None:
        """`accused` gives, for each parameter, the findings that name it."""
        self._graph, self._kinds = report.graph, report.graph.modules
        self.opened: set[str] = set()
        # All that could make two layers look different, by the path inside them.
        self._traits: defaultdict[str, set[tuple[str, object]]] = defaultdict(set)
        reached = {row.name: (row.reason is None, row.step) for row in report.parameters}
        for call in report.graph.calls:
            self._traits[call.module].add(("", call.where))
        verdicts: defaultdict[str, set[object]] = defaultdict(set)
        for node in report.graph.nodes:
            if node.marks:
                self.opened.update(lineage(node.module))
                self._note(node.module, node.module, node.marks)
            elif node.role is Role.PARAMETER:
                self._note(node.module, node.name, (accused.get(node.name), reached.get(node.name)))
                for path in lineage(node.module):
                    verdicts[path].add(node.name in accused)
        self.opened.update(path for path, kinds in verdicts.items() if len(kinds) > 1)
        self._runs = self._find_runs()

    def _note(self, module: str, name: str, trait: object) -> None:
        for path in lineage(module):
            self._traits[path].add((name.removeprefix(path), trait))

    def _find_runs(self) -> dict[str, tuple[int, int]]:
        siblings = defaultdict(list)
        for path in self._kinds:
            parent, _, last = path.rpartition(".")
            if last.isascii() and last.isdigit() and len(last) < 10:
                siblings[parent].append((int(last), path))
        runs: dict[str, tuple[int, int]] = {}
        for members in siblings.values():
            for _, group in itertools.groupby(enumerate(sorted(members)), self._likeness):
                run = [member for _, member in group]
                if len(run) > 1:
                    runs |= {path: (run[0][0], run[-1][0]) for _, path in run}
        return runs

    def _likeness(self, entry: tuple[int, tuple[int, str]]) -> object:
        position, (index, path) = entry
        return index - position, self._kinds[path], self._traits[path]

    def closed_around(self, module: str) -> str | None:
        """The outermost module around this one that is drawn as a single box."""
        closed = (path for path in lineage(module) if path not in self.opened)
        return next(
            (p for p in closed if self._kinds.get(p, "ModuleList") not in _COLLECTIONS), None
        )

    def call_of(self, node: Node) -> int | None:
        """The call of the module that is closed around this node."""
        closed, calls = self.closed_around(node.module), self._graph.calls
        return next(
            (n for n in self._graph.enclosing_calls(node) if calls[n].module == closed), None
        )

    def title(self, module: str) -> tuple[str, int]:
        """`layers.0-19.attn`, and the 20 modules that it stands for."""
        parts, copies = [], 1
        for path in lineage(module):
            if run := self._runs.get(path):
                copies *= run[1] - run[0] + 1
            parts.append(f"{run[0]}-{run[1]}" if run else path.rpartition(".")[2])
        return ".".join(parts), copies
