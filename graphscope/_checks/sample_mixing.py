"""One sample's output depends on another sample's input. This check needs `probe=True`.

## What it finds

The finding points at the operation that mixes the samples of a batch. It may be an `LSTM`, a
`MultiheadAttention` or a transformer layer whose `batch_first` does not match its input. Other
causes are a `view` or `reshape` where a `permute` is needed, and a softmax, a `normalize` or a mean
over the batch dimension.

graphscope sends a gradient back from one element of the output, and sees in which rows it arrives.
See [probing](../probing.md).

The check does not report BatchNorm. Nor does it report mixing that the code asks for explicitly,
such as a product of samples with samples in a contrastive loss, or indexing in a graph network.

## Why it matters

All the shapes match and every parameter gets a gradient, so nothing fails. But the model learns
little, and its answer for a sample changes with the size and the order of the batch.

## Broken

```python
embed, head = nn.Embedding(50, 8), nn.Linear(8, 2)
lstm = nn.LSTM(8, 8)
ids, labels = torch.randint(50, (12, 5)), torch.randint(2, (12,))
states, _ = lstm(embed(ids))  # <-
F.cross_entropy(head(states[:, -1]), labels).backward()
```

## Fixed

```python
embed, head = nn.Embedding(50, 8), nn.Linear(8, 2)
lstm = nn.LSTM(8, 8, batch_first=True)
ids, labels = torch.randint(50, (12, 5)), torch.randint(2, (12,))
states, _ = lstm(embed(ids))
F.cross_entropy(head(states[:, -1]), labels).backward()
```

## When it can be wrong

The rows may be the members of one set, graph or sequence, each with a label of its own. The finding
is only a note if their number changes from step to step, or if the operation standardises them as a
BatchNorm does. The name of a module makes no difference, so mark a set of a fixed size with
`# graphscope: ignore[sample-mixing]`.

A model with an output for each position and a missing `batch_first` runs exactly as a correct
sequence-first model does. It is found only if a `DataLoader` or shifted targets show which
dimension is the batch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.naming import definition, lineage
from graphscope._checks._wording import built_layer
from graphscope._facts import operations
from graphscope._facts.probing import BatchSizes, Mixing
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity

KIND = Kind("sample-mixing", rank=132, symptom_of=("loss-input",))
PROBED = True

_DECIDES = (
    ". That is fine if the rows are one set, graph or sequence, and a fault if they are a batch"
)


def check(analysis: Analysis) -> Iterator[Claim]:
    found = sorted((each for each, _ in analysis.incidents(Mixing)), key=lambda each: each.op.id)
    rated = [(each, severity) for each in found if (severity := _severity(analysis, each))]
    alarms = [pair for pair in rated if pair[1] is not Severity.NOTE]
    for mixing, severity in (alarms or rated)[:1]:  # the others may be consequences of the first
        yield _claim(analysis, mixing, severity)


def _severity(analysis: Analysis, mixing: Mixing) -> Severity | None:
    name = mixing.name
    if name in operations.JOINS or mixing.is_pairwise:
        return None
    if name in operations.REGROUPS:
        # It is correct to split rows that were made by flattening a batch of sequences.
        is_merged = math.prod(mixing.operand[:2]) == mixing.samples and 1 not in mixing.operand[:2]
        has_samples = mixing.samples in mixing.operand[: max(2, len(mixing.operand) - 1)]
        return Severity.WARNING if has_samples and not is_merged else None
    if name in operations.SEQUENCE_LAYERS:
        is_batched = len(mixing.operand) == 3 and min(mixing.operand[:2]) > 1
        return Severity.WARNING if mixing.is_batch or is_batched else Severity.NOTE
    if name not in operations.NORMALISES_ROWS and _is_in_loss(analysis, mixing):
        return None
    if mixing.keeps_statistics or name not in operations.NORMALISES_ROWS | operations.POOLS:
        return Severity.NOTE
    has_one_axis = sum(size > 1 for size in mixing.operand) == 1
    is_written_out = _is_in_loss(analysis, mixing) and mixing.loss.name not in operations.LOSSES
    if mixing.standardises or is_written_out or _may_be_set(analysis, mixing):
        return Severity.NOTE
    return Severity.NOTE if has_one_axis and not mixing.is_batch else Severity.WARNING


def _is_in_loss(analysis: Analysis, mixing: Mixing) -> bool:
    """Whether the loss does the mixing, as a correlation or an advantage does on purpose."""
    op = mixing.op
    if mixing.precedes_layer:
        return False
    is_in_model = any(map(analysis.leaves_in, lineage(op.module)))
    return not is_in_model or op.module is mixing.loss.module


def _may_be_set(analysis: Analysis, mixing: Mixing) -> bool:
    if mixing.is_batch:
        return False
    if mixing.is_context and mixing.name in operations.POOLS:
        return True  # as a neural process pools the points that it is given
    sizes = analysis.section(BatchSizes).at[mixing.site]
    return len(set(sizes)) > 2 or len(set(sizes)) == len(sizes) == 2  # a last batch may be short


def _claim(analysis: Analysis, mixing: Mixing, severity: Severity) -> Claim:
    name, op, shape = mixing.name, mixing.op, list(mixing.operand)
    layer = built_layer(op) if name not in operations.REGROUPS else None
    actor = analysis.names.module(layer) if layer else f"`{name}`"
    samples = f"the {mixing.samples} samples"
    if name in operations.SEQUENCE_LAYERS:
        how = f"treats {samples} as the time steps of one sequence"
        fix = _sequence_fix(mixing)
    elif name in operations.REGROUPS:
        how = f"moves elements of {samples} in {shape} into each other's rows"
        fix = f"move the dimensions with permute or transpose: {name} keeps the elements' order"
    elif name in operations.NORMALISES_ROWS | operations.REDUCES:
        how = f"runs across {samples} in {shape}"
        fix = "give it a dim that lies within one sample, such as dim=-1"
    else:
        how, fix = f"mixes {samples}", "check which dimension of its input holds the samples"
    message = f"one sample's output depends on other samples' inputs: {actor} {how}"
    spans = [(site, "and so does this") for site in mixing.others]
    if layer:
        spans.append((definition(layer)[0], "built here"))
    return Claim(
        KIND,
        severity,
        message + (_DECIDES if severity is Severity.NOTE else ""),
        site=mixing.site,
        label="samples mix here",
        fix=fix,
        spans=spans,
        marks=[(op, "samples mix here")],
    )


def _sequence_fix(mixing: Mixing) -> str:
    if len(mixing.operand) < 3:
        return "add a time dimension, because it reads a 2-D input as a single sequence"
    if mixing.batch_first:
        return "it has batch_first=True, so give it [batch, time, features], or drop that argument"
    layer = built_layer(mixing.op)
    is_stack = layer and layer.class_name in ("TransformerEncoder", "TransformerDecoder")
    built = f"its {layer.class_name}Layer" if layer and is_stack else "it"
    return f"build {built} with batch_first=True, or give it [time, batch, features]"
