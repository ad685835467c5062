"""Saved tensors that changed before their backward, whether torch notices or not."""

from __future__ import annotations

from graphscope._facts import gaps
from graphscope._facts.incidents import Conflict, HiddenWrite
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.detectors._version_checks import MODIFIED, SavedTensorInspector
from graphscope._record.intercept import compat


class Overwrites(Detector):
    """Walks the graph only if a backward fails, or a write may have got past the version check."""

    doing = "examining saved tensors"
    writes = (Conflict, HiddenWrite)

    @on(events.BeforeBackward)
    def before(self, event: events.BeforeBackward) -> None:
        this = event.backward
        if this.root.oldest_op_id <= self.state.writes.last_exposed:
            SavedTensorInspector(self.state, this).compare_shared()
        if this.root.oldest_op_id <= self.state.writes.last_unchecked:
            this.notes[self] = SavedTensorInspector(self.state, this).hidden_writes()

    @on(events.AfterBackward)
    def after(self, event: events.AfterBackward) -> None:
        for write in event.backward.notes.get(self, ()) if event.backward else ():
            self.report(write, write.saver)

    @on(events.BackwardFailed)
    def failed(self, event: events.BackwardFailed) -> None:
        if MODIFIED not in (message := str(event.error)):
            return
        if not compat.CAN_PACK:
            self.facts.gap(gaps.UNREADABLE_VIEWS)
        conflicts = SavedTensorInspector(self.state, event.backward).conflicts(message)
        for conflict in dict.fromkeys(conflicts):
            self.report(conflict, conflict.saver, conflict.carried, event.backward.root)
