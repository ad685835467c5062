"""Taking each loss apart into its addends."""

from __future__ import annotations

import functools
import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.chain import Loss
from graphscope._facts.flow import LeafSet, Op, union
from graphscope._facts.losses import (
    TOO_MANY_TERMS,
    Addend,
    LossKey,
    LossTerm,
    TermFacts,
    TermKey,
    TermValue,
)
from graphscope._facts.places import Site
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.detectors._sums import Combination, Part, combination, detached_term
from graphscope._record.events import Backward
from graphscope._record.intercept import nodes, norms, variables
from graphscope._record.intercept.frames import CallSite
from graphscope._record.state.scalars import Numbers
from graphscope._record.state.shared import State

_MAX_STEPS = 2048  # of one line, for one backward: past it, what the line adds up is one term
_MAX_APART = 8  # addends from one line: more are a loop over time or samples, and make one term
_MAX_LINES = 64
_IDLE = 32  # turns of a line for each that a loss took, from which on it is no part of that loss


class _Step(NamedTuple):
    """One part of the tree under a loss. Those above it come before it."""

    part: Part
    above: int | None
    position: int
    made: Combination | None


class Terms(Detector):
    """Follows the arithmetic on scalars, and reads it back from each loss."""

    doing = "taking a loss apart"
    writes = (TermFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(TermFacts)
        self._made: weakref.WeakValueDictionary[int, Combination] = weakref.WeakValueDictionary()
        self._key = object()  # its own, as a trace inside another sees the same nodes
        self._turns: Counter[CallSite] = Counter()  # of each line, since the last backward
        self._in_loss: Counter[Site | None] = Counter()  # of those turns
        # Lines that added up no loss when they last ran. They are only followed in full steps.
        self._idle: set[CallSite] = set()
        self._followed: set[CallSite] = set()  # since the last loss
        self._last_seen: dict[LossKey, tuple[LossKey, int]] = {}  # as which loss, in which step
        self._last_pass: dict[LossKey, int] = {}  # the time of each loss's latest backward
        self._keys: dict[int, str] = {}  # by the operation's id
        self._with_data: tuple[int, LeafSet] = 0, 0  # the latest step, and what its data reached

    @on(events.OpInspected)
    def computed(self, event: events.OpInspected) -> None:
        op, call = event.op, event.invocation.call
        if op.name not in operations.LINEAR or self._turns[call] >= _MAX_STEPS:
            return
        if call in self._idle and not self.state.schedule.is_full:
            return
        made = combination(event, self._made)
        if made is None:
            return
        self._made[op.id] = event.node.metadata[self._key] = made  # it dies with the node
        self._followed.add(call)
        self.inspect_in_repeats(call)
        if made.is_per_sample:
            return  # a line's first vector is enough: a model may add thousands
        self.inspect_next_turn(call)
        self._turns[call] += 1
        if op.name in operations.STACKS or (made.adds and self._turns[call] == 2):
            self._note_keys(variables.local_variables(event.invocation.frame).values())

    def _note_keys(self, values: Iterable[Any]) -> None:
        """A line that adds in a loop does not say what it adds, but a dict of losses does."""
        for value in values:
            if issubclass(type(value), dict) and dict.__len__(value) <= _MAX_LINES:
                for key, item in list(dict.items(value)):
                    node = nodes.node_of(item) if type(item) is Tensor else None
                    if node and type(key) is str and (op := self.state.op_of_node(node)):
                        self._keys[op.id] = key

    @on(events.BeforeBackward)
    def before(self, event: events.BeforeBackward) -> None:
        this = event.backward
        if this.is_loss:
            self._own.latest = []
            for output, end in zip(this.outputs, this.ends, strict=True):
                if end:
                    found = self._take_apart(Part(end, norms.number(output)), this)
                    self._keep(found, self._identify(this.site, end), this.loss)
            self._idle = {
                call
                for call in self._idle | self._followed
                if max(self._turns[call], 1) > _IDLE * self._in_loss[call.site]
            }
            self._followed.clear()
        self._turns.clear()
        self._in_loss.clear()

    def _identify(self, backward: Site, root: Op) -> LossKey:
        """A loss stays the same one when part of its model is cut off or frozen."""
        step, known = self.state.clock.step, self._last_seen
        key = LossKey(backward, root.site, self.facts.leaves.loss_identity(root.leaves))
        if key in known:
            first, _ = known[key]
        else:
            earlier = (k for k, seen in known.values() if k[:2] == key[:2] and seen < step)
            first = next((k for k in earlier if not key.leaves & ~k.leaves), key)
        known[key] = first, step
        if len(known) > _MAX_LINES:
            del known[next(iter(known))]
        return first

    @on(events.AfterUpdate)
    def updated(self, event: events.AfterUpdate) -> None:
        if len(self._keys) > _MAX_STEPS:
            self._keys.clear()

    def _take_apart(self, loss: Part, this: Backward) -> list[Addend]:
        tree = self._tree(loss)
        self._in_loss.update(part.op.site for part, *_ in tree if part.op)
        sums = Counter(step.made.op.site for step in tree if step.made and step.made.adds)
        places = _positions(tree)
        found: list[tuple[Addend, list[int]]] = []
        for at, (part, _, _, made) in enumerate(tree):
            if made is not None or (
                part.op is None and isinstance(part.value, float) and not part.value
            ):
                continue  # a zero is what `sum` starts from
            chain, adder = _chain(tree, at)
            keys = (self._keys.get(op.id) for each in chain if (op := tree[each].part.op))
            addend = Addend(tree[chain[0]].part.op, part.op, key=next(filter(None, keys), ""))
            if adder:
                addend.samples = tree[chain[0]].part.samples
                line = adder.op.site
                addend.added_by, addend.is_alone = adder.op, sums[line] == 1
                addend.position = places[chain[0]]
                addend.beside_number = adder.parts[0].op if adder.took_number else None
                if addend.op and (term := detached_term(addend.op, adder)):
                    this.detached_terms.add(term)
            if addend.op:
                self._note_reach(addend.op, this.loss.step)
            found.append((addend, chain))
        readings = [
            reading
            for part, _, _, made in tree
            for reading in (made.value if made else part.value, part.weight)
        ]
        measured = this.loss  # whose scale has come by then
        self.after_device_sync(
            readings, lambda numbers: _fill_in(found, [*_stages(tree, numbers, measured.scale)])
        )
        return [addend for addend, _ in found]

    def _note_reach(self, addend: Op, step: int) -> None:
        own, leaves = self._own, addend.leaves
        with_data = self._with_data[1] if self._with_data[0] == step else 0
        # A leaf that no optimizer holds may be an input, even if it lies behind a cut.
        behind = leaves | union(addend.detached_leaves.values())
        if addend.sees_data or behind & ~(self.facts.grads.held or -1):
            own.learn_from_data |= leaves
            self._with_data = step, with_data | leaves
            for start, mask in list(own.without_data.items()):
                own.came_back |= mask & leaves if start[0] != step else 0
                own.without_data[start] = mask & ~leaves
                if not own.without_data[start]:
                    del own.without_data[start]
        else:
            own.penalised |= leaves
            if new := leaves & ~with_data & ~union(own.without_data.values()):
                start = step, self.state.clock.last_update
                own.without_data[start] = own.without_data.get(start, 0) | new

    def _tree(self, loss: Part) -> list[_Step]:
        """Depth first, so that the addends come in the order in which they were written."""
        tree: list[_Step] = []
        todo: list[tuple[Part, int | None, int]] = [(loss, None, 0)]
        while todo:
            part, above, position = todo.pop()
            made = self._made.get(part.op.id) if part.op and len(tree) < 4 * _MAX_STEPS else None
            if above is not None and (outer := tree[above].part.samples) > 1:
                part = part._replace(samples=part.samples * outer)
            tree.append(_Step(part, above, position, made))
            if made:
                todo += reversed([(p, len(tree) - 1, n) for n, p in enumerate(made.parts)])
        return tree

    def _keep(self, addends: list[Addend], loss: LossKey, measured: Loss) -> None:
        lines: defaultdict[TermKey, list[Addend]] = defaultdict(list)
        for addend in addends:
            maker = addend.origin if addend.origin and addend.origin.site else addend.added_by
            lines[loss, maker.site if maker else None, addend.key].append(addend)
        known, state = self._own.by_line, self.state
        waiting = state.grads.unapplied & self.facts.grads.held & loss.leaves
        accumulates = bool(waiting) and self._last_pass.get(loss, -1) > state.clock.last_update
        self._last_pass[loss] = state.now()
        for line, group in lines.items():
            reaches = [addend.op.leaves.bit_count() if addend.op else 0 for addend in group]
            is_penalty = set(reaches) == {1} and not group[0].is_alone  # one on each parameter
            together = len(group) > _MAX_APART or (is_penalty and _are_distinct(group))
            parts = enumerate([group] if together else [[each] for each in group])
            terms = [LossTerm(part, (line, at), measured.step) for at, part in parts]
            if accumulates:
                self.after_device_sync([], functools.partial(_add_up, known.get(line, []), terms))
            known[line] = terms
            self._own.latest += known[line]
        self.after_device_sync([], lambda _: self._count_zeros(lines))
        while len(known) > _MAX_LINES:
            self._own.zeros.pop(oldest := next(iter(known)), None)
            self._last_pass.pop(oldest[0], None)
            del known[oldest]
            self.facts.gap(TOO_MANY_TERMS)

    def _count_zeros(self, lines: Mapping[TermKey, list[Addend]]) -> None:
        zeros = self._own.zeros
        for line, group in lines.items():
            if (count := zeros.get(line, 0)) >= 0 and line in self._own.by_line:
                is_zero = all(each.stages and each.stages[-1].value == 0 for each in group)
                zeros[line] = count + 1 if is_zero else -1


def _add_up(earlier: list[LossTerm], terms: list[LossTerm], _: Numbers) -> None:
    for before, term in zip(earlier, terms, strict=False):
        term.passes, term.earlier = before.passes + 1, before.total


def _are_distinct(group: list[Addend]) -> bool:
    return union(each.op.leaves for each in group if each.op).bit_count() == len(group)


def _chain(tree: list[_Step], at: int) -> tuple[list[int], Combination | None]:
    """The steps from a sum's operand down to this one, and that sum."""
    chain = [at]
    while (above := tree[chain[-1]].above) is not None:
        made = tree[above].made
        if made and made.adds:
            return chain[::-1], made
        chain.append(above)
    return chain[::-1], None


def _positions(tree: list[_Step]) -> dict[int, int]:
    """Where each operand of a sum stands among all that its line added, as in `sum([a, b, c])`."""
    positions: dict[int, int] = {}
    counts: Counter[object] = Counter()
    for at, (part, above, position, made) in enumerate(tree):
        outer = None if above is None else tree[above].made
        if outer and outer.adds and not (made and made.adds and made.op.site == outer.op.site):
            positions[at] = counts[outer.op.site]
            is_start = outer.took_number and position == 1 and part.value == 0
            counts[outer.op.site] += not is_start
    return positions


def _stages(tree: list[_Step], numbers: Numbers, scale: float) -> Iterator[TermValue]:
    """Each step's value, and its weight in the loss. Unknown numbers work as NaN."""
    values, factors = numbers[::2], [math.nan if n is None else n for n in numbers[1::2]]
    below: defaultdict[int | None, list[int]] = defaultdict(list)
    for at, step in enumerate(tree):
        below[step.above].append(at)
        if step.part.divides:
            factors[at] = 1 / factors[at] if factors[at] else math.nan
    weights: list[float] = []
    for at, (part, above, position, made) in enumerate(tree):
        weight = factors[at] * (1 / scale if above is None else weights[above])
        outer = None if above is None else tree[above].made
        if above is not None and outer and outer.overwrote_first and not (position or made):
            others = [(values[other], factors[other]) for other in below[above][1:]]
            values[at] = _former(values[above], factors[at], others)
        weights.append(weight)
        value = values[at]  # a vector was read as its mean
        size = TermValue(part.op, None, None).size
        yield TermValue(
            part.op, value and value * size, None if math.isnan(weight) else weight / size
        )


def _former(
    result: float | None, factor: float, others: list[tuple[float | None, float]]
) -> float | None:
    """The value that an in-place operation has overwritten."""
    rest = sum(math.nan if value is None else value * weight for value, weight in others)
    if result is None or not (factor and math.isfinite(rest * factor)):
        return None
    return (result - rest) / factor


def _fill_in(found: list[tuple[Addend, list[int]]], stages: list[TermValue]) -> None:
    for addend, chain in found:
        addend.stages = tuple(stages[at] for at in chain)
