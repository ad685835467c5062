"""A model that predicts the next token can see that token. This check needs `probe=True`.

## What it finds

If the targets are the inputs shifted by some positions, the finding points at the operation through
which an output depends on a later input. Typical causes are attention whose causal mask is missing,
transposed or off by one, a convolution that is padded on both sides, a bidirectional RNN, and a
norm or a mean over time.

graphscope detects the shift from the values, so it does not matter whether the dataset, the loop or
the model does the shifting. It tests only the positions that the loss scores, so a prefix language
model may attend to its whole prefix. See [probing](../probing.md).

## Why it matters

The loss falls quickly, in validation too, because the model copies the answer from its input.
During generation there is nothing to copy, so the model produces noise.

## Broken

```python
embed, head = nn.Embedding(50, 8), nn.Linear(8, 50)
text = torch.randint(50, (4, 13))
x = embed(text[:, :-1])
x = F.scaled_dot_product_attention(x, x, x)  # <-
F.cross_entropy(head(x).transpose(1, 2), text[:, 1:]).backward()
```

## Fixed

```python
embed, head = nn.Embedding(50, 8), nn.Linear(8, 50)
text = torch.randint(50, (4, 13))
x = embed(text[:, :-1])
x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
F.cross_entropy(head(x).transpose(1, 2), text[:, 1:]).backward()
```

## When it can be wrong

An autoencoder's decoder is meant to get a summary of the whole sequence, so a leak through an
encoder's summary is only a note. A leak at only some positions, as in a prefix that the loss
scores, is a note too.

The check tests two positions of one sequence. It cannot see a leak through a frozen part, a
BatchNorm or a discrete choice, because no gradient of the probe flows through those.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.naming import definition
from graphscope._checks._wording import built_layer
from graphscope._facts import operations
from graphscope._facts.probing import FutureLeak
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity

KIND = Kind("future-leak", rank=136, symptom_of=("sample-mixing",))
PROBED = True


def check(analysis: Analysis) -> Iterator[Claim]:
    for leak, count in analysis.incidents(FutureLeak):
        layer = built_layer(leak.op)
        actor = analysis.names.module(layer) if layer else f"`{leak.name}`"
        message = (
            f"the targets are the inputs shifted, and {actor} lets an output see its own target: "
            f"the output at position {leak.position} depends on the input at {leak.furthest}"
        )
        if leak.encoded:
            message += ". That is fine if an encoder is meant to summarise the whole sequence"
        elif not leak.everywhere:
            message += ". Only some positions do this, which is fine if they are in a prefix"
        yield Claim(
            KIND,
            Severity.WARNING if leak.everywhere and not leak.encoded else Severity.NOTE,
            message,
            site=leak.site,
            label="this reads later positions",
            fix=_fix(leak),
            spans=[
                *((site, "a mask is made here") for site in leak.masks),
                (leak.masked_at, "masked here"),
                (definition(layer)[0] if layer else None, "built here"),
            ],
            count=count,
            marks=[(leak.op, "this reads later positions")],
        )


def _fix(leak: FutureLeak) -> str:
    name = leak.name
    if name in operations.RECURRENT:
        return "build it with bidirectional=False; if it is one-way already, check its batch_first"
    if name.startswith("conv") or name == "pad":
        return "pad on the left only, by (kernel_size - 1) * dilation"
    if name in operations.REGROUPS:
        return f"move the dimensions with permute or transpose: {name} keeps the elements' order"
    if name == "softmax":
        return "mask the scores before the softmax, and take it over the keys, which is dim=-1"
    if name not in operations.ATTENDS | operations.PRODUCTS:
        return "let each position use only itself and those before it"
    if leak.furthest == leak.position + 1:
        return "check whether the mask is off by one: position t may attend to 0..t only"
    return "give it a causal mask, so that position t attends to 0..t only"
