"""The one clock, which tells an iteration, a backward and an update apart."""

from __future__ import annotations

import itertools
import math
import threading

from graphscope._facts.flow import BEFORE_THE_TRACE, LeafSet
from graphscope._facts.places import Site
from graphscope._facts.record import ClockFacts
from graphscope._facts.training import Optimizer
from graphscope._record.intercept import compat

_Loss = tuple[object, LeafSet]  # its lines, and the leaves that it reaches


class Clock:
    """Counts what has run, and knows when each thing last did. Only observers advance it.

    A step is one iteration of the user's loop, counted from 1. It may hold the updates of several
    optimizers, so a new one begins when an optimizer that has had its turn gets another. An update
    that a `GradScaler` skips is a turn too.
    Times come from `tick`, and are also the ids of operations.
    """

    def __init__(self, facts: ClockFacts, optimizers: list[Optimizer]) -> None:
        self.step = 1  # that the latest backward or update belongs to
        self.tick = itertools.count().__next__
        self.last_graph_op = BEFORE_THE_TRACE
        self.last_backward = BEFORE_THE_TRACE
        self.last_free = BEFORE_THE_TRACE  # a backward without retain_graph
        self.last_update = BEFORE_THE_TRACE
        self.running = 0  # backward passes
        self.phase = 0  # changes with each backward and each update
        self.skipped_in_a_row = 0
        self._updating_steps = (0, 0)  # how many steps have had an update, and the last of them
        self._optimizers = optimizers
        self._facts = facts
        self._threads: set[int] = set()  # that have stepped an optimizer
        self._turns: dict[Optimizer, int] = {}  # when each last stepped, or was skipped
        self._updaters: set[object] = set()  # that have had their turn in this step
        self._losses: set[_Loss] = set()  # that those turns have followed
        self._earlier_losses: set[_Loss] = set()  # the same, of the step before
        self._loss: _Loss | None = None  # of the latest backward since the last turn
        self._updater: object = None  # the latest
        self._closer: object = None  # the last of the previous iteration
        self._step_began = BEFORE_THE_TRACE  # the time of its first update
        self._stepped_inside = -1  # the backward that last held an update

    @property
    def graph_waits(self) -> bool:
        """Whether some graph has been built since a backward last freed one."""
        return self.last_graph_op > self.last_free

    @property
    def is_in_backward(self) -> bool:
        """Whether the calling thread is inside a backward that is being observed."""
        return self.running > 0 and compat.is_inside_backward()

    @property
    def ends_iteration(self) -> bool:
        """Whether the latest update is the one that ended the previous iteration."""
        return self._updater == self._closer

    @property
    def step_or_pass(self) -> int:
        """In a block that has had no update, each backward counts as a step."""
        return self.step if self._facts.iterations else max(self._facts.backwards, 1)

    @property
    def step_under_way(self) -> int:
        """That of a forward pass, going by how the step before it ended."""
        if not self._facts.iterations:
            return self._facts.backwards + 1
        is_over = (
            self.ends_iteration or min(self._turns.values(), default=math.inf) >= self._step_began
        )
        return self._facts.iterations + is_over

    @property
    def step_without_skips(self) -> int:
        """The number of `step` among the steps that have an update."""
        count, last = self._updating_steps
        return count + (self.step > last)

    def is_of_earlier_iteration(self, time: int, leaves: LeafSet) -> bool:
        """Whether all that train these leaves have had their turn since then."""
        holders = [each for each in self._optimizers if each.held & leaves and each.active]
        return time < self.last_update and all(each.last_step > time for each in holders)

    def backward_begins(self, lines: object, leaves: LeafSet) -> None:
        """It is part of the last update's step if it is for a turn that is still to come."""
        facts = self._facts
        self.running += 1
        facts.backwards += 1
        facts.overlapped |= self.running > 1
        self.note_loss(lines, leaves)
        is_awaited = any(lines == each for each, _ in self._earlier_losses - self._losses) or any(
            each.held & leaves
            and self._turns.get(each, BEFORE_THE_TRACE) < self._step_began
            and (each in self._turns or facts.iterations == 1)
            for each in self._optimizers
        )
        self.step = facts.iterations + (not is_awaited or self.ends_iteration)

    def note_loss(self, lines: object, leaves: LeafSet) -> None:
        self._loss = lines, leaves

    def backward_returns(self) -> None:
        self.running -= 1
        self.phase += 1

    def update_begins(self, updater: object) -> None:
        """`updater` is an optimizer with the line of its step, or the line of an update by hand."""
        made = updater[0].made if type(updater) is tuple else BEFORE_THE_TRACE
        # One that was built since the step began, as on resuming, has not been waiting its turn.
        is_next = updater in self._updaters or not self._updaters or made > self._step_began
        # The loop has also come round if the same loss now goes to another optimizer or line.
        is_next |= self.ends_iteration and self._loss in self._losses
        self.step = self._facts.iterations + is_next

    def backward_succeeded(self, *, full: bool, frees: bool) -> None:
        self._facts.full_backwards += full
        self.last_backward = self.tick()
        if frees:
            self.last_free = self.last_backward

    def backward_failed(self) -> None:
        self._facts.failed_backwards += 1

    def unseen_backward(self) -> None:
        self._facts.backwards += 1

    def optimizer_stepped(
        self, optimizer: Optimizer, site: Site, *, nested: bool, unrecorded: bool = False
    ) -> bool:
        """Return whether this was an update of its own.

        A step inside another optimizer's is not. Steps from gradient hooks, one for each
        parameter, are one update together.
        """
        facts = self._facts
        self.last_update = optimizer.last_step = self._turns[optimizer] = self.tick()
        self._threads.add(threading.get_ident())
        facts.overlapped |= self.running > 0 or len(self._threads) > 1
        repeats = self.running > 0 and self._stepped_inside == facts.backwards
        if self.running:
            self._stepped_inside = facts.backwards
        facts.unrecorded += unrecorded and not nested
        return self._count((optimizer, site), not nested and not repeats)

    def update_skipped(self, optimizer: Optimizer | None, site: Site | None) -> None:
        """There is no optimizer if the program itself left out the call of `GradScaler.step`."""
        self._facts.skipped += 1
        self.skipped_in_a_row += 1
        if optimizer:
            self._turns[optimizer] = now = self.tick()
            self._take_turn((optimizer, site), now)

    def leaf_updated(self, site: Site) -> None:
        """By hand. The writes after one backward are one update."""
        is_first = self.last_update < self.last_backward
        self.last_update = self.tick()
        self._count(site, is_first)

    def _count(self, updater: object, is_new: bool) -> bool:
        if is_new:
            self._take_turn(updater, self.last_update)
            self._facts.updates += 1
            self._updating_steps = self.step_without_skips, self.step
            self.skipped_in_a_row = 0
        return is_new

    def _take_turn(self, updater: object, time: int) -> None:
        self.update_begins(updater)
        self.phase += 1
        if self.step > self._facts.iterations:
            self._facts.iterations, self._step_began = self.step, time
            self._updaters.clear()
            self._earlier_losses, self._losses = self._losses, set()
            self._closer = self._updater
        self._updaters.add(updater)
        self._losses.update(filter(None, [self._loss]))
        self._updater, self._loss = updater, None
