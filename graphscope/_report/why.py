"""How the gradient reached something, or where it stopped."""

from __future__ import annotations

import difflib
import html
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from graphscope._report import spellings
from graphscope._report.familiar import group, variable
from graphscope._report.finding import Finding, Location
from graphscope._report.graph import Graph, Node, Role
from graphscope._report.names import counted, printable
from graphscope._report.report import Report, Verdict

_MAX_STOPS = 5
_SUMS = ("add", "sub", "rsub", "stack")
_MAX_CONSTANTS = 3


@dataclass(frozen=True)
class Explanation:
    """What `why` answers. It prints, and displays in a notebook."""

    reached: bool
    sentences: tuple[str, ...]

    def __repr__(self) -> str:
        return printable("\n".join(self.sentences))

    def _repr_html_(self) -> str:
        paragraphs = "".join(f"<p>{html.escape(printable(each))}</p>" for each in self.sentences)
        return re.sub(r"`([^`<]+)`", r"<code>\1</code>", paragraphs)


def of_name(report: Report, name: str) -> Explanation:
    if matches := spellings.parameters(report, name):
        return _of_parameters(report, matches, f"`{name}`")
    told = tuple(_told(f) for f in report.findings if spellings.is_used_by(f, name))
    modules = {each.removeprefix(variable(report)) for each in spellings.of(name)} - {""}
    nodes = report.graph.nodes
    for node in reversed(nodes):
        names = [node.name] if node.role is Role.LEAF else []
        is_value = name in names + (node.variable.split(", ") if node.variable else [])
        if is_value or (node.role is Role.OPERATION and node.module in modules):
            answer = _of_node(report, node, None, f"`{name}`" + "'s output" * (not is_value))
            return Explanation(answer.reached, answer.sentences + told)
    if told:
        return Explanation(False, (f"`{name}` is known only from what was found:", *told))
    known = [*(row.name for row in report.parameters), *report.aliases]
    close = difflib.get_close_matches(name, [*known, *(n.variable for n in nodes if n.variable)])
    hint = f" Did you mean {' or '.join(map(repr, dict.fromkeys(close)))}?" if close else ""
    raise ValueError(
        f"No parameter, module or variable on the way to a loss is called {name!r}.{hint}"
    )


def _told(finding: Finding) -> str:
    return f"{finding}. Fix: {finding.fix}."


def _title(report: Report, names: Collection[str]) -> str:
    """`policy` for the whole of a module, as its user would say."""
    if len(set(names)) == len(report.parameters) > 1 and variable(report):
        return f"`{variable(report).removesuffix('.')}`"
    return f"`{group(report, names).removesuffix('.*')}`"


def of_leaves(report: Report, ids: Collection[int]) -> Explanation:
    nodes = [node for node in report.graph.nodes if node.id in ids]
    names = [node.name for node in nodes if node.role is Role.PARAMETER]
    if names:
        return _of_parameters(report, names, _title(report, names))
    return _of_node(report, nodes[0], None) if nodes else of_stranger()


def of_stranger() -> Explanation:
    text = "This is not on the traced graph: it is plain data, or was made outside the block."
    return Explanation(False, (text,))


def of_value(
    report: Report, op: int, name: str, where: Location | None, retained: float | None
) -> Explanation:
    """The graph holds one step, so a later step's value is known by its line."""
    graph = report.graph
    alike = [n for n in graph.nodes if n.name == name and where and graph.location(n) == where]
    node = next((n for n in graph.nodes if n.id == op), alike[-1] if alike else None)
    if node is None:
        made = f", made at {where}," if where else ""
        return Explanation(False, (f"This value{made} is not on the way to any loss.",))
    return _of_node(report, node, retained)


def _of_parameters(report: Report, names: list[str], title: str) -> Explanation:
    wanted = set(names)
    rows = [row for row in report.parameters if row.name in wanted]
    fed = [row for row in rows if row.reason is None]
    graph, sentences = report.graph, []
    if fed:
        fed_names = {row.name for row in fed}
        who = title if len(fed) == len(rows) else f"`{group(report, [row.name for row in fed])}`"
        starts = [n for n in graph.nodes if n.role is Role.PARAMETER and n.name in fed_names]
        steps = f"{max(row.steps for row in fed)} of {counted(report.steps, report.unit)}"
        norm = math.hypot(*(row.norm or 0 for row in fed))
        size = f"; its last norm was {norm:.3g}" if any(r.norm is not None for r in fed) else ""
        sentences.append(f"The gradient reaches {who}{_route(graph, starts)}, in {steps}{size}.")
    by_reason = defaultdict(list)
    for row in rows:
        if row.reason is not None:
            by_reason[row.reason].append(row.name)
    for reason, starved in by_reason.items():
        who = title if len(starved) == len(rows) else f"`{group(report, starved)}`"
        sentences.append(f"No gradient reaches {who}: {reason}.")
    about = [f for f in report.findings if not wanted.isdisjoint(f.parameters)]
    sentences += map(_told, about)
    if fed and not report.alarms:
        sentences += _constants(report)
    return Explanation(len(fed) == len(rows), tuple(sentences))


def _of_node(report: Report, node: Node, retained: float | None, name: str = "") -> Explanation:
    graph = report.graph
    name = name or f"`{node.variable or node.name}`"
    if node.id in graph.on_gradient_path:
        route = _route(graph, [node])
        sentences = [
            f"{name} is the loss." if node.is_loss else f"The gradient reaches {name}{route}."
        ]
        if retained is not None:
            sentences.append(f"It retains its gradient, whose norm is {retained:.3g}.")
        elif node.role is Role.OPERATION:
            sentences.append(
                "It is not a leaf, so its `.grad` is None unless `.retain_grad()` is called first."
            )
        return Explanation(True, tuple(sentences))
    if not node.live:
        return Explanation(False, (f"{name} is a constant{_origin(graph, node)}.",))
    beyond = _reachable(graph, node)
    cut = next((n for n in graph.nodes if n.cut and n.id in beyond), None)
    stop = (
        f"it stops at `{cut.cut}`, {graph.location(cut)}" if cut else "it does not lead to the loss"
    )
    return Explanation(False, (f"No gradient reaches {name}: {stop}.",))


def _reachable(graph: Graph, start: Node) -> set[int]:
    found = {start.id}
    for node in graph.nodes:
        if not found.isdisjoint(node.parents):
            found.add(node.id)
    return found


def _route(graph: Graph, starts: list[Node]) -> str:
    """The named values on the shortest way from the loss to any of these nodes."""
    previous: dict[int, Node | None] = {node.id: None for node in graph.nodes if node.is_loss}
    todo, goals = [graph.by_id[each] for each in previous], {node.id for node in starts}
    for node in todo:
        if node.id in goals:
            stops: list[str] = []
            step = previous[node.id]
            while step is not None:
                if step.variable:
                    stops.insert(0, f"`{step.variable}` ({graph.location(step)})")
                step = previous[step.id]
            stops = list(dict.fromkeys(stops))
            shown = stops if len(stops) <= _MAX_STOPS else [*stops[:2], "...", *stops[-2:]]
            return f" through {', '.join(shown)}" if shown else ""
        for parent in node.parents:
            if parent not in previous and parent in graph.on_gradient_path:
                previous[parent] = node
                todo.append(graph.by_id[parent])
    return ""


def _constants(report: Report) -> Iterator[str]:
    """The values that enter the loss from behind a cut."""
    graph = report.graph
    path = graph.on_gradient_path
    entering = (graph.by_id[p] for node in graph.nodes if node.id in path for p in node.parents)
    constants = {
        n.variable or n.where: n for n in entering if not n.live and n.role is Role.OPERATION
    }
    for node in list(constants.values())[-_MAX_CONSTANTS:]:
        name = f"`{node.variable}`" if node.variable else f"A value at {graph.location(node)}"
        constant = f"{name} is a constant{_origin(graph, node)}"
        if _is_harmless(report, node):
            yield f"{constant}, and that is fine. Each parameter behind it has another path."
        else:
            yield f"{constant}: no gradient flows through it."


def _is_harmless(report: Report, constant: Node) -> bool:
    """Nothing is odd or unseen, it is no addend, and each parameter behind it gets a gradient."""
    graph = report.graph
    if report.verdict is not Verdict.CLEAN or report.findings or report.gaps or graph.truncated:
        return False
    if any(n.name.rstrip("_") in _SUMS for n in graph.nodes if constant.id in n.parents):
        return False  # it may be a term of the loss, which then trains nothing
    fed = {row.name for row in report.parameters if row.norm}
    return all(n.name in fed for n in _behind(graph, constant) if n.role is not Role.OPERATION)


def _behind(graph: Graph, node: Node) -> Iterator[Node]:
    """The node and all that it was computed from, nearest first."""
    todo, seen = [node], {node.id}
    for each in todo:
        yield each
        todo += [graph.by_id[parent] for parent in each.parents if parent not in seen]
        seen.update(each.parents)


def _origin(graph: Graph, node: Node) -> str:
    cut = next((each for each in _behind(graph, node) if each.cut), None)
    return f" (since `{cut.cut}` at {graph.location(cut)})" if cut else ""
