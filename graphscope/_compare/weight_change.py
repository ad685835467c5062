"""What one step of one run did to one weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphscope._compare.step import Step
from graphscope._compare.tolerance import round_off_of
from graphscope._facts.stats import Stats
from graphscope._report.first_steps import Access, Change, Group, StepRecord
from graphscope._report.graph import Node


@dataclass(frozen=True)
class WeightChange:
    """A weight before its update, and after all the writes that followed it."""

    name: str
    record: StepRecord
    node: Node | None  # None if the step did not use it
    before: Stats | None
    after: Stats | None
    change: Change | None  # None if nothing wrote to it

    @classmethod
    def of(cls, step: Step, rank: int, name: str, *, by_next_step: bool = False) -> WeightChange:
        """`by_next_step` is for format 3, in which only the next step shows what an update did."""
        record, node = step.records[rank], step.weights[rank].get(name)
        change, used = record.updates.get(name), node.value if node else None
        if by_next_step:
            before, after = used, step.next_value(rank, name)
        elif change is None:
            before = after = used
        else:
            # An update by hand is only recognised at the write that uses the gradient.
            before = (used or change.before) if change.writes else (change.before or used)
            after = change.stats or step.next_value(rank, name)
        return cls(name, record, node, before, after, change)

    @property
    def is_update(self) -> bool:
        return self.change is not None and self.change.is_update

    @property
    def group(self) -> Group | None:
        index = self.change.group if self.change else None
        return next((each for n, each in enumerate(self.record.groups) if n == index), None)

    @property
    def writes(self) -> Sequence[Access]:
        return self.change.writes if self.change else ()

    @property
    def round_off(self) -> float:
        return round_off_of(self.node.dtype if self.node else "")

    @property
    def step(self) -> list[float] | None:
        """The sketch of the change."""
        return _minus(self.after, self.before)

    @property
    def weighted_step(self) -> list[float] | None:
        """The same, with each element multiplied by the magnitude of its gradient."""
        weighted = self.change.weighted if self.change else None
        return _minus(weighted[1], weighted[0]) if weighted else None


def _minus(after: Stats | None, before: Stats | None) -> list[float] | None:
    if not (after and before and len(after.sketch) == len(before.sketch)):
        return None
    return [a - b for a, b in zip(after.sketch, before.sketch, strict=True)]
