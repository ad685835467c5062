"""From a tensor to the operation that made its value."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from graphscope._facts import gaps, operations
from graphscope._facts.flow import (
    BEFORE_THE_TRACE,
    NO_GRAPH,
    NOTHING_DETACHED,
    CutKind,
    ModuleCall,
    Op,
    Result,
    Shape,
    merge,
    union,
)
from graphscope._facts.places import Place, Site
from graphscope._facts.record import Facts
from graphscope._record import events
from graphscope._record.bus import Bus
from graphscope._record.intercept import compat, nodes, tensors
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.frames import Owner, owner_of
from graphscope._record.state.checkpoints import Checkpoints
from graphscope._record.state.clock import Clock
from graphscope._record.state.cuts import Cuts
from graphscope._record.state.gradients import GradState
from graphscope._record.state.leaves import Leaves, can_track
from graphscope._record.state.op_log import OpLog
from graphscope._record.state.storages import DataValues, Storages

_GOLDEN_RATIO = (1 + 5**0.5) / 2
_ORIGINALS = "graphscope.originals"
# When a node saved its tensors, if that was not at the time of its `Op`: at the start of a custom
# Function's forward, or in a recompute.
STARTED = "graphscope.started"
# torch makes these nodes by itself: after a write to the base of a view, or in gradcheck.
_REBUILT = operations.named("""
    AsStrided View UnsafeView Select Slice Alias T Transpose Permute Expand Squeeze Unsqueeze
    ReshapeAlias Unbind Split SplitWithSizes Diagonal Unfold ViewAsReal ViewAsComplex CopySlices
    UndefinedGrad
""")


class Flow:
    """Gives each value its `Op`, on the graph or off it. Every observer asks it."""

    def __init__(
        self,
        facts: Facts,
        bus: Bus,
        clock: Clock,
        log: OpLog,
        leaves: Leaves,
        storages: Storages,
        cuts: Cuts,
        grads: GradState,
        data: DataValues,
    ) -> None:
        self.key = object()  # under which a node's metadata holds its Op
        self.checkpoints = Checkpoints(clock)
        self._facts = facts
        self._bus = bus
        self._clock = clock
        self._log = log
        self._leaves = leaves
        self._storages = storages
        self._cuts = cuts
        self._grads = grads
        self._data = data
        self._first_node = self._first_recorded = compat.sequence_number()

    def skip_unrecorded(self) -> None:
        """`every=` has left out the nodes made so far, and has a gap of its own for that."""
        self._first_recorded = compat.sequence_number()

    def op_of(self, node: Node) -> Op | None:
        op: Op | None = node.metadata.get(self.key)
        return op

    def source(self, tensor: Tensor, site: Site) -> Op | None:
        """None for a value that owes nothing to any leaf."""
        if tensor.requires_grad:
            base = compat.base_of(tensor)
            if base is not None and self.is_stale(tensor, base):
                return self.source(base, site)
            node: Node = tensor.grad_fn if base is None else nodes.node_of(tensor)
            if node is not None:
                return node.metadata.get(self.key) or self._adopt_output(tensor, node, site)
            if entry := self._leaves.entries.get(id(tensor)):
                unmoved = entry.address == compat.address_of(tensor)
                return entry.op if unmoved else self._leaves.op_of(tensor)
            if original := self.checkpoints.input_of(tensor):
                return original
            if tensors.is_true_leaf(tensor):
                return self._leaves.op_of(tensor, site) if can_track(tensor) else None
        elif id(tensor) in self._leaves.entries or _is_parameter(tensor):
            return self._leaves.op_of(tensor) if can_track(tensor) else None
        return self.off_graph_source(tensor)

    def known_source(self, tensor: Tensor) -> Op | None:
        """The same as `source` for a value that has been recorded, and None for any other."""
        if entry := self._leaves.entries.get(id(tensor)):
            return entry.op
        if not tensor.requires_grad:
            return self.off_graph_source(tensor)
        base = compat.base_of(tensor)
        node = nodes.node_of(base if base is not None and self.is_stale(tensor, base) else tensor)
        return None if node is None else self.op_of(node)

    def is_stale(self, view: Tensor, base: Tensor) -> bool:
        """Whether a view's memory may have been written since it was made.

        Reading its `grad_fn` would then build a node ahead of torch, which reorders the backward
        and changes the gradients' last bits.
        """
        version = compat.version_of(view) if base.requires_grad else 0
        record = self._storages.find(view) if version else None
        return bool(version) and not (record and record.views.get(id(view)) == version)

    def made_view(self, view: Tensor) -> None:
        version = compat.version_of(view)
        if version and (record := self._storages.of(view)):
            record.note_view(view, version)

    def off_graph_source(self, tensor: Tensor) -> Op | None:
        record = self._storages.find(tensor)
        return record.aliases.get(id(tensor), record.content) if record else None

    def is_recorded_data(self, tensor: Tensor) -> bool:
        """Whether a recorded operation made this tensor, which owes nothing to any leaf."""
        op = self._data.find(tensor)
        return op is not None and op.site is not None

    def derive(
        self,
        name: str,
        site: Site | None,
        call: ModuleCall | None,
        sources: Sequence[Op | None],
        shape: Shape | None = None,
        operands: Sequence[Tensor] = (),
    ) -> Op:
        """Create an `Op` whose leaf sets are the union of its inputs'. Only data has no source."""
        leaves, detached, parents, inputs = 0, NOTHING_DETACHED, [], []
        oldest, start, picks = NO_GRAPH, self._log.graph.start, False
        sees_data = False
        for position, source in enumerate(sources):
            if source is None:
                if position >= len(operands):
                    continue
                source = self._data.op_of(operands[position])
            parents.append(source.id)
            inputs.append(source)
            if source.id < start:
                self._log.include(source)
            sees_data = sees_data or source.sees_data
            if source.results:
                picks = True
            if call and source.leaf is not None:
                self._facts.flow.used_in_forward |= 1 << source.leaf
            if source.detached_leaves and source.detached_leaves is not detached:
                detached = merge(detached, source.detached_leaves)
            if source.leaves:
                leaves = leaves | source.leaves if leaves else source.leaves
                if source.oldest_op_id < oldest:
                    oldest = source.oldest_op_id
        now = self._clock.tick()
        oldest = min(oldest, now)
        op = Op(now, name, site, call, tuple(parents), shape, leaves, detached, oldest)
        op.sees_data = sees_data
        if picks:
            op.operands = tuple(map(_result_id, inputs, [*operands, *[None] * len(inputs)]))
        if self.checkpoints.running:
            self.checkpoints.place(op, sources, operands)
        self._log.append(op)
        return op

    def note_results(self, op: Op, outputs: list[Tensor]) -> None:
        """It has several. The checks go by the operation, and only the report tells them apart."""
        ids = [each.id for each in op.results]  # a recompute has those of its forward pass
        if len(ids) != len(outputs):
            ids = [op.id, *(self._clock.tick() for _ in outputs[1:])]
        op.results = tuple(
            Result(number, tensors.shape_of(each), tensors.dtype_name(each.dtype))
            for number, each in zip(ids, outputs, strict=True)
        )
        op.result_ids = dict(zip(map(id, outputs), ids, strict=True))

    def attach(self, node: Node, op: Op) -> None:
        metadata = node.metadata
        metadata[self.key] = op
        # Every long path needs some pinned nodes, and pinning all would burden the collector.
        # Multiples of an irrational number pick one node in eight, in a loop of any period.
        if op.id * _GOLDEN_RATIO % 1 < 1 / 8:
            nodes.pin(node)
        if op.checkpoint:  # its id is that of the forward pass, and it has only saved just now
            metadata[STARTED] = self._clock.tick()
        else:
            self._clock.last_graph_op = op.id

    def hold(self, tensor: Tensor, op: Op) -> None:
        """Remember a value that is off the graph."""
        op.oldest_op_id = NO_GRAPH
        if record := self._storages.of(tensor):
            record.hold(tensor, op)

    def _adopt_output(self, tensor: Tensor, node: Node, met: Site) -> Op | None:
        if nodes.name_of(node) == compat.REPLICATES:
            return self._original_of(tensor, node)
        op = self.adopt(node, met=met)
        op.shape, op.dtype = tensors.shape_of(tensor), tensors.dtype_name(tensor.dtype)
        self._bus.emit(events.NodeAdopted(op, node, tensor), op.name)
        inside = self.off_graph_source(tensor) if compat.function_of(node) else None
        if inside:
            # Its backward may reach what its forward used, as a reentrant checkpoint's does.
            behind = dict(inside.detached_leaves)
            for cut, mask in inside.detached_leaves.items():
                if cut.kind is CutKind.FUNCTION and (cut.site == op.site or inside.checkpoint):
                    op.leaves |= mask
                    self._facts.flow.used |= mask
                    if inside.checkpoint:
                        del behind[cut]  # the recompute will show which cuts there really are
            op.detached_leaves = merge(op.detached_leaves, behind)
        return op

    def _original_of(self, replica: Tensor, node: Node) -> Op | None:
        """One node copies all the parameters, and would give each copy a path to them all."""
        if (_ORIGINALS, self.key) not in node.metadata:
            ops = node.metadata[_ORIGINALS, self.key] = [
                self.edge_source(e) for e, _ in nodes.pin(node)
            ]
            self._facts.flow.replicated |= union(op.leaves for op in ops if op)
        originals: list[Op | None] = node.metadata[_ORIGINALS, self.key]
        return originals[replica.output_nr % len(originals)]

    def adopt(self, root: Node, site: Site | None = None, met: Site | None = None) -> Op:
        """Give an Op to each node behind `root` that was made unseen, at `site` or before `met`."""
        key, todo = self.key, [root]
        while todo:
            node = todo[-1]
            if key in node.metadata:
                todo.pop()
            elif unknown := [n for n in nodes.inputs(node) if key not in n.metadata]:
                todo += sorted(unknown, key=compat.sequence_number_of, reverse=True)  # as they ran
            else:
                self._adopt_one(todo.pop(), site, met)
        adopted: Op = root.metadata[key]
        return adopted

    def _adopt_one(self, node: Node, site: Site | None, met: Site | None) -> None:
        sources = [self.edge_source(edge) for edge, _ in nodes.pin(node)]
        name, number = nodes.name_of(node), compat.sequence_number_of(node)
        function = compat.function_of(node)
        applied = self._cuts.applied.pop(number, None) if function else None
        op = self.derive(name, applied[0] if applied else site, None, sources)
        op.grad_fn, op.sees_data = node.name(), True  # its other operands are unknown
        if site and not function:  # a node that `autograd.grad(create_graph=True)` has made
            op.shape = compat.output_shape(node)
        self._facts.flow.used |= op.leaves
        self.attach(node, op)
        if applied:
            op.oldest_op_id = min(op.oldest_op_id, applied[2])
            node.metadata[STARTED] = applied[2]
        if name == compat.MODULE_HOOK:
            self._grads.hooked |= op.leaves
        if name == compat.COMPILED:
            self._facts.gap(gaps.CompiledRegion(site=met, hides_ops=True))
        elif function and (backward := _own_backward(function)):
            self._facts.flow.custom_backwards[op.grad_fn] = backward
            self._bus.emit(events.FunctionApplied(op, node, function, Site(backward), sources))
        elif not (function or site or name in _REBUILT):
            self._unseen(op, number)

    def edge_source(self, edge: Node | None) -> Op | None:
        if edge is None:
            return None
        if type(edge) is compat.AccumulateGrad:
            leaf = edge.variable
            return self.checkpoints.input_of(leaf) or self._leaves.entry(leaf).op
        return self.op_of(edge)

    def _unseen(self, op: Op, sequence_number: int) -> None:
        if sequence_number < self._first_node:
            op.oldest_op_id = BEFORE_THE_TRACE
            self._facts.gap(gaps.EARLY_NODES)
        elif sequence_number >= self._first_recorded:
            self._facts.gap(gaps.UNSEEN_NODES)

    def mark_cuts_upstream_of_loss(self, root: Op) -> None:
        """Note, on each cut in its past, that a backward begins at this value."""
        for cut, mask in root.detached_leaves.items():
            cut.note_loss(mask, root.leaves, self._clock.tick())


def _result_id(source: Op, operand: Tensor | None) -> int:
    return source.result_ids.get(id(operand), source.id) if source.result_ids else source.id


def _is_parameter(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)  # which alone is slow


def _own_backward(function: Any) -> Place | None:
    """Where a custom Function's backward was written, unless torch wrote it."""
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    if code is None or owner_of(code.co_filename) not in (Owner.USER, Owner.LIBRARY):
        return None
    return Place(code.co_filename, code.co_firstlineno, function=code.co_qualname)
