"""Recording the second run of each checkpointed function, which happens inside backward."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from types import FrameType

from torch import Tensor

from graphscope._facts.checkpoints import LatestRecompute
from graphscope._facts.flow import Checkpoint, Op
from graphscope._facts.memory import Holder
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.intercept import checkpoints, compat, holders, tensors
from graphscope._record.intercept.frames import Callers, stack
from graphscope._record.intercept.mode import Mode
from graphscope._record.intercept.operators import CallType, Invocation, Observation
from graphscope._record.observers.backwards import Backwards
from graphscope._record.state.checkpoints import Forward, Recompute, describe
from graphscope._record.state.shared import State

_DOING = "following a checkpoint"


class Recomputes:
    """Puts a mode on for each recompute, and notes where it first differs from its forward pass.

    The recompute of a reentrant checkpoint builds the graph that is differentiated, so the trace's
    own mode records it. Any other recompute only has its operations compared.
    """

    def __init__(self, state: State, mode: Mode, backwards: Backwards) -> None:
        self.state = state
        self.backwards = backwards
        self.mode = mode
        self._holders: dict[Site | None, Holder | None] = {}  # by the line that made the value
        observers = {CallType.OPERATION: self._compare}
        self.comparing_mode = Mode(state.facts, state.frames, state.guard, observers)

    def watching(self) -> contextlib.AbstractContextManager[None]:
        return checkpoints.watching(self._watcher)

    def _watcher(self, is_reentrant: bool) -> _Call | None:
        modes = map(compat.mode_at, range(compat.mode_count()))
        is_recorded = self.state.guard.active and not self.mode.is_idle and self.mode in modes
        return _Call(self, is_reentrant) if is_recorded else None

    def holder_of(self, value: Op) -> Holder | None:
        """The attribute or container in which a forward pass has left a value. It is slow."""
        if value.site not in self._holders:
            found = holders.search(stack(sys._getframe(1)), self.state.frames)
            source_of = self.state.flow.known_source
            kept = (
                each for each in found.tensors if each.parent and source_of(each.value) is value
            )
            self._holders[value.site] = next(map(found.describe, kept), None)
        return self._holders[value.site]

    def _compare(self, invocation: Invocation) -> Observation:
        flow, operator = self.state.flow, invocation.operator
        operands = invocation.operands()
        read = [describe(operand, flow.known_source(operand)) for operand in operands]
        outputs = tensors.gather([(yield)])
        if self.state.bus.wants(events.Recomputed):
            self.state.bus.emit(events.Recomputed(invocation.call.site, outputs))
        writes = operator.in_place or invocation.kwargs.get("inplace")
        if outputs and not writes and all(any(o is each for each in operands) for o in outputs):
            return  # such as a `.to()` that changes nothing, which has no `Op` in forward either
        if recompute := flow.checkpoints.recompute:
            result = describe(outputs[0]) if len(outputs) == 1 else None
            recompute.repeat(operator.name, invocation.call.site, read, result)


class _Call:
    """One call of `checkpoint`. torch keeps it for as long as it may recompute the function."""

    def __init__(self, owner: Recomputes, is_reentrant: bool) -> None:
        self._owner = owner
        self._state = owner.state
        self._is_reentrant = is_reentrant
        self._forward: Forward | None = None
        self._callers: Callers = (None, None, None)
        self._inputs: list[Op | None] = []
        self._run: Forward | Recompute | None = None
        self._undo = contextlib.ExitStack()

    def begin(self, frame: FrameType, arguments: Sequence[object]) -> None:
        self._state.guard.guarded(_DOING, self._begin)(frame, arguments)

    def end(self, result: object, error: BaseException | None) -> None:
        with self._undo:
            self._state.guard.guarded(_DOING, self._end)(result, error)
        self._run = None

    def _begin(self, frame: FrameType, arguments: Sequence[object]) -> None:
        state, flow = self._state, self._state.flow
        if self._forward is None:
            site = state.frames.site(frame).plain
            self._callers = state.frames.nearest_callers(frame)
            self._run = self._forward = Forward(Checkpoint(site, self._is_reentrant))
            self._inputs = [
                flow.source(each, site) if isinstance(each, Tensor) else None for each in arguments
            ]
        elif state.clock.is_in_backward and not self._owner.mode.is_idle:
            inputs = {id(each): op for each, op in zip(arguments, self._inputs, strict=False) if op}
            self._run = Recompute(self._forward, inputs, self._owner.holder_of)
            mode = self._owner.mode if self._is_reentrant else self._owner.comparing_mode
            self._undo.enter_context(state.frames.resuming(frame, self._callers))
            mode.install()
            self._undo.callback(mode.uninstall)
        else:
            return
        flow.checkpoints.begin(self._run)
        self._undo.callback(flow.checkpoints.end, self._run)

    def _end(self, result: object, error: BaseException | None) -> None:
        state, run = self._state, self._run
        if run is None:
            return
        site, outputs = run.checkpoint.site, tensors.gather([result])
        if isinstance(run, Recompute):
            latest = state.facts.section(LatestRecompute)
            latest.checkpoint, latest.leaves = site, run.leaves
            latest.difference = run.first_difference(is_complete=error is None)
            latest.raised = error is not None and not compat.ends_recompute_early(error)
        if self._is_reentrant and error is None:
            is_recompute = isinstance(run, Recompute)
            state.bus.emit(events.CheckpointReturned(self, site, outputs, is_recompute))
            if is_recompute:
                self._owner.backwards.begin_inner(outputs, run.checkpoint)
