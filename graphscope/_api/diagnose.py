"""From facts to a report: analysis, checks, ranking and suggested edits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from graphscope import _checks
from graphscope._analysis import drawing, table
from graphscope._analysis.analysis import Analysis
from graphscope._facts.record import Facts
from graphscope._fixes import suggest
from graphscope._report import claims as claiming
from graphscope._report.claims import Claim
from graphscope._report.finding import Severity
from graphscope._report.report import Rank, Report


def diagnose(
    facts: Facts, ignore: Sequence[str], fault: Callable[[str, Exception], None]
) -> Report:
    analysis = Analysis(facts)
    holes = facts.faulty
    found: list[Claim] = []
    kinds = _checks.kinds()
    for kind, module in _checks.modules().items():
        try:
            found += module.check(analysis) if hasattr(module, "check") else ()
        except Exception as error:
            fault(f"checking for {kind}", error)
    for claim in found:
        if holes and not claim.certain:
            claim.severity = Severity.NOTE  # what looks missing may only have gone unrecorded

    leaves = analysis.leaves(analysis.parameters)
    qualified = {analysis.names.leaf(leaf.index): analysis.names.qualified(leaf) for leaf in leaves}
    claims, remarks = claiming.without_ignored(
        claiming.consolidate(found), ignore, qualified, kinds
    )
    leads = {n: c.lead for n, c in enumerate(claims) if c.lead and c.severity is not Severity.NOTE}
    try:
        edits = suggest.previews(leads)
    except Exception as error:
        edits = {}
        fault("suggesting an edit", error)

    rank = None
    if facts.rank:
        counts = {analysis.names.leaf(leaf.index): leaf.backwards for leaf in leaves}
        rank = Rank(*facts.rank, facts.allows_unused, counts)
    unstepped = any(leaf.last_step == facts.steps for leaf in leaves)
    finished = facts.backwards - facts.failed_backwards
    stepped = bool(facts.steps and (finished or analysis.reached))
    return Report(
        tuple(map(claiming.publish, claims)),
        tuple(table.rows(analysis)),
        (*table.gaps(analysis), *remarks),
        steps=facts.steps + unstepped if stepped else finished,
        stepped=stepped,
        draw=functools.partial(drawing.graph, analysis, claims),
        edits=edits,
        leads=leads,
        aliases={full: name for name, full in qualified.items() if full != name},
        rank=rank,
        kinds=kinds,
    )
