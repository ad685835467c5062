"""The short paths for calls that only repeat what their line has done before."""

from __future__ import annotations

from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._record.intercept import compat, tensors
from graphscope._record.intercept.frames import CallSite
from graphscope._record.intercept.operators import CallType, Invocation, Operator
from graphscope._record.observers.operations import Operations
from graphscope._record.state.shared import State

RECORDED_TURNS = 32  # of a line that prepares data, between two backward passes
_MAX_RECORDED = 1024  # calls of one line. A layer's line has one for each layer of its class.
_MAX_ORIGINS = 100_000
# These give another way to write to a tensor, which has to be known if that tensor is saved later.
_MAKES_ALIAS = operations.SHARES_MEMORY | {"data"}
_PREPARES_DATA = (CallType.OPERATION, CallType.ESCAPE)


class _Recorded(NamedTuple):
    """An earlier call of a line, which stands for all calls whose operands have its origins."""

    op: Op
    node_type: Any
    dtype: torch.dtype


class Repeats:
    """Checks a call against an earlier one, and hands it to `Operations` if it differs.

    A call is a repeat if its function and its line are the same, if its operands come from the same
    lines and leaves and have as many axes, and if its result is on the graph in the same way. Its
    `Op` is then a copy of the earlier one with new operands. The graph of every step is therefore
    whole, and a step can become a full one at any call without losing what ran before.
    """

    def __init__(self, state: State, in_full: Operations) -> None:
        self._in_full = in_full
        self._clock = state.clock
        self._log = state.log
        self._data = state.data
        self._flow = state.flow
        self._cuts = state.cuts
        self._leaves = state.leaves
        self._storages = state.storages
        self._modules = state.modules
        self._escapes = state.escapes
        self._flat_views = state.flat_views
        self._schedule = state.schedule
        self._requests = state.requests
        self._checkpoints = state.flow.checkpoints.running
        self._is_on = state.schedule.has_repeats
        self._records_all = in_full.records_all
        self._origins: dict[object, object] = {}

    def is_routine(self, operator: Operator, call: CallSite, kwargs: dict[str, Any]) -> bool:
        """Whether nothing has to be done before this call, so that `observe` can follow it."""
        return (
            call.routine is operator
            and not (kwargs and (kwargs.get("inplace") or "out" in kwargs))
            and not (self._escapes.pending or self._flat_views.pending or self._cuts.samples)
            and not self._checkpoints
            and torch.is_grad_enabled()
            and not compat.foreign_hooks()
        )

    def observe(
        self, call: CallSite, frame: FrameType, args: Any, kwargs: dict[str, Any], result: Any
    ) -> None:
        """This is the hot path. The call has returned, and has written to nothing."""
        flow, log, site = self._flow, self._log, call.site
        operands = tensors.gather((*args, *kwargs.values()) if kwargs else args)
        sources, parents, origins = [], [], []
        constants: tuple[Tensor, ...] = ()
        start, oldest = log.graph.start, None
        for operand in operands:
            source = flow.source(operand, site)
            sources.append(source)
            if source is None or not source.leaves:
                source = source or self._data.op_of(operand)
                constants += (operand,)
            elif oldest is None or source.oldest_op_id < oldest:
                oldest = source.oldest_op_id
            if source.id < start:
                log.include(source)
            parents.append(source.id)
            origins.append(source.origin or self._origin_of(source))

        key = tuple(origins)
        recorded: _Recorded | None = call.recorded_calls.get(key)
        node: Any = (
            result.grad_fn if type(result) is Tensor and compat.base_of(result) is None else None
        )
        if node is None and type(result) is Tensor and recorded:
            node = self._in_full.new_node(result, operands)
        if (
            recorded is None
            or type(node) is not recorded.node_type
            or result.dtype is not recorded.dtype
            or flow.key in node.metadata  # an operand, handed back as it was
            or ((shape := result.shape) != call.shape and not _is_like(shape, recorded.op, call))
        ):
            invocation = Invocation(call.routine, call, frame, args, kwargs)
            op = self._in_full.observe_routine(invocation, operands, sources, result)
            self._remember(call, key, op, sources, result)
            return

        now, like = self._clock.tick(), recorded.op
        op = Op(
            now,
            like.name,
            site,
            self._modules.current_call(frame),
            tuple(parents),
            call.shape,
            like.leaves,
            like.detached_leaves,
            now if oldest is None or oldest > now else oldest,
            like.dtype,
            like.grad_fn,
            like.sees_data,
            like.origin,
        )
        log.append(op)
        for operand in constants:
            self._in_full.watch_for_numpy(operand)
        if (
            call.is_wanted
            or self._records_all
            or call.asked_by
            or op.leaves & self._requests.leaves
            or (
                call.inspected != self._clock.phase and (call.followed_by or self._schedule.is_full)
            )
        ):
            invocation = Invocation(call.routine, call, frame, args, kwargs)
            self._in_full.announce_repeat(invocation, op, node, operands, sources, result)
        else:
            flow.attach(node, op)

    def _origin_of(self, op: Op) -> object:
        """One object for all the values that give the same summaries to a result."""
        if len(self._origins) > _MAX_ORIGINS:
            self._origins.clear()
        detached = tuple(op.detached_leaves.items())
        rank = len(op.shape or ())
        summary = op.site, op.leaf, op.leaves, op.sees_data, detached, bool(op.results), rank
        op.origin = self._origins.setdefault(summary, object())
        return op.origin

    def _remember(
        self,
        call: CallSite,
        key: tuple[object, ...],
        op: Op | None,
        sources: list[Op | None],
        result: Any,
    ) -> None:
        if not (self._is_on and op and op.leaves and type(result) is Tensor):
            return
        # These need more than a copy: they mark a cut, or pick one of several results.
        if op.cut or op.operands or (op.name in operations.SUMS and _adds_a_constant(sources)):
            return
        if len(call.recorded_calls) >= _MAX_RECORDED:
            call.recorded_calls.clear()
        self._origin_of(op)
        call.recorded_calls[key] = _Recorded(op, type(result.grad_fn), result.dtype)

    def is_left_out(
        self, operator: Operator, call: CallSite, args: Any, kwargs: dict[str, Any]
    ) -> bool:
        """Whether this is one of a line's many calls that prepare data, and needs no record.

        No graph is waiting for its backward pass, so the call cannot overwrite a saved tensor.
        """
        clock = self._clock
        # A summary after each write to one element would take time quadratic in the tensor's size.
        if not self._is_on or (self._records_all and not (operator.in_place and args)):
            return False
        if clock.graph_waits or self._escapes.pending or self._checkpoints:
            return False
        if call.counted != clock.phase:
            call.counted, call.turns = clock.phase, 0
        call.turns += 1
        if (
            call.turns <= RECORDED_TURNS
            or operator.call_type not in _PREPARES_DATA
            or operator.name in _MAKES_ALIAS
            or (kwargs and kwargs.get("requires_grad"))
        ):
            return False
        for tensor in tensors.gather((*args, *kwargs.values()) if kwargs else args):
            if type(tensor) is not Tensor or tensor.requires_grad:
                return False
            record = self._storages.find(tensor)
            if record and not record.holds_only_data:
                return False
        if self._records_all:
            for target in tensors.gather(args[:1]):
                self._data.note_written(operator.name, call.site, target)
        return True


def _is_like(shape: torch.Size, earlier: Op, call: CallSite) -> bool:
    """A batch of another length is still a repeat, and an empty one is not."""
    call.shape = shape
    return len(shape) == len(earlier.shape or ()) and 0 not in shape


def _adds_a_constant(sources: list[Op | None]) -> bool:
    """Whether an addend has been cut from the graph, as in a straight-through estimator."""
    return any(each and each.detached_leaves and not each.leaves for each in sources)
