"""Walking the real graph, once there is a reason to: what was saved, and what became of it."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from graphscope._facts.flow import BEFORE_THE_TRACE, Op, Shape
from graphscope._facts.graph import Saved
from graphscope._facts.incidents import Bypass, Conflict, HiddenWrite
from graphscope._facts.places import Site
from graphscope._record.events import Backward
from graphscope._record.intercept import compat, fingerprints, nodes, tensors
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.nodes import Visit
from graphscope._record.state.flow import STARTED
from graphscope._record.state.pack_hooks import SAVES, Save
from graphscope._record.state.shared import State
from graphscope._record.state.storages import StorageRecord, Storages, Unchecked

FREED = "backward through the graph a second time"
_MAX_LOOKS = 8  # at freed nodes: each is a walk
_MAX_TURNS = 8  # of one line in a loop, whose saved tensors the picture lists
MODIFIED = "modified by an inplace operation"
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


class _Stale(NamedTuple):
    """What torch's message says of a saved tensor."""

    shape: Shape
    dtype: torch.dtype | None
    was: int
    now: int


class SavedTensorInspector:
    """Reads what the graph of one backward has saved. A detector makes one when it has cause."""

    def __init__(self, state: State, backward: Backward) -> None:
        self._readable = state.saves.may_read_slots()
        self._backward = backward
        self._site = backward.site
        self._key = state.flow.key
        self._clock = state.clock
        self._storages = state.storages
        self._writes = state.writes

    def _walk(self) -> Iterator[Visit]:
        return nodes.walk(self._backward.nodes, self._key, self._backward.needs)

    def saved(self) -> dict[int, list[Saved]]:
        """What each operation keeps for backward, for the full picture."""
        found: dict[int, list[Saved]] = {}
        graph, turns = self._backward.graph(self._key) if self._readable else {}, Counter[object]()
        for op in sorted(filter(self._backward.needs, graph), key=lambda each: each.id):
            turns[op.site, op.module] += 1
            if turns[op.site, op.module] > _MAX_TURNS:
                continue
            for slot, value in (pair for node in graph[op] for pair in compat.saved_values(node)):
                if isinstance(value, Tensor):
                    size = value.numel() * value.element_size()
                    (version,) = tensors.versions([value])
                    entry = Saved(slot, tensors.shape_of(value), version, size)
                    found.setdefault(op.id, []).append(entry)
        return found

    def freed(self) -> list[tuple[Op | None, Op | None]]:
        """The values that lead into a part of the graph that is freed, each with its use."""
        border = self._clock.last_free
        entries: list[Visit] = []
        looks = _MAX_LOOKS
        found: dict[Node, tuple[Op | None, Op | None]] = {}
        for visit in self._walk() if self._readable else ():
            is_old = (
                visit.op is None
                or visit.op.id < border
                or visit.op.oldest_op_id == BEFORE_THE_TRACE
            )
            if is_old and visit.consumer and visit.consumer.id > border and visit.op:
                entries.append(visit)
            if is_old and _is_freed(visit.node):
                entry = next(
                    (e for e in reversed(entries) if self._leads(e.node, visit.node)), visit
                )
                found.setdefault(entry.node, (entry.op, entry.consumer))
                if (looks := looks - 1) == 0:
                    break
        return list(found.values())

    def _leads(self, start: Node, goal: Node) -> bool:
        return any(visit.node is goal for visit in nodes.walk([start], self._key))

    def carried(self) -> Op | None:
        """A value from before the last step that this step's operations used."""
        border = self._clock.last_update
        for _, op, consumer in self._walk():
            if op and consumer and op.site and op.id < border < consumer.id:
                return op
        return None

    def conflicts(self, message: str) -> list[Conflict]:
        """Every saved tensor that fails its version check; torch only reports the first."""
        found: list[Conflict] = []
        carried = self.carried()

        def add(
            saver: Op | None, record: StorageRecord | None, shape: Shape, was: int, now: int
        ) -> None:
            writes = record.writes_since(was) if record else ()
            site = saver.site if saver else _maker(record, was)
            first = writes[0].site if writes else None
            leaf = _leaf_index(record, shape)
            stale = carried if saver and saver.id < self._clock.last_update else None
            found.append(
                Conflict(site, self._site, first, leaf, saver, shape, writes, was, now, stale)
            )

        for node, op, _ in self._walk():
            for record, shape, was, now in (
                failing_slots(self._storages, node, op) if self._readable else ()
            ):
                add(op, record, shape, was, now)
            for save in node.metadata.get(SAVES, ()):
                writes = save.record.writes
                if save.checked and writes and writes[-1].version > save.version:
                    add(op, save.record, save.shape, save.version, writes[-1].version)
        if torchs := _parse(message):
            shape, _, was, now = torchs
            if (shape, was, now) not in [(c.shape, c.saved_version, c.version) for c in found]:
                # Saved by a node that shows no slots.
                add(None, _written_to(self._storages, None, torchs), shape, was, now)
        return found

    def compare_shared(self) -> None:
        """Look for changes through numpy in what was saved, which backward is about to read."""
        for node, _, _ in self._walk():
            values = (
                tensors.gather(v for _, v in compat.saved_values(node)) if self._readable else []
            )
            hooked = (save.record for save in node.metadata.get(SAVES, ()))
            for record in {*map(self._storages.find, values), *hooked}:
                if record and record.fingerprint:
                    self._writes.compare(record)

    def hidden_writes(self) -> list[HiddenWrite]:
        """Saved tensors that changed. If the backward goes through, torch did not notice."""
        found = []
        for node, op, _ in self._walk():
            if op is None:
                continue
            for record, shape, write in self._changed(node, op):
                leaf = _leaf_index(record, shape)
                writes = (write.write,)
                found.append(
                    HiddenWrite(
                        op.site, self._site, write.write.site, leaf, op, shape, writes, write.bypass
                    )
                )
        return found

    def _changed(self, node: Node, op: Op) -> Iterator[tuple[StorageRecord, Shape, Unchecked]]:
        started = node.metadata.get(STARTED, op.id)
        for _, value in compat.saved_values(node) if self._readable else ():
            # One with no elements has been released, as ZeRO-3 does, and a hook will bring it back.
            record = (
                self._storages.find(value) if isinstance(value, Tensor) and value.numel() else None
            )
            for write in record.unchecked if record else ():
                declared = write.bypass is Bypass.FUNCTION and _is_result(node, value)
                if record and write.time > started and not declared:
                    # With the first write forgotten, any state that came back may be the saved one.
                    known = record.unchecked if record.forgotten > started else [write]
                    if all(not w.before or fingerprints.differs(w.before, value) for w in known):
                        yield record, tensors.shape_of(value), write
                    break
        for save in node.metadata.get(SAVES, ()):
            if spoiler := _unchecked_write(save, op):
                yield save.record, save.shape, spoiler


def failing_slots(
    storages: Storages, node: Node, op: Op | None
) -> Iterator[tuple[StorageRecord | None, Shape, int, int]]:
    """The storage, shape, saved version and version of each slot that fails its check."""
    for stale in filter(None, map(_parse, compat.unpack_errors(node))):
        shape, _, was, now = stale
        record = _slot_memory(storages, node, shape, now) or _written_to(storages, op, stale)
        yield record, shape, was, now


def _written_to(storages: Storages, saver: Op | None, stale: _Stale) -> StorageRecord | None:
    """With no slot to ask: of the storages that were written to this version, the likeliest."""
    shape, dtype, _, version = stale
    since = saver.id if saver else BEFORE_THE_TRACE

    def likelihood(record: StorageRecord) -> tuple[bool, bool, bool, bool, int]:
        written = record.writes[-1].shape
        own = bool(saver and saver.module and record.leaf and record.leaf.module is saver.module)
        soonest = -record.written if saver else record.written
        same_size = math.prod(written) == math.prod(shape)
        same_type = record.writes[-1].dtype == dtype
        return same_type, sorted(written) == sorted(shape), same_size, own, soonest

    known = [m for m in list(storages.known.values()) if m.writes and m.written > since]
    return max((m for m in known if m.writes[-1].version == version), key=likelihood, default=None)


def _slot_memory(
    storages: Storages, node: Node, shape: Shape, version: int
) -> StorageRecord | None:
    """The slot that torch's message is about. Of those that fit, the one written last."""
    values = tensors.gather(value for _, value in compat.saved_values(node))
    fitting = [
        storages.of(value)
        for value, now in zip(values, tensors.versions(values), strict=True)
        if (tensors.shape_of(value), now) == (shape, version)
    ]
    return max(filter(None, fitting), key=lambda record: record.written, default=None)


def _unchecked_write(save: Save, op: Op) -> Unchecked | None:
    """A write that spoilt what was saved through hooks."""
    for write in save.record.unchecked:
        if write.time < op.id or write.write.op == op.id:
            continue
        if save.checked and write.bypass is not Bypass.DATA:
            continue
        # A recompute repeats only the writes before its last save, but reads today's parameters.
        if save.region is None or save.record.leaf or write.time < save.region.last_save:
            return None if write.before and write.before.holds_for(save.record.storage()) else write
    return None


def _leaf_index(record: StorageRecord | None, shape: Shape) -> int | None:
    """The leaf in this storage; in a flat buffer of several, the first of this size."""
    if record is None or record.leaf is None:
        return None
    alike = (each for each in record.leaves.values() if math.prod(each.shape) == math.prod(shape))
    return next(alike, record.leaf).index


def _is_result(node: Node, value: Tensor) -> bool:
    """After `mark_dirty`, what a Function saved is its result, and it knows that."""
    return not value.requires_grad or value.grad_fn is node


def _is_freed(node: Node) -> bool:
    return any(FREED in error for error in compat.unpack_errors(node))


def _parse(message: str) -> _Stale | None:
    match = _VERSIONS.search(message)
    if match is None:
        return None
    dtype = next((dtype for name, dtype in _DTYPES.items() if name in match[1]), None)
    return _Stale(
        tuple(map(int, re.findall(r"\d+", match[2]))), dtype, int(match[4]), int(match[3])
    )


def _maker(record: StorageRecord | None, version: int) -> Site | None:
    """The in-place operation that made this version is the one that saved it as its result."""
    return (
        next((w.write.site for w in record.writes if w.version == version), None)
        if record
        else None
    )
