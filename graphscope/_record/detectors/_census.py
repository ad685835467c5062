"""A census of live tensors: how many storages and nodes each of the program's holders keeps."""

from __future__ import annotations

import bisect
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import TypeAlias

import torch
from torch import Tensor, UntypedStorage, nn

from graphscope._facts.flow import BEFORE_THE_TRACE, Op
from graphscope._facts.memory import Holder
from graphscope._facts.places import Place
from graphscope._record.detectors._tensors import (
    last_node,
    maker_of,
    saved_tensors,
    source_of,
    storages_of,
)
from graphscope._record.detectors._trends import LEVELS
from graphscope._record.intercept import compat, errors, holders, nodes, tensors
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.holders import Address, Reference
from graphscope._record.view import View

MAX_NODES = 200_000
_ASKED_IF_FREED = 64  # nodes of each graph

# A holder's address; or the hook of a cycle; or None, for tensors whose holder was not found.
Key: TypeAlias = Address | Place | None


@dataclass(slots=True)
class Share:
    """What one tensor keeps alive, and no older tensor does."""

    op: Op | None
    size: int = 0  # in bytes
    saved: int = 0  # those of them that its graph has saved
    nodes: int = 0
    turns: int = 0  # that its nodes were made in
    is_spent: bool = False  # a backward has freed a part of its graph


@dataclass
class Stock:
    """What one holder keeps. It refers to nothing of the program's."""

    shares: list[Share] = field(default_factory=list)
    count: int = 0  # of the items that lead to a tensor; for a chain, of its nodes
    holder: Holder | None = None
    is_chain: bool = False
    rises: int = 0  # in a row, from census to census

    @property
    def size(self) -> int:
        return sum(each.size for each in self.shares)

    @property
    def saved(self) -> int:
        return sum(each.saved for each in self.shares)

    @property
    def nodes(self) -> int:
        return sum(each.nodes for each in self.shares)

    @property
    def ops(self) -> list[Op]:
        return [each.op for each in self.shares if each.op]

    @property
    def members(self) -> set[int]:
        """The ids of the operations that made its tensors; for a chain, that of the oldest."""
        return {op.oldest_op_id if self.is_chain else op.id for op in self.ops}

    def has_grown_from(self, earlier: Stock) -> bool:
        """A list that is filled afresh in each step has not, even if it is longer each time."""
        has_kept = not earlier.ops or not self.members.isdisjoint(earlier.members)
        return self.count > earlier.count and self.is_chain == earlier.is_chain and has_kept


class Census:
    """Counts each storage and each node once. It holds them, so it is dropped after `take`."""

    def __init__(self, state: View, marks: Sequence[int]) -> None:
        """`marks` are the times that divide the past into turns."""
        self._state = state
        self._marks = list(marks)
        self._storages: set[UntypedStorage] = set()
        self._nodes: set[Node] = set()

    def take(self, frames: Iterable[FrameType]) -> dict[Key, Stock]:
        found = holders.search(frames, self._state.frames)
        stocks = dict(self._held(found))
        for hook, tensor in self._unreached():
            if hook or (found.is_complete and len(self._nodes) < MAX_NODES):
                share = self._share_of(tensor)
                if share.size or share.nodes:
                    stock = stocks.setdefault(hook, Stock())
                    stock.shares.append(share)
                    stock.count += 1
        return stocks

    def _held(self, found: holders.Search) -> Iterator[tuple[Key, Stock]]:
        containers: dict[Reference, tuple[set[Reference], list[Share]]] = {}
        for reference in sorted(found.tensors, key=self._precedence):
            share, path = self._share_of(reference.value), list(reference.path())
            is_parameter = issubclass(type(reference.value), nn.Parameter)
            is_bounded = is_parameter or any(_is_bounded(each.value) for each in path)
            if is_bounded or not (share.size or share.nodes):
                continue
            if share.turns >= LEVELS - 1:
                growing = replace(share, size=share.saved)  # the tensor itself stays as it is
                chain = Stock([growing], share.nodes, found.describe(reference), is_chain=True)
                yield holders.address_of(reference), chain
            for item, container in itertools.pairwise(path):
                if container.length is not None and not _is_namespace(container.value):
                    items, shares = containers.setdefault(container, (set(), []))
                    items.add(item)
                    shares.append(share)
        for container, (items, shares) in containers.items():
            count = len(items) + max((container.length or 0) - holders.MAX_ITEMS, 0)
            yield holders.address_of(container), Stock(shares, count, found.describe(container))

    def _precedence(self, reference: Reference) -> tuple[int, int]:
        """A total is older than the mean that is computed from it, and so it gets the graph.

        A tensor with several names goes to the longest container that it is in.
        """
        op = source_of(self._state, reference.value)
        longest = max(each.length or 0 for each in reference.path())
        return op.id if op else BEFORE_THE_TRACE, -longest

    def _share_of(self, tensor: Tensor) -> Share:
        share = Share(source_of(self._state, tensor), self._size_of(tensor))
        graph, turns = self._new_nodes(tensor), set()
        for node in graph:
            share.saved += sum(map(self._size_of, saved_tensors(self._state, node)))
            if op := self._state.op_of_node(node):
                turns.add(bisect.bisect(self._marks, op.id))
        share.size += share.saved
        share.nodes, share.turns = len(graph), len(turns)
        if graph and self._state.may_read_slots():
            asked = {*graph[:_ASKED_IF_FREED], *graph[-_ASKED_IF_FREED:]}
            refusals = (error for node in asked for error in compat.unpack_errors(node))
            share.is_spent = any(errors.FREED in error for error in refusals)
        return share

    def _new_nodes(self, tensor: Tensor) -> list[Node]:
        found, todo = [], deque(filter(None, [last_node(tensor)]))
        while todo and len(self._nodes) < MAX_NODES:
            if (node := todo.popleft()) not in self._nodes:
                self._nodes.add(node)
                found.append(node)
                todo += nodes.inputs(node)
        return found

    def _size_of(self, tensor: Tensor) -> int:
        new = set(storages_of(tensor)) - self._storages
        self._storages |= new
        record = self._state.storage_record(tensor) if new else None
        if record and record.leaf and record.leaf.is_parameter:
            return 0
        return sum(storage.nbytes() for storage in new)

    def _unreached(self) -> list[tuple[Place | None, Tensor]]:
        """The results that the search did not come by, each with its cycle's hook, cycles first."""
        found = []
        for tensor in holders.all_tensors():
            if not self._storages.issuperset(storages_of(tensor)):
                hook = self._cycle_through(tensor)
                if hook or maker_of(self._state, tensor):
                    found.append((hook, tensor))
        return sorted(found, key=lambda pair: pair[0] is None)

    def _cycle_through(self, tensor: Tensor) -> Place | None:
        """A pack hook that returns a result as it is has the result's own node hold it.

        That cycle runs through C++, where Python's collector cannot follow it.
        """
        node = last_node(tensor)
        if node is None or not self._state.may_read_slots():
            return None
        packed = tensors.gather(value for _, value in compat.saved_values(node))
        if not any(each is tensor for each in packed):
            return None
        return next(filter(None, map(holders.place_of, compat.unpack_hooks(node))), None)


def _is_namespace(value: object) -> bool:
    """The globals that a runner hands to `exec` are a dict, but their variables are no pile."""
    return type(value) is dict and "__builtins__" in value


def _is_bounded(value: object) -> bool:
    """A window and the state of one of torch's optimizers have a limit by design."""
    kind = type(value)
    if issubclass(kind, deque):
        return deque.maxlen.__get__(value) is not None
    return issubclass(kind, torch.optim.Optimizer) and kind.__module__.startswith("torch.")
