"""Noticing tensors and graphs that pile up from one turn of a loop to the next.

A healthy program pays for two numbers in each turn, and for nothing in each operation. Every
tensor refers to its class, and every recorded node refers to the recorder's key, so Python's
reference counts of those two objects say how many tensors and nodes are alive. Only when one of the
counts keeps climbing is a census taken, in a few turns, to see which holder has more each time.
From then on, the length of that one holder is read in each turn.
"""

from __future__ import annotations

import bisect
import gc
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from graphscope._facts import operations
from graphscope._facts.flow import NO_GRAPH, LeafSet, Op, union
from graphscope._facts.graph import OpGraph
from graphscope._facts.memory import Course, Growth, Pile, Turn, Use
from graphscope._facts.places import Place
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.detectors._census import Census, Key, Stock
from graphscope._record.detectors._tensors import source_of
from graphscope._record.detectors._trends import LEVELS, History, Loop, Patience
from graphscope._record.intercept import compat, holders
from graphscope._record.intercept.frames import stack
from graphscope._record.intercept.holders import GONE, Address
from graphscope._record.state.shared import State

MAX_PILES = 256
_MAX_CALLS = 1024  # of modules, that are remembered between two backward passes
_COPIES = operations.SAME_NUMBERS | operations.SLICES


class _Taken(NamedTuple):
    """A census, with the loop and the turn that it was taken in."""

    stocks: dict[Key, Stock]
    loop: Loop
    turn: int


@dataclass
class _Search:
    """A few censuses in turns that follow each other, and the gauges when the first was taken."""

    loop: Loop
    turn: int
    counts: tuple[int, int]
    piles: int  # that were known then
    censuses: int = 0
    has_found: bool = False


@dataclass
class _Followed:
    """A pile, with what is needed to keep it up to date."""

    pile: Pile
    loop: Loop
    history: History
    baseline: int  # for a pile with no address: the live tensors that are not part of it
    # The ids of the operations that made the older half of it. The newer half may belong to a
    # forward pass that was still running when it was found.
    older: set[int]
    leaves: LeafSet
    found: int  # the time

    def is_succeeded_in(self, loop: Loop) -> bool:
        """Whether the same holder goes on growing in another loop, such as a second model's."""
        is_other = loop.turn is self.loop.turn and loop.key != self.loop.key
        return is_other and self.pile.course is Course.GROWING


class Growing(Detector):
    """Reads the gauges in each step, and in each forward pass that no backward follows."""

    doing = "looking for tensors that pile up"
    writes = (Growth,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._loops: dict[Turn, Loop] = {}
        self._step = 0  # that was last counted
        self._turns = 0  # of all the loops
        self._calls: dict[object, int] = {}  # since the last backward, each with `_turns` then
        self._in_eval = False
        self._differentiated: set[object] = set()  # calls whose passes a later backward has used
        self._search: _Search | None = None
        self._patience = {turn: Patience() for turn in Turn}
        self._taken: dict[Turn, _Taken] = {}
        self._piles: dict[Key, _Followed] = {}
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
            self._in_eval = in_eval
            self._turn(Turn.FORWARD, key)
        self._calls[key] = self._turns

    def _turn(self, turn: Turn, key: object) -> None:
        loop = self._loops.get(turn)
        if loop is None or loop.key != key:
            loop = self._loops[turn] = Loop(turn, key)
        self._turns += 1
        self._patience[turn].turns += 1
        loop.read(self._counts(), self.state.now())
        if self._piles or loop.has_risen:
            self._examine(loop)

    def _counts(self) -> tuple[int, int]:
        return sys.getrefcount(Tensor), sys.getrefcount(self.state.key)

    def _examine_turn(self, loop: Loop) -> None:
        frames = list(stack(sys._getframe(1)))
        for key, followed in self._piles.items():
            self._follow(key, followed, loop, frames)
        if not loop.has_risen:
            return
        if self._search is None or self._search.loop is not loop:
            if not (loop.is_climbing and self._patience[loop.turn].has_waited):
                return
            if self._was_garbage(loop):
                self._patience[loop.turn].searched(in_vain=True)
                return
            self._search = _Search(loop, loop.turns, self._counts(), len(self._piles))
            self.examine_next_steps()
        self._continue_search(self._search, frames)

    # Finding the piles

    def _was_garbage(self, loop: Loop) -> bool:
        """Tensors in reference cycles, such as a distribution's, only wait for the collector."""
        before = self._counts()
        if gc.isenabled():
            gc.collect(1)  # the young generations, which take a hundredth of the time of all
        if self._counts() == before:
            return False
        for gauge, count in zip(loop.gauges, self._counts(), strict=True):
            gauge.read(count)
        return not loop.is_climbing

    def _continue_search(self, search: _Search, frames: list[FrameType]) -> None:
        loop, before = search.loop, self._taken.get(search.loop.turn)
        before = before if before and before.loop is loop else None
        unreached = before.stocks.get(None) if before else None
        if unreached and unreached.rises and gc.isenabled():
            gc.collect()  # the next rise would be reported, and it may be older garbage
        counts, stocks = self._counts(), Census(self.state, loop.marks).take(frames)
        is_open = not search.censuses
        for key, stock, earlier in _risen(stocks, before):
            stock.rises = earlier.rises + 1
            # With no holder to read in later turns, one rise is too little to go by.
            if _is_large(stock) and (isinstance(key, Address) or stock.rises >= LEVELS - 1):
                assert before is not None
                self._found(key, stock, earlier, loop, loop.turns - before.turn, frames)
                search.has_found = True
            else:
                is_open = True
        self._taken[loop.turn] = _Taken(stocks, loop, loop.turns)
        search.censuses += 1
        if search.censuses == LEVELS or (search.has_found and not is_open):
            self._search, turns = None, loop.turns - search.turn
            self._patience[loop.turn].searched(in_vain=len(self._piles) == search.piles)
            for gauge, first, last in zip(loop.gauges, search.counts, counts, strict=True):
                gauge.restart((last - first) / turns if search.has_found else gauge.explained)

    @on(events.Reporting)
    def ending(self, event: events.Reporting) -> None:
        if not event.ended_normally:
            return
        frames = list(stack(sys._getframe(1)))
        for key, followed in self._piles.items():
            self._follow(key, followed, None, frames)
        for loop in self._loops.values():
            is_searched = self._search is not None and self._search.loop is loop
            if is_searched or (loop.turn is Turn.STEP and loop.is_climbing):
                self._conclude(loop, frames)
        for followed in self._piles.values():
            followed.pile.saw_the_end = True

    def _conclude(self, loop: Loop, frames: list[FrameType]) -> None:
        """The loop has ended, so the tensors' own ages must show that they pile up."""
        if not loop.has_risen:
            return
        marks, before = list(loop.marks), self._taken.get(loop.turn)
        for key, stock in Census(self.state, marks).take(frames).items():
            ages = {bisect.bisect(marks, op.id) for op in stock.ops}
            turns = stock.shares[0].turns if stock.is_chain else len(ages)
            earlier = before.stocks.get(key) if before and before.turn < loop.turns else None
            has_stopped = earlier is not None and stock.count <= earlier.count
            if isinstance(key, Address) and turns >= LEVELS and not has_stopped:
                self._found(key, stock, Stock(), loop, turns, frames)

    def _found(
        self, key: Key, now: Stock, before: Stock, loop: Loop, turns: int, frames: list[FrameType]
    ) -> None:
        known = self._piles.get(key)
        if len(self._piles) >= MAX_PILES or (known and not known.is_succeeded_in(loop)):
            return
        # The largest of the newest: in a dict with the loss and the logits, the logits matter.
        kept = max(reversed(now.shares), key=lambda each: (each.nodes > 0, each.size)).op
        graph = self._recent_graph()
        made = _original(graph, _newest_like(kept, now.ops)) if kept else None
        pile = Pile(
            now.holder,
            key if isinstance(key, Place) else None,
            kept,
            made,
            loop.turn,
            size=_added(now.size, before.size, now, before) / turns,
            saved=_added(now.saved, before.saved, now, before) / turns,
            nodes=_added(now.nodes, before.nodes, now, before) / turns,
            is_chain=now.is_chain,
            is_spent=any(each.is_spent for each in now.shares),
            in_eval=loop.turn is Turn.FORWARD and self._in_eval,
            feeds_a_layer=made is not None and _feeds_a_layer(graph, made),
        )
        if pile.feeds_a_layer:
            pile.module_hooks = tuple(_hooks_of(module for module, _ in self.state.modules()))
        baseline = self._counts()[0] - now.count
        size = self._size(key, baseline, frames)
        history = History(size or now.count, turns if before.count else 1)
        leaves, members = union(op.leaves for op in now.ops), sorted(now.members)
        older = set(members[: max(len(members) // 2, 1)])
        if known:
            known.pile.course = Course.STOPPED  # the new pile speaks for it
        self._piles[key] = _Followed(pile, loop, history, baseline, older, leaves, self.state.now())
        self.report(Growth(kept.site if kept else None, pile), kept if pile.nodes else None)

    def _recent_graph(self) -> OpGraph:
        log = self.state.log
        graph = (log.previous or OpGraph()).copy()
        graph.extend(log.graph)
        return graph

    # Keeping them up to date

    def _size(self, key: Key, baseline: int, frames: list[FrameType]) -> int | None:
        """A container's length, or the time that a graph spans. None if it cannot be read."""
        if not isinstance(key, Address):
            return self._counts()[0] - baseline
        value = key.read(frames)
        if value is GONE:
            return None
        if issubclass(type(value), Tensor) and value.requires_grad:
            op = source_of(self.state, value)  # `every=` leaves most steps unrecorded
            return op.id - op.oldest_op_id if op and op.oldest_op_id != NO_GRAPH else None
        return holders.length_of(value) or 0

    def _follow(
        self, key: Key, followed: _Followed, loop: Loop | None, frames: list[FrameType]
    ) -> None:
        """`loop` has had a turn. It is None at the end of the block."""
        pile, history, own = followed.pile, followed.history, followed.loop
        is_own = loop is None or (loop.turn, loop.key) == (own.turn, own.key)
        # Training that goes on shows what became of an evaluation's pile, and not the reverse.
        outlasts = loop is not None and loop.turn is Turn.STEP and own.turn is Turn.FORWARD
        if pile.use is Use.DIFFERENTIATED or not (is_own or outlasts):
            return
        size = self._size(key, followed.baseline, frames)
        has_returned = isinstance(key, Address) and key.is_local and key.read(frames) is GONE
        if size is not None and is_own:
            history.read(size)
        elif size is not None or (has_returned and loop):
            history.read_between_turns(size or 0)
        if history.course is Course.STOPPED and pile.course is Course.GROWING:
            for gauge in own.gauges:
                gauge.restart(0)
        pile.course = history.course
        is_over = loop is None or loop.turn is not Turn.FORWARD
        if is_over and pile.feeds_a_layer and not pile.nodes:
            pile.use = pile.use or self._reading_of(followed)

    def _reading_of(self, followed: _Followed) -> Use | None:
        """Activations that the program goes on to compute with were collected on purpose."""
        for op in list(self.state.log.graph.by_id.values()):
            if op.id > followed.found and not followed.older.isdisjoint(op.parents):
                return Use.READ_BY_MODEL if op.call else Use.READ
        return None

    @on(events.BeforeBackward)
    def before_backward(self, event: events.BeforeBackward) -> None:
        """Graphs that a backward goes through were needed, as those of an episode are."""
        self._calls.clear()
        this = event.backward
        if passes := self._loops.get(Turn.FORWARD):
            self._end_passes(passes, are_used=this.root.oldest_op_id < passes.latest)
        for each in self._piles.values():
            shares = each.leaves & this.root.leaves
            reaches = shares and this.root.oldest_op_id <= max(each.older, default=-1)
            if reaches and (this.frees or each.pile.turn is Turn.FORWARD):
                each.pile.use = Use.DIFFERENTIATED

    def _end_passes(self, passes: Loop, *, are_used: bool) -> None:
        """What the steps between two evaluations add is not to be counted as an evaluation's."""
        if self._search and self._search.loop is passes:
            self._search = None
            self._patience[Turn.FORWARD].searched(in_vain=True)
            if not are_used:
                self._conclude(passes, list(stack(sys._getframe(1))))
        if are_used:
            self._differentiated.add(self._loops.pop(Turn.FORWARD).key)
        passes.marks.clear()
        self._taken.pop(Turn.FORWARD, None)


def _risen(stocks: dict[Key, Stock], before: _Taken | None) -> Iterator[tuple[Key, Stock, Stock]]:
    for key, stock in stocks.items() if before else ():
        earlier = before.stocks.get(key) if before else None
        if earlier and stock.has_grown_from(earlier):
            yield key, stock, earlier


def _is_large(stock: Stock) -> bool:
    return (stock.shares[0].turns if stock.is_chain else stock.count) >= LEVELS


def _added(amount: int, earlier: int, now: Stock, before: Stock) -> float:
    """A container that is too long to be searched whole shows only the mean of its items."""
    if now.is_chain or now.count <= holders.MAX_ITEMS:
        return max(amount - earlier, 0)
    return amount / holders.MAX_ITEMS * (now.count - before.count)


def _newest_like(op: Op, ops: list[Op]) -> Op:
    """Only the latest steps' operations are still on record."""
    alike = (each for each in ops if (each.site, each.module) == (op.site, op.module))
    return max(alike, key=lambda each: each.id)


def _original(graph: OpGraph, op: Op) -> Op:
    """The value behind a `.detach().cpu()`, or behind a slice."""
    while op.name in _COPIES and (inputs := graph.inputs(op)):
        if inputs[0].site is None or inputs[0].leaf is not None:
            break
        op = inputs[0]
    return op


def _feeds_a_layer(graph: OpGraph, op: Op) -> bool:
    """Whether a later layer in the same call of the model takes this value, or one made from it."""
    if op.call is None or op.is_data or not op.sees_data:
        return False
    *_, whole = op.calls
    later = graph.descendants(graph.users(op), lambda each: whole in each.calls)
    return any(whole in each.calls and graph.is_layer(each) for each in later)


def _hooks_of(modules: Iterator[nn.Module]) -> set[Place]:
    hooks = (hook for module in modules for hook in compat.forward_hooks(module))
    return set(filter(None, map(holders.place_of, hooks)))
