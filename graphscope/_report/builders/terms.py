"""The table of a loss's terms."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.loss_names import loss_name
from graphscope._facts.chain import GradientFacts
from graphscope._facts.flow import Op, union
from graphscope._facts.losses import Addend, LossTerm, TermFacts, TermValue
from graphscope._facts.probing import TermGradients
from graphscope._report.claims import locate
from graphscope._report.report import TermRow
from graphscope._source import files, lookup


def rows(analysis: Analysis) -> Iterator[TermRow]:
    seen: Counter[str] = Counter()
    gradients = analysis.section(TermGradients).of
    for line, group in list(analysis.section(TermFacts).by_line.items()):
        losses = analysis.section(GradientFacts).losses.items()
        curves = [curve for (lines, _), curve in losses if lines == line[0][:2]]
        # An actor's loss reaches its critic too, and trains it only if that gradient is applied.
        applied = union(curve.trains for curve in curves) or -1
        for summed in group:
            # In a block without an update, each backward counts as a step of its own.
            term = summed if analysis.facts.clock.updates else replace(summed, passes=1, earlier=0)
            first = term.addends[0]
            if first.op is None and term.total == 0:
                continue  # the zero that the sum began with
            name = _term_name(analysis, term)
            seen[name] += 1
            site = next((op.site for op in (first.origin, first.added_by) if op and op.site), None)
            gradient = gradients.get(term.key)
            yield TermRow(
                name if seen[name] == 1 else f"{name}#{seen[name]}",
                site and locate(site.place),
                term.total,
                analysis.parameter_names(term.leaves & applied),
                gradient.norm if gradient else None,
                loss=loss_name(analysis, curves[0].root) if curves else "",
                cosine=gradient.cosine if gradient else None,
                step=term.step,
                norm_step=gradient.step if gradient else None,
            )


def _term_name(analysis: Analysis, term: LossTerm) -> str:
    """The variable of `l2 = sum(...)`, for a loop. That of `loss += ...` holds other terms too."""
    last = term.addends[-1]
    if len(term.addends) == 1:
        return _name(analysis, last, term.passes)
    adder = last.added_by
    found = files.find(adder.site.place) if adder and adder.site else None
    if found and isinstance(found[1], ast.Call) and (name := _assigned_to(adder)):
        return _times(last, last.stages[0], name, term.passes) if last.stages else name
    return f"sum of {_name(analysis, last, term.passes)}"


def _name(analysis: Analysis, addend: Addend, passes: int) -> str:
    stages = addend.stages or (TermValue(addend.origin, None, None),)
    if addend.key:
        return addend.key
    if written := _as_added(addend):
        return _times(addend, stages[0], written, passes)
    for stage in stages:
        if name := _assigned_to(stage.op):
            return _times(addend, stage, name, passes)
    return _times(addend, stages[-1], _described(analysis, stages[-1].op), passes)


def _times(addend: Addend, stage: TermValue, name: str, passes: int) -> str:
    """The name with its weight, which leaves out a mean or a sum over samples.

    It also leaves out a mean over the passes of an update, as gradient accumulation takes one.
    """
    if stage.weight is None:
        return name
    weight = stage.weight * stage.size / addend.samples
    is_loss_as_it_is = addend.added_by is None and f"{abs(weight):.3g}" == "1"
    text = f"{weight * (1 if is_loss_as_it_is else passes):.3g}"
    return {"1": name, "-1": f"-{name}"}.get(text, f"{text} * {name}")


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
