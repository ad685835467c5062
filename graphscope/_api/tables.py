"""The tables and the graph as users hold them: plain rows, which print and display well."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Self, TypeVar

from graphscope._render import columns, html, notebook, plots, sheets, terminal
from graphscope._report.graph import Graph
from graphscope._report.report import Report
from graphscope._report.rows import LayerRow, MemoryRow, ParameterRow, TermRow

Row = TypeVar("Row")


class _Table(tuple[Row, ...]):
    """Every row, in order; only what is shown folds. `Diagnosis` makes one on each access."""

    _name: ClassVar[str]  # of the report's field
    _sheets: ClassVar[tuple[Callable[[Report], sheets.Sheet], ...]]
    _report: Report

    @classmethod
    def of(cls, report: Report) -> Self:
        table = cls(getattr(report, cls._name))
        table._report = replace(
            report, draw=Graph, record=tuple, hints={}
        )  # so that it holds no trace alive
        return table

    def __repr__(self) -> str:
        made = (make(self._report) for make in self._sheets)
        return "\n\n".join(filter(None, (terminal.plain(columns.Columns(each)) for each in made)))

    def _repr_html_(self) -> str:
        return self._plot() + "".join(html.sheet(make(self._report)) for make in self._sheets)

    def _plot(self) -> str:
        return ""


class Parameters(_Table[ParameterRow]):
    """A row for each parameter."""

    _name, _sheets = "parameters", (sheets.parameters,)


class Layers(_Table[LayerRow]):
    """A row for each module."""

    _name, _sheets = "layers", (sheets.layers, sheets.outputs)

    def _plot(self) -> str:
        return notebook.plots_as_images(plots.by_depth(self._report))


class Terms(_Table[TermRow]):
    """A row for each addend of the loss."""

    _name, _sheets = "terms", (sheets.terms,)

    def _plot(self) -> str:
        return notebook.plots_as_images(plots.over_steps(self._report))


class Memory(_Table[MemoryRow]):
    """A row for each line that keeps tensors for backward."""

    _name, _sheets = "memory", (sheets.memory,)


class Operations(Graph):
    """`t.graph`: it prints as a table, and in a notebook it is the page's explorer."""

    _report: Report

    @classmethod
    def of(cls, report: Report) -> Self:
        """It has the report's very nodes, so one from an earlier access is still its own."""
        graph = cls()
        vars(graph).update(vars(report.graph), _report=report)
        return graph

    def __repr__(self) -> str:
        return terminal.plain(columns.Columns(sheets.operations(self._report)))

    def _repr_html_(self) -> str:
        return notebook.graph(self._report)
