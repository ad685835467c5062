"""The observer of `backward` and `autograd.grad`."""

from __future__ import annotations

import inspect
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from graphscope._facts import gaps
from graphscope._facts.chain import Loss
from graphscope._facts.flow import NOTHING_DETACHED, Checkpoint, CutKind, LeafSet, Op, merge, union
from graphscope._facts.graph import Saved, walk
from graphscope._facts.training import Accumulation, Leaf
from graphscope._record import events
from graphscope._record.events import Backward
from graphscope._record.identify import scan_variables
from graphscope._record.intercept import compat, nodes, tensors
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.frames import stack
from graphscope._record.intercept.norms import DeferredScalar
from graphscope._record.intercept.operators import Invocation, Observation, Raised
from graphscope._record.intercept.variables import local_variables
from graphscope._record.observers.meters import GradMeter
from graphscope._record.state.cuts import mark, sever
from graphscope._record.state.pack_hooks import SAVES
from graphscope._record.state.schedule import is_early_or_doubled
from graphscope._record.state.shared import State

_ALWAYS_SCANNED = 16
_MAX_TURNS = 8  # of one line in a loop, whose saved tensors the picture lists


class Backwards:
    """Notes what each backward reaches and fills. The mode calls it."""

    def __init__(self, state: State, meter: GradMeter, failed: Callable[[], None]) -> None:
        """`failed` is called after a backward has raised."""
        self._state = state
        self._paths = state.facts.paths
        self._meter = meter
        self._failed = failed
        self._structures = 0  # of losses, so far
        self._running: list[Backward] = []  # several if threads train side by side

    def observe(
        self, invocation: Invocation, ready: Callable[[FrameType], None] | None = None
    ) -> Observation:
        """`ready` may open a debugger, so the loss is read first, even from a device."""
        state, clock = self._state, self._state.clock
        with state.guard.lock:
            self.collect_strays()
            this = self._describe(invocation)
        try:
            with state.guard.lock:
                self._running.append(this)
                self._begin(this, invocation)
            if ready:
                state.scalars.flush()
                ready(invocation.frame)
            result = yield
        finally:
            with state.guard.lock:
                self._running[:] = [each for each in self._running if each is not this]
                clock.backward_returns()
                state.requests.backward_returned(this.root.leaves)
        with state.guard.lock:
            if isinstance(result, Raised):
                self._fail(this, result.error)
            else:
                self._succeed(this, result)
        if isinstance(result, Raised):
            self._failed()

    def _describe(self, invocation: Invocation) -> Backward:
        flow, site, kwargs = self._state.flow, invocation.call.site, invocation.kwargs
        outputs = tensors.gather(invocation.args[:1])
        ends = [flow.source(output, site) for output in outputs]
        inputs = [(tensor, flow.source(tensor, site)) for tensor in _inputs(invocation)]
        creates, retains = bool(kwargs.get("create_graph")), kwargs.get("retain_graph")
        root = ends[0] if len(ends) == 1 and ends[0] else flow.derive("outputs", site, None, ends)
        accumulates = invocation.operator.name == "backward"
        clock, scaling = self._state.clock, self._state.grads.last_scaled
        by_scaler = root.site is not None and "GradScaler." in root.site.via
        scaled = by_scaler or clock.last_backward < scaling < root.id
        clock.backward_begins((site, root.site), root.leaves)
        return Backward(
            site,
            root,
            outputs,
            ends,
            [node for output in outputs if (node := nodes.node_of(output)) is not None],
            inputs,
            _needs([op for _, op in inputs if op]),
            accumulates=accumulates,
            is_loss=accumulates or any(self._is_parameter(op) for _, op in inputs),
            creates_graph=creates,
            frees=not (creates if retains is None else retains),
            loss=Loss(site, root, clock.step_or_pass, scaled),
        )

    def _is_parameter(self, op: Op | None) -> bool:
        leaves = self._state.facts.leaves.all
        return op is not None and op.leaf is not None and leaves[op.leaf].is_parameter

    def _begin(self, this: Backward, invocation: Invocation) -> None:
        state, root = self._state, this.root
        self._paths.asked_about |= union(op.leaves for _, op in this.inputs if op)
        state.flow.mark_cuts_upstream_of_loss(root)
        state.optimizers.settle()
        if state.log.backward_begins([end for end in this.ends if end], is_loss=this.accumulates):
            self._structures += 1
            # Each search is of all the variables, and a sweep may train hundreds of models.
            if self._structures <= _ALWAYS_SCANNED or is_early_or_doubled(self._structures):
                scan_variables(state, stack(invocation.frame))
            state.log.graph.saved |= self._saved(this)
        state.leaves.note_trainable()
        if root.oldest_op_id <= state.writes.last_exposed:
            self._compare_shared(this)
        self._meter.loss(this)
        state.bus.emit(events.BeforeBackward(this))

    def begin_inner(self, results: list[Tensor], checkpoint: Checkpoint) -> None:
        """A reentrant checkpoint has recomputed these, and is about to differentiate them."""
        state, flow = self._state, self._state.flow
        ends = [flow.source(result, checkpoint.site) for result in results]
        op = flow.op_of(compat.running_node())
        if op is None or not any(ends):
            return
        # The checkpoint's node now only hands on its results, which lead to its inputs.
        op.parents, op.operands = tuple(end.id for end in ends if end), ()
        op.returns = checkpoint
        root = structs.replace(op, leaves=0, detached_leaves=NOTHING_DETACHED)
        for end in filter(None, ends):
            root.leaves |= end.leaves
            root.detached_leaves = merge(root.detached_leaves, end.detached_leaves)
        # The cuts that lie before the checkpoint were counted when the outer backward began.
        before = op.detached_leaves
        inner = {c: m for c, m in root.detached_leaves.items() if m & ~before.get(c, 0)}
        flow.mark_cuts_upstream_of_loss(structs.replace(root, detached_leaves=inner))
        running = reversed(self._running)
        outer = next((each for each in running if each.root.leaves & op.leaves), self._running[-1])
        found = [node for result in results if (node := nodes.node_of(result)) is not None]
        this = replace(outer, root=root, outputs=results, ends=ends, nodes=found, notes={})
        state.log.inner_backward_begins()
        state.bus.emit(events.BeforeInnerBackward(this, outer))

    def _saved(self, this: Backward) -> dict[int, list[Saved]]:
        """What each operation keeps for backward, for the full picture."""
        found: dict[int, list[Saved]] = {}
        graph = this.graph(self._state.flow.key) if self._state.saves.may_read_slots() else {}
        turns = Counter[object]()
        for op in sorted(filter(this.needs, graph), key=lambda each: each.id):
            turns[op.site, op.module] += 1
            if turns[op.site, op.module] > _MAX_TURNS:
                continue
            for slot, value in (pair for node in graph[op] for pair in compat.saved_values(node)):
                if isinstance(value, Tensor):
                    size = value.numel() * value.element_size()
                    (version,) = tensors.versions([value])
                    entry = Saved(slot, tensors.shape_of(value), version, size)
                    found.setdefault(op.id, []).append(entry)
        return found

    def _compare_shared(self, this: Backward) -> None:
        """Look for changes through numpy in what was saved, which backward is about to read."""
        state, is_readable = self._state, self._state.saves.may_read_slots()
        records = set()
        for node, _, _ in this.walk(state.flow.key):
            values = tensors.gather(v for _, v in compat.saved_values(node)) if is_readable else []
            hooked = (save.record for save in node.metadata.get(SAVES, ()))
            records |= {*map(state.storages.find, values), *hooked}
        for record in records:
            if record and record.is_shared_with_numpy:
                state.writes.compare(record)

    def _succeed(self, this: Backward, result: Any) -> None:
        state, paths, root = self._state, self._paths, this.root
        filled, arrivals = self._arrivals(
            root.leaves if state.clock.running else -1, state.facts.flow.replicated & ~root.leaves
        )
        if this.accumulates:
            paths.last_filled = filled
            if this.inputs:
                paths.left_out[this.site] = paths.left_out.get(this.site, 0) | root.leaves & ~filled
            lines = (root.site, state.facts.leaves.loss_identity(root.leaves))
            accumulation = Accumulation(this.site, filled, frozenset(this.detached_terms), lines)
            state.grads.fill(accumulation, scaled=this.loss.scaled)
            state.escapes.settle()
            if this.creates_graph:
                self._record_gradients(this, _accumulated(this))
        else:
            self._record_gradients(this, result)
        if not this.is_full and (this.accumulates or this.creates_graph):
            paths.had_path |= root.leaves
        paths.had_any_path |= root.leaves
        self._meter.arrived(arrivals, accumulates=this.accumulates)
        state.bus.emit(events.AfterBackward(this, filled, result))
        state.clock.backward_succeeded(full=this.is_full, frees=this.frees)

    def _fail(self, this: Backward, error: BaseException) -> None:
        self._arrivals(this.root.leaves if self._state.clock.running else -1)
        self._paths.had_path |= this.root.leaves
        self._state.clock.backward_failed()
        this.nodes[:0] = _inner_roots(error)
        this.notes.pop(nodes.by_op, None)
        self._state.bus.emit(events.BackwardFailed(this, error))

    def _record_gradients(self, this: Backward, gradients: Iterable[Tensor | None]) -> None:
        """The results of `autograd.grad`, and a `.grad` with a graph, are values like any other."""
        flow, cut = self._state.flow, self._state.facts.flow.cut
        for gradient in gradients:
            if gradient is None:
                continue
            node = nodes.node_of(gradient)
            if node is not None:
                op = flow.adopt(node, this.site)
                mark(op, cut(CutKind.HIGHER_ORDER, "create_graph", this.site))
            elif this.creates_graph:
                continue  # the function is linear, and its slope a true constant
            else:
                op = flow.derive("grad", this.site, None, [this.root])
                flow.hold(gradient, sever(op, cut(CutKind.FIRST_ORDER, "grad", this.site)))
            op.shape = tensors.shape_of(gradient)

    def _arrivals(
        self, mine: LeafSet, zero_filled: LeafSet = 0
    ) -> tuple[LeafSet, list[tuple[Leaf, DeferredScalar]]]:
        """The leaves among these that got a gradient. The others' are another thread's."""
        arrivals = self._state.leaves.pop_received_grads(mine, zero_filled)
        filled = union(leaf.bit for leaf, _ in arrivals)
        self._paths.got_gradient |= filled
        return filled, arrivals

    def collect_strays(self) -> None:
        """Gradients that arrived outside any backward we saw."""
        state = self._state
        with state.guard.lock:
            if state.leaves.arrivals and not state.clock.running:
                filled, arrivals = self._arrivals(-1)
                state.grads.fill(Accumulation(None, filled))
                state.clock.unseen_backward()
                state.facts.gap(gaps.UNSEEN_BACKWARD)
                self._meter.arrived(arrivals, accumulates=True)
                state.bus.emit(events.AfterBackward(None, filled))


def _accumulated(this: Backward) -> list[Tensor | None]:
    """The `.grad` of each leaf that a backward has reached."""
    reached = walk(this.nodes, nodes.edges)
    return [node.variable.grad for node in reached if type(node) is compat.AccumulateGrad]


def _inner_roots(error: BaseException) -> Iterator[Node]:
    """Where the backward passes began that this error came out of, such as a checkpoint's own."""
    backward = inspect.unwrap(torch.autograd.backward).__code__
    calls = [
        frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code is backward
    ]
    for frame in reversed(calls[1:]):
        for root in tensors.gather([local_variables(frame).get("tensors")]):
            if (node := nodes.node_of(root)) is not None:
                yield node


def _inputs(invocation: Invocation) -> list[Tensor]:
    is_grad = invocation.operator.name == "grad"
    given = invocation.args[1] if is_grad else invocation.kwargs.get("inputs")
    return tensors.gather(given.values() if isinstance(given, dict) else [given])


def _needs(inputs: list[Op]) -> Callable[[Op], bool]:
    """Whether a backward for these inputs runs an operation's nodes."""
    if not inputs:
        return lambda op: True
    leaves = union(op.leaves for op in inputs if op.leaf is not None)
    inner = [op for op in inputs if op.leaf is None]
    return lambda op: bool(op.leaves & leaves) or any(op.id > each.id for each in inner)
