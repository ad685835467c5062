"""What the model is made of: its layers and its buffers."""

from __future__ import annotations

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from types import FrameType

from torch import nn
from torch.nn.modules import module as module_hooks

from graphscope._facts.flow import Module
from graphscope._facts.models import BufferFacts, LayerFacts, Repeat
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, variables
from graphscope._record.intercept.frames import stack
from graphscope._record.intercept.tensors import drop_on_death
from graphscope._record.state.leaves import can_track
from graphscope._record.state.shared import State

_MAX_DISTANCE = 16  # frames between an assignment and the call that builds its module


class Layers(Detector):
    """Notes the call that builds each module with parameters, and containers that repeat one."""

    doing = "following how the model is built"
    writes = (LayerFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(LayerFacts)
        self._met: dict[int, weakref.ref[nn.Module]] = {}
        self._firsts: set[Module] = set()
        self._replaced: dict[Module, tuple[weakref.ref[nn.Module], Site]] = {}

    def start(self, hooks: ExitStack) -> None:
        filled = self.guarded(self._parameter_assigned)
        hooks.enter_context(module_hooks.register_module_parameter_registration_hook(filled))

    def _parameter_assigned(self, module: nn.Module, *_: object) -> None:
        self._meet(module, sys._getframe(1))

    @on(events.ModuleAssigned)
    def assigned(self, event: events.ModuleAssigned) -> None:
        if id(event.child) in self._met:
            self._meet(event.parent, event.frame)
        if event.old is not None and (old := self.state.module_of(event.old)) in self._firsts:
            self._replaced[old] = weakref.ref(event.old), self.state.frames.site(event.frame)

    def _meet(self, module: nn.Module, start: FrameType) -> None:
        """It holds parameters. If it is still being built, the stack shows by which call."""
        if id(module) in self._met:
            return
        self._met[id(module)] = drop_on_death(module, self._met, id(module))
        caller = None
        for frame in itertools.islice(stack(start), _MAX_DISTANCE):
            if frame.f_code.co_name == "__init__":
                if variables.local_variables(frame).get("self") is not module:
                    break
                caller = frame.f_back
        if caller and not (site := self.state.frames.site(caller)).torch_frame:
            self._firsts.add(self._own.built.setdefault(site, self.state.module_of(module)))

    @on(events.VariablesScanned)
    def variables_scanned(self, event: events.VariablesScanned) -> None:
        own = self._own
        own.files |= self.state.frames.files_calling_torch | {
            each.seen_at.file for each in event.variables
        }
        own.replaced = {old: at for old, (alive, at) in self._replaced.items() if alive() is None}
        for module, fact in self.state.modules():
            if compat.has_forward_hooks(module):
                own.hooked.add(fact)
            if fact.classes and any(each.called for each in fact.lineage()):
                own.ran.setdefault(fact.class_name, fact)
            for name, members in _containers(module):
                for member, times in _repeated(members):
                    if known := self._known(member):
                        own.repeats[Repeat(fact, name, known, times)] = None

    def _known(self, member: object) -> Module | Leaf | None:
        if isinstance(member, nn.Module):
            has_parameters = next(nn.Module.parameters(member), None) is not None
            return self.state.module_of(member) if has_parameters else None
        return self.state.leaf_of(member) if isinstance(member, nn.Parameter) else None


def _containers(module: nn.Module) -> Iterator[tuple[str, Iterable[object]]]:
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        yield "", compat.own_modules(module).values()
    elif isinstance(module, nn.ParameterList | nn.ParameterDict):
        yield "", compat.own_parameters(module).values()
    else:
        for name, value in compat.plain_attributes(module):
            if type(value) in (list, tuple):
                yield name, (item for _, item in variables.items(value))


def _repeated(members: Iterable[object]) -> Iterator[tuple[object, int]]:
    trainable = [each for each in members if issubclass(type(each), nn.Module | nn.Parameter)]
    counts = Counter(map(id, trainable))
    for member in trainable:
        if (times := counts.pop(id(member), 0)) > 1:
            yield member, times


_MAX_BUFFERS = 20_000  # a module may be built in every step


class Buffers(Detector):
    """Notes the operation that made each buffer, when its module first runs."""

    doing = "naming buffers"
    writes = (BufferFacts,)

    @on(events.ModuleMet)
    def met(self, event: events.ModuleMet) -> None:
        owners = self.facts.section(BufferFacts).owners
        for name, buffer in compat.own_buffers(event.module).items():
            op = self.state.op_of_data(buffer) if can_track(buffer) else None
            if op and len(owners) < _MAX_BUFFERS:
                owners[op.id] = event.fact, name
