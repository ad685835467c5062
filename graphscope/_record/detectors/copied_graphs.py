"""Results of `create_graph=True` that are copied into a parameter, which drops their graph."""

from __future__ import annotations

from graphscope._facts.flow import CutKind
from graphscope._facts.incidents import GraphCopiedIntoLeaf
from graphscope._record import events
from graphscope._record.detector import Detector, on


class CopiedGraphs(Detector):
    """Looks at the past of whatever is written into a parameter."""

    doing = "following a write to a parameter"
    writes = (GraphCopiedIntoLeaf,)

    @on(events.Written)
    def written(self, event: events.Written) -> None:
        for cut in event.source.detached_leaves if event.source and event.leaf.is_parameter else ():
            if cut.kind is CutKind.HIGHER_ORDER:
                self.report(GraphCopiedIntoLeaf(event.site, cut))
