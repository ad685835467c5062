"""What a node keeps alive for its backward."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from graphscope._record.intercept import tensors
from graphscope._record.intercept.compat import Node, function_of, raw_slots, saved_values

_CHECKPOINT = "torch.utils.checkpoint"


def kept_by(node: Node) -> list[Tensor]:
    """Read with no check, no recompute, and no call of anyone's unpack hook."""
    kept = []
    for name, value in saved_values(node):
        if isinstance(value, Tensor):
            if value.dim() or value.element_size() != 8:  # torch wraps a Python number so
                kept.append(value)
        elif type(value).__module__ == _CHECKPOINT:
            kept += _checkpoint_inputs(raw_slots(node, name)[0].unpack_hook)
        else:
            kept += _packed(value)
    function = function_of(node)
    if function and function.__module__ != _CHECKPOINT:
        kept += tensors.gather(vars(node).values())  # as in `ctx.mask = mask`
    return kept


def _checkpoint_inputs(unpack: Callable[[Any], Tensor] | None) -> list[Tensor]:
    """A checkpointed call keeps these in place of all that its operations would have saved."""
    frame = _captured(unpack and inspect.unwrap(unpack), "frame")
    if frame is None:
        return []
    keywords = _captured(frame.recompute_fn, "kwargs") or {}
    slots = getattr(frame, "saved_args", ())
    given = [slot.data if type(slot).__name__ == "SavedTensor" else slot for slot in slots]
    if saver := getattr(getattr(frame, "input_saver", None), "grad_fn", None):  # older releases
        given += kept_by(saver)
    return tensors.gather([*given, *keywords.values()])


def _captured(function: Any, name: str) -> Any:
    """A variable of the function's closure."""
    names = function.__code__.co_freevars if hasattr(function, "__code__") else ()
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def _packed(value: object) -> list[Tensor]:
    """What a pack hook returned. `save_on_cpu` gives the device that it has moved a tensor off."""
    match value:
        case (device, Tensor() as tensor) if type(device) is type(tensor.device):
            return [tensor] if device == tensor.device else []
    return tensors.gather([value])
