"""A loss that a loop computes in every turn, and that backward is only called on in some."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from graphscope._facts import operations
from graphscope._facts.flow import Op, union
from graphscope._facts.graph import OpGraph
from graphscope._facts.losses import LostTurns, TurnFacts
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import norms
from graphscope._record.intercept.norms import DeferredScalar
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_MAX_TURNS = 64  # of one line, between two updates
# A loss may be logged like this. Any other use, such as a comparison, may be what it is for.
_LOGS = operations.LINEAR | operations.named("item tolist numpy")


class _Turn(NamedTuple):
    """One scalar result of a line."""

    op: Op
    stack: object
    value: DeferredScalar


class Turns(Detector):
    """Groups the scalar results of a full step by the whole stack of calls that made them.

    One stack that is met twice between two updates is a loop. A function that training and
    validation share is reached by two stacks.
    """

    doing = "following the turns of a loop over losses"
    writes = (TurnFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(TurnFacts).lost
        self._turns: defaultdict[Site, list[_Turn]] = defaultdict(list)

    @on(events.OpInspected)
    def inspected(self, event: events.OpInspected) -> None:
        op, state = event.op, self.state
        if op.shape or op.site is None or not state.schedule.is_full_step:
            return
        if len(turns := self._turns[op.site]) < _MAX_TURNS:
            # One loop may go through a training and a validation phase.
            modes = [module.training for module, fact in state.modules() if fact.parent is None]
            stack = state.frames.callers(event.invocation.frame), *modes
            turns.append(_Turn(op, stack, norms.number(event.output)))
            self.inspect_next_turn(event.invocation.call)

    @on(events.BeforeUpdate)
    def before_update(self, event: events.BeforeUpdate) -> None:
        turns, self._turns = self._turns, defaultdict(list)
        loops = {site: each for site, each in turns.items() if len(each) > 1 or site in self._own}
        graph = self.state.log.graph.copy() if loops else OpGraph()
        for site, made in loops.items():
            stacks = {turn.stack for turn in made if _is_term(graph, turn.op)}
            loop = [turn for turn in made if turn.stack in stacks and turn.op.id in graph.by_id]
            # The loss of another model may still be waiting for its own optimizer's turn.
            trained = union(turn.op.leaves for turn in loop if turn.op in graph.upstream)
            alike = (
                t.op for t in loop if not self.facts.leaves.loss_identity(t.op.leaves) & ~trained
            )
            if lost := [op for op in alike if _is_lost(graph, op)]:
                self._note(site, graph, loop, lost)
            elif stacks:
                self._own.pop(site, None)

    def _note(self, site: Site, graph: OpGraph, loop: list[_Turn], lost: list[Op]) -> None:
        if site not in self._own:
            self._own[site] = LostTurns(lost[0], len(lost), len(loop))
            self.keep_graph(lost[0])
            self.examine_next_steps()
        found = self._own[site]
        found.steps += 1
        is_read = all(map(graph.users, lost))

        def came(numbers: Numbers) -> None:
            values = {turn.op: number or 0.0 for turn, number in zip(loop, numbers, strict=True)}
            dropped = [values.pop(op) for op in lost]
            found.takes_smallest &= is_read and max(values.values(), default=0) <= min(dropped)
            found.takes_largest &= is_read and min(values.values(), default=0) >= max(dropped)

        self.after_device_sync([turn.value for turn in loop], came)


def _is_term(graph: OpGraph, op: Op) -> bool:
    """Whether the value is differentiated as it is, or as part of a weighted sum."""
    onward = graph.descendants([op], lambda each: each is op or each.name in operations.LINEAR)
    return op in graph.upstream and any(each in graph.roots for each in onward)


def _is_lost(graph: OpGraph, loss: Op) -> bool:
    """Whether a model ran just for this loss, and nothing but a log has a use for it."""
    if loss in graph.upstream:
        return False
    if any(op.name not in _LOGS for op in graph.descendants(graph.users(loss))):
        return False
    own = graph.ancestors_among(loss, lambda op: op.leaves and op not in graph.upstream)
    return any(map(graph.is_layer, own))
