"""The private names of torch that measuring needs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


def next_sequence_number() -> int:
    """Nodes are numbered as this thread builds them."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def fitted(gradient: Tensor, node: Any, number: int) -> Tensor:
    """Sum over broadcast axes and cast, as the engine does between two nodes."""
    wanted = node._input_metadata[number]
    return gradient.sum_to_size(tuple(wanted.shape)).to(wanted.dtype)


def members(module: nn.Module) -> dict[str, Any]:
    """What a module holds, without torch's own bookkeeping."""
    plain = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    return {**module._parameters, **module._buffers, **module._modules, **plain}


_BOOKKEEPING = {*vars(nn.Module()), "inplace"}  # an edit may turn that one off
