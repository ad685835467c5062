"""The bytes that each line keeps for backward."""

from __future__ import annotations

import traceback
from collections import Counter
from dataclasses import dataclass
from operator import attrgetter

from torch import UntypedStorage

from graphscope._facts.flow import Op
from graphscope._facts.graph import Keeper, MemoryFacts
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.detectors._tensors import last_node, maker_of, storages_of
from graphscope._record.intercept import compat, holders, nodes
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.nodes import kept_by
from graphscope._record.state.pack_hooks import SAVES
from graphscope._record.state.shared import State

# A loop over small tensors is read at its two ends. In between, a line that has kept the same
# bytes so many times in a row, at the same shapes, is taken to keep them again.
_STEADY = 8
_SMALL = 2**16  # bytes: beside the work on a larger tensor, reading it costs nothing


@dataclass(slots=True)
class _Line:
    """The operations of one line and module, at one shape, in the graph that is being walked."""

    keeper: Keeper
    left: int = 0
    total: int = 0
    last: int = 0  # bytes
    repeats: int = 0
    skipped: bool = False


class Memory(Detector):
    """Walks the graph of each new loss, one that has doubled, and one that ran out of memory."""

    doing = "measuring what is kept for backward"
    writes = (MemoryFacts,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._own = self.facts.section(MemoryFacts)
        self._losses: set[tuple[object, ...]] = set()
        self._longest = 0

    @on(events.BeforeBackward)
    def before(self, event: events.BeforeBackward) -> None:
        this, root = event.backward, event.backward.root
        loss = this.site, root.site, self.facts.leaves.loss_identity(root.leaves)
        length = root.id - root.oldest_op_id
        is_new = self.state.schedule.is_full and loss not in self._losses
        if is_new or length > 2 * self._longest:
            self._losses.add(loss)
            self._longest = max(self._longest, length)
            self._measure(this.graph(self.state.key))

    @on(events.Crashed)
    def crashed(self, event: events.Crashed) -> None:
        """The frames that the error has unwound still hold the graph."""
        if not compat.is_out_of_memory(event.error):
            return
        unwound = [frame for frame, _ in traceback.walk_tb(event.error.__traceback__)]
        found = holders.search(reversed(unwound), self.state.frames)
        results = [each.value for each in found.tensors if last_node(each.value) is not None]
        self._own.kept = Counter()  # an earlier step's figures say nothing about this one
        saved = self._measure(nodes.by_op(set(map(last_node, results)), self.state.key))
        # The operand of the failing operation is often the largest, and nothing has saved it yet.
        for result in results:
            if op := maker_of(self.state, result):
                fresh = set(storages_of(result)) - saved
                saved |= fresh
                self._own.kept[Keeper(op.site, op.module, None)] += sum(s.nbytes() for s in fresh)
        self._own.kept = +self._own.kept

    def _measure(self, graph: dict[Op, list[Node]]) -> set[UntypedStorage]:
        """Return the storages that were counted."""
        if not self.state.may_read_slots():
            return set()
        ops = sorted(graph, key=attrgetter("id"))  # a storage goes to the first that saved it
        lines: dict[object, _Line] = {}
        turns = [_line_of(op, lines) for op in ops]
        seen: set[UntypedStorage] = set()
        kept: Counter[Keeper] = Counter()
        records = self.state.storage_records()
        for op, line in zip(ops, turns, strict=True):
            line.left -= 1
            is_steady = line.repeats >= _STEADY and line.last < _SMALL
            if is_steady and line.left >= _STEADY:
                line.total += line.last
                line.skipped = True
                continue
            fresh = {storage for node in graph[op] for storage in _storages(node)} - seen
            seen |= fresh
            size = 0
            for storage in fresh:
                record = records.get(id(storage))
                if record and record.leaf:
                    kept[Keeper(op.site, op.module, record.leaf.index)] += storage.nbytes()
                else:
                    size += storage.nbytes()
            if is_steady and line.skipped:
                size = line.last  # read only so that what follows the loop does not count it again
            line.repeats, line.last = line.repeats + 1 if size == line.last else 0, size
            line.total += size
        for line in lines.values():
            kept[line.keeper] += line.total
        # A line keeps its largest reading. Each may have had another input that requires grad.
        before, now = _by_line(self._own.kept), _by_line(kept)
        earlier = {k: size for k, size in self._own.kept.items() if before[k[:2]] >= now[k[:2]]}
        later = {k: size for k, size in kept.items() if before[k[:2]] < now[k[:2]]}
        self._own.kept = +Counter(earlier | later)  # without the zeros
        return seen


def _by_line(kept: Counter[Keeper]) -> Counter[object]:
    sizes: Counter[object] = Counter()
    for keeper, size in kept.items():
        sizes[keeper[:2]] += size
    return sizes


def _line_of(op: Op, lines: dict[object, _Line]) -> _Line:
    key = (id(op.site), op.module, op.shape, len(op.parents))
    line = lines.get(key) or lines.setdefault(key, _Line(Keeper(op.site, op.module, None)))
    line.left += 1
    return line


def _storages(node: Node) -> list[UntypedStorage]:
    found = [storage for tensor in kept_by(node) for storage in storages_of(tensor)]
    # A write to a view shows no slots, and its tensors went through the recorder's own hook.
    hooked = (save.record.storage() for save in node.metadata.get(SAVES, ()) if save.checked)
    return found + [storage for storage in hooked if storage is not None]
