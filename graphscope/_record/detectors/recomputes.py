"""Whether a checkpointed function computes the same values again as it did in forward."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterable

from torch import Tensor
from torch.linalg import vector_norm

from graphscope._facts import operations
from graphscope._facts.checkpoints import Departure, Difference, LatestRecompute, OtherRecompute
from graphscope._facts.flow import Op
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, norms, samples
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

# Of the larger norm. Kernels that are not deterministic stay far below it, even in bfloat16.
_APART = 0.1
# Outside full steps, only so many of the tensors that one checkpoint saved last are compared.
# A difference spreads to all that is computed after it.
_LAST_SAVED = 3
_DRAWS = (
    operations.DROPOUTS
    | operations.named(
        "rand rand_like randn randn_like bernoulli normal uniform gumbel_softmax rrelu"
    )
    | {operations.FUSED_ATTENTION, operations.ATTENTION_LAYER}
)
_MAX_DRAWS = 1024  # that wait for a recompute, which a pass without backward never gets


class RecomputedValues(Detector):
    """Compares a sample of what each checkpoint saves, or returns, between its two runs."""

    doing = "comparing a recompute with its forward"
    writes = (OtherRecompute,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        # By what torch keeps in place of the tensors, so that the samples die with the graph.
        self._forward: weakref.WeakKeyDictionary[object, list[Tensor | None]]
        self._forward = weakref.WeakKeyDictionary()
        self._recent: deque[weakref.ref[object]] = deque()  # of the checkpoint that is running
        self._checkpoint: object = None
        self._draws: dict[int, Tensor | None] = {}  # by the operation's id
        self._redrawn: list[tuple[Tensor | None, Tensor | None, Op]] = []
        self._reported: tuple[OtherRecompute, int] | None = None  # once for each backward

    @on(events.CheckpointPacked)
    def packed(self, event: events.CheckpointPacked) -> None:
        # What else is saved may be a workspace, or statistics that the recompute has updated.
        is_value = event.tensor.requires_grad or event.name in operations.DROPOUTS
        if not is_value or isinstance(event.packed, Tensor):
            return
        self._forward[event.packed] = [_sample(event.tensor)]
        if event.checkpoint is not self._checkpoint:
            self._checkpoint, self._recent = event.checkpoint, deque()
        self._recent.append(weakref.ref(event.packed))
        if len(self._recent) > _LAST_SAVED:
            earlier = self._recent.popleft()()
            if earlier and not self.state.schedule.is_full:
                self._forward.pop(earlier, None)

    @on(events.CheckpointUnpacked)
    def unpacked(self, event: events.CheckpointUnpacked) -> None:
        if not isinstance(event.packed, Tensor):
            self._compare(self._forward.pop(event.packed, []), map(_sample, [event.tensor]))

    @on(events.CheckpointReturned)
    def returned(self, event: events.CheckpointReturned) -> None:
        if event.is_recompute:
            redrawn, self._redrawn = self._redrawn, []
            for was, now, op in redrawn:
                self._compare([was], [now], op)
            self._compare(self._forward.get(event.call, []), map(_sample, event.outputs))
        else:
            self._forward[event.call] = list(map(_sample, event.outputs))

    @on(events.Computed, _DRAWS)
    def drawn(self, event: events.Computed) -> None:
        """A residual connection can hide other random numbers from the function's result."""
        result = event.outputs[0]
        op = event.op or self.state.op_of_data(result)
        if op is None or op.checkpoint is None:
            return
        if op.id in self._draws:  # a recompute has the ids of its forward pass
            self._redrawn.append((self._draws.pop(op.id), _sample(result), op))
        else:
            self._draws[op.id] = _sample(result)
            if len(self._draws) > _MAX_DRAWS:
                del self._draws[next(iter(self._draws))]

    def _compare(
        self,
        forward: Iterable[Tensor | None],
        recomputed: Iterable[Tensor | None],
        draw: Op | None = None,
    ) -> None:
        latest = self.facts.section(LatestRecompute)
        drawn = Difference(Departure.DRAW, draw.name, draw.site) if draw else None
        incident = OtherRecompute(latest.checkpoint, latest.difference or drawn, latest.leaves)
        step = self.facts.clock.backwards

        def came(numbers: Numbers) -> None:
            apart, *sizes = (number or 0.0 for number in numbers)
            is_new = (incident, step) != self._reported
            if incident.site and is_new and apart > _APART * max(sizes):
                self._reported = incident, step
                self.report(incident)

        for was, now in zip(forward, recomputed, strict=False):
            if was is not None and now is not None and was.shape == now.shape:
                with compat.unobserved():
                    sizes = [vector_norm(each) for each in (was - now, was, now)]
                self.after_device_sync(list(map(norms.number, sizes)), came)

    def release(self) -> None:
        super().release()
        self._forward.clear()
        self._draws.clear()
        self._redrawn.clear()


def _sample(tensor: Tensor) -> Tensor | None:
    with compat.no_dispatch():
        sample = samples.spread(tensor)
        if sample is None or sample.is_complex() or sample.is_quantized:
            return None
        return sample.float().nan_to_num(0.0, 0.0, 0.0)  # which makes a copy
