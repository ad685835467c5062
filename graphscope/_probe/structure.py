"""The detector that probes the model's structure."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable

from graphscope._facts import operations, probing
from graphscope._facts.flow import Op
from graphscope._facts.probing import BatchSizes, Collapses, FutureLeak, Mixing, SkippedToken
from graphscope._probe import notes
from graphscope._probe.collapse import CollapseProbe
from graphscope._probe.future import FutureProbe, Shift, find_shifts
from graphscope._probe.mixing import MixingProbe
from graphscope._probe.notes import Clues
from graphscope._probe.replay import SHARDED, Replay
from graphscope._probe.step import Output, Step
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.events import Backward
from graphscope._record.intercept import compat, nodes, patches
from graphscope._record.state.shared import State

_MAX_OPERATIONS = 50_000  # between two backward passes
_TRIANGLES = operations.named("tril triu")


class Structure(Detector):
    """Notes the forward passes of a few steps, and runs the probes before their backward."""

    doing = "probing the model's structure"
    writes = (Mixing, BatchSizes, FutureLeak, SkippedToken, Collapses)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._schedule = Schedule(self.inspect_all_ops)
        self._clues = Clues()
        self._noted = 0
        self._has_answer = False  # it found an output, or has said what was in the way

    def start(self, hooks: contextlib.ExitStack) -> None:
        self._schedule.before_forward()
        loading = self.guarded(self._clues.loading)
        hooks.enter_context(patches.watch(compat.LoaderIterator, "__init__", loading))

    @on(events.Computed, _TRIANGLES)
    def masked(self, event: events.Computed) -> None:
        self._clues.masked(event.invocation.call.site)

    @on(events.Computed, {"view", "reshape"})
    def reshaped(self, event: events.Computed) -> None:
        if self._schedule.is_open:
            self._clues.reshaped(event)

    @on(events.OpInspected)
    def inspected(self, event: events.OpInspected) -> None:
        if not self._schedule.is_open:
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
        if not backward.nodes or not self._schedule.takes(backward):
            return
        if noted > _MAX_OPERATIONS:
            self._skip(None, f"its step has over {_MAX_OPERATIONS:,} operations")
            return
        graph = Replay(backward.nodes, self.state.key)
        if graph.is_sharded:
            self._skip(None, SHARDED)
        else:
            with compat.unobserved():
                step = Step(graph, backward)
                for output in step.outputs:
                    self._probe(step, output, backward)
                for output in step.side_outputs(backward):
                    self._probe_mixing(step, output, [], backward)
        for why, op in graph.obstacles.items():
            self._skip(op, why)
        for note in graph.notes.values() if backward.frees else ():
            note.release()

    def _skip(self, op: Op | None, why: str) -> None:
        part = "the model's structure"
        if op and op.site:
            file, line = op.site.own[:2]
            part = f"the part of the model that leads up to {os.path.basename(file)}:{line}"
        self._has_answer = True
        self.facts.gap(probing.unprobed(part, why))

    def _probe(self, step: Step, output: Output, backward: Backward) -> None:
        self._has_answer = True
        shifts = find_shifts(step, output)
        self._probe_collapse(step, output)
        self._probe_mixing(step, output, shifts, backward)
        if shifts:
            probe = FutureProbe(step, output, shifts, self._clues.masks)
            if leak := probe.run():
                self.report(leak, leak.op)
            self._schedule.in_doubt |= probe.in_doubt and not leak
            # With several losses, one may be meant to look further ahead; so may a forecast.
            is_sole = sum(op.name in operations.LOSSES for op in step.graph.notes) == 1
            is_text = output.target is not None and not output.target.is_floating_point()
            if is_sole and is_text and {target - seen for seen, target in probe.lags} == {2}:
                self.report(
                    SkippedToken(output.loss.site, output.loss, probe.lags[0][0]), output.loss
                )

    def _probe_mixing(
        self, step: Step, output: Output, shifts: list[Shift], backward: Backward
    ) -> None:
        probe = MixingProbe(step, output, shifts, self._clues)
        found = probe.run()
        for site, samples in {each.site: each.samples for each in found}.items():
            self.facts.section(BatchSizes).at[site].append(samples)
        for each in dict.fromkeys(found):
            self.report(each, each.op)
        # A set changes its size from step to step, and a batch does not.
        may_be_set = any(not each.is_batch and each.name not in operations.JOINS for each in found)
        self._schedule.in_doubt |= may_be_set or (probe.in_doubt and not found)

    def _probe_collapse(self, step: Step, output: Output) -> None:
        collapses, probe = self.facts.section(Collapses), CollapseProbe(step, output)
        if output.loss.site in collapses.ended or not probe.can_tell:
            return
        if collapse := probe.run(self.facts.clock.updates):
            collapses.seen.setdefault(output.loss.site, []).append(collapse)
            self._schedule.in_doubt = True
        else:
            collapses.ended.add(output.loss.site)

    @on(events.AfterBackward)
    def after_backward(self, event: events.AfterBackward) -> None:
        self._clues.swaps.clear()
        self._schedule.before_forward()

    @on(events.AfterUpdate)
    def after_update(self, event: events.AfterUpdate) -> None:
        self._schedule.updated(self.facts.clock.updates + 1)

    @on(events.Reporting)
    def reporting(self, event: events.Reporting) -> None:
        if self._schedule.probed and not self._has_answer:
            self._skip(None, "it found no output that the loss compares with a batch of targets")


# Which backward passes are probed.

# After how many updates to look again, while there is doubt. The last two outlast a warm-up.
_LATER_ROUNDS = (1, 2, 4, 16)
_MAX_PROBED = 16


class Schedule:
    """Probes in rounds: each loss once, until one comes up again. `Structure` asks it."""

    def __init__(self, inspect_all_ops: Callable[[], None]) -> None:
        self.is_open = True  # forward passes are being noted
        self.in_doubt = False  # a probe wants another round
        self.probed = 0
        self._inspect_all_ops = inspect_all_ops
        self._later = list(_LATER_ROUNDS)
        self._losses: set[tuple[object, ...]] = set()

    def takes(self, backward: Backward) -> bool:
        if not self.is_open:
            return False
        loss = backward.site, backward.root.leaves
        self.is_open = loss not in self._losses and self.probed < _MAX_PROBED
        self._losses.add(loss)
        self.probed += self.is_open
        return self.is_open

    def before_forward(self) -> None:
        if self.is_open:
            self._inspect_all_ops()

    def updated(self, updates: int) -> None:
        if self.in_doubt and self._later and updates >= self._later[0]:
            del self._later[0]
            self.is_open, self.in_doubt = True, False
            self._losses.clear()
            self.before_forward()
