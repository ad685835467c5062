"""The optimizers in sight: where each was built, and what it holds."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Parameter

from graphscope._facts.flow import LeafSet
from graphscope._facts.places import Site
from graphscope._facts.record import Facts
from graphscope._facts.training import Leaf, Optimizer
from graphscope._record.intercept import compat
from graphscope._record.intercept.tensors import drop_on_death
from graphscope._record.state.gradients import GradState
from graphscope._record.state.leaves import Leaves, can_track


@dataclass
class OptimizerRecord:
    """One optimizer object. Its fact is settled late, when all its groups have been added."""

    optimizer: weakref.ref[torch.optim.Optimizer]
    created: Site | None = None
    made: int = -1
    fact: Optimizer | None = None
    steps: int = 0


class Optimizers:
    """Knows each live optimizer by its `id`. `Updates` and `scan_variables` add to it."""

    def __init__(self, facts: Facts, leaves: Leaves, grads: GradState) -> None:
        self._facts = facts
        self._leaves = leaves
        self._grads = grads
        self._known: dict[int, OptimizerRecord] = {}
        self._unsettled: list[OptimizerRecord] = []
        self._by_origin: dict[tuple[Site, LeafSet], Optimizer] = {}

    def __iter__(self) -> Iterator[tuple[torch.optim.Optimizer, Optimizer]]:
        for record in list(self._known.values()):
            if record.fact and (optimizer := record.optimizer()) is not None:
                yield optimizer, record.fact

    def record(self, optimizer: torch.optim.Optimizer) -> OptimizerRecord:
        known, key = self._known, id(optimizer)
        if key not in known:
            known[key] = OptimizerRecord(drop_on_death(optimizer, known, key))
        return known[key]

    def fact(self, optimizer: object) -> Optimizer | None:
        record = self._known.get(id(optimizer))
        return record.fact if record else None

    def held(self, optimizer: torch.optim.Optimizer) -> list[tuple[Tensor, Leaf]]:
        parameters = _parameters(optimizer)
        return list(zip(parameters, self._leaves.of_all(parameters), strict=True))

    def all_held(self) -> list[tuple[Tensor, Leaf]]:
        return [pair for optimizer, _ in self for pair in self.held(optimizer)]

    def built(self, optimizer: torch.optim.Optimizer, site: Site, now: int) -> None:
        record = self.record(optimizer)
        if record.created is None and record.fact is None:
            record.created, record.made = site, now
            self._unsettled.append(record)

    def register(self, optimizer: torch.optim.Optimizer, *, active: bool) -> Optimizer:
        record = self.record(optimizer)
        held = twice = 0
        for _, leaf in self.held(optimizer):
            twice |= held & leaf.bit
            held |= leaf.bit
        if record.fact is None:
            record.fact = new = Optimizer(
                type(optimizer).__name__, held, record.created, record.made
            )
            new.is_torchs = type(optimizer).__module__.startswith("torch.")
            if record.created:
                record.fact = self._by_origin.setdefault((record.created, held), new)
            if record.fact is new:
                self._facts.optimizers.append(new)
        record.fact.held |= held
        record.fact.twice |= twice
        record.fact.active |= active
        self._grads.hold(held)
        return record.fact

    def found(self, optimizer: torch.optim.Optimizer) -> None:
        """One among the user's variables counts if the block used something that it holds."""
        seen = self._facts.flow.used | self._facts.flow.used_in_forward
        leaves = map(self._leaves.find, _parameters(optimizer))
        if any(leaf and leaf.bit & seen for leaf in leaves):
            self.register(optimizer, active=False)

    def settle(self) -> None:
        """Register those that the block has built."""
        waiting, self._unsettled = self._unsettled, []
        for record in waiting:
            if record.fact is None and (optimizer := record.optimizer()):
                self.register(optimizer, active=True)

    def release(self) -> None:
        for record in list(self._known.values()):
            for parameter in _parameters(record.optimizer()):
                compat.drop_empty_hooks(parameter)


def _parameters(optimizer: torch.optim.Optimizer | None) -> list[Tensor]:
    return [
        each
        for group in getattr(optimizer, "param_groups", ())
        for each in group["params"]
        if (type(each) is Parameter or can_track(each)) and each.is_leaf
    ]
