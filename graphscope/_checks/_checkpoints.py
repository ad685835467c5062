"""What `wrong-backward` says about a recompute that does not repeat its forward pass."""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.keepers import keeper_of
from graphscope._facts.checkpoints import Departure, Difference, OtherRecompute, TensorInfo
from graphscope._facts.incidents import HiddenWrite
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._report.names import shape_text

_SAME_WORK = (
    "make the function compute the same thing in both runs: it must not depend on anything that "
    "changes between forward and backward"
)


def claims(analysis: Analysis, kind: Kind) -> Iterator[Claim]:
    is_overwritten = any(analysis.incidents(HiddenWrite))
    found = sorted(analysis.incidents(OtherRecompute), key=lambda pair: not pair[0].difference)
    for other, count in found:
        if is_overwritten and not other.error:
            continue  # the hidden write explains the different values, and has its own finding
        effect = f"backward raises {other.error}" if other.error else "the gradients are wrong"
        claim = Claim(
            kind,
            Severity.ERROR,
            "the checkpointed function gives other values when it is recomputed",
            site=other.site,
            label="run again in backward",
            fix=f"{_SAME_WORK}. If it draws random numbers, leave preserve_rng_state on",
            parameters=analysis.parameter_names(other.leaves),
            count=count,
            certain=bool(other.error),
            marks=[(other.site, "its recompute differs")],
            explains=("unreachable-parameter",),
        )
        if other.difference:
            _explain(analysis, claim, other.difference)
        elif other.error:
            claim.message = "the recompute does not match the forward pass for an unknown reason"
        claim.message += f", so {effect}"
        claim.spans.append((other.backward, "backward fails here"))
        yield claim


def _explain(analysis: Analysis, claim: Claim, difference: Difference) -> None:
    """Point at the first operation that differs, or at the line that made it differ."""
    how, name, site, was, now, holder = difference
    first = "the first operation that differs"
    if (layers := _other_layer(analysis, was, now)) is not None:
        claim.message = "the checkpointed function ran {} in forward, but {} in its recompute"
        claim.message = claim.message.format(*layers)
        claim.fix = "if a lambda reads a variable that changes later, checkpoint the module instead"
        claim.spans.append((site, first))
        return
    if how is Departure.DRAW:
        claim.message = f"`{name}` gives other values when the checkpointed function is recomputed"
        claim.spans.append((site, first))
        return
    claim.spans.append((claim.site, "checkpointed here"))
    claim.site, claim.label, claim.fix = site, first, _SAME_WORK
    if was is None or now is None:
        run = "recompute" if how is Departure.ADDED else "forward pass"
        claim.message = f"only the {run} of the checkpointed function runs `{name}` here"
    elif how is Departure.LEFT_OVER and now.source:
        value = f"`{holder.name}`" if holder else analysis.names.value(now.source)
        claim.message = f"in the recompute, `{name}` reads {value} as the forward pass left it"
        claim.fix = (
            "do not keep state in a checkpointed function: pass it in and return it, or switch a "
            "cache off while training"
        )
        claim.spans.insert(0, (now.source.site, "computed here, in the forward pass"))
        if holder and (kept := keeper_of(holder, now.source, with_graph=False).site):
            claim.spans.insert(0, (site, first))
            claim.site, claim.label = kept, "stored here"
    else:
        verb = "returns" if how is Departure.RESULT else "reads"
        claim.message = (
            f"`{name}` {verb} {_described(now, was)} in the recompute, "
            f"and {_described(was, now)} in the forward pass"
        )
        claim.spans.insert(0, (now.source.site if now.source else None, "the recompute reads this"))


def _other_layer(
    analysis: Analysis, was: TensorInfo | None, now: TensorInfo | None
) -> list[str] | None:
    """The two layers, if the operation read one layer's weight and then another layer's."""
    indices = [each.source.leaf if each and each.source else None for each in (was, now)]
    leaves = [analysis.facts.leaves.all[index] for index in indices if index is not None]
    if len(leaves) < 2 or leaves[0] is leaves[1]:
        return None
    names = analysis.names
    return [names.module(e.module) if e.module else f"`{names.leaf(e.index)}`" for e in leaves]


def _described(tensor: TensorInfo, other: TensorInfo) -> str:
    """Describe a tensor by the property in which it differs from the other tensor."""
    if tensor.shape != other.shape:
        return f"a tensor of shape {shape_text(tensor.shape)}"
    if tensor.dtype != other.dtype:
        return f"a {tensor.dtype} tensor"
    if tensor.requires_grad != other.requires_grad:
        return f"a tensor that {'requires' if tensor.requires_grad else 'does not require'} grad"
    return "a parameter" if tensor.source and tensor.source.leaf is not None else "another tensor"
