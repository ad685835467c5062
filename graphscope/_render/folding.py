"""From thousands of operations to the few boxes that a person would put on a whiteboard."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace

from graphscope._facts.graph import walk
from graphscope._render import wording
from graphscope._render.picture import Box, Picture, Sort, untangled, without_plumbing
from graphscope._report.finding import is_alarm
from graphscope._report.graph import Graph, Node, Role
from graphscope._report.names import counted, prefixes
from graphscope._report.report import Report

MAX_BOXES = 32  # leaves room for inputs and call-outs, in a picture of 40
MAX_OPERATIONS = 600  # in the full view
_COMFORTABLE = 20
_SPARSE = 5
_EXAMPLES = 3  # of the places of one finding, so that it leaves room for the others


def full(report: Report) -> Picture:
    graph = report.graph
    count = sum(node.role in (Role.OPERATION, Role.DATA) for node in graph)
    if count <= MAX_OPERATIONS:
        boxes = [Box(_plain_sort(node), node.name, nodes=[node]) for node in graph]
        return Picture(boxes, _accused(report))
    layers = OpenModules(report, _accused(report))
    layers.opened.update(graph.modules)
    picture = _group(report, layers, _by_line(graph))
    if len(picture.boxes) > MAX_OPERATIONS // 2:
        picture = focus(report)
    remark = (
        f"Folded: the full view shows up to {MAX_OPERATIONS} operations, and there are {count:,}."
    )
    return replace(picture, remark=f"{remark} {picture.remark}".rstrip())


def focus(report: Report) -> Picture:
    graph = report.graph
    layers = OpenModules(report, _accused(report))

    def folded(code: Callable[[Node], Hashable]) -> Picture:
        return without_plumbing(_group(report, layers, code), graph)

    picture = folded(_by_line(graph))
    # A model that is all one box says nothing: look inside, while there is room.
    while len(picture.boxes) < _SPARSE and (largest := _largest_module(picture, layers)):
        layers.opened.add(largest)
        picture = folded(_by_line(graph))
    if len(picture.boxes) > _COMFORTABLE:
        picture = folded(_by_side(graph))
    return _trimmed(report, picture) if len(picture.boxes) > MAX_BOXES else picture


def _accused(report: Report) -> dict[str, frozenset[int]]:
    accused: dict[str, frozenset[int]] = {}
    for number, finding in enumerate(report.findings):
        for name in finding.parameters if is_alarm(finding) else ():
            accused[name] = accused.get(name, frozenset()) | {number}
    return accused


def _plain_sort(node: Node) -> Sort:
    if node.marks:
        return Sort.MARKED
    if node.is_loss:
        return Sort.LOSS
    return Sort.LEAF if node.role in (Role.PARAMETER, Role.LEAF) else Sort.CODE


def _essential(graph: Graph) -> list[Node]:
    """The parameters, and what leads to a loss or a finding. Data and dead ends are left out."""
    losses = [node for node in graph if node.is_loss] or [node for node in graph if node.live]
    leading = set(graph.ancestors([*losses, *(node for node in graph if node.marks)]))
    return [
        node
        for node in graph
        if node.marks or node.is_loss or node.role is Role.PARAMETER
        or (node in leading and node.role is not Role.DATA)
    ]  # fmt: skip


def _group(report: Report, layers: OpenModules, code: Callable[[Node], Hashable]) -> Picture:
    """`code` says which operations outside the closed modules share a box."""
    graph, boxes = report.graph, dict[Hashable, Box]()
    nodes = dict.fromkeys(_essential(graph))
    calls = {node: layers.call_of(node) for node in nodes}
    # Two calls share a box only if the same losses send their gradients through both.
    serves: defaultdict[int | None, set[int | None]] = defaultdict(set)
    for loss in (node for node in nodes if node.is_loss):
        for node in graph.ancestors([loss], lambda node: node.live):
            serves[calls.get(node)] |= {loss.where} if node.live else set()
    for node in nodes:
        sort, call = _plain_sort(node), None
        closed = layers.closed_around(node.module) if sort in (Sort.CODE, Sort.LEAF) else None
        title, copies = layers.title(closed or node.module)
        key: Hashable = frozenset(mark.finding for mark in node.marks), node.where
        if closed:
            # A parameter goes with a call of its own module, and best with one that trains it.
            readers = (
                u for u in node.users if u in nodes and layers.closed_around(u.module) == closed
            )
            best = max(readers, key=lambda user: user.id in graph.on_gradient_path, default=node)
            number = calls[best if sort is Sort.LEAF else node]
            sort, call = Sort.MODULE, None if number is None else graph.calls[number]
            key = call and (call.where, frozenset(serves[number]))
        elif sort is Sort.LEAF:
            title, key = title + node.name.removeprefix(node.module), None
        elif sort is Sort.CODE:
            key = code(node)
        boxes.setdefault((sort, title, key), Box(sort, title, copies, call)).nodes.append(node)
    return untangled(Picture(list(boxes.values()), _accused(report)), graph, calls.get)


def _by_line(graph: Graph) -> Callable[[Node], Hashable]:
    """One box for each line; two, if a finding stands in the middle of it."""

    def on_its_line(node: Node) -> Iterable[Node]:
        return (each for each in node.inputs if wording.same_line(each.location, node.location))

    marked = (node for node in graph if node.marks)
    ahead = set(walk((each for node in marked for each in on_its_line(node)), on_its_line))
    return lambda node: node.location and (node.location.file, node.location.line, node in ahead)


def _by_side(graph: Graph) -> Callable[[Node], Hashable]:
    """One box for what a function does before a finding, and one for what it does after."""
    marked = [place for node in graph.nodes if node.marks and (place := node.location)]
    borders = {(place.file, place.line) for place in marked}

    def side(node: Node) -> Hashable:
        where = node.location
        if where is None:
            return None
        passed = sum(file == where.file and line < where.line for file, line in borders)
        return where.file, where.function, passed, (where.file, where.line) in borders

    return side


def _largest_module(picture: Picture, layers: OpenModules) -> str | None:
    for box in sorted(picture.boxes, key=lambda box: -len(box.nodes)):
        closed = layers.closed_around(box.nodes[0].module) if box.sort is Sort.MODULE else None
        is_once = sum(other.title == box.title for other in picture.boxes) == box.copies == 1
        if closed and is_once and any(node.module != closed for node in box.nodes):
            return closed
    return None


def _trimmed(report: Report, picture: Picture) -> Picture:
    """Keep the boxes nearest to the findings, and leave the others out."""
    neighbours = defaultdict(list)
    for tail, head in picture.edges(report.graph):
        neighbours[tail].append(head)
        neighbours[head].append(tail)
    marked = defaultdict(list)
    for box in picture.boxes:
        for mark in box.nodes[-1].marks:
            marked[mark.finding].append(box)
    nearest = [box for box in picture.boxes if box.sort is Sort.LOSS][-_EXAMPLES:]
    nearest += [
        box for n in range(_EXAMPLES) for boxes in marked.values() for box in boxes[n : n + 1]
    ]
    nearest += [b for b in picture.boxes if any(n in picture.accused for n in b.parameters)][:8]
    order = dict.fromkeys([*walk(nearest, neighbours.__getitem__), *picture.boxes])
    kept = set(list(order)[:MAX_BOXES])
    rest = sum(len(box.operations) for box in picture.boxes if box not in kept)
    remark = f"Left out: {counted(rest, 'more operation')}. Arrows pass over them."
    boxes = [box for box in picture.boxes if box in kept]
    return replace(picture, boxes=boxes, remark=remark, is_trimmed=True)


# Which modules the picture opens up, and which runs of layers it draws as one.

_COLLECTIONS = ("ModuleList", "ModuleDict")


def lineage(path: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`, for `a.b.c`."""
    return [*prefixes(path), path] if path else []


class OpenModules:
    """The modules as the picture sees them. It gives each node's box and title."""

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
