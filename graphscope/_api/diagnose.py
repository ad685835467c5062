"""From facts to a report: analysis, checks, ranking and suggested edits."""

from __future__ import annotations

import functools
import itertools
import os
import platform
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import ModuleType
from typing import NamedTuple, TypeAlias

import graphscope
from graphscope import _checks
from graphscope._analysis.analysis import Analysis
from graphscope._api.options import Options
from graphscope._checks import _outcome
from graphscope._facts.flow import LeafSet
from graphscope._facts.gaps import OwnFault
from graphscope._facts.places import is_installed
from graphscope._facts.record import Facts
from graphscope._fix.edits import suggest
from graphscope._patching import collector_paused
from graphscope._report import claims as claiming
from graphscope._report.builders import first_steps, graph, parameters, peak, states, summary, terms
from graphscope._report.claims import Claim
from graphscope._report.finding import Severity
from graphscope._report.report import Report
from graphscope._source import files

_MAX_EDITS = 10  # each parses its whole file again

# Told what graphscope was doing when it failed, and which facts are in doubt for it.
Fault: TypeAlias = Callable[[str, Exception, tuple[type, ...]], None]


class Told(NamedTuple):
    """An error that was announced while the program ran."""

    claim: Claim
    leaves: LeafSet  # its parameters, whose names change when a second model appears
    step: int


def alarms_so_far(facts: Facts, options: Options, fault: Fault) -> list[Told]:
    analysis = _analyse(facts)
    claims, _ = _consolidated(analysis, _claims(analysis, fault), options)
    alarms = (claim for claim in claims if claim.severity is not Severity.NOTE)
    return [Told(each, analysis.named(each.parameters), facts.clock.iterations) for each in alarms]


@collector_paused()
def diagnose(facts: Facts, options: Options, fault: Fault, told: Iterable[Told] = ()) -> Report:
    analysis = _analyse(facts)
    found = _claims(analysis, fault)
    found += _lapsed(analysis, told, found)
    claims, remarks = _consolidated(analysis, found, options)
    faulty = any(isinstance(gap, OwnFault) and gap.invalidates != () for gap in facts.gaps)
    leaves = analysis.leaves(analysis.parameters)
    causes = states.causes(analysis, [*claims, *found])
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
        tuple(parameters.parameters(analysis, causes)),
        (*summary.unseen(analysis), *remarks),
        steps=facts.clock.iterations + unstepped if stepped else finished,
        stepped=stepped,
        draw=functools.partial(graph.graph, analysis, claims),
        edits=edits,
        hints=hints,
        aliases={full: name for name, full in _qualified(analysis).items() if full != name},
        rank=summary.rank(analysis),
        is_sharded=summary.is_sharded(analysis),
        terms=tuple(terms.rows(analysis)),
        memory=tuple(parameters.memory(analysis)),
        peak=peak.rows(analysis),
        peak_moment=peak.moment(analysis),
        layers=tuple(parameters.layers(analysis)),
        losses=summary.losses(analysis),
        history=tuple(summary.history(analysis)),
        causes={analysis.names.leaf(leaf.index): cause.words for leaf, cause in causes.items()},
        summary=counts,
        doubt=summary.doubt(
            analysis, counts, analysis.named(n for c in found for n in c.parameters)
        ),
        out_of_memory=facts.ending.out_of_memory,
        environment=_environment(analysis),
        program=_program(facts),
        probed=options.probe,
        record=functools.partial(first_steps.first_steps, analysis),
        way_in=options.way_in,
        unchanged=parameters.unchanged(analysis),
        kinds=_checks.kinds(),
        faulty=faulty,
        foreign_errors=facts.foreign_errors,
        onsets={n: c.onset for n, c in enumerate(claims) if c.onset is not None},
    )


def _analyse(facts: Facts) -> Analysis:
    files.distrust_edited(facts.places)
    return Analysis(facts)


def _claims(analysis: Analysis, fault: Fault) -> list[Claim]:
    checks = _checks.modules().values()
    return [claim for check in checks for claim in _run(check, analysis, fault)]


def _consolidated(
    analysis: Analysis, found: list[Claim], options: Options
) -> tuple[list[Claim], list[str]]:
    merged = claiming.consolidate(found)
    return claiming.without_ignored(merged, options.ignore, _qualified(analysis), _checks.kinds())


def _qualified(analysis: Analysis) -> dict[str, str]:
    names, leaves = analysis.names, analysis.leaves(analysis.parameters)
    return {names.leaf(leaf.index): names.qualified(leaf) for leaf in leaves}


def _lapsed(analysis: Analysis, told: Iterable[Told], found: list[Claim]) -> list[Claim]:
    """The errors that were announced, and that the later steps no longer show."""
    alarms = [each for each in found if each.is_finding and each.severity is not Severity.NOTE]

    def still_stands(claim: Claim, leaves: LeafSet) -> bool:
        return any(
            each.kind is claim.kind
            and (each.line == claim.line or not leaves or analysis.named(each.parameters) & leaves)
            for each in alarms
        )

    return [
        replace(
            claim,
            message=f"{claim.message}. That was so at step {step:,}, and did not last to the end",
            parameters=analysis.parameter_names(leaves),
            hint=None,
        )
        for claim, leaves, step in told
        if not still_stands(claim, leaves)
    ]


def _environment(analysis: Analysis) -> dict[str, str]:
    """What a bug report needs. Of the leaves, only the parameters count if there are any."""
    facts = analysis.facts.leaves
    indices = [leaf.index for leaf in analysis.leaves(analysis.parameters) or facts.all]
    found = {
        "graphscope": graphscope.__version__,
        "torch": analysis.facts.ending.torch_version,
        "Python": platform.python_version(),
        "device": ", ".join(sorted({facts.devices[i] for i in indices if i in facts.devices})),
        "dtype": ", ".join(sorted({facts.ops[i].dtype for i in indices} - {""})),
    }
    return {name: value for name, value in found.items() if value}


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
