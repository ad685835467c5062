"""Which addends of a loss depend on leaves that they have no path to."""

from __future__ import annotations

from graphscope._facts.flow import Cut, CutKind, Op, Term
from graphscope._record.state.sums import Combination


def detached_term(addend: Op, adder: Combination) -> Term | None:
    """Behind anything but a sum, a constant still shapes the gradient, as a target does."""
    if not (addend.detached_leaves and adder.op.site):
        return None
    lost = tuple(
        (cut, mask & ~addend.leaves)
        for cut, mask in addend.detached_leaves.items()
        if cut.kind.cuts and mask & ~addend.leaves
        if not adder.is_per_sample or _judges_sample(addend, cut)
    )
    is_computed = any(cut.kind is not CutKind.FROZEN for cut in addend.detached_leaves)
    if not (lost and is_computed) or _is_estimator(adder.op) or _compensates(addend, adder):
        return None
    judges = any(_judges_sample(addend, cut) for cut, _ in lost)
    return Term(adder.op.site, addend.leaves, lost, judges)


def _judges_sample(addend: Op, cut: Cut) -> bool:
    """A network's value of a sample. Other constants are common in a sum of whole tensors."""
    frozen = any(each.kind is CutKind.FROZEN for each in addend.detached_leaves)
    return cut.kind is CutKind.SAMPLE and bool(addend.leaves or frozen)


def _compensates(constant: Op, adder: Combination) -> bool:
    """It puts back what the other addend took out, as the maximum does in a log-sum-exp."""
    live = (part.op for part in adder.parts if part.op and part.op.leaves)
    taken_out = {cut.around[:1] for each in live for cut in each.detached_leaves}
    explicit = [cut for cut in constant.detached_leaves if cut.kind is CutKind.EXPLICIT]
    return not constant.leaves and any(cut.around[:1] in taken_out for cut in explicit)


def _is_estimator(total: Op) -> bool:
    """Its line holds the cut of a straight-through or a score-function estimator."""
    line = total.site and total.site.place[:2]
    return any(
        (cut.added_back or cut.scored) and cut.site and cut.site.place[:2] == line
        for cut in total.detached_leaves
    )
