"""Calling the recorder's parts, so that a fault of theirs never reaches the traced program."""

from __future__ import annotations

import bdb
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeAlias

from torch.compiler import is_compiling

from graphscope._facts import gaps
from graphscope._facts.gaps import OwnFault
from graphscope._facts.record import Facts
from graphscope._record.intercept import compat

P = ParamSpec("P")


class ErrorGuard:
    """Turns an exception of ours into a gap. Everything that torch calls goes through it."""

    def __init__(self, facts: Facts) -> None:
        self.active = True  # once False, whatever is still hooked in does nothing
        # Threads may train side by side. It is held in each hook, while a backward is entered or
        # left, and while a report is made; never while torch works, as a device's thread needs it.
        self.lock = threading.RLock()
        self._facts = facts
        self._strict = os.environ.get("GRAPHSCOPE_STRICT") == "1"
        self._stated: set[str] = set()

    def note(
        self, doing: str, error: Exception, invalidates: tuple[type, ...] | None = None
    ) -> None:
        """`invalidates` names the facts that are now incomplete, if not all are."""
        if compat.is_device_lost(error):
            self._facts.gap(gaps.DEVICE_LOST)
            return
        if self._strict or isinstance(error, bdb.BdbQuit):  # the user has quit a debugger
            raise error
        if doing not in self._stated:
            self._stated.add(doing)
            quoted = self._facts.quote(error, is_torchs=False)
            sentence = (
                f"graphscope itself failed while {doing} ({quoted}). "
                "Your program was not affected, but this report is incomplete. Set "
                "GRAPHSCOPE_STRICT=1 to get the traceback, and please report it in the issue "
                "tracker of torch-graphscope's repository."
            )
            self._facts.gap(OwnFault(sentence, invalidates))

    def guarded(
        self, doing: str, hook: Callable[P, object], invalidates: tuple[type, ...] | None = None
    ) -> Callable[P, None]:
        """Make a hook safe to hand to torch: unseen by modes and by Dynamo, and never raising."""

        def guarded_hook(*args: P.args, **kwargs: P.kwargs) -> None:
            if is_compiling() or not self.active:
                return
            try:
                with self.lock, compat.no_torch_function():
                    hook(*args, **kwargs)
            except Exception as error:
                self.note(doing, error, invalidates)

        compat.hide_from_dynamo(guarded_hook)
        return guarded_hook


# An event's type, alone or with the name of an operation or of a node.
Topic: TypeAlias = type | tuple[type, str]


class Subscriber(NamedTuple):
    """A handler, with what to say and what to doubt should it fail."""

    handle: Callable[[Any], None]
    doing: str
    invalidates: tuple[type, ...]
    owner: object = None


class Bus:
    """Observers emit on it, and the recorder subscribes the detectors to it."""

    def __init__(self, guard: ErrorGuard) -> None:
        self._guard = guard
        self._subscribers: defaultdict[Topic, list[Subscriber]] = defaultdict(list)

    def subscribe(self, topics: Iterable[Topic], subscriber: Subscriber) -> None:
        for topic in topics:
            self._subscribers[topic].append(subscriber)

    def wants(self, topic: Topic) -> bool:
        """For the hot path, which builds no event that nobody asked for."""
        return topic in self._subscribers

    def names_wanted(self, event: type) -> frozenset[str]:
        """As of now: ask once all have subscribed."""
        named = (topic for topic in self._subscribers if isinstance(topic, tuple))
        return frozenset(name for kind, name in named if kind is event)

    def emit(
        self, event: object, name: str | None = None, only: Container[object] | None = None
    ) -> None:
        """`only` has the subscribers' owners, for an event that only some have asked for."""
        topic = type(event) if name is None else (type(event), name)
        for handle, doing, invalidates, owner in self._subscribers.get(topic, ()):
            try:
                if only is None or owner in only:
                    handle(event)
            except Exception as error:
                self._guard.note(doing, error, invalidates)
