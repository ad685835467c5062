"""Whether each parameter and buffer ends the block as the block found it."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from graphscope._facts import operations
from graphscope._facts.flow import Module
from graphscope._facts.models import ChecksumFacts
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, samples
from graphscope._record.intercept.checksums import PendingChecksum, checksum
from graphscope._record.state.leaves import can_track
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_LARGE = 2**16  # elements
_Sums = dict[str, str | None]


class Checksums(Detector):
    """Reads each tensor twice: when the block meets it, and when a report is made.

    The block meets a module at its first call. A parameter from before the block is met earlier if
    something writes to it, as `load_state_dict` does.
    """

    doing = "checking what has changed"
    writes = (ChecksumFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(ChecksumFacts)
        self._early: dict[Leaf, PendingChecksum | None] = {}  # from before a write
        self._samples: dict[tuple[Module, str], PendingChecksum | None] = {}  # at the first reading
        self._new_buffers: Any = WeakIdKeyDictionary()  # by module, the names that the block added

    def start(self, hooks: ExitStack) -> None:
        replaced = self.guarded(self._parameter_assigned)
        hooks.enter_context(module_hooks.register_module_parameter_registration_hook(replaced))
        replaced = self.guarded(self._buffer_assigned)
        hooks.enter_context(module_hooks.register_module_buffer_registration_hook(replaced))

    def _parameter_assigned(self, module: nn.Module, name: str, _: object) -> None:
        old = compat.own_parameters(module).get(name)
        leaf = None if old is None else self.state.leaf_of(old)
        if leaf and leaf.made < 0:
            self._meet(module, self.state.module_of(module))

    def _buffer_assigned(self, module: nn.Module, name: str, _: object) -> None:
        if name not in compat.own_buffers(module):
            self._new_buffers.setdefault(module, set()).add(name)
        elif name not in self._new_buffers.get(module, ()):
            self._meet(module, self.state.module_of(module))

    @on(events.BeforeWrite)
    def before_write(self, event: events.BeforeWrite) -> None:
        self._read_early(event.leaf, event.tensor)

    @on(events.Computed, operations.SHARES_MEMORY)
    def shared_with_numpy(self, event: events.Computed) -> None:
        """A write through the array would not be seen."""
        record = self.state.storage_record(tensor := event.operands[0])
        for leaf in record.leaves_in(tensor) if record else ():
            self._read_early(leaf, tensor)

    def _read_early(self, leaf: Leaf, tensor: Tensor) -> None:
        if leaf.made < 0 and leaf not in self._early and leaf.module not in self._own.first:
            self._early[leaf] = checksum(tensor) if tensor.shape == leaf.shape else None

    @on(events.ModuleMet)
    def met(self, event: events.ModuleMet) -> None:
        self._meet(event.module, event.fact)

    def _meet(self, module: nn.Module, fact: Module) -> None:
        if fact in self._own.first:
            return
        leaves = list(map(self.state.leaf_of, compat.own_parameters(module).values()))
        # A layer that is built in every step would pile up, and has nothing to stay as.
        if leaves:
            is_rebuilt = any(leaf and leaf.reuse_count for leaf in leaves)
        else:
            is_rebuilt = not self.state.schedule.is_full
        if is_rebuilt:
            return
        pending, new = {}, self._new_buffers.get(module, ())
        for name, tensor in _tensors(module).items():
            if (leaf := self.state.leaf_of(tensor)) in self._early:
                pending[name] = self._early[leaf]
            elif not leaf and name not in new and self._was_written(tensor):
                pending[name] = None  # a buffer is not known as one until its module is met
            else:
                pending[name] = None if fact.sharded else checksum(tensor)
                self._samples[fact, name] = None if fact.sharded else _of_sample(tensor)
        self._note(pending, fact, self._own.first)

    def _was_written(self, buffer: Tensor) -> bool:
        record = self.state.storage_record(buffer)
        return bool(record and (record.writes or record.is_shared_with_numpy))

    @on(events.VariablesScanned)
    def variables_scanned(self, event: events.VariablesScanned) -> None:
        """A wrapper that is never called is only found among the variables."""
        called = (module for module, _ in self.state.modules())
        for each in (*called, *(variable.value for variable in event.variables)):
            if issubclass(type(each), DistributedDataParallel):
                wrapper: DistributedDataParallel = each  # type: ignore[assignment]
                inner = compat.wrapped_module(wrapper)
                while inner is not None and (further := compat.wrapped_module(inner)) is not None:
                    inner = further
                if inner is not None and not vars(wrapper).get("parameters_to_ignore"):
                    self._own.replicated[self.state.module_of(inner)] = self.state.module_of(
                        wrapper
                    )

    @on(events.Finishing)
    def finishing(self, event: events.Finishing) -> None:
        self._own.last.clear()
        for module, fact in self.state.modules():
            if fact in self._own.first:
                tensors = _tensors(module).items()
                pending = {name: self._read_again(fact, name, t) for name, t in tensors}
                self._note(pending, fact, self._own.last)

    def _read_again(self, fact: Module, name: str, tensor: Tensor) -> PendingChecksum | None:
        """A changed sample shows that the tensor has changed. Only ranks need more than that."""
        if fact.sharded:
            return None
        before = self._samples.get((fact, name)) if self.facts.ending.rank is None else None
        now = _of_sample(tensor) if before else None
        return now if now and now != before else checksum(tensor)

    def _note(
        self, pending: dict[str, PendingChecksum | None], fact: Module, into: dict[Module, _Sums]
    ) -> None:
        if pending:
            into[fact] = dict.fromkeys(pending)
        for name, each in pending.items():
            if each:
                self.after_device_sync(
                    each.numbers, functools.partial(_came, into[fact], name, each)
                )

    def release(self) -> None:
        self._early.clear()
        self._new_buffers.clear()


def _of_sample(tensor: Tensor) -> PendingChecksum | None:
    """None unless the tensor is large, and can be read without waiting for a device."""
    with compat.no_dispatch():
        sample = samples.spread(tensor) if tensor.is_cpu and tensor.numel() > _LARGE else None
    return None if sample is None else checksum(sample)


def _came(sums: _Sums, name: str, pending: PendingChecksum, numbers: Numbers) -> None:
    sums[name] = pending.text(numbers)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    owned = {**compat.own_parameters(module), **compat.own_buffers(module)}
    return {name: each for name, each in owned.items() if can_track(each)}
