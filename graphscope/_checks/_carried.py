"""The advice for a graph that is carried into a later step, whichever error torch raises for it."""

from __future__ import annotations

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.keepers import Keeper
from graphscope._facts.flow import Op


def carried_advice(analysis: Analysis, carried: Op, keeper: Keeper | None) -> str:
    """Detaching a value that is computed only once would stop its layers from training."""
    name = f"`{keeper.holder.name}`" if keeper else "it"
    if not analysis.is_remade(carried):
        return (
            f"compute {name} again in each step, or detach it if the layers that computed it "
            "should not train through it"
        )
    if keeper and keeper.accumulates:
        return f"empty {name} after each backward, or detach what should stay in it"
    return f"detach {name} between two steps, or reset it if a step should not start from it"
