"""Parameters, and rows of them, that something was to hold still, and whether they move even so."""

from __future__ import annotations

import functools
import linecache
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graphscope._facts.flow import LeafSet, Module, union
from graphscope._facts.history import WeightChange
from graphscope._facts.models import FreezeFacts, FreezeFlag, MaskedDrift, MaskFacts, StaleGradient
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Update
from graphscope._record.intercept import compat, holders, norms, samples
from graphscope._record.intercept.frames import CallSite, Owner, owner_of
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State
from graphscope._source import files, freezing


class Freezes(Detector):
    """Finds the suspects by their attributes, and notes those that an update moves."""

    doing = "checking that frozen parameters stay"
    writes = (FreezeFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(FreezeFacts)
        self._moved: LeafSet = 0
        self._on_aliases: dict[int, FreezeFlag] = {}
        self._settings: dict[CallSite, tuple[FreezeFlag, bool] | None] = {}
        self._flag_names: dict[Module, tuple[int, list[str]]] = {}  # with how many attributes
        self._on_modules: tuple[int, dict[Module, FreezeFlag]] = (-1, {})  # as of which backward

    @on(events.Computed, {"data", "detach"})
    def aliased(self, event: events.Computed) -> None:
        call, source = event.invocation.call, event.sources[0]
        if source is None or source.leaf is None:
            return
        if call not in self._settings:
            self._settings[call] = _setting_at(call.site)
        if setting := self._settings[call]:
            flag, value = setting
            if value:
                self._on_aliases.pop(source.leaf, None)
            else:
                self._on_aliases[source.leaf] = flag

    @on(events.AfterUpdate)
    def after(self, event: events.AfterUpdate) -> None:
        # An update by hand was seen to write, whether or not it was measured.
        changes = event.update.row.changes if event.update.optimizer else None
        for tensor, leaf, cause in self._suspects(event.update):
            gradient = norms.norm(tensor.grad) if isinstance(cause, StaleGradient) else None
            self.after_device_sync([gradient], functools.partial(self._note, changes, leaf, cause))

    def _note(
        self,
        changes: dict[int, WeightChange] | None,
        leaf: Leaf,
        cause: FreezeFlag | StaleGradient,
        gradient: Numbers,
    ) -> None:
        if leaf.bit & self._moved or not (
            changes is None or (leaf.index in changes and changes[leaf.index].step)
        ):
            return
        if isinstance(cause, StaleGradient):
            cause = cause._replace(is_zero=gradient == [0])
        elif cause.site is None and not self._own.files:
            self._own.files = set(_users_files())
        self._moved |= leaf.bit
        self._own.moved[cause] = self._own.moved.get(cause, 0) | leaf.bit

    def _suspects(
        self, update: Update
    ) -> Iterator[tuple[Tensor, Leaf, FreezeFlag | StaleGradient]]:
        grads, on_modules = self.state.grads, self._flagged_modules()
        given = update.unapplied | self.facts.grads.ever_assigned
        stale = grads.present & ~given & ~self.facts.leaves.trainable_now
        if stale := stale & update.leaves:
            stale = union(leaf.bit for p, leaf in update.held if not p.requires_grad) & stale
        for tensor, leaf in update.held:
            cause: FreezeFlag | StaleGradient | None = self._on_aliases.get(leaf.index)
            if stale and stale & leaf.bit and update.fact:
                cause = StaleGradient(leaf.frozen_at, update.fact, is_zero=False)
            elif attributes := vars(tensor):
                names = (n for n, value in attributes.items() if _is_off(n, value))
                cause = next(map(FreezeFlag, names), cause)
            if not cause and on_modules and leaf.module:
                cause = next(filter(None, map(on_modules.get, leaf.module.lineage())), None)
            if cause and not leaf.bit & self._moved:
                yield tensor, leaf, cause

    def _flagged_modules(self) -> dict[Module, FreezeFlag]:
        if self._on_modules[0] != self.facts.clock.backwards:
            found = {
                fact: FreezeFlag(name, fact)
                for module, fact in self.state.modules()
                for name in self._flags_of(module, fact)
                if vars(module).get(name) is False
            }
            self._on_modules = self.facts.clock.backwards, found
        return self._on_modules[1]

    def _flags_of(self, module: nn.Module, fact: Module) -> list[str]:
        """Its attributes are only searched again when it has gained one."""
        known = self._flag_names.get(fact)
        if known is None or known[0] != len(vars(module)):
            plain = compat.plain_attributes(module)
            names = [n for n, value in plain if type(value) is bool and freezing.is_flag(n)]
            known = len(vars(module)), names
            # A loss that is built in every step would pile up.
            if fact.parent or names or compat.own_modules(module):
                self._flag_names[fact] = known
        return known[1]


def _is_off(name: str, value: object) -> bool:
    return value is False and freezing.is_flag(name)


def _setting_at(site: Site) -> tuple[FreezeFlag, bool] | None:
    line = files.line(site.place.file, site.place.line)
    found = freezing.set_on_result(site.place) if "_grad" in line or "state_dict" in line else None
    if found is None:
        return None
    place, name, value = found
    return FreezeFlag(name, None, Site(place, None, site.caller)), value


def _users_files() -> Iterator[str]:
    """The line that sets a flag calls nothing of torch's, so it may be in any of these."""
    loaded = (m for m in list(sys.modules.values()) if type(m) is type(sys))
    cells = filter(files.cell_name, list(linecache.cache))
    paths = {*(vars(module).get("__file__") for module in loaded), *cells}
    return (path for path in paths if isinstance(path, str) and owner_of(path) is Owner.USER)


@dataclass
class _Watch:
    """Samples of one parameter, from the first update before which its gradient was changed."""

    site: Site
    hooks: weakref.ref[dict[object, object]]
    weights: Tensor  # before the last update
    let_through: Tensor  # some update had a gradient for these elements
    masked: Tensor  # backward gave these one, and an update had none
    drifted: Tensor  # an update moved these, and the next found them changed
    arrived: Tensor  # backward gave these one, since the last update
    stepped: Tensor  # the last update moved these

    def arrive(self, gradient: Tensor | None) -> None:
        with compat.no_dispatch():
            if (values := samples.spread_like(gradient, self.weights)) is not None:
                self.arrived = self.arrived | (values != 0)


class MaskedRows(Detector):
    """Watches only the parameters that have a hook of the program's, or whose `.grad` it writes.

    An embedding's unused rows have zero gradients too, so it compares what backward gave with
    what the update got.
    """

    doing = "checking that masked rows stay"
    writes = (MaskFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(MaskFacts)
        self._edits: dict[int, Site] = {}  # since the last backward, by the leaves' mask
        self._watches: dict[int, _Watch | None] = {}  # by the leaf's index; None once it is over

    @on(events.AfterBackward)
    def filled(self, event: events.AfterBackward) -> None:
        self._edits.clear()

    @on(events.GradChanged)
    def changed(self, event: events.GradChanged) -> None:
        if event.leaves & self.state.grads.present and "zero_grad" not in event.site.via:
            self._edits[event.leaves] = event.site.plain

    @on(events.BeforeUpdate)
    def before(self, event: events.BeforeUpdate) -> None:
        has_news = self.state.grads.hooked_leaves or self._edits or self.state.schedule.is_full_step
        for leaf, sample in event.update.samples.items() if has_news or self._watches else ():
            if leaf.index in self._watches:
                if watch := self._watches[leaf.index]:
                    self._compare(event.update, sample, watch)
            elif site := _hook_site(sample.parameter) or self._edits.get(leaf.bit):
                self._watches[leaf.index] = self._begin(sample, site)
                self.examine_next_steps()

    @on(events.AfterUpdate)
    def after(self, event: events.AfterUpdate) -> None:
        for leaf, sample in event.update.samples.items() if self._watches else ():
            watch = self._watches.get(leaf.index)
            if watch and watch.weights is sample.before and sample.change is not None:
                with compat.no_dispatch():
                    watch.stepped = sample.change != 0

    def _begin(self, sample: events.WeightSample, site: Site) -> _Watch | None:
        with compat.no_dispatch():
            weights = sample.before
            if (gradient := samples.spread_like(sample.parameter.grad, weights)) is None:
                return None
            none = torch.zeros_like(weights, dtype=torch.bool)
            hooks = compat.tensor_hooks(sample.parameter)
            watch = _Watch(site, weakref.ref(hooks), weights, gradient != 0, none, none, none, none)
        hook = self.guarded(watch.arrive)
        vars(hook)["__torch_unserializable__"] = True  # or pickling the leaf would warn
        others = dict(hooks)
        hooks.clear()
        hooks.update({self: hook} | others)  # first, to see the gradient before any mask
        return watch

    def _compare(self, update: events.Update, sample: events.WeightSample, watch: _Watch) -> None:
        tensor, leaf, weights = sample.parameter, sample.leaf, sample.before
        with compat.no_dispatch():
            gradient = samples.spread_like(tensor.grad, watch.weights)
            if gradient is None or update.fact is None:
                return
            watch.let_through = watch.let_through | (gradient != 0)
            watch.masked = watch.masked | (watch.arrived & (gradient == 0))
            watch.drifted = watch.drifted | (watch.stepped & (weights != watch.weights))
            watch.weights, watch.arrived = weights, torch.zeros_like(watch.arrived)
            parts = (watch.masked, watch.masked & watch.let_through, watch.masked & watch.drifted)
            counts = [norms.number(part.sum(dtype=torch.float32)) for part in parts]
        drift = MaskedDrift(watch.site, update.fact, _decays(update.optimizer, tensor), 0, 0)
        self.after_device_sync(counts, functools.partial(self._note, leaf.index, drift))
        if not self.state.schedule.is_full_step:
            self._end(leaf.index)

    def _note(self, index: int, drift: MaskedDrift, counts: Numbers) -> None:
        masked, let_through, moved = (int(count or 0) for count in counts)
        if masked:
            self._own.drifts[index] = drift._replace(let_through=let_through, moved=moved)

    def _end(self, index: int) -> None:
        watch, self._watches[index] = self._watches[index], None
        if watch and (hooks := watch.hooks()) is not None:
            hooks.pop(self, None)

    def release(self) -> None:
        for index in list(self._watches):
            self._end(index)


def _hook_site(tensor: Tensor) -> Site | None:
    """Where the first gradient hook that the program has put on this tensor was written."""
    # `register_hook` lists them by number.
    hooks = (hook for key, hook in compat.tensor_hooks(tensor).items() if type(key) is int)
    for place in filter(None, map(holders.place_of, hooks)):
        if owner_of(place.file) in (Owner.USER, Owner.LIBRARY):
            return Site(place._replace(end_line=None))
    return None


def _decays(optimizer: Any, tensor: Tensor) -> bool:
    groups = (g for g in optimizer.param_groups if any(p is tensor for p in g["params"]))
    return any(type(rate := g.get("weight_decay")) in (int, float) and rate > 0 for g in groups)
