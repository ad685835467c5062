"""The four tables as users hold them: tuples of plain rows, which print and display well."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar, Self, TypeVar

from graphscope._render import columns, html, notebook, plots, sheets
from graphscope._report.graph import Graph
from graphscope._report.report import Report
from graphscope._report.rows import LayerRow, MemoryRow, ParameterRow, TermRow

Row = TypeVar("Row")


class _Table(tuple[Row, ...]):
    """Every row, in order; only what is shown folds. `Diagnosis` makes one on each access."""

    _name: ClassVar[str]  # of the report's field, and of the sheet
    _report: Report

    @classmethod
    def of(cls, report: Report) -> Self:
        table = cls(getattr(report, cls._name))
        table._report = replace(report, draw=Graph, leads={})  # so that it holds no trace alive
        return table

    def __repr__(self) -> str:
        return columns.text(sheets.BY_NAME[self._name](self._report))

    def _repr_html_(self) -> str:
        return self._plot() + html.sheet(sheets.BY_NAME[self._name](self._report))

    def _plot(self) -> str:
        return ""


class Parameters(_Table[ParameterRow]):
    """A row for each parameter."""

    _name = "parameters"


class Layers(_Table[LayerRow]):
    """A row for each module."""

    _name = "layers"

    def _plot(self) -> str:
        return notebook.plots_as_images(plots.by_depth(self._report))


class Terms(_Table[TermRow]):
    """A row for each addend of the loss."""

    _name = "terms"

    def _plot(self) -> str:
        return notebook.plots_as_images(plots.over_steps(self._report))


class Memory(_Table[MemoryRow]):
    """A row for each line that keeps tensors for backward."""

    _name = "memory"
