"""Which of a linear layer's outputs are taken, where the program cuts them into fields."""

from __future__ import annotations

from types import EllipsisType

from torch import Tensor

from graphscope._facts.flow import Shape
from graphscope._facts.losses import ColumnFacts
from graphscope._record import events
from graphscope._record.detector import Detector, on


class Columns(Detector):
    """Follows the integers and slices with which the last axis of a layer's result is indexed."""

    doing = "following the columns of an output"
    writes = (ColumnFacts,)

    @on(events.Computed, ["getitem"])
    def indexed(self, event: events.Computed) -> None:
        layer = event.sources[0]
        if not (event.op and event.op.leaves and layer and layer.name == "linear" and layer.shape):
            return
        taken = self.facts.section(ColumnFacts).taken
        columns = _columns(event.invocation.args[1], layer.shape)
        taken.setdefault((layer.site, layer.module), set()).add(columns)


def _columns(index: object, shape: Shape) -> range:
    """All of them, unless the index says otherwise in plain numbers."""
    every = range(shape[-1])
    if type(index) is not tuple or not all(
        type(each) in (int, slice, EllipsisType) for each in index
    ):
        return every
    if len(index) < len(shape) and Ellipsis not in index:
        return every
    match index[-1]:
        case int(at):
            return every[at:][:1]
        case slice() as part if not any(
            isinstance(n, Tensor) for n in (part.start, part.stop, part.step)
        ):
            return every[part]
    return every
