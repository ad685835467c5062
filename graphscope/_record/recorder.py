"""The recorder: putting its parts together, hooking them into torch, and taking them out again."""

from __future__ import annotations

import bdb
import contextlib
import functools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks

from graphscope._facts import gaps
from graphscope._record import detectors, events
from graphscope._record.detector import Detector
from graphscope._record.identify import scan_variables
from graphscope._record.intercept import compat, patches
from graphscope._record.intercept.frames import stack
from graphscope._record.intercept.mode import Mode
from graphscope._record.intercept.operators import CallType, Invocation, Observation, Observer
from graphscope._record.observers.attributes import Attributes
from graphscope._record.observers.backwards import Backwards
from graphscope._record.observers.meters import GradMeter
from graphscope._record.observers.operations import Operations, observe_escape
from graphscope._record.observers.optimizer_calls import observe_optimizer_call
from graphscope._record.observers.repeats import Repeats
from graphscope._record.observers.rows import RowMeter
from graphscope._record.observers.step_sampler import StepSampler
from graphscope._record.observers.updates import Updates
from graphscope._record.observers.writes import InPlaceWrites
from graphscope._record.recomputes import Recomputes
from graphscope._record.state.leaves import can_track
from graphscope._record.state.shared import State

MAX_SKIPS = 10

_running: list[Recorder] = []


def _nothing() -> None:
    """Not a lambda: a trainer may pickle its callbacks."""


class Listener(NamedTuple):
    """For an integration that cannot put a `with` block around the loop."""

    at_limit: Callable[[], None] = _nothing
    at_failure: Callable[[], None] = _nothing  # a backward has raised
    at_error: Callable[[], None] | None = None  # an error is certain, and has been told
    # It is called when a backward's loss has been measured, and again when that has returned.
    around_backward: Callable[[FrameType], None] | None = None
    shows: bool = False  # it will show the diagnosis itself, so errors are to be told early


NO_LISTENER = Listener()


def check_watchable(thing: object) -> None:
    if not isinstance(thing, nn.Module | torch.optim.Optimizer | Tensor):
        hint = ""
        if isinstance(thing, Iterable) and not isinstance(thing, str):
            hint = " Pass the module itself, or unpack the collection: trace(*things)."
        elif callable(thing):
            hint = " To decorate a function, write @graphscope.trace() with the parentheses."
        raise TypeError(
            f"trace() watches modules, optimizers and tensors, not a {type(thing).__name__}.{hint}"
        )


class Recorder:
    """Owns the state, the observers and the detectors of one trace. A `Session` drives it."""

    def __init__(
        self,
        *,
        steps: int | None,
        threads: bool,
        every: int | None,
        eager: bool,
        listener: Listener,
        alert: Callable[[Recorder], bool] | None = None,
        more: Iterable[Callable[[State], Detector]] = (),
    ) -> None:
        """`alert` is called after each update, and returns whether it has told of an error."""
        self.state = state = State(every)
        self.facts = state.facts
        self.facts.ending.eager, self.facts.ending.torch_version = eager, str(torch.__version__)
        self._listener = listener
        self._alert = alert
        self._limit = steps
        self._threads = threads
        self._is_reporting = False
        self._detectors = [detector(state) for detector in detectors.classes()]
        self._detectors += [detector(state) for detector in more]
        for detector in self._detectors:
            detector.subscribe()
        self._meter = meter = GradMeter(state)
        self._backwards = Backwards(state, meter, self._backward_failed)
        observers: dict[CallType, Observer] = {}
        self._mode = mode = Mode(state.facts, state.frames, state.guard, observers)
        rows = RowMeter(state)
        self._updates = updates = Updates(state, self._backwards, meter, rows, mode, self._updated)
        self._attributes = attributes = Attributes(state, updates, meter)
        operations = Operations(state, InPlaceWrites(state, updates))
        mode.shortcuts = Repeats(state, operations)
        observers |= {
            CallType.OPERATION: operations.observe,
            CallType.ESCAPE: functools.partial(observe_escape, state),
            CallType.BACKWARD: self._observe_backward,
            CallType.GRAD_MODE: attributes.observe_grad_mode,
            CallType.GET_GRAD: attributes.observe_get_grad,
            CallType.SET_GRAD: attributes.observe_set_grad,
            CallType.SET_DATA: attributes.observe_set_data,
            CallType.SET_REQUIRES_GRAD: attributes.observe_requires_grad,
            CallType.HOOK: attributes.observe_hook,
            CallType.IS_LEAF: updates.observe_is_leaf,
        }
        if state.bus.wants(events.OptimizerComputed):
            mode.fallback = functools.partial(observe_optimizer_call, state)
        if every:
            updates.sampler = StepSampler(state, meter, rows, mode)
        self._hooks = contextlib.ExitStack()
        # Apart from the others: torch is iterating over these when the step limit is reached.
        self._step_hooks = contextlib.ExitStack()

    @property
    def is_recording(self) -> bool:
        return self.state.guard.active

    @property
    def follows_this_thread(self) -> bool:
        return self._mode.is_idle or any(
            compat.mode_at(at) is self._mode for at in range(compat.mode_count())
        )

    def start(self, watched: Iterable[object]) -> None:
        guarded, hooks, attributes = self.state.guard.guarded, self._hooks, self._attributes
        _running.append(self)
        if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) > gaps.NEWEST_TORCH:
            self.facts.gap(gaps.untried_torch(torch.__version__))
        if self.facts.ending.eager:
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
        before = guarded("preparing to record a step", self._updates.before_step)
        self._step_hooks.enter_context(optimizer_hooks.register_optimizer_step_pre_hook(before))
        after = guarded("recording a step", self._updates.after_step)
        self._step_hooks.enter_context(optimizer_hooks.register_optimizer_step_post_hook(after))
        assigned = guarded("noting a new module", attributes.module_assigned)
        hooks.enter_context(module_hooks.register_module_module_registration_hook(assigned))
        filled = guarded("noting a new parameter", self.state.modules.parameter_assigned)
        hooks.enter_context(module_hooks.register_module_parameter_registration_hook(filled))
        wrapped = guarded("noting a new leaf", attributes.wrapped)
        hooks.enter_context(patches.watch_constructor(nn.Parameter, wrapped))
        hooks.enter_context(patches.watch_constructor(torch.autograd.Variable, wrapped))
        zeroing = guarded("recording zero_grad", self._updates.zeroing)
        resume = guarded("resuming after an optimizer's call", self._mode.resume)
        hooks.enter_context(patches.watch_optimizer_calls(zeroing, resume))
        scaled = guarded("recording a skipped step", self._updates.after_scaler_step)
        hooks.enter_context(patches.watch_scaler_step(scaled))
        if self._updates.sampler:
            called = guarded("following the order of calls", self._updates.sampler.module_called)
            for method in ("zero_grad", "requires_grad_"):
                hooks.enter_context(patches.watch(nn.Module, method, called))
        hooks.enter_context(patches.keep_fast_paths())
        hooks.enter_context(Recomputes(self.state, self._mode, self._backwards).watching())
        hooks.enter_context(patches.watch(BaseProcess, "start", self._process_started))
        if self._threads:
            hooks.enter_context(patches.follow_new_threads(self._mode))
        for detector in self._detectors:
            detector.start(hooks)
        hooks.callback(self._release)
        hooks.enter_context(self._mode.recording())
        guarded("registering what to watch", self._watch)(watched)

    def _watch(self, things: Iterable[object]) -> None:
        state = self.state
        self._find_rank()
        for thing in things:
            if isinstance(thing, torch.optim.Optimizer):
                state.leaves.watch(state.optimizers.register(thing, active=True).held)
                continue
            held = [thing]
            if isinstance(thing, nn.Module):
                state.modules.register(thing)
                held = list(thing.parameters())
            for tensor in held:
                if isinstance(tensor, Tensor) and can_track(tensor) and tensor.is_leaf:
                    state.leaves.watch(state.leaves.entry(tensor).leaf.bit)

    def _find_rank(self) -> None:
        distributed, ending = torch.distributed, self.facts.ending
        if ending.rank is None and distributed.is_available() and distributed.is_initialized():
            ending.rank = distributed.get_rank(), distributed.get_world_size()

    def _process_started(self, process: BaseProcess) -> None:
        """A program may do all its training there, where a trace in this one sees nothing."""
        if "torch.utils.data" not in getattr(vars(process).get("_target"), "__module__", ""):
            self.facts.ending.started_processes = True

    def _observe_backward(self, invocation: Invocation) -> Observation:
        self._find_rank()  # the process group may be gone by the end
        self._updates.catch_up()  # which may reach the limit
        if not self.is_recording:
            yield
            return
        updates = self.facts.clock.updates
        yield from self._backwards.observe(invocation, self._listener.around_backward)
        self.state.schedule.backward_returned()
        if self._listener.around_backward and not self.state.clock.is_in_backward:
            self._listener.around_backward(invocation.frame)
        if self.facts.clock.updates > updates and self.is_recording:
            self._updated()

    def _backward_failed(self) -> None:
        self.facts.ending.cut_short = True
        self._listener.at_failure()

    def _updated(self) -> None:
        # Optimizers that step from gradient hooks are done only when their backward is.
        if self._is_reporting or self.state.clock.is_in_backward:
            return
        self.state.schedule.updated()
        # Under a scaler that skips every update, the limit would never be reached.
        if self._limit is not None and (
            self.facts.clock.updates >= self._limit
            or self.state.clock.skipped_in_a_row >= MAX_SKIPS
        ):
            self._end_early(self._listener.at_limit)
        elif self._alert and self._alert(self) and self._listener.at_error:
            self._end_early(self._listener.at_error)

    def _end_early(self, then: Callable[[], None]) -> None:
        self.facts.ending.cut_short = True
        self._catch_up(None, ends=True)
        self._unhook()
        then()

    def catch_up(self) -> None:
        """Bring the facts up to date, for a report from inside the block."""
        self.state.guard.guarded("looking for names", self._catch_up)(None, ends=False)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a debugger's prompt. The mode is idle, or other threads would leave it for good."""
        guard, mode = self.state.guard, self._mode
        before = guard.active, mode.is_idle
        guard.active, mode.is_idle = False, True
        try:
            yield
        finally:
            if self in _running:
                guard.active, mode.is_idle = before

    def _catch_up(self, error: BaseException | None, *, ends: bool) -> None:
        state = self.state
        self._find_rank()
        self._backwards.collect_strays()
        if ends:
            self._is_reporting = True
            self._updates.catch_up()
        unwound = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
        scan_variables(state, [*reversed(unwound), *stack(sys._getframe(1))])
        if not self.facts.clock.backwards:
            self.facts.latest_graph = state.log.graph
        self._meter.left_over()
        state.bus.emit(events.Finishing())
        state.scalars.flush()
        if error:
            state.bus.emit(events.Crashed(error))
        normally = error is None or (isinstance(error, SystemExit) and not error.code)
        if error and not normally:
            self._note_error(error)
        state.bus.emit(events.Reporting(ended_normally=ends and normally))

    def _note_error(self, error: BaseException) -> None:
        ending = self.facts.ending
        ending.cut_short = True
        ending.error = self.facts.quote(error, is_torchs=self.state.frames.raised_in_torch(error))
        ending.interrupted = isinstance(error, KeyboardInterrupt | bdb.BdbQuit)
        ending.out_of_memory = compat.is_out_of_memory(error)

    def stop(self, error: BaseException | None) -> None:
        try:
            self.state.guard.guarded("finishing", self._catch_up)(error, ends=True)
        finally:
            self._unhook()
            self._step_hooks.close()

    def silence(self) -> None:
        self.state.guard.active = False
        self._mode.uninstall()

    def _unhook(self) -> None:
        self.silence()
        self._hooks.close()
        if self in _running:
            _running.remove(self)

    def _release(self) -> None:
        state = self.state
        parts = [
            state.leaves.release,
            state.scalars.release,
            *(detector.release for detector in self._detectors),
        ]
        for release in (
            *parts,
            self._updates.release,
            state.modules.release,
            state.optimizers.release,
        ):
            try:
                with compat.no_torch_function():
                    release()
            except Exception as error:
                state.guard.note("taking its hooks off", error, ())
        state.frames.forget()


def _silence_in_child() -> None:
    """A forked DataLoader worker inherits every hook, and maybe a lock that is held."""
    for recorder in _running:
        recorder.silence()
    _running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_silence_in_child)
