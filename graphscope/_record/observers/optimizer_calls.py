"""The observer of the calls that optimizers and clipping make, which only `memory=True` needs."""

from __future__ import annotations

from graphscope._record import events
from graphscope._record.intercept import tensors
from graphscope._record.intercept.operators import Invocation, Observation
from graphscope._record.state.shared import State


def observe_optimizer_call(state: State, invocation: Invocation) -> Observation:
    result = yield
    if outputs := tensors.gather([result]):
        state.bus.emit(events.OptimizerComputed(invocation.call.site, outputs))
