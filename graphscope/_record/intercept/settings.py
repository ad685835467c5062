"""The settings that two runs are compared by, as text: arguments, attributes and flags."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import FrameType

import torch
from torch import Tensor, nn

from graphscope._facts import operations
from graphscope._facts.masking import is_plain
from graphscope._record.intercept import compat
from graphscope._record.intercept.frames import stack
from graphscope._record.intercept.operators import Invocation
from graphscope._record.intercept.variables import local_variables

_MAX_ITEMS = 8  # of a tuple, such as a shape or Adam's betas
# These choose an implementation or a place, and are not meant to change the result.
_HOW_IT_RUNS = frozenset(
    "foreach fused capturable differentiable initial_lr inplace non_blocking device out".split()  # noqa: SIM905
)
_CLIP_BOUNDS = ("max_norm", "norm_type", "clip_value")
_CONVOLUTIONS = ("conv", "cudnn_conv")


def text_of(value: object) -> str:
    """Empty for what is no setting. A float always has a point or an exponent."""
    if value is None or isinstance(value, bool | int):
        return str(value)
    if isinstance(value, float):
        return repr(float(f"{value:.6g}"))
    if isinstance(value, str):
        return repr(value) if is_plain(value) else ""
    if isinstance(value, tuple | list) and 0 < len(value) <= _MAX_ITEMS:
        items = list(map(text_of, value))
        return f"({', '.join(items)})" if all(items) else ""
    return ""


def _named(values: Iterable[tuple[object, object]]) -> dict[str, str]:
    texts = ((str(name), text_of(value)) for name, value in values if name not in _HOW_IT_RUNS)
    return {name: text for name, text in texts if text}


def of_call(invocation: Invocation) -> dict[str, str] | None:
    """A positional argument is named by its position, counted from 1."""
    given = [
        (name, value)
        for name, value in (*enumerate(invocation.args, 1), *invocation.kwargs.items())
        if not isinstance(value, Tensor)
    ]
    return _named(given) or None


def of_module(module: nn.Module) -> dict[str, str]:
    """Strings are left out, because a module's attributes may hold paths and names."""
    public = (each for each in compat.plain_attributes(module) if not each[0].startswith("_"))
    numbers = (each for each in public if each[1] is None or type(each[1]) in (bool, int, float))
    return _named([*numbers, ("training", module.training)])


def of_group(group: Mapping[str, object]) -> dict[str, str]:
    """One of an optimizer's `param_groups`. Reading a rate that is on a device would wait."""

    def number(value: object) -> object:
        is_at_hand = isinstance(value, Tensor) and value.is_cpu and value.numel() == 1
        return value.item() if is_at_hand and isinstance(value, Tensor) else value

    return _named((k, number(v)) for k, v in group.items() if k not in ("params", "param_names"))


def of_clipping(start: FrameType) -> dict[str, str]:
    """The bounds of the call of torch's gradient clipping that this frame runs inside."""
    found: dict[str, object] = {}
    for frame in stack(start):
        if frame.f_code.co_filename == nn.utils.clip_grad.__file__:
            variables = local_variables(frame)
            found |= {name: variables[name] for name in _CLIP_BOUNDS if name in variables}
    return _named((name, float(v)) for name, v in found.items() if isinstance(v, int | float))


def of_process() -> dict[str, str]:
    backends = torch.backends
    return {
        "torch": torch.__version__.partition("+")[0],
        "TF32 for matrix products": str(_is_tf32(backends.cuda.matmul)),
        "TF32 for convolutions": str(_is_tf32(backends.cudnn.conv)),  # type: ignore[attr-defined]
        "deterministic algorithms": str(torch.are_deterministic_algorithms_enabled()),
    }


def uses_tf32(name: str, output: Tensor) -> bool:
    """Whether the device may round this operation's float32 operands to TF32."""
    if output.is_cpu or output.dtype is not torch.float32:
        return False
    cudnn = torch.backends.cudnn
    if name.startswith(_CONVOLUTIONS):
        return _is_tf32(cudnn.conv)  # type: ignore[attr-defined]
    if name in operations.RECURRENT:
        return _is_tf32(cudnn.rnn)
    multiplies = name in operations.PRODUCTS or name in operations.ATTENDS or name.endswith("_cell")
    return multiplies and _is_tf32(torch.backends.cuda.matmul)


def _is_tf32(backend: object) -> bool:
    return getattr(backend, "fp32_precision", None) == "tf32"
