"""`pdb=True`: the symptoms that are worth a stop while the batch still exists."""

from __future__ import annotations

from graphscope._record import events
from graphscope._record.bus import Subscriber
from graphscope._record.intercept import compat, norms
from graphscope._record.state.shared import State


class Monitor:
    """Watches each loss before its backward pass, and the gradients straight after it.

    Symptoms tend to last, so each sort is told of again only after a whole step without it.
    """

    def __init__(self, state: State) -> None:
        self._state = state
        self._symptom: str | None = None
        self._last_steps: dict[str, int] = {}  # in which each sort of symptom showed
        bus, doing = state.bus, "watching for the debugger"
        bus.subscribe([events.LossMeasured], Subscriber(self._loss_measured, doing, ()))
        bus.subscribe([events.AfterBackward], Subscriber(self._after_backward, doing, ()))

    def take_symptom(self) -> str | None:
        symptom, self._symptom = self._symptom, None
        return symptom

    def _loss_measured(self, event: events.LossMeasured) -> None:
        loss, left = event.loss, event.loss.left_range
        if norms.badness(loss.value):
            self._note("non-finite", f"the loss is {loss.value} in step {loss.step}", loss.step)
        elif left and left.is_jump and left.step == loss.step:
            jump = f"the loss jumped from {left.before:.3g} to {left.value:.3g} in step {loss.step}"
            self._note("jump", jump, loss.step)

    def _after_backward(self, event: events.AfterBackward) -> None:
        """A `GradScaler` overflows on purpose now and then, and skips that update."""
        if event.backward is None or event.backward.loss.scaled:
            return
        state, loss = self._state, event.backward.loss
        held = [parameter for parameter, _ in state.optimizers.all_held()]
        held += [p for module, _ in state.modules for p in compat.own_parameters(module).values()]
        leaves = {leaf: each for each in held if (leaf := state.leaves.find(each))}
        gradients = [each.grad for leaf, each in leaves.items() if leaf.bit & event.filled]
        if count := sum(bool(norms.badness(n)) for n in norms.resolve(norms.norms(gradients))):
            self._note(
                "non-finite",
                f"backward has left a NaN or an infinity in {count} of {len(gradients)} gradients "
                f"in step {loss.step}",
                loss.step,
            )

    def _note(self, sort: str, symptom: str, step: int) -> None:
        if sort not in self._last_steps or step > self._last_steps[sort] + 1:
            self._symptom = symptom
        self._last_steps[sort] = step
