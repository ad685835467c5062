"""Measurements that wait on a device, to be read together."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

from graphscope._record.bus import ErrorGuard
from graphscope._record.intercept import norms
from graphscope._record.intercept.norms import DeferredScalar

Numbers: TypeAlias = list[float | None]

_MAX_WAITING = 4096  # requests: a loop with no update would else pile them up


class ScalarQueue:
    """Hands numbers to those who asked, in the order of asking, on every device alike.

    Reading the CPU is free, so it is read before each backward and after each update. Any other
    device is waited for once between two updates, and when a report is made.
    """

    def __init__(self, guard: ErrorGuard) -> None:
        self.is_capturing = False  # a CUDA graph, as of the latest backward
        self._guard = guard
        self._requests: deque[tuple[Sequence[DeferredScalar], Callable[[Numbers], None]]] = deque()
        self._on_device = False
        self._has_waited = False
        self._eager_reads = 0

    @property
    def may_wait(self) -> bool:
        """Whether the next loss will be known before its backward."""
        return not self._has_waited or self._eager_reads > 0

    @property
    def reads_eagerly(self) -> bool:
        return self._eager_reads > 0

    def read_eagerly(self) -> None:
        """Something is wrong: wait for the device before each of the next backward passes."""
        self._eager_reads = 8

    def later(self, readings: Sequence[DeferredScalar], then: Callable[[Numbers], None]) -> None:
        """`then` must hold no tensor and no node."""
        self._on_device = self._on_device or norms.any_waiting(readings)
        self._requests.append((readings, then))

    def flush(self) -> None:
        """Read everything now, even if that means waiting."""
        if not self._requests or self.is_capturing:
            return
        requests = [self._requests.popleft() for _ in range(len(self._requests))]
        if not self._on_device:
            for readings, then in requests:
                then(list(readings))  # type: ignore[arg-type]
            return
        self._has_waited, self._on_device = True, False
        try:
            numbers = iter(norms.resolve([each for readings, _ in requests for each in readings]))
        except RuntimeError as error:  # as after a device-side assert
            self._guard.note("reading its measurements", error)
            return
        for readings, then in requests:
            then(list(itertools.islice(numbers, len(readings))))

    def before_backward(self, *, may_wait: bool) -> None:
        allowed = (may_wait and not self._has_waited) or self._eager_reads > 0
        self._eager_reads = max(self._eager_reads - 1, 0)
        if allowed or not self._on_device or len(self._requests) > _MAX_WAITING:
            self.flush()

    def after_update(self) -> None:
        if not self._on_device:
            self.flush()
        self._has_waited = False

    def release(self) -> None:
        self._requests.clear()
