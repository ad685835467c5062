"""Two runs that should train alike do not. It is the finding of `graphscope diff`.

## What it finds

The first step in which the loss, a gradient, an update or a buffer differs, and the line that
begins it: in the initial weights, the data, the random draws, the forward pass, the backward pass,
the update or a buffer. The runs' values are paired by what they hold, so their code need not be
alike. See [comparing two runs](../comparing.md).

## Why it matters

No rule can know that a residual is missing, or that a scale is wrong. A second run can.

## Broken

```python
layer, x = nn.Linear(4, 4), torch.randn(8, 4)
h = layer(x)
h = h * torch.sigmoid(1.702 * h)  # <-
h.square().mean().backward()
```

## Fixed

The reference:

```python
layer, x = nn.Linear(4, 4), torch.randn(8, 4)
F.gelu(layer(x)).square().mean().backward()
```

## When it can be wrong

A value with no counterpart may be a harmless step of something that the reference does in one
operation. The finding then gives the next lines too. Round-off is taken to be at most 1e-4 in
float32, so a run with TF32 matrix products can part from one without.
"""

from graphscope._report.finding import Kind

KIND = Kind("divergence", rank=0)
