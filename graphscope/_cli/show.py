"""`graphscope show`: saved reports, merged if there are several."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from graphscope._api.diagnosis import read_report
from graphscope._checks import rank_mismatch
from graphscope._cli.misuse import MisuseError
from graphscope._cli.outputs import deliver, output_paths
from graphscope._report.merge import merge
from graphscope._report.names import printable
from graphscope._report.report import Report


def main(options: Namespace) -> int:
    try:
        reports = [read_report(path) for path in options.reports]
    except (ValueError, OSError) as error:
        raise MisuseError(printable(str(error))) from None
    report = merged(reports)
    return deliver(report, output_paths(options, options.reports, report), options)


def merged(reports: Sequence[Report]) -> Report:
    return merge(reports, rank_mismatch.compare(reports)) if len(reports) > 1 else reports[0]
