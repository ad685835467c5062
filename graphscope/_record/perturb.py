"""Changing a program's weights by one rounding, to measure how far round-off moves its results.

Only the `diff` command uses it, in an extra run of the reference that it starts itself.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from graphscope._record.intercept import compat, norms, settings


@contextlib.contextmanager
def perturbed_weights() -> Iterator[None]:
    """Round each weight of a model up or down, just before the model's first call."""
    seen = weakref.WeakSet[nn.Module]()

    def perturb(model: nn.Module, _: object) -> None:
        if torch.compiler.is_compiling() or model in seen:
            return
        with compat.no_torch_function(), torch.no_grad():
            for module in model.modules():
                if module not in seen:
                    seen.add(module)
                    for weight in module.parameters(recurse=False):
                        _round(weight)

    compat.hide_from_dynamo(perturb)
    with register_module_forward_pre_hook(perturb):
        yield


def _round(weight: Tensor) -> None:
    values = None if nn.parameter.is_lazy(weight) else norms.values_of(weight)
    if values is None or not values.is_floating_point() or values.itemsize < 2:
        return
    dtypes = [values.dtype]
    if torch.is_autocast_enabled(values.device.type):
        dtypes.append(torch.get_autocast_dtype(values.device.type))
    if settings.uses_tf32("conv" if values.dim() > 2 else "linear", values):
        dtypes.append(torch.float16)  # which has as many digits as TF32
    step = max(torch.finfo(dtype).eps for dtype in dtypes)
    # The same signs on every rank and for every copy of a model, which must stay copies.
    generator = torch.Generator().manual_seed(values.numel())
    signs = torch.randint(2, values.shape, generator=generator, device="cpu", dtype=torch.int8)
    values.data.addcmul_(values, (2 * signs - 1).to(values), value=step)
