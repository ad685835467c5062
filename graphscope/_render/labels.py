"""What is written in each box, as Graphviz's HTML-like labels."""

from __future__ import annotations

import html
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator

from graphscope._render import wording
from graphscope._render.picture import Box, Picture, Sort
from graphscope._report.finding import Finding, Location, Severity
from graphscope._report.graph import Node, Role
from graphscope._report.names import counted, printable, shape_text, size_text
from graphscope._report.report import FROZEN, Report, familiar

INK, MUTED, GREEN, RED, AMBER = "#1f2328", "#59636e", "#1a6b34", "#b91c1c", "#9a5b00"
BLUE = "#1f5fb0"
_WIDEST = 60
_MAX_SAVED = 4
_NOTABLE, _UNEVEN = 1e2, 1e6  # ratios between the norms of the modules in one box


def escape(text: str, width: int = 90) -> str:
    text = printable(text).replace("\n", " ")
    text = text if len(text) <= width else text[: width - 3] + "..."
    # Graphviz expands \N and its like even here, and its parser stumbles over a lone `]`.
    return html.escape(text).replace("\\", "\\\\").replace("]", "&#93;") or " "


def tooltip(*lines: str) -> str:
    """Some versions of Graphviz read its entities twice, so the user's own `&` must start none."""
    shown = (printable(line)[:300].replace("\n", " ") for line in lines if line)
    escaped = (html.escape(re.sub(r"&(?=#?\w+;)", "&\u200b", line)) for line in shown)
    return "&#10;".join(escaped).replace("\\", "\\" * 4)


def row(
    text: str, colour: str = INK, size: int = 10, *, bold: bool = False, code: bool = False
) -> str:
    face = ' FACE="Courier New"' if code else ""
    words = f"<B>{escape(text)}</B>" if bold else escape(text)
    return f'<TR><TD><FONT COLOR="{colour}" POINT-SIZE="{size}"{face}>{words}</FONT></TD></TR>'


def table(rows: Iterable[str]) -> str:
    return f'<<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="2">{"".join(rows)}</TABLE>>'


def colour_of(finding: Finding) -> str:
    return RED if finding.severity is Severity.ERROR else AMBER


def tag(report: Report, number: int) -> str:
    return f"{number + 1} {report.findings[number].kind}"


def banner(report: Report, number: int) -> str:
    finding = report.findings[number]
    words = f'<FONT COLOR="white" POINT-SIZE="12"><B>{escape(tag(report, number))}</B></FONT>'
    return f'<TR><TD BGCOLOR="{colour_of(finding)}" CELLPADDING="3">{words}</TD></TR>'


def _source(place: Location) -> Iterator[str]:
    if code := wording.snippet(place, _WIDEST):
        yield row(code, code=True, bold=True)


def call_out(report: Report, number: int) -> str:
    finding = report.findings[number]
    rows = [banner(report, number)]
    if finding.location:
        rows += [*_source(finding.location), row(str(finding.location), MUTED)]
    lines = textwrap.wrap(finding.message.replace("`", ""), _WIDEST - 6, max_lines=3)
    return table([*rows, *(row(line, colour_of(finding), bold=True) for line in lines)])


class Labeller:
    """Writes the label and the tooltip of each box, for `dot`."""

    def __init__(self, report: Report, picture: Picture, *, detailed: bool) -> None:
        self._report = report
        self._graph = report.graph
        self._accused = picture.accused
        self._detailed = detailed
        # With no backward, a gradient that a parameter holds is none of this block's.
        self._rows = {each.name: each for each in report.parameters if report.steps}
        self._latest = max((each.step or 0 for each in report.parameters), default=0)

    def findings(self, box: Box) -> list[int]:
        """Those that name one of the box's parameters."""
        return sorted({n for name in box.parameters for n in self._accused.get(name, ())})

    def missing_grads(self, box: Box) -> int:
        reasons = (self._rows[name].reason for name in box.parameters if name in self._rows)
        return sum(reason not in (None, FROZEN) for reason in reasons)

    def spread(self, box: Box) -> tuple[float, float]:
        """The least and greatest norm of its modules. A bias alone may rightly get next to none."""
        modules = defaultdict(list)
        for node in box.nodes:
            each = self._rows.get(node.name) if node.role is Role.PARAMETER else None
            if each and each.norm is not None:
                modules[node.module or node.name].append(each.norm)
        norms = [math.hypot(*norms) for norms in modules.values()] or [1.0]
        return min(norms), max(norms)

    def has_grad(self, box: Box) -> bool:
        rows = (self._rows[name] for name in box.parameters if name in self._rows)
        return any(each.reason is None for each in rows) and not self.old_step(box)

    def is_sound(self, box: Box) -> bool:
        low, high = self.spread(box)
        norms = (self._rows[name].norm for name in box.parameters if name in self._rows)
        return high < low * _UNEVEN and all(math.isfinite(norm or 0) for norm in norms)

    def old_step(self, box: Box) -> int | None:
        """The step of its last gradient, if other parameters have had one since."""
        step = max((self._rows[n].step or 0 for n in box.parameters if n in self._rows), default=0)
        return step if 0 < step < self._latest else None

    def place(self, box: Box) -> Location | None:
        """A module's box cites the line that calls it."""
        if box.call and box.call.where is not None:
            return self._graph.locations[box.call.where]
        return box.nodes[-1].location

    def name(self, box: Box) -> str:
        last = box.nodes[-1]
        if box.sort in (Sort.MODULE, Sort.LEAF):
            return familiar(self._report, box.title)
        return last.variable or ("the loss" if last.is_loss else str(last.location or last.name))

    def tooltip(self, box: Box) -> str:
        last, findings = box.nodes[-1], self._report.findings
        place = self.place(box)
        sizes = {"operation": len(box.operations), "parameter": len(box.parameters)}
        counts = (counted(size, noun) for noun, size in sizes.items() if size)
        return tooltip(
            _facts(self.name(box), *counts),
            f"{place} in {place.function}" if place else "",
            *(findings[mark.finding].message for mark in last.marks),
        )

    def label(self, box: Box) -> str:
        rows = self._marked(box) if box.sort is Sort.MARKED else self._plain(box)
        return table(
            [*rows, *self._gradients(box), *(_inside(box.nodes[0]) if self._detailed else ())]
        )

    def _marked(self, box: Box) -> Iterator[str]:
        node, findings = box.nodes[-1], self._report.findings
        yield from (banner(self._report, n) for n in dict.fromkeys(m.finding for m in node.marks))
        place = node.location
        yield from _source(place) if place and place.source else [row(node.name, bold=True)]
        layer = self._layer(box, node.module) if node.module else ""
        yield row(_facts(str(place or ""), layer, _shape(node), _times(box.rounds)), MUTED)
        for mark in dict.fromkeys(mark for each in box.nodes for mark in each.marks):
            yield row(mark.text, colour_of(findings[mark.finding]), 11, bold=True)

    def _plain(self, box: Box) -> Iterator[str]:
        operations = box.operations
        last = operations[-1] if operations else box.nodes[-1]
        if box.sort is Sort.LEAF:
            yield row(
                _joined(familiar(self._report, box.title), _times(box.copies)), size=11, bold=True
            )
            yield row(_facts(_shape(last), "a leaf" if last.role is Role.LEAF else ""), MUTED)
            return
        names = list(dict.fromkeys(node.name for node in operations))
        doing = ", ".join(names if len(names) <= 3 else [*names[:2], "...", names[-1]])
        variable = next((node.variable for node in reversed(operations) if node.variable), None)
        if box.sort is Sort.MODULE:
            module = ".".join(last.module.split(".")[: box.title.count(".") + 1])
            yield row(
                _joined(familiar(self._report, box.title), _times(box.copies)), size=12, bold=True
            )
            doing = self._graph.modules.get(module, "")
        else:
            title = variable or doing
            if box.sort is Sort.LOSS:
                title = "loss" if variable in (None, "loss") else f"loss: {variable}"
            yield row(title, size=12 if box.sort is Sort.LOSS else 11, bold=True)
            doing = _facts(doing if title != doing else "", last.module if self._detailed else "")
        loop = f"run ×{box.rounds:,}" if box.rounds > 1 else ""
        yield row(_facts(doing, _shape(last) if operations else "", loop), MUTED)
        if operations and (place := self.place(box)):
            yield row(str(place), MUTED)

    def _layer(self, box: Box, module: str) -> str:
        path = module if self._detailed else _joined(box.title, _times(box.copies))
        return f"{familiar(self._report, path)} ({self._graph.modules.get(module, '')})"

    def _gradients(self, box: Box) -> Iterator[str]:
        rows = [self._rows[name] for name in box.parameters if name in self._rows]
        reached = [each for each in rows if each.reason is None]
        missing_grads = self.missing_grads(box)
        numbers = self.findings(box)
        if reached:
            norms = [each.norm for each in reached if each.norm is not None]
            low, high = self.spread(box)
            norm = math.hypot(*norms)
            size = f", norm {norm:.3g}" if norms else ""
            if high > low * _NOTABLE and math.isfinite(norm):
                size = f", norms {low:.2g} to {high:.2g}"
            many = "" if len(rows) == 1 else f"{counted(len(reached), 'parameter')}: "
            if step := self.old_step(box):
                yield row(f"{many}last gradient at step {step:,}", MUTED)
            else:
                sound = self.is_sound(box)
                yield row(f"{many}gradient{size}", GREEN if sound else AMBER, bold=not sound)
        if missing_grads:
            many = "" if len(rows) == 1 else f"{counted(missing_grads, 'parameter')}: "
            yield row(f"{many}NO GRADIENT", RED if numbers else MUTED, bold=True)
        if frozen := len(rows) - len(reached) - missing_grads:
            yield row(
                "frozen" if len(rows) == 1 else f"{counted(frozen, 'parameter')}: frozen", MUTED
            )
        if numbers:
            findings = self._report.findings
            which = ", ".join(str(number + 1) for number in numbers[:4])
            yield row(f"affected by finding {which}", colour_of(findings[numbers[0]]))


def _inside(node: Node) -> Iterator[str]:
    """For the full view: a node's values, and what it keeps for backward."""
    for name, stats in (("value", node.value), ("gradient", node.grad)):
        if stats:
            colour = RED if stats.non_finite else AMBER if stats.zeros == 1 else BLUE
            yield row(f"{name} {wording.brief(stats, node.shape)}", colour)
    saved = list(wording.saved(node))
    yield from (row(f"saves {each}", MUTED) for each in saved[:_MAX_SAVED])
    if rest := node.saved[_MAX_SAVED:]:
        yield row(f"and {len(rest)} more, {size_text(sum(each.size for each in rest))}", MUTED)


def _shape(node: Node) -> str:
    return "" if node.shape is None else shape_text(node.shape) if node.shape else "scalar"


def _times(count: int) -> str:
    return f"×{count:,}" if count > 1 else ""


def _joined(*parts: str) -> str:
    return " ".join(filter(None, parts))


def _facts(*parts: str) -> str:
    return " · ".join(filter(None, parts))
