"""A model trains in `eval()`, or is evaluated as if it were training.

## What it finds

- Training continues in `eval()` after a validation, and the model has dropout or BatchNorm.
- A validation runs in `train()` and updates BatchNorm's statistics. A pass counts as a validation
  if grad mode is off, and its output is scored but never reaches a loss that is differentiated. If
  the model has only dropout, the finding is a note.
- Dropout stays on in `eval()`. The causes are `F.dropout` without `training=`, under whichever name
  the program calls it, a `dropout_p` for `scaled_dot_product_attention`, and an `nn.Dropout` that
  is built in `forward` or kept in a plain list.
- Dropout stays off in training, because `forward` overwrote its rate during an evaluation.
- The running statistics of a frozen backbone change. This is a note.

## Why it matters

If a model trains in `eval()`, dropout is off, and BatchNorm's statistics stay fixed while the
weights change. If a model is evaluated in `train()`, held-out data enters those statistics, and
each evaluation gives a different result.

## Broken

```python
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    optimizer.zero_grad()
    model(torch.randn(16, 4)).square().mean().backward()
    optimizer.step()
    model.eval()  # <-
    with torch.no_grad():
        error = model(torch.randn(16, 4)).square().mean()
```

## Fixed

```python
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for epoch in range(2):
    model.train()
    optimizer.zero_grad()
    model(torch.randn(16, 4)).square().mean().backward()
    optimizer.step()
    model.eval()
    with torch.no_grad():
        error = model(torch.randn(16, 4)).square().mean()
```

## When it can be wrong

A final phase that deliberately trains in `eval()` is reported if it comes straight after a
validation. To avoid that, call `eval()` once more where that phase begins. The check does not
report training in `eval()` from the start, frozen norms, a momentum encoder, `update_bn` or an
explicit `training=True`. The name of a class makes no difference.

The traced block must include the validation. To find training that continues in `eval()`, it must
also include an update after the validation.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.naming import cut_site
from graphscope._facts import operations
from graphscope._facts.incidents import (
    DropoutLost,
    DroppedInEval,
    ModeFacts,
    TrainedInEval,
    UntrainedPass,
)
from graphscope._facts.models import ChecksumFacts
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity

KIND = Kind("train-eval-mode", rank=146)


def check(analysis: Analysis) -> Iterator[Claim]:
    yield from _left_in_eval(analysis)
    yield from _validated_in_train(analysis)
    yield from _dropped_in_eval(analysis)
    yield from _dropout_lost(analysis)
    yield from _drifting_statistics(analysis)


def _left_in_eval(analysis: Analysis) -> Iterator[Claim]:
    for left, count in analysis.incidents(TrainedInEval):
        # A critic in eval() passes gradients on to a generator, and is not itself being trained.
        if mask := left.leaves & analysis.leaves_in(left.module):
            yield Claim(
                KIND,
                Severity.WARNING,
                f"training goes on in `eval()` from step {left.step}, after a validation: "
                f"{analysis.names.module(left.layer)} behaves as it does for inference",
                site=left.site,
                label="no train() follows this",
                fix="call .train() after the validation, or at the start of each epoch",
                spans=[(left.op.site, "trained in eval() here")],
                parameters=analysis.parameter_names(mask),
                count=count,
                marks=[(left.op, "in eval()")],
                onset=left.step,
            )


def _validated_in_train(analysis: Analysis) -> Iterator[Claim]:
    scored = analysis.section(ModeFacts).scored
    passes = [each for each, _ in analysis.incidents(UntrainedPass) if not each.cut.losses]
    with_statistics = {each.cut for each in passes if each.keeps_statistics}
    for each in passes:
        cut, site = each.cut, cut_site(each.cut)
        if cut not in scored or each.keeps_statistics != (cut in with_statistics):
            continue
        effect = (
            "updates its running statistics with the validation data"
            if each.keeps_statistics
            else "drops values"
        )
        yield Claim(
            KIND,
            Severity.WARNING if each.keeps_statistics else Severity.NOTE,
            f"a validation runs in `train()`: {analysis.names.module(each.layer)} {effect}",
            site=site,
            label="this turns off gradients, and not training mode",
            fix="call .eval() before the validation, and .train() after it"
            + ("" if each.keeps_statistics else "; nothing, if the noise is meant"),
            spans=[(each.op.site, "runs in train() here"), (scored[cut], "scored here")],
            marks=[(each.op, "in train()")],
        )


def _dropped_in_eval(analysis: Analysis) -> Iterator[Claim]:
    for drop, count in analysis.incidents(DroppedInEval):
        if drop.by_layer:
            why = "this layer is not a submodule, so `eval()` does not reach it"
            fix = "build it in __init__, as an attribute or in an nn.ModuleList"
        elif drop.name == operations.FUSED_ATTENTION:
            why = f"`{drop.name}` applies `dropout_p` in either mode"
            fix = "pass dropout_p=(p if self.training else 0.0)"
        else:
            why, fix = f"`{drop.name}` defaults to `training=True`", "pass training=self.training"
        yield Claim(
            KIND,
            Severity.WARNING,
            f"dropout stays on while {analysis.names.module(drop.owner)} is in `eval()`: {why}",
            site=drop.site,
            label="drops values in eval() too",
            fix=fix,
            count=count,
            marks=[(drop.op or drop.site, "on in eval()")],
        )


def _dropout_lost(analysis: Analysis) -> Iterator[Claim]:
    for lost, _ in analysis.incidents(DropoutLost):
        yield Claim(
            KIND,
            Severity.WARNING,
            f"dropout stays off from step {lost.step}: an evaluation overwrote the rate of "
            f"{analysis.names.module(lost.owner)}, which was {lost.rate:g}, with 0",
            site=lost.site,
            label="its rate is now 0 in training too",
            fix="leave the attribute as it is, and pass (self.p if self.training else 0.0)",
            marks=[(lost.op, "no dropout any more")],
            onset=lost.step,
        )


def _drifting_statistics(analysis: Analysis) -> Iterator[Claim]:
    sums, trainable = analysis.section(ChecksumFacts), analysis.facts.leaves.trainable
    drifting = [
        module
        for module, last in sums.last.items()
        if last.get("running_mean") != sums.first[module].get("running_mean")
        and (around := analysis.leaves_in(module.parent))
        and not around & trainable
    ]
    if drifting and analysis.facts.clock.updates:
        more = f" and {len(drifting) - 1:,} more" * (len(drifting) > 1)
        yield Claim(
            KIND,
            Severity.NOTE,
            f"the running statistics of {analysis.names.module(drifting[0])}{more} change, in a "
            "part of the model that is frozen",
            site=drifting[0].called,
            label="runs in train() here",
            fix="nothing, if they are meant to adapt; else call .eval() on it after each .train()",
        )
