"""Forward passes that read autocast's cached copy of a weight, made before its last update."""

from __future__ import annotations

import sys

from graphscope._facts.flow import LeafSet
from graphscope._facts.incidents import StaleCast
from graphscope._facts.places import Place, Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, nodes


class StaleCasts(Detector):
    """Walks a graph only if an update has run inside an autocast block, whose cache outlives it."""

    doing = "looking for stale copies of weights"
    writes = (StaleCast,)
    _updated: LeafSet = 0
    _first_node = 0  # the sequence number after that update
    _update: tuple[Site, tuple[Place, ...]] | None = None

    @on(events.AfterUpdate)
    def updated(self, event: events.AfterUpdate) -> None:
        if event.update.unapplied and compat.autocast_may_cache():
            self._updated |= event.update.unapplied
            self._first_node = compat.sequence_number()
            self._update = event.update.site, self.state.frames.callers(sys._getframe(1))

    @on(events.BeforeBackward)
    def before(self, event: events.BeforeBackward) -> None:
        this, stale = event.backward, 0
        if not (self._update and this.root.leaves & self._updated):
            return
        for node, op, _ in nodes.walk(this.nodes, self.state.key):
            is_old = compat.sequence_number_of(node) < self._first_node
            if (
                is_old
                and op
                and op.id > self.state.clock.last_update
                and nodes.name_of(node) == "ToCopy"
            ):
                source = self.state.op_of_edge(nodes.pin(node)[0][0])
                stale |= source.leaves if source and source.leaf is not None else 0
        if stale & self._updated:
            self.report(StaleCast(self._update[0], stale & self._updated, self._update[1]))
        self._updated &= ~this.root.leaves
