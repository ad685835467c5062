"""Telling of an error while the program still runs, and not hours later."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable

from graphscope._record.recorder import Recorder
from graphscope._report.finding import Finding
from graphscope._report.report import Report

PATIENCE = 10  # iterations: the diagnosis of a shorter block comes soon enough
_SETTLE = 5  # iterations, after which a gradient that has gone counts as gone
_FREE_LOOKS = 8  # at a run that keeps changing; after these, each waits twice as long


class Alerts:
    """Makes a diagnosis when the record has changed. The recorder calls it after each update."""

    def __init__(self, diagnose: Callable[[Recorder], Report], first_look: int) -> None:
        self._diagnose = diagnose
        self._not_before = first_look  # the iteration
        self._due: int | None = _SETTLE
        self._seen = (0, False, 0)
        self._looks = 0
        self._told: set[object] = set()

    def news(self, recorder: Recorder) -> list[Finding]:
        """The alarms that are new, other than those that later steps often withdraw."""
        facts, monitor, now = recorder.facts, recorder.monitor, recorder.facts.clock.iterations
        seen = (sum(map(len, facts.incidents.values())), monitor.saw_non_finite, monitor.changes)
        is_urgent = seen[:2] != self._seen[:2]
        if seen[2] != self._seen[2] and self._due is None:
            self._due = now + _SETTLE
        has_settled = self._due is not None and now >= self._due
        if now < self._not_before or not (is_urgent or has_settled):
            return []
        self._due = None if has_settled else self._due
        self._seen, self._looks = seen, self._looks + 1
        self._not_before = now + 2 ** max(self._looks - _FREE_LOOKS, 0)
        report = self._diagnose(recorder)
        certain = (each for each in report.alarms if not report.kind_of(each).may_clear)
        news = {(each.kind, each.severity, each.location): each for each in certain}
        news = {key: finding for key, finding in news.items() if key not in self._told}
        self._told.update(news)
        return list(news.values())


def tell(finding: Finding, step: int) -> None:
    """One line on standard error."""
    where = f" {finding.location}:" if finding.location else ""
    line = f"graphscope: step {step:,}: error[{finding.kind}]{where} {finding.message}"
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):  # the program may have closed it
            print(line, file=sys.stderr, flush=True)
