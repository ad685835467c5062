"""Choosing the step that a report shows, and turning its operations into nodes."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, TypeAlias

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.naming import cut_name, cut_site
from graphscope._facts.flow import Cut, CutKind, ModuleCall, Op
from graphscope._facts.graph import OpGraph, Saved
from graphscope._facts.models import BufferFacts
from graphscope._facts.places import Place, Site
from graphscope._facts.stats import Measured
from graphscope._report.builders.variables import Holders, copies, holders
from graphscope._report.claims import Claim, locate
from graphscope._report.finding import Severity
from graphscope._report.graph import Call, Graph, Mark, Node, Role
from graphscope._source import lookup

Target: TypeAlias = Op | Cut | Site | None


def graph(analysis: Analysis, claims: Sequence[Claim]) -> Graph:
    """The step of the first finding that points at an operation, or else the latest."""
    alarms = [(n, claim) for n, claim in enumerate(claims) if claim.severity is not Severity.NOTE]
    targets = [target for _, claim in alarms for target, _ in claim.marks]
    steps = (_step_of(analysis, target) for target in targets)
    latest = analysis.graphs[-1] if analysis.graphs else OpGraph()
    step = next(filter(None, steps), None) or max(analysis.graphs, key=_recency, default=latest)
    marks: defaultdict[Op, list[Mark]] = defaultdict(list)
    exits: dict[Op, Cut] = {}
    for number, claim in alarms:
        for target, text in claim.marks:
            found = _matches(target, step)
            hits = [op for op in found if op in step.upstream] or found[-1:]
            if hits and isinstance(target, Cut) and target.kind.is_region:
                hits = [_last_of_region(step, hits[-1])]
                exits[hits[0]] = target
            for op in hits:
                marks[op].append(Mark(number, text))
    return publish_graph(analysis, step, marks, exits)


def _recency(step: OpGraph) -> tuple[bool, int]:
    return bool(step.roots), step.start


def _step_of(analysis: Analysis, target: Target) -> OpGraph | None:
    """Best is the very operation, and a step in which it leads to the loss."""

    def fit(step: OpGraph) -> tuple[bool, bool, bool]:
        found = _matches(target, step)
        return bool(found), target in found, not step.upstream.isdisjoint(found)

    is_operation = target and not (isinstance(target, Op) and target.leaf is not None)
    best = max(analysis.graphs, key=fit, default=None) if is_operation else None
    return best if best and any(fit(best)) else None


def _matches(target: Target, step: OpGraph) -> list[Op]:
    """An operation of another step is shown by its like: the same line in the same module."""
    ops = step.by_id.values()
    if isinstance(target, Op):
        if target.id in step.by_id:
            return [step.by_id[target.id]]
        return [op for op in ops if op.site and _likeness(op) == _likeness(target)][:1]
    if isinstance(target, Cut) and target.kind is CutKind.BACKWARD_NONE:
        return [op for op in ops if op.site == target.effect and op.leaves]
    if isinstance(target, Cut):
        return [op for op in ops if op.cut is target]
    return [op for op in ops if target and op.site == target]


def _likeness(op: Op) -> object:
    return op.name, op.site, op.module, op.leaf


def _last_of_region(step: OpGraph, first: Op) -> Op:
    """The last operation under one `no_grad` or its like: its cut is drawn there, once."""
    region = step.descendants([first], lambda op: op is first or op.gradless)
    inside = (op for op in region if op.gradless and op in step.upstream)
    return max(inside, key=lambda op: op.id, default=first)


def publish_graph(
    analysis: Analysis,
    step: OpGraph,
    marks: Mapping[Op, list[Mark]] = MappingProxyType({}),
    exits: Mapping[Op, Cut] = MappingProxyType({}),
    *,
    sketches: bool = False,
) -> Graph:
    """With `sketches` it is for `diff`, which needs every pass of a step that has no update."""
    graph = _Builder(analysis, step, marks, exits, sketches).build()
    graph.copies.update(copies(step))
    return graph


class _Builder:
    """Gives one step's operations the user's names, and a node for each of their results."""

    def __init__(
        self,
        analysis: Analysis,
        step: OpGraph,
        marks: Mapping[Op, list[Mark]],
        exits: Mapping[Op, Cut],
        sketches: bool,
    ) -> None:
        self._sketches = sketches
        self._analysis, self._step, self._marks, self._exits = analysis, step, marks, exits
        self._names = analysis.names
        self._places: dict[Place, int] = {}
        self._modules: dict[str, str] = {}
        self._calls: dict[ModuleCall, int] = {}
        self._published_calls: list[Call] = []
        # With no update, each backward is a step. Any other step shows all its passes.
        self._roots = (
            step.roots if analysis.facts.clock.updates or sketches else _last_of_each(step.roots)
        )
        self._losses = set(step.losses or step.roots).intersection(self._roots)
        self._ops = self._shown()
        self._holders = holders(step, self._ops)
        self._present = {op.id for op in self._ops}
        self._present |= {result.id for op in self._ops for result in op.results}

    def build(self) -> Graph:
        nodes = tuple(node for op in self._ops for node in self._nodes(op))
        truncated = any(
            op.leaves and not self._present.issuperset(op.parents)
            for op in self._ops
            if op.leaf is None
        )
        return Graph(
            nodes,
            tuple(map(locate, self._places)),
            self._modules,
            truncated,
            tuple(self._published_calls),
            self._step.step,
            self._step.left_out,
            self._names.model_variable,
        )

    def _shown(self) -> list[Op]:
        """What ran from the forward pass on, and what fed it. Building a model is no data flow."""
        analysis, step = self._analysis, self._step
        earlier = [root.id for root in step.roots if root not in self._roots]
        start = max([step.start, *(each for each in earlier if each < self._roots[0].id)])
        ops = [op for op in step.by_id.values() if op.id > start and op.leaf is None]
        first_live = next((op.id for op in ops if op.leaves), start)
        has_inputs = functools.partial(_has_inputs, analysis)
        upstream = list(step.ancestors([*self._roots, *self._marks], has_inputs))
        computed = (
            op.id for op in upstream if op.leaf is None and not op.is_data and op.id > start
        )
        first = min(computed, default=first_live)
        if self._sketches:  # an evaluation between two steps has results too
            first = min([first, *(op.id for op in ops if _is_forward(op))])
        shown = set(
            step.ancestors(
                [*upstream, *(op for op in ops if op.id >= first and not op.is_data)], has_inputs
            )
        )
        used = {op.leaf for op in shown}
        unused = (leaf.index for leaf in analysis.leaves(analysis.parameters))
        shown.update(analysis.facts.leaves.ops[index] for index in unused if index not in used)
        own = (op for op in shown if self._own_id(op.id) == op.id)
        return sorted(own, key=lambda op: op.id)

    def _own_id(self, number: int) -> int:
        measured = self._step.values.get(number)
        return number if measured is None or measured.stands_for is None else measured.stands_for

    def _nodes(self, op: Op) -> Iterator[Node]:
        analysis = self._analysis
        role, name, module = Role.DATA if op.is_data else Role.OPERATION, op.name, op.module
        site, call, cut, live = op.site, op.call, op.cut, bool(op.leaves)
        if op in self._exits:
            site, call, module, cut = cut_site(self._exits[op]), None, None, self._exits[op]
        if op.leaf is not None:
            role = Role.PARAMETER if analysis.parameters >> op.leaf & 1 else Role.LEAF
            name, module = self._names.leaf(op.leaf), analysis.facts.leaves.all[op.leaf].module
            site, live = site if role is Role.LEAF else None, self._requires_grad(op)
        elif owner := analysis.section(BufferFacts).owners.get(op.id):
            name, module, call = self._names.member(*owner), owner[0], None
            site = site if self._sketches else None  # a `diff` may have to blame its line
        for each in module.lineage() if module else ():
            self._modules[self._names.path(each)] = each.class_name
        given = (op.operands or op.parents) if _has_inputs(analysis, op) else ()
        parents = dict.fromkeys(map(self._own_id, given))
        own = self._holders.get(op.id, Holders())
        node = Node(
            op.id,
            role,
            name,
            tuple(parent for parent in parents if parent in self._present and parent < op.id),
            None if op.shape is None else tuple(op.shape),
            self._names.path(module),
            self._where(site),
            own.variable or self._data_variable(op) if name == op.name else None,
            live=live,
            cut=cut_name(cut) if cut and cut.kind.cuts else None,
            is_loss=op in self._losses,
            saved=self._saved(op),
            marks=tuple(dict.fromkeys(self._marks.get(op, ()))),
            dtype=op.dtype,
            grad_fn=op.grad_fn,
            caller=self._where(Site(site.caller)) if site and site.caller else None,
            backward=self._where(self._backwards.get(op.grad_fn)),
            call=self._call(call),
            aliases=own.aliases,
            **self._values(op, op.id),
        )
        if not op.results:
            yield node
        for position, result in enumerate(op.results):
            own = self._holders.get(result.id, Holders())
            yield replace(
                node,
                id=result.id,
                shape=tuple(result.shape),
                dtype=result.dtype,
                variable=own.variable,
                aliases=own.aliases,
                saved=() if position else node.saved,
                marks=() if position else node.marks,
                **self._values(op, result.id),
            )

    def _values(self, op: Op, number: int) -> dict[str, Any]:
        measured = self._step.values.get(number) or Measured()
        parts: dict[str, Any] = {"value": measured.value, "grad": measured.grad}
        if self._sketches:
            call = self._step.values.get(op.id) or measured
            return parts | {
                "checkpoint": self._where(call.checkpoint),
                "settings": call.settings,
                "uses_tf32": call.uses_tf32,
            }
        return {name: stats and stats.without_sketches() for name, stats in parts.items()}

    @functools.cached_property
    def _backwards(self) -> dict[str | None, Site]:
        written = self._analysis.facts.flow.custom_backwards
        return {name: Site(lookup.last_return(place) or place) for name, place in written.items()}

    def _requires_grad(self, leaf: Op) -> bool:
        """As it did in this step, if the step used it."""
        users = self._step.users(leaf)
        is_frozen = any(
            cut.kind is CutKind.FROZEN and mask & leaf.leaves
            for op in users
            for cut, mask in op.detached_leaves.items()
        )
        if users:
            return not is_frozen or any(op.leaves & leaf.leaves for op in users)
        return bool(self._analysis.facts.leaves.trainable_now & leaf.leaves)

    def _where(self, site: Site | None) -> int | None:
        return self._places.setdefault(site.place, len(self._places)) if site else None

    def _call(self, call: ModuleCall | None) -> int | None:
        if call is not None and call not in self._calls:
            parent = self._call(call.parent)
            self._calls[call] = len(self._published_calls)
            path = self._names.path(call.module)
            self._modules[path] = call.module.class_name
            self._published_calls.append(Call(path, parent, self._where(call.site)))
        return None if call is None else self._calls[call]

    def _data_variable(self, op: Op) -> str | None:
        """The name of a batch that no assignment made, such as the target of a `for`."""
        users = self._step.users(op)
        if not (op.is_data and users) or (op.site and op.site == users[0].site):
            return None
        use = _likeness(op), users[0].site, users[0].parents.index(op.id)
        return self._data_variables.get(use)

    @functools.cached_property
    def _data_variables(self) -> dict[object, str]:
        """Variables are only searched in a few steps. Data is known again by how it is used."""
        variables = self._analysis.facts.flow.variables
        return {
            (_likeness(op), user.site, user.parents.index(op.id)): variables[op.id]
            for step in self._analysis.graphs
            for op in filter(None, map(step.by_id.get, variables))
            for user in step.users(op)
        }

    def _saved(self, op: Op) -> tuple[Saved, ...]:
        found = self._step.saved.get(op.id) or self._saved_by_likes.get(
            self._kind(op, self._step), []
        )
        return tuple(replace(each, shape=tuple(each.shape)) for each in found)

    @functools.cached_property
    def _saved_by_likes(self) -> dict[object, list[Saved]]:
        """Slots are only read in a step with a new structure, and for a line's first turns."""
        return {
            self._kind(step.by_id[number], step): [replace(each, version=None) for each in saved]
            for step in self._analysis.graphs
            for number, saved in step.saved.items()
            if number in step.by_id
        }

    @staticmethod
    def _kind(op: Op, step: OpGraph) -> object:
        """All that decides what an operation saves."""
        operands = ((each.shape, bool(each.leaves)) for each in step.inputs(op))
        return _likeness(op), op.grad_fn, op.shape, op.dtype, *operands


def _is_forward(op: Op) -> bool:
    """Whether it applies weights to data, and does not write the data into them."""
    return op.sees_data and not op.is_data and not op.name.endswith("_")


def _last_of_each(roots: list[Op]) -> list[Op]:
    return sorted({root.site: root for root in roots}.values(), key=lambda root: root.id)


def _has_inputs(analysis: Analysis, op: Op) -> bool:
    """A buffer has no inputs. A leaf has if it was made from a value that loses its gradient."""
    if op.leaf is None:
        return op.id not in analysis.section(BufferFacts).owners
    return analysis.facts.leaves.all[op.leaf].rewraps
