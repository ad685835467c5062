"""The table of parameters."""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.mismatch import mismatches
from graphscope._analysis.naming import cut_phrase, cut_site
from graphscope._analysis.starvation import Unreached, blames, cover, unreachable
from graphscope._facts.flow import Cut
from graphscope._facts.training import Leaf
from graphscope._report.claims import locate
from graphscope._report.rows import FROZEN, ParameterRow


def rows(analysis: Analysis) -> Iterator[ParameterRow]:
    facts = analysis.facts
    unreached = analysis.parameters & ~analysis.reached
    reasons: dict[int, str] = {}
    by_cuts = cover({cut: cut.in_loss for cut in facts.flow.cuts.values()}, unreached)
    explanations = [
        *((each.idle, "not the tensor that the model uses") for each in mismatches(analysis)),
        *((blame.mask, _behind(blame.cut)) for blame in (*blames(analysis), *by_cuts)),
        *((each.mask, _FATES[each.fate]) for each in unreachable(analysis)),
    ]
    for mask, reason in reversed(explanations):
        reasons |= {leaf.index: reason for leaf in analysis.leaves(mask)}
    for leaf in analysis.leaves(analysis.parameters):
        name, shape = analysis.names.leaf(leaf.index), tuple(leaf.shape)
        if leaf.bit & analysis.reached:
            steps = leaf.steps if facts.clock.updates else leaf.backwards
            yield ParameterRow(name, shape, max(steps, 1), leaf.norm, None)
        elif not leaf.bit & (facts.leaves.trainable | facts.leaves.trainable_now):
            yield ParameterRow(name, shape, 0, None, FROZEN)
        else:
            yield ParameterRow(
                name, shape, 0, None, reasons.get(leaf.index) or _other(analysis, leaf)
            )


_FATES = {
    Unreached.NEVER_CALLED: "never called",
    Unreached.DROPPED: "its result never reaches the loss",
    Unreached.UNSEEN: "no path from the loss",
    Unreached.IDLE: "idle: not called, though its siblings were",
}


def _behind(cut: Cut) -> str:
    site = cut_site(cut)
    return f"cut off by {cut_phrase(cut)}" + (f" at {locate(site.place)}" if site else "")


def _other(analysis: Analysis, leaf: Leaf) -> str:
    facts = analysis.facts
    if not facts.clock.backwards:
        return "no backward ran"
    if facts.clock.failed_backwards and not facts.clock.full_backwards:
        return "the backward failed"
    if (
        leaf.bit & facts.paths.had_any_path & ~facts.paths.had_path
        and not facts.clock.full_backwards
    ):
        return "not among the inputs that the backward asked about"
    used = leaf.bit & (facts.flow.used | facts.flow.used_in_forward)
    return _FATES[Unreached.UNSEEN if used or facts.blind else Unreached.NEVER_CALLED]
