"""All the shared state of one trace, put together."""

from __future__ import annotations

from graphscope._facts.record import Facts
from graphscope._record.bus import Bus, ErrorGuard
from graphscope._record.intercept.frames import Frames
from graphscope._record.state.clock import Clock
from graphscope._record.state.cuts import Cuts
from graphscope._record.state.escapes import Escapes
from graphscope._record.state.flat import FlatViews
from graphscope._record.state.flow import Flow
from graphscope._record.state.gradients import GradState
from graphscope._record.state.leaves import Leaves
from graphscope._record.state.modules import Modules
from graphscope._record.state.op_log import OpLog
from graphscope._record.state.optimizers import Optimizers
from graphscope._record.state.pack_hooks import PackHooks
from graphscope._record.state.scalars import ScalarQueue
from graphscope._record.state.schedule import Requests, Schedule
from graphscope._record.state.storages import DataValues, Storages
from graphscope._record.state.writes import Writes


class State:
    """What observers and detectors are given. Each part knows only those above it."""

    def __init__(self, every: int | None = None) -> None:
        self.facts = facts = Facts()
        self.guard = guard = ErrorGuard(facts)
        self.bus = bus = Bus(guard)
        self.frames = frames = Frames(facts.places)
        self.clock = clock = Clock(facts.clock, facts.optimizers)
        self.scalars = ScalarQueue(guard)
        self.schedule = schedule = Schedule(clock, every)
        self.log = log = OpLog(facts, clock, schedule)
        self.requests = Requests(clock)
        self.data = data = DataValues(clock, log)
        self.storages = storages = Storages()
        self.grads = grads = GradState(facts.grads)
        self.leaves = leaves = Leaves(facts, clock, log, storages, grads, guard, bus)
        self.modules = Modules(facts, bus, frames, leaves)
        self.optimizers = Optimizers(facts, leaves, grads)
        self.cuts = cuts = Cuts(facts, frames)
        self.flow = flow = Flow(facts, bus, clock, log, leaves, storages, cuts, grads, data)
        self.flat_views = FlatViews(leaves, self.modules, flow)
        self.writes = Writes(clock, storages)
        self.saves = PackHooks(facts, clock, storages, guard, bus)
        self.escapes = Escapes(frames, flow, cuts)
