"""Lowering an alarm for which its check has observed a reason.

That the rest of the model learns is no reason by itself. It is a condition, because a reason for
some parameters to be idle does not explain a model in which nothing learns.
"""

from __future__ import annotations

import math
import statistics

from graphscope._analysis.analysis import Analysis, elements
from graphscope._analysis.chain import gradient_of, matrices, movement_of
from graphscope._facts.flow import LeafSet, union
from graphscope._report.claims import Claim, Harmless
from graphscope._report.finding import Severity

_FEW = 0.25  # of the trained elements
# A weight that moves this many times slower than the others is not keeping up.
_SLOWER = 100


def settle(analysis: Analysis, claim: Claim) -> None:
    if claim.harmless is None or claim.severity is Severity.NOTE:
        return
    facts, own = analysis.facts, analysis.named(claim.parameters)
    if own & analysis.none_grad_crashed or not (others := _learning(analysis) & ~own):
        return
    match claim.harmless:
        case Harmless.IF_FEW if elements(facts, own) > _FEW * elements(facts, own | others):
            return
        case Harmless.IF_THEY_MOVE if not _keep_pace(analysis, own, others):
            return
        case Harmless.IF_THEY_MOVE:
            claim.message += "; its optimizer still moves these weights"
        case Harmless.AS_TEACHER:
            claim.is_finding, claim.cause = False, "it gives only the target of a loss"
    claim.severity, claim.fix = Severity.NOTE, f"nothing, if that is meant; otherwise {claim.fix}"


def _learning(analysis: Analysis) -> LeafSet:
    reached = analysis.leaves(analysis.reached & analysis.parameters)
    return union(leaf.bit for leaf in reached if gradient_of(analysis, leaf).norm != 0)


def _keep_pace(analysis: Analysis, own: LeafSet, others: LeafSet) -> bool:
    ours, theirs = _paces(analysis, own), _paces(analysis, others)
    return bool(ours and theirs) and _SLOWER * statistics.median(ours) > max(theirs)


def _paces(analysis: Analysis, mask: LeafSet) -> list[float]:
    """The typical update of each matrix's elements, divided by the rate to cancel a warm-up."""
    weights = analysis.leaves(matrices(analysis, mask))
    return [
        each.step / math.sqrt(math.prod(leaf.shape)) / (each.rate or 1)
        for leaf in weights
        if (each := movement_of(analysis, leaf)).step is not None and not each.is_of_one_row
    ]
