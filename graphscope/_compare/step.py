"""One step of one run, with the structure that a comparison goes by."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from graphscope._compare.tolerance import SINGLE, TF32, round_off_of
from graphscope._facts import operations
from graphscope._facts.graph import walk
from graphscope._facts.stats import Stats, joined
from graphscope._report.finding import Location
from graphscope._report.first_steps import Access, RunRecord, StepRecord
from graphscope._report.graph import Node, Role

COMPILED = "CompiledFunction"
_LEAVES = (Role.PARAMETER, Role.LEAF)


class Layer(NamedTuple):
    """One operation that applies weights to data."""

    output: Node
    input: Node
    weights: frozenset[str]


class Step:
    """The records of one step: one for each rank, or just one. Their nodes are taken together."""

    def __init__(self, records: Sequence[StepRecord], run: RunRecord | None) -> None:
        """`run` is None for a report of format 3, which lacks much that later ones have."""
        self.records, self.run = records, run
        self.rank = {node: n for n, record in enumerate(records) for node in record.graph}
        self.nodes = list(self.rank)
        self.losses = [node for node in self.nodes if node.is_loss]
        self.inputs: dict[Node, list[Node]] = {}
        self.users: defaultdict[Node, list[Node]] = defaultdict(list)
        self.weights: list[dict[str, Node]] = [{} for _ in records]  # by name, for each rank
        self.layers: list[Layer] = []
        self.round_off: dict[Node, float] = {}  # of the lowest precision that went into a value
        self.made_of: dict[Node, frozenset[str]] = {}  # for a value that owes nothing to data
        self.perturbed: Step | None = None  # the same step, with its weights changed by a rounding
        self.shards = records  # as they were before the ranks' DTensors were put together
        self.following: Sequence[StepRecord] = ()  # the records of the next step
        # For each rank, whether each buffer stayed as it was throughout the run.
        self.unchanged: Sequence[Mapping[str, bool | None]] = ()
        self.has_opaque_code = False  # the run has compiled code, whose modules are not recorded
        self._link()
        for node in self.nodes:
            self._classify(node)

    def _link(self) -> None:
        """A custom Function's result also gets the last operation of its forward as an input."""
        inside: dict[object, Node] = {}
        for record in self.records:
            by_id = record.graph.by_id
            for node in record.graph:
                inputs = self.inputs[node] = [by_id[parent] for parent in node.parents]
                if node.value and node.role is Role.OPERATION:
                    if not node.live:
                        inside[node.value.sketch] = node
                    elif _is_function(node) and (last := inside.pop(node.value.sketch, None)):
                        inputs.append(last)
                for each in inputs:
                    self.users[each].append(node)
            inside.clear()

    def _classify(self, node: Node) -> None:
        inputs, rank = self.inputs[node], self.rank[node]
        own = max(round_off_of(node.dtype), TF32 if node.uses_tf32 else SINGLE)
        # Data that is only stored in a low precision is exact, and so is a weight.
        computed = (self.round_off[each] for each in inputs if each.role is Role.OPERATION)
        self.round_off[node] = max(own, max(computed, default=own))
        change = self.records[rank].updates.get(node.name) if node.role is Role.LEAF else None
        if node.role is Role.PARAMETER or (change and change.is_update):
            self.weights[rank][node.name] = node
            self.made_of[node] = frozenset([node.name])
        elif node.role is Role.OPERATION and any(each in self.made_of for each in inputs):
            weights = frozenset[str]().union(*(self.made_of.get(each, ()) for each in inputs))
            data = next((each for each in inputs if each not in self.made_of), None)
            if data is None and not _is_function(node):
                self.made_of[node] = weights
            elif data is not None and not (node.name.endswith("_") or node.name == "setitem"):
                self.layers.append(Layer(node, data, weights))

    def is_weight(self, node: Node) -> bool:
        return self.weights[self.rank[node]].get(node.name) is node

    @functools.cached_property
    def is_updated(self) -> bool:
        return any(each.is_update for record in self.records for each in record.updates.values())

    def applies_gradient(self, leaf: Node) -> bool:
        """Whether its gradient counts. In a step with an update, only an applied one does."""
        change = self.record_of(leaf).updates.get(leaf.name)
        is_applied = change.is_update if change else not (self.is_updated and self.is_weight(leaf))
        return leaf.grad is not None and is_applied

    def edits(self, leaf: Node) -> Sequence[Access]:
        return self.record_of(leaf).edits.get(leaf.name, ())

    def after_backward(self, leaf: Node) -> Stats | None:
        """Its gradient, before any line of the program changed that."""
        return next((each.stats for each in self.edits(leaf) if each.stats), leaf.grad)

    def clipping(self, leaf: Node) -> Access | None:
        """The call of one of torch's functions that clips its gradient."""
        return next((each for each in self.edits(leaf) if each.settings), None)

    def last_backward(self, node: Node) -> Location | None:
        return next(reversed(self.record_of(node).backwards), None)

    def record_of(self, node: Node) -> StepRecord:
        return self.records[self.rank[node]]

    def ancestors(self, ends: Iterable[Node], among: Callable[[Node], object]) -> list[Node]:
        """These nodes and all that lead to them through `among`, in the order in which they ran."""
        found = walk(ends, lambda node: filter(among, self.inputs[node]))
        return sorted(found, key=lambda node: (node.id, self.rank[node]))

    @functools.cached_property
    def upstream(self) -> set[Node]:
        """The values that went into a loss."""
        return set(walk(self.losses, self.inputs.__getitem__))

    @functools.cached_property
    def predictions(self) -> set[Node]:
        """The values that come from applying weights to data."""
        compiled = (node for node in self.nodes if node.name == COMPILED)
        starts = [*(layer.output for layer in self.layers), *compiled]
        return set(walk(starts, self.users.__getitem__))

    @functools.cached_property
    def unused_results(self) -> set[Node]:
        """Of an operation with several results, those that the program passed over."""
        calls: defaultdict[object, list[Node]] = defaultdict(list)
        previous: Node | None = None
        first = None
        for node in self.nodes:
            is_next = bool(
                previous and node.id == previous.id + 1 and _call(node) == _call(previous)
            )
            first, previous = first if is_next else node, node
            calls[first].append(node)
        used = (each for each in calls.values() if any(self.users[node] for node in each))
        return {node for each in used for node in each if not self.users[node]}

    @functools.cached_property
    def outputs(self) -> list[Node]:
        """The values that nothing consumes, apart from losses and writes to weights."""
        return [
            node
            for node in self.nodes
            if node.role is Role.OPERATION
            and not (self.users[node] or node.is_loss or node in self.unused_results)
            and (node in self.predictions or not node.name.endswith("_"))
        ]

    @functools.cached_property
    def pools(self) -> dict[Node, Stats]:
        """For a line that ran once for each part of a batch, the summary of all its results."""
        lines: defaultdict[object, list[Node]] = defaultdict(list)
        for node in self.nodes:
            if node.value and node not in self.made_of:
                lines[node.location, node.name, node.module, node.dtype].append(node)
        pooled = ((each, pool(each)) for each in lines.values() if len(each) > 1)
        return {node: stats for each, stats in pooled for node in each}

    @functools.cached_property
    def gradient_round_off(self) -> dict[Node, float]:
        """The lowest precision that went into each value's gradient: that of its losses."""
        found: dict[Node, float] = {}
        for node in reversed(self.nodes):
            later = (found[user] for user in self.users[node] if user in self.upstream)
            found[node] = max(self.round_off[node], max(later, default=SINGLE))
        return found

    @functools.cached_property
    def loss(self) -> float | None:
        """Summed over the backward passes of each rank, and over the ranks."""
        losses = [record.loss for record in self.records]
        return None if None in losses else sum(filter(None, losses), 0.0)

    def next_value(self, rank: int, name: str) -> Stats | None:
        """A weight as the next step used it."""
        return self._next_values[rank].get(name) if self.following else None

    @functools.cached_property
    def _next_values(self) -> list[dict[str, Stats | None]]:
        graphs = (record.graph for record in self.following)
        return [{n.name: n.value for n in graph if n.role in _LEAVES} for graph in graphs]

    def perturbed_twin(self, node: Node) -> Node | None:
        """The same node in the perturbed run, which is the same program."""
        return self._perturbed_twins.get(node)

    @functools.cached_property
    def _perturbed_twins(self) -> dict[Node, Node]:
        records = zip(self.records, self.perturbed.records if self.perturbed else (), strict=False)
        pairs = (each for a, b in records for each in zip(a.graph, b.graph, strict=False))
        return {a: b for a, b in pairs if a.name == b.name and a.role is not Role.DATA}

    def lines_of(self, node: Node) -> list[Location]:
        """Its own line, and then the calls of modules that led there."""
        graph = self.record_of(node).graph
        calls = (graph.calls[call].where for call in graph.enclosing_calls(node))
        return [graph.locations[at] for at in (node.where, *calls, node.caller) if at is not None]

    def location(self, node: Node, where: int | None) -> Location | None:
        return None if where is None else self.record_of(node).graph.locations[where]


def pool(nodes: Iterable[Node]) -> Stats:
    return joined([node.value for node in nodes if node.value])


def only_rearranges(node: Node) -> bool:
    """Whether its result has the elements of its input, in some shape, order or type."""
    return node.name in operations.SAME_NUMBERS


def size_of(node: Node) -> int:
    return math.prod(node.shape or ())


def _call(node: Node) -> object:
    return node.name, node.where, node.parents, node.call


def _is_function(node: Node) -> bool:
    """A custom Function or a compiled region, whose operands without a gradient are unknown."""
    return node.backward is not None or node.name.endswith("Function")
