"""What is noted of each operation in a forward pass that is going to be probed."""

from __future__ import annotations

import inspect
from collections import deque
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphscope._facts import operations
from graphscope._facts.flow import Op, Shape
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.intercept import compat
from graphscope._record.intercept.frames import stack
from graphscope._record.intercept.tensors import is_plain

NOTE = "graphscope.probe"  # in the metadata of each of the operation's nodes, so it dies with them
_PACKED_RANK = 1  # of the `batch_sizes` that a packed sequence has in the place of a state
_DROPOUT, _BATCH_FIRST = 5, 8  # among the arguments of a recurrent layer's function
_ATTENTION_DROPOUT = list(
    inspect.signature(nn.functional.multi_head_attention_forward).parameters
).index("dropout_p")


class SequenceCall(NamedTuple):
    """A sequence layer's call on plain data, for which the graph has no edge to measure at."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(slots=True)
class OpNote:
    """One operation. `Structure` writes it, and `Replay` reads it back from the nodes.

    Its tensors are detached aliases, and are let go when their backward has been probed.
    """

    op: Op
    operand: Shape  # of the first that is on the graph, or of a sequence layer's input
    hooked: bool  # what it saved went through the program's saved-tensor hooks
    spread: Tensor | None  # how far its rows differ along each leading axis, then its size
    sources: int = 0  # its operands that are more than data
    by_zeros: Tensor | None = None  # whether a parameter of it holds only zeros
    data: Tensor | None = None  # its operand that is off the graph, and has as many rows
    call: SequenceCall | None = None
    batch_first: bool | None = None
    keeps_statistics: bool = False

    @property
    def has_weights(self) -> bool:
        return self.by_zeros is not None

    def release(self) -> None:
        self.data = self.call = None


def take(event: events.OpInspected) -> OpNote:
    op, output = event.op, event.output
    operands = [each for each in event.operands if is_plain(each)]
    live = [each for each in operands if each.requires_grad]
    note = OpNote(
        op,
        tuple(live[0].shape) if live else (),
        hooked=compat.foreign_hooks() is not None,
        spread=None,
        sources=len(set(filter(None, event.sources))),
    )
    if len(operands) < len(event.operands) or not is_plain(output):
        return note
    note.spread = spread_of(output)
    weights = [each for each in live if each.grad_fn is None and each.numel()]
    if weights:
        note.by_zeros = ~weights[0].any()
    if op.name in operations.REDUCES:
        note.keeps_statistics = _keeps_statistics(event)
    if op.name in operations.SEQUENCE_LAYERS or op.name == "conv1d":
        _note_sequence(note, event)
    else:
        note.data = _data_of(op, operands, live, output)
    return note


def spread_of(tensor: Tensor) -> Tensor | None:
    """The widest range of an element along axis 0, the same along axis 1, and the largest value."""
    if not tensor.dim() or not tensor.numel() or tensor.is_complex() or tensor.dtype.itemsize < 2:
        return None
    ranges = [torch.aminmax(tensor, dim=axis) for axis in (0, min(1, tensor.dim() - 1))]
    low, high = ranges[0]
    sizes = torch.maximum(high, -low)
    # Elements that are masked with a huge constant would make all the others look equal.
    largest = torch.maximum((sizes * (high > low)).nan_to_num(0).max(), sizes.max().clamp(max=1))
    return torch.stack([*((high - low).max() for low, high in ranges), largest])


def _data_of(op: Op, operands: list[Tensor], live: list[Tensor], output: Tensor) -> Tensor | None:
    if op.name in operations.LOSSES:
        target = 2 if op.name == "linear_cross_entropy" else 1  # that one takes a weight first
        return operands[target].detach() if len(operands) > target else None
    if any(each.grad_fn is None and each.shape == output.shape for each in live):
        return None  # a mask or noise on a weight
    plain = (each for each in operands if not each.requires_grad and each.dim())
    return next((each.detach() for each in plain if each.shape[:1] == output.shape[:1]), None)


def _note_sequence(note: OpNote, event: events.OpInspected) -> None:
    name, args, kwargs = event.op.name, list(event.invocation.args), event.invocation.kwargs
    if not args:
        return
    note.operand = tuple(args[0].shape)
    if name in operations.RECURRENT:
        if isinstance(args[1], Tensor) and args[1].dim() == _PACKED_RANK:
            return
        note.batch_first, args[_DROPOUT] = args[_BATCH_FIRST], 0.0
    elif name == operations.ATTENTION_LAYER:
        note.batch_first = getattr(_running_module(event), "batch_first", False)
        args[_ATTENTION_DROPOUT] = 0.0
    if not args[0].requires_grad:
        first, note.data = args[0], args[0].detach()
        # Self-attention is handed one tensor three times.
        detached = compat.map_tensors(
            lambda each: note.data if each is first else each.detach(), (tuple(args), kwargs)
        )
        note.call = SequenceCall(name, *detached)


def _running_module(event: events.OpInspected) -> nn.Module | None:
    calls = (f for f in stack(event.invocation.frame) if f.f_code is compat.MODULE_CALL)
    return next((frame.f_locals["self"] for frame in calls), None)


def _keeps_statistics(event: events.OpInspected) -> bool:
    """Whether the module has a buffer, or another plain tensor, that could hold this statistic."""
    module = _running_module(event)
    if module is None:
        return False
    held = [*compat.own_buffers(module).values(), *dict(compat.plain_attributes(module)).values()]
    return any(
        type(each) is Tensor and each.is_floating_point() and each.numel() == event.output.numel()
        for each in held
    )


# What happens to the data before it reaches the graph, where no gradient can follow it.

_FEW = 4


class Swap(NamedTuple):
    """A `view` of plain data that trades its first two axes."""

    site: Site
    name: str
    before: Shape


class Clues:
    """The loaders' batch sizes, the latest masks and swaps. `Structure` fills it for the probes."""

    def __init__(self) -> None:
        self.batch_sizes: set[int] = set()
        self.masks: deque[Site] = deque(maxlen=_FEW)
        self.swaps: deque[tuple[int, Shape, Swap]] = deque(maxlen=_FEW)

    def loading(self, iterator: object, loader: Any) -> None:
        """A DataLoader's workers stack its batches out of sight, so its iterator is watched."""
        sampler = getattr(loader, "batch_sampler", None)  # its truth is a length that it may lack
        size = getattr(loader if sampler is None else sampler, "batch_size", None)
        if isinstance(size, int) and size > 1:
            self.batch_sizes.add(size)

    def masked(self, site: Site) -> None:
        if site not in self.masks:
            self.masks.append(site)

    def reshaped(self, event: events.Computed) -> None:
        before, after = event.operands[0], event.outputs[0]
        if after.requires_grad or not is_plain(after):
            return
        old, new = tuple(before.shape), tuple(after.shape)
        if len(old) > 1 and old[0] != old[1] and min(old[:2]) > 1 and new[:2] == old[1::-1]:
            swap = Swap(event.invocation.call.site, event.invocation.operator.name, old)
            self.swaps.append((after.data_ptr(), new, swap))

    def swap_of(self, entry: OpNote) -> Swap | None:
        assert entry.data is not None
        here = entry.data.data_ptr(), tuple(entry.data.shape)
        return next((swap for *where, swap in self.swaps if tuple(where) == here), None)
