"""The table of what was alive at the peak."""

from __future__ import annotations

from collections import defaultdict

from graphscope._analysis.analysis import Analysis
from graphscope._facts.memory import Allocation, PeakFacts
from graphscope._report.claims import locate
from graphscope._report.report import PeakMoment, PeakRow


def rows(analysis: Analysis) -> tuple[PeakRow, ...]:
    """Largest first."""
    alike: defaultdict[object, list[Allocation]] = defaultdict(list)
    for each in analysis.section(PeakFacts).alive:
        alike[each.category, each.site and each.site.place, each.shape].append(each)
    return tuple(sorted(map(_row, alike.values()), key=lambda row: -row.bytes))


def _row(alike: list[Allocation]) -> PeakRow:
    category, site, shape, _, name = alike[0]
    return PeakRow(
        category.value,
        locate(site.place) if site else None,
        tuple(shape),
        sum(each.size for each in alike),
        len(alike),
        f"`{name}`" if name and not site else "",
    )


def moment(analysis: Analysis) -> PeakMoment | None:
    peak = analysis.section(PeakFacts)
    if not peak.device:
        return None
    location = locate(peak.site.place) if peak.site else None
    return PeakMoment(
        peak.device,
        peak.step,
        peak.phase.value,
        location,
        peak.allocated,
        peak.failed,
        peak.requested,
    )
