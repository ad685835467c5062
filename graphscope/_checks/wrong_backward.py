"""A backward is not the derivative of its forward.

## What it finds

This check reports a checkpointed function that computes something else when it is recomputed, for
example because a lambda reads a loop's variable, dropout is drawn again, or the function keeps
state on its module. The finding names the first operation that differs, and what that operation
read. It is reported whether torch raises `CheckpointError` or the gradients are silently wrong.
graphscope compares the operations of every recompute, and a sample of its values, with those of the
forward pass.

With `probe=True`, the check also reports a custom `backward` that ignores the incoming gradient, is
off by a sign or a factor, returns its gradients in the wrong order, or has a wrong formula.

A copy of the Function runs in float64 on the arguments of its first call, and its backward is
compared with finite differences of its forward. See [probing](../probing.md).

Deliberate surrogate gradients are not reported. These include the backward of a forward that is the
identity or that rounds, and a straight-through estimator. They also include a backward that differs
only where the forward is flat, or that is scaled by an argument which the forward does not use.

## Why it matters

torch checks only the number and the shapes of the gradients that a backward returns. If their
values are wrong, every layer before the Function still trains, but in the wrong direction.

## Broken

```python
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad_output):
        (x,) = ctx.saved_tensors
        return 3 * x**2  # <-

Cube.apply(nn.Linear(4, 4)(torch.randn(8, 4))).mean().backward()
```

## Fixed

```python
class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad_output):
        (x,) = ctx.saved_tensors
        return grad_output * 3 * x**2

Cube.apply(nn.Linear(4, 4)(torch.randn(8, 4))).mean().backward()
```

## When it can be wrong

graphscope cannot tell a surrogate gradient for a smooth forward from a wrong one. The finding is
only a note if the forward iterates as a solver does, or if the backward clips or filters the
incoming gradient. It is also a note if a loss function ignores an incoming gradient that was always
1. The name of the class makes no difference, so mark any other surrogate with
`# graphscope: ignore[wrong-backward]`.

An error of less than 5% is not reported.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.keepers import keeper_of
from graphscope._facts.checkpoints import Departure, Difference, OtherRecompute, TensorInfo
from graphscope._facts.incidents import HiddenWrite
from graphscope._facts.places import Site
from graphscope._facts.probing import Forward, Slope, TestedFunction, WeightedLoss
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._report.names import shape_text
from graphscope._source import lookup

KIND = Kind("wrong-backward", rank=85)
PROBED = True

_TOLERANCE = 0.05
_SAME_WORK = (
    "make the function compute the same thing in both runs: it must not depend on anything that "
    "changes between forward and backward"
)


def check(analysis: Analysis) -> Iterator[Claim]:
    yield from _recomputes(analysis)
    weighted = {each.site.place for each, _ in analysis.incidents(WeightedLoss) if each.site}
    for tested, _ in analysis.incidents(TestedFunction):
        for slope in tested.slopes:
            if severity := _severity(tested, slope, is_weighted=tested.backward in weighted):
                yield _claim(analysis, tested, slope, severity)


def _severity(tested: TestedFunction, slope: Slope, *, is_weighted: bool) -> Severity | None:
    forward = tested.forward
    if slope.ignores_upstream:
        is_harmless = Forward.SCALAR in forward and not is_weighted
        if not is_harmless:
            return Severity.WARNING
        if slope.error_for_ones < _TOLERANCE:
            return Severity.NOTE
    if slope.error < _TOLERANCE or slope.error_where_sloped < _TOLERANCE:
        return None
    if forward & (Forward.IDENTITY | Forward.DISCRETE) or slope.passes_upstream:
        return None
    factor = abs(slope.factor or 0)
    if any(abs(factor - abs(n)) < _TOLERANCE * factor for n in tested.numbers):
        return None
    is_filter = not slope.is_linear and not slope.ignores_upstream
    if is_filter or Forward.ITERATES in forward:
        return Severity.NOTE
    return Severity.WARNING


def _claim(analysis: Analysis, tested: TestedFunction, slope: Slope, severity: Severity) -> Claim:
    subject = f"`{tested.name}.backward`"
    fix = "derive it again, and confirm it with torch.autograd.gradcheck in float64"
    doubt = ". That is fine if it is meant as a surrogate"
    if slope.ignores_upstream:
        message = f"{subject} ignores the incoming gradient: for `{slope.argument}` it returns the "
        message += "same whatever it is given"
        fix = "multiply the result by the incoming gradient, as the chain rule does"
        doubt = ". That is fine for as long as this loss is never weighted, averaged or scaled"
    elif slope.factor is not None:
        message = f"{subject} returns {slope.factor:.3g} times the gradient of `{slope.argument}`"
    else:
        message = (
            f"{subject} disagrees with its forward: the gradient of `{slope.argument}` is "
            f"{slope.error:.0%} off from finite differences"
        )
    returns = lookup.last_return(tested.backward) or tested.backward
    return Claim(
        KIND,
        severity,
        message + (doubt if severity is Severity.NOTE else ""),
        site=Site(returns, None, tested.site.caller if tested.site else None),
        label="this is not the derivative of forward",
        fix=fix,
        spans=[(tested.site, "applied here")],
        parameters=analysis.parameter_names(tested.op.leaves),
        marks=[(tested.site, "its backward is wrong")],
    )


# A checkpointed function whose recompute does not repeat its forward pass.


def _recomputes(analysis: Analysis) -> Iterator[Claim]:
    is_overwritten = any(analysis.incidents(HiddenWrite))
    found = sorted(analysis.incidents(OtherRecompute), key=lambda pair: not pair[0].difference)
    for other, count in found:
        if is_overwritten and not other.error:
            continue  # the hidden write explains the different values, and has its own finding
        effect = f"backward raises {other.error}" if other.error else "the gradients are wrong"
        claim = Claim(
            KIND,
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
        claim.message = (
            f"the checkpointed function ran {layers[0]} in forward, "
            f"but {layers[1]} in its recompute"
        )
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
    return [analysis.names.part(leaf.module or leaf) for leaf in leaves]


def _described(tensor: TensorInfo, other: TensorInfo) -> str:
    """Describe a tensor by the property in which it differs from the other tensor."""
    if tensor.shape != other.shape:
        return f"a tensor of shape {shape_text(tensor.shape)}"
    if tensor.dtype != other.dtype:
        return f"a {tensor.dtype} tensor"
    if tensor.requires_grad != other.requires_grad:
        return f"a tensor that {'requires' if tensor.requires_grad else 'does not require'} grad"
    return "a parameter" if tensor.source and tensor.source.leaf is not None else "another tensor"
