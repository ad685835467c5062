"""Why each parameter that does not train is in its state, for the diagnosis table."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphscope._analysis import chain, states
from graphscope._analysis.analysis import Analysis, once
from graphscope._analysis.mismatch import mismatches
from graphscope._analysis.missing_grads import Blame, blames, cover
from graphscope._analysis.naming import cut_name, cut_phrase, cut_site, definition
from graphscope._analysis.unreached import Unreached, unreachable
from graphscope._facts.flow import CutKind, LeafSet
from graphscope._facts.history import ParameterState
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf
from graphscope._report.claims import Claim, locate
from graphscope._report.finding import Location

_FATES = {
    Unreached.NEVER_CALLED: "never called",
    Unreached.BYPASSED: "its module is never called",
    Unreached.DROPPED: "its result never reaches the loss",
    Unreached.UNSEEN: "no path from the loss",
    Unreached.ESTIMATOR: "passed over by a straight-through estimator",
    Unreached.IDLE: "idle: not called, though its siblings were",
}
_NOT_THE_TENSOR = "not the tensor that the model uses"


class Cause(NamedTuple):
    """A few words on why a parameter is in its state, and the line of that."""

    words: str
    location: Location | None = None


class _NoPath(NamedTuple):
    """Why no gradient comes. `reason` is the longer form, which has the place in it."""

    reason: str
    words: str
    site: Site | None = None


def causes(analysis: Analysis, claims: Sequence[Claim]) -> dict[Leaf, Cause]:
    """`claims` has the likeliest cause first. Those that are no findings are among them."""
    by_name: dict[str, Claim] = {}
    for claim in reversed(claims):
        by_name |= dict.fromkeys(claim.parameters, claim)
    return {
        leaf: _cause(analysis, leaf, status.state, by_name.get(analysis.names.leaf(leaf.index)))
        for leaf, status in states.statuses(analysis).items()
        if status.state is not ParameterState.TRAINING
    }


def _cause(analysis: Analysis, leaf: Leaf, state: ParameterState, claim: Claim | None) -> Cause:
    if state is ParameterState.FROZEN:
        return Cause("requires_grad=False", _location(leaf.frozen_at))
    if leaf.bit & analysis.facts.leaves.retired and not claim:
        return Cause("the model has another tensor in its place")
    no_path = _no_paths(analysis).get(leaf) if state is ParameterState.NO_GRADIENT else None
    if claim:
        words = claim.cause or (no_path.words if no_path else f"see {claim.kind.name}")
        return Cause(words, _location(claim.site))
    if no_path:
        return Cause(no_path.words, _location(no_path.site))
    if state is ParameterState.NOT_OPTIMIZED and not chain.course_of(analysis, leaf).turns:
        holder = analysis.holder(leaf)
        if holder is None:
            return Cause("no optimizer holds it", _location(definition(leaf.module or leaf)[0]))
        return Cause("its optimizer did not step", _location(holder.created))
    if states.is_skipped_now_and_then(analysis, leaf):
        return Cause("it trained in other steps")
    if state is ParameterState.NO_GRADIENT and not leaf.bit & analysis.reached:
        return Cause(reason(analysis, leaf))
    return Cause("the cause is not known")


def _location(site: Site | None) -> Location | None:
    return locate(site.own) if site else None


@once
def _no_paths(analysis: Analysis) -> dict[Leaf, _NoPath]:
    found: dict[Leaf, _NoPath] = {}
    for mask, no_path in reversed(list(_explanations(analysis))):
        found |= dict.fromkeys(analysis.leaves(mask), no_path)
    return found


def _explanations(analysis: Analysis) -> Iterator[tuple[LeafSet, _NoPath]]:
    """The better explanation comes first."""
    for mismatch in mismatches(analysis):
        yield mismatch.idle, _NoPath(_NOT_THE_TENSOR, _NOT_THE_TENSOR, mismatch.site)
    cuts = analysis.cuts
    always = cover({cut: cut.in_loss for cut in cuts}, analysis.parameters & ~analysis.reached)
    for blame in (*blames(analysis), *always, *_recent_cuts(analysis)):
        site = cut_site(blame.cut)
        text = f"cut off by {cut_phrase(blame.cut)}" + (f" at {locate(site.place)}" if site else "")
        yield blame.leaves, _NoPath(text, cut_name(blame.cut), site)
    for each in unreachable(analysis):
        yield each.leaves, _NoPath(_FATES[each.fate], _FATES[each.fate])


def _recent_cuts(analysis: Analysis) -> Iterator[Blame]:
    """For parameters that have had a gradient, the cuts in a loss since the last one."""
    lapsed = analysis.leaves(states.having(analysis, ParameterState.NO_GRADIENT) & analysis.reached)
    by_time: defaultdict[int, LeafSet] = defaultdict(int)
    for leaf in lapsed:
        by_time[chain.course_of(analysis, leaf).idle.last_healthy] |= leaf.bit
    cuts = [cut for cut in analysis.cuts if cut.kind is not CutKind.FROZEN]
    for time, mask in by_time.items():
        yield from cover({c: c.in_loss & ~c.bypassed for c in cuts if c.last_loss > time}, mask)


def reason(analysis: Analysis, leaf: Leaf) -> str:
    """Why a trainable parameter got no gradient in the whole trace."""
    facts = analysis.facts
    if no_path := _no_paths(analysis).get(leaf):
        return no_path.reason
    if not facts.clock.backwards:
        return "no backward ran"
    if facts.clock.failed_backwards and not facts.clock.full_backwards:
        return "the backward failed"
    is_left_out = leaf.bit & facts.paths.had_any_path & ~facts.paths.had_path
    if is_left_out and not facts.clock.full_backwards:
        return "not among the inputs that the backward asked about"
    used = leaf.bit & (facts.flow.used | facts.flow.used_in_forward)
    return _FATES[Unreached.UNSEEN if used or facts.has_untraced_ops else Unreached.NEVER_CALLED]
