"""Backward passes that raise for want of a graph: freed, missing, or without the input."""

from __future__ import annotations

from graphscope._facts.flow import BEFORE_THE_TRACE, Op
from graphscope._facts.gaps import Gap
from graphscope._facts.incidents import FreedGraph, NoGraph, NotInGraph
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Backward
from graphscope._record.intercept import nodes
from graphscope._record.state.saved import FREED, MODIFIED, SavedTensorInspector


class Failures(Detector):
    """Tells torch's errors apart by their text, and finds the value that each is about."""

    doing = "examining a backward that failed"
    writes = (FreedGraph, NoGraph, NotInGraph)
    _freed_at: Site | None = None

    @on(events.BeforeBackward)
    def before(self, event: events.BeforeBackward) -> None:
        """Afterwards, what this very backward has freed could not be told from the rest."""
        this = event.backward
        if this.root.born < self.state.clock.last_free or this.root.born == BEFORE_THE_TRACE:
            this.notes[self] = SavedTensorInspector(self.state, this).freed()

    @on(events.AfterBackward)
    def after(self, event: events.AfterBackward) -> None:
        if event.backward and event.backward.frees:
            self._freed_at = event.backward.site

    @on(events.BackwardFailed)
    def failed(self, event: events.BackwardFailed) -> None:
        this, message = event.backward, str(event.error)
        if FREED in message:
            self._freed(this)
        elif "does not require grad and does not have a grad_fn" in message:
            end = next((op for op in this.ends if not op or not op.reach), None)
            self.report(NoGraph(this.site, end), during=this)
        elif "not have been used in the graph" in message or "does not require grad" in message:
            subject = self._missing_input(this)
            self.report(NotInGraph(this.site, subject, this.root), subject, during=this)
        elif MODIFIED not in message:
            self.facts.gap(
                Gap(
                    f"The backward at line {this.site.place.line} failed for a reason that "
                    "graphscope has no check for, so the gradients that it would have given "
                    "are unknown."
                )
            )

    def _freed(self, this: Backward) -> None:
        inspector = SavedTensorInspector(self.state, this)
        carried, reused = this.notes.get(self) or (inspector.carried(), None)
        across = carried is not None and carried.id < self.state.clock.last_update
        freed = FreedGraph(this.site, self._freed_at, carried, reused, across)
        self.report(freed, carried, during=this)

    def _missing_input(self, this: Backward) -> Op | None:
        reached = {visit.node for visit in nodes.walk(this.nodes, self.state.flow.key)}
        for tensor, op in this.inputs:
            node = nodes.node_of(tensor)
            if not op or not (op.reach & this.root.reach if node is None else node in reached):
                return op
        return None
