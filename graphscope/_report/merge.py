"""One report from those of several ranks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from graphscope._facts.history import ParameterState
from graphscope._report.finding import Finding, Severity
from graphscope._report.graph import Graph, Mark
from graphscope._report.names import ranks_text
from graphscope._report.report import ParameterRow, Report


def merge(reports: Sequence[Report], disagreements: Iterable[Finding]) -> Report:
    """List equal findings once, saying which ranks have them if not all do."""
    seen: dict[object, tuple[Finding, str | None, list[int]]] = {}
    for position, report in enumerate(reports):
        for number, finding in enumerate(report.findings):
            first, edit, ranks = seen.get(_key(finding), (finding, report.edits.get(number), []))
            names = tuple(dict.fromkeys(first.parameters + finding.parameters))
            ranks.append(report.rank.rank if report.rank else position)
            seen[_key(finding)] = replace(first, parameters=names), edit, ranks
    entries: list[tuple[object, Finding, str | None]] = [(None, f, None) for f in disagreements]
    for key, (finding, edit, ranks) in seen.items():
        if len(ranks) < len(reports):
            finding = replace(finding, message=f"{finding.message} ({ranks_text(ranks)} only)")
        entries.append((key, finding, edit))
    entries.sort(key=lambda entry: (list(Severity).index(entry[1].severity), entry[0] is None))

    drawn = max(reports, key=lambda report: len(report.alarms))
    fullest = max(reports, key=lambda r: (r.out_of_memory, sum(row.bytes for row in r.peak)))
    numbers = {key: number for number, (key, _, _) in enumerate(entries)}

    def draw() -> Graph:
        def renumbered(mark: Mark) -> Mark:
            return Mark(numbers[_key(drawn.findings[mark.finding])], mark.text)

        nodes = (replace(n, marks=tuple(map(renumbered, n.marks))) for n in drawn.graph.nodes)
        return replace(drawn.graph, nodes=tuple(nodes))

    rows: dict[str, ParameterRow] = {}
    for row in (row for report in reports for row in report.parameters):
        rows[row.name] = max(rows.get(row.name, row), row, key=_progress)
    return replace(
        drawn,
        findings=tuple(finding for _, finding, _ in entries),
        parameters=tuple(rows.values()),
        gaps=tuple(dict.fromkeys([*(g for r in reports for g in r.gaps), *_absent(reports)])),
        draw=draw,
        edits={number: edit for number, (_, _, edit) in enumerate(entries) if edit},
        rank=None,
        summary=max((report.counts for report in reports), key=lambda counts: counts.nonzero),
        causes={k: v for report in reports for k, v in report.causes.items()},
        onsets={
            numbers[_key(finding)]: report.onsets[number]
            for report in reports
            for number, finding in enumerate(report.findings)
            if number in report.onsets
        },
        doubt=next((report.doubt for report in reports if report.doubt), ""),
        foreign_errors={k: v for report in reports for k, v in report.foreign_errors.items()},
        faulty=any(report.faulty for report in reports),
        out_of_memory=any(report.out_of_memory for report in reports),
        memory=max(reports, key=lambda report: report.out_of_memory).memory,
        peak=fullest.peak,
        peak_moment=fullest.peak_moment,
    )


def _progress(row: ParameterRow) -> tuple[bool, int]:
    """A parameter that only some ranks use is trained by those."""
    return row.state is ParameterState.TRAINING, row.steps


def _key(finding: Finding) -> object:
    return finding.kind, finding.severity, finding.message, str(finding.location)


def _absent(reports: Sequence[Report]) -> list[str]:
    ranks = [report.rank for report in reports if report.rank]
    size = max((each.size for each in ranks), default=0)
    given = len({each.rank for each in ranks})
    return [f"Only {given} of the job's {size} ranks' reports were given."] if given < size else []
