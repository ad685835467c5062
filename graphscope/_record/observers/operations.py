"""The observer of ordinary operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._facts.incidents import Bypass, HookDropped
from graphscope._record import events
from graphscope._record.intercept import compat, nodes, norms, tensors
from graphscope._record.intercept.frames import NEVER, GradContext
from graphscope._record.intercept.operators import Invocation, Observation, Operands, Raised
from graphscope._record.observers.writes import InPlaceWrites
from graphscope._record.state.cuts import mark, note_added_back, sever
from graphscope._record.state.pack_hooks import SAVES, HookScope
from graphscope._record.state.shared import State
from graphscope._record.state.storages import storage_of

# An enum's attributes are slow to read.
_PAIRED, _PLAIN = Operands.PAIRED, GradContext.NONE
_MAX_VARIANTS = 256  # of one line, such as that of a sum over whichever experts were chosen
_SAMPLERS = {"normal", "bernoulli", "poisson"}


@dataclass(slots=True)
class _Finished:
    """An operation that has run, with its tensors sorted out."""

    invocation: Invocation
    operands: list[Tensor]
    sources: list[Op | None]  # of the operands, and then of numbers that came back into torch
    outputs: list[Tensor]
    written: Sequence[Tensor] = ()  # the operands whose version has changed
    scope: HookScope | None = None


class Operations:
    """Gives each result its `Op`, notes what was written, and emits what detectors asked for."""

    def __init__(self, state: State, in_place: InPlaceWrites) -> None:
        self._in_place = in_place
        self._facts = state.facts
        self._bus = state.bus
        self._computed = state.bus.names_wanted(events.Computed)
        self._first_called = state.bus.names_wanted(events.FirstCalled)
        self.records_all = state.bus.wants(events.OpRecorded)
        self._clock = state.clock
        self._schedule = state.schedule
        self._log = state.log
        self._data = state.data
        self._requests = state.requests
        self._flow = state.flow
        self._cuts = state.cuts
        self._grads = state.grads
        self._leaves = state.leaves
        self._storages = state.storages
        self._modules = state.modules
        self._flat_views = state.flat_views
        self._escapes = state.escapes
        self._saves = state.saves
        self._writes = state.writes

    def observe_routine(
        self, invocation: Invocation, operands: list[Tensor], sources: list[Op | None], result: Any
    ) -> Op | None:
        """Record a call that has returned, from a line that has run out of place before."""
        if type(result) is Raised:
            self._bus.emit(events.Refused(invocation.call.site, result.error, sources))
            return None
        if not (outputs := tensors.gather([result])):
            return None
        op = self._record(_Finished(invocation, operands, sources, outputs))
        if (name := invocation.operator.name) in self._computed:
            self._bus.emit(events.Computed(invocation, op, operands, sources, outputs), name)
        return op

    def announce_repeat(
        self,
        invocation: Invocation,
        op: Op,
        node: Any,
        operands: list[Tensor],
        sources: list[Op | None],
        output: Tensor,
    ) -> None:
        self._announce(invocation, op, node, operands, sources, output)
        self._flow.attach(node, op)
        if self.records_all:
            self._bus.emit(events.OpRecorded(invocation, op, operands, [output], [node]))
        if op.name in self._computed:
            self._bus.emit(events.Computed(invocation, op, operands, sources, [output]), op.name)

    def observe(self, invocation: Invocation) -> Observation:
        operator, site = invocation.operator, invocation.call.site
        if invocation.call.context is not _PLAIN:
            self._in_context(invocation)
        elif self._flat_views.pending:
            self._flat_views.match()
        operands, operand_rule = invocation.operands(), operator.operands
        source_of = self._flow.source
        sources = [source_of(operand, site) for operand in operands]
        versions = tensors.versions(operands)
        if not invocation.call.met and operator.name in self._first_called:
            self._bus.emit(events.FirstCalled(invocation, operands, sources), operator.name)

        scope = before = None
        in_function = False
        if torch.is_grad_enabled():
            if operator.saves_operands or compat.foreign_hooks():
                scope = self._saves.scope(operator, operands)
        elif in_function := self._cuts.in_function():
            self._cuts.function_call(invocation, self._clock.tick())
            self._saves.met_hooks |= compat.foreign_hooks() is not None
        if operator.in_place and operands:
            before = self._writes.fingerprint_before(operands[0], in_function=in_function)
            many = operand_rule is _PAIRED
            self._in_place.before(
                invocation, tensors.gather(invocation.args[:1]) if many else operands[:1]
            )

        may_write = operands and (operator.in_place or invocation.kwargs.get("inplace"))
        drops_hook = may_write and _is_hooked_view(operands[0])

        if scope is None:
            result = yield
        else:
            with scope:
                result = yield

        if type(result) is Raised:
            self._bus.emit(events.Refused(site, result.error, sources))
            return
        outputs = [result] if type(result) is Tensor else tensors.gather([result])
        written: list[Tensor] = []
        if (after := tensors.versions(operands)) != versions:
            written = _changed(invocation, operands, versions, after)
            outputs += [t for t in written if not _among(t, outputs)]
        if not outputs:
            return
        if self._escapes.pending:
            sources += self._escapes.returning(invocation, operands, sources)

        done = _Finished(invocation, operands, sources, outputs, written, scope)
        if self._cuts.samples:
            self._cuts.note_scoring(invocation, sources)
        op = self._record_pairs(done) if operand_rule is _PAIRED else self._record(done)
        if operator.name == "cudnn_rnn_flatten_weight":  # it moves them with no call to be seen
            for weight in operands:
                if leaf := self._leaves.find(weight):
                    self._leaves.moved(weight, leaf)
        if operator.name == "data" and (record := self._storages.of(result)):
            record.bypass = Bypass.DATA
        if drops_hook and op and op.leaves:
            self._facts.count(HookDropped(site, op))
        for tensor in written:
            self._in_place.wrote(invocation, tensor, op, before, in_function=in_function)
        if operator.name in self._computed:
            self._bus.emit(
                events.Computed(invocation, op, operands, sources, outputs), operator.name
            )
        if op and op.leaves and operator.is_plain and invocation.call.context is _PLAIN:
            invocation.call.routine = None if written else operator
        if not invocation.call.met:
            invocation.call.met = True
            self._bus.emit(events.FirstComputed(invocation, op, operands, sources, outputs))

    def _in_context(self, invocation: Invocation) -> None:
        context, args = invocation.call.context, invocation.args
        if context is GradContext.SHARDING:
            self._modules.meet(invocation.frame)
            if invocation.operator.name == "split":
                self._flat_views.splitting(args[0])
        elif (
            context is GradContext.SCALER
            and invocation.operator.name == "mul"
            and args[0].requires_grad
        ):
            self._grads.last_scaled, self._grads.scale = self._clock.tick(), norms.number(args[1])

    def _record_pairs(self, done: _Finished) -> Op | None:
        op, count = None, len(done.outputs)
        for i, output in enumerate(done.outputs):
            operands, sources = (
                done.operands[i::count],
                done.sources[i : len(done.operands) : count],
            )
            op = (
                self._record(replace(done, operands=operands, sources=sources, outputs=[output]))
                or op
            )
        return op

    def _record(self, done: _Finished) -> Op | None:
        """Give each new value its Op: one for those on the graph, and one for the others."""
        invocation, operands, sources = done.invocation, done.operands, done.sources
        graph_op = off_graph_op = None
        on_graph, off_graph, new_nodes = [], [], []
        for output in done.outputs:
            node = self.new_node(output, operands, done.written) if output.requires_grad else None
            if node is not None:
                if (known := self._flow.op_of(node)) and known is not graph_op:
                    continue  # an operand, handed back as it was
                graph_op = graph_op or self._on_graph(invocation, operands, sources, output, node)
                self._flow.attach(node, graph_op)
                on_graph.append(output)
                new_nodes.append(node)
                if done.scope:
                    node.metadata[SAVES] = done.scope.saves
                continue
            handed_back, is_written = _among(output, operands), _among(output, done.written)
            if handed_back and not is_written and invocation.operator.name != "detach_":
                continue
            off_graph_op = off_graph_op or self._off_graph(done, output)
            off_graph.append(output)
            if not handed_back and tensors.is_true_leaf(output):
                self._leaves.created(
                    output, invocation.call.site, None if off_graph_op.is_data else off_graph_op
                )
            elif off_graph_op.is_data:
                self._data.hold(output, off_graph_op, written=is_written)
            elif id(output) not in self._leaves.entries:
                self._flow.hold(output, off_graph_op)
        for op, outputs in ((graph_op, on_graph), (off_graph_op, off_graph)):
            if op and len(outputs) > 1:
                self._flow.note_results(op, outputs)
            if op and done.written:
                numbered = zip(op.operands or op.parents, operands, strict=False)
                op.overwrites = next((n for n, each in numbered if each is outputs[0]), None)
            if op and self.records_all:
                made = new_nodes if op is graph_op else [None] * len(outputs)
                self._bus.emit(events.OpRecorded(invocation, op, operands, outputs, made))
        op = graph_op or (None if off_graph_op is None or off_graph_op.is_data else off_graph_op)
        if op and not invocation.call.recorded:
            self._escapes.track(invocation.call)
        return op

    def new_node(
        self, output: Tensor, operands: list[Tensor], written: Sequence[Tensor] = ()
    ) -> Any:
        base = compat.base_of(output)
        if base is None:
            return nodes.node_of(output)
        if not _among(output, operands):
            self._flow.made_view(output)
        elif _among(output, written) or self._flow.is_stale(output, base):
            return nodes.node_of(base)  # a write to a view is a node of its base
        return nodes.node_of(output)

    def _on_graph(
        self,
        invocation: Invocation,
        operands: list[Tensor],
        sources: list[Op | None],
        output: Tensor,
        node: Any,
    ) -> Op:
        facts, call, name = self._facts, invocation.call, invocation.operator.name
        if (shape := tensors.shape_of(output)) != call.shape:
            call.shape = shape  # else one object does for all, and the collector has less to walk
        module_call = self._modules.current_call(invocation.frame)
        op = self._flow.derive(name, call.site, module_call, sources, call.shape, operands)
        op.dtype, op.grad_fn = tensors.dtype_name(output.dtype), type(node).__name__
        variant = hash((len(shape), *map(Tensor.dim, operands)))  # other ranks broadcast otherwise
        for position, operand in enumerate(operands):
            source = sources[position]
            if source is None or not source.leaves:
                self.watch_for_numpy(operand)
            if source is not None and source.leaf is None:
                variant += id(source.site)
            elif source is not None and source.leaves & ~facts.flow.used:
                facts.flow.used |= source.leaves
                self._leaves.first_used(operand)
        if variant not in call.variants and len(call.variants) < _MAX_VARIANTS:
            call.variants.add(variant)
            self._log.new_structure()
        if 0 in shape:
            facts.flow.got_empty |= op.leaves
        if op.detached_leaves and name in operations.SUMS:
            note_added_back([source for source in sources if source])
        if name in _SAMPLERS and not _takes_only_the_shape(invocation):
            mark(op, self._cuts.sampler(invocation))
        self._announce(invocation, op, node, operands, sources, output)
        self._flow.attach(node, op)
        return op

    def _announce(
        self,
        invocation: Invocation,
        op: Op,
        node: Any,
        operands: list[Tensor],
        sources: list[Op | None],
        output: Tensor,
    ) -> None:
        """Show an operation on the graph to the detectors that are to see it."""
        bus, clock, leaves, call = self._bus, self._clock, op.leaves, invocation.call
        is_new = call.leaves != leaves and (
            call.inspected == NEVER or bool(leaves & ~self._facts.paths.had_any_path)
        )
        is_due = is_new or call.inspected != clock.phase
        if is_due or call.asked_by or leaves & self._requests.leaves:
            askers = self._requests.take_askers(op, call) if call.asked_by or not is_due else None
            if is_due:
                call.inspected, call.leaves = clock.phase, leaves
                is_for_all = is_new or self._schedule.is_full or leaves & self._requests.leaves
                askers = None if is_for_all else call.followed_by.union(askers or ())
            event = events.OpInspected(invocation, op, node, operands, sources, output, is_new)
            bus.emit(event, only=askers)
        if call.has_wanted_nodes or call.operator is not invocation.operator:
            call.operator, call.has_wanted_nodes = invocation.operator, False
            for each in nodes.own_nodes(node, self._flow.key):
                if bus.wants((events.NodeMade, kind := nodes.name_of(each))):
                    call.has_wanted_nodes = True
                    bus.emit(events.NodeMade(invocation, op, each, kind, operands, output), kind)
            call.is_wanted = call.has_wanted_nodes or op.name in self._computed

    def watch_for_numpy(self, operand: Tensor) -> None:
        storage = storage_of(operand)
        if storage is not None and not storage.resizable():  # numpy's memory, or shared with it
            self._writes.expose(operand)

    def _off_graph(self, done: _Finished, output: Tensor) -> Op:
        invocation, sources = done.invocation, done.sources
        name, site, shape = invocation.operator.name, invocation.call.site, tensors.shape_of(output)
        module_call = self._modules.current_call(invocation.frame)
        op = self._flow.derive(name, site, module_call, sources, shape, done.operands)
        op.dtype, op.gradless = tensors.dtype_name(output.dtype), not torch.is_grad_enabled()
        if op.leaves:
            cut = self._cuts.explain(invocation, op.id)
            on_graph = (source for source in sources if source and source.leaves)
            cut.note_value(min(on_graph, key=lambda source: source.leaf is not None))
            sever(op, cut)
        elif op.is_data:
            op.sees_data |= math.prod(shape) > 1
        return op


def _takes_only_the_shape(sampler: Invocation) -> bool:
    """As `torch.bernoulli(x, p=0.5)` does."""
    return sampler.operator.name == "bernoulli" and (len(sampler.args) > 1 or "p" in sampler.kwargs)


def _is_hooked_view(tensor: Tensor) -> bool:
    return compat.base_of(tensor) is not None and compat.has_hooks(tensor)


def _among(tensor: Tensor, others: Sequence[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _changed(
    invocation: Invocation, operands: list[Tensor], old: list[int], new: list[int]
) -> list[Tensor]:
    """The operands that were written. Those that merely alias one have a new version too."""
    out = tensors.gather([invocation.kwargs.get("out")])
    changed = out or [t for t, was, now in zip(operands, old, new, strict=True) if was != now]
    distinct: dict[int, Tensor] = {}
    for tensor in changed:
        storage = storage_of(tensor)
        distinct.setdefault(id(tensor if storage is None else storage), tensor)
    return list(distinct.values())


# The observer of `.item()`, `.numpy()` and the other ways out of torch.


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
