"""Every private name of torch that probing uses."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _python_dispatch, _pytree
from torch.utils.data import dataloader

from graphscope._record.intercept import compat
from graphscope._record.intercept.compat import Node

DispatchMode: Any = _python_dispatch.TorchDispatchMode
LoaderIterator: Any = dataloader._BaseDataLoaderIter
_BUILT_IN: Any = torch._C._functions
_VF: Any = torch._VF
# torch's own Functions that leave each row where it is, and that are there to call hooks.
PASS_THROUGH = ("_DDPSink", "BackwardHookFunction")


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return _pytree.tree_map_only(Tensor, function, tree)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Out of sight of the program's modes, such as a FLOP counter, and of its autocast cache."""
    with _python_dispatch._disable_current_modes(), compat.no_autocast(), torch.no_grad():
        yield


def is_built_in(node: Node) -> bool:
    """One of torch's derivative formulas: not an extension's node, nor TorchScript's."""
    return getattr(_BUILT_IN, type(node).__name__, None) is type(node)


def unpack_hooks(node: Node) -> Iterator[object]:
    for name in compat._slot_names(node.__class__):
        for slot in compat.raw_slots(node, name):
            if hook := getattr(slot, "unpack_hook", None):
                yield hook


def sequence_function(name: str) -> Callable[..., Any]:
    """The function behind a recurrent layer, multi-head attention or a convolution."""
    function: Callable[..., Any] = getattr(nn.functional, name, None) or getattr(_VF, name)
    return function


def buffer_names(module: nn.Module) -> list[str]:
    return list(vars(module).get("_buffers", ()))
