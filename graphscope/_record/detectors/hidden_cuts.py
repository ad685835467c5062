"""Ways to lose a gradient that no operation shows by its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from graphscope._facts.flow import Cut, CutKind, Module, Op
from graphscope._facts.incidents import GraphCopiedIntoLeaf, NonLeafHeld
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, nodes

# Custom Functions whose backward returns None for an input that needs a gradient.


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
        cut.note_first_effect(op.site)
        cut.note_call(source.leaves, op.id)
        cut.note_loss(source.leaves, 0, self.state.now())


# Results of `create_graph=True` that are copied into a parameter, which drops their graph.


class CopiedGraphs(Detector):
    """Looks at the past of whatever is written into a parameter."""

    doing = "following a write to a parameter"
    writes = (GraphCopiedIntoLeaf,)

    @on(events.Written)
    def written(self, event: events.Written) -> None:
        for cut in event.source.detached_leaves if event.source and event.leaf.is_parameter else ():
            if cut.kind is CutKind.HIGHER_ORDER:
                self.report(GraphCopiedIntoLeaf(event.site, cut))


# Tensors that the program holds in place of a leaf which it has no name for.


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
