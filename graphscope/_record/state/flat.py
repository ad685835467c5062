"""Parameters that take part in the forward pass as views of one flat tensor, as under FSDP1."""

from __future__ import annotations

import functools
import weakref
from typing import NamedTuple

from torch import Tensor, nn

from graphscope._facts.training import Leaf
from graphscope._record.intercept import compat, nodes, tensors
from graphscope._record.state.flow import Flow
from graphscope._record.state.leaves import Leaves
from graphscope._record.state.modules import Modules


class _Slot(NamedTuple):
    """Where one view is about to be put."""

    module: weakref.ref[nn.Module]
    name: str
    flat: Leaf


class FlatViews:
    """Makes each view count as a leaf of its own, or a cut would hide among the flat gradient."""

    def __init__(self, leaves: Leaves, modules: Modules, flow: Flow) -> None:
        self.pending: list[_Slot] = []  # `Operations` has them matched before the next operation
        self._leaves = leaves
        self._modules = modules
        self._flow = flow

    def splitting(self, flat: Tensor) -> None:
        for module, name, original in compat.flattened_in(flat):
            fact, whole = self._modules.fact(module), self._leaves.entry(flat).leaf
            if original is not None:
                leaf = self._leaves.entry(original).leaf
                leaf.module, leaf.name, fact.slots[name] = fact, name, leaf.index
            self.pending.append(_Slot(weakref.ref(module), name, whole))

    def match(self) -> None:
        slots, self.pending = self.pending, []
        for reference, name, flat in slots:
            module = reference()
            view = getattr(module, name, None)
            if module is None or view is None or (node := nodes.node_of(view)) is None:
                continue
            op, leaf = self._leaves.part(
                self._modules.fact(module), name, tensors.shape_of(view), flat
            )
            node.metadata[self._flow.key] = op
            node.register_prehook(functools.partial(self._leaves.part_arrived, leaf))
