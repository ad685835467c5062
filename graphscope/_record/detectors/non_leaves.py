"""Tensors that the program holds in place of a leaf which it has no name for."""

from __future__ import annotations

from torch import Tensor

from graphscope._facts.flow import Module
from graphscope._facts.incidents import NonLeafHeld
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, nodes


class NonLeaves(Detector):
    """Looks through modules' plain attributes and the program's variables."""

    doing = "looking for tensors that stand in for a leaf"
    writes = (NonLeafHeld,)

    @on(events.VariablesScanned)
    def variables_scanned(self, event: events.VariablesScanned) -> None:
        held: list[tuple[str, Module | None, object]] = [
            (name, module, value)
            for holder, module in self.state.modules()
            for name, value in compat.plain_attributes(holder)
        ]
        held.reverse()
        held += [(name, None, value) for name, value, _ in event.variables]
        earliest: dict[int, NonLeafHeld] = {}
        for name, module, value in held:
            if not issubclass(type(value), Tensor):
                continue
            assert isinstance(value, Tensor)
            is_view = compat.base_of(value) is not None
            node = nodes.node_of(value) if value.requires_grad and not is_view else None
            op = self.state.op_of_node(node) if node is not None else None
            if op is None or op.leaves.bit_count() != 1:
                continue
            leaf = self.facts.leaves.all[op.leaves.bit_length() - 1]
            best = earliest.get(leaf.index)
            if not leaf.name and op.shape == leaf.shape and (best is None or op.id < best.value.id):
                earliest[leaf.index] = NonLeafHeld(op.site, name, module, op)
        for incident in earliest.values():
            self.report(incident)
