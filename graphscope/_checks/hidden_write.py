"""A saved tensor changed in a way that torch does not notice, so the gradient is wrong.

## What it finds

A write between an operation and its backward that gets past the version check: through `.data`,
through a numpy array that shares the memory, by a fused optimizer, by a custom Function that
overwrites what it saved, or under checkpointing or `save_on_cpu`, where the check is off. A write
that leaves the saved elements as they were is not reported.

## Why it matters

Backward computes with the new values as if they were the old ones. Nothing is raised, and the
gradient is simply not that of the loss.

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

Some methods change weights between forward and backward on purpose. Writes through numpy are
found by comparing memory, on the CPU only, and of a large data set only a sample; the finding then
points at the save, as there is no call to see.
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
        "by an optimizer that does not bump versions",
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
            label="changed here, with no error to follow" if seen else f"saved here by {saver}",
            fix=fix,
            spans=[*spans, (write.needed, "backward uses the changed values here")],
            parameters=analysis.parameter_names(write.saver.leaves if write.saver else 0),
            count=count,
            marks=[(write.saver, "what it saved was changed")],
            hint=FixHint(Mistake.IN_PLACE_WRITE, seen.place, (None, None))
            if seen and write.leaf is None
            else None,
        )
