"""Writes to tensors: those that bump a version, and those that get past it."""

from __future__ import annotations

from torch import Tensor, UntypedStorage

from graphscope._facts.flow import BEFORE_THE_TRACE
from graphscope._facts.incidents import Bypass, Write
from graphscope._record.intercept import compat, fingerprints
from graphscope._record.intercept.fingerprints import Fingerprint, Region
from graphscope._record.state.clock import Clock
from graphscope._record.state.storages import StorageRecord, Storages, Unchecked, storage_of

_DATA_SET = 16  # times the bytes that an operation reads of it: only that batch is compared
_MAX_BATCHES = 4096  # of one data set, in one forward pass


class Writes:
    """Logs the writes to each storage, for the detector `Overwrites` to read."""

    def __init__(self, clock: Clock, storages: Storages) -> None:
        self.last_unchecked = BEFORE_THE_TRACE - 1
        self.last_exposed = BEFORE_THE_TRACE - 1
        self._clock = clock
        self._storages = storages

    def fingerprint_before(self, tensor: Tensor, *, in_function: bool) -> Fingerprint | None:
        """Taken ahead of a write that may be hidden, so that one which changes nothing is quiet."""
        record = self._storages.find(tensor)
        at_risk = (record and record.bypass) or (in_function and tensor.requires_grad)
        storage = (
            storage_of(tensor) if at_risk and (self._clock.graph_waits or in_function) else None
        )
        return None if storage is None else fingerprints.fingerprint(storage)

    def log(
        self, tensor: Tensor, write: Write, before: Fingerprint | None, *, in_function: bool
    ) -> StorageRecord | None:
        record = self._storages.of(tensor)
        if record is None:
            return None
        record.log(write, tensor, self._clock.tick())
        bypass = Bypass.FUNCTION if in_function and tensor.requires_grad else record.bypass
        if bypass:
            self.unchecked(record, write, bypass, before or record.fingerprint)
        self._was_written(record)
        return record

    def unchecked(
        self, record: StorageRecord, write: Write, bypass: Bypass, before: Fingerprint | None
    ) -> None:
        self.last_unchecked = now = self._clock.tick()
        # With no operation since the last such write, nothing new can have been saved.
        unsaved = record.unchecked and record.unchecked[-1].time > self._clock.last_graph_op
        if not unsaved or bypass is Bypass.FUNCTION:
            record.log_unchecked(Unchecked(now, write, bypass, before))

    def stepped(self, tensor: Tensor, version: int, write: Write) -> None:
        """An optimizer updated this parameter. Fused ones, and those that use `.data`, hide it."""
        if record := self._storages.of(tensor):
            now = compat.version_of(tensor)
            if now != version:
                record.log(write, tensor, self._clock.tick())
            if now == version or record.bypass is Bypass.HOOKS:
                bypass = Bypass.OPTIMIZER if now == version else Bypass.HOOKS
                self.unchecked(record, write, bypass, None)
            self._was_written(record)

    def _was_written(self, record: StorageRecord) -> None:
        record.batches.clear()
        if record.fingerprint:
            self._refresh(record)

    # Memory shared with numpy changes with no call to see, so its content is compared.

    def expose(self, tensor: Tensor) -> None:
        record, storage = self._storages.of(tensor), storage_of(tensor)
        if record is None or storage is None:
            return
        if storage.nbytes() > max(fingerprints.WHOLE, _DATA_SET * tensor.nbytes):
            self._expose_batch(record, Region.of(tensor), storage)
        else:
            self._compare_whole(record)
        self.last_exposed = self._clock.tick()

    def _expose_batch(self, record: StorageRecord, batch: Region, storage: UntypedStorage) -> None:
        batches = record.batches
        if batches and next(reversed(batches.values()))[1] < self._clock.last_free:
            batches.clear()  # their graph is gone, and the program may write there now
        if batch not in batches:
            batches[batch] = batch.checksum(storage), self._clock.tick()
        if len(batches) > _MAX_BATCHES:
            del batches[next(iter(batches))]

    def compare(self, record: StorageRecord) -> None:
        """Only for memory that torch is about to read too: any other may have been unmapped."""
        if record.fingerprint:
            self._compare_whole(record)
        if (storage := record.storage()) is not None:
            for batch, (before, known_good) in record.batches.items():
                if batch.checksum(storage) != before:
                    self._changed_outside(record, batch, known_good)

    def _compare_whole(self, record: StorageRecord) -> None:
        before, known_good = record.fingerprint, record.fingerprinted
        self._refresh(record)
        if before and record.fingerprint and not before.matches(record.fingerprint):
            self._changed_outside(record, before, known_good)

    def _changed_outside(
        self, record: StorageRecord, before: Fingerprint | Region, known_good: int
    ) -> None:
        """Date the write as early as possible, so that only what was saved for sure is accused."""
        record.log_unchecked(Unchecked(known_good, Write(None, "numpy"), Bypass.OUTSIDE, before))
        self.last_unchecked = max(self.last_unchecked, known_good)

    def _refresh(self, record: StorageRecord) -> None:
        storage = record.storage()
        record.fingerprint = None if storage is None else fingerprints.fingerprint(storage)
        record.fingerprinted = self._clock.tick()
