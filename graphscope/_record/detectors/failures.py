"""Backward passes that raise: for want of a graph, or in a node."""

from __future__ import annotations

import functools
import traceback

from graphscope._facts.flow import BEFORE_THE_TRACE, Op
from graphscope._facts.incidents import FreedGraph, NodeRaised, NoGraph, NotInGraph
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.detectors._version_checks import FREED, MODIFIED, SavedTensorInspector
from graphscope._record.events import Backward
from graphscope._record.intercept import compat, nodes


class Failures(Detector):
    """Tells torch's errors apart by their text, and finds the value that each is about."""

    doing = "examining a backward that failed"
    writes = (FreedGraph, NoGraph, NotInGraph, NodeRaised)
    _freed: tuple[Site, Op] | None = None  # the last backward to free a graph, and its loss
    _entered: tuple[Op, Site | None] | None = None  # the last node that began, of those watched

    @on(events.OpInspected)
    def inspected(self, event: events.OpInspected) -> None:
        """A backward that torch lacks raises the first time, so only new lines are watched."""
        if event.is_new:
            self.hook_before(event.node, functools.partial(self._enter, event.op, None))

    @on(events.FunctionApplied)
    def applied(self, event: events.FunctionApplied) -> None:
        self.hook_before(event.node, functools.partial(self._enter, event.op, event.backward))
        self.hook(event.node, self._leave)

    def _enter(self, op: Op, backward: Site | None, _: object) -> None:
        self._entered = op, backward

    def _leave(self, *_: object) -> None:
        self._entered = None

    @on(events.BeforeBackward)
    def before(self, event: events.BeforeBackward) -> None:
        """Afterwards, what this very backward has freed could not be told from the rest."""
        this, self._entered = event.backward, None
        if (
            this.root.oldest_op_id < self.state.clock.last_free
            or this.root.oldest_op_id == BEFORE_THE_TRACE
        ):
            this.notes[self] = SavedTensorInspector(self.state, this).freed()

    @on(events.AfterBackward)
    def after(self, event: events.AfterBackward) -> None:
        if event.backward and event.backward.frees:
            self._freed = event.backward.site, event.backward.root

    @on(events.BackwardFailed)
    def failed(self, event: events.BackwardFailed) -> None:
        this, error, message = event.backward, event.error, str(event.error)
        if (
            not isinstance(error, Exception)
            or compat.is_out_of_memory(error)
            or MODIFIED in message
        ):
            return
        if FREED in message:
            self._was_freed(this)
        elif "does not require grad and does not have a grad_fn" in message:
            end = next((op for op in this.ends if not op or not op.leaves), None)
            self.report(NoGraph(this.site, end), this.root)
        elif "not have been used in the graph" in message or "does not require grad" in message:
            subject = self._missing_input(this)
            self.report(NotInGraph(this.site, subject, this.root), subject, this.root)
        else:
            self._raised(this, error)

    def _raised(self, this: Backward, error: Exception) -> None:
        op, backward = self._entered or (None, None)
        inner = [
            self.state.frames.place_in_program(frame.f_code, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        written = next(filter(None, reversed(inner)), None)  # a hook, or a custom backward
        if written and not backward:
            op = None
        if op or written:
            what = self.facts.quote(error, is_torchs=self.state.frames.raised_in_torch(error))
            inside = Site(written) if written else backward
            self.report(
                NodeRaised(op.site if op else inside, this.site, inside, what, op), op, this.root
            )

    def _was_freed(self, this: Backward) -> None:
        inspector, clock = SavedTensorInspector(self.state, this), self.state.clock
        shared = this.notes.get(self) or [(inspector.carried(), None)]
        # Prefer a shared tensor whose parameters were not just stepped.
        carried, reused = min(
            shared, key=lambda pair: bool(pair[0] and pair[0].leaves & self.state.grads.applied)
        )
        freed_at, first_loss = self._freed or (None, None)
        across = carried is not None and clock.is_of_earlier_iteration(carried.id, this.root.leaves)
        taken = self._taker(carried, first_loss) if carried and first_loss and not across else None
        freed = FreedGraph(this.site, freed_at, carried, reused, across, taken)
        self.report(freed, carried, this.root)

    def _taker(self, shared: Op, loss: Op) -> Op | None:
        """Where the first loss took the value, if its own optimizer trains nothing behind that."""
        own = [each for each in self.facts.optimizers if each.held & loss.leaves & ~shared.leaves]
        if not own or any(each.held & shared.leaves for each in own):
            return None
        graph = self.state.log.graph.copy()
        graph.extend(self.state.log.previous or graph)  # its optimizer may have stepped since
        users = (op for op in graph.ancestors([loss]) if shared.id in op.parents)
        return min(users, key=lambda op: op.id, default=None)

    def _missing_input(self, this: Backward) -> Op | None:
        reached = {visit.node for visit in nodes.walk(this.nodes, self.state.flow.key)}
        for tensor, op in this.inputs:
            node = nodes.node_of(tensor)
            if not op or not (op.leaves & this.root.leaves if node is None else node in reached):
                return op
        return None
