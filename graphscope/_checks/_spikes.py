"""Steps in which the loss or the gradient norm jumped, while everything stayed finite."""

from __future__ import annotations

import math
from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._facts.history import Step
from graphscope._facts.non_finite import NonFiniteFacts, Outlier
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._report.names import ranges

_LISTED = 12  # runs of steps. `t.history` has them all.


def claims(analysis: Analysis, kind: Kind) -> Iterator[Claim]:
    spikes = _finite_spikes(analysis.facts.history.steps())
    if not spikes:
        return
    first, loss = spikes[0], next(iter(spikes[0].losses), None)
    claim = Claim(
        kind,
        Severity.NOTE,
        f"{_when([step.number for step in spikes])}: {_jump(first)}"
        + f" in step {first.number:,}" * (len(spikes) > 1),
        site=loss.root.site if loss else analysis.facts.grads.last_backward,
        label="this loss",
        fix="look at the batch of that step. If spikes are common, a lower learning rate may help",
        onset=first.number,
    )
    outliers = analysis.section(NonFiniteFacts).outliers
    if outlier := next((each for each in outliers if each.step == first.number), None):
        _blame_input(analysis, claim, outlier)
    yield claim


def _finite_spikes(steps: list[Step]) -> list[Step]:
    """The spikes, except those that lead straight to a NaN, which that NaN's finding reports."""
    spikes: list[Step] = []
    since = 0  # the position among `spikes` of the run that is under way
    for step in steps:
        if not math.isfinite((step.loss or 0) + (step.grad_norm or 0)):
            return spikes[:since]
        if step.is_spike:
            spikes.append(step)
        elif spikes and (step.grad_norm or 0) < (spikes[-1].grad_norm or math.inf):
            since = len(spikes)
    return spikes


def _when(steps: list[int]) -> str:
    if len(steps) == 1:
        return f"a spike at step {steps[0]:,}"
    runs = [f"{a}-{b}" if b > a else str(a) for a, b in ranges(steps)]
    more = f" and {len(runs) - _LISTED:,} more times" * (len(runs) > _LISTED)
    return f"spikes at steps {', '.join(runs[:_LISTED])}{more}"


def _jump(step: Step) -> str:
    if step.usual_norm is None:
        return f"the loss jumped from {step.usual_loss:.3g} to {step.loss:.3g}"
    norm = "the gradient norm" + " before clipping" * step.is_clipped
    return f"{norm} jumped from {step.usual_norm:.3g} to {step.grad_norm:.3g}"


def _blame_input(analysis: Analysis, claim: Claim, outlier: Outlier) -> None:
    source, (low, high) = outlier.source, outlier.usual
    variable = source and analysis.facts.flow.variables.get(source.id)
    name = f"`{variable}`" if variable else analysis.names.value(source, "an input")
    element = f" at {list(outlier.index)}" if outlier.index else ""
    claim.message += (
        f". In that step, {name} held {outlier.worst:.4g}{element}. "
        f"Until then it had been between {low:.2g} and {high:.2g}"
    )
    claim.site, claim.label = (
        (source and source.site) or outlier.user.site,
        "this value is far outside its usual range",
    )
    if outlier.user.site != claim.site:
        claim.spans.append((outlier.user.site, "used here"))
    if source is None or source.is_data:
        claim.fix = "find that element in the data, and clean or scale it"
