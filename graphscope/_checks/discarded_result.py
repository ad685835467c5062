"""A value is computed, or a layer is built, and then it is thrown away.

## What it finds

- An operation is called as if it worked in place, and its result is not assigned. Examples are
  `scores.masked_fill(...)`, `weight.data.clamp(...)`, `x.to(...)`, `F.relu(x)` and
  `self.dropout(x)`.
- A call's result is assigned to a variable that nothing reads, and the call's input goes on to the
  loss instead. For example, the code computes `out = self.pool(x)` and then continues with `x`.
  This includes a mask that is applied after its input has been used.
- A loop computes a loss in every iteration, but backward is called on only some of those losses,
  for example because `backward()` comes after the loop.
- A layer is built and then lost, because the constructor assigns the same attribute again, keeps
  the layer only in a local variable, or passes it to another constructor that never reads the
  argument.

If a discarded result leaves a layer's parameters with no gradient, it is reported as an
`unreachable-parameter` instead.

The check does not report a loop that picks its best or worst loss, a dry run, or a call that is
made for its hook or its statistics. Nor does it report an unread result of a call whose other
result is used, a variable whose name starts with `_`, or a head that is replaced or removed from a
finished model. The finding is only a note for a `.to(...)` that had nothing to change, and for an
unread value that could not have replaced its input.

## Why it matters

Every parameter gets a gradient, and the loss may well fall. But the mask, activation or layer that
you see in the source is not part of the model that is trained.

## Broken

```python
query, mask = nn.Linear(4, 4), torch.ones(6, 6).triu(1).bool()
x = torch.randn(6, 4)
scores = query(x) @ x.T
scores.masked_fill(mask, -torch.inf)  # <-
(scores.softmax(-1) @ x).square().mean().backward()
```

## Fixed

```python
query, mask = nn.Linear(4, 4), torch.ones(6, 6).triu(1).bool()
x = torch.randn(6, 4)
scores = query(x) @ x.T
scores = scores.masked_fill(mask, -torch.inf)
(scores.softmax(-1) @ x).square().mean().backward()
```

## When it can be wrong

A leftover line that does no harm is reported too, and you can simply delete it. The check needs the
source code. It sees a lost layer only if the layer has parameters and is built inside the traced
block. It follows a result that is assigned to a variable only if the result requires grad.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.dropped import Dropped, dropped_calls
from graphscope._facts import operations
from graphscope._facts.losses import TurnFacts
from graphscope._facts.models import BareCall, LayerFacts
from graphscope._facts.places import Site
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._source import construction, liveness
from graphscope._source.construction import DiscardReason, LostLayer

KIND = Kind("discarded-result", rank=55)
_KEEPS_ORDER = operations.REGROUPS | operations.named("expand repeat squeeze")
_CHANGES_SHAPE = _KEEPS_ORDER | operations.named("permute pad interpolate cat")
# As statements, these synchronise a device, validate an argument, or change no value.
_HARMLESS_ALONE = operations.KEEPS_STATISTICS | operations.named("""
    cpu clone contiguous pin_memory data getitem matmul mm bmm linear conv1d conv2d conv3d
    linalg_cholesky cholesky linalg_inv rand_like randn_like coalesce
""")


def check(analysis: Analysis) -> Iterator[Claim]:
    told = set()
    for call, _ in analysis.incidents(BareCall):
        if claim := _bare(analysis, call):
            told.add(call.site)
            yield claim
    yield from (_dropped(analysis, d) for d in dropped_calls(analysis) if d.end.site not in told)
    yield from _lost_turns(analysis)
    yield from _lost_layers(analysis)


def _bare(analysis: Analysis, call: BareCall) -> Claim | None:
    """An operation that is written as if it worked in place, and whose operand is used later."""
    reads_so = (
        call.has_twin or call.name in operations.CONVERTS | _CHANGES_SHAPE or _is_functional(call)
    )
    if call.site is None or not reads_so:
        return None
    subject = liveness.left_unchanged(call.site.place, calls_layer=bool(call.site.torch_frame))
    if subject is None or (call.op and call.op.leaves & analysis.missing_grad):
        return None
    fix = f"assign the result to `{subject}`"
    if call.has_twin:
        fix += f", or use `{call.name}_`, which works in place"
    message = f"the result of `{call.name}` is thrown away, and `{subject}` stays as it was"
    is_idle = not call.changed or (call.same_shape and call.name in _KEEPS_ORDER)
    if is_idle:
        message = f"the result of `{call.name}` is thrown away, though here it changes nothing"
    return Claim(
        KIND,
        Severity.NOTE if is_idle else Severity.WARNING,
        message,
        site=call.site,
        label="this does not work in place",
        fix=fix,
        marks=[(call.op, "thrown away")],
    )


def _is_functional(call: BareCall) -> bool:
    """Whether the result could replace the operand, as for `F.dropout(x)` or `x.softmax(-1)`."""
    return call.same_shape and call.name not in _HARMLESS_ALONE


def _dropped(analysis: Analysis, case: Dropped) -> Claim:
    names, name = analysis.names, case.fate.name
    called = construction.built_name(case.site.place) or case.end.name
    who = names.module(case.layer) if case.layer else f"`{called}`"
    given = names.value(case.given, "its input")
    given = "its input" if given == f"`{name}`" else given
    what = f"goes to `{name}`, which nothing reads" if name else "is thrown away"
    is_fault = _input_is_used_instead(case)
    return Claim(
        KIND,
        Severity.WARNING if is_fault else Severity.NOTE,
        f"the result of {who} {what}, and {given} is used in its place",
        site=case.site,
        label="this result is lost",
        fix="use the result in the lines that follow, or delete the call",
        spans=[(_taken_at(case), "this uses the input instead of the result")],
        marks=[(case.end, "never read")],
        inferred=case.inferred,
    )


def _taken_at(case: Dropped) -> Site | None:
    """Where the input is used instead, in the same function that discarded the result."""
    here = case.site.place.file, case.site.place.function
    return next((s for s in case.taker.sites if (s.place.file, s.place.function) == here), None)


def _input_is_used_instead(case: Dropped) -> bool:
    """Whether the input is used where the result should be. If not, the line is a leftover."""
    squashes = operations.GIVES_PROBABILITIES | operations.GIVES_LOG_PROBABILITIES
    is_left_over = case.is_last and case.end.name in squashes  # the loss takes the logits
    if is_left_over or case.end.name in _HARMLESS_ALONE:
        return False
    if case.layer or (case.end.shape and not case.fate.name):
        return True
    return case.end.shape == case.given.shape and not case.site.caller


def _lost_turns(analysis: Analysis) -> Iterator[Claim]:
    facts = analysis.facts
    # A single step that is unlike the others may hold a dry run.
    usual = min(2, facts.clock.updates)
    found = [
        each
        for each in analysis.section(TurnFacts).lost.values()
        if each.steps >= usual and not (each.takes_smallest or each.takes_largest)
    ]
    for each in found:
        # One loss may take several lines, and the last of them has its name.
        if any(each.first.id in other.first.parents for other in found):
            continue
        loss = analysis.names.value(each.first, "this loss")
        yield Claim(
            KIND,
            Severity.WARNING,
            f"a loop computes {loss} {each.turns:,} times for one update, and backward is called "
            f"on only {each.turns - each.lost:,} of them, so the other iterations train nothing",
            site=each.first.site,
            label="computed in every iteration",
            fix="call backward in each iteration, or sum the losses; if the others are only "
            "logged, run them under torch.no_grad()",
            spans=[(facts.grads.last_backward, "differentiated here")],
            parameters=analysis.parameter_names(each.first.leaves),
            marks=[(each.first, "never differentiated")],
        )


def _lost_layers(analysis: Analysis) -> Iterator[Claim]:
    layers = analysis.section(LayerFacts)
    classes = list(dict.fromkeys(c for module in layers.ran.values() for c in module.classes))
    if not analysis.facts.clock.backwards:
        return
    for site, layer in layers.built.items():
        if layer.called or layer.parent:
            continue
        lost = construction.lost_layer(site.place, classes)
        if not lost and (replaced := layers.replaced.get(layer)):
            lost = construction.replaced_at_once(site.place, replaced.place)
        if lost:
            yield from _lost(site, layer.class_name, lost)


def _lost(built: Site, layer: str, lost: LostLayer) -> Iterator[Claim]:
    other = Site(lost.where, None, built.caller) if lost.where else None
    site, label, spans, is_fault = built, "built here", [], True
    fix = "keep it in an attribute and call it, or delete it"
    if lost.how is DiscardReason.IGNORED:
        taker = lost.where.function.partition(".")[0] if lost.where else ""
        message = f"this {layer} is lost: {taker} never reads its argument `{lost.name}`"
        fix, spans = f"keep `{lost.name}` in an attribute and call it", [(other, "never read")]
    elif other:
        slot = f"`{lost.name}`" if lost.name else "one attribute"
        message = f"{slot} is assigned again, and the first {layer} is lost"
        site, label, spans = other, "assigned again here", [(built, "built here, and never used")]
        fix = "give each layer a name of its own, or delete the first"
        is_fault = lost.how is DiscardReason.OVERWRITTEN
    elif built.place.function.endswith(("__init__", "forward")):
        kept = f"only in `{lost.name}`, which nothing reads" if lost.name else "nowhere"
        message = f"this {layer} is lost: it is kept {kept}"
        is_fault = not built.caller
    else:
        return
    severity = Severity.WARNING if is_fault else Severity.NOTE
    yield Claim(KIND, severity, message, site=site, label=label, fix=fix, spans=[*spans])
