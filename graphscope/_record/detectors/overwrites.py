"""Saved tensors that changed before their backward, whether torch notices or not."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TypeAlias

from torch import Tensor

from graphscope._facts import gaps
from graphscope._facts.flow import BEFORE_THE_TRACE, Op, Shape
from graphscope._facts.incidents import Bypass, Conflict, HiddenWrite
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Backward
from graphscope._record.intercept import compat, errors, fingerprints, tensors
from graphscope._record.intercept.compat import Node
from graphscope._record.state.flow import STARTED
from graphscope._record.state.pack_hooks import SAVES, Save
from graphscope._record.state.storages import StorageRecord, Unchecked, storage_of

Records: TypeAlias = dict[int, StorageRecord]  # by the storage's id


class Overwrites(Detector):
    """Walks the graph only if a backward fails, or a write may have got past the version check."""

    doing = "examining saved tensors"
    writes = (Conflict, HiddenWrite)

    @on(events.BeforeBackward)
    def before(self, event: events.BeforeBackward) -> None:
        this = event.backward
        if this.root.oldest_op_id <= self.state.writes.last_unchecked:
            this.notes[self] = self._hidden_writes(this)

    @on(events.BeforeInnerBackward)
    def before_inner(self, event: events.BeforeInnerBackward) -> None:
        if event.backward.root.id <= self.state.writes.last_unchecked:
            event.outer.notes.setdefault(self, []).extend(self._hidden_writes(event.backward))

    @on(events.AfterBackward)
    def after(self, event: events.AfterBackward) -> None:
        for write in event.backward.notes.get(self, ()) if event.backward else ():
            self.report(write, write.saver)

    @on(events.BackwardFailed)
    def failed(self, event: events.BackwardFailed) -> None:
        if errors.MODIFIED not in (message := str(event.error)):
            return
        if not compat.CAN_PACK:
            self.facts.gap(gaps.UNREADABLE_VIEWS)
        conflicts = self._conflicts(event.backward, message)
        for conflict in dict.fromkeys(conflicts):
            self.report(conflict, conflict.saver, conflict.carried, event.backward.root)

    def _conflicts(self, this: Backward, message: str) -> list[Conflict]:
        """Every saved tensor that fails its version check; torch only reports the first."""
        found: list[Conflict] = []
        records = self.state.storage_records()
        carried = this.carried(self.state.key, self.state.clock.last_update)

        def add(
            saver: Op | None, record: StorageRecord | None, shape: Shape, was: int, now: int
        ) -> None:
            writes = record.writes_since(was) if record else ()
            site = saver.site if saver else _maker(record, was)
            first = writes[0].site if writes else None
            leaf = _leaf_index(record, shape)
            stale = carried if saver and saver.id < self.state.clock.last_update else None
            found.append(
                Conflict(site, this.site, first, leaf, saver, shape, writes, was, now, stale)
            )

        for node, op, _ in this.walk(self.state.key):
            for record, shape, was, now in (
                failing_slots(records, node, op) if self.state.may_read_slots() else ()
            ):
                add(op, record, shape, was, now)
            for save in node.metadata.get(SAVES, ()):
                writes = save.record.writes
                if save.checked and writes and writes[-1].version > save.version:
                    add(op, save.record, save.shape, save.version, writes[-1].version)
        if torchs := errors.stale_tensor(message):
            shape, _, was, now = torchs
            if (shape, was, now) not in [(c.shape, c.saved_version, c.version) for c in found]:
                # Saved by a node that shows no slots.
                add(None, _written_to(records, None, torchs), shape, was, now)
        return found

    def _hidden_writes(self, this: Backward) -> list[HiddenWrite]:
        """Saved tensors that changed. If the backward goes through, torch did not notice."""
        found = []
        for node, op, _ in this.walk(self.state.key):
            if op is None:
                continue
            for record, shape, write in self._changed(node, op):
                leaf = _leaf_index(record, shape)
                writes = (write.write,)
                found.append(
                    HiddenWrite(
                        op.site, this.site, write.write.site, leaf, op, shape, writes, write.bypass
                    )
                )
        return found

    def _changed(self, node: Node, op: Op) -> Iterator[tuple[StorageRecord, Shape, Unchecked]]:
        started = node.metadata.get(STARTED, op.id)
        for _, value in compat.saved_values(node) if self.state.may_read_slots() else ():
            # One with no elements has been released, as ZeRO-3 does, and a hook will bring it back.
            record = (
                self.state.storage_record(value)
                if isinstance(value, Tensor) and value.numel()
                else None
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
            if unchecked := _unchecked_write(save, op, started):
                yield save.record, save.shape, unchecked


def failing_slots(
    records: Records, node: Node, op: Op | None
) -> Iterator[tuple[StorageRecord | None, Shape, int, int]]:
    """The storage, shape, saved version and version of each slot that fails its check."""
    for stale in filter(None, map(errors.stale_tensor, compat.unpack_errors(node))):
        shape, _, was, now = stale
        record = _slot_memory(records, node, shape, now) or _written_to(records, op, stale)
        yield record, shape, was, now


def _written_to(
    records: Records, saver: Op | None, stale: errors.StaleTensor
) -> StorageRecord | None:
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

    known = [m for m in records.values() if m.writes and m.written > since]
    return max((m for m in known if m.writes[-1].version == version), key=likelihood, default=None)


def _slot_memory(records: Records, node: Node, shape: Shape, version: int) -> StorageRecord | None:
    """The slot that torch's message is about. Of those that fit, the one written last."""
    values = tensors.gather(value for _, value in compat.saved_values(node))
    fitting = [
        records.get(id(storage_of(value)))
        for value, now in zip(values, tensors.versions(values), strict=True)
        if (tensors.shape_of(value), now) == (shape, version)
    ]
    return max(filter(None, fitting), key=lambda record: record.written, default=None)


def _unchecked_write(save: Save, op: Op, started: int) -> Unchecked | None:
    """A write that changed what was saved through hooks."""
    for write in save.record.unchecked:
        if write.time < max(op.id, started) or write.write.op == op.id:
            continue
        if save.checked and write.bypass is not Bypass.DATA:
            continue
        # A recompute repeats only the writes before its last save, but reads today's parameters.
        if save.region is None or save.record.leaf or write.time < save.region.last_save:
            before = write.before
            if isinstance(before, fingerprints.Region):  # it is known to have changed
                if math.prod(before.shape) != math.prod(save.shape):
                    continue
            elif before and before.holds_for(save.record.storage()):
                return None
            return write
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


def _maker(record: StorageRecord | None, version: int) -> Site | None:
    """The in-place operation that made this version is the one that saved it as its result."""
    return (
        next((w.first.site for w in record.writes if w.version == version), None)
        if record
        else None
    )
