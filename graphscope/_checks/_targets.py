"""What `loss-input` says about a loss's targets."""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.chain import gradient_of
from graphscope._facts import operations
from graphscope._facts.losses import IgnoredTargets, TargetFacts, TargetRows
from graphscope._facts.probing import SkippedToken
from graphscope._report.claims import Claim
from graphscope._report.finding import Severity
from graphscope._report.kinds import Kind

_UNLABELLED_FOR = 8  # batches: a side task may have labels in only a few
_MOST = 0.3  # of the rows: so many that sum to 1 show that all were meant to
_MASKS = operations.MASKS | operations.named("setitem index_fill")
_SHARES_OUT = operations.named("scatter_add index_add")


def claims(analysis: Analysis, kind: Kind) -> Iterator[Claim]:
    facts = analysis.section(TargetFacts)
    for ignored in facts.ignored.values():
        if ignored.times and not ignored.ended:
            yield _all_ignored(analysis, kind, ignored)
    for rows in facts.rows.values():
        if rows.whole > _MOST or rows.op.name != "mul":  # a product may weigh by anything
            yield _lost_mass(analysis, kind, rows)
    for skip, count in analysis.incidents(SkippedToken):
        yield Claim(
            kind,
            Severity.WARNING,
            "the labels are shifted twice: an output that has seen the inputs up to position "
            f"{skip.position} is scored against the one at {skip.position + 2}",
            site=skip.site,
            label="scored against the token after next",
            fix="shift once: a model that shifts the labels itself takes them as a copy of its "
            "input",
            parameters=analysis.parameter_names(skip.loss.leaves),
            count=count,
            marks=[(skip.loss, "the token after next")],
        )


def _all_ignored(analysis: Analysis, kind: Kind, ignored: IgnoredTargets) -> Claim:
    op, times = ignored.op, ignored.times
    others = analysis.leaves(op.leaves & analysis.parameters)
    is_all = not any(gradient_of(analysis, leaf).peak > 0 for leaf in others)
    batches = f"all {times:,} batches" if times > 1 else "the only batch"
    return Claim(
        kind,
        Severity.ERROR
        if is_all
        else Severity.WARNING
        if times >= _UNLABELLED_FOR
        else Severity.NOTE,
        f"every label is {ignored.index} (ignore_index) in {batches}, so this loss trains nothing",
        site=op.site,
        label="no label counts here",
        fix="check how the labels are masked, and whether truncation cuts off the answer",
        parameters=analysis.parameter_names(op.leaves),
        count=times,
        marks=[(op, "every label is ignored")],
        explains=("non-finite-gradient", "zero-gradient"),
    )


def _lost_mass(analysis: Analysis, kind: Kind, rows: TargetRows) -> Claim:
    op, made, whole, empty, short = rows
    maker = made.name if made else ""
    # An empty row is padding, unless the rows were filled by sharing a mass out among bins.
    is_lost = maker not in _MASKS and (short or (empty and maker in _SHARES_OUT))
    return Claim(
        kind,
        Severity.WARNING if is_lost and whole > _MOST else Severity.NOTE,
        f"{1 - whole:.0%} of the target's rows do not sum to 1, so they are no distributions",
        site=(made and made.site) or op.site,
        label="the target is made here" if made and made.site else "given here",
        fix="make each row sum to 1; a row of zeros is right only for padding",
        spans=[(op.site, "scored against it here")] if made and made.site else [],
        parameters=analysis.parameter_names(op.leaves),
        marks=[(op, "its target is no distribution")],
    )
