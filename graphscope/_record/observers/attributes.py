"""Observers of `.grad`, `.data` and `.requires_grad`, and of new leaves."""

from __future__ import annotations

import sys

from torch import Tensor, nn

from graphscope._facts.flow import CutKind
from graphscope._facts.incidents import Bypass, Write
from graphscope._record import events
from graphscope._record.intercept import compat, fingerprints, nodes
from graphscope._record.intercept.frames import GradContext, stack
from graphscope._record.intercept.operators import Invocation, Observation, Raised
from graphscope._record.observers.meters import GradMeter
from graphscope._record.observers.updates import Updates
from graphscope._record.state.cuts import sever
from graphscope._record.state.leaves import can_track
from graphscope._record.state.shared import State
from graphscope._record.state.storages import storage_of


class Attributes:
    """The mode calls it for a tensor's attributes, and the patches for what no mode is shown."""

    def __init__(self, state: State, updates: Updates, meter: GradMeter) -> None:
        self._meter = meter
        self._state = state
        self._updates = updates
        self._facts = state.facts
        self._bus = state.bus
        self._flow = state.flow
        self._grads = state.grads
        self._leaves = state.leaves
        self._storages = state.storages

    def observe_get_grad(self, invocation: Invocation) -> Observation:
        gradient = yield
        (tensor,), site, context = invocation.args, invocation.call.site, invocation.call.context
        grads = self._grads
        if context is GradContext.OPTIMIZER:
            self._updates.optimizer_reads()
            return
        if context is GradContext.ZERO_GRAD:
            self._updates.clearing(invocation, self._leaves.find(tensor))
        if isinstance(gradient, Raised):
            return
        leaf = self._leaves.find(tensor)
        self._bus.emit(events.GradRead(site, context, tensor, leaf, gradient))
        if leaf is None:
            if gradient is not None and (retained := self._flow.source(tensor, site)):
                grads.read(retained.leaves)  # the backward was for this, as in Grad-CAM
            return
        if context is GradContext.ZERO_GRAD and leaf.bit & grads.unapplied & ~grads.stepping:
            self._updates.notice_unseen(tensor, site)
        if gradient is not None and (record := self._storages.of(gradient)):
            record.gradient_of |= leaf.bit
        if context is GradContext.CLIP and compat.is_clipping(stack(invocation.frame)):
            self._meter.clipping()
            grads.clip(leaf.bit, site.plain)
        elif context is GradContext.SCALER:
            grads.unscale(leaf.bit)
        elif context is not GradContext.ZERO_GRAD and gradient is not None:
            grads.read(leaf.bit)
            if leaf.bit & ~self._facts.grads.held and context is GradContext.NONE:
                self._state.data.note_written("grad", site, gradient)
            if leaf.bit & grads.unapplied & ~self._facts.grads.held:
                self._meter.read(leaf, gradient)

    def observe_hook(self, invocation: Invocation) -> Observation:
        tensor = invocation.args[0]
        if isinstance((yield), Raised) or not (
            source := self._flow.source(tensor, invocation.call.site)
        ):
            return
        if source.leaf is None:
            self._grads.hooked |= source.leaves
        elif self._leaves.find(tensor):
            self._grads.hook(source.leaf, invocation.call.site.plain)
            self._leaves.hooked_by_program(tensor)

    def observe_grad_mode(self, invocation: Invocation) -> Observation:
        """It is all that shows of a clip that is given no parameters."""
        site = invocation.call.site
        in_clip_file = site.torch_frame and site.torch_frame.file.endswith("clip_grad.py")
        if in_clip_file and compat.is_clipping(stack(invocation.frame)):
            self._grads.clip(0, site.plain)
        return self._state.cuts.observe_grad_mode(invocation)

    def observe_set_grad(self, invocation: Invocation) -> Observation:
        tensor, *value = invocation.args
        if isinstance((yield), Raised) or not can_track(tensor):
            return
        assigns, site = value and value[0] is not None, invocation.call.site
        unapplied = self._grads.unapplied
        if assigns and tensor.is_leaf:
            leaf = self._leaves.entry(tensor).leaf
            self._grads.assign(leaf.bit)
        elif not assigns and (known := self._leaves.find(tensor)):
            leaf = known
            self._grads.clear(leaf.bit, site, to_none=True)
        else:
            return
        self._updates.gradient_changed(site, leaf.bit, leaf.bit & unapplied)

    def observe_set_data(self, invocation: Invocation) -> Observation:
        """`x.data = new` changes what a graph saved under it, with no version to show it."""
        tensor, new = invocation.args
        if not (can_track(tensor) and isinstance(new, Tensor)):
            yield
            return
        site, old = invocation.call.site, storage_of(tensor)
        source = self._flow.source(new, site)
        before = (
            fingerprints.fingerprint(old)
            if old is not None and self._state.clock.graph_waits
            else None
        )
        earlier, leaf = self._storages.find(tensor), self._leaves.find(tensor)
        if leaf:
            leaf.cast_at = site.plain if new.dtype != tensor.dtype else leaf.cast_at
            self._updates.writing_leaf(leaf, tensor, site)
        if isinstance((yield), Raised):
            return
        record = self._storages.of(tensor)
        if record is None or record is earlier:
            return
        if earlier:
            record.gradient_of |= earlier.gradient_of
            self._grads.edit(earlier.gradient_of)
            self._updates.gradient_changed(
                site, earlier.gradient_of, earlier.gradient_of & self._grads.unapplied
            )
            record.unchecked = earlier.unchecked[:]
        self._state.writes.unchecked(record, Write(site, "data ="), Bypass.DATA, before)
        if leaf:
            self._leaves.moved(tensor, leaf)
            self._updates.wrote_leaf(leaf, tensor, site, source, whole=True)

    def observe_requires_grad(self, invocation: Invocation) -> Observation:
        tensor, site = invocation.args[0], invocation.call.site
        if not can_track(tensor) or nodes.node_of(tensor) is not None:
            yield
            return
        known = self._leaves.find(tensor) is not None or isinstance(tensor, nn.Parameter)
        if known:
            self._leaves.entry(tensor)  # while its old state still shows
        source = None if known else self._flow.off_graph_source(tensor)
        if isinstance((yield), Raised):
            return
        if known:
            self._leaves.toggled(tensor, site)
        elif tensor.requires_grad:
            self._leaves.created(tensor, site, source)

    def wrapped(self, leaf: Tensor, data: object, name: str) -> None:
        """`nn.Parameter(data)` or `Variable(data)`, neither of which a mode is shown."""
        frame = sys._getframe(1)
        if self._updates.sampler:
            self._updates.sampler.wake()
        site = self._state.frames.site(frame)
        source = self._flow.source(data, site) if isinstance(data, Tensor) else None
        if source and source.leaves:
            source = self._flow.derive(name, site, None, [source])
            source.shape = leaf.shape
            sever(source, self._facts.flow.cut(CutKind.EXPLICIT, name, site))
        if isinstance(leaf, nn.Parameter) or leaf.requires_grad:
            made = self._leaves.created(leaf, site, source)
            made.made_in_forward = self._state.modules.inside_forward(frame)
            if not leaf.requires_grad:
                made.frozen_at = site
        elif source:
            self._flow.hold(leaf, source)

    def module_assigned(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """torch calls this just before it sets the attribute."""
        if child is not None:
            old = compat.own_modules(parent).get(name)
            self._state.modules.module_assigned(parent, name, child)
            self._bus.emit(events.ModuleAssigned(parent, name, child, old, sys._getframe(1)))
