"""Bringing the JSON of an older report up to the current format.

A new field needs no step here if its default is right for older files. A step gets data that has
not been checked yet, and may raise whatever a wrong type causes: the file is then called damaged.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from graphscope._facts.history import ParameterState
from graphscope._report.encoding import MalformedError, decoded
from graphscope._report.report import FROZEN, LossCurve

FORMAT = 4

Data: TypeAlias = dict[str, Any]


def upgraded(data: Data) -> Data:
    for number in range(data["format"], FORMAT):
        for step in _STEPS[number]:
            try:
                data = step(data)
            except (LookupError, TypeError, ValueError, AttributeError):
                raise MalformedError(
                    f"is damaged: it does not have the layout of format {data['format']}"
                ) from None
    return data


def _number_the_edits(data: Data) -> Data:
    """Format 1 lists an edit or null for each finding."""
    edits = decoded(data, "edits", list[str | None])
    return data | {"edits": {str(number): edit for number, edit in enumerate(edits) if edit}}


def _find_own_fault(data: Data) -> Data:
    """Format 1 tells of a fault in graphscope only in a gap."""
    gaps = decoded(data, "gaps", list[str])
    return data | {"faulty": "graphscope itself failed" in "\n".join(gaps)}


def _name_the_loss(data: Data) -> Data:
    """Format 2 has the history of only one loss, with no name."""
    history = data.get("losses")
    return data | {"curves": [{"name": "loss", "history": history}] if history else []}


def _derive_states(data: Data) -> Data:
    """Format 3 has no states, but its figures tell most of them. It does not say since when."""
    stepped = data["stepped"]
    return data | {"parameters": [row | _state_of(row, stepped) for row in data["parameters"]]}


def _state_of(row: Data, stepped: bool) -> Data:
    norm, history = row["norm"], row.get("history")
    if row["reason"] is not None:
        state = ParameterState.FROZEN if row["reason"] == FROZEN else ParameterState.NO_GRADIENT
    elif norm is None:
        state = ParameterState.NO_GRADIENT if history else ParameterState.TRAINING
    elif not math.isfinite(float(norm)):
        state = ParameterState.NON_FINITE
    elif norm == 0:
        state = ParameterState.ZERO_GRADIENT
    elif stepped and row.get("optimizer") == "" and row.get("update") is None:
        state = ParameterState.NOT_OPTIMIZED
    else:
        state = ParameterState.NOT_MOVING if row.get("update") == 0 else ParameterState.TRAINING
    return {"state": state.value}


def _list_the_steps(data: Data) -> Data:
    """Format 3 has no history but that of each loss."""
    curves = decoded(data, "curves", list[LossCurve]) if "curves" in data else []
    blank = dict.fromkeys(("lr", "grad_norm", "clipped_norm")) | {"spike": False}
    losses = curves[0].history if curves else ()
    return data | {"history": [{"step": step, "loss": loss} | blank for step, loss in losses]}


# The steps that lead from each format to the next.
_STEPS: dict[int, list[Callable[[Data], Data]]] = {
    1: [_number_the_edits, _find_own_fault],
    2: [_name_the_loss],
    3: [_derive_states, _list_the_steps],
}
