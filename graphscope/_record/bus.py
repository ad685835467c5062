"""Routing events to those who asked for them, by table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple, TypeAlias

from graphscope._record.intercept.guard import ErrorGuard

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
