"""A running count of the live storages, which remembers what was alive when it was highest."""

from __future__ import annotations

import itertools
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from types import FrameType

import torch
from torch import Tensor, UntypedStorage, nn

from graphscope._facts.flow import Shape
from graphscope._facts.memory import Allocation, Category
from graphscope._facts.places import Site
from graphscope._record.detectors._tensors import maker_of, saved_tensors, storages_of, whole_of
from graphscope._record.intercept import holders, nodes, tensors
from graphscope._record.intercept.compat import Node
from graphscope._record.view import View

_NEVER = float("inf")


@dataclass(eq=False, slots=True)
class Entry:
    """One storage. Its times are the ledger's own."""

    storage: weakref.ref[UntypedStorage]
    device: torch.device
    size: int
    shape: Shape
    site: Site | None
    made: int
    name: str = ""
    category: Category = Category.OTHER
    saved: float = _NEVER  # when a node first saved it in this step
    released: float = _NEVER  # when the last of those nodes ran

    def as_of(self, time: int) -> Allocation:
        is_saved = self.category is Category.OTHER and self.saved <= time <= self.released
        category = Category.SAVED if is_saved else self.category
        return Allocation(category, self.site, self.shape, self.size, self.name)


class Ledger:
    """Follows each storage that it is shown with a weak reference, and counts it once."""

    def __init__(self, state: View) -> None:
        self.now = itertools.count().__next__
        self._state = state
        self._entries: dict[int, Entry] = {}  # by the storage's id
        self._totals: Counter[torch.device] = Counter()
        # The callback of a weak reference must run no Python code, so it only fills this queue.
        self._dead: deque[weakref.ref[UntypedStorage]] = deque()
        self._keys: dict[int, int] = {}  # of `_entries`, by the id of the weak reference
        self._marked = -1  # the time
        self._freed_since: list[Entry] = []  # of those that were alive then

    def add(
        self, tensor: Tensor, site: Site | None, category: Category | None = None
    ) -> list[Entry]:
        """Follow a tensor's storages. `site` made those that are new to the ledger."""
        self._settle()
        entries = []
        for storage in storages_of(tensor):
            entry = self._entries.get(id(storage))
            if entry is None or entry.size != storage.nbytes():
                shape = tensors.shape_of(whole_of(tensor))
                entry = self._enter(storage, storage.nbytes(), shape, site)
            entry.category = category or entry.category
            entries.append(entry)
        return entries

    def _enter(self, storage: UntypedStorage, size: int, shape: Shape, site: Site | None) -> Entry:
        reference = weakref.ref(storage, self._dead.append)
        entry = Entry(reference, storage.device, size, shape, site, self.now())
        if before := self._remove(id(storage)):
            entry.site, entry.name, entry.category = before.site, before.name, before.category
        self._entries[id(storage)], self._keys[id(reference)] = entry, id(storage)
        self._totals[entry.device] += size
        return entry

    def _remove(self, key: int | None) -> Entry | None:
        entry = None if key is None else self._entries.pop(key, None)
        if entry:
            del self._keys[id(entry.storage)]
            self._totals[entry.device] -= entry.size
            if entry.made < self._marked:
                self._freed_since.append(entry)
        return entry

    def _settle(self) -> None:
        while self._dead:
            self._remove(self._keys.get(id(self._dead.popleft())))

    def resize(self, storage: UntypedStorage, size: int) -> None:
        """FSDP frees a gathered weight by resizing its storage to nothing."""
        self._settle()
        if entry := self._entries.get(id(storage)):
            self._enter(storage, size, entry.shape, entry.site)

    def add_found(self, tensor: Tensor, otherwise: Site | None = None) -> list[Entry]:
        """Follow a tensor that was made earlier, by a line that the record may know."""
        op = maker_of(self._state, tensor)
        leaf = self._state.leaf_of(tensor)
        is_parameter = isinstance(tensor, nn.Parameter) or bool(leaf and leaf.is_applied)
        site = op.site if op else otherwise
        return self.add(tensor, site, Category.PARAMETERS if is_parameter else None)

    def add_needed(self, tensor: Tensor, site: Site | None = None) -> list[Entry]:
        """Follow a tensor that an operation at `site` has saved for backward."""
        entries = self.add_found(tensor, site)
        for entry in entries:
            entry.saved, entry.released = min(entry.saved, self.now()), _NEVER
        return entries

    def add_saved(self, node: Node, site: Site | None) -> list[Entry]:
        """Follow what a node keeps for backward, which includes results that no line names."""
        saved = saved_tensors(self._state, node)
        return [entry for tensor in saved for entry in self.add_needed(tensor, site)]

    def add_graphs(self, roots: Iterable[Node]) -> None:
        graph = nodes.by_op(roots, self._state.key)
        for op in sorted(graph, key=attrgetter("id")):
            for node in graph[op]:
                self.add_saved(node, op.site)

    def add_parameter(self, parameter: Tensor, site: Site | None = None) -> None:
        """`site` made its gradient."""
        self.add_found(parameter)
        if parameter.grad is not None:
            self.add(parameter.grad, site, Category.GRADIENTS)

    def add_state(self, optimizer: torch.optim.Optimizer, site: Site | None = None) -> None:
        for state in list(optimizer.state.values()):
            for tensor in tensors.gather(state.values() if isinstance(state, dict) else [state]):
                self.add(tensor, site, Category.OPTIMIZER_STATE)

    def add_reachable(self, frames: Iterable[FrameType]) -> None:
        """Follow all that the program's variables hold, and the graphs behind that."""
        roots, optimizers = set(), {}
        for found in holders.search(frames, self._state.frames).tensors:
            tensor = found.value
            for entry in self.add_found(tensor):
                entry.name = entry.name or found.name
            if (node := nodes.node_of(whole_of(tensor))) is not None:
                roots.add(node)
            elif tensor.is_leaf:
                self.add_parameter(tensor)
            for each in found.path():
                if issubclass(type(each.value), torch.optim.Optimizer):
                    optimizers[id(each.value)] = each.value
        for optimizer in optimizers.values():
            self.add_state(optimizer)
        self.add_graphs(roots)

    def fullest(self) -> tuple[torch.device, int]:
        """The device that holds the most, and its total. The CPU counts if there is no other."""
        self._settle()
        totals = [pair for pair in self._totals.items() if pair[1]] or [(torch.device("cpu"), 0)]
        return max(totals, key=lambda pair: (pair[0].type != "cpu", pair[1]))

    def mark(self) -> None:
        """Remember this moment. It costs nothing until the moment's storages are asked for."""
        self._settle()
        self._marked, self._freed_since = self.now(), []

    def marked(self, device: torch.device) -> Iterator[Allocation]:
        """What was alive on a device at the latest mark."""
        for entry in [*self._entries.values(), *self._freed_since]:
            if entry.made < self._marked and entry.device == device and entry.size:
                yield entry.as_of(self._marked)

    def end_step(self) -> None:
        """A tensor that outlives the step, such as a fixed batch, is saved afresh in the next."""
        self._marked, self._freed_since = -1, []
        for entry in self._entries.values():
            if entry.released != _NEVER:
                entry.saved = entry.released = _NEVER


def allocator_figure(device: torch.device, name: str) -> int | None:
    """`memory_allocated` or `max_memory_allocated`, if the device has it. Neither waits for it."""
    figure = getattr(getattr(torch, device.type, None), name, None)
    return int(figure(device)) if figure else None
