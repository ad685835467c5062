"""The graph of the step that is running, and which earlier steps' graphs are kept."""

from __future__ import annotations

from collections.abc import Iterable

from graphscope._facts import gaps
from graphscope._facts.flow import NO_GRAPH, Cut, LeafSet, Op
from graphscope._facts.graph import OpGraph
from graphscope._facts.record import Facts
from graphscope._record.state.clock import Clock
from graphscope._record.state.schedule import Schedule

MAX_STEP = 50_000  # operations
MAX_GRAPHS = 64
MAX_KEPT = 200_000  # operations, in all of those
_FOR_FINDINGS = 12  # graphs that are kept past those limits


class OpLog:
    """Collects each step's operations in an `OpGraph`.

    A step's graph is kept if it has a structure that no earlier step had, so that the checks see
    every way in which a loss was put together; or if a detector has accused one of its operations.
    """

    def __init__(self, facts: Facts, clock: Clock, schedule: Schedule) -> None:
        self.graph = OpGraph()
        self._is_novel = False  # since the last backward began
        self._facts = facts
        self._clock = clock
        self._schedule = schedule
        self.previous: OpGraph | None = None
        self._leaves: LeafSet = 0  # that the kept graphs' roots reach
        self._cuts: set[Cut] = set()  # in their past

    def append(self, op: Op) -> None:
        by_id = self.graph.by_id
        by_id[op.id] = op
        if len(by_id) > MAX_STEP:
            self._overflow()

    def new_structure(self) -> None:
        """A line has run with other inputs than ever before, or a loss has another past."""
        self._is_novel = True
        self._schedule.examine()

    def include(self, older: Op) -> None:
        """A value from before this step is an operand in it."""
        canonical = older if older.leaf is None else self._facts.leaves.ops[older.leaf]
        self.graph.by_id[older.id] = canonical if canonical.id == older.id else older

    def backward_begins(self, ends: list[Op], *, is_loss: bool) -> bool:
        """Return whether anything behind these values is new."""
        graph = self._facts.latest_graph = self.graph
        for end in ends:
            self.include(end)
            if end.leaves & ~self._leaves or end.detached_leaves.keys() - self._cuts:
                self.new_structure()
            self._leaves |= end.leaves
            self._cuts.update(end.detached_leaves)
        graph.step = self._clock.step
        graph.roots += ends
        graph.losses += ends if is_loss else ()
        is_novel, self._is_novel = self._is_novel, False
        if is_novel and graph.left_out and any(end.oldest_op_id < graph.start for end in ends):
            self._facts.gap(gaps.MANY_OPERATIONS)
        if is_novel and not self._keep(graph, spare=0):
            self._facts.gap(gaps.MANY_STRUCTURES)
            return False
        return is_novel

    def inner_backward_begins(self) -> None:
        """Only its recompute shows the structure of a reentrant checkpoint."""
        is_novel, self._is_novel = self._is_novel, False
        if is_novel and not self._keep(self.graph, spare=0):
            self._facts.gap(gaps.MANY_STRUCTURES)

    def keep(self, accused: Iterable[Op | None] = ()) -> None:
        """Keep the step of these operations. A device's numbers may come a step late."""
        ops, previous = [op for op in accused if op], self.previous
        newest = max((op.id for op in ops), default=NO_GRAPH)
        is_late = previous and newest in previous.by_id and newest not in self.graph.by_id
        graph = previous if previous and is_late else self.graph
        graph.by_id |= {op.id: op for op in ops if op.id not in graph.by_id}
        self._keep(graph, spare=_FOR_FINDINGS)

    def _keep(self, graph: OpGraph, spare: int) -> bool:
        kept = self._facts.graphs
        has_room = len(kept) < MAX_GRAPHS + spare and (
            sum(len(each.by_id) for each in kept) < MAX_KEPT + spare * MAX_STEP // 4
        )
        if has_room and graph not in kept:
            kept.append(graph)
        return graph in kept

    def updated(self) -> None:
        """What ran since the last update was a step, or the rest of one, as in a GAN."""
        facts, graph, previous = self._facts, self.graph, self.previous
        graph.step = self._clock.step
        if previous and previous.step == graph.step and len(previous.by_id) < MAX_STEP:
            previous.extend(graph)
            facts.graphs[:] = dict.fromkeys(previous if g is graph else g for g in facts.graphs)
            graph = previous
        if graph.roots:
            facts.latest_graph = graph
        self.previous, self.graph = graph, OpGraph(graph.step + 1, self._clock.tick())

    def _overflow(self) -> None:
        """Go on in a new graph, with what ran since the last backward, or else the newest part."""
        full = self.graph
        ids = [each for each in full.by_id if each >= full.start]
        newest = ids[len(ids) // 5] if ids else self._clock.tick()
        start = max(newest, *(root.id + 1 for root in full.roots), 0)
        moved = {each: full.by_id.pop(each) for each in ids if each >= start}
        needed = {parent for op in moved.values() for parent in op.parents} & full.by_id.keys()
        by_id = {each: full.by_id[each] for each in needed} | moved
        self.graph = OpGraph(
            full.step, start, by_id, left_out=full.left_out + len(ids) - len(moved)
        )
        self.graph.values = {each: full.values[each] for each in by_id if each in full.values}
