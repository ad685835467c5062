"""Noticing, from the cheap measures alone, that a run has changed character."""

from __future__ import annotations

from graphscope._facts.flow import LeafSet
from graphscope._record import events
from graphscope._record.bus import Subscriber
from graphscope._record.state.shared import State

_MEMORY = 100  # updates: a leaf that has been well for so long is news again when it is not


class _Symptom:
    """The leaves that have lately shown one. That of an idle expert comes and goes."""

    def __init__(self) -> None:
        self._recent: LeafSet = 0
        self._earlier: LeafSet = 0

    def is_new_in(self, mask: LeafSet) -> bool:
        new = mask & ~(self._recent | self._earlier)
        self._recent |= mask
        return bool(new)

    def age(self) -> None:
        self._recent, self._earlier = 0, self._recent


class GradMonitor:
    """`StepSampler` goes by it to record in full again, and `Alerts` to look for an error."""

    def __init__(self, state: State) -> None:
        self.changes = 0  # how often the character has changed
        self.saw_non_finite = False  # an update has applied a gradient that was not finite
        self._unfed: LeafSet = 0  # in the latest update
        self._missing, self._zero, self._non_finite, self._still = (_Symptom() for _ in range(4))
        self._aged = 0  # the step
        subscriber = Subscriber(self._measured, "watching for a change in the gradients", ())
        state.bus.subscribe([events.GradientsMeasured], subscriber)

    def _measured(self, event: events.GradientsMeasured) -> None:
        if event.moment is not events.Moment.APPLIED:
            return
        zero, spoilt = event.zero, event.non_finite
        self._unfed = zero | spoilt | event.missing
        self.saw_non_finite |= bool(spoilt)
        if self._unfed:
            self.changes += (
                self._missing.is_new_in(event.missing)
                | self._zero.is_new_in(zero)
                | self._non_finite.is_new_in(spoilt)
            )
        if event.step >= self._aged + _MEMORY:
            self._aged = event.step
            for symptom in (self._missing, self._zero, self._non_finite, self._still):
                symptom.age()

    def stood_still(self, mask: LeafSet) -> None:
        self.changes += self._still.is_new_in(mask & ~self._unfed)
