"""`graphscope show`: saved reports, merged if there are several."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from graphscope._api.diagnosis import read_report
from graphscope._checks import rank_mismatch
from graphscope._cli.misuse import MisuseError
from graphscope._cli.outputs import deliver, output_paths
from graphscope._report.merge import merge
from graphscope._report.report import Report


def main(options: Namespace) -> int:
    try:
        reports = [read_report(path) for path in options.reports]
    except (ValueError, OSError) as error:
        raise MisuseError(str(error)) from None
    if len(reports) > 1 and (reason := _why_not_one_job(options.reports, reports)):
        raise MisuseError(
            f"{reason}. show merges the ranks of one job: show other runs one at a time."
        )
    report = merged(reports)
    return deliver(report, output_paths(options, options.reports, report), options)


def _why_not_one_job(paths: Sequence[str], reports: Sequence[Report]) -> str | None:
    path_of_rank: dict[int, str] = {}
    sizes = set()
    for path, report in zip(paths, reports, strict=True):
        if report.rank is None:
            return f"{path} is the report of a whole run, not of one rank"
        if other := path_of_rank.get(report.rank.rank):
            return f"{other} and {path} are both of rank {report.rank.rank}"
        path_of_rank[report.rank.rank] = path
        sizes.add(report.rank.size)
    if len(sizes) > 1:
        return f"these reports are of jobs with {' and '.join(map(str, sorted(sizes)))} ranks"
    return None


def merged(reports: Sequence[Report]) -> Report:
    return merge(reports, rank_mismatch.compare(reports)) if len(reports) > 1 else reports[0]
