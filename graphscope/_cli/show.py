"""`graphscope show`: saved reports, merged if there are several."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

import graphscope
from graphscope._api.diagnosis import Loaded
from graphscope._checks import rank_mismatch
from graphscope._cli.misuse import MisuseError
from graphscope._cli.outputs import deliver, output_paths
from graphscope._render.wording import printable
from graphscope._report.merge import merge

if TYPE_CHECKING:
    pass


def main(options: Namespace) -> int:
    outputs = output_paths(options)
    try:
        reports = [graphscope.load(path)._report for path in options.reports]
    except (ValueError, OSError) as error:
        raise MisuseError(printable(str(error))) from None
    merged = merge(reports, rank_mismatch.compare(reports)) if len(reports) > 1 else reports[0]
    return deliver(Loaded(merged), outputs, options)
