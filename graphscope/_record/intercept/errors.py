"""The texts by which torch's errors are known. It raises plain `RuntimeError`s for them all."""

from __future__ import annotations

import re
from typing import NamedTuple

import torch

from graphscope._facts.flow import Shape
from graphscope._facts.incidents import RaiseReason, RefusalKind

FREED = "backward through the graph a second time"
MODIFIED = "modified by an inplace operation"
NO_GRAD_FN = "does not require grad and does not have a grad_fn"
NOT_IN_GRAPH = re.compile("not have been used in the graph|does not require grad")
RECOMPUTE_DIFFERS = re.compile(
    "checkpoint: (A different number of tensors|Recomputed values|trying to save more tensors)"
)
NON_LEAF = "can't optimize a non-leaf Tensor"
NOT_PROBABILITIES = "elements of input should be between 0 and 1"
UNFINISHED_REDUCTION = "Expected to have finished reduction in the prior iteration"
RAISE_REASONS = {
    RaiseReason.NO_DERIVATIVE: r"derivative for .* is not implemented|must implement either the",
    RaiseReason.INVALID_GRADIENT: r"returned an (invalid gradient|incorrect number of gradients)"
    r"|returned a gradient different than None|expected Variable or None",
}
REFUSALS = {
    RefusalKind.LEAF_WRITE: r"leaf Variable that requires grad is being used in an in-place",
    RefusalKind.VIEW_WRITE: r"(is a view|view was created) .* modified inplace",
    RefusalKind.NUMPY: r"Can't call numpy\(\) on Tensor that requires grad",
    RefusalKind.INFERENCE_TENSOR: r"Inference tensors cannot be saved for backward",
}
_VERSIONS = re.compile(
    r"operation: \[(\S+) \[([\d, ]*)\]\].*?is at version (\d+); expected version (\d+)", re.S
)
# As in `torch.cuda.LongTensor` and `CPUBoolType`. The first that fits counts.
_DTYPES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
    "Float": torch.float32,
    "Double": torch.float64,
}


class StaleTensor(NamedTuple):
    """What torch's message says of a saved tensor."""

    shape: Shape
    dtype: torch.dtype | None
    was: int
    now: int


def raise_reason(message: str) -> RaiseReason:
    known = (reason for reason, pattern in RAISE_REASONS.items() if re.search(pattern, message))
    return next(known, RaiseReason.UNKNOWN)


def stale_tensor(message: str) -> StaleTensor | None:
    match = _VERSIONS.search(message)
    if match is None:
        return None
    dtype = next((dtype for name, dtype in _DTYPES.items() if name in match[1]), None)
    return StaleTensor(
        tuple(map(int, re.findall(r"\d+", match[2]))), dtype, int(match[4]), int(match[3])
    )
