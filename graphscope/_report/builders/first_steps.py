"""The records of the first steps, from what `values=True` kept."""

from __future__ import annotations

from dataclasses import replace

from graphscope._analysis.analysis import Analysis
from graphscope._facts.places import Site
from graphscope._facts.values import ParamGroup, StepValues, ValueFacts
from graphscope._report.builders.graph import publish_graph
from graphscope._report.claims import locate
from graphscope._report.finding import Location
from graphscope._report.first_steps import Change, Draw, Group, StepRecord


def first_steps(analysis: Analysis) -> tuple[StepRecord, ...]:
    facts = analysis.section(ValueFacts)
    steps, rest = facts.steps[:], facts.unfinished
    # After the last update comes either a step that did not end, or only a log entry.
    if rest and (rest.losses or not steps or analysis.facts.ending.error):
        steps.append(rest)
    return tuple(_record(analysis, step, number) for number, step in enumerate(steps, 1))


def _record(analysis: Analysis, step: StepValues, number: int) -> StepRecord:
    names, losses = analysis.names, [loss.value for loss in step.losses]
    graph = publish_graph(analysis, replace(step.graph.copy(), step=number), sketches=True)
    values = step.graph.values
    checkpoints = {
        op.module: values[n].checkpoint for n, op in step.graph.by_id.items() if n in values
    }
    return StepRecord(
        graph,
        sum(filter(None, losses)) + 0.0 if losses and None not in losses else None,
        tuple(map(_group, step.groups)),
        {
            names.leaf(leaf): Change(change.value, group if group >= 0 else None)
            for leaf, (group, change) in step.updates.items()
            if change.value
        },
        {
            names.member(module, name): Change(
                held.value, None, _where(checkpoints.get(module) or module.called)
            )
            for (module, name), held in step.buffers.items()
            if held.value
        },
        tuple(Draw(op.id, op.name, _where(op.site)) for op in step.draws),
    )


def _group(group: ParamGroup) -> Group:
    optimizer, settings, stepped, scheduled = group
    built = _where(optimizer.created)
    return Group(optimizer.class_name, settings, built, locate(stepped.own), _where(scheduled))


def _where(site: Site | None) -> Location | None:
    return locate(site.own) if site else None
