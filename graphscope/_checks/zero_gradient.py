"""A parameter is connected to the loss, but its gradient is exactly zero.

## What it finds

This check reports parameters whose gradient is exactly zero, either in the whole trace or from some
step on. graphscope then measures the gradient at every operation, and the finding points at the
operation that turns it into zeros. Typical causes are `round` or `sign`, a dead ReLU, a clamp that
every element hits, a mask of zeros, a softmax over one element, and a value that cancels against
itself.

The check also reports weights that start at zero and keep one another at zero, a sampler such as
`torch.normal(mean, std)` on the path to the loss, and outputs of a last layer that lie between the
slices that the loss uses.

A zero gradient that is about to change is not reported. For example, LoRA's A has a zero gradient
until B has moved. The finding is only a note for a bias that cancels, an idle expert, a hinge that
is satisfied, and a branch that is multiplied by 0. It is also a note for an input that is built as
zeros and for an unused part of a `cat`, if they affect only a small part of a model that otherwise
learns.

## Why it matters

`.grad` is not `None`, so every check for a missing gradient passes, but the weights do not learn.

## Broken

```python
model = nn.Linear(4, 4)
codes = model(torch.randn(16, 4)).round()  # <-
(codes - 0.3).square().mean().backward()
```

## Fixed

```python
model = nn.Linear(4, 4)
codes = model(torch.randn(16, 4))
codes = codes + (codes.round() - codes).detach()
(codes - 0.3).square().mean().backward()
```

## When it can be wrong

A ReLU can be inactive on the few batches that were traced, and active on others. The finding is
therefore only a note if the ReLU had fewer than 16 elements.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from graphscope._analysis import chain
from graphscope._analysis.analysis import Analysis
from graphscope._analysis.chain import (
    ZeroGradOrigin,
    feeds_sibling,
    is_in_loss,
    left_its_range,
    profiles,
    started_at_zero,
    zero_grad_origins,
)
from graphscope._analysis.missing_grads import is_estimator
from graphscope._analysis.naming import definition
from graphscope._checks import _wording
from graphscope._facts import operations
from graphscope._facts.chain import GradientFacts, ProfileFacts
from graphscope._facts.flow import CutKind, LeafSet, Module, Op, union
from graphscope._facts.losses import ColumnFacts
from graphscope._facts.non_finite import NonFiniteFacts
from graphscope._facts.places import Site
from graphscope._report.claims import Claim, Harmless, excuse
from graphscope._report.finding import Kind, Severity

KIND = Kind("zero-gradient", rank=110, severs=True, follows=("non-finite-gradient", "hidden-write"))

_ENOUGH = 16  # elements
_ROUND_OFF = 1e-4  # of the largest gradient
_FREEZE = "check the mask or the limit; to hold a parameter fixed, freeze it"
_CHECK_INPUT = "find out why its input is in that range"
_FLAT = operations.named("round floor ceil trunc sign sgn floor_divide")
_NORMALISES = operations.NORMALISES_ROWS | operations.named("group_norm instance_norm batch_norm")
_HINGES = operations.named("""
    margin_ranking_loss triplet_margin_loss multi_margin_loss multilabel_margin_loss
    hinge_embedding_loss cosine_embedding_loss
""")
# These names only select the wording. The zero gradient itself has been measured.
_WORDS = (
    (_FLAT, "is flat", "pass the gradient straight through: x + (f(x) - x).detach()"),
    (
        _NORMALISES,
        "returns a constant here",
        "check its dim and its input's range: over a single element the result never changes",
    ),
    (operations.SATURATES, "is saturated for every element", _CHECK_INPUT),
    (operations.BOUNDS, "clamps every element to its bound", _CHECK_INPUT),
    (
        operations.RECTIFIES,
        "is inactive for every element",
        f"{_CHECK_INPUT}, or use an activation whose gradient is not zero there",
    ),
    (_HINGES, "is satisfied by every sample", "nothing, or pick harder samples"),
    (
        operations.ATTENDS,
        "has no key to choose: its mask hides them all, or all but one",
        "check whether the mask is inverted: here True or 1 means attend, and 0 means padding",
    ),
    (
        operations.MASKS,
        "masks every element",
        "check the mask or the factor, because it zeroes every element",
    ),
)


def check(analysis: Analysis) -> Iterator[Claim]:
    yield from _unscored_columns(analysis)
    facts, idle = analysis.facts, chain.not_learning(analysis)
    zero = all_zero = (idle.always_zero | idle.now_zero) & ~facts.flow.got_empty
    if empty := (idle.always_zero | idle.now_zero) & facts.flow.got_empty:
        yield excuse(KIND, analysis.parameter_names(empty), "it was given an empty batch")
    for claim, mask in (*_samplers(analysis, zero), *_made_afterwards(analysis, zero)):
        zero &= ~mask
        yield claim

    stuck, non_finite = 0, analysis.section(NonFiniteFacts)
    nan = non_finite.kept or non_finite.left or non_finite.discarded
    for origin in list(zero_grad_origins(analysis, zero, profiles(analysis))):
        zero &= ~origin.leaves
        # Zero-initialised parameters in the other operand (LoRA's B) make this gradient zero.
        zero_initialised = started_at_zero(analysis) & origin.beside
        if any(
            chain.movement_of(analysis, leaf).still.healthy_updates < 2
            for leaf in analysis.leaves(zero_initialised & ~all_zero)
        ):
            # Those parameters get a gradient, so this one stops being zero when they move.
            names = analysis.parameter_names(origin.leaves)
            yield excuse(
                KIND, names, "it is multiplied by a weight that starts at zero", origin.op.site
            )
            continue
        if origin.operand is None and nan and nan.leaves & origin.beside:
            continue  # its input is the zero whose derivative is the NaN
        # One product may also have both of its factors among the leaves that get only zeros.
        factors = chain.matrices(analysis, started_at_zero(analysis) & origin.leaves)
        is_product = origin.operand is None and factors.bit_count() > 1
        if is_product or chain.matrices(analysis, zero_initialised & all_zero):
            stuck |= origin.leaves
        else:
            yield _at_origin(analysis, origin, all_zero)
    faint = _only_round_off(analysis) & ~all_zero
    for origin in zero_grad_origins(analysis, faint, analysis.section(ProfileFacts).first):
        if origin.operand and origin.op.name in _NORMALISES and not _is_gated(analysis, origin):
            yield _at_origin(analysis, origin, all_zero | faint)
    if stuck:
        yield _stuck(analysis, stuck)
    if zero:
        yield _unexplained(analysis, zero, all_zero)


def _only_round_off(analysis: Analysis) -> LeafSet:
    """The leaves whose gradient began as exactly zero, and has been only round-off error since.

    For a gradient that cancels, some kernels return zeros and others return round-off error.
    """
    gradients = {
        leaf: chain.gradient_of(analysis, leaf)
        for leaf in analysis.leaves(analysis.expected_to_train)
    }
    limit = _ROUND_OFF * max((each.peak for each in gradients.values()), default=0)
    faint = (leaf for leaf, each in gradients.items() if 0 < each.peak < limit)
    return union(leaf.bit for leaf in faint if gradients[leaf].first == 0)


def _is_gated(analysis: Analysis, origin: ZeroGradOrigin) -> bool:
    """Whether a norm's gain that starts at zero blocks the gradient, as in a residual branch."""
    beside = [leaf for leaf in analysis.leaves(origin.beside) if leaf.bit & analysis.parameters]
    return all(leaf.bit & started_at_zero(analysis) for leaf in beside) and bool(beside)


def _claim(
    analysis: Analysis, mask: LeafSet, alarming: object, message: str, site: Site | None, fix: str
) -> Claim:
    leaves = analysis.leaves(mask)
    streak = chain.gradient_of(analysis, leaves[0]).missing_grad
    since = chain.since(analysis, mask) if streak.healthy_updates else None
    return Claim(
        KIND,
        Severity.WARNING if alarming else Severity.NOTE,
        message + f", since step {since}" * bool(since),
        site=site,
        label="the gradient becomes zero here",
        fix=fix,
        parameters=analysis.parameter_names(mask),
        count=streak.length or max(leaf.backwards for leaf in leaves),
        onset=since,
        cause="the gradient becomes zero",
    )


def _matters(analysis: Analysis, mask: LeafSet, all_zero: LeafSet) -> bool:
    """Whether a weight matrix, a whole layer or everything is affected. A bias may just cancel."""
    layers = (part for part in chain.whole_modules(analysis, mask) if isinstance(part, Module))
    return bool(chain.matrices(analysis, mask) or any(layers) or not _learning(analysis, all_zero))


def _learning(analysis: Analysis, all_zero: LeafSet) -> LeafSet:
    return analysis.reached & analysis.expected_to_train & ~all_zero


def _at_origin(analysis: Analysis, origin: ZeroGradOrigin, all_zero: LeafSet) -> Claim:
    op, mask, profile, operand, cancels, is_part = origin
    name, actor = op.name, analysis.names.actor(op)
    state, fix = next(
        ((state, fix) for names, state, fix in _WORDS if name in names),
        ("has a derivative of zero here", "check what it is given: its result ignores this input"),
    )
    if hook := operand is None and analysis.facts.grads.hooks.get(analysis.leaves(mask)[0].index):
        message = "this hook sets the whole gradient to zero"
        return _claim(analysis, mask, _matters(analysis, mask, all_zero), message, hook, _FREEZE)
    if is_part:
        who = chain.who(analysis, mask)[0]
        message = f"{who} fills part of a concatenated tensor, and no gradient reaches that part"
        claim = _claim(
            analysis, mask, True, message, op.site, "check which part of the tensor this selects"
        )
        claim.spans = [(operand.site if operand else None, "that part")]
        claim.harmless, claim.cause = Harmless.IF_FEW, "its part of a tensor is not picked"
        return claim
    if cancels:
        state, fix = "cancels a value against itself", "check that it has more than one element"
    elif operand is None and name not in _FLAT | operations.GATES:
        state, fix = (
            "gives a result that does not depend on this weight",
            "check its input: it may be all zeros",
        )
    far = left_its_range(profile, operand) if operand and name in operations.GATES else None
    alarming = name in _FLAT or (
        _matters(analysis, mask, all_zero)
        and not _looks_meant(analysis, origin, all_zero, bool(far))
    )
    claim = _claim(
        analysis,
        mask,
        alarming,
        f"{actor} {state}, so it passes back a gradient of zero",
        op.site,
        fix,
    )
    if operand and name in operations.GATES and (ends := profile.ranges.get(operand.id)):
        claim.label += f": its input lies between {ends[0]:.3g} and {ends[1]:.3g}"
    if far:
        claim.spans.append((far.site, "the value leaves its usual range here"))
    if op.module and not op.module.classes:
        claim.spans.append((definition(op.module)[0], "defined here"))
    if operand is None and (zeros := _zeros_given_to(analysis, op)):
        claim.spans.append((zeros.site, "its input is made of zeros here"))
        claim.harmless = Harmless.IF_FEW
    claim.marks, claim.cause = [(op, "passes only zeros")], f"{name} passes only zeros"
    return claim


def _zeros_given_to(analysis: Analysis, layer: Op) -> Op | None:
    """The `torch.zeros` that is this layer's input, as a decoder's first queries may be."""
    for graph in analysis.graphs:
        alike = (
            op for op in graph.by_id.values() if (op.site, op.module) == (layer.site, layer.module)
        )
        for given in graph.inputs(next(alike, layer))[:1]:
            made = graph.origins(given, operations.SELECTS)
            if all(each.name in ("zeros", "zeros_like", "new_zeros") for each in made):
                return made[0]
    return None


def _looks_meant(
    analysis: Analysis, origin: ZeroGradOrigin, all_zero: LeafSet, is_far_out: bool
) -> bool:
    op, mask, profile, operand, *_ = origin
    name, first = op.name, analysis.leaves(mask)[0]
    learnt = chain.gradient_of(analysis, first).missing_grad.healthy_updates
    if name in _HINGES:
        return True
    if analysis.section(GradientFacts).last_loss == 0 and (learnt or name in operations.GATES):
        return True  # there is nothing left to learn
    if name in operations.BOUNDS and learnt and not is_far_out and is_in_loss(profile, op):
        return True  # a trust region, as PPO's clip is
    if name in operations.GATES:
        return first.backwards * math.prod(op.shape or ()) < _ENOUGH and not is_far_out
    if operand is None and chain.matrices(analysis, analysis.leaves_in(op.module) & ~all_zero):
        return True  # one of a layer's inputs is zero, as a recurrent layer's first state is
    trunk_learns = operand and operand.leaves & analysis.reached & ~all_zero
    is_weighting = op.id in profile.times_zero and (trunk_learns or not op.shape)
    is_routing = name in operations.MASKS and chain.is_idle_member(analysis, mask, all_zero)
    return bool(is_weighting and _learning(analysis, all_zero)) or (
        is_routing and not feeds_sibling(analysis, origin)
    )


def _samplers(analysis: Analysis, zero: LeafSet) -> Iterator[tuple[Claim, LeafSet]]:
    for cut in analysis.cuts:
        mask = cut.bypassed & analysis.expected_to_train
        if cut.kind is CutKind.SAMPLER and mask and (mask & zero or not is_estimator(cut)):
            message = f"{_wording.act(cut)}, so a loss on its sample does not train its inputs"
            claim = _claim(analysis, mask, True, message, cut.site, _wording.advice(cut))
            claim.count, claim.marks = cut.count, [(cut, "passes only zeros")]
            yield claim, mask


def _made_afterwards(analysis: Analysis, zero: LeafSet) -> Iterator[tuple[Claim, LeafSet]]:
    """Find gradients that are nonzero after backward, but are zero when the update reads them."""
    grads = analysis.facts.grads
    by_line: defaultdict[Site | None, LeafSet] = defaultdict(int)
    for leaf in analysis.leaves(zero):
        gradient = chain.gradient_of(analysis, leaf)
        if gradient.zeroed_later:
            clips = (site for site, clip in grads.clips.items() if clip.leaves & leaf.bit)
            by_line[gradient.changed_at or next(clips, None)] |= leaf.bit
    for site, mask in by_line.items():
        message = "a gradient arrives, and is all zeros by the time of the update"
        matters = _matters(analysis, mask, zero)
        yield _claim(analysis, mask, matters, message, site or grads.last_backward, _FREEZE), mask


def _stuck(analysis: Analysis, mask: LeafSet) -> Claim:
    first = analysis.leaves(chain.matrices(analysis, mask & started_at_zero(analysis)) or mask)[0]
    claim = _claim(
        analysis,
        mask,
        first.steps > 1,
        "these weights are all zero, so each one makes the gradient of the others zero",
        first.zeroed_at or definition(first)[0],
        "give at least one factor random starting values",
    )
    if claim.severity is Severity.WARNING:
        claim.severity = Severity.ERROR  # no data can ever change that
    claim.label, claim.cause = "starts at zero", "all its factors start at zero"
    return claim


def _unexplained(analysis: Analysis, mask: LeafSet, all_zero: LeafSet) -> Claim:
    """Report zeros with no known origin.

    A branch that starts at zero looks the same until its last weight has moved.
    """
    others = analysis.leaves(_learning(analysis, all_zero))
    may_open = analysis.facts.has_untraced_ops or started_at_zero(analysis)
    settled = not (others and may_open) or any(
        chain.movement_of(analysis, leaf).still.healthy_updates > chain.MANY for leaf in others
    )
    claim = _claim(
        analysis,
        mask,
        settled
        and _matters(analysis, mask, all_zero)
        and not chain.is_idle_member(analysis, mask, all_zero),
        f"the gradient of {chain.who(analysis, mask)[0]} is all zeros for an unknown reason",
        analysis.facts.grads.last_backward,
        "trace a few more steps, with eager=True if the model is compiled",
    )
    claim.label, claim.cause = "differentiated from here", "the cause is not known"
    return claim


def _unscored_columns(analysis: Analysis) -> Iterator[Claim]:
    """Find unused output columns between two slices. Those at the end are only padding."""
    taken = analysis.section(ColumnFacts).taken
    uses = defaultdict(list)
    for graph in analysis.graphs if taken else ():
        for op in graph.tail:
            if op.name == "linear" and (op.site, op.module) in taken:
                uses[op.site, op.module].append((op, [u for u in graph.users(op) if u.leaves]))
    for key, turns in uses.items():
        (layer, picks), scored = turns[0], set[int]().union(*taken[key])
        idle = [at for at in range((layer.shape or (0,))[-1]) if at not in scored]
        if not (idle and scored) or any(u.name != "getitem" for _, users in turns for u in users):
            continue
        is_gap = len(picks) > 1 and any(min(scored) < at < max(scored) for at in idle)
        yield Claim(
            KIND,
            Severity.WARNING if is_gap else Severity.NOTE,
            f"no term of the loss takes {len(idle):,} of the {len(idle) + len(scored):,} outputs "
            f"of {analysis.names.actor(layer)}, from column {idle[0]}, so their gradient is zero",
            site=picks[0].site,
            label="its columns are selected here",
            fix="check that the slices cover every column that is not padding",
            spans=[*((each.site, "and here") for each in picks[1:]), (layer.site, "made here")],
            marks=[(layer, "some outputs are never scored")],
        )
