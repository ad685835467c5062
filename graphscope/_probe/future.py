"""Where the targets are the inputs shifted: does an output depend on its own target?"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._facts.places import Site
from graphscope._facts.probing import FutureLeak
from graphscope._probe.dependence import Dependence, Support
from graphscope._probe.notes import OpNote
from graphscope._probe.step import Output, Step

# Whether the targets are the inputs shifted, going by their values.

_MAX_ELEMENTS = 1 << 22
_MAX_OFFSET = 256
_BITS = 20  # of agreement, to rule out chance


class Shift(NamedTuple):
    """The target at position `t` is an entry's input at `t + offset`."""

    entry: OpNote
    axis: int  # of time, in the entry's data
    offset: int
    # By position and then by the other axes: each scored target's flat index, and -1 for the rest.
    places: Tensor
    start: int = 0  # the entry's own position, in a sequence that is joined from several


def find_shifts(step: Step, output: Output) -> list[Shift]:
    """Each way in which the targets repeat an entry's data."""
    scored = _scored(output)
    if scored is None or output.target is None:
        return []
    target = output.target.cpu().flatten()
    places = torch.arange(len(target)).masked_fill(~scored.cpu().flatten(), -1)
    found: list[Shift] = []
    entries = step.entries_of(output)
    for entry in entries:
        if (data := _comparable(entry, target)) is not None:
            for axis in range(data.dim()):
                ways = (_match(data, axis, target, each) for each in _layouts(data, axis, places))
                if match := next(filter(None, ways), None):
                    found.append(Shift(entry, axis, *match))
    return found or list(_joined(entries, target, places))


def _joined(entries: list[OpNote], target: Tensor, places: Tensor) -> Iterator[Shift]:
    """Rows of tokens that follow one another, such as a caption's and then a picture's.

    The targets may number each part's tokens from a base of its own. The last part is probed.
    """
    parts = [(each, _comparable(each, target)) for each in entries if each.op.name == "embedding"]
    ids = [data for _, data in parts if data is not None and data.dim() == 2]
    if len(ids) != len(parts) or len(ids) < 2 or len({len(each) for each in ids}) > 1:
        return
    start, last = sum(each.size(1) for each in ids[:-1]) - 1, ids[-1].t()
    if len(places) % last.size(1):
        return
    own = places.view(last.size(1), -1).t()[start:][: len(last) - 1]  # the last is no input
    tokens = last[: len(own)][own >= 0]
    is_telling = len(own) > 1 and len(tokens) * math.log2(len(tokens.unique()) or 1) >= _BITS
    if is_telling and len((target[own[own >= 0]] - tokens).unique()) == 1:
        yield Shift(parts[-1][0], 1, 0, own, start + 1)


def _scored(output: Output) -> Tensor | None:
    """Which targets count: not padding, nor a prompt, however they were left out."""
    target, counts = output.target, output.edge.gradient != 0
    if target is None or not 1 < target.numel() <= _MAX_ELEMENTS:
        return None
    if (axis := class_axis(output)) is not None:
        counts = counts.any(axis)
    return counts if counts.numel() == target.numel() else None


def class_axis(output: Output) -> int | None:
    assert output.target is not None
    shape, target = output.edge.gradient.shape, output.target.shape
    if len(shape) == len(target) + 1:
        return min(1, len(target))
    pairs = enumerate(zip(shape, target, strict=False))
    return next((axis for axis, (size, chosen) in pairs if size != chosen), None)


def _comparable(entry: OpNote, target: Tensor) -> Tensor | None:
    data = entry.data
    if data is None or data.numel() > _MAX_ELEMENTS or data.is_complex():
        return None
    data = data.cpu()
    if data.is_floating_point() == target.is_floating_point():
        return data
    is_one_hot = data.dim() > 1 and bool(((data != 0).sum(-1) == 1).all())
    return data.argmax(-1) if data.is_floating_point() and is_one_hot else None


def _layouts(data: Tensor, axis: int, places: Tensor) -> Iterator[Tensor]:
    """The targets as (time, the rest): in the data's order, and with its first two axes traded."""
    shape = [-1 if each == axis else size for each, size in enumerate(data.shape)]
    if data.shape[axis] < 3 or len(places) % -math.prod(shape):
        return
    yield _by_time(places.view(shape), axis)
    if data.dim() > 1:
        yield _by_time(places.view([shape[1], shape[0], *shape[2:]]).transpose(0, 1), axis)


def _by_time(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, 0).reshape(tensor.shape[axis], -1)


def _match(data: Tensor, axis: int, target: Tensor, places: Tensor) -> tuple[int, Tensor] | None:
    inputs, targets, scored = _by_time(data, axis), target[places], places >= 0
    for offset in range(min(len(inputs) - 1, _MAX_OFFSET)):
        shared = min(len(targets), len(inputs) - offset)
        if shared < 2 or 2 * shared < len(targets):
            break
        later, counts = inputs[offset : offset + shared], scored[:shared]
        if ((later != targets[:shared]) & counts).any():
            continue
        if not offset:
            break  # an autoencoder, which is meant to see what it returns
        telling = later[counts & (later != inputs[offset - 1 : offset - 1 + shared])]
        if len(telling) and len(telling) * math.log2(len(telling.unique())) >= _BITS:
            return offset, places[:shared]
    return None


class _Seen(NamedTuple):
    """One seeded position, and what it saw of the entries."""

    dependence: Dependence
    shift: Shift
    own_target: int  # its position in the input
    furthest: int


class FutureProbe:
    """Tests one output of one step. `Structure` runs it."""

    def __init__(
        self, step: Step, output: Output, shifts: list[Shift], masks: Sequence[Site]
    ) -> None:
        self.in_doubt = False
        self.lags: list[tuple[int, int]] = []  # of each try: the last input seen, and the target
        self._step = step
        self._output = output
        self._shifts = shifts
        self._masks = masks

    def run(self) -> FutureLeak | None:
        # The last sequence, so that no index along the batch's axis is mistaken for the past.
        shift = max(self._shifts, key=lambda each: each.axis)
        column = int((shift.places >= 0).any(0).nonzero().max())
        scored = (shift.places[:, column] >= 0).nonzero().flatten().tolist()
        tried = [self._try(shift, t, column) for t in {scored[len(scored) // 2], scored[-1]}]
        leaks = sorted(filter(None, tried), key=lambda seen: seen.own_target)
        return self._describe(leaks[0], len(leaks) == len(tried)) if leaks else None

    def _try(self, shift: Shift, position: int, column: int) -> _Seen | None:
        output, gradient = self._output, self._output.edge.gradient
        assert output.target is not None
        chosen = torch.zeros(output.target.numel(), dtype=torch.bool)
        chosen[shift.places[position, column]] = True
        axis = class_axis(output)
        shape = [1 if each == axis else size for each, size in enumerate(gradient.shape)]
        seed = gradient.masked_fill(~chosen.view(shape).to(gradient.device), 0)
        dependence = Dependence(self._step, output, seed)
        self.in_doubt |= dependence.has_idle_branch
        seen = None
        for each in self._shifts:
            arrived = dependence.at(each.entry)
            if each.axis != shift.axis or arrived is None or not _keeps_axis(each, arrived):
                continue
            if indices := Support(arrived).indices[each.axis]:
                if indices[-1] < position + each.offset:
                    self.lags.append((indices[-1], position + each.offset))
                    return None  # this is the decoder's input, and any other an encoder's
                seen = _Seen(dependence, each, position + each.offset, indices[-1])
        return seen

    def _describe(self, seen: _Seen, everywhere: bool) -> FutureLeak | None:
        step, shift = self._step, seen.shift
        assert shift.entry.data is not None
        length, width = shift.entry.data.shape[shift.axis], shift.places.shape[1]
        shortest = max(length - 1, seen.own_target + 1)

        def is_past(support: Support) -> bool:
            for size, indices in zip(support.shape, support.indices, strict=True):
                start = shift.start if size >= shift.start + shortest else 0
                if size >= shortest and indices[-1] < start + seen.own_target:
                    return True
                if width > 1 and size >= shortest * width and not size % width:  # with the batch
                    ways = ([i % (size // width) for i in indices], [i // width for i in indices])
                    if min(map(max, ways)) < seen.own_target:
                        return True
            return False

        sources = seen.dependence.sources([shift.entry], is_past)
        if not sources:
            return None
        op, operand = sources[0]
        behind = step.graph.ancestors_among(operand, step.from_data.__contains__) if operand else []
        is_summary = operand is not None and self._is_summary(op, operand, shortest)
        encodes = any(each.name in operations.ATTENDS | operations.RECURRENT for each in behind)
        squares = [(n, n) for n in (length, shift.start + length, shift.start + length - 1)]
        op = seen.dependence.pooling(op, operand, length) or op
        if operand and operand.name == "pad" and op.name.startswith("conv"):
            op = operand
        elif op.name in operations.PRODUCTS and (op.shape or ())[-2:] in squares:
            op = self._softmax_of(op) or op
        attends = op.name in operations.ATTENDS | operations.PRODUCTS
        return FutureLeak(
            op.site,
            op.name,
            op,
            shift.start + seen.own_target - 1,
            shift.start + seen.furthest,
            everywhere,
            encoded=is_summary and encodes,
            masks=tuple(self._masks) if attends else (),
            masked_at=self._masked_at(op) if attends else None,
        )

    def _is_summary(self, op: Op, operand: Op, length: int) -> bool:
        """Whether the operand has no time axis, like an encoder's last state or a latent vector."""
        if operand.name in operations.RECURRENT and op.name in operations.RECURRENT:
            return (
                self._step.graph.notes[op].operand != operand.shape
                or len(self._step.inputs_from_data(op)) > 1
            )
        return not any(size in (length, length + 1) for size in operand.shape or ())

    def _softmax_of(self, scores: Op) -> Op | None:
        """The softmax of these scores. It is to blame, because any attention computes them all."""
        later = (op for op in self._step.graph.notes if op.name == "softmax" and op.id > scores.id)
        beside = (op for op in later if op.module is scores.module)
        return min(beside, key=lambda op: op.id, default=None)

    def _masked_at(self, op: Op) -> Site | None:
        behind = self._step.graph.ancestors_among(op, lambda each: each.module is op.module)
        return next((each.site for each in behind if each.name.startswith("masked_fill")), None)


def _keeps_axis(shift: Shift, gradient: Tensor) -> bool:
    """Whether the gradient has a time axis. A layer may have flattened time into its features."""
    assert shift.entry.data is not None
    length = shift.entry.data.shape[shift.axis]
    is_feature = shift.entry.call is None and shift.axis >= gradient.dim() - 1
    return not is_feature and gradient.shape[shift.axis] == length
