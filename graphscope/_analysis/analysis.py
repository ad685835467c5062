"""The `Analysis` that each check is given: which leaves should get a gradient, and which did."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, wraps
from typing import Any, NamedTuple, TypeVar, cast

from graphscope._analysis.naming import Names, root_of
from graphscope._facts.flow import Cut, LeafSet, Module, Op, bits, union
from graphscope._facts.gaps import CompiledRegion
from graphscope._facts.graph import OpGraph
from graphscope._facts.incidents import Incident, NoneRead, UnfinishedReduction
from graphscope._facts.record import Facts
from graphscope._facts.training import Leaf, Optimizer

I = TypeVar("I", bound=Incident)  # noqa: E741
T = TypeVar("T")


def once(function: Callable[[Analysis], T]) -> Callable[[Analysis], T]:
    """Cache a result for each analysis, along with the facts that were read to compute it.

    Every check that asks for the result then counts as having read those facts.
    """

    @wraps(function)
    def remembering(analysis: Analysis) -> T:
        if function not in analysis.results:
            with analysis.noting_reads() as reads:
                analysis.results[function] = function(analysis), reads
        result, reads = analysis.results[function]
        analysis.reads |= reads
        return cast(T, result)

    return remembering


class Analysis:
    """The facts, and what several checks need worked out from them. Each check is given it.

    A detector's facts are read through `section`, `incidents` and `cuts`, which note the read.
    If that detector has failed, whatever a check concluded from them is in doubt.
    """

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.results: dict[object, tuple[Any, set[type]]] = {}  # of the functions marked `once`
        self.reads: set[type] = set()
        self.copies = copies(facts)
        self.held = facts.grads.held | self.copies.originals

    @contextlib.contextmanager
    def noting_reads(self) -> Iterator[set[type]]:
        outer, self.reads = self.reads, set()
        try:
            yield self.reads
        finally:
            self.reads = outer

    def section(self, kind: type[T]) -> T:
        self.reads.add(kind)
        return self.facts.section(kind)

    def incidents(self, kind: type[I]) -> Iterator[tuple[I, int]]:
        self.reads.add(kind)
        return iter(list(self.facts.incidents[kind].items()))

    @property
    def cuts(self) -> list[Cut]:
        self.reads.add(Cut)
        return list(self.facts.flow.cuts.values())

    def leaves(self, mask: LeafSet) -> list[Leaf]:
        return [self.facts.leaves.all[index] for index in bits(mask)]

    def leaves_in(self, module: Module | None) -> LeafSet:
        """The leaves in a module and its descendants."""
        return self.leaves_by_module.get(module, 0) if module else 0

    def grouped(self, mask: LeafSet, key: Callable[[Leaf], T]) -> dict[T, LeafSet]:
        groups: dict[T, LeafSet] = {}
        for leaf in self.leaves(mask):
            group = key(leaf)
            groups[group] = groups.get(group, 0) | leaf.bit
        return groups

    def steps_of(self, mask: LeafSet) -> int:
        """How often the optimizer of these leaves stepped, or else how many updates there were."""
        holders = [optimizer for optimizer in self.facts.optimizers if optimizer.held & mask]
        return max((optimizer.steps for optimizer in holders), default=self.facts.clock.updates)

    def holder(self, leaf: Leaf) -> Optimizer | None:
        """Of the optimizers that hold this leaf, the one that stepped last."""
        return self._holders.get(leaf.index)

    @cached_property
    def _holders(self) -> dict[int, Optimizer]:
        in_turn = sorted(self.facts.optimizers, key=lambda optimizer: optimizer.last_step)
        return {index: optimizer for optimizer in in_turn for index in bits(optimizer.held)}

    def is_remade(self, carried: Op) -> bool:
        """Whether the line that computed this value ran again later, as that of a state does."""
        return any(op.site == carried.site and op.id > carried.id for op in self.ops.values())

    @cached_property
    def names(self) -> Names:
        return Names(self.facts, self.parameters)

    def parameter_names(self, mask: LeafSet) -> tuple[str, ...]:
        return self.names.of(mask & self.parameters)

    def named(self, names: Iterable[str]) -> LeafSet:
        return union(self._by_name.get(name, 0) for name in names)

    @cached_property
    def _by_name(self) -> dict[str, LeafSet]:
        return {self.names.leaf(leaf.index): leaf.bit for leaf in self.leaves(self.parameters)}

    @cached_property
    def ran_compiled(self) -> bool:
        return any(isinstance(gap, CompiledRegion) for gap in self.facts.gaps)

    @cached_property
    def allows_unused(self) -> bool:
        """Whether DistributedDataParallel was given find_unused_parameters=True."""
        return any(module.allows_unused for module in self.leaves_by_module)

    @cached_property
    def leaves_by_module(self) -> dict[Module, LeafSet]:
        under: dict[Module, LeafSet] = {}
        for leaf in self.facts.leaves.all:
            if leaf.module and not leaf.bit & self.facts.leaves.retired:
                for module in leaf.module.lineage():
                    under[module] = under.get(module, 0) | leaf.bit
        return under

    @cached_property
    def graphs(self) -> list[OpGraph]:
        """The steps that were kept, and the latest. They are copies: the program may run on."""
        kept = dict.fromkeys([*self.facts.graphs, self.facts.latest_graph])
        return [graph.copy() for graph in kept if graph]

    @cached_property
    def ops(self) -> dict[int, Op]:
        """The operations of all those steps."""
        ops = {op.id: op for op in self.facts.leaves.ops.values()}
        for graph in self.graphs:
            ops |= graph.by_id
        return ops

    @cached_property
    def parameters(self) -> LeafSet:
        """The leaves that a user thinks of as parameters: not inputs that happen to need grad."""
        facts = self.facts
        touched = facts.flow.used | facts.flow.used_in_forward | self.held | facts.leaves.watched
        mask = self.held | facts.leaves.watched | facts.grads.ever_stepped
        for leaf in facts.leaves.all:
            if leaf.bit & facts.leaves.retired:
                continue
            if leaf.module and leaf.is_parameter:
                counts = self.leaves_by_module[root_of(leaf.module)] & touched
            elif leaf.is_parameter:
                may_lack_grad = leaf.name and not self.held
                counts = leaf.bit & (facts.flow.used if may_lack_grad else facts.paths.got_gradient)
            else:
                lasting = leaf.name and not (leaf.rewraps or leaf.reuse_count)
                meant = leaf.module or not self.held
                counts = (
                    leaf.bit & facts.flow.used & ~facts.paths.asked_about
                    if lasting and meant
                    else 0
                )
            if counts:
                mask |= leaf.bit
        return mask & ~(self.copies.stand_ins & ~self.held)

    @property
    @once
    def reached(self) -> LeafSet:
        """The leaves that got a gradient, from a backward pass or by assignment to `.grad`."""
        facts = self.facts
        earlier = 0 if facts.clock.full_backwards else facts.leaves.inherited
        # Gradients that were only ever zero do not count, because DDP fills in zeros for none.
        given = union(
            1 << index
            for index in bits(facts.grads.ever_assigned | facts.grads.unrecorded)
            if not (
                (known := facts.history.of.get(index))
                and known.gradient.norm == 0 == known.gradient.peak
            )
        )
        return facts.paths.got_gradient | given | earlier

    @property
    @once
    def expected_to_train(self) -> LeafSet:
        """The leaves that the program set out to train, in the part of it that was traced."""
        facts, optimizers = self.facts, self.facts.optimizers
        loose = union(leaf.bit for leaf in self.leaves(facts.leaves.watched) if leaf.module is None)
        if not optimizers:
            return self.parameters & facts.leaves.trainable
        chosen = [each for each in optimizers if each.steps]
        if not chosen:
            # With several, the block may hold only one's turn, as in half of a GAN's step.
            alone = len(optimizers) == 1 or not self.held & self.reached
            chosen = [o for o in optimizers if alone or o.cleared or o.held & self.reached]
        held = union(each.held for each in chosen)
        originals = self.copies.originals if held & self.copies.stand_ins else 0
        return (held | originals | loose) & facts.leaves.trainable

    @property
    @once
    def none_grad_crashed(self) -> LeafSet:
        """The leaves whose missing gradient made the program fail."""
        crashes = [read for read, _ in self.incidents(NoneRead) if read.crashed and read.subject]
        read = union(
            1 << r.subject.leaf for r in crashes if r.subject and r.subject.leaf is not None
        )
        awaited = union(each.leaves for each, _ in self.incidents(UnfinishedReduction))
        return read | awaited | self._refused_by_scaler()

    def _refused_by_scaler(self) -> LeafSet:
        """`GradScaler.step` raises if the optimizer, whose turn it is, has no gradient at all."""
        facts = self.facts
        if "No inf checks were recorded" not in facts.ending.error:
            return 0
        empty = [each for each in facts.optimizers if not each.held & facts.paths.last_filled]
        return min(empty, key=lambda each: each.last_step).held if empty else 0

    @property
    @once
    def missing_grad(self) -> LeafSet:
        """The leaves that no backward reached, although they should train or are needed."""
        facts = self.facts
        if not facts.clock.full_backwards:
            return 0
        wanted = self.expected_to_train | self.none_grad_crashed & facts.leaves.trainable
        return wanted & ~self.reached & ~facts.paths.had_path


# Flat copies and master weights: an optimizer holds them in place of the model's parameters.


class Copies(NamedTuple):
    """`stand_ins` take the updates that are meant for `originals`."""

    stand_ins: LeafSet
    originals: LeafSet


def copies(facts: Facts) -> Copies:
    held, flat = facts.grads.held, facts.leaves.flat
    parts = union(mask for index, mask in flat.items() if held >> index & 1)
    masters, models = _masters(facts)
    return Copies(union(1 << index for index in flat) | masters, parts | models)


def _masters(facts: Facts) -> Copies:
    """Find master weights, and the model that they stand for.

    Master weights are in no graph, because the program assigns their gradients. They have at least
    as many elements as a model that gets gradients and that no optimizer holds.
    """
    grads, leaves = facts.grads, facts.leaves.all
    in_graph = facts.flow.used_in_forward | facts.paths.had_any_path
    masters = grads.held & grads.ever_assigned & ~in_graph
    if not masters:
        return Copies(0, 0)
    loose = facts.leaves.trainable & ~(grads.held | facts.leaves.retired)
    roots = {
        index: root_of(leaf.module)
        for index in bits(loose)
        if (leaf := leaves[index]).module and leaf.is_parameter and leaf.copy_of is None
    }
    learning = {root for index, root in roots.items() if facts.paths.got_gradient >> index & 1}
    models = union(1 << index for index, root in roots.items() if root in learning)

    ranks = facts.ending.rank[1] if facts.ending.rank else 1
    has_room = elements(facts, masters) * ranks >= elements(facts, models)
    return Copies(masters, models) if models and has_room else Copies(0, 0)


def elements(facts: Facts, mask: LeafSet) -> int:
    return sum(math.prod(facts.leaves.all[index].shape) for index in bits(mask))
