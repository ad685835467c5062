"""Operations that stand as statements, so that their results are thrown away."""

from __future__ import annotations

import dis
from types import FrameType

from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.models import BareCall
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import tensors
from graphscope._record.intercept.frames import Owner, owner_of, stack

_POP = dis.opmap["POP_TOP"]
_CACHE, _CALL = dis.opmap["CACHE"], dis.opmap["CALL"]
_PRECALL = dis.opmap.get("PRECALL")  # of Python 3.11, which may make the call in place of `CALL`


class BareCalls(Detector):
    """Looks once at each line, and by its bytecode: most lines' source is never parsed."""

    doing = "looking for results that are thrown away"
    writes = (BareCall,)

    @on(events.FirstComputed)
    def computed(self, event: events.FirstComputed) -> None:
        invocation, operands = event.invocation, event.operands
        name, site = invocation.operator.name, invocation.call.site
        if invocation.operator.in_place or not operands:
            return
        frame: FrameType | None = invocation.frame
        if (
            site.torch_frame
        ):  # on the graph, the analysis follows a layer's result further than this
            frame = None if event.op and event.op.leaves else _caller_of_layer(invocation.frame)
        if frame is None or not _is_popped(frame):
            return
        first, result = operands[0], event.outputs[0]
        handed_back = any(result is each for each in operands)
        if handed_back and name not in operations.CONVERTS:
            return  # written in place, or into `out`
        same_shape = tensors.shape_of(result) == tensors.shape_of(first)
        cuts_nothing = name == "detach" and not first.requires_grad
        changed = not (handed_back or cuts_nothing)
        twin = hasattr(Tensor, f"{name}_") and not site.torch_frame
        self.report(BareCall(site, name, twin, same_shape, changed, event.op), event.op)


def _caller_of_layer(forward: FrameType) -> FrameType | None:
    """The program's frame, if it called this layer of torch's itself, and not a container of it."""
    code = forward.f_code
    if code.co_name != "forward" or owner_of(code.co_filename) is not Owner.TORCH:
        return None
    for frame in stack(forward.f_back):
        if owner_of(frame.f_code.co_filename) in (Owner.USER, Owner.LIBRARY):
            return frame
        if frame.f_code.co_name == "forward":
            break
    return None


def _is_popped(frame: FrameType) -> bool:
    """Whether the instruction after the running one throws its result away."""
    ahead = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 64 : 2]
    following = [code for code in ahead[1:] if code != _CACHE]
    return following[:2] == [_CALL, _POP] if ahead[0] == _PRECALL else following[:1] == [_POP]
