"""How one scalar was put together from others: by a sum, a stack, or a constant weight."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from graphscope._facts import terms
from graphscope._facts.flow import Op
from graphscope._record import events
from graphscope._record.intercept import compat, norms
from graphscope._record.intercept.norms import Reading

_MAX_JOINED = 1024


class Part(NamedTuple):
    """One operand, which the result takes times `weight`, or else over it."""

    op: Op | None
    value: Reading
    weight: Reading = 1.0
    divides: bool = False


@dataclass(eq=False)
class Combination:
    """A value as a weighted sum of its parts. The detector `Terms` keeps one on each such node."""

    op: Op
    value: Reading
    parts: list[Part]
    overwrote_first: bool = False  # so that part's value has to be worked out from the others
    took_number: bool = False

    @property
    def adds(self) -> bool:
        return self.op.name in terms.SIGNS or len(self.parts) > 1


def combination(event: events.Sampled, first: Combination | None) -> Combination | None:
    """None for any other operation. `first` is the combination behind its operand on the graph."""
    op, output, args = event.op, event.output, event.invocation.args
    if op.name in terms.JOINS:
        parts = _joined(event)
    elif output.numel() != 1:
        if first is None or op.name not in terms.MULTIPLIES:
            return None
        op, parts = first.op, _weighted(event, first)  # still that stack, as its line spells it
    elif op.name in terms.SIGNS:
        parts = _added(event)
    elif op.name in terms.MULTIPLIES or op.name in terms.DIVIDES:
        parts = _scaled(event)
    elif (op.name in terms.KEEPS or op.name in terms.NEGATES) and args:
        count = event.operands[0].numel()
        weight = -1 if op.name in terms.NEGATES else 1 / count if op.name == "mean" and count else 1
        passes = first or (count == 1 and op.name not in ("sum", "mean"))
        parts = [Part(event.sources[0], _read(args[0]), weight)] if passes else []
    else:
        parts = []
    overwrote = bool(args) and args[0] is output
    took_number = len(event.operands) == 1 < len(parts)
    return Combination(op, norms.number(output), parts, overwrote, took_number) if parts else None


def _added(event: events.Sampled) -> list[Part]:
    args, kwargs, sources = event.invocation.args, event.invocation.kwargs, event.sources
    if len(args) != 2 or not sources:
        return []
    left, right = terms.SIGNS[event.op.name]
    ops = [*sources, None][:2]  # a number that came back into torch has its source after the others
    if not isinstance(args[0], Tensor):
        ops.reverse()
    weights = left, right * kwargs.get("alpha", 1)
    return [Part(*each) for each in zip(ops, map(_read, args), weights, strict=True)]


def _scaled(event: events.Sampled) -> list[Part]:
    """A product of two values that are both on the graph is a term of its own."""
    args, divides = event.invocation.args, event.op.name in terms.DIVIDES
    live = [at for at, source in enumerate(event.sources) if source and source.reach]
    if len(args) != 2 or len(live) != 1 or event.invocation.kwargs:
        return []
    scaled, weight = args if args[0] is event.operands[live[0]] else args[::-1]
    if divides and scaled is not args[0]:
        return []
    return [Part(event.sources[live[0]], _read(scaled), _read(weight), divides)]


def _joined(event: events.Sampled) -> list[Part]:
    operands = event.operands
    if len(operands) > _MAX_JOINED or any(operand.numel() != 1 for operand in operands):
        return []
    return [Part(op, norms.number(t)) for op, t in zip(event.sources, operands, strict=False)]


def _weighted(event: events.Sampled, stack: Combination) -> list[Part]:
    """A stack of terms times a vector of constant weights."""
    pairs = zip(event.operands, event.sources, strict=False)
    constants = [norms.values_of(t) for t, source in pairs if not (source and source.reach)]
    if stack.op.name not in terms.JOINS or len(constants) != 1 or constants[0] is None:
        return []
    if not constants[0].numel() == event.output.numel() == len(stack.parts):
        return []
    with compat.no_dispatch():
        weights = constants[0].reshape(-1).unbind()
    return [p._replace(weight=_read(w)) for p, w in zip(stack.parts, weights, strict=True)]


def _read(operand: Any) -> Reading:
    if isinstance(operand, Tensor):
        return norms.number(operand)
    return float(operand) if isinstance(operand, int | float) else None
