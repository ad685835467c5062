"""Telling of an error while the program still runs, and not hours later."""

from __future__ import annotations

import contextlib
import sys

from graphscope._api.diagnose import Told, alarms_so_far
from graphscope._api.options import Options
from graphscope._facts.non_finite import NonFiniteFacts
from graphscope._record.recorder import Recorder
from graphscope._render import notebook
from graphscope._report.finding import Finding

PATIENCE = 10  # steps, because the diagnosis of a shorter block comes soon enough
_SETTLE = 5  # steps, after which a gradient that has gone counts as gone
_FREE_LOOKS = 8  # at a run that keeps changing. After these, each look waits twice as long.


class Alerts:
    """Runs the checks when the record has changed. The recorder calls it after each update."""

    def __init__(self, options: Options, first_look: int, *, is_heard: bool) -> None:
        self._options = options
        self._not_before = first_look  # the step
        # Some errors show no symptom in the history, and last. Only a listener needs those early.
        self._due: int | None = _SETTLE if is_heard else None
        if options.pdb:  # a block of three steps still runs the blamed line once after this look
            self._due = 2
        self._seen = (0, False, 0)
        self._looks = 0
        self._told: set[object] = set()

    def news(self, recorder: Recorder) -> list[Told]:
        """The alarms that are new, other than those that later steps often withdraw."""
        facts, now = recorder.facts, recorder.facts.clock.iterations
        has_nan = facts.section(NonFiniteFacts).kept is not None
        seen = (sum(map(len, facts.incidents.values())), has_nan, facts.history.symptoms)
        is_urgent = seen[:2] != self._seen[:2]
        if seen[2] != self._seen[2] and self._due is None:
            self._due = now + _SETTLE
        has_settled = self._due is not None and now >= self._due
        if now < self._not_before or not (is_urgent or has_settled):
            return []
        self._due = None if has_settled else self._due
        self._seen, self._looks = seen, self._looks + 1
        self._not_before = now + 2 ** max(self._looks - _FREE_LOOKS, 0)
        certain = (each for each in self._alarms(recorder) if not each.claim.kind.may_clear)
        news = {(each.claim.kind, each.claim.severity, each.claim.site): each for each in certain}
        news = {key: each for key, each in news.items() if key not in self._told}
        self._told.update(news)
        return list(news.values())

    def _alarms(self, recorder: Recorder) -> list[Told]:
        guard = recorder.state.guard
        with guard.lock:
            try:
                return alarms_so_far(recorder.facts, self._options, guard.note)
            except Exception as error:
                guard.note("making the diagnosis", error)
                return []


def tell(finding: Finding, step: int) -> None:
    """One line on standard error, or in the notebook's cell."""
    where = f" {finding.location}:" if finding.location else ""
    line = f"graphscope: step {step:,}: error[{finding.kind}]{where} {finding.message}"
    if notebook.is_running():
        notebook.announce(line)
    elif sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError):  # the program may have closed it
            print(line, file=sys.stderr, flush=True)
