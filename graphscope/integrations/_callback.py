"""What the callbacks for Lightning and transformers share."""

from __future__ import annotations

import atexit
from typing import Any

from graphscope._api.session import Session
from graphscope._api.trace import Trace, session_for
from graphscope._record.recorder import Listener


class FirstSteps:
    """Traces the first optimizer steps of a training run, and shows the diagnosis.

    `options` are those of `graphscope.trace`. The latest run's trace is kept in `trace`.
    """

    def __init__(self, steps: int = 3, **options: Any) -> None:
        session = session_for(steps=steps, **options)
        self.trace, self._options = Trace(session), session.options
        self._running = self._done = False

    def _begin(self, *watch: object) -> None:
        self._end()
        # Not every trainer tells its callbacks of an exception.
        listener = Listener(at_limit=self._reach_limit, at_failure=self._end)
        self.trace = Trace(Session(self._options, watch, listener))
        atexit.register(self._end)
        self._running, self._done = True, False
        self.trace.start()

    def _reach_limit(self) -> None:
        self._done = True  # torch is iterating over its hooks: they come off after the batch

    def _after_batch(self) -> None:
        if self._done:
            self._end()

    def _end(self) -> None:
        if self._running:
            self._running = False
            atexit.unregister(self._end)
            self.trace.stop()
