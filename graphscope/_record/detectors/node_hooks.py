"""Watching the few operations whose backward can make zeros, NaNs or nothing at all."""

from __future__ import annotations

import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage

from graphscope._facts import operations
from graphscope._facts.flow import Mask, Op, union
from graphscope._facts.incidents import NonFinite, NonFiniteOrigin, ZeroOrigin
from graphscope._facts.training import SizeFacts
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import norms
from graphscope._record.intercept.invocation import Invocation
from graphscope._record.intercept.norms import Reading, badness
from graphscope._record.state.shared import State

POISON, ZEROS = 1, 2
_ZERO_SAMPLES = 2  # a gradient that is zero throughout shows in any sample
_MAX_SEARCHES = 2
_MAX_PENDING = 10_000


class _Passage(NamedTuple):
    """The size of a gradient before and after one node."""

    op: Op
    node: str
    incoming: list[Reading]
    outgoing: list[Reading]


class _Data(NamedTuple):
    """Plain data that an operation was handed. It is only read if a gradient turns out bad."""

    op: Op
    storage: weakref.ref[UntypedStorage]
    dtype: torch.dtype
    first: bool  # of the operands; a later one with infinities may be a mask


class NodeHooks(Detector):
    """Measures the gradient on both sides of the nodes that are known to spoil it."""

    doing = "watching an operation's backward"
    writes = (NonFinite, ZeroOrigin, SizeFacts)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(SizeFacts)
        self._overflows = 0
        self._pending: list[NonFinite] = []
        self.suspects: Mask = 0  # got only zeros, from none of the usual operations
        self._searches = 0
        self._followed: list[_Passage] = []
        self._passages: deque[_Passage] = deque(maxlen=_MAX_PENDING)
        self._poisoned: deque[Op] = deque(maxlen=_MAX_PENDING)
        self._data: dict[int, _Data] = {}  # by the storage's id
        self._sampled: dict[tuple[int, Mask], int] = {}
        self._passing: set[tuple[int, Mask]] = set()  # by the site's id, which is quick to hash

    @on(events.NodeMade, operations.SINGULAR | operations.FLAT | operations.SATURATING)
    def watch(self, event: events.NodeMade) -> None:
        op, name, result, operands = event.op, event.name, event.output, event.operands
        wanted = _risks(name, event.invocation)
        if wanted & ZEROS and not self._needs_sample(op):
            wanted &= ~ZEROS
        if wanted:
            zeros = bool(wanted & ZEROS)
            self.hook(event.node, lambda made, got: self._passed(op, name, zeros, got, made))
        if wanted & POISON and result.is_cpu and (level := badness(norms.norm(result))):
            floats = (t for t in operands if t is not result and t.is_floating_point())
            if level > max((badness(norms.norm(t)) for t in floats), default=0):
                self._poisoned.append(op)

    def _needs_sample(self, op: Op) -> bool:
        key = (id(op.site), op.reach)
        if key in self._passing:
            return False
        self._sampled[key] = taken = self._sampled.get(key, 0) + 1
        return taken <= _ZERO_SAMPLES

    def _passed(
        self, op: Op, name: str, zeros: bool, got: Sequence[Any], made: Sequence[Any]
    ) -> None:
        outgoing = [norms.norm(gradient) for gradient in made if gradient is not None]
        if all(isinstance(size, float) and not badness(size) for size in outgoing):
            if any(outgoing) and zeros:
                self._passing.add((id(op.site), op.reach))
            if any(outgoing) or not zeros:
                return
        incoming = [norms.norm(gradient) for gradient in got if gradient is not None]
        self._passages.append(_Passage(op, name, incoming, outgoing))

    @on(events.Sampled)
    def follow(self, event: events.Sampled) -> None:
        """Measure the gradient on both sides of an operation that a suspect feeds."""
        op = event.op
        if not op.reach & self.suspects:
            return

        def measure(made: Sequence[Any], got: Sequence[Any]) -> None:
            sizes = ([norms.norm(g) for g in side if g is not None] for side in (got, made))
            self._followed.append(_Passage(op, "", *sizes))

        self.hook(event.node, measure)

    def _cancellations(self, zero: Mask) -> Iterator[ZeroOrigin]:
        """Values whose uses each send a gradient back, and these add up to nothing."""
        followed, self._followed = self._followed, []
        users: defaultdict[int, list[_Passage]] = defaultdict(list)
        for passage in followed:
            for parent in passage.op.parents:
                users[parent].append(passage)
        leaves = {op.id for op in self.facts.leaves.ops.values()}
        for op, _, incoming, _ in followed:
            uses = users[op.id]
            plain = len(uses) > 1 and all(leaves.isdisjoint(use.op.parents) for use in uses)
            if plain and op.reach & zero and set(norms.resolve(incoming)) == {0}:
                sent = norms.resolve([size for use in uses for size in use.outgoing])
                last = max((use.op for use in uses), key=lambda each: each.id)
                if all(sent):
                    yield ZeroOrigin(last.site, op.reach & zero, "Cancel", last)

    @on(events.FunctionApplied)
    def applied(self, event: events.FunctionApplied) -> None:
        op, name = event.op, event.function.__name__
        self.hook(event.node, lambda made, got: self._passed(op, name, False, got, made))

    @on(events.BeforeBackward)
    def before(self, event: events.BeforeBackward) -> None:
        this = event.backward
        if not self.facts.clock.updates and self.facts.clock.backwards < 4:
            self._own.losses += [
                n for t in this.outputs if (n := norms.resolve([norms.norm(t)])[0]) is not None
            ]
        if any(t.is_cpu and not t.dim() and badness(norms.norm(t)) for t in this.outputs):
            this.notes[self] = self.forward_origin(this.root)

    @on(events.AfterBackward)
    def after(self, event: events.AfterBackward) -> None:
        this, bad = event.backward, 0
        sizes = norms.resolve([reading for _, reading in event.arrivals])
        for (leaf, _), norm in zip(event.arrivals, sizes, strict=True):
            leaf.norm = norm
            self._own.got_nonzero |= leaf.bit if leaf.norm != 0 else 0
            bad |= leaf.bit if badness(leaf.norm) else 0
        if this is None:
            return
        zeroed, found = self.origins(this.root, event.filled & ~self._own.got_nonzero, bad)
        if self.suspects:
            self.state.clock.look_closely()
        for incident in zeroed:
            self.report(incident, during=this)
        if found and (earlier := this.notes.get(self)):
            found = replace(found, site=earlier[1].site, origin=earlier[0], op=earlier[1])
        scaled = this.root.site is not None and this.root.site.via.startswith("GradScaler.")
        self._overflows = self._overflows + 1 if scaled and bad else 0
        if found and (self._overflows >= 20 or not (scaled or this.accumulates)):
            self.report(found, found.op, during=this)
        elif found and not scaled:
            self._pending = [*self._pending[-15:], found]
            this.snapshot = this.snapshot or self.state.tape.snapshot(this.ends, [found.op])

    @on(events.GradChanged)
    def changed(self, event: events.GradChanged) -> None:
        self._pending = [each for each in self._pending if not each.mask & event.mask]

    @on(events.AfterUpdate)
    def applied_gradients(self, event: events.AfterUpdate) -> None:
        for each in [each for each in self._pending if each.mask & event.update.mask]:
            self._pending.remove(each)
            self.report(each)
        for parameter, leaf in event.update.held if event.update.optimizer else ():
            if leaf.norm == 0 and not self._own.got_nonzero & leaf.bit and leaf.steps <= 2:
                self._own.all_zero &= ~leaf.bit
                if norms.resolve([norms.norm(parameter)]) == [0]:
                    self._own.all_zero |= leaf.bit

    @on(events.Reporting)
    def reporting(self, event: events.Reporting) -> None:
        while self._pending:
            self.report(self._pending.pop())

    def origins(self, root: Op, zero: Mask, bad: Mask) -> tuple[list[ZeroOrigin], NonFinite | None]:
        """After a backward: where the zeros and the NaNs that some leaves got were made."""
        passages = [self._passages.popleft() for _ in range(len(self._passages))]
        forward = self.forward_origin(root) if bad else None
        self._poisoned.clear()
        self._data.clear()
        self._sampled.clear()
        zeroed, culprit = [], None
        sizes = iter(norms.resolve([r for p in passages for r in (*p.incoming, *p.outgoing)]))
        for op, node, incoming, outgoing in passages:
            before, after = [next(sizes) for _ in incoming], [next(sizes) for _ in outgoing]
            if any(after):
                self._passing.add((id(op.site), op.reach))
            if op.reach & zero and any(before) and after and all(size == 0 for size in after):
                zeroed.append(ZeroOrigin(op.site, op.reach & zero, node, op))
            spoilt = any(map(badness, after)) and not any(map(badness, before))
            if spoilt and op.reach & bad:
                culprit = culprit or op
        zeroed += self._cancellations(zero)
        unexplained = zero & ~union(each.mask for each in zeroed)
        self._searches += bool(unexplained)
        self.suspects = unexplained if self._searches <= _MAX_SEARCHES else 0
        if not bad:
            return zeroed, None
        poison, op = (
            (NonFiniteOrigin.BACKWARD, culprit)
            if culprit
            else forward or (NonFiniteOrigin.UNKNOWN, root)
        )
        return zeroed, NonFinite(op.site, poison, bad, op, self.facts.clock.updates + 1)

    @on(events.DataUsed)
    def note_data(self, event: events.DataUsed) -> None:
        op, operand, first = event.op, event.operand, event.first
        storage = operand.untyped_storage()
        known = self._data.get(id(storage))
        if (known is None or known.storage() is None) and operand.is_floating_point():
            if len(self._data) >= _MAX_PENDING:
                self._data.clear()
            self._data[id(storage)] = _Data(op, weakref.ref(storage), operand.dtype, first)

    def forward_origin(self, root: Op) -> tuple[NonFiniteOrigin, Op] | None:
        """The first operation of this graph to make a NaN or an infinity, or to be handed one."""
        found = [(NonFiniteOrigin.FORWARD, op) for op in self._poisoned if op.id >= root.born][:1]
        for op, reference, dtype, first in sorted(self._data.values(), key=lambda d: d.op.id):
            storage = reference() if op.id >= root.born else None
            if storage is not None and badness(
                norms.resolve(
                    [norms.norm(torch.empty(0, dtype=dtype, device=storage.device).set_(storage))]
                )[0]
            ) > (not first):
                found.append((NonFiniteOrigin.INPUT, op))
                break
        return min(found, key=lambda origin: origin[1].id, default=None)


def _risks(node: str, invocation: Invocation) -> int:
    risks = ZEROS if node in operations.FLAT or node in operations.SATURATING else 0
    if node == "Div" and invocation.operator.name == "floor_divide":
        return ZEROS
    if node in operations.SINGULAR and not _is_harmless(node, invocation):
        risks |= POISON
    return risks


def _is_harmless(node: str, invocation: Invocation) -> bool:
    """Dividing by a plain number, or raising to a whole power."""
    second = invocation.args[1] if len(invocation.args) > 1 else None
    if node == "Pow":
        whole = isinstance(second, int | float) and second >= 1 and float(second).is_integer()
        return invocation.operator.name == "square" or (
            whole and invocation.operator.name != "rpow"
        )
    by_number = isinstance(second, int | float) and second != 0
    return node == "Div" and by_number and invocation.operator.name in operations.LINEAR
