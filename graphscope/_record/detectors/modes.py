"""Whether dropout and BatchNorm ran in `train()` or `eval()`, and how their results were used."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torch import nn

from graphscope._facts import operations
from graphscope._facts.flow import Cut, CutKind, LeafSet, Module, Op
from graphscope._facts.incidents import (
    DropoutLost,
    DroppedInEval,
    ModeFacts,
    TrainedInEval,
    UntrainedPass,
)
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, patches, variables
from graphscope._record.intercept.frames import stack
from graphscope._record.intercept.operators import Invocation
from graphscope._record.state.shared import State
from graphscope._source import files

_TRAIN = nn.Module.train.__code__
_ROOM = 1024  # modules, before the dead ones are looked for
_GRAD_OFF = (CutKind.NO_GRAD, CutKind.INFERENCE)
# torch takes these only in eval().
_FAST_PATHS = {"transformer_encoder_layer_fwd", "native_multi_head_attention"}
_DROPS = operations.DROPOUTS | {operations.FUSED_ATTENTION}


@dataclass(eq=False, slots=True)
class _Switch:
    """One call of `eval()`, and the first pass after it."""

    site: Site
    module: Module
    function: CodeType  # that made the call
    flipped: bool
    first_pass: int | None = None
    pass_was_inside: bool = False  # that function
    validated: bool | None = None  # that pass had no backward; settled at the next backward


class Modes(Detector):
    """Follows each layer with dropout or running statistics from one mode to the other."""

    doing = "following train() and eval()"
    writes = (TrainedInEval, UntrainedPass, DroppedInEval, DropoutLost, ModeFacts)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(ModeFacts)
        self._switches: dict[Module, _Switch] = {}  # the last that reached each module
        self._trained_in: dict[Module, bool] = {}  # whether it is meant to train in train()
        self._ran: dict[Module, tuple[Op, bool]] = {}  # on the graph, since the last backward
        self._differentiated: list[tuple[_Switch, Module, Op, LeafSet]] = []  # last, in eval()
        self._cuts: set[Cut] = set()
        self._rates: dict[tuple[Site, Module], float] = {}  # of dropout, when it was last on
        self._overwritten: set[tuple[Site, Module]] = set()  # with 0, during an evaluation
        self._room = _ROOM

    def start(self, hooks: ExitStack) -> None:
        # `eval()` calls this method too, and both reach every submodule through it.
        hooks.enter_context(patches.watch(nn.Module, "train", self.guarded(self._switched)))

    def _switched(self, module: nn.Module, mode: bool = True) -> None:
        if mode and not self._switches:
            return
        fact = self.state.module_of
        if mode:
            self._switches.pop(fact(module), None)
            return
        caller = _caller(sys._getframe(3), module)  # past the guard and the patch
        if caller.f_code is not _TRAIN:
            site = self.state.frames.site(caller).plain
            self._switches[fact(module)] = _Switch(
                site, fact(module), caller.f_code, module.training
            )
        elif switch := self._switches.get(fact(caller.f_locals["self"])):
            self._switches[fact(module)] = switch

    @on(events.Computed, {"batch_norm", *_DROPS, *operations.SEQUENCE_LAYERS, *_FAST_PATHS})
    def computed(self, event: events.Computed) -> None:
        invocation = event.invocation
        is_on = _is_on(invocation)
        if is_on is None:
            return
        op = event.op or event.sources[0]  # in eval(), dropout hands its operand back
        layer = (event.op and event.op.module) or self.state.running_module(invocation.frame)
        if is_on and invocation.operator.name != "batch_norm":
            self._note_dropout(invocation, layer, event.op)
        if layer is None:
            return
        switch = None if is_on else self._switches.get(layer)
        if switch and switch.first_pass is None:
            switch.first_pass = op.id if op and op.leaves else -1
            switch.pass_was_inside = _is_running(switch.function, invocation.frame)
        if op and op.leaves:
            if layer.parent or layer.classes:  # not one that is built anew in each pass
                self._ran[layer] = op, is_on
        elif op and is_on and op.gradless and self._trained_in.get(layer):
            self._note_pass(invocation, layer, op)

    @on(events.Computed, _DROPS)
    def follow_rate(self, event: events.Computed) -> None:
        """Find a `forward` that sets `self.p = 0` in eval(). A schedule would do so in train()."""
        invocation, rate = event.invocation, _rate(event.invocation)
        layer = self.state.running_module(invocation.frame) if rate or self._rates else None
        if layer is None or not (layer.parent or layer.classes):
            return
        key, op = (invocation.call.site, layer), event.op or event.sources[0]
        if rate:
            self._rates[key] = rate
            self._overwritten.discard(key)
        elif key in self._rates and (module := _owner(invocation.frame)) is not None:
            numbers = [v for _, v in compat.plain_attributes(module) if type(v) is float]
            if not module.training and 0 in numbers and self._rates[key] not in numbers:
                self._overwritten.add(key)
            elif module.training:
                if key in self._overwritten and op:
                    step = self.state.clock.step_under_way
                    self.report(DropoutLost(key[0], self._rates[key], layer, op, step), op)
                del self._rates[key]

    def _note_dropout(self, invocation: Invocation, layer: Module | None, op: Op | None) -> None:
        site, name = invocation.call.site, invocation.operator.name
        by_layer = site.torch_frame is not None
        if by_layer and (layer is None or name not in operations.DROPOUTS or _is_registered(layer)):
            return
        owner = _owner(invocation.frame)
        if owner is None or owner.training:
            return
        if by_layer or name == operations.FUSED_ATTENTION or _leaves_mode_out(invocation):
            self.report(DroppedInEval(site, name, by_layer, self.state.module_of(owner), op), op)

    def _note_pass(self, invocation: Invocation, layer: Module, op: Op) -> None:
        cuts = [cut for cut in op.detached_leaves if cut.kind in _GRAD_OFF]
        # Inside a model that is in eval(), it was either switched on by hand, or cannot be off.
        if cuts and self._switches.keys().isdisjoint(layer.lineage()):
            cut = max(cuts, key=lambda each: each.latest)
            keeps = invocation.operator.name == "batch_norm"
            self._cuts.add(cut)
            self.report(UntrainedPass(cut.site, cut, keeps, layer, op), op)

    @on(events.Computed, {"eq", "mean", "sum", *operations.LOSSES})
    def scored(self, event: events.Computed) -> None:
        op = event.op
        if not self._cuts or op is None or op.leaves:
            return
        source = event.sources[0]
        if op.name in ("mean", "sum") and (
            op.shape or not source or source.name not in operations.ERRORS
        ):
            return
        for cut in self._cuts.intersection(op.detached_leaves):
            self._own.scored.setdefault(cut, event.invocation.call.site)

    @on(events.AfterBackward)
    def after_backward(self, event: events.AfterBackward) -> None:
        if event.backward is None or not event.backward.is_full:
            return
        root = event.backward.root
        ran, self._ran, self._differentiated = self._ran, {}, []
        for layer, (op, is_on) in ran.items():
            if op.id < root.oldest_op_id or op.leaves & ~root.leaves:
                continue
            switch = None if is_on else self._switches.get(layer)
            if switch and self._was_left_on(switch, layer, root):
                self._differentiated.append((switch, layer, op, root.leaves))
                is_on = True
            self._trained_in[layer] = is_on or self._trained_in.get(layer, False)

    def _was_left_on(self, switch: _Switch, layer: Module, root: Op) -> bool:
        """Whether this `eval()` was for a validation, and the layer is meant to train otherwise."""
        if switch.validated is None:
            switch.validated = (
                switch.first_pass is not None and switch.first_pass < root.oldest_op_id
            )
        # With no training before it, the sign is that the function which validated has returned.
        is_helper = switch.pass_was_inside and not _is_running(switch.function, sys._getframe())
        return switch.validated and self._trained_in.get(layer, switch.flipped and is_helper)

    @on(events.AfterUpdate)
    def updated(self, event: events.AfterUpdate) -> None:
        step, reported = self.state.clock.step, set()
        for switch, layer, op, reach in self._differentiated:
            if (mask := reach & event.update.leaves) and switch not in reported:
                reported.add(switch)
                self.report(TrainedInEval(switch.site, switch.module, layer, op, mask, step), op)
        if len(self._switches) + len(self._trained_in) > self._room:  # models are made and dropped
            alive = {fact for _, fact in self.state.modules()}
            self._switches = {m: each for m, each in self._switches.items() if m in alive}
            self._trained_in = {m: each for m, each in self._trained_in.items() if m in alive}
            self._room = _ROOM + 4 * len(alive)


def _is_on(invocation: Invocation) -> bool | None:
    """Whether the call behaves as in training. None if the two modes are alike for it."""
    name, args, kwargs = invocation.operator.name, invocation.args, invocation.kwargs
    if name in _FAST_PATHS:
        return False
    if name == operations.FUSED_ATTENTION:
        return True if _rate(invocation) else None
    if name in operations.SEQUENCE_LAYERS:
        at = next((at for at, value in enumerate(args) if type(value) is float and value), None)
        return None if at is None else bool(kwargs.get("training", args[at + 1] is True))
    if name == "batch_norm":
        matters = len(args) > 1 and args[1] is not None and kwargs.get("momentum") != 0
        return kwargs.get("training") if matters or not kwargs.get("training") else None
    return kwargs.get("training") if kwargs.get("p") else None


def _rate(dropout: Invocation) -> float:
    args, kwargs = dropout.args, dropout.kwargs
    is_attention = dropout.operator.name == operations.FUSED_ATTENTION
    rate = args[4] if is_attention and len(args) > 4 else kwargs.get("dropout_p", kwargs.get("p"))
    return rate if type(rate) is float else 0.0


def _leaves_mode_out(invocation: Invocation) -> bool:
    """Whether the program left `training` at its default, and did not ask for dropout in eval().

    torch fills in the default before the call can be seen, so this reads the call's source, and
    looks up the object that it calls in case that is a `functools.partial`.
    """
    name, place = invocation.operator.name, invocation.call.site.place
    _, call = files.find(place) or (None, None)
    function: object = getattr(nn.functional, name, None)
    if not isinstance(call, ast.Call) or not inspect.isfunction(function):
        return False
    keywords = {each.arg for each in call.keywords}
    if None in keywords or any(isinstance(each, ast.Starred) for each in call.args):
        return False
    frame = next(each for each in stack(invocation.frame) if each.f_code.co_filename == place.file)
    called: Any = _look_up(call.func, frame)
    positional = len(call.args)
    while type(called) is functools.partial:
        keywords.update(called.keywords)
        called, positional = called.func, positional + len(called.args)
    if called is not function and files.called_name(call) != name:
        return False  # the call is made through something that may have passed `training`
    given = [*keywords, *list(inspect.signature(function).parameters)[:positional]]
    return "training" not in given


def _look_up(node: ast.expr, frame: FrameType) -> object:
    """The value of `a.b["c"]` in a frame, or None if finding it would run the program's code."""
    match node:
        case ast.Name(id=name):
            return variables.local_variables(frame).get(name, frame.f_globals.get(name))
        case ast.Attribute(value=owner, attr=name):
            found = inspect.getattr_static(_look_up(owner, frame), name, None)
            return found.__func__ if type(found) is staticmethod else found
        case ast.Subscript(value=container, slice=ast.Constant(value=key)):
            return dict(variables.items(_look_up(container, frame))).get(f"[{key!r}]")
    return None


def _is_registered(layer: Module) -> bool:
    """Whether `eval()` on its model reaches it."""
    return layer.parent is not None and not any(m.in_plain_container for m in layer.lineage())


def _is_running(function: CodeType, frame: FrameType) -> bool:
    return any(each.f_code is function for each in stack(frame))


def _caller(start: FrameType, module: nn.Module) -> FrameType:
    """Who switched this module, past its own `eval` and any `train` that overrides torch's."""
    for frame in stack(start):
        code = frame.f_code
        is_own = (
            code is not _TRAIN and code.co_name in ("train", "eval") and _self_of(frame) is module
        )
        if not is_own and code.co_filename != patches.__file__:
            return frame
    return start


def _owner(start: FrameType) -> nn.Module | None:
    """The module whose own code asked for dropout, however that was called."""
    modules = (each for each in map(_self_of, stack(start)) if each is not None)
    return next((each for each in modules if not type(each).__module__.startswith("torch.")), None)


def _self_of(frame: FrameType) -> nn.Module | None:
    if frame.f_code.co_varnames[:1] != ("self",):
        return None
    found = variables.local_variables(frame).get("self")
    return found if issubclass(type(found), nn.Module) else None
