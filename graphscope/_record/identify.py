"""Matching the user's own variables, tensors and modules with what the trace knows of them."""

from __future__ import annotations

from collections.abc import Iterable
from types import FrameType

import torch
from torch import Tensor, nn

from graphscope._facts.flow import Module, Op
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.intercept import compat, nodes, norms, variables
from graphscope._record.state.shared import State

# Giving things the names that the user's variables have for them.


def scan_variables(state: State, frames: Iterable[FrameType]) -> None:
    """Find the modules and optimizers that took part in the block, and name them and the leaves."""
    state.optimizers.settle()
    found = list(variables.search(frames, state.frames))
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


# From a tensor or a module that the user asks about, to what the trace knows of it.


def identify_all(state: State, subject: object) -> list[tuple[Op | None, float | None]] | None:
    """For a tensor, or each parameter of a module; None for anything else."""
    if isinstance(subject, nn.Module):
        return [identify(state, parameter) for parameter in subject.parameters()]
    return [identify(state, subject)] if isinstance(subject, Tensor) else None


def operations_in(state: State, module: nn.Module) -> set[int]:
    """The ids of those that ran inside a module, in any step that was kept."""
    fact = next((fact for each, fact in state.modules if each is module), None)
    graphs = filter(None, (*state.facts.graphs, state.facts.latest_graph))
    ops = (op for graph in graphs for op in graph.by_id.values())
    return {op.id for op in ops if op.module and fact and fact in op.module.lineage()}


def identify(state: State, tensor: Tensor) -> tuple[Op | None, float | None]:
    """The operation behind a tensor, and the norm of the gradient that it retains."""
    with compat.no_torch_function():
        entry = state.leaves.entries.get(id(tensor))
        if entry and entry.address == compat.address_of(tensor):
            return entry.op, None
        node = nodes.node_of(tensor)
        if node is None:
            return state.flow.off_graph_source(tensor), None
        retained = tensor.grad if tensor.retains_grad else None
        return state.flow.op_of(node), norms.resolve([norms.norm(retained)])[0]


def parts_of(state: State, subject: object) -> list[tuple[Module | Leaf, str]]:
    """A parameter, or a module's parameters and buffers: each as a leaf, or by its module."""
    if not isinstance(subject, nn.Module | Tensor):
        raise TypeError(
            f"Give modules, parameters, names or globs, not a {type(subject).__name__}."
        )
    tensors = list(subject.parameters()) if isinstance(subject, nn.Module) else [subject]
    leaves = [leaf for leaf in map(state.leaves.find, tensors) if leaf]
    parts: list[tuple[Module | Leaf, str]] = [(leaf, "") for leaf in leaves]
    for module in subject.modules() if isinstance(subject, nn.Module) else ():
        buffers = (name for name, each in compat.own_buffers(module).items() if each is not None)
        parts += [(state.modules.fact(module), name) for name in buffers]
    if not parts or len(leaves) < len(tensors):
        raise ValueError(
            f"The trace knows nothing of this {type(subject).__name__}, or of a part of it. "
            "If the block does not use it, pass it to trace()."
        )
    return parts
