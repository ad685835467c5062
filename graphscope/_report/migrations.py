"""Bringing the JSON of an older report up to the current format.

A new field needs no step here if its default is right for older files. A step gets data that has
not been checked yet, and may raise whatever a wrong type causes: the file is then called damaged.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from graphscope._report.encoding import MalformedError, decoded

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


# The steps that lead from each format to the next.
_STEPS: dict[int, list[Callable[[Data], Data]]] = {
    1: [_number_the_edits, _find_own_fault],
    2: [_name_the_loss],
    3: [],
}
