"""The user's name for a loss."""

from __future__ import annotations

import math
from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._facts.flow import Op
from graphscope._facts.graph import walk
from graphscope._source import lookup


def loss_name(analysis: Analysis, root: Op) -> str:
    """The variable that holds a backward's root, or else what a scaler or a division was given."""
    return next(filter(None, map(_variable, _rescalings(analysis, root))), "loss")


def _rescalings(analysis: Analysis, root: Op) -> Iterator[Op]:
    def scaled(op: Op) -> list[Op]:
        live = [each for each in map(analysis.ops.get, op.parents) if each and each.leaves]
        return live if len(live) == 1 and math.prod(live[0].shape or ()) == 1 else []

    return walk([root], scaled)


def _variable(op: Op) -> str | None:
    """A criterion's last operation is named where the criterion was called."""
    if op.site is None or op.site.via.startswith("GradScaler."):
        return None
    names = (lookup.result_name(site.own) for site in reversed([*op.sites]))
    return next((name for name in names if name and ", " not in name), None)
