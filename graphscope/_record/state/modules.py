"""The tree of modules, and which of them is running.

The running module is read off the stack. Forward hooks would be simpler, but global ones make
`torch.compile` warn, and those on a module turn off the transformer fast path.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from graphscope._facts.flow import Module, ModuleCall
from graphscope._facts.places import ClassSource
from graphscope._facts.record import Facts
from graphscope._record import events
from graphscope._record.bus import Bus
from graphscope._record.intercept import compat, tensors, variables
from graphscope._record.intercept.frames import Frames, Owner, owner_of, stack
from graphscope._record.intercept.tensors import drop_on_death
from graphscope._record.state.leaves import Leaves, can_track

_MAX_DISTANCE = 10  # frames between an operation and its module's call
_MAX_NESTING = 32  # frames between a call and the call around it
_OUTSIDE_TORCH = (Owner.USER, Owner.LIBRARY)


class Modules:
    """Knows each live module by its `id`, with its place in its tree."""

    def __init__(self, facts: Facts, bus: Bus, frames: Frames, leaves: Leaves) -> None:
        self._bus = bus
        self._facts = facts
        self._frames = frames
        self._leaves = leaves
        self._key = f"graphscope.call.{id(self)}"
        self._classes: dict[int, tuple[tuple[ClassSource, ...], weakref.ref[type]]] = {}
        self._known: dict[int, tuple[Module, weakref.ref[nn.Module]]] = {}

    def __iter__(self) -> Iterator[tuple[nn.Module, Module]]:
        for fact, reference in list(self._known.values()):
            if (module := reference()) is not None:
                yield module, fact

    def fact(self, module: nn.Module) -> Module:
        known, key = self._known, id(module)
        if key not in known:
            kind: type = type(module)
            collection = isinstance(module, nn.ModuleList | nn.ModuleDict)
            fact = Module(kind.__name__, classes=self._sources(kind), is_collection=collection)
            known[key] = fact, drop_on_death(module, known, key)
        return known[key][0]

    def _sources(self, kind: type) -> tuple[ClassSource, ...]:
        """By `id`, as a class may hold a model: a parametrization makes one for each layer."""
        known, key = self._classes, id(kind)
        if key not in known:
            known[key] = class_sources(kind), drop_on_death(kind, known, key)
        return known[key][0]

    def running(self, start: FrameType) -> Module | None:
        call = self.current_call(start)
        return call.module if call else None

    def current_call(
        self, start: FrameType | None, distance: int = _MAX_DISTANCE
    ) -> ModuleCall | None:
        call_code, frame = compat.MODULE_CALL, start
        for _ in range(distance):
            if frame is None:
                break
            if frame.f_code is call_code:
                # This frame's snapshot is harmless: it only holds the call's own arguments. And it
                # lasts exactly as long as the call, so it is where the call's record is kept.
                variables = frame.f_locals
                call: ModuleCall = variables.get(self._key) or self._begin_call(frame, variables)
                if call.module.sharded:
                    self._match_gathered(variables["self"], call.module)
                return call
            frame = frame.f_back
        return None

    def _begin_call(self, frame: FrameType, variables: dict[str, Any]) -> ModuleCall:
        module, caller = variables["self"], frame.f_back or frame
        known = self._known.get(id(module))
        fact = known[0] if known and known[0].called else self._first_call(module, frame)
        parent = self.current_call(frame.f_back, _MAX_NESTING) if fact.parent else None
        call = variables[self._key] = ModuleCall(fact, self._frames.site(caller), parent)
        if parent is None and not _has_graph(variables["args"]):
            self._bus.emit(events.ForwardBegan(call, module, variables["args"]))
        return call

    @staticmethod
    def inside_forward(start: FrameType) -> bool:
        return any(frame.f_code is compat.MODULE_CALL for frame in stack(start))

    def _first_call(self, module: nn.Module, start: FrameType) -> Module:
        calls = [frame for frame in stack(start) if frame.f_code is compat.MODULE_CALL]
        caller = None
        for frame in reversed(calls):
            each = frame.f_locals["self"]
            fact = self.fact(each)
            if fact.called is None:
                if fact.parent is None and caller is None and _has_parameters(each):
                    self._find_owner(each, frame)
                if fact.parent is None and caller is not None and _has_parameters(each):
                    self.register(caller)  # it may have been added since
                if fact.parent is None or caller is None:
                    self.register(each)
                fact.called = self._frames.site(frame.f_back or frame)
            caller = each
        self._link_leaves(module, self.fact(module))
        return self.fact(module)

    def _find_owner(self, module: nn.Module, start: FrameType) -> None:
        """A model's method other than `forward`, such as `training_step`, may be calling it."""
        for frame in stack(start):
            code = frame.f_code
            if code.co_varnames[:1] == ("self",) and owner_of(code.co_filename) in _OUTSIDE_TORCH:
                holder = variables.local_variables(frame).get("self", frame)
                if issubclass(type(holder), nn.Module) and any(
                    m is module for m in holder.modules()
                ):
                    self.register(holder)

    def meet(self, start: FrameType) -> None:
        """Learn the running modules now, before FSDP takes the shards out of their slots."""
        frame = next((f for f in stack(start) if f.f_code is compat.MODULE_CALL), None)
        if frame is not None:
            self.running(frame)

    def register(self, root: nn.Module) -> Module:
        """Learn a module's whole tree, with what hides in its plain lists and dicts."""
        root = self._unwrapped(root)
        seen = {id(root)}
        todo: list[nn.Module] = [root]
        hidden: list[tuple[Module, str, object]] = []
        while todo:
            while todo:  # depth first, so that a tied weight has its name in `named_parameters()`
                module = todo.pop()
                fact, children = self.fact(module), []
                self._link_leaves(module, fact)
                for name, child in list(compat.own_modules(module).items()):
                    if child is not None and id(child) not in seen:
                        seen.add(id(child))
                        children.append(self._link(child, fact, name, plain=False))
                todo += reversed(children)
                hidden += [(fact, name, value) for name, value in _plain_holdings(module)]
            for holder, name, value in hidden:
                if isinstance(value, nn.Module) and id(value) not in seen:
                    seen.add(id(value))
                    if self.fact(value).parent in (None, holder):
                        todo.append(self._link(value, holder, name, plain=True))
                elif isinstance(value, Tensor):
                    self._link_plain_tensor(value, holder, name)
            hidden = []
        return self.fact(root)

    def _link(self, child: nn.Module, parent: Module, name: str, *, plain: bool) -> nn.Module:
        child = self._unwrapped(child)
        fact = self.fact(child)
        if fact not in parent.lineage():
            fact.parent, fact.name, fact.in_plain_container = parent, name, plain
        return child

    def _link_leaves(self, module: nn.Module, fact: Module) -> None:
        # By its class as it is now: `fully_shard` swaps that for another.
        fact.sharded = type(module).__name__.startswith("FSDP") or bool(
            fact.parent and fact.parent.sharded
        )
        if fact.sharded:
            self._match_gathered(module, fact)
        for name, parameter in list(compat.own_parameters(module).items()):
            # Under functional_call the slots hold stand-ins, which are not the module's own.
            if isinstance(parameter, nn.Parameter) and can_track(parameter):
                leaf = self._leaves.entry(parameter).leaf
                leaf.is_parameter = True  # a DTensor only becomes one after it is first seen
                self._leaves.retire(leaf, False)
                if leaf.module is None or leaf.in_plain_container or leaf.reuse_count:
                    leaf.module, leaf.name, leaf.in_plain_container = fact, name, False
                fact.slots.setdefault(name, leaf.index)
        self._bus.emit(events.ModuleMet(module, fact))

    def _link_plain_tensor(self, tensor: Tensor, holder: Module, name: str) -> None:
        if can_track(tensor) and tensors.is_true_leaf(tensor) and tensor.is_leaf:
            leaf = self._leaves.entry(tensor).leaf
            if leaf.module is None:
                leaf.module, leaf.name, leaf.in_plain_container = holder, name, True

    def _match_gathered(self, module: nn.Module, fact: Module) -> None:
        """FSDP fills a module's slots with shards or with gathered tensors, by turns."""
        for name, parameter in compat.own_parameters(module).items():
            if name in fact.slots and isinstance(parameter, nn.Parameter):
                self._leaves.alias(parameter, self._facts.leaves.all[fact.slots[name]])

    def _unwrapped(self, module: nn.Module) -> nn.Module:
        """The module inside torch's wrappers, with a note of what they do to it."""
        while (inner := compat.wrapped_module(module)) is not None:
            if compat.is_compiled(module):
                self.fact(inner).compiled = True
            elif getattr(module, "find_unused_parameters", False):
                self.fact(inner).allows_unused = True
            module = inner
        return module

    def note_classes(self) -> None:
        for module, fact in self:
            fact.compiled |= compat.is_compiled(module)
            fact.scripted = isinstance(module, torch.jit.ScriptModule)
            fact.newer_class = _newer_definition(type(module))

    def contains_known(self, module: nn.Module) -> bool:
        """Whether any part of it took part in the block."""
        involved = self._facts.flow.used | self._facts.grads.held | self._facts.leaves.watched
        todo, seen = [module], {id(module)}
        for part in todo:
            known = self._known.get(id(part))
            if known and known[0].called:
                return True
            for parameter in compat.own_parameters(part).values():
                leaf = self._leaves.find(parameter)
                if leaf and leaf.bit & involved:
                    return True
            children = [
                c for c in compat.own_modules(part).values() if c is not None and id(c) not in seen
            ]
            seen.update(map(id, children))
            todo += children
        return False

    # torch calls these two just before it sets a module's attribute.

    def module_assigned(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        fact = self.fact(child)
        in_container = isinstance(parent, nn.Sequential | nn.ModuleList | nn.ModuleDict)
        if fact.defined is None and not in_container and compat.wrapped_module(child) is None:
            fact.defined = self._frames.site(sys._getframe())
        old = compat.own_modules(parent).get(name)
        if old is not None and old is not child:
            before = dict(old.named_parameters())
            for path, parameter in child.named_parameters():
                self._replace(before.get(path, next(iter(before.values()), None)), parameter)

    def parameter_assigned(self, module: nn.Module, name: str, new: Tensor | None) -> None:
        self._replace(compat.own_parameters(module).get(name), new)

    def _replace(self, old: Tensor | None, new: Tensor | None) -> None:
        if old is new or not all(isinstance(t, nn.Parameter) and can_track(t) for t in (old, new)):
            return
        assert old is not None and new is not None
        was = self._leaves.entry(old).leaf
        self._leaves.retire(was)
        self._leaves.entry(new).leaf.replaces = was.index

    def release(self) -> None:
        for module, _ in self:
            for parameter in compat.own_parameters(module).values():
                if can_track(parameter):
                    compat.drop_empty_hooks(parameter)


def _has_graph(inputs: tuple[object, ...]) -> bool:
    """An input with a graph continues a forward pass, as the state of a recurrent cell does."""
    for each in inputs:
        if (type(each) is Tensor and each.requires_grad) or (
            type(each) is tuple and _has_graph(each)
        ):
            return True
    return False


def _newer_definition(kind: type) -> ClassSource | None:
    """The class that its name stands for now, if its cell has been run again with other code."""
    home = sys.modules.get(kind.__module__)
    current = vars(home).get(kind.__qualname__) if home else None
    if current is kind or not isinstance(current, type) or _code_of(current) == _code_of(kind):
        return None
    return next(iter(class_sources(current)), None)


def _code_of(kind: type) -> list[object]:
    codes = (each.__code__ for each in vars(kind).values() if isinstance(each, FunctionType))
    return [(code.co_code, code.co_names, code.co_consts) for code in codes]


def _has_parameters(module: nn.Module) -> bool:
    children = (child for child in compat.own_modules(module).values() if child is not None)
    return any(p is not None for p in compat.own_parameters(module).values()) or any(
        map(_has_parameters, children)
    )


def _plain_holdings(module: nn.Module) -> Iterator[tuple[str, object]]:
    for name, value in compat.plain_attributes(module):
        if issubclass(type(value), Tensor):
            yield name, value
        for subscript, item in variables.items(value):
            yield name + subscript, item
            yield from ((name + subscript + inner, part) for inner, part in variables.items(item))


def class_sources(kind: type) -> tuple[ClassSource, ...]:
    """Where a class and its bases outside torch were written; by their methods, for notebooks."""
    found = []
    for cls in kind.__mro__:
        for member in vars(cls).values():
            if isinstance(member, FunctionType) and member.__qualname__.startswith(
                cls.__qualname__
            ):
                file = member.__code__.co_filename
                if (owner := owner_of(file)) in _OUTSIDE_TORCH:
                    found.append(ClassSource(file, cls.__name__, owner is Owner.LIBRARY))
                    break
    return tuple(found)
