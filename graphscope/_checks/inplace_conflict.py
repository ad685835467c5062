"""A tensor was overwritten after an operation saved it for backward.

## What it finds

This check explains torch's error "modified by an inplace operation". The finding shows where the
tensor was saved, each line that wrote to it, the version numbers, and where backward needed it. It
follows writes through views, `inplace=True`, `out=` and `optimizer.step()`. graphscope reports
every conflict in the graph, whereas torch stops at the first.

The check also explains an in-place write to a leaf, or to a view that torch protects. If an
optimizer wrote the tensor, and the graph that needs it was carried over from an earlier step, the
finding points at the line that stores that graph.

## Why it matters

torch raises the error in `backward()`, far from the write. Anomaly mode shows the operation that
saved the tensor, but not the one that changed it.

## Broken

```python
model = nn.Linear(4, 4)
gate = model(torch.randn(16, 4)).sigmoid()
gate += 1  # <-
gate.sum().backward()
```

## Fixed

```python
model = nn.Linear(4, 4)
gate = model(torch.randn(16, 4)).sigmoid()
gate = gate + 1
gate.sum().backward()
```

## When it can be wrong

The fault is reported only when torch raises the error. graphscope cannot see a write in compiled
code or before the traced block, so in those cases the finding points at the operation that saved
the tensor.
"""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.keepers import Keeper, carrier_of
from graphscope._checks._wording import carried_advice, subject
from graphscope._facts import operations
from graphscope._facts.flow import Op
from graphscope._facts.incidents import Conflict, Refusal, RefusalKind, Write
from graphscope._facts.memory import CarrierFacts
from graphscope._facts.places import Site
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._report.hints import FixHint, Mistake
from graphscope._report.names import shape_text
from graphscope._source import lookup

KIND = Kind("inplace-conflict", rank=60, symptom_of=("non-leaf-parameter",))
_AUGMENTED = {"add_": "+", "sub_": "-", "mul_": "*", "div_": "/", "pow_": "**"}


def check(analysis: Analysis) -> Iterator[Claim]:
    for conflict, count in analysis.incidents(Conflict):
        yield _conflict(analysis, conflict, count)
    for refusal, _ in analysis.incidents(Refusal):
        if refusal.what in (RefusalKind.LEAF_WRITE, RefusalKind.VIEW_WRITE):
            yield _refusal(analysis, refusal)


def _conflict(analysis: Analysis, conflict: Conflict, count: int) -> Claim:
    names, writes = analysis.names, conflict.writes
    saver = names.actor(conflict.saver)
    saved = (
        f"saved here by {saver}, {shape_text(conflict.shape)}, at version {conflict.saved_version}"
    )
    spans: list[tuple[Site | None, str]] = [(conflict.site, saved)] if writes else []
    spans += [(write.site, _written(analysis, write, "again ")) for write in writes[1:]]
    carried = conflict.carried
    if carried:
        spans.append((carried.site, "made here, and still used after the step"))
    spans.append((conflict.needed, "needed here"))
    if writes:
        label = f"{_written(analysis, writes[0], '')}: now version {conflict.version}"
    else:
        label = f"{saved}; a write that was not seen made it version {conflict.version}"
    by_step = bool(writes) and _is_update(conflict, writes[0])
    site = conflict.first_write or conflict.site or conflict.needed
    message = f"{subject(analysis, conflict)} was overwritten after {saver} saved it for backward"
    keeper = _carrier(analysis, carried) if by_step else None
    if keeper:
        message = f"`{keeper.holder.name}` carries a graph over from an earlier step, and {message}"
    # The update is correct. The fault is that the old graph was kept.
    if keeper and keeper.site:
        spans.insert(0, (site, label))
        site, label = keeper.site, "stored here, with its graph"
    hint: FixHint | None = None
    if writes and not by_step:
        saved_at = conflict.site and conflict.site.place
        hint = FixHint(Mistake.IN_PLACE_WRITE, site.place, (saved_at, site.torch_frame))
    elif by_step and carried and analysis.is_remade(carried):
        made = carried.site and carried.site.place
        hint = FixHint(Mistake.CARRIED_STATE, conflict.needed.own, (made,))
    return Claim(
        KIND,
        Severity.ERROR,
        message,
        site=site,
        label=label,
        fix=_stale_advice(analysis, conflict, keeper)
        if by_step
        else _advice(writes[0] if writes else None),
        spans=spans,
        parameters=analysis.parameter_names(_suffering(conflict)),
        count=count,
        certain=True,
        marks=[
            (conflict.saver or conflict.site, f"saved at version {conflict.saved_version}"),
            (conflict.first_write, f"overwrites it: now version {conflict.version}"),
        ],
        hint=hint,
    )


def _suffering(conflict: Conflict) -> int:
    if conflict.leaf is not None:
        return 1 << conflict.leaf
    return conflict.saver.leaves if conflict.saver else 0


def _is_update(conflict: Conflict, write: Write) -> bool:
    return write.name.endswith(".step") or (conflict.leaf is not None and not write.module)


def _written(analysis: Analysis, write: Write, again: str) -> str:
    by = (
        f" by {analysis.names.module(write.module)}"
        if write.module and not write.module.classes
        else ""
    )
    return f"overwritten {again}here{by}" + (f", {write.times} times" if write.times > 1 else "")


def _carrier(analysis: Analysis, carried: Op | None) -> Keeper | None:
    if carried is None or carried.id not in analysis.section(CarrierFacts).of_earlier_steps:
        return None
    users = (op for op in analysis.ops.values() if carried.id in op.parents and op.leaves)
    return carrier_of(analysis, carried, max(users, key=lambda op: op.id, default=None))


def _stale_advice(analysis: Analysis, conflict: Conflict, keeper: Keeper | None) -> str:
    if keeper and conflict.carried:
        return carried_advice(analysis, conflict.carried, keeper)
    if conflict.carried:
        name = analysis.names.value(conflict.carried, "the value that is carried over")
        return f"detach {name} before the next step uses it, or compute it again after the update"
    return "run this backward before the update, or compute its loss again after the update"


def _advice(write: Write | None) -> str:
    if write is None or write.site is None:
        return "graphscope did not see the write; pass a .clone() of the tensor to this operation"
    if write.name in operations.RENORMALISES:
        return "max_norm rescales the weight in place: use weight.clone() where it is used directly"
    if write.by_flag:
        return "set inplace=False"
    if write.name in _AUGMENTED:
        sign = _AUGMENTED[write.name]
        return f"make a new tensor, as in x = x {sign} y, or .clone() it where it is saved"
    return "write to a .clone(), or pass a .clone() to the operation that saves the tensor"


def _refusal(analysis: Analysis, refusal: Refusal) -> Claim:
    op = refusal.subject
    written = lookup.subject_name(refusal.site.place) if refusal.site else None
    name = f"`{written}`" if written else analysis.names.value(op)
    if refusal.what is RefusalKind.VIEW_WRITE:
        message = f"{name} is a view that autograd does not allow to be modified in place"
        fix = "write to a .clone() of it, or make a new tensor"
    else:
        what = "is" if op and op.leaf is not None else "shares its memory with"
        message = (
            f"{name} {what} a leaf that requires grad, and cannot be modified in place in grad mode"
        )
        fix = "to set its value, write under torch.no_grad(); to compute with it, use a .clone()"
    return Claim(
        KIND,
        Severity.ERROR,
        message,
        site=refusal.site,
        label="written in place here",
        fix=fix,
        spans=[(op.site, "made here")] if op else [],
        parameters=analysis.parameter_names(op.leaves if op else 0),
        certain=True,
        marks=[(op, "written in place")],
    )
