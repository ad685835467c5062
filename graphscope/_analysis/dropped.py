"""Calls whose results nothing reads, while their input goes on to the loss.

The record shows that no operation used the result, and the source shows that no other code read it.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.naming import lineage
from graphscope._facts import operations
from graphscope._facts.flow import Module, Op
from graphscope._facts.graph import OpGraph
from graphscope._facts.models import LayerFacts
from graphscope._facts.places import Place, Site
from graphscope._source import bindings, files, liveness
from graphscope._source.files import Function, Source
from graphscope._source.liveness import Unread

_MAX_CALLS = 3  # through which a result is followed as it is returned
_RESTRICTS = operations.named("masked_fill tril triu clamp")


class Dropped(NamedTuple):
    """One call whose result is lost."""

    site: Site
    fate: Unread
    end: Op  # the result
    given: Op  # the input
    taker: Op  # that uses the input in the result's place
    layer: Module | None  # if the call is a module's
    inferred: bool  # the call was found by the function's name
    is_last: bool  # no trained layer comes after the input


class _Call(NamedTuple):
    """An expression that had a result as its value, or as this element of it."""

    source: Source
    node: ast.AST
    item: int | None = None
    layer: Module | None = None
    callee: ast.AST | None = None  # the function that returned it
    inferred: bool = False


def dropped_calls(analysis: Analysis) -> Iterator[Dropped]:
    seen: set[object] = set()
    for step in analysis.graphs:
        if not step.roots:
            continue
        graph = _DeadEnds(analysis, step)
        for end in graph.dead_ends():
            key = end.site, end.module
            # `unreachable-parameter` reports a layer that gets no gradient at all.
            if key not in seen and not end.leaves & analysis.missing_grad:
                seen.add(key)
                yield from graph.explain(end)


class _DeadEnds:
    """The values of one step that nothing takes, and the calls that lost them."""

    def __init__(self, analysis: Analysis, graph: OpGraph) -> None:
        self._layers = analysis.section(LayerFacts)
        self._graph = graph
        self._useful = graph.upstream

    def dead_ends(self) -> list[Op]:
        graph = self._graph
        ends = (op for op in graph.by_id.values() if op.leaves and op.leaf is None and op.site)
        off_path = (op for op in ends if op not in self._useful)
        # A metric that is computed from a result does not take it on to the loss.
        unused = (op for op in off_path if not graph.users(op) or self._stands_in(op))
        # The result of an in-place operation is not lost, because it stays in the operand.
        return [op for op in unused if not op.name.endswith("_")]

    def _stands_in(self, op: Op) -> bool:
        """Whether a module returns this value, and also something that is made of it."""
        users = self._graph.users(op)
        is_inside = bool(op.module and op.module.classes) and all(u.call is op.call for u in users)
        found = files.find(op.site.place) if op.site and is_inside else None
        return bool(found and any(True for _ in liveness.returned_as(*found)))

    def explain(self, end: Op) -> Iterator[Dropped]:
        assert end.site is not None
        dead_branch = self._leading_only_to(end)
        if not (passed := list(self._inputs_taken_instead(end, dead_branch))):
            return
        given, taker = max(passed, key=lambda pair: (pair[0].shape == end.shape, pair[0].id))
        for call in self._calls(end):
            fate = liveness.unread(call.source, call.node, call.item)
            if fate and not self._has_side_effect(call, fate, dead_branch, given, taker):
                site = Site(call.source.place(call.node), None, end.site.caller)  # type: ignore[arg-type]
                is_last = all(root.leaves == given.leaves for root in self._graph.roots)
                yield Dropped(site, fate, end, given, taker, call.layer, call.inferred, is_last)
                return

    def _leading_only_to(self, end: Op) -> list[Op]:
        """The operations that lead here, and not to the loss."""

        def is_dead_branch(op: Op) -> bool:
            return op not in self._useful and op.leaf is None and not op.is_data

        return list(filter(is_dead_branch, self._graph.ancestors([end], is_dead_branch)))

    def _inputs_taken_instead(self, end: Op, dead_branch: list[Op]) -> Iterator[tuple[Op, Op]]:
        """Each input that another operation takes on to the loss, with the first that does."""
        operands = {each for op in dead_branch for each in self._graph.inputs(op)}
        inputs = [each for each in operands if each in self._useful and not each.is_data]
        # A weight is the input only of what changes it alone, and not of a layer that uses it.
        changes_weight = len(inputs) == 1 and not any(each.is_data for each in operands)
        for given in inputs:
            if given.leaves and (given.leaf is None or changes_weight):
                takers = [op for op in self._graph.users(given) if op in self._useful]
                if taker := next((op for op in takers if op.id > end.id), None):
                    yield given, taker
                elif takers and end.name in _RESTRICTS and end.shape == given.shape:
                    yield given, takers[-1]  # a mask that comes too late

    def _calls(self, end: Op) -> Iterator[_Call]:
        """The operation's own expression, and then the calls that return its value."""
        site = end.site
        assert site is not None
        found = files.find(site.place)
        inside = lineage(end.module)
        torchs = list(itertools.takewhile(lambda m: m.called and not m.classes, inside))
        whole = (m for m in reversed(torchs) if m.called and m.called.place == site.place)
        layer = next(whole, torchs[0]) if torchs and site.torch_frame else None
        calls = [_Call(*found, layer=layer)] if found else []
        for _ in range(_MAX_CALLS + 1):
            yield from calls
            calls = [caller for call in calls for caller in self._callers(call, inside)]

    def _callers(self, call: _Call, inside: list[Module]) -> Iterator[_Call]:
        source, function = call.source, call.source.scope(call.node)
        if not isinstance(function, Function):
            return
        for item in set(liveness.returned_as(source, call.node)):
            item = call.item if item is None else item
            if function.name != "forward":
                ran = {op.site.place.file for op in self._graph.by_id.values() if op.site}
                for home in files.mentioning(f"{function.name}(", sorted(ran | {source.file})):
                    for _, node, _ in bindings.of(home).calls.get(function.name, ()):
                        yield _Call(home, node, item, None, function, inferred=True)
                continue
            owner = getattr(source.parent[function], "name", "")
            layer = next((m for m in inside if any(c.name == owner for c in m.classes)), None)
            if layer and layer.called and (found := files.find(layer.called.place)):
                yield _Call(*found, item, layer, function, call.inferred)

    def _has_side_effect(
        self, call: _Call, fate: Unread, dead_branch: list[Op], given: Op, taker: Op
    ) -> bool:
        """Whether the call is made for more than its result, as for a hook or for statistics."""
        modules = {module for op in dead_branch for module in lineage(op.module)}
        if call.layer:
            around = {module for module in modules if call.layer in module.lineage()}
            if around & self._layers.hooked or taker.module in around:
                return True
        site = dead_branch[0].site
        is_torchs = site and site.torch_frame and not call.callee
        # Such as `hvp`, which goes on with the input itself and runs a backward of its own.
        if is_torchs and site and taker.site and taker.site.place == site.place:
            return True
        if not fate.name and (
            any(op.name in operations.KEEPS_STATISTICS for op in dead_branch)
            or (call.callee and liveness.has_effects(call.callee))
            or (is_torchs and not call.layer)  # a utility, such as pruning
        ):
            return True
        if call.callee is None or liveness.keeps_state(call.callee):
            return call.callee is not None
        # If an operation of the callee's leads to the loss, another of its results is in use.
        between = (op for op in self._useful if given.id <= op.id <= taker.id and not op.is_data)
        return any(op.site and _is_in(op.site.place, call) for op in between)


def _is_in(place: Place, call: _Call) -> bool:
    callee = call.callee
    assert isinstance(callee, Function)
    lines = range(callee.lineno, (callee.end_lineno or 0) + 1)
    return place.line in lines and place.function.endswith(callee.name)
