"""A step's graph as a tree of module calls, from which both the SVG and the page are folded.

An item of the tree is a node (`n12`), a call (`c3`), or the parameters of a module that the step
did not use (`i40`).
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable

from graphscope._facts import operations
from graphscope._report import outputs
from graphscope._report.finding import is_alarm
from graphscope._report.graph import Node, Role
from graphscope._report.names import prefixes
from graphscope._report.report import Report

TOP = "top"  # the whole step
_DIGITS = re.compile(r"\d+")


def item_of(node: Node) -> str:
    return f"n{node.id}"


def is_held(node: Node) -> bool:
    """A parameter or a buffer is no input of its module, so it is drawn beside what reads it.

    Data that was made unseen counts as an input if it has a variable, or a layer takes it first.
    """
    if node.role is Role.DATA and node.module and node.call is None:
        return True
    if node.role is Role.DATA and not (node.location or node.parents or node.call is not None):
        takers = (user for user in node.users if user.parents[0] == node.id)
        is_input = (node.variable or "").isidentifier() or any(u.role != Role.DATA for u in takers)
        return not is_input
    return node.role is Role.PARAMETER


class CallTree:
    """Says what is inside what, and which items look alike."""

    def __init__(self, report: Report, shown: Iterable[Node]) -> None:
        self.report, self.graph = report, report.graph
        self.shown = dict.fromkeys(shown)
        self.held = {node for node in self.shown if is_held(node)}
        self.calls = {f"c{number}": call for number, call in enumerate(self.graph.calls)}
        self.parent = {
            item: TOP if call.parent is None else f"c{call.parent}"
            for item, call in self.calls.items()
        }
        self.unused: dict[str, str] = {}  # the module that each such item stands for
        self.nodes: defaultdict[str, list[Node]] = defaultdict(list)  # of each item, at any depth
        self.accused: dict[str, frozenset[int]] = {}  # the findings that name each parameter
        for number, finding in enumerate(report.findings):
            for name in finding.parameters if is_alarm(finding) else ():
                self.accused[name] = self.accused.get(name, frozenset()) | {number}
        self._trails: dict[str, list[str]] = {TOP: [TOP]}
        self._rows = {row.name: row for row in report.parameters}
        self._outliers = outputs.outlying_nodes(self.graph)
        self._place_operations()
        self._place_held()

    def trail(self, item: str) -> list[str]:
        """From the top down to the item itself."""
        if item not in self._trails:
            self._trails[item] = [*self.trail(self.parent[item]), item]
        return self._trails[item]

    def users(self, node: Node) -> list[Node]:
        return [user for user in self.graph.users(node) if user in self.shown]

    def module(self, item: str) -> str | None:
        """The path of the module that an item stands for, unless the item is a node."""
        return self.calls[item].module if item in self.calls else self.unused.get(item)

    def output(self, item: str) -> Node:
        """The node that an item is, or that it returned."""
        return self.graph.outputs[int(item[1:])] if item in self.calls else self.nodes[item][-1]

    def _add(self, node: Node, parent: str) -> None:
        self.parent[item_of(node)] = parent
        for item in self.trail(item_of(node)):
            self.nodes[item].append(node)

    def _place_operations(self) -> None:
        """A custom Function's node has no call. It is in each call that was under way around it."""
        homeless: list[Node] = []
        earlier = [TOP]
        for node in self.shown:
            if node in self.held:
                continue
            if node.call is None:
                homeless.append(node)
                continue
            later = self.trail(f"c{node.call}")
            around = [a for a, b in zip(earlier, later, strict=False) if a == b][-1]
            for each in homeless:
                self._add(each, around if each.role is Role.OPERATION else TOP)
            self._add(node, later[-1])
            homeless, earlier = [], later
        for each in homeless:
            self._add(each, TOP)

    def _place_held(self) -> None:
        """A parameter that no operation read goes into the innermost module that did run."""
        ran = {call.module: item for item, call in self.calls.items() if item in self.nodes}
        items: dict[str, str] = {}
        for node in filter(self.held.__contains__, self.shown):
            if readers := [user for user in self.users(node) if user not in self.held]:
                self.parent[item_of(node)] = self.parent[item_of(readers[0])]
                self.nodes[item_of(node)].append(node)
                continue
            paths = ["", *prefixes(node.name)]
            inside = max((at + 1 for at, path in enumerate(paths) if path in ran), default=0)
            host = ran[paths[inside - 1]] if inside else TOP
            if modules := paths[max(inside, 1) :]:
                # A ModuleList never runs itself, so its unused members are named one by one.
                is_list = any(path.startswith(f"{modules[0]}.") for path in ran)
                module = modules[min(int(is_list), len(modules) - 1)]
                item = items.setdefault(module, f"i{node.id}")
                self.unused[item], self.parent[item], host = module, host, item
            self._add(node, host)

    def parameters(self, nodes: Iterable[Node]) -> list[Node]:
        """Those among these nodes, and those that these nodes read."""
        near = (each for node in nodes for each in (node, *node.inputs))
        return list(dict.fromkeys(each for each in near if each.role is Role.PARAMETER))

    def site(self, item: str, nodes: Collection[Node]) -> Hashable:
        """What the turns of one loop have in common, even if their shapes differ."""
        marks = frozenset(mark for node in nodes for mark in node.marks)
        if call := self.calls.get(item):
            return call.where, call.module, marks
        last = self.nodes[item][-1]
        return last.where, last.module, last.name, marks

    def likeness(self, item: str, nodes: Collection[Node]) -> Hashable:
        """Equal for items that may share a box. A fault or an odd value sets an item apart."""
        call, module = self.calls.get(item), self.module(item)
        kind = None if module is None else (_DIGITS.sub("", module), self.graph.modules.get(module))
        flows = any(node.id in self.graph.on_gradient_path for node in nodes)
        if call:  # a first turn may reshape plain data, where the others reshape their state
            nodes = [n for n in nodes if n.name not in operations.SAME_NUMBERS or n.cut or n.marks]
        output = self.output(item)
        result = output.shape, None if call else output.variable  # `q, k, v` are no run
        return call and call.where, kind, flows, result, tuple(map(self._traits.__getitem__, nodes))

    @functools.cached_property
    def _traits(self) -> dict[Node, int]:
        """A number for all that could make two nodes look different."""
        numbers: dict[Hashable, int] = {}
        traits: dict[Node, int] = {}
        for node in self.graph:
            row = self._rows.get(node.name) if node.role is Role.PARAMETER else None
            read = (traits.get(each) for each in node.inputs if each.role is Role.PARAMETER)
            what = _DIGITS.sub("", node.name) if node.where is None else node.name, node.where
            how = node.shape, node.cut, node.is_loss
            odd = node.marks, node.agrees, node.id in self._outliers
            state = row and (row.state, row.step, self.accused.get(row.name))
            traits[node] = numbers.setdefault((what, how, odd, state, *read), len(numbers))
        return traits
