"""From a function that the mode is shown to its name, its observer, and what that is handed."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Generator
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeAlias

import torch
from msgspec import Struct

from graphscope._facts import operations
from graphscope._record.intercept import compat, tensors
from graphscope._record.intercept.frames import CallSite

# Properties that compute something. Every other one is metadata, as are these methods.
_COMPUTED = operations.named("T mT H mH real imag data grad is_leaf")
_METADATA = operations.named("""
    size dim ndimension numel nelement stride storage_offset element_size __len__ __hash__
    is_contiguous is_floating_point is_complex is_inference is_conj get_device data_ptr
    untyped_storage type_name _is_view _has_compatible_shallow_copy_type
    _record_function_enter_new _record_function_exit._RecordFunction
""")
_ESCAPES = operations.named("item tolist numpy array float int complex dlpack")
# Whose values shape the result: the first tensor's, all but its, or each operand its own result's.
_FIRST_OPERAND = operations.named("to type_as expand_as view_as reshape_as")
_LATER_OPERANDS = operations.named("""
    zeros_like ones_like empty_like full_like rand_like randn_like randint_like
    new new_zeros new_ones new_empty new_full new_tensor
""")
_PAIRED = operations.named("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")
# Writes through a view, and foreach operations, hide their nodes' slots. These save only operands,
# which a hook can pack so that torch's own version check still runs.
_SAVES_OPERANDS = operations.named("""
    setitem mul_ div_ addcmul_ addcdiv_ addmm_ lerp_ clamp_ masked_fill_ index_put_ index_add_
    index_copy_ scatter_ scatter_add_
""") | {"foreach_mul", "foreach_div", "foreach_addcmul", "foreach_addcdiv"}


class Operands(enum.Enum):
    """Which tensor arguments shape the result's values."""

    ALL = enum.auto()
    FIRST = enum.auto()  # x.type_as(y)
    REST = enum.auto()  # x.new_zeros(...)
    PAIRED = enum.auto()  # each result has its own


_FIRST, _REST = Operands.FIRST, Operands.REST  # an enum's attributes are slow to read


class CallType(enum.Enum):
    """Which observer a call goes to."""

    METADATA = enum.auto()
    OPERATION = enum.auto()
    ESCAPE = enum.auto()
    BACKWARD = enum.auto()
    GRAD_MODE = enum.auto()
    GET_GRAD = enum.auto()
    SET_GRAD = enum.auto()
    SET_DATA = enum.auto()
    SET_REQUIRES_GRAD = enum.auto()
    IS_LEAF = enum.auto()
    HOOK = enum.auto()


_SETTERS = {
    "grad": CallType.SET_GRAD,
    "data": CallType.SET_DATA,
    "requires_grad": CallType.SET_REQUIRES_GRAD,
}
_SPECIAL = {
    "backward": CallType.BACKWARD,
    "grad": CallType.BACKWARD,
    "requires_grad_": CallType.SET_REQUIRES_GRAD,
    "register_hook": CallType.HOOK,
    "register_post_accumulate_grad_hook": CallType.HOOK,
    compat.SET_GRAD_MODE: CallType.GRAD_MODE,
}


@dataclass(frozen=True, slots=True)
class Operator:
    """One function of torch, as the mode has classed it."""

    name: str
    call_type: CallType
    operands: Operands = Operands.ALL
    in_place: bool = False  # by its name; versions have the last word
    saves_operands: bool = False  # and its node may not show them
    is_plain: bool = False  # it reads all its operands, and needs no hook to show what it saves


def operator_for(function: Any) -> Operator:
    raw = getattr(function, "__name__", type(function).__name__)
    if raw in ("__get__", "__set__", "__delete__"):
        owner = function.__self__
        name = getattr(owner, "__name__", "")
        if raw != "__get__":
            return Operator(name, _SETTERS.get(name, CallType.METADATA))
        getters = {"grad": CallType.GET_GRAD, "is_leaf": CallType.IS_LEAF}
        return Operator(
            name,
            getters.get(name, CallType.OPERATION) if name in _COMPUTED else CallType.METADATA,
        )
    is_special = raw.startswith("__") and raw.endswith("__")
    name = operations.canonical(raw[2:-2] if is_special else raw.lstrip("_"))
    if raw in _METADATA:
        return Operator(name, CallType.METADATA)
    if name in _ESCAPES and (is_special or name not in ("float", "int", "complex")):
        return Operator(name, CallType.ESCAPE)
    operands = Operands.ALL
    if name in _PAIRED or raw.startswith(compat.FOREACH):
        operands = Operands.PAIRED
    elif name in _FIRST_OPERAND or name in _LATER_OPERANDS:
        operands = Operands.FIRST if name in _FIRST_OPERAND else Operands.REST
    in_place = name.endswith("_") or name == "setitem"
    may_write = in_place or name in operations.KEEPS_STATISTICS | operations.RENORMALISES
    saves = name in _SAVES_OPERANDS
    is_plain = operands is Operands.ALL and not (may_write or saves)
    return Operator(
        name, _SPECIAL.get(raw, CallType.OPERATION), operands, in_place, saves, is_plain
    )


@functools.cache
def is_pointwise(name: str) -> bool:
    """Whether torch tags the operation as working on each element by itself."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = (getattr(packet, each) for each in getattr(packet, "overloads", list)())
    return any(torch.Tag.pointwise in each.tags for each in overloads)


class Invocation(Struct):
    """The function, where it was called from, and its arguments."""

    operator: Operator
    call: CallSite
    frame: FrameType
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def operands(self) -> list[torch.Tensor]:
        """The tensors whose values shape the result."""
        found, rule = tensors.gather(self.args), self.operator.operands
        if self.kwargs:
            found += tensors.gather(self.kwargs.values())
        return found[:1] if rule is _FIRST else found[1:] if rule is _REST else found


class Raised(Struct):
    """Sent in place of a result. Throwing the exception in would add to its traceback."""

    error: BaseException


# An observer looks at the arguments, yields once while torch does the work, and gets the result.
Observation: TypeAlias = Generator[None, Any, None]
Observer: TypeAlias = Callable[[Invocation], Observation]
