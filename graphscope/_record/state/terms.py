"""The addends of a loss, so that one which moves nothing can be told from the rest."""

from __future__ import annotations

import math

from graphscope._facts import operations
from graphscope._facts.flow import Cut, CutKind, Op, Term

MAX_TERMS = 32


def terms_of(op: Op, operands: list[Op]) -> tuple[Term, ...]:
    """The doubtful addends that this operation's result is a weighted sum of.

    Only sums and constant weights pass them on: behind anything else, a constant still shapes
    the gradient, as a target or a baseline does.
    """
    if op.name not in operations.LINEAR:
        return ()
    is_sum = op.name in operations.SUMS
    if not is_sum and sum(bool(each.leaves or _is_computed(each)) for each in operands) > 1:
        return ()
    terms = [term for each in operands for term in each.terms]
    if is_sum and op.site and not _is_surrogate(op, operands):
        scalars = _adds_scalars(op, operands)
        for each in operands:
            lost = tuple(
                (cut, mask & ~each.leaves)
                for cut, mask in each.detached_leaves.items()
                if cut.kind.cuts and mask & ~each.leaves and (scalars or _judges_sample(each, cut))
            )
            if lost and _is_computed(each) and not _compensates(each, operands):
                judges = any(_judges_sample(each, cut) for cut, _ in lost)
                terms.append(Term(op.site, each.leaves, lost, judges))
    return tuple(dict.fromkeys(terms))[-MAX_TERMS:]


def _judges_sample(addend: Op, cut: Cut) -> bool:
    """A network's value of a sample. Other constants are common in a sum of whole tensors."""
    frozen = any(each.kind is CutKind.FROZEN for each in addend.detached_leaves)
    return cut.kind is CutKind.SAMPLE and bool(addend.leaves or frozen)


def _compensates(constant: Op, operands: list[Op]) -> bool:
    """It puts back what the other addend took out, as the maximum does in a log-sum-exp."""
    taken_out = {cut.around[:1] for each in operands if each.leaves for cut in each.detached_leaves}
    explicit = [cut for cut in constant.detached_leaves if cut.kind is CutKind.EXPLICIT]
    return not constant.leaves and any(cut.around[:1] in taken_out for cut in explicit)


def _is_computed(op: Op) -> bool:
    """Shaped by leaves that could have been trained."""
    return any(cut.kind is not CutKind.FROZEN for cut in op.detached_leaves)


def _adds_scalars(op: Op, operands: list[Op]) -> bool:
    size = math.prod(op.shape or ())
    return size == 1 or (op.name == "stack" and size == len(operands))


def _is_surrogate(op: Op, operands: list[Op]) -> bool:
    """`x + (y - x).detach()` and its kin: the constant is there to set the value, and is meant."""
    live = {each.id for each in operands if each.leaves}
    for constant in (each for each in operands if not each.leaves):
        for cut in constant.detached_leaves:
            cut.added_back |= cut.kind is CutKind.EXPLICIT and not live.isdisjoint(cut.around)
    line = op.site and op.site.place[:2]
    return any(
        (cut.added_back or cut.scored) and cut.site and cut.site.place[:2] == line
        for cut in op.detached_leaves
    )
