"""Parameters and other leaves: who they are, and which gradients really arrive."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from graphscope._facts.flow import (
    NOTHING_DETACHED,
    CutKind,
    DetachedLeaves,
    LeafSet,
    Module,
    Op,
    Shape,
    bits,
    union,
)
from graphscope._facts.places import Site
from graphscope._facts.record import Facts
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.bus import Bus, ErrorGuard
from graphscope._record.intercept import compat, norms, tensors
from graphscope._record.intercept.norms import DeferredScalar
from graphscope._record.intercept.tensors import add_on_death, drop_on_death
from graphscope._record.state.clock import Clock
from graphscope._record.state.dead_models import DeadModels, FreeIndices
from graphscope._record.state.gradients import GradState
from graphscope._record.state.op_log import OpLog
from graphscope._record.state.storages import Storages


class _Hook:
    """A leaf's gradient hook. It dies with the leaf, and so stands in for a weak reference."""

    __torch_unserializable__ = True  # or pickling the leaf would warn

    def __init__(self, leaves: Leaves, leaf: Leaf) -> None:
        self._leaves = leaves
        self._leaf = leaf

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is None or not self._leaves.guard.active:
            return
        if self._leaves.paused:
            self._leaves.arrived_while_paused |= self._leaf.bit
        elif self._leaf.is_applied:  # its update measures it
            self._leaves.arrivals.append((self._leaf, None))
        else:
            self._leaves.arrived(self._leaf, gradient)


compat.hide_from_dynamo(_Hook.__call__)


@dataclass(slots=True)
class LeafEntry:
    """One live leaf tensor: its record, its Op, and what tells us of its death."""

    leaf: Leaf
    op: Op
    address: int
    finalizers: list[weakref.ref[_Hook]]
    hooks: weakref.ref[dict[object, object]]
    version: int = 0  # when last looked at
    frozen_op: Op | None = None


class Leaves:
    """Knows each live leaf by its `id`, and hooks it to hear of its gradients."""

    def __init__(
        self,
        facts: Facts,
        clock: Clock,
        log: OpLog,
        storages: Storages,
        grads: GradState,
        guard: ErrorGuard,
        bus: Bus,
    ) -> None:
        self.entries: dict[int, LeafEntry] = {}  # by the tensor's id
        self.arrivals: deque[tuple[Leaf, DeferredScalar]] = deque()
        self.paused = False  # while `every=` leaves steps out
        self.arrived_while_paused: LeafSet = 0
        self.guard = guard
        self._facts = facts
        self._clock = clock
        self._log = log
        self._bus = bus
        self._grads = grads
        self._storages = storages
        self._lock = threading.RLock()
        self._free: defaultdict[tuple[Site, Shape | None], FreeIndices] = defaultdict(dict)
        self._dead_models = DeadModels(facts)
        self.arrived = guard.guarded("reading a gradient", self._arrive)

    def _arrive(self, leaf: Leaf, gradient: Tensor) -> None:
        self.arrivals.append((leaf, None if leaf.is_applied else norms.norm(gradient)))
        if not leaf.is_applied:
            self._bus.emit(events.GradientSeen(leaf, gradient, is_arrival=True))

    def pop_received_grads(
        self, mine: LeafSet, zero_filled: LeafSet
    ) -> list[tuple[Leaf, DeferredScalar]]:
        """Count the gradients that the leaves of one backward pass got, and leave the others'.

        `DataParallel` sends zeros to the parameters that no replica used, and those do not count.
        """
        queue = self.arrivals
        everything = [queue.popleft() for _ in range(len(queue))]
        taken = [each for each in everything if each[0].bit & mine & ~zero_filled]
        queue.extend(each for each in everything if not each[0].bit & mine)
        for leaf in dict(taken):
            leaf.backwards += 1
            leaf.waiting += 1
            leaf.got_gradient_in(self._clock.step)
        return taken

    def measure_on_arrival(self, mask: LeafSet) -> None:
        """Take these leaves' norms in the tensor hook too, until their next update."""
        for index in bits(mask):
            self._facts.leaves.all[index].is_applied = False

    def hooked_by_program(self, tensor: Tensor) -> None:
        """Move our hook behind the user's, so that it sees the gradient that they return."""
        hooks = self.entry(tensor).hooks()
        if hooks is not None and self in hooks:
            hooks[self] = hooks.pop(self)

    def watch(self, mask: LeafSet) -> None:
        self._facts.leaves.watched |= mask

    def first_used(self, tensor: Tensor) -> None:
        """An unseen write before now, as DDP's broadcast is, cannot have been an update."""
        if entry := self.entries.get(id(tensor)):
            (entry.version,) = tensors.versions([tensor])

    def note_trainable(self) -> None:
        self._facts.leaves.trainable |= self._facts.leaves.trainable_now

    def retire(self, leaf: Leaf, retired: bool = True) -> None:
        leaves = self._facts.leaves
        leaves.retired = leaves.retired | leaf.bit if retired else leaves.retired & ~leaf.bit

    def find(self, tensor: Tensor) -> Leaf | None:
        entry = self.entries.get(id(tensor))
        return entry.leaf if entry else None

    def op_of(self, tensor: Tensor, site: Site | None = None) -> Op:
        """The leaf as an operand: on the graph, or behind a cut while it is frozen."""
        entry = self.entry(tensor, site)
        if tensor.requires_grad:
            return entry.op
        if entry.frozen_op is None:
            op, leaf = entry.op, entry.leaf
            cut = self._facts.flow.cut(CutKind.FROZEN, "requires_grad = False", leaf.frozen_at)
            cut.note_leaves(leaf.bit)
            detached = {cut: leaf.bit}
            entry.frozen_op = Op(
                op.id, op.name, op.site, None, (), op.shape, 0, detached, leaf=op.leaf
            )
        return entry.frozen_op

    def entry(self, tensor: Tensor, site: Site | None = None) -> LeafEntry:
        entry = self.entries.get(id(tensor))
        if entry is None:
            with self._lock:
                return self.entries.get(id(tensor)) or self._adopt(tensor, site)
        if entry.address != compat.address_of(tensor):
            # After swap_tensors the hooks are still listed, but torch no longer calls them.
            entry.hooks = weakref.ref(compat.revive_hooks(tensor))
            entry.address = compat.address_of(tensor)
            self.moved(tensor, entry.leaf)
        return entry

    def of_all(self, parameters: list[Tensor]) -> list[Leaf]:
        """The leaf of each one's `entry`, without a call for each that is known as it is."""
        known = map(self.entries.get, map(id, parameters))
        return [
            (entry if entry and entry.address == address else self.entry(tensor)).leaf
            for tensor, entry, address in zip(
                parameters, known, map(compat.address_of, parameters), strict=True
            )
        ]

    def alias(self, tensor: Tensor, leaf: Leaf) -> None:
        """Count another tensor as this leaf, as FSDP's gathered parameter is its shard."""
        if (entry := self.entries.get(id(tensor))) is None or entry.leaf is not leaf:
            if entry:
                self.retire(entry.leaf)
                self._unhook(entry)
            self._enter(tensor, leaf, self._facts.leaves.ops[leaf.index], None)

    def part(self, module: Module, name: str, shape: Shape, flat: Leaf) -> tuple[Op, Leaf]:
        """The leaf that a view of a flat one stands for. It may have no tensor of its own."""
        leaves = self._facts.leaves
        if name not in module.slots:
            module.slots[name] = len(leaves.all)
            leaves.all.append(Leaf(len(leaves.all), shape, True, name, module))
            self._new_op(leaves.all[-1], shape)
        leaf = leaves.all[module.slots[name]]
        leaves.trainable_now |= leaf.bit
        leaves.parameters |= leaf.bit
        leaves.flat[flat.index] = leaves.flat.get(flat.index, 0) | leaf.bit
        return leaves.ops[leaf.index], leaf

    def part_arrived(self, leaf: Leaf, gradients: Sequence[Tensor | None]) -> None:
        if gradients[0] is not None:
            self.arrived(leaf, gradients[0])

    def created(self, tensor: Tensor, site: Site, source: Op | None) -> Leaf:
        """Note a leaf made inside the block, from a value that has already left the graph."""
        entry = self.entry(tensor, site)
        leaf = entry.leaf
        leaf.defined, leaf.made = site, entry.op.id
        if not leaf.reuse_count:
            leaf.first_step = self._clock.step_under_way
        entry.op.site = site
        behind = union(source.detached_leaves.values()) if source else 0
        if not source or not behind:
            return leaf
        entry.op.parents = (source.id,)
        if (
            any(map(_is_deepcopy, (cut.site for cut in source.detached_leaves)))
            or source.name == "deepcopy"
        ):
            leaf.copy_of = behind.bit_length() - 1
        elif any(cut.kind is not CutKind.FROZEN for cut in source.detached_leaves):
            leaf.rewraps = True
            entry.op.detached_leaves = self._rewrapped(source.detached_leaves, site)
        return leaf

    def _rewrapped(self, detached: DetachedLeaves, site: Site) -> DetachedLeaves:
        mark = self._facts.flow.cut(CutKind.REWRAP, "new leaf", site)
        behind = union(detached.values())
        mark.note_call(behind, self._clock.tick())
        return {**detached, mark: behind}

    def toggled(self, tensor: Tensor, site: Site) -> None:
        entry = self.entry(tensor)
        leaf, facts = entry.leaf, self._facts
        if not tensor.requires_grad:
            leaf.frozen_at, entry.frozen_op = site, None
            if facts.leaves.trainable_now & leaf.bit:
                leaf.frozen_in = self._clock.step_under_way
        elif not facts.leaves.trainable_now & leaf.bit:
            leaf.thawed = (self._clock.tick(), site)
        self.refresh(tensor, leaf)

    def refresh(self, tensor: Tensor, leaf: Leaf) -> None:
        if tensor.requires_grad:
            self._facts.leaves.trainable_now |= leaf.bit
        else:
            self._facts.leaves.trainable_now &= ~leaf.bit

    def moved(self, tensor: Tensor, leaf: Leaf) -> None:
        """The leaf's values live in another storage now."""
        leaf.shape = tensors.shape_of(tensor)
        self._facts.leaves.ops[leaf.index].dtype = tensors.dtype_name(tensor.dtype)
        self._facts.leaves.devices[leaf.index] = str(tensor.device)
        if (local := compat.local_shard(tensor)) is not tensor and local.shape != tensor.shape:
            self._facts.leaves.shards |= leaf.bit
        if record := self._storages.of(tensor):
            record.leaf = leaf
            if type(offset := tensor.storage_offset()) is int and leaf.is_parameter:
                record.leaves[offset] = leaf
            if leaf.is_parameter:
                record.content = None

    def _adopt(self, tensor: Tensor, site: Site | None) -> LeafEntry:
        facts = self._facts
        shape, is_parameter = tensors.shape_of(tensor), isinstance(tensor, nn.Parameter)
        # The shape tells a line's parameters apart. That of an input changes with the batch.
        key = (site, shape if is_parameter else None) if site else None
        leaf = self._dead_models.take_record(self._free[key]) if key else None
        if leaf:
            leaf.reuse_count += 1
            self._grads.forget(leaf.bit)
        else:
            leaf = Leaf(len(facts.leaves.all), shape, is_parameter)
            facts.leaves.all.append(leaf)
            facts.leaves.parameters |= leaf.bit if is_parameter else 0
        op = self._new_op(leaf, shape)
        self.refresh(tensor, leaf)
        self.moved(tensor, leaf)
        if compat.has_hooks(tensor):
            self._grads.hooked_leaves |= leaf.bit
        if tensor.grad is not None:
            facts.leaves.inherited |= leaf.bit
            self._grads.inherit(leaf.bit)
        return self._enter(tensor, leaf, op, self._free[key] if key else None)

    def _new_op(self, leaf: Leaf, shape: Shape) -> Op:
        op = Op(self._clock.tick(), "leaf", None, None, (), shape, leaf.bit, NOTHING_DETACHED)
        op.leaf = leaf.index
        self._facts.leaves.ops[leaf.index] = op
        self._log.append(op)
        return op

    def _enter(
        self, tensor: Tensor, leaf: Leaf, op: Op, free_indices: FreeIndices | None
    ) -> LeafEntry:
        entries, key = self.entries, id(tensor)
        hook, hooks = _Hook(self, leaf), compat.tensor_hooks(tensor)
        hooks[self] = hook
        finalizers = [drop_on_death(hook, entries, key)]
        if free_indices is not None:
            finalizers.append(add_on_death(hook, free_indices, leaf.index))
        entries[key] = LeafEntry(
            leaf, op, compat.address_of(tensor), finalizers, weakref.ref(hooks)
        )
        (entries[key].version,) = tensors.versions([tensor])
        return entries[key]

    def _unhook(self, entry: LeafEntry) -> None:
        entry.finalizers.clear()
        if (hooks := entry.hooks()) is not None:
            hooks.pop(self, None)

    def release(self) -> None:
        """Take the hooks off. The entries stay, for `why`."""
        for entry in list(self.entries.values()):
            self._unhook(entry)
        self.arrivals.clear()


def can_track(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and not torch.nn.parameter.is_lazy(tensor)


def _is_deepcopy(site: Site | None) -> bool:
    return site is not None and site.via.endswith("__deepcopy__")
