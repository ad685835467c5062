"""What ends in an exception: a backward, an operation that torch refuses, or a `.grad` of None."""

from __future__ import annotations

import re
import traceback
from collections.abc import Sequence
from dataclasses import replace

from graphscope._facts.checkpoints import LatestRecompute, OtherRecompute
from graphscope._facts.flow import BEFORE_THE_TRACE, CutKind, Op
from graphscope._facts.graph import walk
from graphscope._facts.incidents import (
    FreedGraph,
    NodeRaised,
    NoGraph,
    NoneRead,
    NotInGraph,
    Refusal,
    RefusalKind,
    UnfinishedReduction,
)
from graphscope._facts.places import Place, Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Backward
from graphscope._record.intercept import compat, errors, nodes
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.frames import GradContext
from graphscope._record.intercept.nodes import Visit
from graphscope._source import lookup

_MAX_LOOKS = 8  # at freed nodes: each is a walk


class Failures(Detector):
    """Tells torch's errors apart by their text, and finds the value that each is about."""

    doing = "examining a backward that failed"
    writes = (FreedGraph, NoGraph, NotInGraph, NodeRaised)
    _freed: tuple[Site, Op] | None = None  # the last backward to free a graph, and its loss
    _entered: tuple[Op, Site | None] | None = None  # the node that is running, if it is watched

    @on(events.OpInspected)
    def inspected(self, event: events.OpInspected) -> None:
        """A backward that torch lacks raises the first time, so only new lines are watched."""
        if event.is_new:
            for node in nodes.own_nodes(event.node, self.state.key):
                self.hook_before(node, self._enter, event.op, None)
                self.hook(node, self._leave)

    @on(events.FunctionApplied)
    def applied(self, event: events.FunctionApplied) -> None:
        self.hook_before(event.node, self._enter, event.op, event.backward)
        self.hook(event.node, self._leave)

    def _enter(self, op: Op, backward: Site | None, _: object) -> None:
        self._entered = op, backward

    def _leave(self, *_: object) -> None:
        self._entered = None

    @on(events.BeforeBackward)
    def before(self, event: events.BeforeBackward) -> None:
        """Afterwards, what this very backward has freed could not be told from the rest."""
        this, self._entered = event.backward, None
        self.facts.section(LatestRecompute).raised = False
        if (
            this.root.oldest_op_id < self.state.clock.last_free
            or this.root.oldest_op_id == BEFORE_THE_TRACE
        ):
            this.notes[self] = self._freed_entries(this)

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
            or errors.MODIFIED in message
        ):
            return
        latest = self.facts.section(LatestRecompute)
        if errors.RECOMPUTE_DIFFERS.search(message) or (latest.raised and latest.difference):
            what = type(error).__name__
            other = OtherRecompute(
                latest.checkpoint or this.site, latest.difference, latest.leaves, what, this.site
            )
            self.report(other, this.root)
        elif errors.FREED in message:
            self._was_freed(this)
        elif errors.NO_GRAD_FN in message:
            end = next((op for op in this.ends if not op or not op.leaves), None)
            self.report(NoGraph(this.site, end), this.root)
        elif errors.NOT_IN_GRAPH.search(message):
            query = self._missing_input(this)
            self.report(query, query.subject, this.root)
        else:
            self._raised(this, error)

    def _raised(self, this: Backward, error: Exception) -> None:
        op, backward = self._entered or (None, None)
        inner = [
            self.state.frames.place_in_program(frame.f_code, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        written = next(filter(None, reversed(inner)), None)  # a hook, or a custom backward
        reason, is_inferred = errors.raise_reason(str(error)), not (op or written)
        if written and not backward:
            op = None
        elif is_inferred:
            op = self._first_not_run(this)
        inside = Site(written) if written else backward
        raised = NodeRaised(
            op.site if op else inside,
            this.site,
            inside,
            self.facts.quote(error, is_torchs=self.state.frames.raised_in_torch(error)),
            reason,
            op,
            is_inferred=is_inferred and op is not None,
        )
        self.report(raised, op, this.root)

    def _first_not_run(self, this: Backward) -> Op | None:
        """Backward runs the latest node first, and frees what each one saved once it has run."""
        if not (this.frees and self.state.may_read_slots()):
            return None
        waiting = (
            op
            for node, op, _ in this.walk(self.state.key)
            if op and (nodes.name_of(node) == "NotImplemented" or any(compat.saved_values(node)))
        )
        return max(waiting, key=lambda op: op.id, default=None)

    def _freed_entries(self, this: Backward) -> list[tuple[Op | None, Op | None]]:
        """The values that lead into a part of the graph that is freed, each with its use."""
        border, key, looks = self.state.clock.last_free, self.state.key, _MAX_LOOKS
        entries: list[Visit] = []
        found: dict[Node, tuple[Op | None, Op | None]] = {}
        for visit in this.walk(key) if self.state.may_read_slots() else ():
            node, op, consumer = visit
            if op and op.id >= border and op.oldest_op_id != BEFORE_THE_TRACE:
                continue
            if op and consumer and consumer.id > border:
                entries.append(visit)
            if any(errors.FREED in error for error in compat.unpack_errors(node)):
                leading = (e for e in reversed(entries) if node in walk([e.node], nodes.inputs))
                entry = next(leading, visit)
                found.setdefault(entry.node, (entry.op, entry.consumer))
                if (looks := looks - 1) == 0:
                    break
        return list(found.values())

    def _was_freed(self, this: Backward) -> None:
        clock = self.state.clock
        shared = this.notes.get(self) or [(this.carried(self.state.key, clock.last_update), None)]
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

    def _missing_input(self, this: Backward) -> NotInGraph:
        reached = set(walk(this.nodes, nodes.inputs))
        edges = {edge for node in reached for edge in nodes.pin(node)}
        edges |= {(nodes.node_of(output), output.output_nr) for output in this.outputs}
        for tensor, op in this.inputs:
            node = nodes.node_of(tensor)
            if not op or not (op.leaves & this.root.leaves if node is None else node in reached):
                return NotInGraph(this.site, op, this.root)
            if node is not None and (node, tensor.output_nr) not in edges:
                return NotInGraph(this.site, op, this.root, is_sibling=True)
        return NotInGraph(this.site, None, this.root)


class Refusals(Detector):
    """Keeps the latest refusal, with its text, until the block ends."""

    doing = "noting what torch refused"
    writes = (Refusal, UnfinishedReduction)
    _last: tuple[str, Refusal] | None = None

    @on(events.Refused)
    def refused(self, event: events.Refused) -> None:
        text = str(event.error) if isinstance(event.error, RuntimeError) else ""
        for what, pattern in errors.REFUSALS.items():
            if re.search(pattern, text, re.DOTALL):
                self._last = text, Refusal(event.site, what, _subject(event.sources))

    @on(events.OptimizerGiven)
    def given(self, event: events.OptimizerGiven) -> None:
        if not event.tensor.is_leaf:
            subject = self.state.op_of_tensor(event.tensor, event.site)
            self._last = errors.NON_LEAF, Refusal(event.site, RefusalKind.NON_LEAF, subject)

    @on(events.Crashed)
    def crashed(self, event: events.Crashed) -> None:
        facts, text = self.facts, str(event.error)
        if self._last and self._last[0] in text:
            (_, refusal), self._last = self._last, None
            self.report(refusal, refusal.subject)
        elif errors.UNFINISHED_REDUCTION in text:
            waiting = facts.leaves.trainable_now & ~facts.paths.last_filled & ~facts.leaves.retired
            self.report(UnfinishedReduction(facts.grads.last_backward, waiting))


def _subject(sources: Sequence[Op | None]) -> Op | None:
    """The operand that a refusal is about: one made in inference mode, or else the first."""
    known = [source for source in sources if source]
    inferred = (s for s in known if any(cut.kind is CutKind.INFERENCE for cut in s.detached_leaves))
    return next(inferred, known[0] if known else None)


class NoneReads(Detector):
    """Remembers the latest None that the program itself read."""

    doing = "following a gradient that is None"
    writes = (NoneRead,)
    _last: NoneRead | None = None

    @on(events.GradRead)
    def read(self, event: events.GradRead) -> None:
        own = event.context is GradContext.NONE and not event.site.via.endswith("._apply")
        if event.gradient is None and own:
            self._saw(event.site, self.state.op_of_tensor(event.tensor, event.site))

    @on(events.AfterBackward)
    def returned(self, event: events.AfterBackward) -> None:
        if event.backward and not event.backward.accumulates:
            for gradient, (_, subject) in zip(event.result, event.backward.inputs, strict=False):
                if gradient is None:
                    self._saw(event.backward.site, subject)

    def _saw(self, site: Site, subject: Op | None) -> None:
        index = subject.leaf if subject else None
        was_there = index is not None and self.facts.paths.last_filled >> index & 1
        cleared = self.state.grads.last_clear if was_there else None
        self._last = NoneRead(site, None, subject, cleared)
        if subject and subject.leaves and index is None and not site.torch_frame:
            self.report(self._last)

    @on(events.Crashed)
    def crashed(self, event: events.Crashed) -> None:
        read, error = self._last, event.error
        of_none = isinstance(error, AttributeError | TypeError | RuntimeError) and "None" in str(
            error
        )
        if not (read and read.site and of_none):
            return
        there = read.site.place
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            code = frame.f_code
            if code.co_filename != there.file:
                continue
            if lookup.is_in_statement(there, line) or lookup.uses_result(there, line):
                place = Place(there.file, line, function=code.co_qualname)
                crashed = read.site if lookup.is_in_statement(there, line) else Site(place)
                self.report(replace(read, crashed=crashed), read.subject)
                self._last = None
                return
