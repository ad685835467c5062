"""How one scalar was put together from others, and which of its addends are detached."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.flow import Cut, CutKind, DetachedTerm, Op
from graphscope._record import events
from graphscope._record.intercept import compat, norms
from graphscope._record.intercept.norms import DeferredScalar

_MAX_JOINED = 1024


class Part(NamedTuple):
    """One operand, which the result takes times `weight`, or else over it."""

    op: Op | None
    value: DeferredScalar
    weight: DeferredScalar = 1.0
    divides: bool = False
    samples: int = 1  # that were summed, which is all that the weight stands for


@dataclass(eq=False)
class Combination:
    """A value as a weighted sum of its parts. The detector `Terms` keeps one on each such node."""

    op: Op
    value: DeferredScalar
    parts: list[Part]
    overwrote_first: bool = False  # so that part's value has to be worked out from the others
    took_number: bool = False
    is_per_sample: bool = False  # a vector, of which the mean is meant

    @property
    def adds(self) -> bool:
        return self.op.name in operations.ADDS or len(self.parts) > 1


def combination(event: events.OpInspected, known: Mapping[int, Combination]) -> Combination | None:
    """None for any other operation. `known` has those of earlier operations, by their ids."""
    op, output, args = event.op, event.output, event.invocation.args
    earlier = [known[each.id] for each in event.sources if each and each.id in known]
    first = earlier[0] if earlier else None
    if output.numel() != 1 and op.name not in operations.STACKS:
        if first and any(each.op.name in operations.STACKS for each in earlier):
            parts = _weighted(event, first) if op.name in operations.MULTIPLIES else []
            return Combination(first.op, None, parts) if parts else None  # as its line spells it
        shape = tuple(op.shape or ()) if output.layout is torch.strided else ()
        is_per_sample = shape[:1] > (1,) and shape[1:] in ((), (1,))
        if not is_per_sample or not (op.name in operations.ADDS or first):
            return None
    if not (parts := _parts(event, first)):
        return None
    made = Combination(op, None if op.name in operations.STACKS else _read(output), parts)
    made.overwrote_first = bool(args) and args[0] is output
    made.took_number = len(event.operands) == 1 < len(parts)
    made.is_per_sample = output.numel() != 1 and op.name not in operations.STACKS
    return made


def _parts(event: events.OpInspected, first: Combination | None) -> list[Part]:
    name = event.op.name
    if name in operations.STACKS:
        return _joined(event)
    if name in operations.ADDS:
        return _added(event)
    if name in operations.MULTIPLIES or name in operations.DIVIDES:
        return _scaled(event)
    operand, weight = event.operands[0], -1.0 if name in operations.NEGATES else 1.0
    if first is None and (operand.numel() != 1 or name in ("sum", "mean")):
        return []
    if first and first.is_per_sample and name == "sum":
        samples = operand.numel() // event.output.numel()
        return [Part(event.sources[0], _read(operand), float(samples), samples=samples)]
    if first and not first.is_per_sample and name == "mean":
        weight = 1 / operand.numel()
    return [Part(event.sources[0], _read(operand), weight)]


def _added(event: events.OpInspected) -> list[Part]:
    args, kwargs, sources = event.invocation.args, event.invocation.kwargs, event.sources
    if len(args) != 2 or not sources:
        return []
    name = event.op.name
    left, right = -1 if name == "rsub" else 1, -1 if name.startswith("sub") else 1
    ops = [*sources, None][:2]  # a number that came back into torch has its source after the others
    if not isinstance(args[0], Tensor):
        ops.reverse()
    weights = left, right * kwargs.get("alpha", 1)
    return [Part(*each) for each in zip(ops, map(_read, args), weights, strict=True)]


def _scaled(event: events.OpInspected) -> list[Part]:
    """A product of two values that are both on the graph is a term of its own."""
    args, divides = event.invocation.args, event.op.name in operations.DIVIDES
    live = [at for at, source in enumerate(event.sources) if source and source.leaves]
    if len(args) != 2 or len(live) != 1 or event.invocation.kwargs:
        return []
    scaled, weight = args if args[0] is event.operands[live[0]] else args[::-1]
    if divides and scaled is not args[0]:
        return []
    if isinstance(weight, Tensor) and weight.numel() != 1:
        return []
    return [Part(event.sources[live[0]], _read(scaled), _read(weight), divides)]


def _joined(event: events.OpInspected) -> list[Part]:
    operands = event.operands
    if len(operands) > _MAX_JOINED or any(operand.numel() != 1 for operand in operands):
        return []
    return [Part(op, norms.number(t)) for op, t in zip(event.sources, operands, strict=False)]


def _weighted(event: events.OpInspected, stack: Combination) -> list[Part]:
    """A stack of terms times a vector of constant weights."""
    pairs = zip(event.operands, event.sources, strict=False)
    constants = [norms.values_of(t) for t, source in pairs if not (source and source.leaves)]
    if len(constants) != 1 or constants[0] is None:
        return []
    if not constants[0].numel() == event.output.numel() == len(stack.parts):
        return []
    with compat.no_dispatch():
        weights = constants[0].reshape(-1).unbind()
    return [p._replace(weight=_read(w)) for p, w in zip(stack.parts, weights, strict=True)]


def _read(operand: Any) -> DeferredScalar:
    """A vector, with a number for each sample, stands for its mean."""
    if isinstance(operand, Tensor):
        values = norms.values_of(operand)
        if values is None or values.numel() == 1 or values.is_complex():
            return norms.number(operand)
        with compat.no_dispatch():
            return norms.number(values.float().mean())
    return float(operand) if isinstance(operand, int | float) else None


def detached_term(addend: Op, adder: Combination) -> DetachedTerm | None:
    """Behind anything but a sum, a constant still shapes the gradient, as a target does."""
    if not (addend.detached_leaves and adder.op.site):
        return None
    detached = tuple(
        (cut, mask & ~addend.leaves)
        for cut, mask in addend.detached_leaves.items()
        if cut.kind.cuts and mask & ~addend.leaves
        if not adder.is_per_sample or _judges_sample(addend, cut)
    )
    is_computed = any(cut.kind is not CutKind.FROZEN for cut in addend.detached_leaves)
    if not (detached and is_computed) or _is_estimator(adder.op) or _compensates(addend, adder):
        return None
    judges = any(_judges_sample(addend, cut) for cut, _ in detached)
    return DetachedTerm(adder.op.site, addend.leaves, detached, judges)


def _judges_sample(addend: Op, cut: Cut) -> bool:
    """A network's value of a sample. Other constants are common in a sum of whole tensors."""
    frozen = any(each.kind is CutKind.FROZEN for each in addend.detached_leaves)
    return cut.kind is CutKind.SAMPLE and bool(addend.leaves or frozen)


def _compensates(constant: Op, adder: Combination) -> bool:
    """It puts back what the other addend took out, as the maximum does in a log-sum-exp."""
    live = (part.op for part in adder.parts if part.op and part.op.leaves)
    taken_out = {cut.source_op_ids[:1] for each in live for cut in each.detached_leaves}
    explicit = [cut for cut in constant.detached_leaves if cut.kind is CutKind.EXPLICIT]
    return not constant.leaves and any(cut.source_op_ids[:1] in taken_out for cut in explicit)


def _is_estimator(total: Op) -> bool:
    """Its line holds the cut of a straight-through or a score-function estimator."""
    line = total.site and total.site.place[:2]
    return any(
        (cut.added_back or cut.scored) and cut.site and cut.site.place[:2] == line
        for cut in total.detached_leaves
    )
