"""What each optimizer's steps had to work with, and whether the next forward pass saw them."""

from __future__ import annotations

import sys

from graphscope._facts.flow import LeafSet, Op
from graphscope._facts.incidents import StaleCast, StepWithoutGradients
from graphscope._facts.places import Place, Site
from graphscope._facts.training import Optimizer, StepFacts, Tally
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Update
from graphscope._record.intercept import compat, nodes
from graphscope._record.state.shared import State


class Steps(Detector):
    """Counts the steps that had nothing to apply, and the optimizers that start afresh."""

    doing = "following an optimizer's steps"
    writes = (StepFacts, StepWithoutGradients)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(StepFacts)
        self._loss_of_nothing_held: Op | None = (
            None  # the last loss, if it reached nothing that is held
        )
        self._updated: dict[Site | None, list[int]] = {}  # by a new optimizer: its leaves' ops
        self._last_use: dict[Optimizer, tuple[int, int]] = {}

    @on(events.AfterBackward)
    def filled(self, event: events.AfterBackward) -> None:
        if event.backward and event.backward.accumulates:
            self._loss_of_nothing_held = (
                None if event.filled & self.facts.grads.held else event.backward.root
            )

    @on(events.BeforeUpdate)
    def before(self, event: events.BeforeUpdate) -> None:
        if optimizer := event.update.optimizer:
            event.update.notes[self] = bool(optimizer.state)

    @on(events.AfterUpdate)
    def after(self, event: events.AfterUpdate) -> None:
        update = event.update
        if update.fact:
            self._own.with_closure |= update.leaves if update.backwards > 1 else 0
            if not update.unapplied:
                self._empty(update, update.fact)
            self._note_rebuild(update, update.fact)
            self._note_discarded(update, update.fact)

    @on(events.UnrecordedUpdate)
    def unrecorded(self, event: events.UnrecordedUpdate) -> None:
        if event.update.fact and not event.update.unapplied:
            self._own.empty[event.update.fact] += 1

    def _note_discarded(self, update: Update, fact: Optimizer) -> None:
        """Count updates whose leaves are built again before anything has used their new values."""
        if not update.is_first:
            self._own.discarded.pop(fact.created, None)
            self._updated.pop(fact.created, None)
            return
        ops = self.facts.leaves.ops
        earlier, self._updated[fact.created] = (
            self._updated.get(fact.created),
            [ops[leaf.index].id for _, leaf in update.held],
        )
        # A copy, or a model that is loaded from another, carries on from where that one is.
        are_new = all(
            leaf.is_parameter and leaf.copy_of is None and leaf.overwritten < leaf.made
            for _, leaf in update.held
        )
        if earlier and are_new and self.state.log.graph.by_id.keys().isdisjoint(earlier):
            self._own.discarded.setdefault(fact.created, Tally()).add(update.leaves)
        else:
            self._own.discarded.pop(fact.created, None)

    def _empty(self, update: Update, fact: Optimizer) -> None:
        self._own.empty[fact] += 1
        if not update.leaves & self.facts.grads.ever_filled:
            self._own.early.add(fact)
        if not update.leaves & self.facts.paths.last_filled:
            self._own.beside[fact] = self._own.beside.get(fact, 0) | self.facts.paths.last_filled
        root, held = self._loss_of_nothing_held, update.leaves & self.facts.leaves.trainable_now
        if root and root.id > self.state.clock.last_update:
            detached = tuple(
                (cut, mask & held) for cut, mask in root.detached_leaves.items() if mask & held
            )
            self.report(StepWithoutGradients(update.site, detached))

    def _note_rebuild(self, update: Update, fact: Optimizer) -> None:
        """Count a new optimizer that takes up the same training, with its state gone."""
        optimizer, leaves = update.optimizer, [leaf for _, leaf in update.held]
        lives = sum(leaf.reuse_count for leaf in leaves)
        last_time, last_lives = self._last_use.get(fact, (None, None))
        self._last_use[fact] = (self.state.now(), lives)
        if optimizer is None or last_time is None or last_lives != lives:
            return
        if not update.is_first or update.notes.get(self):
            return
        reloaded = any(max(leaf.overwritten, leaf.initialised) > last_time for leaf in leaves)
        searches = update.backwards > 1  # as LBFGS does, all by itself
        if not reloaded and not searches and any(optimizer.state.values()):
            self._own.fresh_starts[fact] += 1


class StaleCasts(Detector):
    """Walks a graph only if an update has run inside an autocast block, whose cache outlives it."""

    doing = "looking for stale copies of weights"
    writes = (StaleCast,)
    _updated: LeafSet = 0
    _first_node = 0  # the sequence number after that update
    _update: tuple[Site, tuple[Place, ...]] | None = None

    @on(events.AfterUpdate)
    def updated(self, event: events.AfterUpdate) -> None:
        if event.update.unapplied and compat.autocast_may_cache():
            self._updated |= event.update.unapplied
            self._first_node = compat.sequence_number()
            self._update = event.update.site, self.state.frames.callers(sys._getframe(1))

    @on(events.BeforeBackward)
    def before(self, event: events.BeforeBackward) -> None:
        this, stale = event.backward, 0
        if not (self._update and this.root.leaves & self._updated):
            return
        for node, op, _ in nodes.walk(this.nodes, self.state.key):
            is_old = compat.sequence_number_of(node) < self._first_node
            if (
                is_old
                and op
                and op.id > self.state.clock.last_update
                and nodes.name_of(node) == "ToCopy"
            ):
                source = self.state.op_of_edge(nodes.pin(node)[0][0])
                stale |= source.leaves if source and source.leaf is not None else 0
        if stale & self._updated:
            self.report(StaleCast(self._update[0], stale & self._updated, self._update[1]))
        self._updated &= ~this.root.leaves
