"""Parts of a parameter whose gradient the program sets to zero, and whether they move even so."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphscope._facts.models import MaskedDrift, MaskFacts
from graphscope._facts.places import Place, Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, norms, samples
from graphscope._record.intercept.frames import Owner, owner_of
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_STEPS = 4  # for which one parameter is watched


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
    steps: int = 0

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
        for leaf, sample in event.update.samples.items():
            if leaf.index in self._watches:
                if watch := self._watches[leaf.index]:
                    self._compare(event.update, sample, watch)
            elif site := _hook_site(sample.parameter) or self._edits.get(leaf.bit):
                self._watches[leaf.index] = self._begin(sample, site)

    @on(events.AfterUpdate)
    def after(self, event: events.AfterUpdate) -> None:
        for leaf, sample in event.update.samples.items() if self._watches else ():
            watch = self._watches.get(leaf.index)
            if watch and watch.weights is sample.before and sample.after is not None:
                with compat.no_dispatch():
                    watch.stepped = sample.after != sample.before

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
        drift = MaskedDrift(watch.site, update.fact, _decays(update.optimizer, tensor), 0, 0, 0)
        self.later(counts, functools.partial(self._note, leaf.index, drift))
        watch.steps += 1
        if watch.steps == _STEPS:
            self._end(leaf.index)

    def _note(self, index: int, drift: MaskedDrift, counts: Numbers) -> None:
        masked, let_through, moved = (int(count or 0) for count in counts)
        if masked:
            self._own.drifts[index] = drift._replace(
                masked=masked, let_through=let_through, moved=moved
            )

    def _end(self, index: int) -> None:
        watch, self._watches[index] = self._watches[index], None
        if watch and (hooks := watch.hooks()) is not None:
            hooks.pop(self, None)

    def release(self) -> None:
        for index in list(self._watches):
            self._end(index)


def _hook_site(tensor: Tensor) -> Site | None:
    """Where the first gradient hook that the program has put on this tensor was written."""
    for key, hook in compat.tensor_hooks(tensor).items():
        if type(key) is int:  # as `register_hook` makes them
            code = getattr(getattr(hook, "func", hook), "__code__", None)
            if code and owner_of(code.co_filename) in (Owner.USER, Owner.LIBRARY):
                return Site(Place(code.co_filename, code.co_firstlineno, function=code.co_qualname))
    return None


def _decays(optimizer: Any, tensor: Tensor) -> bool:
    groups = (g for g in optimizer.param_groups if any(p is tensor for p in g["params"]))
    return any(type(rate := g.get("weight_decay")) in (int, float) and rate > 0 for g in groups)
