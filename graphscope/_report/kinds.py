"""What a report is told about a kind of finding. It knows none by name."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    """One kind of finding. Each check declares its own, as `KIND`."""

    name: str
    rank: int  # of two findings that are as severe, the lower is likelier to be the cause
    symptom_of: tuple[str, ...] = ()  # the kinds that it folds under, on the same line
    follows: tuple[str, ...] = ()  # those that it folds under if they name all its parameters
    severs: bool = False  # the picture draws the edge that it marks as broken
    always_listed: bool = False  # even as a note
    may_clear: bool = False  # later steps often show it to be wrong, so it is not told early
