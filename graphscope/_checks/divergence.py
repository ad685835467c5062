"""Two runs that should give the same results do not. It is the finding of `graphscope diff`.

## What it finds

The finding gives the first result in which two runs differ, which may be a layer's input or output,
a loss, a gradient, an update or a buffer. It names the line that causes the difference. If a
setting differs, it quotes the value from each run. Values are paired by their contents, so the two
runs do not need to have similar code. See [comparing two runs](../comparing.md).

## Why it matters

No check of a single run can know that a residual connection is missing, or that a scale is wrong. A
comparison with a correct run shows it.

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

A value that matches nothing in the reference may be a harmless step of something that the reference
does in one operation. The finding then gives the next lines too. A model that amplifies round-off
strongly in a single operation can diverge from a harmless rewrite. The command rules that out by
running the reference again with perturbed weights. From Python, pass a larger `rtol`.
"""

from graphscope._report.finding import Kind

KIND = Kind("divergence", rank=0)
