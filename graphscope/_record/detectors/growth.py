"""Noticing tensors and graphs that pile up from one turn of a loop to the next.

A healthy program pays for two numbers in each turn, and for nothing in each operation. Every
tensor refers to its class, and every recorded node refers to the recorder's key, so Python's
reference counts of those two objects say how many tensors and nodes are alive. Only when one of the
counts keeps climbing is a census taken, in a few turns, to see which holder has more each time.
From then on, the length of that one holder is read in each turn.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from types import FrameType

import torch

from graphscope._facts.flow import LeafSet
from graphscope._facts.memory import Course, Growth, Turn
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.detectors._census import Key
from graphscope._record.detectors._piles import FollowedPile
from graphscope._record.detectors._search import Rise, Search
from graphscope._record.detectors._trends import Loop, Patience, live_counts
from graphscope._record.intercept import compat
from graphscope._record.intercept.frames import stack
from graphscope._record.state.shared import State

MAX_PILES = 256
_MAX_CALLS = 1024  # of modules, that are remembered between two backward passes


class Growing(Detector):
    """Reads the gauges in each step, and in each forward pass that no backward follows."""

    doing = "looking for tensors that pile up"
    writes = (Growth,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._loops: dict[Turn, Loop] = {}  # the current one of each sort
        self._searches: dict[Turn, Search] = {}  # that are under way in those
        self._patience = {turn: Patience() for turn in Turn}
        self._piles: dict[Key, FollowedPile] = {}
        self._step = 0  # that was last counted
        self._turns = 0  # of all the loops
        self._calls: dict[object, int] = {}  # since the last backward, each with `_turns` then
        self._differentiated: set[object] = set()  # calls whose passes a later backward has used
        self._examine = self.guarded(self._examine_turn)  # it takes the lock

    # The turns of the program's loops

    @on(events.AfterUpdate)
    def updated(self, event: events.AfterUpdate) -> None:
        self._stepped(event.update.leaves)

    @on(events.UnrecordedUpdate)
    def unrecorded(self, event: events.UnrecordedUpdate) -> None:
        self._stepped(event.update.leaves)

    def _stepped(self, leaves: LeafSet) -> None:
        """Only a step's first update counts. The training of another model is another loop."""
        self._calls.clear()
        if self._step == self.state.clock.step:
            return
        self._step, loop = self.state.clock.step, self._loops.get(Turn.STEP)
        if loop is None:  # the backward passes so far have only accumulated one step's gradients
            self._searches.pop(Turn.BACKWARD, None)
            for key, followed in list(self._piles.items()):
                if followed.loop.turn is Turn.BACKWARD:
                    self._piles.pop(key).pile.course = Course.STOPPED
        is_same = loop is not None and isinstance(loop.key, int) and loop.key & leaves
        self._turn(Turn.STEP, loop.key if loop and is_same else leaves)

    @on(events.AfterBackward)
    def differentiated(self, event: events.AfterBackward) -> None:
        if event.backward and event.backward.is_full and not self._step:
            self._turn(Turn.BACKWARD, None)

    @on(events.ForwardBegan)
    def called(self, event: events.ForwardBegan) -> None:
        self._pass_begins((event.call.site, event.call.module), in_eval=not event.module.training)

    @on(events.OpInspected)
    def inspected(self, event: events.OpInspected) -> None:
        """In a model that has no modules, a pass begins where a weight first meets the data."""
        op = event.op
        if op.call is None and op.oldest_op_id == op.id and op.sees_data:
            self._pass_begins(op.site, in_eval=False)
            if op.site not in self._differentiated:
                self.inspect_next_turn(event.invocation.call)

    def _pass_begins(self, key: object, *, in_eval: bool) -> None:
        """Of the calls that repeat, one stands for the loop until another repeats without it."""
        last, loop = self._calls.get(key), self._loops.get(Turn.FORWARD)
        if len(self._calls) >= _MAX_CALLS:
            self._calls.clear()
        is_turn = last is not None and (last == self._turns or bool(loop and loop.key == key))
        is_trained = is_turn and key in self._differentiated and torch.is_grad_enabled()
        if is_turn and not (is_trained or compat.is_inside_backward()):
            self._turn(Turn.FORWARD, key, in_eval=in_eval)
        self._calls[key] = self._turns

    def _turn(self, turn: Turn, key: object, *, in_eval: bool = False) -> None:
        loop = self._loops.get(turn)
        if loop is None or loop.key != key:
            loop = self._loops[turn] = Loop(turn, key)
            self._searches.pop(turn, None)
        self._turns += 1
        self._patience[turn].turns += 1
        loop.in_eval = in_eval
        loop.read(live_counts(self.state.key), self.state.now())
        if self._piles or loop.has_risen:
            self._examine(loop)

    @on(events.BeforeBackward)
    def before_backward(self, event: events.BeforeBackward) -> None:
        self._calls.clear()
        if passes := self._loops.get(Turn.FORWARD):
            # What the steps between two evaluations add is not to be counted as an evaluation's.
            search = self._searches.pop(Turn.FORWARD, None)
            if event.backward.root.oldest_op_id < passes.latest:
                self._differentiated.add(self._loops.pop(Turn.FORWARD).key)
            elif search:
                self._conclude(search)
            passes.marks.clear()
        for followed in self._piles.values():
            followed.note_backward(event.backward)

    @on(events.Reporting)
    def ending(self, event: events.Reporting) -> None:
        if not event.ended_normally:
            return
        for followed in self._piles.values():
            followed.follow(None, _frames())
        if (steps := self._loops.get(Turn.STEP)) and steps.is_climbing:
            self._searches.setdefault(Turn.STEP, Search(self.state, steps))
        for search in self._searches.values():
            self._conclude(search)
        for followed in self._piles.values():
            followed.pile.saw_the_end = True

    # Finding the piles

    def _examine_turn(self, loop: Loop) -> None:
        frames = _frames()
        for followed in self._piles.values():
            followed.follow(loop, frames)
        if not loop.has_risen or not (search := self._searches.get(loop.turn) or self._begin(loop)):
            return
        self._add(search.advance(frames), loop, frames)
        if search.is_over:
            del self._searches[loop.turn]
            loop.expect(search.rates if search.has_found else None)

    def _begin(self, loop: Loop) -> Search | None:
        patience = self._patience[loop.turn]
        if not (loop.is_climbing and patience.has_waited):
            return None
        patience.spend()
        # Tensors in reference cycles, such as a distribution's, only wait for the collector. Its
        # young generations take a small part of the time that a census does.
        if gc.isenabled() and gc.collect(1):
            loop.correct(live_counts(self.state.key))
        if not loop.is_climbing:
            return None
        self.examine_next_steps()
        return self._searches.setdefault(loop.turn, Search(self.state, loop))

    def _conclude(self, search: Search) -> None:
        frames = _frames()
        self._add(search.conclude(frames), search.loop, frames)

    def _add(self, rises: Iterable[Rise], loop: Loop, frames: list[FrameType]) -> None:
        for rise in rises:
            known = self._piles.get(rise.key)
            if len(self._piles) >= MAX_PILES or (known and not known.is_succeeded_in(loop)):
                continue
            if known:
                known.pile.course = Course.STOPPED  # the new pile speaks for it
            self._patience[loop.turn].refund()
            followed = self._piles[rise.key] = FollowedPile(self.state, rise, loop, frames)
            pile = followed.pile
            site = pile.kept.site if pile.kept else None
            self.report(Growth(site, pile), pile.kept if pile.nodes else None)


def _frames() -> list[FrameType]:
    """From the caller's caller outwards. A frame that holds a list with itself is a cycle."""
    return list(stack(sys._getframe(2)))
