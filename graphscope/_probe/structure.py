"""The detector that probes the model's structure."""

from __future__ import annotations

import contextlib
import os
from typing import TypeAlias

from graphscope._facts import operations, probing
from graphscope._facts.flow import BEFORE_THE_TRACE, LeafSet, Op
from graphscope._facts.places import Site
from graphscope._facts.probing import BatchSizes, Collapses, FutureLeak, Mixing, SkippedToken
from graphscope._probe import notes
from graphscope._probe.collapse import CollapseProbe
from graphscope._probe.future import FutureProbe, Shift, find_shifts
from graphscope._probe.mixing import MixingProbe, may_mix_samples
from graphscope._probe.notes import Clues
from graphscope._probe.replay import SHARDED, Replay
from graphscope._probe.step import Output, Step
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Backward
from graphscope._record.intercept import compat, nodes, patches
from graphscope._record.state.shared import State

_MAX_OPERATIONS = 50_000  # between two backward passes
_MAX_STRUCTURES = 16
_TRIANGLES = operations.named("tril triu")

# The line of a backward, and those of all the operations behind it.
_Structure: TypeAlias = tuple[Site, frozenset[Site | None]]


class Structure(Detector):
    """Probes each structure of a loss once, in a full step, and again while that leaves doubt.

    The probes need notes of every operation of the forward pass. So a structure that first shows
    in a pass without notes is probed the next time that it comes.
    """

    doing = "probing the model's structure"
    writes = (Mixing, BatchSizes, FutureLeak, SkippedToken, Collapses)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._clues = Clues()
        self._noted = 0  # operations, since the last backward
        self._takes_notes = True
        self._last_unnoted = BEFORE_THE_TRACE - 1
        self._probed: dict[_Structure, LeafSet] = {}  # with the parameters that each had
        self._doubted: set[_Structure] = set()  # these are probed again after the next update
        self._again: set[_Structure] = set()
        self._waiting: dict[_Structure, Site] = {}  # for a pass with notes, by their backward
        self._in_doubt = False  # of the structure that is being probed

    def start(self, hooks: contextlib.ExitStack) -> None:
        self.inspect_all_ops()
        loading = self.guarded(self._clues.loading)
        hooks.enter_context(patches.watch(compat.LoaderIterator, "__init__", loading))

    @on(events.Computed, _TRIANGLES)
    def masked(self, event: events.Computed) -> None:
        self._clues.masked(event.invocation.call.site)

    @on(events.Computed, {"view", "reshape"})
    def reshaped(self, event: events.Computed) -> None:
        if self._takes_notes:
            self._clues.reshaped(event)

    @on(events.OpInspected)
    def inspected(self, event: events.OpInspected) -> None:
        if event.op.checkpoint:
            return  # a recompute, inside the backward that was probed
        if not (self._takes_notes and self.state.schedule.is_full):
            self._last_unnoted = event.op.id
            return
        self._noted += 1
        if self._noted <= _MAX_OPERATIONS:
            with compat.unobserved():
                note = notes.take(event)
            for node in nodes.own_nodes(event.node, self.state.key):
                node.metadata[notes.NOTE, self.state.key] = note

    @on(events.BeforeBackward)
    def before_backward(self, event: events.BeforeBackward) -> None:
        backward, noted, self._noted = event.backward, self._noted, 0
        if not (backward.nodes and self.state.schedule.is_full):
            return
        lines = frozenset(op.site for op in backward.graph(self.state.key))
        structure = backward.site, lines
        leaves = self.facts.leaves.loss_identity(backward.root.leaves)
        is_new = bool(leaves & ~self._probed.get(structure, 0))
        # A new loss may be followed by another, so notes are taken until a known one comes up.
        self._takes_notes = is_new
        if is_new and len(self._probed) >= _MAX_STRUCTURES:
            self._takes_notes = False
            self._skip(
                None, f"its graph takes over {_MAX_STRUCTURES} forms, and these are later ones"
            )
        elif backward.root.oldest_op_id <= self._last_unnoted:
            if is_new:
                self._waiting[structure] = backward.site
        elif is_new or structure in self._again:
            self._probed[structure] = self._probed.get(structure, 0) | leaves
            self._waiting.pop(structure, None)
            self._again.discard(structure)
            self._in_doubt = False
            self._probe_backward(backward, noted)
            if self._in_doubt:
                self._doubted.add(structure)

    def _probe_backward(self, backward: Backward, noted: int) -> None:
        if noted > _MAX_OPERATIONS:
            self._skip(None, f"its step has over {_MAX_OPERATIONS:,} operations")
            return
        graph = Replay(backward.nodes, self.state.key, may_read_slots=self.state.may_read_slots())
        if graph.is_sharded:
            self._skip(None, SHARDED)
        else:
            with compat.unobserved():
                step = Step(graph, backward)
                for output in step.outputs:
                    self._probe(step, output)
                for output in step.side_outputs(backward):
                    self._probe_mixing(step, output, [])
            if backward.is_loss and not (step.outputs or graph.obstacles):
                why = "it found no output that this loss compares with a batch of targets"
                self._skip(None, why, f"the model's structure behind {_line(backward.site)}")
        for why, op in graph.obstacles.items():
            self._skip(op, why)
        for note in graph.notes.values() if backward.frees else ():
            note.release()

    def _skip(self, op: Op | None, why: str, part: str = "the model's structure") -> None:
        if op and op.site:
            part = f"the part of the model that leads up to {_line(op.site)}"
        self.facts.gap(probing.unprobed(part, why))

    def _probe(self, step: Step, output: Output) -> None:
        shifts = find_shifts(step, output)
        self._probe_collapse(step, output)
        self._probe_mixing(step, output, shifts)
        if shifts:
            probe = FutureProbe(step, output, shifts, self._clues.masks)
            if leak := probe.run():
                self.report(leak, leak.op)
            self._in_doubt |= probe.in_doubt and not leak
            # With several losses, one may be meant to look further ahead; so may a forecast.
            is_sole = sum(op.name in operations.LOSSES for op in step.graph.notes) == 1
            is_text = output.target is not None and not output.target.is_floating_point()
            if is_sole and is_text and {target - seen for seen, target in probe.lags} == {2}:
                self.report(
                    SkippedToken(output.loss.site, output.loss, probe.lags[0][0]), output.loss
                )

    def _probe_mixing(self, step: Step, output: Output, shifts: list[Shift]) -> None:
        probe = MixingProbe(step, output, shifts, self._clues)
        found = probe.run()
        for site, samples in {each.site: each.samples for each in found}.items():
            self.facts.section(BatchSizes).at[site].append(samples)
        for each in dict.fromkeys(found):
            self.report(each, each.op)
        if probe.obstacle:
            self._skip(None, probe.obstacle, "whether samples mix")
        entries = [each.op for each in step.entries_of(output)]
        known = {each.site for each in found}
        for op in may_mix_samples(self.state.log.graph, entries):
            if op.site and op.site not in known:
                why = "it comes before the first trained layer, where no gradient can follow it"
                self._skip(None, why, f"whether `{op.name}` at {_line(op.site)} mixes samples")
                break
        # A set changes its size from step to step, and a batch does not.
        may_be_set = any(not each.is_batch and each.name not in operations.JOINS for each in found)
        self._in_doubt |= may_be_set or (probe.in_doubt and not found)

    def _probe_collapse(self, step: Step, output: Output) -> None:
        collapses, probe = self.facts.section(Collapses), CollapseProbe(step, output)
        if output.loss.site in collapses.ended or not probe.can_tell:
            return
        if collapse := probe.run(self.facts.clock.updates):
            collapses.seen.setdefault(output.loss.site, []).append(collapse)
            self._in_doubt = True
        else:
            collapses.ended.add(output.loss.site)

    @on(events.AfterBackward)
    def after_backward(self, event: events.AfterBackward) -> None:
        self._clues.swaps.clear()
        self._before_forward()

    @on(events.AfterUpdate)
    def after_update(self, event: events.AfterUpdate) -> None:
        self._again, self._doubted = self._again | self._doubted, set()
        self._before_forward()

    def _before_forward(self) -> None:
        self._takes_notes |= bool(self._waiting or self._again or self._doubted)
        if self._takes_notes:
            self.inspect_all_ops()

    @on(events.Reporting)
    def reporting(self, event: events.Reporting) -> None:
        for site in self._waiting.values() if event.ended_normally else ():
            why = "its graph changed in a late step, and that form did not come again"
            self._skip(None, why, f"every form of the model behind {_line(site)}")


def _line(site: Site) -> str:
    return f"{os.path.basename(site.own.file)}:{site.own.line}"
