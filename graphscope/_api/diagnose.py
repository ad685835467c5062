"""From facts to a report: analysis, checks, ranking and suggested edits."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias

from graphscope import _checks
from graphscope._analysis.analysis import Analysis
from graphscope._api.options import Options
from graphscope._checks import _outcome
from graphscope._facts.gaps import OwnFault
from graphscope._facts.places import is_installed
from graphscope._facts.record import Facts
from graphscope._fix.edits import suggest
from graphscope._report import claims as claiming
from graphscope._report.builders import first_steps, graph, parameters, peak, summary, terms
from graphscope._report.claims import Claim
from graphscope._report.finding import Severity
from graphscope._report.report import Rank, Report
from graphscope._source import files

_MAX_EDITS = 10  # each parses its whole file again

# Told what graphscope was doing when it failed, and which facts are in doubt for it.
Fault: TypeAlias = Callable[[str, Exception, tuple[type, ...]], None]


def diagnose(facts: Facts, options: Options, fault: Fault) -> Report:
    files.distrust_edited(facts.places)
    analysis = Analysis(facts)
    kinds = _checks.kinds()
    found = [
        claim for module in _checks.modules().values() for claim in _run(module, analysis, fault)
    ]
    faulty = any(isinstance(gap, OwnFault) and gap.invalidates != () for gap in facts.gaps)

    leaves = analysis.leaves(analysis.parameters)
    qualified = {analysis.names.leaf(leaf.index): analysis.names.qualified(leaf) for leaf in leaves}
    claims, remarks = claiming.without_ignored(
        claiming.consolidate(found), options.ignore, qualified, kinds
    )
    hints = {
        n: c.hint
        for n, c in enumerate(claims)
        if c.hint and c.severity is not Severity.NOTE and not is_installed(c.hint.place.file)
    }
    try:
        edits = suggest.previews(dict(itertools.islice(hints.items(), _MAX_EDITS)))
    except Exception as error:
        edits = {}
        fault("suggesting an edit", error, ())

    rank = None
    if facts.ending.rank:
        passes = {analysis.names.leaf(leaf.index): leaf.backwards for leaf in leaves}
        rank = Rank(*facts.ending.rank, analysis.allows_unused, passes)
    unstepped = any(leaf.last_step > facts.clock.iterations for leaf in leaves)
    finished = facts.clock.backwards - facts.clock.failed_backwards
    stepped = bool(facts.clock.updates and (finished or analysis.reached))
    alarms = [claim for claim in claims if claim.severity is not Severity.NOTE]
    notes = [claim for claim in claims if claim.severity is Severity.NOTE]
    accused, noted = (
        analysis.named(n for c in each for n in c.parameters) for each in (alarms, notes)
    )
    counts = summary.summary(analysis, accused, noted)
    crashed = facts.ending.error and not facts.ending.interrupted
    if crashed and alarms and not any(claim.certain for claim in alarms):
        remarks.append(f"The block ended with {facts.ending.error}, which no finding explains.")
    return Report(
        tuple(map(claiming.publish, claims)),
        tuple(parameters.parameters(analysis)),
        (*summary.unseen(analysis), *remarks),
        steps=facts.clock.iterations + unstepped if stepped else finished,
        stepped=stepped,
        draw=functools.partial(graph.graph, analysis, claims),
        edits=edits,
        hints=hints,
        aliases={full: name for name, full in qualified.items() if full != name},
        rank=rank,
        terms=tuple(terms.rows(analysis)),
        memory=tuple(parameters.memory(analysis)),
        peak=peak.rows(analysis),
        peak_moment=peak.moment(analysis),
        layers=tuple(parameters.layers(analysis)),
        losses=summary.losses(analysis),
        summary=counts,
        doubt=summary.doubt(analysis, counts),
        out_of_memory=facts.ending.out_of_memory,
        program=_program(facts),
        probed=options.probe,
        record=functools.partial(first_steps.first_steps, analysis),
        way_in=options.way_in,
        unchanged=parameters.unchanged(analysis),
        kinds=kinds,
        faulty=faulty,
        foreign_errors=facts.foreign_errors,
        onsets={n: c.onset for n, c in enumerate(claims) if c.onset is not None},
    )


def _program(facts: Facts) -> str:
    """The name of the file that called backward."""
    file = facts.grads.last_backward.own.file if facts.grads.last_backward else ""
    return "notebook" if files.cell_name(file) else os.path.basename(file)


def _run(check: ModuleType, analysis: Analysis, fault: Fault) -> list[Claim]:
    try:
        with analysis.noting_reads() as rests_on:
            claims: list[Claim] = list(check.check(analysis)) if hasattr(check, "check") else []
            for claim in claims:
                _outcome.settle(analysis, claim)
    except Exception as error:
        fault(f"checking for {check.KIND.name}", error, (Claim,))
        return []
    faults = (gap for gap in analysis.facts.gaps if isinstance(gap, OwnFault))
    if any(each.invalidates is None or rests_on.intersection(each.invalidates) for each in faults):
        for claim in claims:
            if not claim.certain:
                claim.severity = Severity.NOTE  # what looks missing may only have gone unrecorded
    return claims
