"""The part of the shared state that a detector may use."""

from __future__ import annotations

from typing import Protocol

from graphscope._facts.flow import LeafSet
from graphscope._facts.graph import OpGraph
from graphscope._facts.places import Site
from graphscope._record.state.shared import State


class _Clock(Protocol):
    @property
    def step(self) -> int: ...
    @property
    def step_under_way(self) -> int: ...
    @property
    def step_without_skips(self) -> int: ...
    @property
    def last_backward(self) -> int: ...
    @property
    def last_free(self) -> int: ...
    @property
    def last_update(self) -> int: ...

    def is_of_earlier_iteration(self, time: int, leaves: LeafSet) -> bool: ...


class _Grads(Protocol):
    @property
    def present(self) -> LeafSet: ...
    @property
    def unapplied(self) -> LeafSet: ...
    @property
    def applied(self) -> LeafSet: ...
    @property
    def scaled(self) -> LeafSet: ...
    @property
    def inspected(self) -> LeafSet: ...
    @property
    def hooked_leaves(self) -> LeafSet: ...
    @property
    def last_clear(self) -> Site | None: ...


class _Log(Protocol):
    @property
    def graph(self) -> OpGraph: ...
    @property
    def previous(self) -> OpGraph | None: ...


class _Scalars(Protocol):
    @property
    def may_wait(self) -> bool: ...
    @property
    def reads_eagerly(self) -> bool: ...


class _Schedule(Protocol):
    @property
    def is_full(self) -> bool: ...
    @property
    def is_full_step(self) -> bool: ...


class _Writes(Protocol):
    @property
    def last_unchecked(self) -> int: ...


class View:
    """The questions that the state answers, each of which is described in `state/`.

    An answer may add a record, as `op_of_tensor` does for a tensor that nobody has met, and `now`
    advances the clock. No answer changes what another detector measures. What a detector may ask
    to be done for it, such as to inspect more operations, is a method of `Detector`.
    """

    def __init__(self, state: State) -> None:
        self.clock: _Clock = state.clock
        self.grads: _Grads = state.grads
        self.log: _Log = state.log
        self.scalars: _Scalars = state.scalars
        self.schedule: _Schedule = state.schedule
        self.writes: _Writes = state.writes
        self.frames = state.frames
        self.now = state.clock.tick
        self.key = state.flow.key
        self.op_of_node = state.flow.op_of
        self.op_of_edge = state.flow.edge_source
        self.op_of_tensor = state.flow.source
        self.op_of_data = state.data.find
        self.leaf_of = state.leaves.find
        self.modules = state.modules.__iter__
        self.module_of = state.modules.fact
        self.running_module = state.modules.running
        self.optimizers = state.optimizers.__iter__
        self.optimizer_of = state.optimizers.fact
        self.storage_record = state.storages.find
        self.storage_records = state.storages.known.copy
        self.in_function = state.cuts.in_function
        self.may_read_slots = state.saves.may_read_slots
