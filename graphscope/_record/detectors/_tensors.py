"""What the detectors of memory ask of a tensor: its storages, its maker, and what a node saves."""

from __future__ import annotations

import torch
from torch import Tensor, UntypedStorage

from graphscope._facts.flow import Op
from graphscope._record.intercept import compat, nodes, tensors
from graphscope._record.intercept.compat import Node
from graphscope._record.state.leaves import can_track
from graphscope._record.state.storages import storage_of
from graphscope._record.view import View


def whole_of(tensor: Tensor) -> Tensor:
    """The base of a view. Reading a view's own `grad_fn` could build a node ahead of torch."""
    base = compat.base_of(tensor)
    return tensor if base is None else base


def last_node(tensor: Tensor) -> Node | None:
    """The end of the graph that a tensor keeps alive. A view that was never written is safe."""
    is_written = tensors.versions([tensor]) != [0]
    own = None if is_written and compat.base_of(tensor) is not None else nodes.node_of(tensor)
    return nodes.node_of(whole_of(tensor)) if own is None else own


def storages_of(tensor: Tensor) -> list[UntypedStorage]:
    """The memory that a tensor takes up in this process. Nothing is computed to find it."""
    if type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_meta:
        return [] if (storage := storage_of(tensor)) is None else [storage]
    if not can_track(tensor) or tensor.is_meta:
        return []
    parts = [compat.local_shard(tensor)] if tensor.layout is torch.strided else _sparse(tensor)
    found = (storage_of(part) for part in parts if _has_memory(part))
    return [storage for storage in found if storage is not None and storage.device.type != "meta"]


def _has_memory(tensor: Tensor) -> bool:
    """A subclass that wraps other tensors has a storage of the right size, with nothing in it."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def _sparse(tensor: Tensor) -> list[Tensor]:
    with compat.unobserved():
        return compat.sparse_parts(tensor)


def saved_tensors(state: View, node: Node) -> list[Tensor]:
    return nodes.kept_by(node) if state.may_read_slots() else []


def source_of(state: View, tensor: Tensor) -> Op | None:
    """The operation that returned this very tensor, which may be a view or a detached alias."""
    if not can_track(tensor):
        return None
    if (node := last_node(tensor)) is not None:
        op = state.op_of_node(node)
    elif (record := state.storage_record(tensor)) and record.content:
        op = record.aliases.get(id(tensor), record.content)
    else:
        op = state.op_of_data(tensor)
    return op if op and op.site and op.leaf is None else None


def maker_of(state: View, tensor: Tensor) -> Op | None:
    """The operation that made a tensor's memory, or last wrote it, if its line is known."""
    return source_of(state, whole_of(tensor))
