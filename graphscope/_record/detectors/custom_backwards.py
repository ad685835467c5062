"""Custom Functions whose backward returns None for an input that needs a gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphscope._facts.flow import Cut, CutKind, Op
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on


class CustomBackwards(Detector):
    """Hooks the node of each Function that torch did not write."""

    doing = "watching a custom backward"
    writes = (Cut,)

    @on(events.FunctionApplied)
    def applied(self, event: events.FunctionApplied) -> None:
        op, name, site, sources = event.op, event.function.__name__, event.backward, event.sources

        def check(grad_inputs: Sequence[Any], grad_outputs: Sequence[Any]) -> None:
            for gradient, source in zip(grad_inputs, sources, strict=False):
                if gradient is None and source and any(each is not None for each in grad_outputs):
                    self._dropped(op, source, name, site)

        self.hook(event.node, check)

    def _dropped(self, op: Op, source: Op, name: str, backward: Site) -> None:
        cut = self.facts.flow.cut(CutKind.BACKWARD_NONE, name, backward)
        cut.effect, cut.latest = op.site, op.id
        cut.count += 1
        cut.leaves |= source.leaves
        cut.in_loss |= source.leaves
        cut.last_loss = self.state.now()
        cut.first_loss = cut.last_loss if cut.count == 1 else cut.first_loss
