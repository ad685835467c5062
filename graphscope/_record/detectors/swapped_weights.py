"""An optimizer that holds the copies which a wrapper puts into a model only for its passes."""

from __future__ import annotations

from graphscope._facts.incidents import WorkingCopiesHeld
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat


class SwappedWeights(Detector):
    """Looks at the model's own slots when a gradient has arrived, and an optimizer lacks it.

    FSDP2 gathers its weights for forward, and moves their gradients to its shards after backward.
    """

    doing = "comparing an optimizer's tensors with the model's"
    writes = (WorkingCopiesHeld,)

    @on(events.AfterUpdate)
    def after_update(self, event: events.AfterUpdate) -> None:
        update = event.update
        if update.fact is None or not self.state.schedule.is_full_step:
            return
        lacking = [
            (tensor, leaf)
            for tensor, leaf in update.held
            if leaf.bit & update.unapplied and tensor.grad is None
        ]
        modules = {fact: module for module, fact in self.state.modules()} if lacking else {}
        copies = originals = 0
        for tensor, leaf in lacking:
            module = modules.get(leaf.module) if leaf.module else None
            own = None if module is None else compat.own_parameters(module).get(leaf.name)
            if own is not None and own is not tensor and own.grad is not None:
                copies |= leaf.bit
                originals |= (self.state.leaf_of(own) or leaf).bit
        if copies:
            self.report(WorkingCopiesHeld(update.site, update.fact, copies, originals))
