"""What every detector is made of."""

from __future__ import annotations

import functools
import inspect
import operator
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar, ParamSpec, TypeVar

from torch.utils.hooks import RemovableHandle

from graphscope._facts.flow import LeafSet, Op
from graphscope._facts.incidents import Incident
from graphscope._record.bus import Subscriber
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.frames import CallSite
from graphscope._record.intercept.norms import DeferredScalar
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State
from graphscope._record.view import View

P = ParamSpec("P")
E = TypeVar("E")
D = TypeVar("D", bound="Detector")

_MAX_HANDLES = 10_000  # an older hook stays on its node, and does nothing once the trace ends


def on(
    event: type[E], names: Collection[str] = ()
) -> Callable[[Callable[[D, E], None]], Callable[[D, E], None]]:
    """Subscribe a method to an event: for `Computed` and `NodeMade`, to those of these names."""

    def subscribe(method: Callable[[D, E], None]) -> Callable[[D, E], None]:
        vars(method)["topics"] = [(event, name) for name in names] or [event]
        return method

    return subscribe


class Detector:
    """Measures one thing. It has a `View` of the shared state, and knows of no other detector.

    The recorder makes one of each subclass in `detectors/` for each trace.
    """

    doing: ClassVar[str]  # completes "graphscope itself failed while ..."
    writes: ClassVar[tuple[type, ...]]  # its types of incident, and its sections of the facts
    _handlers: ClassVar[list[tuple[str, Any]]]  # the methods that `on` has marked, by name

    def __init_subclass__(cls) -> None:
        cls._handlers = inspect.getmembers(cls, lambda member: hasattr(member, "topics"))

    def __init__(self, state: State) -> None:
        self.__state = state
        self.state = View(state)
        self.facts = state.facts
        self._handles: deque[RemovableHandle] = deque(maxlen=_MAX_HANDLES)
        self._phases: dict[object, int] = {}  # of the clock, in which each line last asked `is_due`
        self._call: Callable[..., None] = self.guarded(operator.call)

    def subscribe(self) -> None:
        for name, method in self._handlers:
            subscriber = Subscriber(getattr(self, name), self.doing, self.writes, self)
            self.__state.bus.subscribe(method.topics, subscriber)

    def guarded(self, hook: Callable[P, Any]) -> Callable[P, None]:
        """Make a function of this detector's safe for torch to call."""
        return self.__state.guard.guarded(self.doing, hook, self.writes)

    def after_device_sync(
        self, readings: Sequence[DeferredScalar], then: Callable[[Numbers], None]
    ) -> None:
        """Have `then` called with these as numbers, once that needs no extra wait for a device."""
        self.__state.scalars.later(readings, functools.partial(self._call, then))

    def hook(self, node: Node, hook: Callable[..., None], *args: object) -> None:
        """Call `hook(*args, grad_inputs, grad_outputs)` each time that the node has run."""
        self._keep_handle(node.register_hook(functools.partial(self._call, hook, *args)))

    def hook_before(self, node: Node, hook: Callable[..., None], *args: object) -> None:
        """Call `hook(*args, grad_outputs)` each time that the node is about to run."""
        self._keep_handle(node.register_prehook(functools.partial(self._call, hook, *args)))

    def _keep_handle(self, handle: RemovableHandle) -> None:
        handles = self._handles
        handles.append(handle)
        while handles[0].hooks_dict_ref() is None:  # its node has died
            handles.popleft()

    def report(self, incident: Incident, *accused: Op | None) -> None:
        """Count an incident. The first time, keep the graph of these operations' step."""
        if self.facts.count(incident) and any(accused):
            self.keep_graph(*accused)

    def keep_graph(self, *accused: Op | None) -> None:
        """Have the step of these operations, or else this one, kept for the report."""
        self.__state.log.keep(accused)

    def examine_next_steps(self) -> None:
        """Have the next few steps be full ones, because this detector has seen a new symptom."""
        self.__state.schedule.examine()

    def is_due(self, line: object) -> bool:
        """Whether to measure a line's call: each in a full step, and else its first in a pass."""
        phase = self.__state.clock.phase
        is_first, self._phases[line] = self._phases.get(line) != phase, phase
        return is_first or self.__state.schedule.is_full

    def inspect_all_ops(self, leaves: LeafSet = -1) -> None:
        """Be sent every operation behind these leaves, in their next forward pass."""
        self.__state.requests.inspect_all_ops(self, leaves)

    def inspect_next_turn(self, call: CallSite) -> None:
        """Be sent the next result of this line too."""
        call.asked_by |= {self}

    def inspect_in_repeats(self, call: CallSite) -> None:
        """Be sent this line's first result in every step, and not only in the full ones."""
        if self not in call.followed_by:
            call.followed_by |= {self}

    @property
    def inspected_leaves(self) -> LeafSet:
        """Those of `inspect_all_ops` whose forward pass is still to end."""
        return self.__state.requests.of(self)

    def read_now(self) -> None:
        """Have every `after_device_sync` called, even if that means waiting for a device."""
        self.__state.scalars.flush()

    def read_eagerly(self) -> None:
        """Have the next few losses read before their backward, even on a device."""
        self.__state.scalars.read_eagerly()

    def start(self, hooks: ExitStack) -> None:
        """Put in any patch that it needs. `hooks` is closed when the recording ends."""

    def release(self) -> None:
        """Take off whatever it has put on tensors and nodes. The recording is over."""
        while self._handles:
            self._handles.pop().remove()
