"""A saved tensor changed in a way that torch does not notice, so the gradient is wrong.

## What it finds

This check reports a write to a saved tensor, between an operation and its backward, that torch's
version check misses. The write may go through `.data` or through a numpy array that shares the
memory. It may also come from a fused optimizer, or from a custom Function that overwrites what it
saved. Under checkpointing and `save_on_cpu`, the version check is off altogether. A write that does
not change the saved elements is not reported.

## Why it matters

Backward uses the new values as if they were the old ones. torch raises no error, but the result is
not the gradient of the loss.

## Broken

```python
model = nn.Linear(4, 4)
noise = model(torch.randn(16, 4)).tanh()
noise.data.mul_(0.1)  # <-
noise.square().sum().backward()
```

## Fixed

```python
model = nn.Linear(4, 4)
noise = model(torch.randn(16, 4)).tanh()
noise = noise * 0.1
noise.square().sum().backward()
```

## When it can be wrong

Some methods change weights between forward and backward on purpose, and are reported too. A write
through numpy calls nothing that can be traced, so graphscope finds it by comparing memory, and the
finding points at the operation that saved the tensor. That comparison works only on the CPU, and
has [a cap](../limits.md#caps).
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._checks._wording import subject
from graphscope._facts.incidents import Bypass, HiddenWrite
from graphscope._facts.places import Site
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._report.hints import FixHint, Mistake

KIND = Kind("hidden-write", rank=80, symptom_of=("inplace-conflict",))
_ROUTES = {
    Bypass.DATA: (
        "through `.data`",
        "make a new tensor instead of writing through .data, or run the forward again afterwards",
    ),
    Bypass.OUTSIDE: (
        "through a numpy array that shares its memory",
        "give torch its own copy: torch.tensor(array), or array.copy()",
    ),
    Bypass.OPTIMIZER: (
        "by an optimizer that bypasses torch's version check",
        "run this backward before the step, or compute its loss again after the step",
    ),
    Bypass.FUNCTION: (
        "inside a custom Function",
        "compute the result out of place, so that the input stays as backward expects it",
    ),
    Bypass.HOOKS: (
        "where checkpointing or offloading has switched torch's check off",
        "make a new tensor instead of writing in place",
    ),
}


def check(analysis: Analysis) -> Iterator[Claim]:
    for write, count in analysis.incidents(HiddenWrite):
        how, fix = _ROUTES[write.bypass]
        saver, seen = analysis.names.actor(write.saver), write.first_write
        spans: list[tuple[Site | None, str]] = (
            [(write.site, f"saved here by {saver}")] if seen else []
        )
        yield Claim(
            KIND,
            Severity.ERROR,
            f"{subject(analysis, write)} was changed {how} after {saver} saved it, "
            "so the gradient is wrong",
            site=seen or write.site or write.needed,
            label="changed here, and torch does not notice" if seen else f"saved here by {saver}",
            fix=fix,
            spans=[*spans, (write.needed, "backward uses the changed values here")],
            parameters=analysis.parameter_names(write.saver.leaves if write.saver else 0),
            count=count,
            marks=[(write.saver, "what it saved was changed")],
            hint=FixHint(Mistake.IN_PLACE_WRITE, seen.place, (None, None))
            if seen and write.leaf is None
            else None,
        )
