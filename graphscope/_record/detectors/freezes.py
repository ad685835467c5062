"""Parameters that something was to hold still, and whether an update moves them."""

from __future__ import annotations

import functools
import linecache
import sys
from collections.abc import Iterator

from torch import Tensor, nn

from graphscope._facts.flow import LeafSet, Module, union
from graphscope._facts.models import Flag, FreezeFacts, StaleGradient
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Update
from graphscope._record.intercept import compat, norms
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
        self._on_aliases: dict[int, Flag] = {}
        self._settings: dict[CallSite, tuple[Flag, bool] | None] = {}
        self._flag_names: dict[Module, tuple[int, list[str]]] = {}  # with how many attributes
        self._on_modules: tuple[int, dict[Module, Flag]] = (-1, {})  # as of which backward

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
        changes = event.update.changes if event.update.optimizer else None
        for tensor, leaf, cause in self._suspects(event.update):
            gradient = norms.norm(tensor.grad) if isinstance(cause, StaleGradient) else None
            self.later([gradient], functools.partial(self._note, changes, leaf, cause))

    def _note(
        self,
        changes: dict[Leaf, events.WeightChange] | None,
        leaf: Leaf,
        cause: Flag | StaleGradient,
        gradient: Numbers,
    ) -> None:
        if leaf.bit & self._moved or not (
            changes is None or (leaf in changes and changes[leaf].step)
        ):
            return
        if isinstance(cause, StaleGradient):
            cause = cause._replace(is_zero=gradient == [0])
        elif cause.site is None and not self._own.files:
            self._own.files = set(_users_files())
        self._moved |= leaf.bit
        self._own.moved[cause] = self._own.moved.get(cause, 0) | leaf.bit

    def _suspects(self, update: Update) -> Iterator[tuple[Tensor, Leaf, Flag | StaleGradient]]:
        grads, on_modules = self.state.grads, self._flagged_modules()
        given = update.unapplied | self.facts.grads.ever_assigned
        stale = grads.present & ~given & ~self.facts.leaves.trainable_now
        if stale := stale & update.leaves:
            stale = union(leaf.bit for p, leaf in update.held if not p.requires_grad) & stale
        for tensor, leaf in update.held:
            cause: Flag | StaleGradient | None = self._on_aliases.get(leaf.index)
            if stale and stale & leaf.bit and update.fact:
                cause = StaleGradient(leaf.frozen_at, update.fact, is_zero=False)
            elif attributes := vars(tensor):
                names = (n for n, value in attributes.items() if _is_off(n, value))
                cause = next(map(Flag, names), cause)
            if not cause and on_modules and leaf.module:
                cause = next(filter(None, map(on_modules.get, leaf.module.lineage())), None)
            if cause and not leaf.bit & self._moved:
                yield tensor, leaf, cause

    def _flagged_modules(self) -> dict[Module, Flag]:
        if self._on_modules[0] != self.facts.clock.backwards:
            found = {
                fact: Flag(name, fact)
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
            if fact.parent or names:  # a loss that is built in every step would pile up
                self._flag_names[fact] = known
        return known[1]


def _is_off(name: str, value: object) -> bool:
    return value is False and freezing.is_flag(name)


def _setting_at(site: Site) -> tuple[Flag, bool] | None:
    line = files.line(site.place.file, site.place.line)
    found = freezing.set_on_result(site.place) if "_grad" in line or "state_dict" in line else None
    if found is None:
        return None
    place, name, value = found
    return Flag(name, None, Site(place, None, site.caller)), value


def _users_files() -> Iterator[str]:
    """The line that sets a flag calls nothing of torch's, so it may be in any of these."""
    loaded = (m for m in list(sys.modules.values()) if type(m) is type(sys))
    cells = filter(files.cell_name, list(linecache.cache))
    paths = {*(vars(module).get("__file__") for module in loaded), *cells}
    return (path for path in paths if isinstance(path, str) and owner_of(path) is Owner.USER)
