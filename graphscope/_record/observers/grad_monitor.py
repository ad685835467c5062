"""Noticing, from the cheap measures alone, that something has changed in a run."""

from __future__ import annotations

from graphscope._facts.flow import LeafSet
from graphscope._record import events
from graphscope._record.bus import Subscriber
from graphscope._record.intercept import norms
from graphscope._record.state.shared import State

_MEMORY = 100  # steps: a leaf that has been well for so long is news again when it is not


class _Symptom:
    """The leaves that have lately shown one. That of an idle expert comes and goes."""

    def __init__(self) -> None:
        self._recent: LeafSet = 0
        self._earlier: LeafSet = 0

    def is_new_in(self, leaves: LeafSet) -> bool:
        new = leaves & ~(self._recent | self._earlier)
        self._recent |= leaves
        return bool(new)

    def age(self) -> None:
        self._recent, self._earlier = 0, self._recent


class GradMonitor:
    """Counts new missing, zero or non-finite gradients, weights that stop, and jumps in size.

    `StepSampler` goes by the count to record in full again, and `Alerts` to look for an error.
    """

    def __init__(self, state: State) -> None:
        self.changes = 0
        self.saw_non_finite = False  # an update has applied a gradient that was not finite
        self._without_gradient: LeafSet = 0  # a usable one, in the latest update
        self._missing, self._zero, self._non_finite, self._still = (_Symptom() for _ in range(4))
        self._aged = 0  # the step
        self._spike: str | None = None
        for topic, handle in (
            (events.GradientsMeasured, self._gradients_came),
            (events.LossMeasured, self._loss_came),
        ):
            state.bus.subscribe([topic], Subscriber(handle, "watching the gradients", ()))

    def _gradients_came(self, event: events.GradientsMeasured) -> None:
        if event.moment is not events.Moment.APPLIED:
            return
        self._without_gradient = event.zero | event.non_finite | event.missing
        self.saw_non_finite |= bool(event.non_finite)
        left = event.left_range
        self.changes += bool(left and left.is_jump and left.step == event.step)
        if self._without_gradient:
            self.changes += (
                self._missing.is_new_in(event.missing)
                | self._zero.is_new_in(event.zero)
                | self._non_finite.is_new_in(event.non_finite)
            )
        if event.step >= self._aged + _MEMORY:
            self._aged = event.step
            for symptom in (self._missing, self._zero, self._non_finite, self._still):
                symptom.age()

    def _loss_came(self, event: events.LossMeasured) -> None:
        loss, left = event.loss, event.loss.left_range
        if norms.badness(loss.value):
            self._spike = f"the loss is {loss.value} in step {loss.step}"
        elif left and left.is_jump and left.step == loss.step:
            self._spike = (
                f"the loss jumped from {left.before:.3g} to {left.value:.3g} in step {loss.step}"
            )

    def take_spike(self) -> str | None:
        """Says, once, that the latest loss has jumped or is not finite."""
        spike, self._spike = self._spike, None
        return spike

    def stood_still(self, leaves: LeafSet) -> None:
        self.changes += self._still.is_new_in(leaves & ~self._without_gradient)
