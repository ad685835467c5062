"""The bytes that each line keeps for backward."""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Iterable, Iterator

from torch import Tensor, UntypedStorage, nn

from graphscope._facts.flow import Op
from graphscope._facts.memory import Keeper, MemoryFacts
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import nodes, norms, variables
from graphscope._record.intercept.compat import Node
from graphscope._record.memory.compat import kept_by
from graphscope._record.state.saves import SAVES
from graphscope._record.state.shared import State
from graphscope._record.state.storages import storage_of

_MAX_LOSSES = 8


class Memory(Detector):
    """Walks the graph of each new loss, one that has doubled, and one that ran out of memory."""

    doing = "measuring what is kept for backward"
    writes = (MemoryFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(MemoryFacts)
        self._losses: set[tuple[object, ...]] = set()
        self._longest = 0

    @on(events.BeforeBackward)
    def before(self, event: events.BeforeBackward) -> None:
        this, root = event.backward, event.backward.root
        loss, length = (this.site, root.site, root.reach), root.id - root.born
        is_new = loss not in self._losses and len(self._losses) < _MAX_LOSSES
        if is_new or length > 2 * self._longest:
            self._losses.add(loss)
            self._longest = max(self._longest, length)
            self._measure(this.nodes)

    @on(events.Crashed)
    def crashed(self, event: events.Crashed) -> None:
        """The frames that the error has unwound still hold the graph."""
        if isinstance(event.error, RuntimeError | MemoryError):  # as each allocator's error is
            frames = (frame for frame, _ in traceback.walk_tb(event.error.__traceback__))
            held = (v for frame in frames for v in variables.local_variables(frame).values())
            self._measure({node for t in _tensors(held) if (node := nodes.node_of(t)) is not None})

    def _measure(self, roots: Iterable[Node]) -> None:
        if not self.state.saves.may_read_slots():
            return
        savers: dict[UntypedStorage, Op] = {}
        for node, op, _ in nodes.walk(roots, self.state.flow.key):
            for storage in _storages(node) if op else ():
                if op and op.id <= savers.get(storage, op).id:
                    savers[storage] = op
        kept: Counter[Keeper] = Counter()
        for storage, op in savers.items():
            record = self.state.storages.known.get(id(storage))
            leaf = record.leaf.index if record and record.leaf else None
            kept[Keeper(op.site, op.module, leaf)] += storage.nbytes()
        self._own.kept |= kept


def _storages(node: Node) -> list[UntypedStorage]:
    found = [
        storage_of(tensor) if type(tensor) is Tensor and not tensor.is_sparse else _inner(tensor)
        for tensor in kept_by(node)
    ]
    # A write to a view shows no slots, and its tensors went through the recorder's own hook.
    found += [save.record.storage() for save in node.metadata.get(SAVES, ()) if save.checked]
    return [storage for storage in found if storage is not None]


def _inner(tensor: Tensor) -> UntypedStorage | None:
    """Of a sparse tensor's values, or of this rank's shard."""
    values = None if isinstance(tensor, nn.Parameter) else norms.values_of(tensor)
    return None if values is None else storage_of(values)


def _tensors(values: Iterable[object], depth: int = 2) -> Iterator[Tensor]:
    for value in values:
        if issubclass(type(value), Tensor):  # not isinstance: it would run a proxy's `__class__`
            yield value  # type: ignore[misc]
        elif depth:
            yield from _tensors((item for _, item in variables.items(value)), depth - 1)
