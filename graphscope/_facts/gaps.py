"""What the recorder could not see. Unknown is never healthy, so a report states each of these."""

from __future__ import annotations

from dataclasses import dataclass, field

from graphscope._facts.places import Site


@dataclass(frozen=True)
class Gap:
    """One thing that went unseen. Those with no sentence are worded by the analysis."""

    sentence: str = ""
    hides_ops: bool = field(default=False, kw_only=True)  # operations ran unseen
    hides_order: bool = field(default=False, kw_only=True)  # so did a backward or an update


@dataclass(frozen=True)
class OwnFault(Gap):
    """graphscope itself failed."""

    # The facts that are incomplete for it: a detector's own, or None for all of them.
    invalidates: tuple[type, ...] | None = None


@dataclass(frozen=True)
class CompiledRegion(Gap):
    """The result of compiled code was used at `site`."""

    site: Site | None = None


TRANSFORMED = Gap(
    "Operations inside torch.func transforms (vmap, grad, jacrev) cannot be seen. "
    "To look inside, trace the function once without its transform.",
    hides_ops=True,
)
UNSEEN_NODES = Gap(
    "Part of the graph was built out of sight: by TorchScript (PYTORCH_JIT=0 runs it "
    "eagerly), compiled code (eager=True does), a C++ extension, or a thread that "
    "was started before the block. Cuts and writes there cannot be seen.",
    hides_ops=True,
)
EARLY_NODES = Gap(
    "Part of the graph was built before the block, or on an older thread. Its lines "
    "are unknown, and a cut there cannot be seen: trace the forward pass too.",
    hides_ops=True,
)
UNSEEN_BACKWARD = Gap(
    "A backward ran out of sight, on a thread that was started before the block "
    "or in compiled code. Its gradients were counted; its graph was not checked.",
    hides_ops=True,
    hides_order=True,
)
UNSEEN_UPDATE = Gap(
    "Parameters were updated out of sight, as a compiled optimizer step does it. "
    "The order of backward, step and zero_grad was not checked.",
    hides_order=True,
)
DEVICE_LOST = Gap(
    "The device failed, as it does after an index or a label that is out of range, so the last "
    "step could not be measured. CUDA_LAUNCH_BLOCKING=1, or a run on the CPU, shows the line."
)
CAPTURED = Gap(
    "A step was captured in a CUDA graph. Its numbers could not be read, and its replays cannot "
    "be seen: trace the warm-up steps."
)
MANY_OPERATIONS = Gap(
    "A step has more operations than the record holds (50,000). Its gradients were all checked, "
    "but the checks that read the graph saw only its last operations."
)
MANY_STRUCTURES = Gap(
    "The graph changed in more steps than the record holds (64, or 200,000 operations). In the "
    "later ones the gradients were checked, but not how the loss is put together."
)
UNREADABLE_SLOTS = Gap(
    "This torch does not say which saved tensors have hooks, and this graph may have some. "
    "So they were not examined: only the conflict that torch raises is explained, and "
    "writes through .data or numpy are not checked. torch 2.13 has no such limit."
)
UNREADABLE_VIEWS = Gap(
    "This torch cannot show what a write to a view has saved. A conflict there is "
    "only found if it is the one that torch raised."
)


NEWEST_TORCH = (2, 16)  # that the tests have been run on


def untried_torch(version: str) -> Gap:
    newest = ".".join(map(str, NEWEST_TORCH))
    return Gap(
        f"torch {version} is newer than any that this graphscope was tested on ({newest}). "
        "A fault that it has no way to see there would go unreported."
    )
