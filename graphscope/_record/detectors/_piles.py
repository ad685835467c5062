"""Describing a pile of tensors that has been found, and following it through later turns."""

from __future__ import annotations

from types import FrameType

from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.flow import NO_GRAPH, Op, union
from graphscope._facts.graph import OpGraph
from graphscope._facts.memory import Course, Pile, Turn, Use
from graphscope._facts.places import Place
from graphscope._record.detectors._search import Rise
from graphscope._record.detectors._tensors import source_of
from graphscope._record.detectors._trends import Loop, SizeTrend, live_counts
from graphscope._record.events import Backward
from graphscope._record.intercept import compat, holders
from graphscope._record.intercept.holders import GONE, Address
from graphscope._record.view import View

_COPIES = operations.SAME_NUMBERS | operations.SLICES


class FollowedPile:
    """Keeps one `Pile` up to date, by reading the length of its holder in each turn."""

    def __init__(self, state: View, rise: Rise, loop: Loop, frames: list[FrameType]) -> None:
        stock, members = rise.now, sorted(rise.now.members)
        self.pile = _describe(state, rise, loop)
        self.loop = loop
        self._state = state
        self._key = rise.key
        self._found = state.now()
        self._leaves = union(op.leaves for op in stock.ops)
        # The newer half may belong to a forward pass that is still running.
        self._older = set(members[: max(len(members) // 2, 1)])
        self._other_tensors = live_counts(state.key)[0] - stock.count
        interval = rise.turns if rise.before.count else 1
        self._trend = SizeTrend(self._size(frames) or stock.count, interval)

    def _size(self, frames: list[FrameType]) -> int | None:
        """A container's length, or the time that a graph spans. None if it cannot be read."""
        if not isinstance(self._key, Address):
            return live_counts(self._state.key)[0] - self._other_tensors
        value = self._key.read(frames)
        if value is GONE:
            return None
        if issubclass(type(value), Tensor) and value.requires_grad:
            op = source_of(self._state, value)  # `every=` leaves most steps unrecorded
            return op.id - op.oldest_op_id if op and op.oldest_op_id != NO_GRAPH else None
        return holders.length_of(value) or 0

    def follow(self, loop: Loop | None, frames: list[FrameType]) -> None:
        """`loop` has had a turn. It is None at the end of the block."""
        pile, trend, own = self.pile, self._trend, self.loop
        is_own = loop is None or (loop.turn, loop.key) == (own.turn, own.key)
        # Training that goes on shows what became of an evaluation's pile, and not the reverse.
        outlasts = loop is not None and loop.turn is Turn.STEP and own.turn is Turn.FORWARD
        if pile.use is Use.DIFFERENTIATED or not (is_own or outlasts):
            return
        size = self._size(frames)
        if size is not None and is_own:
            trend.read(size)
        elif size is not None or (loop and self._has_returned(frames)):
            trend.read_between_turns(size or 0)
        if trend.course is Course.STOPPED and pile.course is Course.GROWING:
            own.expect((0, 0))
        pile.course = trend.course
        is_between_passes = loop is not None and loop.turn is Turn.FORWARD
        if pile.feeds_a_layer and not (pile.nodes or pile.use or is_between_passes):
            pile.use = self._reading()

    def _has_returned(self, frames: list[FrameType]) -> bool:
        """Whether the holder was a variable of a function that has ended."""
        key = self._key
        return isinstance(key, Address) and key.is_local and key.read(frames) is GONE

    def _reading(self) -> Use | None:
        """Activations that the program goes on to compute with were collected on purpose."""
        for op in list(self._state.log.graph.by_id.values()):
            if op.id > self._found and not self._older.isdisjoint(op.parents):
                return Use.READ_BY_MODEL if op.call else Use.READ
        return None

    def note_backward(self, backward: Backward) -> None:
        """Graphs that a backward goes through were needed, as those of an episode are."""
        root = backward.root
        reaches = self._leaves & root.leaves and root.oldest_op_id <= max(self._older)
        if reaches and (backward.frees or self.pile.turn is Turn.FORWARD):
            self.pile.use = Use.DIFFERENTIATED

    def is_succeeded_in(self, loop: Loop) -> bool:
        """Whether the same holder goes on growing in another loop, such as a second model's."""
        is_other = loop.turn is self.loop.turn and loop.key != self.loop.key
        return is_other and self.pile.course is Course.GROWING


def _describe(state: View, rise: Rise, loop: Loop) -> Pile:
    stock, graph = rise.now, (state.log.previous or OpGraph()).copy()
    graph.extend(state.log.graph)
    # The largest of the newest: in a dict with the loss and the logits, the logits matter.
    kept = max(reversed(stock.shares), key=lambda each: (each.nodes > 0, each.size)).op
    made = _original(graph, _newest_like(kept, stock.ops)) if kept else None
    is_inner = made is not None and _feeds_a_layer(graph, made)
    return Pile(
        stock.holder,
        rise.key if isinstance(rise.key, Place) else None,
        kept,
        made,
        loop.turn,
        size=rise.rate("size"),
        saved=rise.rate("saved"),
        nodes=rise.rate("nodes"),
        is_chain=stock.is_chain,
        is_spent=any(each.is_spent for each in stock.shares),
        in_eval=loop.in_eval,
        feeds_a_layer=is_inner,
        module_hooks=_module_hooks(state) if is_inner else (),
    )


def _module_hooks(state: View) -> tuple[Place, ...]:
    hooks = (hook for module, _ in state.modules() for hook in compat.forward_hooks(module))
    return tuple(set(filter(None, map(holders.place_of, hooks))))


def _newest_like(op: Op, ops: list[Op]) -> Op:
    """Only the latest steps' operations are still on record."""
    alike = (each for each in ops if (each.site, each.module) == (op.site, op.module))
    return max(alike, key=lambda each: each.id)


def _original(graph: OpGraph, op: Op) -> Op:
    """The value behind a `.detach().cpu()`, or behind a slice."""
    while op.name in _COPIES and (inputs := graph.inputs(op)):
        if inputs[0].site is None or inputs[0].leaf is not None:
            break
        op = inputs[0]
    return op


def _feeds_a_layer(graph: OpGraph, op: Op) -> bool:
    """Whether a later layer in the same call of the model takes this value, or one made from it."""
    if op.call is None or op.is_data or not op.sees_data:
        return False
    *_, whole = op.calls
    later = graph.descendants(graph.users(op), lambda each: whole in each.calls)
    return any(whole in each.calls and graph.is_layer(each) for each in later)
