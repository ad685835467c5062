"""What can be done with a diagnosis, live or loaded. Nothing here needs torch."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

from graphscope import _checks
from graphscope._render import dot, formats, html, notebook, peak_sheet, sheets, terminal
from graphscope._report import intent, storage, why
from graphscope._report.finding import Finding
from graphscope._report.graph import Graph
from graphscope._report.headline import headline
from graphscope._report.names import printable
from graphscope._report.report import (
    DistanceRow,
    HistoryRow,
    LayerRow,
    MemoryRow,
    ParameterRow,
    PeakRow,
    Report,
    TermRow,
    Verdict,
)
from graphscope._report.sharing import shareable

if TYPE_CHECKING:
    import graphviz

StrPath: TypeAlias = str | os.PathLike[str]


class Diagnosis:
    """What a user can ask of a report. `Trace` and `Loaded` each supply the report."""

    _shown: tuple[int, Report] | None = None  # the notebook cell that last showed it, and what

    @property
    def _report(self) -> Report:
        raise NotImplementedError

    @property
    def verdict(self) -> Verdict:
        """`"problems"`, `"clean"` or `"inconclusive"`."""
        return self._report.verdict

    @property
    def findings(self) -> tuple[Finding, ...]:
        """The likeliest root cause first, and notes last."""
        return self._report.findings

    @property
    def parameters(self) -> Table[ParameterRow]:
        """Each parameter's state, gradient norm, update size and history."""
        return _table(self._report, "parameters", sheets.parameters)

    @property
    def history(self) -> Table[HistoryRow]:
        """Each step's loss, learning rate and gradient norm, before and after clipping."""
        return _table(self._report, "history", sheets.history, plots=notebook.history)

    @property
    def layers(self) -> Table[LayerRow]:
        """Each module's gradient norm, update size and saved bytes, in forward order."""
        return _table(
            self._report, "layers", sheets.layers, sheets.outputs, plots=notebook.by_depth
        )

    @property
    def terms(self) -> Table[TermRow]:
        """Each addend of the loss, with its value and the parameters that it trains."""
        return _table(self._report, "terms", sheets.terms, plots=notebook.over_steps)

    @property
    def memory(self) -> Table[MemoryRow]:
        """The bytes that each line keeps for backward, largest first."""
        return _table(self._report, "memory", sheets.memory)

    @property
    def distances(self) -> Table[DistanceRow]:
        """In the result of `diff`: how far apart each layer's output, gradient and update are."""
        return _table(self._report, "distances", sheets.distances)

    @property
    def peak(self) -> Table[PeakRow]:
        """What was alive at the peak, under `memory=True`, or when the memory ran out."""
        return _table(self._report, "peak", peak_sheet.peak)

    @property
    def graph(self) -> GraphTable:
        """The operations of one step, in order: that of the first finding, else the last."""
        return GraphTable.of(self._report)

    @property
    def gaps(self) -> tuple[str, ...]:
        """What could not be seen."""
        return self._report.gaps

    def show(self, *, notes: bool = False) -> None:
        """Show the diagnosis in the terminal or notebook. A note gets one line, unless asked."""
        report = self._report
        if notebook.is_running():
            notebook.show(notebook.bundle(report, notes=notes))
            self._shown = notebook.cell_number(), report
        else:
            terminal.show(report, notes=notes)

    def why(self, subject: Any) -> why.Explanation:
        """How the gradient reached the parameter, module or variable of this name."""
        if not isinstance(subject, str):
            raise TypeError(
                f"why() cannot look up a {type(subject).__name__}. It takes a name; and a trace "
                "that has run, unlike a loaded report, also takes a tensor or a module."
            )
        return why.of_name(self._report, subject)

    def render(self, path: StrPath, view: str = "focus") -> Path:
        """Write the picture as .svg, .png, .pdf, .dot or .html, and return where it went."""
        report = self._report
        return formats.write(shareable(report), path_for_rank(path, report), view)

    def to_dot(self, view: str = "focus") -> graphviz.Digraph:
        """The picture: `"focus"` opens up around findings only, `"full"` shows every operation."""
        return dot.draw(shareable(self._report), view)

    def assert_clean(self) -> None:
        """Raise `AssertionError`, with the diagnosis, unless the verdict is "clean"."""
        __tracebackhide__ = True
        report = self._report
        if report.exit_status:
            raise AssertionError(terminal.plain(terminal.diagnosis(report)))

    def assert_fixed(self, *what: object) -> None:
        """Raise `AssertionError` unless these modules, parameters or globs are as they were.

        Buffers count too. They are compared with how they were when the block first met them.
        """
        __tracebackhide__ = True
        if failure := intent.changes(self._report, self._names(what)):
            raise AssertionError(printable(failure))

    def assert_trains(self, term: str, *what: object) -> None:
        """Raise `AssertionError` unless this loss or term trains all of these and nothing else."""
        __tracebackhide__ = True
        if failure := intent.misdirection(self._report, term, self._names(what)):
            raise AssertionError(printable(failure))

    def _names(self, things: tuple[object, ...]) -> list[str]:
        for thing in things:
            if not isinstance(thing, str):
                raise TypeError(
                    f"A saved report takes names and globs, not a {type(thing).__name__}."
                )
        return list(map(str, things))

    def save(self, path: StrPath) -> Path:
        """Write the report as JSON, for `graphscope.load`, and return where it went."""
        report = self._report
        target = path_for_rank(path, report)
        storage.write_atomically(target, storage.dumps(shareable(report)).encode())
        return target

    def __str__(self) -> str:
        return terminal.plain(terminal.diagnosis(self._report))

    def __repr__(self) -> str:
        return f"<graphscope: {headline(self._report)}>"

    def _ipython_display_(self) -> None:
        """A cell that leaves the block and then ends in `t` shows the diagnosis once."""
        cell, report = self._shown or (None, None)
        is_shown = cell == notebook.cell_number() and report is self._report
        if not (is_shown and notebook.is_showing_result()):
            notebook.show(self._repr_mimebundle_())

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return notebook.bundle(self._report)

    def _repr_html_(self) -> str:
        return notebook.bundle(self._report)["text/html"]


class Loaded(Diagnosis):
    """A finished report, as `load` and `graphscope show` hand it over."""

    def __init__(self, report: Report) -> None:
        self._loaded = report

    @property
    def _report(self) -> Report:
        return self._loaded


def load(path: StrPath) -> Diagnosis:
    """Open a report that `save` wrote. A file that is not one raises `ValueError`."""
    return Loaded(read_report(path))


def read_report(path: StrPath) -> Report:
    return replace(storage.read(Path(path)), kinds=_checks.kinds())


def path_for_rank(path: StrPath, report: Report) -> Path:
    """Fill in `{rank}`. With several ranks and no `{rank}` add it, or they would share a file."""
    if report.rank:
        rank, size = str(report.rank.rank), report.rank.size
    else:  # torchrun's own word, for a program that ends before it has a process group
        rank, world = os.environ.get("RANK", "0"), os.environ.get("WORLD_SIZE", "")
        size = int(world) if world.isdecimal() else 1
    text = os.fspath(path)
    if "{rank}" in text or size < 2:
        return Path(text.replace("{rank}", rank))
    return Path(text).with_suffix(f".rank{rank}{Path(text).suffix}")


# The tables and the graph as users hold them: plain rows, which print and display well.

Row = TypeVar("Row")


class Table(tuple[Row, ...]):
    """Every row, in order; only what is shown folds. `Diagnosis` makes one on each access."""

    _report: Report
    _sheets: tuple[Callable[[Report], sheets.Sheet], ...]
    _plots: Callable[[Report], str] | None  # as HTML, for a notebook

    def __repr__(self) -> str:
        texts = (terminal.plain(terminal.AsciiTable(make(self._report))) for make in self._sheets)
        return "\n\n".join(filter(None, texts))

    def _repr_html_(self) -> str:
        tables = "".join(html.sheet(make(self._report)) for make in self._sheets)
        return (self._plots(self._report) if self._plots else "") + tables


def _table(
    report: Report,
    field: str,
    *made: Callable[[Report], sheets.Sheet],
    plots: Callable[[Report], str] | None = None,
) -> Table[Any]:
    table: Table[Any] = Table(getattr(report, field))
    # Without the parts that are built on demand, the table keeps no trace alive.
    table._report = replace(report, draw=Graph, record=tuple, hints={})
    table._sheets, table._plots = made, plots
    return table


class GraphTable(Graph):
    """`t.graph`: it prints as a table, and in a notebook it is the page's explorer."""

    _report: Report

    @classmethod
    def of(cls, report: Report) -> Self:
        """It has the report's very nodes, so one from an earlier access is still its own."""
        graph = cls()
        vars(graph).update(vars(report.graph), _report=report)
        return graph

    def __repr__(self) -> str:
        return terminal.plain(terminal.AsciiTable(sheets.operations(self._report)))

    def _repr_html_(self) -> str:
        return notebook.graph(self._report)
