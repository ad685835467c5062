"""The table of a loss's terms."""

from __future__ import annotations

import ast
import math
from collections import Counter
from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._facts.chain import GradientFacts
from graphscope._facts.flow import LeafSet, Op, union
from graphscope._facts.losses import Addend, LossKey, LossTerm, TermFacts, TermValue
from graphscope._facts.probing import TermGradient, TermGradients
from graphscope._report.claims import locate
from graphscope._report.report import TermRow
from graphscope._source import files, lookup


def rows(analysis: Analysis) -> Iterator[TermRow]:
    seen: Counter[str] = Counter()
    gradients = analysis.section(TermGradients).of
    for line, group in list(analysis.section(TermFacts).by_line.items()):
        for index, term in enumerate(group):
            first, value = term.addends[0], _value(term)
            if first.op is None and value == 0:
                continue  # the zero that the sum began with
            name = _name(analysis, first) if len(term.addends) == 1 else _loop_name(analysis, term)
            seen[name] += 1
            site = next((op.site for op in (first.origin, first.added_by) if op and op.site), None)
            yield TermRow(
                name if seen[name] == 1 else f"{name}#{seen[name]}",
                site and locate(site.place),
                value,
                analysis.parameter_names(term.leaves & _applied(analysis, line[0])),
                _norm(analysis, gradients.get((line, index))),
            )


def _applied(analysis: Analysis, loss: LossKey) -> LeafSet:
    """An actor's loss reaches its critic too, and trains it only if that gradient is applied."""
    losses = analysis.section(GradientFacts).losses
    return union(each.trains for (lines, _), each in losses.items() if lines == loss[:2]) or -1


def _value(term: LossTerm) -> float | None:
    total = 0.0
    for addend in term.addends:
        if not addend.stages:
            return None
        _, value, weight = addend.stages[0] if addend.added_by else _whole(addend)
        if value is None or weight is None:
            return None
        total += value * weight
    return total


def _norm(analysis: Analysis, gradient: TermGradient | None) -> float | None:
    if gradient is None:
        return None
    own = (norm for leaf, norm in gradient.norms.items() if analysis.parameters >> leaf & 1)
    norm, first = math.hypot(*own), gradient.term.addends[0]
    if first.added_by:
        return norm
    innermost, named = first.stages[-1].weight, _first_named(first).weight
    return norm * abs(innermost / named) if innermost is not None and named else None


def _first_named(loss: Addend) -> TermValue:
    named = (stage for stage in reversed(loss.stages) if _assigned_to(stage.op))
    return next(named, loss.stages[-1])


def _whole(loss: Addend) -> TermValue:
    """A loss with no sum, as the user first named it: before any scaler or division."""
    stage = _first_named(loss)
    return stage._replace(weight=math.copysign(1 / stage.size, stage.weight or 1))


def _name(analysis: Analysis, addend: Addend) -> str:
    stages = addend.stages or (TermValue(addend.origin, None, 1),)
    if addend.added_by is None and addend.stages:
        stages = (_whole(addend),)
    elif addend.key:
        return addend.key
    elif written := _as_added(addend):
        return _times(addend, stages[0], written)
    for stage in stages:
        if name := _assigned_to(stage.op):
            return _times(addend, stage, name)
    return _times(addend, stages[-1], _described(analysis, stages[-1].op))


def _loop_name(analysis: Analysis, term: LossTerm) -> str:
    """The variable of `l2 = sum(...)`. That of `loss += ...` holds the other terms too."""
    last = term.addends[-1]
    adder = last.added_by
    found = files.find(adder.site.place) if adder and adder.site else None
    if found and isinstance(found[1], ast.Call) and (name := _assigned_to(adder)):
        return _times(last, last.stages[0], name) if last.stages else name
    return f"sum of {_name(analysis, last)}"


def _times(addend: Addend, stage: TermValue, name: str) -> str:
    """The name with its weight, which leaves out a mean or a sum over samples."""
    if stage.weight is None:
        return name
    weight = f"{stage.weight * stage.size / addend.samples:.3g}"
    return {"1": name, "-1": f"-{name}"}.get(weight, f"{weight} * {name}")


def _described(analysis: Analysis, op: Op | None) -> str:
    """A value that has no name: by the expression that made it, or else by the operation."""
    if op is None:
        return "constant"
    if op.leaf is not None:
        return analysis.names.leaf(op.leaf)
    found = files.find(op.site.place) if op.site else None
    return (lookup.short_text(found[1]) if found else None) or op.name


def _assigned_to(op: Op | None) -> str | None:
    """The variable, or the key in a dict, that takes this value."""
    if op is None or op.site is None or op.site.via.startswith("GradScaler."):
        return None
    if found := files.find(op.site.place):
        source, node = found
        key: ast.expr | None = None
        match source.parent[node]:
            case ast.Dict(keys=keys, values=values):
                key = next(
                    (k for k, value in zip(keys, values, strict=True) if value is node), None
                )
            case ast.Assign(targets=[ast.Subscript(slice=key)]):
                pass
        if isinstance(key, ast.Constant) and isinstance(key.value, str):
            return key.value
    return lookup.result_name(op.site.place)


def _as_added(addend: Addend) -> str | None:
    """The operand as the line of the sum spells it."""
    adder = addend.added_by
    found = files.find(adder.site.place) if adder and adder.site else None
    if found is None or adder is None:
        return None
    match found[1]:
        case ast.Call(args=[ast.List(elts=items) | ast.Tuple(elts=items), *_]):
            pass
        case ast.BinOp(left=left, right=right) | ast.AugAssign(target=left, value=right):
            items = _in_torchs_order(addend, left, right) if addend.is_alone else []
        case _:
            return None
    if addend.position >= len(items) or any(isinstance(item, ast.Starred) for item in items):
        return None
    return lookup.short_text(items[addend.position])


def _in_torchs_order(addend: Addend, left: ast.expr, right: ast.expr) -> list[ast.expr]:
    """torch is handed `2 + x` as `x + 2`, so with a number it takes a sign to tell the sides."""
    tensor = addend.beside_number
    if tensor is None:
        return [left, right]
    made = files.find(tensor.site.place) if tensor.site else None
    for one, other in ((left, right), (right, left)):
        is_tensor = (made and made[1] is one) or ast.unparse(one) == _assigned_to(tensor)
        is_number = isinstance(other, ast.Constant) or files.called_name(other) in ("item", "float")
        if is_tensor or is_number:
            return [one, other]
    return []
