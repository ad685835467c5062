"""Saved-tensor hooks, for the operations whose nodes will not say what they saved.

Most nodes show their slots, and those are read only once something is wrong. Hooks are the last
resort because any hook switches torch's version check off. They are pushed around one operation
at a time, and either pack as torch itself would or hand over to the hooks already in force.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from graphscope._facts import gaps
from graphscope._facts.flow import BEFORE_THE_TRACE, Shape
from graphscope._facts.incidents import Bypass
from graphscope._facts.record import Facts
from graphscope._record import events
from graphscope._record.bus import Bus, ErrorGuard
from graphscope._record.intercept import compat, tensors
from graphscope._record.intercept.operators import Operator
from graphscope._record.state.clock import Clock
from graphscope._record.state.storages import StorageRecord, Storages, storage_of

SAVES = "graphscope.saves"


@dataclass(eq=False)
class CheckpointRegion:
    """One checkpointed call. Its recompute stops at its last save."""

    pack: int
    last_save: int = BEFORE_THE_TRACE


class Save(NamedTuple):
    """A tensor that went through a pack hook. Its node's metadata keeps this."""

    record: StorageRecord
    shape: Shape
    version: int
    checked: bool  # torch will compare versions
    region: CheckpointRegion | None


class HookScope(saved_tensors_hooks):
    """The hooks around one operation, and what they saw."""

    saves: list[Save]


class PackHooks:
    """Makes the hooks that `Operations` pushes around one operation."""

    def __init__(
        self, facts: Facts, clock: Clock, storages: Storages, guard: ErrorGuard, bus: Bus
    ) -> None:
        self._facts = facts
        self._clock = clock
        self._storages = storages
        self._region = CheckpointRegion(0)
        self.met_hooks = False
        self._emit = guard.guarded("following a checkpoint", bus.emit)
        self._note = guard.guarded("noting a saved tensor", self._note_save)

    def may_read_slots(self) -> bool:
        """Not if that might run someone's unpack hook."""
        if compat.SLOTS_SHOW_HOOKS or not (self.met_hooks or self._facts.has_untraced_ops):
            return True
        self._facts.gap(gaps.UNREADABLE_SLOTS)
        return False

    def scope(self, operator: Operator, operands: list[Tensor]) -> HookScope | None:
        """The hooks that this operation needs, if any."""
        foreign = compat.foreign_hooks()
        self.met_hooks |= foreign is not None
        if foreign is None and not (operator.saves_operands and _hides(operator, operands)):
            return None
        if not compat.may_push_hooks():
            return None
        saves: list[Save] = []
        scope = self._delegating(operator, saves, *foreign) if foreign else self._checking(saves)
        scope.saves = saves
        return scope

    def _checking(self, saves: list[Save]) -> HookScope:
        note = self._note

        def pack(tensor: Tensor) -> Any:
            note(saves, tensor, None, None)
            hooks = saved_tensors_hooks(pack, _UNPACK)
            hooks.__exit__()
            try:
                return compat.save_as_torch_does(tensor)
            finally:
                hooks.__enter__()

        return HookScope(pack, _UNPACK)

    def _delegating(
        self,
        operator: Operator,
        saves: list[Save],
        theirs: Callable[[Tensor], Any],
        unpack: Callable[[Any], Tensor],
    ) -> HookScope:
        note, emit = self._note, self._emit
        recomputes = getattr(theirs, "__module__", None) == "torch.utils.checkpoint"

        def pack(tensor: Tensor) -> Any:
            packed = theirs(tensor)
            note(saves, tensor, theirs, packed)
            if recomputes:
                emit(events.CheckpointPacked(operator.name, tensor, packed, self._region))
            return packed

        if not recomputes:
            return HookScope(pack, unpack)

        @functools.wraps(unpack)
        def recomputed(packed: Any) -> Tensor:
            tensor = unpack(packed)
            emit(events.CheckpointUnpacked(tensor, packed))
            return tensor

        return HookScope(pack, recomputed)

    def _note_save(self, saves: list[Save], tensor: Tensor, theirs: Any, packed: Any) -> None:
        region = None
        if getattr(theirs, "__module__", None) == "torch.utils.checkpoint":
            if self._region.pack != id(theirs):
                self._region = CheckpointRegion(id(theirs))
            region = self._region
            region.last_save = self._clock.tick()
        elif getattr(theirs, "__module__", None) == __name__:
            theirs = None  # an outer trace's, which packs as torch does
        elif theirs:
            storage = storage_of(tensor)
            if not any(storage_of(kept) is storage for kept in tensors.gather([packed])):
                return  # the hook took a copy, which no write can reach
        if record := self._storages.of(tensor):
            if theirs:
                record.bypass = record.bypass or Bypass.HOOKS
            (version,) = tensors.versions([tensor])
            saves.append(Save(record, tensors.shape_of(tensor), version, not theirs, region))


_UNPACK = methodcaller("unpack")


def _hides(operator: Operator, operands: list[Tensor]) -> bool:
    if not compat.CAN_PACK or not any(operand.requires_grad for operand in operands):
        return False
    return (
        not operator.in_place
        or operator.name == "setitem"
        or compat.base_of(operands[0]) is not None
    )
