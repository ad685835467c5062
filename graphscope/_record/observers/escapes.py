"""The observer of `.item()`, `.numpy()` and the other ways out of torch."""

from __future__ import annotations

from graphscope._facts import operations
from graphscope._record import events
from graphscope._record.intercept.invocation import Invocation, Observation, Raised
from graphscope._record.state.shared import State


def observe_escape(state: State, invocation: Invocation) -> Observation:
    tensor, site = invocation.args[0], invocation.call.site
    source = state.flow.source(tensor, site)
    result = yield
    if isinstance(result, Raised):
        state.bus.emit(events.Refused(site, result.error, [source]))
        return
    if invocation.operator.name in operations.SHARES_MEMORY:
        state.writes.expose(tensor)
    # A loss that is read after its backward is a log entry.
    if source and (source.id >= state.clock.last_backward or tensor.dim()):
        state.escapes.escaped(
            invocation, state.modules.current_call(invocation.frame), source, result
        )
    state.bus.emit(
        events.Computed(invocation, None, [tensor], [source], []), invocation.operator.name
    )
