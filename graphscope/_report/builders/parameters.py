"""The tables of parameters, of layers and of memory."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis, once
from graphscope._analysis.chain import gradient_of, movement_of
from graphscope._analysis.states import statuses
from graphscope._facts.chain import Movement
from graphscope._facts.flow import Module, union
from graphscope._facts.graph import Keeper, MemoryFacts
from graphscope._facts.models import ChecksumFacts
from graphscope._facts.places import Place
from graphscope._facts.training import Leaf, Optimizer
from graphscope._report import outputs
from graphscope._report.builders.graph import publish_graph
from graphscope._report.builders.states import Cause, reason
from graphscope._report.claims import locate
from graphscope._report.report import FROZEN, LayerRow, MemoryRow, ParameterRow


def parameters(analysis: Analysis, causes: Mapping[Leaf, Cause]) -> Iterator[ParameterRow]:
    facts, points = analysis.facts, analysis.facts.history.points()
    for leaf in _in_forward_order(analysis):
        state, since = statuses(analysis)[leaf]
        row = functools.partial(
            ParameterRow,
            analysis.names.leaf(leaf.index),
            tuple(leaf.shape),
            state=state,
            since=since,
            location=causes[leaf].location if leaf in causes else None,
        )
        if not leaf.bit & analysis.reached:
            is_trainable = leaf.bit & (facts.leaves.trainable | facts.leaves.trainable_now)
            yield row(steps=0, norm=None, reason=reason(analysis, leaf) if is_trainable else FROZEN)
            continue
        step, norm, movement = _current(analysis, leaf)
        holder = analysis.holder(leaf)
        yield row(
            steps=max(leaf.steps if facts.clock.updates else leaf.backwards, 1),
            norm=norm,
            reason=None,
            update=_update(analysis, [leaf]),
            history=tuple(
                (at.number, at.norms[leaf.index]) for at in points if leaf.index in at.norms
            ),
            lr=movement.rate,
            step=step,
            optimizer=(holder.name or holder.class_name) if holder else "",
        )


def layers(analysis: Analysis) -> list[LayerRow]:
    """Under `values=True`, each row has its worst call's output, and activations get rows too."""
    step = analysis.facts.latest_graph
    if step is None or not step.values:
        return list(_modules(analysis, has_values=False))
    graph = publish_graph(analysis, step.copy())
    calls = outputs.by_layer(graph)
    began: dict[str, int] = {}
    for node in graph:
        for call in graph.enclosing_calls(node):
            began.setdefault(graph.calls[call].module, node.id)
    activations = sorted(filter(outputs.is_activation_row, calls), key=lambda n: calls[n][0].id)
    rows: list[LayerRow] = []
    for row in _modules(analysis, has_values=True):
        while activations and calls[activations[0]][0].id < began.get(row.name, 0):
            rows.append(LayerRow(activations.pop(0), None, None, 0))
        rows.append(row)
    rows += [LayerRow(name, None, None, 0) for name in activations]
    model = graph.variable or graph.modules.get("")
    for at, row in enumerate(rows):
        nodes = calls.get(row.name) or (calls.get("", []) if row.name == model else [])
        if worst := outputs.worst(nodes):
            which = outputs.WorstCall(nodes.index(worst) + 1, len(nodes), graph.step)
            rows[at] = replace(row, output=worst.value, output_call=which)
    return rows


def _modules(analysis: Analysis, *, has_values: bool) -> Iterator[LayerRow]:
    saved: Counter[Module] = Counter()
    for module, size in saved_by_module(analysis).items():
        saved.update(dict.fromkeys(module.lineage(), size))
    ops = (op for op in analysis.ops.values() if op.module and (op.leaves or has_values))
    ran = [(op.id, op.module) for op in ops]
    held = [(_first_uses(analysis)[leaf], leaf.module) for leaf in _in_forward_order(analysis)]
    met = (module for _, module in sorted([*ran, *held], key=lambda pair: pair[0]) if module)
    outside_in = (each for module in dict.fromkeys(met) for each in [*module.lineage()][::-1])
    modules = dict.fromkeys(outside_in)
    containers, seen = {module.parent for module in modules}, set()
    for module in modules:
        # The only model has no name of its own, and would repeat the sum of its parts.
        name = analysis.names.path(module)
        if not name and module not in containers:
            name = module.name or module.class_name
        if name and name not in seen:
            seen.add(name)
            tied = (
                union(1 << index for index in module.slots.values())
                & ~analysis.facts.leaves.retired
            )
            leaves = analysis.leaves(
                (analysis.leaves_by_module.get(module, 0) | tied) & analysis.parameters
            )
            norms = [n for leaf in leaves if (n := _current(analysis, leaf).norm) is not None]
            norm = math.hypot(*norms) if norms else None
            yield LayerRow(name, norm, _update(analysis, leaves), saved[module])


def unchanged(analysis: Analysis) -> dict[str, bool | None]:
    """Whether each parameter and buffer has stayed as it was. None means that this is not known."""
    facts, leaves = analysis.section(ChecksumFacts), analysis.facts.leaves.all
    found: dict[str, bool | None] = {}
    for module, first in facts.first.items():
        last = facts.last.get(module, {})
        for attribute, before in first.items():
            index, now = module.slots.get(attribute), last.get(attribute)
            name = analysis.names.member(module if index is None else leaves[index], attribute)
            found[name] = None if before is None or now is None else before == now
    for leaf in analysis.leaves(analysis.parameters):
        name = analysis.names.leaf(leaf.index)
        # A weight that an update has moved was not fixed, even if it was put back afterwards.
        found[name] = False if movement_of(analysis, leaf).moved else found.get(name)
    return found


class _Current(NamedTuple):
    """A leaf's figures in the latest step of its optimizer. It may have had none in that step."""

    step: int
    norm: float | None
    movement: Movement


def _current(analysis: Analysis, leaf: Leaf) -> _Current:
    gradient, movement = gradient_of(analysis, leaf), movement_of(analysis, leaf)
    step = _latest_steps(analysis).get(analysis.holder(leaf), 0)
    if movement.at and movement.at == step:
        return _Current(step, movement.gradient, movement)
    return _Current(
        max(step, gradient.step), gradient.norm if gradient.step >= step else None, Movement()
    )


@once
def _latest_steps(analysis: Analysis) -> dict[Optimizer | None, int]:
    """In which each optimizer's work was last recorded. None stands for all other leaves."""
    steps: dict[Optimizer | None, int] = {}
    for leaf in analysis.leaves(analysis.parameters):
        holder = analysis.holder(leaf)
        step = movement_of(analysis, leaf).at or gradient_of(analysis, leaf).step
        steps[holder] = max(steps.get(holder, 0), step)
    # With no update, the passes are not steps, and all their gradients are still in `.grad`.
    return steps if analysis.facts.clock.updates else {}


def _update(analysis: Analysis, leaves: list[Leaf]) -> float | None:
    """The size of their latest step, over their own before it."""
    movements = [each for leaf in leaves if (each := _current(analysis, leaf).movement).at]
    size = math.hypot(*(each.size or 0 for each in movements))
    if not size or any(each.is_of_one_row for each in movements):
        return None
    return math.hypot(*(each.step or 0 for each in movements)) / size


@once
def _first_uses(analysis: Analysis) -> dict[Leaf, int]:
    """A parameter that no forward pass used stays behind the one that was defined before it."""
    first: dict[int, int] = {}
    for op in analysis.ops.values():
        for parent in op.parents if op.module or op.leaves else ():
            first[parent] = min(first.get(parent, op.id), op.id)
    uses, time = {}, 0
    for leaf in analysis.leaves(analysis.parameters):
        uses[leaf] = time = first.get(analysis.facts.leaves.ops[leaf.index].id, time)
    return uses


def _in_forward_order(analysis: Analysis) -> list[Leaf]:
    uses = _first_uses(analysis)
    return sorted(uses, key=uses.__getitem__)


def memory(analysis: Analysis) -> Iterator[MemoryRow]:
    """A row for each line in each module, largest first. It points at the line's largest part."""
    sizes: Counter[tuple[object, str]] = Counter()
    places: dict[object, Place | None] = {}
    for (site, module, _), size in _kept(analysis):
        key: tuple[object, str] = (site and site.place[:2], analysis.names.path(module))
        sizes[key] += size
        places.setdefault(key, site and site.place)
    for key, size in sizes.most_common():
        place = places[key]
        yield MemoryRow(place and locate(place), key[1], size)


def saved_by_module(analysis: Analysis) -> dict[Module, int]:
    """Each module's own bytes, without those of its children."""
    sizes: Counter[Module] = Counter()
    for keeper, size in _kept(analysis):
        if keeper.module:
            sizes[keeper.module] += size
    return dict(sizes)


def _kept(analysis: Analysis) -> Iterator[tuple[Keeper, int]]:
    leaves = analysis.facts.leaves.all
    for keeper, size in analysis.section(MemoryFacts).kept.most_common():
        leaf = None if keeper.leaf is None else leaves[keeper.leaf]
        if not (leaf and (leaf.is_parameter or leaf.bit & analysis.parameters)):
            yield keeper, size
