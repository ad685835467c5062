"""What is written in each box, as Graphviz's HTML-like labels."""

from __future__ import annotations

import html
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from graphscope._facts.history import ParameterState
from graphscope._render import wording
from graphscope._render.focus import View
from graphscope._render.folding import Box, Piece
from graphscope._report.finding import Finding, Location, Severity
from graphscope._report.graph import Node, Role
from graphscope._report.names import counted, printable, shape_text, size_text
from graphscope._report.report import ParameterRow, Report, familiar

INK, MUTED, GREEN, RED, AMBER = "#1f2328", "#59636e", "#1a6b34", "#b91c1c", "#9a5b00"
BLUE = "#1f5fb0"
_WIDEST = 60
_MAX_SAVED = 4
_MAX_CUTS = 2
_UNREACHED = (ParameterState.FROZEN, ParameterState.NO_GRADIENT)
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


def wrapped(text: str, width: int, max_lines: int | None = None) -> list[str]:
    """Lines that break, and end, only between words."""
    wrapper = textwrap.TextWrapper(width, max_lines=max_lines, placeholder=" ...")
    wrapper.break_long_words = wrapper.break_on_hyphens = False
    return wrapper.wrap(text)


def _source(place: Location) -> Iterator[str]:
    if code := wording.snippet(place, _WIDEST):
        yield row(code, code=True, bold=True)


def call_out(report: Report, number: int) -> str:
    finding = report.findings[number]
    rows = [banner(report, number)]
    if finding.location:
        rows += [*_source(finding.location), row(str(finding.location), MUTED)]
    lines = wrapped(finding.message.replace("`", ""), _WIDEST - 6, max_lines=4)
    return table([*rows, *(row(line, colour_of(finding), bold=True) for line in lines)])


class Labeller:
    """Writes the label and the tooltip of one box, for `dot`."""

    def __init__(self, view: View, box: Box, rows: Mapping[str, ParameterRow], prefix: str) -> None:
        """`prefix` is left off the names, and the legend says so."""
        self._view, self._box, self._prefix, tree = view, box, prefix, view.tree
        self._report, self._graph = tree.report, tree.graph
        self.last = box.pieces[-1].nodes[-1]
        self.call = None if box.is_stretch else tree.calls.get(box.pieces[0].item)
        self.is_module = not box.is_stretch and tree.module(box.pieces[0].item) is not None
        self.is_marked = bool(self.last.marks) and not (self.is_module or box.is_stretch)
        self.flows = any(node.id in self._graph.on_gradient_path for node in box.nodes)
        self.losses = [node for node in box.nodes if node.is_loss]
        self.operations = [n for n in box.nodes if n.role in (Role.OPERATION, Role.DATA)]
        held = [node for node in box.nodes if node.role is Role.PARAMETER]
        # A module's box speaks for the parameters that it reads. Others have a box of their own.
        self._parameters = tree.parameters(box.nodes) if self.is_module or box.is_stretch else held
        self._rows = [rows[each.name] for each in self._parameters if each.name in rows]
        self._reached = [each for each in self._rows if each.state not in _UNREACHED]
        self.missing_grads = sum(row.state is ParameterState.NO_GRADIENT for row in self._rows)
        self.findings = sorted({n for p in self._parameters for n in tree.accused.get(p.name, ())})
        latest = max((each.step or 0 for each in rows.values()), default=0)
        step = max((each.step or 0 for each in self._reached), default=0)
        self._old_step = step if 0 < step < latest else None  # others have had a gradient since

    @property
    def has_grad(self) -> bool:
        return bool(self._reached) and self.flows and not self._old_step

    @property
    def is_sound(self) -> bool:
        low, high = self._spread()
        return high < low * _UNEVEN and all(math.isfinite(row.norm or 0) for row in self._reached)

    def _spread(self) -> tuple[float, float]:
        """The least and greatest norm of its modules. A bias alone may rightly get next to none."""
        modules = defaultdict(list)
        for each in self._reached:
            if each.norm is not None:
                modules[each.name.rpartition(".")[0] or each.name].append(each.norm)
        norms = [math.hypot(*norms) for norms in modules.values()] or [1.0]
        return min(norms), max(norms)

    def _place(self) -> Location | None:
        """A module's box cites the line that calls it."""
        if self.call and self.call.where is not None:
            return self._graph.locations[self.call.where]
        return self.last.location

    def _owner(self, piece: Piece) -> str:
        """The module or the parameter that a piece is, or else the module that it ran in."""
        module, last = self._view.tree.module(piece.item), piece.nodes[-1]
        if module is not None:
            return wording.module_name(self._report, module).removeprefix(self._prefix)
        is_leaf = last.role in (Role.PARAMETER, Role.LEAF)
        return familiar(self._report, last.name if is_leaf else last.module).removeprefix(
            self._prefix
        )

    def _owners(self) -> tuple[str, str]:
        """`layers.{0..19} ×20` for a stack, and `run ×1,000` for a loop."""
        owners = dict.fromkeys(map(self._owner, self._box.pieces))
        rounds = len(self._box.pieces) // len(owners)
        title = _joined(wording.run_name(owners, limit=2), _times(len(owners)))
        return title, f"run {_times(rounds)}" * (rounds > 1)

    @property
    def name(self) -> str:
        if self._box.is_stretch:
            return counted(len(self.operations), "more operation")
        if self.is_module or not self.operations:
            return self._owners()[0]
        if self.losses:
            return wording.loss_title(self._report, self.losses[-1])
        return self.last.variable or str(self.last.location or self.last.name)

    def tooltip(self) -> str:
        place = self._place()
        sizes = {"operation": len(self.operations), "parameter": len(self._parameters)}
        counts = (counted(size, noun) for noun, size in sizes.items() if size)
        return tooltip(
            _facts(self.name, *counts),
            f"{place} in {place.function}" if place else "",
            *(self._report.findings[mark.finding].message for mark in self.last.marks),
        )

    def label(self, cuts: list[str]) -> str:
        """`cuts` are those that no arrow shows."""
        if self._box.is_stretch:
            rows = self._stretch()
        elif self.is_marked:
            rows = self._marked()
        else:
            rows = self._module() if self.is_module else self._plain()
        inside = _inside(self.last) if self._view.is_detailed else ()
        hidden = () if self.is_marked else _cuts(cuts)
        return table([*rows, *self._loss_names(), *hidden, *self._gradients(), *inside])

    def _loss_names(self) -> Iterator[str]:
        """A plain box of code has the loss's name as its title."""
        if self.is_module or self.is_marked or self._box.is_stretch:
            names = dict.fromkeys(wording.loss_title(self._report, each) for each in self.losses)
            yield from (row(name, size=12, bold=True) for name in names)

    def _shape(self) -> str:
        tree = self._view.tree
        ends = (tree.output(piece.item) for piece in self._box.pieces)
        shapes = list(dict.fromkeys(map(_shape, ends)))
        return " to ".join(dict.fromkeys([shapes[0], shapes[-1]]))

    def _stretch(self) -> Iterator[str]:
        yield row(self.name, size=11, bold=True)
        pieces = self._box.pieces
        if ends := list(dict.fromkeys(filter(None, map(self._owner, pieces)))):
            yield row(" to ".join(dict.fromkeys([ends[0], ends[-1]])), MUTED)

    def _marked(self) -> Iterator[str]:
        node, findings = self.last, self._report.findings
        yield from (banner(self._report, n) for n in dict.fromkeys(m.finding for m in node.marks))
        place, (owners, loop) = node.location, self._owners()
        yield from _source(place) if place and place.source else [row(node.name, bold=True)]
        layer = f"{owners} ({self._graph.modules.get(node.module, '')})" if node.module else ""
        yield row(_facts(str(place or ""), layer, self._shape(), loop), MUTED)
        for mark in dict.fromkeys(mark for each in self._box.nodes for mark in each.marks):
            yield row(mark.text, colour_of(findings[mark.finding]), 11, bold=True)

    def _module(self) -> Iterator[str]:
        owners, loop = self._owners()
        kind = self._graph.modules.get(self._view.tree.module(self._box.pieces[0].item) or "", "")
        yield row(owners, size=12, bold=True)
        yield row(
            _facts(kind, self._shape() if self.call else "not used in this step", loop), MUTED
        )
        if self.call and (place := self._place()):
            yield row(str(place), MUTED)

    def _plain(self) -> Iterator[str]:
        owners, loop = self._owners()
        if not self.operations:
            yield row(owners, size=11, bold=True)
            yield row(_facts(self._shape(), "a leaf" if self.last.role is Role.LEAF else ""), MUTED)
            return
        names = list(dict.fromkeys(node.name for node in self.operations))
        doing = ", ".join(names if len(names) <= 3 else [*names[:2], "...", names[-1]])
        title = self.name if self.losses else self.last.variable or doing
        yield row(title, size=12 if self.losses else 11, bold=True)
        is_in_layers = len({node.module for node in self.operations}) > 1
        layer = owners if self._view.is_detailed or is_in_layers else ""
        yield row(_facts(doing if title != doing else "", layer, self._shape(), loop), MUTED)
        if place := self._place():
            yield row(str(place), MUTED)

    def _gradients(self) -> Iterator[str]:
        def some(count: int) -> str:
            return "" if len(self._rows) == 1 else f"{counted(count, 'parameter')}: "

        if self._old_step:
            yield row(f"{some(len(self._reached))}last gradient at step {self._old_step:,}", MUTED)
        elif self._reached and not (self.flows or self.findings):
            yield row(f"{some(len(self._reached))}no gradient from here", MUTED)
        elif self._reached:
            norms = [each.norm for each in self._reached if each.norm is not None]
            (low, high), norm = self._spread(), math.hypot(*norms)
            size = f", norm {norm:.3g}" if norms else ""
            if high > low * _NOTABLE and math.isfinite(norm):
                size = f", norms {low:.2g} to {high:.2g}"
            words, sound = f"{some(len(self._reached))}gradient{size}", self.is_sound
            yield row(words, GREEN if sound else AMBER, bold=not sound)
        if self.missing_grads:
            colour = RED if self.findings else MUTED
            yield row(f"{some(self.missing_grads)}NO GRADIENT", colour, bold=True)
        if frozen := len(self._rows) - len(self._reached) - self.missing_grads:
            yield row(f"{some(frozen)}frozen", MUTED)
        if self.findings:
            which = ", ".join(str(number + 1) for number in self.findings[:4])
            colour = colour_of(self._report.findings[self.findings[0]])
            yield row(f"affected by finding {which}", colour)


def _cuts(cuts: list[str]) -> Iterator[str]:
    yield from (row(f"cut inside: {each}", BLUE) for each in cuts[:_MAX_CUTS])
    if rest := cuts[_MAX_CUTS:]:
        yield row(f"and {counted(len(rest), 'other kind')} of cut", BLUE)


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
