"""`memory=True`: following every storage, to find what is alive at a step's highest point.

A `TorchDispatchMode` would also show the temporaries inside each operation, but it changes some
gradients. So the total is taken after each operation, after each node of the backward pass, and
after each call that an optimizer makes.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.hooks import RemovableHandle

from graphscope._facts.memory import PeakFacts, Phase
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.detectors._ledger import Entry, Ledger, allocator_figure
from graphscope._record.intercept import compat, nodes, patches, tensors
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.frames import stack
from graphscope._record.state.shared import State


class Peak(Detector):
    """Keeps the highest point of all the steps. What comes before the first forward is set-up."""

    doing = "measuring the peak of memory"
    writes = (PeakFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._ledger = Ledger(self.state)
        self._has_begun = False
        self._highest = (False, 0)  # whether it was on an accelerator, and the bytes
        self._pending: PeakFacts | None = None  # a peak whose storages are still to be listed
        self._record: int | None = None  # the allocator's own peak, when the step began
        self._in_backward: list[RemovableHandle] = []

    def start(self, hooks: ExitStack) -> None:
        hooks.enter_context(patches.watch(UntypedStorage, "resize_", self.guarded(self._resizing)))

    def _resizing(self, storage: UntypedStorage, size: int) -> None:
        self._ledger.resize(storage, size)

    def _measure(self, phase: Phase, site: Site | None) -> None:
        device, total = self._ledger.fullest()
        if self._has_begun and (height := (device.type != "cpu", total)) > self._highest:
            self._highest = height
            self._ledger.mark()
            clock = self.state.clock
            step = clock.step_under_way if phase is Phase.FORWARD else clock.step
            allocated = allocator_figure(device, "memory_allocated")
            self._pending = PeakFacts([], str(device), step, phase, site, allocated)

    def _write_down(self) -> None:
        peak, before = self._pending, self._record
        device = torch.device(peak.device) if peak else self._ledger.fullest()[0]
        self._record = allocator_figure(device, "max_memory_allocated")
        if peak is None or self.facts.section(PeakFacts).failed:
            return
        # The allocator's peak includes the temporaries inside an operation. Resetting it would
        # change what the program reads, so it is this step's only if it has risen since.
        if self._record is not None and before is not None and self._record > before:
            peak.allocated = self._record
        self.facts.sections[PeakFacts] = replace(peak, alive=list(self._ledger.marked(device)))

    # Forward

    @on(events.OpRecorded)
    def recorded(self, event: events.OpRecorded) -> None:
        ledger, op = self._ledger, event.op
        for operand in event.operands:
            ledger.add_found(operand)
        for output in event.outputs:
            ledger.add(output, op.site)
        for last in filter(None, event.nodes):
            for node in nodes.own_nodes(last, self.state.key):
                ledger.add_saved(node, op.site)
        if not self._has_begun and (op.leaves or op.call):
            self._begin()
        self._measure(Phase.BACKWARD if compat.is_inside_backward() else Phase.FORWARD, op.site)

    def _begin(self) -> None:
        self._has_begun = True
        self._ledger.add_reachable(stack(sys._getframe(1)))
        self._record = allocator_figure(self._ledger.fullest()[0], "max_memory_allocated")

    # Backward

    @on(events.BeforeBackward)
    def before_backward(self, event: events.BeforeBackward) -> None:
        if not self._has_begun:
            self._begin()
        self._watch(event.backward)

    @on(events.BeforeInnerBackward)
    def before_inner_backward(self, event: events.BeforeInnerBackward) -> None:
        self._watch(event.backward)

    def _watch(self, this: events.Backward) -> None:
        leaves: dict[Node, Site | None] = {}
        for op, own in this.graph(self.state.key).items():
            for node in own:
                saved = self._ledger.add_saved(node, op.site)
                self._after(node, self._node_ran, op.site, saved if this.frees else [])
                leaves |= {
                    e: op.site for e in nodes.edges(node) if type(e) is compat.AccumulateGrad
                }
        for node, site in leaves.items():
            self._after(node, self._accumulated, site, node.variable)

    def _after(self, node: Node, hook: Any, *arguments: object) -> None:
        guarded = self.guarded(functools.partial(hook, *arguments))
        self._in_backward.append(node.register_hook(guarded))

    def _node_ran(self, site: Site | None, saved: list[Entry], *gradients: Sequence[Any]) -> None:
        """The node's own gradients, those that it was given, and what it saved are all alive."""
        for gradient in tensors.gather(gradients):
            self._ledger.add(gradient, site)
        self._measure(Phase.BACKWARD, site)
        for entry in saved:
            entry.released = self._ledger.now()

    def _accumulated(self, site: Site | None, leaf: Tensor, *_: object) -> None:
        """The total is not taken here, because torch may have copied the gradient for our sake."""
        self._ledger.add_parameter(leaf, site)

    @on(events.Recomputed)
    def recomputed(self, event: events.Recomputed) -> None:
        for output in event.outputs:
            self._ledger.add(output, event.site)
        self._measure(Phase.BACKWARD, event.site)

    @on(events.CheckpointUnpacked)
    def unpacked(self, event: events.CheckpointUnpacked) -> None:
        """This may be a result from inside a function, which the recompute did not show."""
        self._ledger.add_needed(event.tensor)

    @on(events.AfterBackward)
    def after_backward(self, event: events.AfterBackward) -> None:
        self._unhook()

    @on(events.BackwardFailed)
    def backward_failed(self, event: events.BackwardFailed) -> None:
        self._unhook()

    def _unhook(self) -> None:
        """DistributedDataParallel keeps the nodes of leaves, on which hooks would pile up."""
        while self._in_backward:
            self._in_backward.pop().remove()

    # The update

    @on(events.BeforeUpdate)
    def before_update(self, event: events.BeforeUpdate) -> None:
        self._add_held(event.update)

    @on(events.OptimizerComputed)
    def optimizer_computed(self, event: events.OptimizerComputed) -> None:
        for output in event.outputs:
            self._ledger.add(output, event.site.plain)
        self._measure(Phase.UPDATE, event.site)

    @on(events.AfterUpdate)
    def after_update(self, event: events.AfterUpdate) -> None:
        self._add_held(event.update)
        self._measure(Phase.UPDATE, event.update.site)
        if event.update.optimizer and not compat.is_inside_backward():
            self._write_down()
            self._pending = None
            self._ledger.end_step()

    def _add_held(self, update: events.Update) -> None:
        """A reducer, a compiled step or an unrecorded one may have replaced any of these."""
        for parameter, _ in update.held:
            self._ledger.add_parameter(parameter)
        if update.optimizer:
            self._ledger.add_state(update.optimizer, update.site)

    @on(events.Finishing)
    def finishing(self, event: events.Finishing) -> None:
        self._write_down()

    def release(self) -> None:
        self._unhook()
        super().release()
