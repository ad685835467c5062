"""Giving things the names that the user's variables have for them."""

from __future__ import annotations

from collections.abc import Iterable
from types import FrameType

import torch
from torch import Tensor, nn

from graphscope._record import events
from graphscope._record.intercept import variables
from graphscope._record.state.shared import State


def scan_variables(state: State, frames: Iterable[FrameType]) -> None:
    """Find the modules and optimizers that took part in the block, and name them and the leaves."""
    state.optimizers.settle()
    found = list(variables.search(frames, state.frames.files_calling_torch))
    for name, value, seen_at in found:
        if isinstance(value, torch.optim.Optimizer):
            state.optimizers.found(value)
            if (optimizer := state.optimizers.fact(value)) and not optimizer.name:
                optimizer.name, optimizer.named_in = name, seen_at
    for name, value, seen_at in found:
        if isinstance(value, nn.Module) and state.modules.contains_known(value):
            module = state.modules.register(value)
            if module.parent is None and not module.name and name != "self":
                module.name, module.named_in = name, seen_at
    for name, value, seen_at in found:
        leaf = state.leaves.find(value) if isinstance(value, Tensor) else None
        if leaf and not leaf.name:
            leaf.name, leaf.named_in = name, seen_at
        elif type(value) is Tensor and (op := state.data.find(value)):
            state.facts.flow.variables.setdefault(op.id, name)
    state.modules.note_classes()
    state.bus.emit(events.VariablesScanned(found))
