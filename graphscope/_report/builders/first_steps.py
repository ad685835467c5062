"""The records of the first steps, from what `values=True` kept."""

from __future__ import annotations

import functools
from dataclasses import replace

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.naming import definition
from graphscope._facts import values
from graphscope._facts.flow import Module
from graphscope._facts.places import Site
from graphscope._facts.values import ParamGroup, StepValues, ValueFacts, WeightValues
from graphscope._report.builders.graph import publish_graph
from graphscope._report.claims import locate
from graphscope._report.finding import Location
from graphscope._report.first_steps import (
    Access,
    Change,
    Draw,
    Group,
    ModuleRecord,
    RunRecord,
    StepRecord,
)


def first_steps(analysis: Analysis) -> tuple[StepRecord, ...]:
    facts, builder = analysis.section(ValueFacts), _Builder(analysis)
    records = [builder.step(step, number) for number, step in enumerate(facts.steps, 1)]
    if rest := facts.unfinished:
        # After the last update comes a step that did not end, an evaluation, or only a log entry.
        is_step = bool(rest.losses or not records)
        if is_step or any(not op.is_data for op in rest.graph.by_id.values()):
            records.append(replace(builder.step(rest, len(records) + 1), is_rest=not is_step))
    return (replace(records[0], run=builder.run(facts)), *records[1:]) if records else ()


class _Builder:
    """Gives what was recorded the user's names, and its lines their text."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._names = analysis.names
        self._locate = functools.cache(locate)

    def run(self, facts: ValueFacts) -> RunRecord:
        ending = self._analysis.facts.ending
        failure = f"ended with {ending.error}" if ending.error else ""
        return RunRecord(
            facts.process,
            {
                self._names.path(module): ModuleRecord(self._built(module, facts), settings)
                for module, settings in facts.modules.items()
                if module.called or module.parent
            },
            self._where(facts.compiled_at),
            was_stopped=ending.cut_short,
            failure="was interrupted" if ending.interrupted else failure,
        )

    def _built(self, module: Module, facts: ValueFacts) -> Location | None:
        """The line that names the module's class, even if that is in an installed library."""
        site = facts.built.get(module) or definition(module)[0]
        return self._locate(site.place) if site else None

    def step(self, step: StepValues, number: int) -> StepRecord:
        names, losses = self._names, [loss.value for loss in step.losses]
        graph = replace(step.graph.copy(), step=number)
        measured = step.graph.values
        checkpoints = {
            op.module: measured[n].checkpoint for n, op in graph.by_id.items() if n in measured
        }
        return StepRecord(
            publish_graph(self._analysis, graph, sketches=True),
            sum(filter(None, losses)) + 0.0 if losses and None not in losses else None,
            tuple(map(self._group, step.groups)),
            {
                names.leaf(leaf): self._change(change)
                for leaf, change in step.weights.items()
                if change.is_update or not self._analysis.facts.leaves.retired >> leaf & 1
            },
            {
                names.member(module, name): Change(
                    held.value, location=self._where(checkpoints.get(module) or module.called)
                )
                for (module, name), held in step.buffers.items()
                if held.value
            },
            tuple(Draw(time, name, self._where(site)) for time, name, site in step.draws),
            tuple(dict.fromkeys(self._locate(loss.backward.own) for loss in step.losses)),
            {
                names.leaf(leaf): tuple(map(self._access, edits))
                for leaf, edits in step.edits.items()
                if edits
            },
            tuple(self._locate(site.own) for site in step.skips),
        )

    def _change(self, change: WeightValues) -> Change:
        before, after = (
            (each.value for each in change.weighted) if change.weighted else (None, None)
        )
        return Change(
            change.after.value,
            change.group,
            before=change.before.value,
            weighted=(before, after) if before and after else None,
            is_update=change.is_update,
            time=change.time,
            writes=tuple(map(self._access, change.writes)),
        )

    def _access(self, access: values.Access) -> Access:
        site, name, measured = access
        return Access(self._locate(site.own), name, measured.value, measured.settings or {})

    def _group(self, group: ParamGroup) -> Group:
        optimizer, settings, stepped, scheduled = group
        return Group(
            optimizer.class_name,
            settings,
            self._where(optimizer.created),
            self._locate(stepped.own),
            self._where(scheduled),
        )

    def _where(self, site: Site | None) -> Location | None:
        return self._locate(site.own) if site else None
