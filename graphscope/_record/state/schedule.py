"""The one schedule, which decides how closely each step is examined."""

from __future__ import annotations

import os

from graphscope._facts.flow import LeafSet, Op, union
from graphscope._facts.places import Site
from graphscope._facts.training import Optimizer
from graphscope._record.intercept.frames import CallSite
from graphscope._record.state.clock import Clock

FIRST_STEPS = 4
# Under `every=` nothing else is intercepted, and a fault must last a few steps to be certain.
FIRST_STEPS_OF_A_LONG_RUN = 10


class Schedule:
    """Says whether the step under way is *full*, which means that it gets every measurement.

    A step is full if it is among the first few, if its structure is new, or if a recent row of the
    history showed a new symptom. So is each step whose number is a power of two. The same rule
    chooses among the backward passes of one step, because gradient accumulation, or a loop that
    never updates, may run thousands of them.

    A detector asks `is_full` before a costly measurement, and keeps no counter of its own.
    """

    def __init__(self, clock: Clock, every: int | None = None) -> None:
        self.is_full = True  # for the forward and backward pass that is under way
        self.is_full_step = True  # for the update that ends its step
        # The tests set this variable, to check that the repeats lose no finding.
        self.has_repeats = os.environ.get("GRAPHSCOPE_NO_REPEATS") != "1"
        self._clock = clock
        self._every = every
        self._stretch = FIRST_STEPS_OF_A_LONG_RUN if every else FIRST_STEPS
        self._step = 1
        self._full_until = self._stretch
        self._passes = 0  # since the step began, or since something new was seen in it
        self._watched_until = 0  # the last step that `every=` is not to leave out
        self._last_call: object = None
        self._sequences: set[tuple[object, object]] = set()  # of two calls in a row

    @property
    def may_skip(self) -> bool:
        """Whether `every=` leaves the step under way out, so that only its row is measured."""
        return bool(self._every) and not self.is_full_step and self._step > self._watched_until

    def note_call(self, site: Site, optimizer: Optimizer | None = None) -> None:
        """The order of calls such as `zero_grad`, `backward` and `step` is part of a structure."""
        call = site, optimizer
        sequence, self._last_call = (self._last_call, call), call
        if sequence not in self._sequences:
            self._sequences.add(sequence)
            if self._step > FIRST_STEPS:  # which are there to learn the usual order
                self.examine()

    def watch_next_step(self) -> None:
        """A mishap is judged by how often it happens, so `every=` must not leave any out."""
        self._watched_until = self._step + 1

    def examine(self) -> None:
        """Something is new, so the rest of this step and the next few steps are full."""
        self._full_until = max(self._full_until, self._step + self._stretch - 1)
        self._passes = 0
        self.is_full = self.is_full_step = True

    def backward_returned(self) -> None:
        self._passes += 1
        self.is_full = self.is_full_step and self._is_due(self._passes + 1)

    def updated(self) -> None:
        """Another optimizer's turn may follow, in which case the step stays the same."""
        self._step, self._passes = self._clock.step_under_way, 0
        is_due = self._step % self._every == 0 if self._every else self._is_due(self._step)
        self.is_full = self.is_full_step = is_due or self._step <= self._full_until

    def _is_due(self, number: int) -> bool:
        return is_early_or_doubled(number) or not self.has_repeats


def is_early_or_doubled(number: int) -> bool:
    """Whether to look again: the first few times, and then ever more rarely."""
    return number <= FIRST_STEPS or number.bit_count() == 1


class Requests:
    """Holds each detector's own request, so that one detector's cannot change what another gets."""

    def __init__(self, clock: Clock) -> None:
        self.leaves: LeafSet = 0  # that anyone has asked about, for the hot path
        self._clock = clock
        self._asked: dict[object, tuple[LeafSet, int]] = {}  # by whom, and when

    def inspect_all_ops(self, asker: object, leaves: LeafSet = -1) -> None:
        """Have every operation behind these leaves `OpInspected`, in their next forward pass."""
        self._asked[asker] = self.of(asker) | leaves, self._clock.tick()
        self.leaves |= leaves

    def of(self, asker: object) -> LeafSet:
        return self._asked.get(asker, (0, 0))[0]

    def take_askers(self, op: Op, call: CallSite) -> frozenset[object]:
        askers, call.asked_by = call.asked_by, frozenset()
        return askers.union(who for who, (leaves, _) in self._asked.items() if leaves & op.leaves)

    def backward_returned(self, reached: LeafSet) -> None:
        """A request is met by the first backward through a forward pass that came after it."""
        for asker, (leaves, time) in list(self._asked.items()):
            if leaves & reached and time < self._clock.last_graph_op:
                del self._asked[asker]
        self.leaves = union(leaves for leaves, _ in self._asked.values())
