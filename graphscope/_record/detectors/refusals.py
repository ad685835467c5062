"""What torch refuses at once. It only counts if the program does not handle the exception."""

from __future__ import annotations

import re
from collections.abc import Sequence

from graphscope._facts.flow import CutKind, Op
from graphscope._facts.incidents import Refusal, Refused, UnfinishedReduction
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import errors


class Refusals(Detector):
    """Keeps the latest refusal, with its text, until the block ends."""

    doing = "noting what torch refused"
    writes = (Refusal, UnfinishedReduction)
    _last: tuple[str, Refusal] | None = None

    @on(events.Refused)
    def refused(self, event: events.Refused) -> None:
        text = str(event.error) if isinstance(event.error, RuntimeError) else ""
        for what, pattern in errors.REFUSALS.items():
            if re.search(pattern, text, re.DOTALL):
                self._last = text, Refusal(event.site, what, _subject(event.sources))

    @on(events.OptimizerGiven)
    def given(self, event: events.OptimizerGiven) -> None:
        if not event.tensor.is_leaf:
            subject = self.state.op_of_tensor(event.tensor, event.site)
            self._last = errors.NON_LEAF, Refusal(event.site, Refused.NON_LEAF, subject)

    @on(events.Crashed)
    def crashed(self, event: events.Crashed) -> None:
        facts, text = self.facts, str(event.error)
        if self._last and self._last[0] in text:
            (_, refusal), self._last = self._last, None
            self.report(refusal, refusal.subject)
        elif errors.UNFINISHED_REDUCTION in text:
            waiting = facts.leaves.trainable_now & ~facts.paths.last_filled & ~facts.leaves.retired
            self.report(UnfinishedReduction(facts.grads.last_backward, waiting))


def _subject(sources: Sequence[Op | None]) -> Op | None:
    """The operand that a refusal is about: one made in inference mode, or else the first."""
    known = [source for source in sources if source]
    inferred = (s for s in known if any(cut.kind is CutKind.INFERENCE for cut in s.detached_leaves))
    return next(inferred, known[0] if known else None)
