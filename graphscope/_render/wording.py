"""What the terminal, the notebook and the picture all say in the same way."""

from __future__ import annotations

import itertools
import math
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from graphscope._facts.stats import Stats
from graphscope._report.finding import COUNTERPART, Finding, Location, is_alarm
from graphscope._report.graph import Graph, Node, Role
from graphscope._report.names import counted, numbered, printable, shape_text, size_text
from graphscope._report.report import Report, familiar, group

UNTRIED = "suggested edit (not yet tried)"
_TORCH = re.compile(r"-packages[/\\]torch[/\\]")  # its own frames tell the user nothing
_LONG_PREFIX = 12  # characters
_OPERANDS = ("input", "weight", "mat1", "mat2", "target")


def edit_heading(report: Report, finding: Finding, *, in_notebook: bool) -> str:
    """`graphscope fix` runs scripts, and is no help in a notebook."""
    in_cell = any(place and place.cell for place in (finding.location, *finding.spans))
    if in_notebook or in_cell or report.way_in == "magic":
        return UNTRIED
    command = f"graphscope fix --write {shlex.quote(report.program or 'SCRIPT')}"
    return f"suggested edit (not yet tried; `{command}` tries and applies it)"


def listed(report: Report, *, notes: bool) -> list[tuple[int, Finding]]:
    """The findings to show, with their numbers."""
    numbered = enumerate(report.findings, 1)
    return [(n, f) for n, f in numbered if notes or is_alarm(f) or report.kind_of(f).always_listed]


def brief_notes(report: Report, *, notes: bool) -> list[Finding]:
    """The notes that are not shown in full. Each still gets one line."""
    in_full = {number for number, _ in listed(report, notes=notes)}
    return [each for number, each in enumerate(report.findings, 1) if number not in in_full]


def suffering(report: Report, finding: Finding, limit: int = 4) -> str:
    names = finding.parameters
    if len(names) > 1 and set(names) == {row.name for row in report.parameters}:
        return f"all {len(names):,}"
    text = group(report, names, limit)
    return f"{text} ({len(names):,})" if len(names) > 1 else text


def repeats(finding: Finding) -> str:
    return f" ({counted(finding.count, 'time')})" if finding.count > 1 else ""


class Excerpt(NamedTuple):
    """The lines of one file that a finding points to. `terminal` and `html` draw it."""

    heading: str
    lines: list[tuple[Location, bool]]  # and whether it is the line to change


def excerpts(finding: Finding) -> Iterator[Excerpt]:
    """The finding's locations, file by file and line by line, the file to change first."""
    every = [(finding.location, True)] if finding.location else []
    spans = list(finding.spans)
    # The runs of a `diff` get an excerpt each, because both may have the same file and line.
    if every and spans and spans[0].label == COUNTERPART:
        reference = spans.pop(0)
        yield Excerpt(f"reference: {reference}", [(reference, False)])
        yield Excerpt(f"other: {finding.location}", [every.pop()])
    every += [(span, False) for span in spans if not _TORCH.search(span.file)]
    files = list(dict.fromkeys(place.file for place, _ in every))
    ordered = sorted(every, key=lambda pair: (files.index(pair[0].file), pair[0].line))
    for _, in_file in itertools.groupby(ordered, lambda pair: pair[0].file):
        lines = list(in_file)
        first = next((place for place, primary in lines if primary), lines[0][0])
        inside = "" if first.function == "<module>" else f" in {first.function}"
        yield Excerpt(f"{first}{inside}", lines)


def window(place: Location, width: int, indent: int) -> tuple[str, int, int]:
    """As much of the line as fits, around the marked part; and where that part now is."""
    text = place.source[indent:].rstrip()
    start = min(max(place.column - indent, 0), len(text))
    end = min(max(place.end_column - indent, start + 1), len(text))
    if len(text) > width:
        skip = max(0, min(start - 8, end - width + 6))
        if skip > 3:
            text, start, end = "..." + text[skip:], start - skip + 3, end - skip + 3
        if len(text) > width:
            text = text[: width - 3] + "..."
    return printable(text), start, min(end, len(text))


def snippet(place: Location, width: int) -> str:
    return window(place, width, indent_of(place))[0]


def indent_of(place: Location) -> int:
    return len(place.source) - len(place.source.lstrip())


def share(part: float) -> str:
    """Only none is 0%, and only all is 100%."""
    return "<1%" if 0 < part < 0.01 else ">99%" if 0.99 < part < 1 else f"{part:.0%}"


def brief(stats: Stats | None, shape: tuple[int, ...] | None) -> str:
    """A scalar's value, or else a tensor's range and what is odd about it."""
    if stats is None:
        return ""
    if shape is not None and math.prod(shape) == 1 and not stats.non_finite:
        return f"{stats.mean:.4g}"
    odd = {"zeros": stats.zeros, "non-finite": stats.non_finite}
    shares = (f"{share(part)} {name}" for name, part in odd.items() if part)
    extent = [f"{stats.min:.3g}..{stats.max:.3g}", f"std {stats.std:.2g}"]
    return ", ".join([*(extent if stats.non_finite < 1 else ()), *shares])


def node_name(report: Report, node: Node) -> str:
    return (
        familiar(report, node.name) if node.role is Role.PARAMETER else node.variable or node.name
    )


def shared_prefix(names: Iterable[str]) -> str:
    """A long start that all these parameters share, such as `base_model.model.`.

    It ends before the last module that holds them all, so that each still has a name.
    """
    prefix = _common_modules(name.split(".")[:-2] for name in names)
    return prefix if len(prefix) >= _LONG_PREFIX else ""


def _common_modules(paths: Iterable[list[str]]) -> str:
    shared = itertools.takewhile(lambda level: len(set(level)) == 1, zip(*paths, strict=False))
    return "".join(f"{level[0]}." for level in shared)


def families(names: Iterable[str]) -> dict[str, str]:
    """`layers.*.mlp.0` for `layers.3.mlp.0`: the index that the most names differ in is starred."""

    def patterns(name: str) -> list[str]:
        parts = name.split(".")
        indices = (at for at, part in enumerate(parts) if part.isdecimal())
        return [".".join([*parts[:at], "*", *parts[at + 1 :]]) for at in indices]

    options = {name: patterns(name) for name in names}
    sizes = Counter(itertools.chain(*options.values()))
    return {name: max(each, key=sizes.__getitem__, default=name) for name, each in options.items()}


def run_name(names: Collection[str], limit: int = 4) -> str:
    """`stages.0.layers.{0..11}`, whichever index it is that differs."""
    start = _common_modules(name.split(".")[:-1] for name in names)
    return start + numbered((name.removeprefix(start) for name in names), limit)


def module_name(report: Report, path: str) -> str:
    """The only model has no path, and goes by its variable or its class."""
    graph = report.graph
    return familiar(report, path) or graph.variable or graph.modules.get(path, "")


def loss_title(report: Report, loss: Node) -> str:
    """`loss: g_loss`, by the name that the tables and the plots have for it."""
    names = [*filter(None, [loss.variable]), *loss.aliases] or ["loss"]
    name = next((each.name for each in report.losses if each.name in names), names[-1])
    return "loss" if name == "loss" else f"loss: {name}"


def graph_caption(graph: Graph) -> str:
    if not graph.nodes:
        return "No operations were seen."
    step = f" of step {graph.step:,}" if graph.step else ""
    rest = f" {counted(graph.left_out, 'operation')} more did not fit." if graph.left_out else ""
    return f"{counted(len(graph), 'node')}{step}.{rest}"


def cuts(graph: Graph, nodes: Iterable[Node]) -> list[str]:
    """`.detach() at model.py:8`, for each kind of cut among these nodes that stops a gradient."""
    places: dict[str, list[str]] = {}
    for node in nodes:
        if node.cut and node in graph.upstream_of_loss and any(each.live for each in node.inputs):
            places.setdefault(node.cut, []).append(str(node.location or "an unknown line"))
    return [
        f"{cut} at {lines[0]}" + " and elsewhere" * (len(set(lines)) > 1)
        for cut, lines in places.items()
    ]


def saved(node: Node) -> Iterator[str]:
    """Autograd knows a saved tensor by its slot. Where just one operand fits that, it is named."""
    # The `self` of a compound operation's grad_fn is a value from inside it.
    is_simple = (node.grad_fn or "").lower().startswith(node.name.replace("_", ""))
    for each in node.saved:
        size = math.prod(each.shape)
        fitting = [n for n in node.inputs if n.shape is not None and math.prod(n.shape) == size]
        name = each.slot
        if len(fitting) == 1 and (name in _OPERANDS or (is_simple and name in ("self", "other"))):
            is_leaf = fitting[0].role in (Role.PARAMETER, Role.LEAF)
            name = fitting[0].name if is_leaf else fitting[0].variable or "its input"
        yield f"{name} {shape_text(each.shape)}, {size_text(each.size)}"
