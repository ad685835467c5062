"""Gradients that were None when the program read them, and the crash that follows."""

from __future__ import annotations

import traceback
from dataclasses import replace

from graphscope._facts.flow import Op
from graphscope._facts.incidents import NoneRead
from graphscope._facts.places import Place, Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept.frames import Context
from graphscope._source import lookup, stores


class NoneReads(Detector):
    """Remembers the latest None that the program itself read."""

    doing = "following a gradient that is None"
    writes = (NoneRead,)
    _last: NoneRead | None = None

    @on(events.GradRead)
    def read(self, event: events.GradRead) -> None:
        own = event.context is Context.NONE and not event.site.via.endswith("._apply")
        if event.gradient is None and own:
            self._saw(event.site, self.state.op_of_tensor(event.tensor, event.site))

    @on(events.AfterBackward)
    def returned(self, event: events.AfterBackward) -> None:
        if event.backward and not event.backward.accumulates:
            for gradient, (_, subject) in zip(event.result, event.backward.inputs, strict=False):
                if gradient is None:
                    self._saw(event.backward.site, subject)

    def _saw(self, site: Site, subject: Op | None) -> None:
        index = subject.leaf if subject else None
        was_there = index is not None and self.facts.paths.last_filled >> index & 1
        cleared = self.state.grads.last_clear if was_there else None
        self._last = NoneRead(site, None, subject, cleared)
        if subject and subject.leaves and index is None and not site.torch_frame:
            self.report(self._last)

    @on(events.Crashed)
    def crashed(self, event: events.Crashed) -> None:
        read, error = self._last, event.error
        of_none = isinstance(error, AttributeError | TypeError | RuntimeError) and "None" in str(
            error
        )
        if not (read and read.site and of_none):
            return
        there = read.site.place
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            code = frame.f_code
            if code.co_filename != there.file:
                continue
            if lookup.is_in_statement(there, line) or stores.uses_result(there, line):
                place = Place(there.file, line, function=code.co_qualname)
                crashed = read.site if lookup.is_in_statement(there, line) else Site(place)
                self.report(replace(read, crashed=crashed), read.subject)
                self._last = None
                return
