"""Terms of the loss that were exactly zero in every pass, and where their zero comes from."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis, once
from graphscope._analysis.chain import MANY
from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._facts.graph import OpGraph
from graphscope._facts.places import Site
from graphscope._facts.terms import TermFacts

_EMPTY_FOR = 8  # passes: fewer may just lack a rare class


class ZeroTerm(NamedTuple):
    """`origin` makes the zero. A hinge that is satisfied has no `reason`."""

    added_at: Site | None
    passes: int
    origin: Op
    reason: str = ""
    fix: str = "nothing, if it is a hinge or a bound that holds; otherwise look at its operands"


@once
def zero_terms(analysis: Analysis) -> list[ZeroTerm]:
    facts, found = analysis.section(TermFacts), []
    for line, passes in list(facts.zeros.items()):
        addend = facts.by_line[line][-1].addends[-1]
        term = addend.origin
        if passes >= MANY and term and addend.added_by and not term.is_data and term.leaf is None:
            alike = (
                _cause(graph, op, passes)
                for graph in analysis.graphs
                for op in graph.upstream
                if (op.site, op.name) == (term.site, term.name)
            )
            cause = next(filter(None, alike), (term,))
            found.append(ZeroTerm(addend.added_by.site, passes, *cause))
    return found


def _cause(graph: OpGraph, term: Op, passes: int) -> tuple[Op, str, str] | None:
    for op in graph.ancestors([term], lambda op: not graph.is_layer(op) or op.name == "sub"):
        if _subtracts_itself(graph, op):
            fix = "check both operands; to keep a value as it was, take .detach().clone() of it"
            return op, "this compares a value with itself", fix
        if _multiplies_its_start(graph, op):
            fix = "add each part to the total; or start a product from 1"
            return op, "a running total that starts at 0 is multiplied here", fix
        if 0 in (op.shape or ()) and op.name in operations.SELECTS and passes >= _EMPTY_FOR:
            return op, "this selects no element", "check the mask or the index"
    return None


def _subtracts_itself(graph: OpGraph, op: Op) -> bool:
    """Bare, `x - x.detach()` is zero and has a gradient, as some estimators want."""
    is_error = any(
        user.name in operations.ERRORS | operations.POOLS - {"mean", "sum"}
        for user in graph.users(op)
    )
    if not (op.name in operations.DISTANCES or (op.name == "sub" and is_error)):
        return False
    origins = [
        set(graph.origins(each, operations.SELECTS - {"dropout"})) for each in graph.inputs(op)
    ]
    return len(origins) == 2 and origins[0] == origins[1]


def _multiplies_its_start(graph: OpGraph, op: Op) -> bool:
    if op.name not in operations.MULTIPLIES or math.prod(op.shape or ()) > 1:
        return False
    earlier = graph.ancestors(graph.inputs(op), lambda each: each.name in operations.ARITHMETIC)
    return any(each.site == op.site for each in earlier)
