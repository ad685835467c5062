"""Whether a checkpointed function computes the same again as it did in forward."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.flow import Module
from graphscope._facts.incidents import OtherRecompute
from graphscope._facts.places import Site
from graphscope._facts.stats import distance
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, patches, summaries
from graphscope._record.intercept.summaries import PendingStats
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_BACKWARDS = 2  # that are examined: a fault of this kind is in every one
_MAX_TENSORS = 2000


class _Original(NamedTuple):
    """A tensor as the forward pass had it."""

    summary: PendingStats
    checkpoint: Site
    module: Module | None
    leaf: Leaf | None  # whose memory it is


class Recomputes(Detector):
    """Compares the sketches of what the first checkpoints save, or return, in the two passes."""

    doing = "comparing a recompute with its forward"
    writes = (OtherRecompute,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._originals: dict[int, _Original] = {}  # by the id of what checkpoint packed
        self._count = 0
        self._patch = contextlib.ExitStack()

    def _original(
        self, tensor: Tensor, checkpoint: Site | None, frame: FrameType | None
    ) -> _Original | None:
        self._count += 1
        summary = summaries.summarise(tensor, sketched=True) if checkpoint else None
        module = self.state.running_module(frame) if frame else None
        return summary and checkpoint and _Original(summary, checkpoint, module, self._leaf(tensor))

    @property
    def _is_due(self) -> bool:
        return self.facts.clock.backwards < _BACKWARDS and self._count < _MAX_TENSORS

    def _leaf(self, tensor: Tensor) -> Leaf | None:
        record = self.state.storage_record(tensor)
        return record.leaf if record and record.leaf and record.leaf.is_parameter else None

    @on(events.CheckpointPacked)
    def packed(self, event: events.CheckpointPacked) -> None:
        # What else is saved may be a workspace, or statistics that the recompute has updated.
        if self._is_due and (event.tensor.requires_grad or event.name in operations.DROPOUTS):
            frame = sys._getframe(1)
            call = self.state.frames.checkpoint_call(frame)
            if original := self._original(event.tensor, call, frame):
                self._originals[id(event.packed)] = original
                return
        self._originals.pop(id(event.packed), None)

    @on(events.CheckpointUnpacked)
    def unpacked(self, event: events.CheckpointUnpacked) -> None:
        if original := self._originals.pop(id(event.packed), None):
            self._compare(original, event.tensor)

    @on(events.NodeAdopted, ["CheckpointFunction"])
    def returned(self, event: events.NodeAdopted) -> None:
        """A reentrant one saves nothing. It hands its new result to a backward of its own."""
        is_sole = len(compat.gradients_expected_by(event.node)) == 1
        if (
            self._is_due
            and is_sole
            and (original := self._original(event.output, event.op.site, None))
        ):
            self.hook_before(event.node, functools.partial(self._await_backward, original))
            self.hook(event.node, lambda *_: self._patch.close())

    def _await_backward(self, original: _Original, _: object) -> None:
        def begins(outputs: Sequence[Tensor]) -> None:
            self._patch.close()
            self._compare(original, outputs[0])

        self._patch.enter_context(patches.watch_backward(begins=self.guarded(begins)))

    def _compare(self, original: _Original, tensor: Tensor) -> None:
        first, checkpoint, module, leaf = original
        again, other = summaries.summarise(tensor, sketched=True), self._leaf(tensor)

        def came(numbers: Numbers) -> None:
            assert again is not None
            one, two = (
                first.stats(numbers[: len(first.numbers)]),
                again.stats(numbers[len(first.numbers) :]),
            )
            if (apart := distance(one, two)) > 0.1:
                swapped = (leaf, other) if leaf and other and leaf is not other else None
                self.report(OtherRecompute(checkpoint.plain, module, swapped, apart))

        if again:
            self.later([*first.numbers, *again.numbers], came)

    @on(events.BackwardFailed)
    def failed(self, event: events.BackwardFailed) -> None:
        self._patch.close()

    def release(self) -> None:
        super().release()
        self._patch.close()
        self._originals.clear()
