"""How the gradient reached something, or where it stopped."""

from __future__ import annotations

import html
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from graphscope._facts import operations
from graphscope._report.finding import Finding, Location
from graphscope._report.graph import Graph, Node, Role
from graphscope._report.names import counted, did_you_mean, matching, printable, spellings
from graphscope._report.report import Report, Verdict, familiar, group, variable

_MAX_STOPS = 5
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
    parameters = {row.name: row.name for row in report.parameters} | report.aliases
    if matches := matching(name, parameters):
        return _of_parameters(report, matches, f"`{name}`")
    told = tuple(_told(f) for f in report.findings if _mentions(f, name))
    if node := _node_called(report, name):
        is_value = node.role is Role.LEAF or name in (node.variable or "").split(", ")
        answer = _of_node(report, node, None, f"`{name}`" + "'s output" * (not is_value))
        return Explanation(answer.reached, answer.sentences + told)
    # `actor`, for `agent.actor`
    modules = [*report.graph.modules, *(row.name for row in report.parameters)]
    longer = [each for each in modules if each.endswith(f".{name.removeprefix('self.')}")]
    if len(longer) == 1:
        return of_name(report, longer[0])
    if told:
        return Explanation(False, (f"`{name}` is known only from what was found:", *told))
    known = [*modules, *report.aliases, *(n.variable for n in report.graph if n.variable)]
    hint = did_you_mean(name.removeprefix("self."), known)
    raise ValueError(f"No parameter, module or variable of the trace is called {name!r}.{hint}")


def _node_called(report: Report, name: str) -> Node | None:
    """Of the outputs of a module that is called several times, one that gets a gradient."""
    graph = report.graph
    try:
        last = graph[name]
    except KeyError:
        return None
    if name in (last.variable or "").split(", "):
        return last
    paths = {each.removeprefix(variable(report)) for each in spellings(name)}
    outputs = (node for call, node in graph.outputs.items() if graph.calls[call].module in paths)
    return next((node for node in outputs if node.id in graph.on_gradient_path), last)


def _mentions(finding: Finding, name: str) -> bool:
    places = filter(None, (finding.location, *finding.spans))
    texts = (finding.message, finding.fix, *(place.label for place in places))
    return name in finding.parameters or any(f"`{name}`" in text for text in texts)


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
    return _of_node(report, nodes[0], None) if nodes else of_unknown_tensor()


def of_operations(report: Report, ids: Collection[int]) -> Explanation:
    """For a module with no parameters, which is known by what ran in it."""
    graph = report.graph
    nodes = [node for node in reversed(graph) if node.id in ids]
    if not nodes:
        return Explanation(False, ("This module did not run in the step that was kept.",))
    node = max(nodes, key=lambda node: node.id in graph.on_gradient_path)
    return _of_node(report, node, None, f"`{familiar(report, node.module) or node.name}`'s output")


def of_unknown_tensor() -> Explanation:
    text = "This is not on the traced graph: it is plain data, or was made outside the block."
    return Explanation(False, (text,))


def of_value(
    report: Report, op: int, name: str, where: Location | None, retained: float | None
) -> Explanation:
    """The graph holds one step, so a later step's value is known by its line."""
    graph = report.graph
    alike = [n for n in graph.nodes if n.name == name and where and n.location == where]
    node = next((n for n in graph.nodes if n.id == op), alike[-1] if alike else None)
    if node is None:
        made = f", made at {where}," if where else ""
        return Explanation(False, (f"This value{made} is not on the way to any loss.",))
    return _of_node(report, node, retained)


def _of_parameters(report: Report, names: list[str], title: str) -> Explanation:
    wanted = set(names)
    rows = [row for row in report.parameters if row.name in wanted]
    reached = [row for row in rows if row.reason is None]
    graph, sentences = report.graph, []
    if reached:
        reached_names = {row.name for row in reached}
        who = (
            title
            if len(reached) == len(rows)
            else f"`{group(report, [row.name for row in reached])}`"
        )
        starts = [n for n in graph.nodes if n.role is Role.PARAMETER and n.name in reached_names]
        last = max(row.step or 0 for row in reached)
        steps = f"{max(row.steps for row in reached)} of {counted(report.steps, report.unit)}"
        norm = math.hypot(*(row.norm or 0 for row in reached))
        size = f"; its last norm was {norm:.3g}" if any(r.norm is not None for r in reached) else ""
        size += f", at step {last:,}" * bool(size and 0 < last < report.steps)
        sentences.append(f"The gradient reaches {who}{_route(graph, starts)}, in {steps}{size}.")
    by_reason = defaultdict(list)
    for row in rows:
        if row.reason is not None:
            by_reason[row.reason].append(row.name)
    for reason, missing in by_reason.items():
        who = title if len(missing) == len(rows) else f"`{group(report, missing)}`"
        sentences.append(f"No gradient reaches {who}: {reason}.")
    about = [f for f in report.findings if not wanted.isdisjoint(f.parameters)]
    sentences += map(_told, about)
    if reached and not report.alarms:
        sentences += _constants(report)
    return Explanation(len(reached) == len(rows), tuple(sentences))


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
        elif node.role is Role.OPERATION and not node.is_loss:
            if node.grad:
                sentences.append(
                    f"At step {graph.step} its gradient had the norm {node.grad.norm:.3g}."
                )
            sentences.append(
                "It is not a leaf, so its `.grad` is None unless `.retain_grad()` is called first."
            )
        return Explanation(True, tuple(sentences))
    if not node.live:
        return Explanation(False, (f"{name} is a constant{_origin(graph, node)}.",))
    cuts = (each for each in graph.descendants([node]) if each.cut)
    cut = next((each for each in cuts if each in graph.upstream_of_loss), None)
    stop = f"it stops at `{cut.cut}`, {cut.location}" if cut else "it does not lead to the loss"
    return Explanation(False, (f"No gradient reaches {name}: {stop}.",))


def _route(graph: Graph, starts: list[Node]) -> str:
    """The named values on the shortest way to any of these nodes, from the nearest loss."""
    onward = (n for n in graph.descendants(starts, lambda n: n.live) if n.is_loss and n.live)
    loss, goals = next(onward, None), set(starts)
    if loss is None:
        return ""
    start = next(node for node in graph.ancestors([loss], lambda n: n.live) if node in goals)
    named = (node for node in graph.path(start, loss)[:0:-1] if node.variable)
    stops = list(dict.fromkeys(f"`{node.variable}` ({node.location})" for node in named))
    shown = stops if len(stops) <= _MAX_STOPS else [*stops[:2], "...", *stops[-2:]]
    return f" through {', '.join(shown)}" if shown else ""


def _constants(report: Report) -> Iterator[str]:
    """The named values that enter the loss from behind a cut."""
    graph = report.graph
    entering = (each for node in graph if node.id in graph.on_gradient_path for each in node.inputs)
    constants = {n.variable: n for n in entering if n.variable and not n.live and _origin(graph, n)}
    for name, node in list(constants.items())[-_MAX_CONSTANTS:]:
        constant = f"`{name}` is a constant{_origin(graph, node)}"
        if _is_harmless(report, node):
            yield f"{constant}, and that is fine. Each parameter behind it has another path."
        else:
            yield f"{constant}: no gradient flows through it."


def _is_harmless(report: Report, constant: Node) -> bool:
    """Nothing is odd or unseen, it is no addend, and each parameter behind it gets a gradient."""
    graph = report.graph
    if report.verdict is not Verdict.CLEAN or report.findings or report.gaps or graph.truncated:
        return False
    if any(n.name in operations.SUMS for n in constant.users):
        return False  # it may be a term of the loss, which then trains nothing
    reached = {row.name for row in report.parameters if row.norm}
    behind = graph.ancestors([constant])
    return all(node.name in reached for node in behind if node.role in (Role.PARAMETER, Role.LEAF))


def _origin(graph: Graph, node: Node) -> str:
    cut = next((each for each in graph.ancestors([node]) if each.cut), None)
    return f" (since `{cut.cut}` at {cut.location})" if cut else ""
