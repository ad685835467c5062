"""What happens to the data before it reaches the graph, where no gradient can follow it."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

from graphscope._facts.flow import Shape
from graphscope._facts.places import Site
from graphscope._probe.notes import Note
from graphscope._record import events
from graphscope._record.intercept.tensors import is_plain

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
        batching = getattr(loader, "batch_sampler", None) or loader  # fastai's has neither
        size = getattr(batching, "batch_size", None)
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

    def swap_of(self, entry: Note) -> Swap | None:
        assert entry.data is not None
        here = entry.data.data_ptr(), tuple(entry.data.shape)
        return next((swap for *where, swap in self.swaps if tuple(where) == here), None)
