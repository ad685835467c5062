"""NaN and infinity: where each began, and whether an update used it or the program dropped it."""

from __future__ import annotations

import functools
import math
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.chain import Loss
from graphscope._facts.flow import LeafSet, Op, union
from graphscope._facts.non_finite import NonFinite, NonFiniteFacts, NonFiniteOrigin, OriginKind
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.detectors._first_non_finite import first_non_finite
from graphscope._record.detectors._ranges import Ranges
from graphscope._record.events import Moment
from graphscope._record.intercept import nodes, norms, variables
from graphscope._record.intercept.frames import CallSite, Owner, owner_of
from graphscope._record.intercept.norms import badness
from graphscope._record.intercept.operators import Invocation
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_MAX_AHEAD = 8  # origins
_GUARDS = ("isfinite", "isnan", "isinf", "item", "float")
_WATCHED = "graphscope.float16"  # in the metadata of a node that has the hook
_MOVES_NUMBERS = operations.SAME_NUMBERS - operations.CONVERTS  # so it cannot overflow


class NonFiniteValues(Detector):
    """Gathers origins as a step runs, since the first NaN spreads to every step after it.

    Whether there is a NaN is measured on the loss and the gradients. The origins only say where.
    """

    doing = "looking for NaN and infinity"
    writes = (NonFiniteFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(NonFiniteFacts)
        self._ahead: list[NonFiniteOrigin] = []  # of a forward pass whose backward is to come
        self._origins: dict[OriginKind, NonFiniteOrigin] = {}  # of what is in `.grad` now
        self._bad_loss: Loss | None = None
        self._arrived: LeafSet = 0  # with a NaN or an infinity, and not changed since
        self._seen_left: LeafSet = 0
        self._edit: Site | None = None
        self._latest: NonFinite | None = None
        self._length = 0  # steps in a row whose gradients were not finite, and were not applied
        self._first_step = 0  # of those
        self._is_counted = False  # in that length: the step under way, which may have many passes
        self._is_nan = False  # the latest gradients that were not finite
        self._tested: Op | None = None
        # Losses that were not finite, and have had no backward pass yet.
        self._skipped: list[tuple[Loss, NonFiniteOrigin | None]] = []
        self._has_float16 = False  # in the forward passes since the last backward
        self._is_scaled = False  # a GradScaler scaled the last loss
        self._ranges = Ranges(self, self._own)
        self._wants_graph = False  # that of the next step, as this one's went unseen

    # Origins

    @on(events.OpInspected)
    def inspected(self, event: events.OpInspected) -> None:
        op = event.op
        self._watch_float16(event)
        for position, (operand, source) in enumerate(
            zip(event.operands, event.sources, strict=False)
        ):
            is_data = source is None or (not source.leaves and source.leaf is None)
            if is_data and operand is not event.output and (ends := norms.extremes(operand)):
                self.inspect_in_repeats(event.invocation.call)
                made = source or self.state.op_of_data(operand)
                came = functools.partial(
                    self._input_came, event.invocation.call, position, op, made
                )
                if operand.is_cpu:
                    came(operand, ends)  # type: ignore[arg-type]
                else:
                    self.after_device_sync(ends, functools.partial(came, None))

    def _watch_float16(self, event: events.OpInspected) -> None:
        """Hook every float16 operation, because any product, sum or cast can overflow that dtype.

        A GradScaler expects overflows and skips those steps, so its runs are spared the cost.
        """
        if self._is_scaled or self._own.kept:
            return
        if any(each.dtype is torch.float16 for each in (event.output, *event.operands)):
            self._has_float16 = True
            self.inspect_all_ops()
            key, op = self.state.key, event.op
            for node in nodes.own_nodes(event.node, key) if op.name not in _MOVES_NUMBERS else ():
                # autocast caches the cast of a weight, so many operations share that node.
                if (_WATCHED, key) not in node.metadata:
                    node.metadata[_WATCHED, key] = True
                    is_singular = nodes.name_of(node) in operations.SINGULAR_NODES
                    self.hook(node, functools.partial(self._passed, op, is_singular=is_singular))

    @on(events.AfterBackward)
    def after_backward(self, event: events.AfterBackward) -> None:
        if self._has_float16 and not self._is_scaled:
            self.inspect_all_ops()
        self._has_float16 = False

    def _input_came(
        self,
        call: CallSite,
        position: int,
        op: Op,
        source: Op | None,
        tensor: Tensor | None,
        ends: Numbers,
    ) -> None:
        low, high = ends
        if low is None or high is None:
            return
        self._ranges.input_measured((call, position), op, source, (low, high), tensor)
        level = max(badness(low), badness(high))
        if level > bool(position):  # infinities in a later operand may well be a mask
            origin = NonFiniteOrigin(OriginKind.DATA, op.site, op, level, source)
            self.after_device_sync([], lambda _: self._note_ahead(origin))

    def _note_ahead(self, origin: NonFiniteOrigin) -> None:
        self._ahead[_MAX_AHEAD:] = [origin]

    @on(events.NodeMade, operations.SINGULAR_NODES)
    def singular(self, event: events.NodeMade) -> None:
        if _is_harmless(event.name, event.invocation):
            return
        self.hook(event.node, self._passed, event.op)
        # A loss that is known in time has its graph searched, but `where` can hide a NaN from it.
        in_time = event.output.is_cpu or self.state.scalars.may_wait
        if not (in_time and "Softmax" in event.name):
            tolerated = in_time or event.op.name in operations.GIVES_LOG_PROBABILITIES
            op, reading = event.op, norms.norm(event.output)

            def came(numbers: Numbers) -> None:
                if (level := badness(numbers[0])) > tolerated:
                    self._note_ahead(NonFiniteOrigin(OriginKind.FORWARD, op.site, op, level))

            if norms.is_waiting(reading) or badness(reading):
                self.after_device_sync([reading], came)

    @on(events.FunctionApplied)
    def applied(self, event: events.FunctionApplied) -> None:
        self.hook(event.node, self._passed, event.op)

    def _passed(
        self,
        op: Op,
        grad_inputs: Sequence[Any],
        grad_outputs: Sequence[Any],
        *,
        is_singular: bool = True,
    ) -> None:
        outgoing = norms.norms([gradient for gradient in grad_inputs if gradient is not None])
        if not any(norms.is_waiting(each) or badness(each) for each in outgoing):
            return
        incoming = norms.norms([gradient for gradient in grad_outputs if gradient is not None])
        is_half = any(each is not None and each.dtype is torch.float16 for each in grad_inputs)

        def came(numbers: Numbers) -> None:
            before, after = numbers[: len(incoming)], numbers[len(incoming) :]
            if any(map(badness, after)) and not any(map(badness, before)):
                # A singular derivative is infinite for any gradient, even for a small one.
                is_large = max(filter(None, before), default=0) >= 1
                level, overflow = (
                    max(map(badness, after)),
                    is_half and (is_large or not is_singular),
                )
                origin = NonFiniteOrigin(OriginKind.BACKWARD, op.site, op, level, None, overflow)
                self._origins.setdefault(OriginKind.BACKWARD, origin)

        self.after_device_sync([*incoming, *outgoing], came)

    @on(events.BeforeBackward)
    def before(self, event: events.BeforeBackward) -> None:
        this = event.backward
        self._is_scaled = this.loss.scaled
        if self._wants_graph:
            self._wants_graph = False
            self.keep_graph()
        afresh = not self.state.grads.unapplied & this.root.leaves
        self._ranges.before_backward(this)
        is_bad = badness(this.loss.value)
        found = first_non_finite(self.state, this.root, this.outputs) if is_bad else None
        self.after_device_sync([], functools.partial(self._begin, this.loss, found, afresh))
        self._edit = None
        self._skipped.clear()

    def _begin(self, loss: Loss, found: NonFiniteOrigin | None, afresh: bool, _: Numbers) -> None:
        if afresh:
            self._origins, self._bad_loss, self._arrived = {}, None, 0
            self._is_counted = False
        for origin in self._take_origins(loss.root, found):
            self._origins.setdefault(origin.stage, origin)
        if badness(loss.value):
            self._bad_loss = self._bad_loss or loss
            self.read_eagerly()

    def _take_origins(self, root: Op, found: NonFiniteOrigin | None) -> list[NonFiniteOrigin]:
        """The origins that were noted since the last backward, and that lie behind this value."""
        noted, self._ahead = [*filter(None, [found]), *self._ahead], []
        return [
            origin
            for origin in noted
            if origin.op and origin.op.id >= root.oldest_op_id and origin.op.leaves & root.leaves
        ]

    @on(events.BeforeInnerBackward)
    def before_inner(self, event: events.BeforeInnerBackward) -> None:
        """The outer graph shows a reentrant checkpoint as one node, and this shows its inside."""
        inner, found = event.backward, None
        if badness(inner.loss.value) and any(
            map(badness, norms.resolve(norms.norms(inner.outputs)))
        ):
            found = first_non_finite(self.state, inner.root, inner.outputs)

        root = inner.root  # `inner` has the recompute's tensors, which must not wait in the queue

        def keep_earliest(_: Numbers) -> None:
            for origin in self._take_origins(root, found):
                known = self._origins.setdefault(origin.stage, origin)
                if known.op and origin.op and origin.op.id < known.op.id:
                    self._origins[origin.stage] = origin

        self.after_device_sync([], keep_earliest)

    @on(events.LossMeasured)
    def loss_came(self, event: events.LossMeasured) -> None:
        loss = event.loss
        self._ranges.measured(loss.left_range, loss.step, loss.root, of_loss=True)

    @on(events.Computed, _GUARDS)
    def tested(self, event: events.Computed) -> None:
        """The program looks at a loss before its backward, and may skip the step."""
        tensor, source = event.operands[0], event.sources[0]
        if source is None or not source.leaves or source is self._tested:
            return
        if tensor.numel() != 1 or source.id < self.state.clock.last_backward:
            return
        self._tested, value = source, norms.number(tensor)
        if self.state.scalars.reads_eagerly:
            (value,) = norms.resolve([value])
        found = first_non_finite(self.state, source, [tensor]) if badness(value) else None
        loss = Loss(event.invocation.call.site, source, self.state.clock.step_under_way, False)
        self.after_device_sync([value], functools.partial(self._tested_came, loss, found))
        if badness(value):
            self.read_now()

    def _tested_came(self, loss: Loss, found: NonFiniteOrigin | None, numbers: Numbers) -> None:
        (loss.value,) = numbers
        if badness(loss.value) and loss.root.id > self.state.clock.last_backward:
            self._skipped.append((loss, found))
        if len(self._skipped) > 1:  # another has come, so no backward is to follow the first
            earlier, origin = self._skipped.pop(0)
            self._begin(earlier, origin, True, [])
            self._extend_run(self._describe(earlier.step, 0, earlier))
            self._bad_loss = None
            self.inspect_all_ops(loss.root.leaves)

    @on(events.Crashed)
    def crashed(self, event: events.Crashed) -> None:
        """A NaN makes `binary_cross_entropy` and the distributions raise, with no backward."""
        frames = (frame for frame, _ in traceback.walk_tb(event.error.__traceback__))
        torchs = [frame for frame in frames if owner_of(frame.f_code.co_filename) is Owner.TORCH]
        if self._own.kept or not torchs or not isinstance(event.error, RuntimeError | ValueError):
            return
        for tensor in variables.tensors_in(torchs[-1]):
            node = nodes.node_of(tensor)
            op = None if node is None else self.state.op_of_node(node)
            if op and badness(norms.resolve([norms.norm(tensor)])[0]) == 2:
                site = op.site or self.state.frames.site(torchs[-1])
                loss = Loss(site, op, self.state.clock.step_under_way, False, math.nan)
                self._begin(loss, first_non_finite(self.state, op, [tensor]), True, [])
                self._keep(self._describe(loss.step, 0, loss)._replace(crashed=True))
                return

    @on(events.GradChanged)
    def changed(self, event: events.GradChanged) -> None:
        if event.unused:
            self._edit = self._edit or event.site
            self._arrived &= ~event.leaves

    # What came of them

    @on(events.GradientsMeasured)
    def gradients_came(self, event: events.GradientsMeasured) -> None:
        bad, loss = event.non_finite, event.loss
        if bad:
            self._is_nan = any(badness(norm) == 2 for norm in event.norms.values())
        if event.moment is Moment.APPLIED:
            self._ranges.measured(
                event.left_range, event.step, loss.root if loss else None, of_loss=False
            )
            self._length = 0
            if bad or self._bad_loss:
                self._keep(self._describe(event.step, bad, loss))
                self._bad_loss = None
            if self._arrived or self._own.left:
                self._arrived &= ~union(leaf.bit for leaf in event.norms)
        elif event.moment is Moment.LEFT:
            self._seen_left = bad
            self._arrived = self._arrived & ~union(leaf.bit for leaf in event.norms) | bad
            self._latest = self._describe(event.step, bad, loss) if bad else self._latest
        elif bad:
            self._latest = latest = self._describe(event.step, bad, loss)
            if event.moment is Moment.RETURNED and latest.scale is None:
                self._keep(latest)
            else:
                self._arrived |= bad
                self._extend_run(latest)
        elif event.moment is Moment.ARRIVED and not self._is_counted:
            self._length = 0

    @on(events.UpdateSkipped)
    def skipped(self, event: events.UpdateSkipped) -> None:
        """The gradients of a first overflow were not measured, so only the scaler tells of it."""
        step = self.state.clock.step

        def next_step(_: Numbers) -> None:
            if not (self._is_counted or self._length):
                self._length, self._first_step = 1, step
            self._is_counted = False

        self.after_device_sync([], next_step)

    def _describe(self, step: int, mask: LeafSet, loss: Loss | None) -> NonFinite:
        root = loss.root if loss else None
        scale = loss.scale if loss and loss.scaled else None
        is_nan = badness(self._bad_loss.value) == 2 if self._bad_loss else self._is_nan
        return NonFinite(step, self._origin(), mask, root, bool(self._bad_loss), scale, is_nan)

    def _origin(self) -> NonFiniteOrigin | None:
        origins = self._origins
        early = [each for stage, each in origins.items() if stage is not OriginKind.BACKWARD]
        first = min(
            early, key=lambda each: (each.op.id if each.op else 0, each.stage.value), default=None
        )
        if self._bad_loss:
            return first
        edit = NonFiniteOrigin(OriginKind.EDIT, self._edit, None) if self._edit else None
        return origins.get(OriginKind.BACKWARD) or first or (None if self._length else edit)

    def _keep(self, found: NonFinite) -> None:
        self._own.count += 1
        if self._own.kept is None:
            self._own.kept = found
            self._wants_graph = found.origin is None
            self._draw(found)

    def _extend_run(self, latest: NonFinite) -> None:
        """Count another skipped step, and keep its origin.

        The latest origin counts, because the first may be overflows that a smaller scale cures.
        """
        if self._is_counted:
            return
        self._length, self._is_counted = self._length + 1, True
        if self._length == 1:
            self._first_step = latest.step
        if self._length >= self._own.run:
            self._own.run = self._length
            self._own.discarded = latest._replace(step=self._first_step)
            if self._length in (1, 2, 10):
                self._draw(latest)

    def _draw(self, found: NonFinite) -> None:
        if found.origin and found.origin.op:
            self.keep_graph(found.root, found.origin.op)

    @on(events.Reporting)
    def reporting(self, event: events.Reporting) -> None:
        grads, loss = self.state.grads, self._bad_loss
        # A loop that guards its updates has looked at what it leaves behind.
        waiting = (
            grads.unapplied & ~grads.scaled & ~(grads.inspected if self.facts.clock.updates else 0)
        )
        waiting &= ~grads.hooked_leaves | self._seen_left  # a hook may have taken them, unseen
        left = self._latest if self._arrived & waiting else None
        if left is None and loss and loss.root.leaves & waiting:
            left = self._describe(loss.step, 0, loss)
        self._own.left = left if left and left.scale is None else None
        if self._own.left and not self._own.kept:
            self._draw(self._own.left)


def _is_harmless(node: str, invocation: Invocation) -> bool:
    """Whether the call divides by a plain number or raises to a whole power, which is safe."""
    name, second = invocation.operator.name, (*invocation.args, None, None)[1]
    if node == "Pow":
        whole = isinstance(second, int | float) and second >= 1 and float(second).is_integer()
        return name == "square" or (whole and name != "rpow")
    by_number = isinstance(second, int | float) and second != 0
    return node == "Div" and by_number and name in operations.LINEAR
