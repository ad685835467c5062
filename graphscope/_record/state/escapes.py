"""Values that left torch as numbers or arrays, and their way back in.

They stay plain: a float or array subclass would change the program. So a value that comes back
is recognised by its identity or its memory, or else inferred from the source's own data flow.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.flow import NO_GRAPH, ModuleCall, Op, Reentry, merge
from graphscope._facts.places import Place
from graphscope._record.intercept import norms
from graphscope._record.intercept.frames import CallSite, Frames
from graphscope._record.intercept.operators import Invocation
from graphscope._record.state.cuts import Cuts, sever
from graphscope._record.state.flow import Flow
from graphscope._record.state.storages import storage_of
from graphscope._source import dataflow

_MAX_VALUES = 1024
_MAX_EQUAL = 4
_CONSTRUCTORS = operations.named(
    "tensor as_tensor asarray new_tensor full full_like new_full scalar_tensor"
)


class Escapes:
    """Remembers what has left torch since the last backward. `Operations` asks what comes back."""

    def __init__(self, frames: Frames, flow: Flow, cuts: Cuts) -> None:
        self.pending: dict[Place, Op] = {}  # by the escaping expression
        self._frames = frames
        self._flow = flow
        self._cuts = cuts
        self._numbers: dict[float, list[tuple[object, Op]]] = {}
        self._exits = dataflow.Exits()
        self._addresses: dict[int, Op] = {}  # of the arrays that share memory with a tensor
        self._tracked: set[dataflow.Span] = set()

    def escaped(
        self, invocation: Invocation, call: ModuleCall | None, source: Op, result: object
    ) -> None:
        site = invocation.call.site
        op = self._flow.derive(invocation.operator.name, site, call, [source])
        op.shape, op.oldest_op_id = source.shape, NO_GRAPH
        if op.leaves:
            cut = self._cuts.explain(invocation, op.id)
            cut.note_value(source)
            sever(op, cut)
        if cut_before := op.cut or source.cut:
            cut_before.note_escape()
        if earlier := self.pending.get(site.place):
            op.detached_leaves = merge(op.detached_leaves, earlier.detached_leaves)
        for place in (site.place, site.own):
            self.pending[place] = op
            self._exits.add(place)
        if invocation.operator.name in operations.SHARES_MEMORY:
            if len(self._addresses) >= _MAX_VALUES:
                self._addresses.clear()
            self._addresses[_address(invocation.args[0])] = op
        number = _first_number(result)
        if number is not None:
            numbers, key = self._numbers, float(number)
            numbers[key] = [*numbers.get(key, ())[1 - _MAX_EQUAL :], (number, op)]
            if len(numbers) > _MAX_VALUES:
                numbers.pop(next(iter(numbers)), None)

    def settle(self) -> None:
        """A backward has ended: whatever had not come back by now was not for its loss."""
        self.pending = {}
        self._numbers = {}
        self._addresses = {}

    def track(self, call: CallSite) -> None:
        """This line's results are followed exactly, so the source need not be asked about them."""
        call.recorded = True
        self._tracked.add(dataflow.span(call.site.place))

    def returning(
        self, invocation: Invocation, operands: list[Tensor], known: list[Op | None]
    ) -> list[Op]:
        """The escaped values that this call brings back in."""
        constructs = invocation.operator.name in _CONSTRUCTORS
        values = invocation.args if constructs else [a for a in invocation.args if _is_foreign(a)]
        untracked = [t for t, op in zip(operands, known, strict=False) if op is None]
        if not values and not untracked:
            return []
        borrowed = [t for t in untracked if (s := storage_of(t)) is not None and not s.resizable()]
        if not (values or borrowed) and all(map(self._flow.is_recorded_data, untracked)):
            return []  # the operations that made them were recorded, so the source can add nothing
        if seen := list(self._by_identity(values)):
            return _marked(seen, recognised=True)
        adds = bool(values) and invocation.operator.name in operations.SUMS
        in_file = invocation.call.site.place.file in self._exits.files
        if not (constructs or borrowed or adds or in_file):
            return []
        # The source cannot say which operand a value came by: leave out what a tensor brought.
        brought = [op.detached_leaves for op in known if op and op.detached_leaves]
        linked = self._by_source(invocation)
        found = [op for op in linked if not any(merge(b, op.detached_leaves) is b for b in brought)]
        shared = [self._addresses.get(_address(tensor)) for tensor in borrowed]
        return _marked(found, recognised=any(op in shared for op in found))

    def _by_identity(self, values: Any) -> Iterator[Op]:
        """An equal number would be a coincidence. The very object is not."""
        for number in map(_first_number, values):
            equal = self._numbers.get(float(number), ()) if number is not None else ()
            yield from [op for escaped, op in equal if escaped is number][-1:]

    def _by_source(self, invocation: Invocation) -> list[Op]:
        call = invocation.call
        if call.links[0] != len(self._exits):
            callers = self._frames.callers(invocation.frame)[1:]
            places = self._exits.origins(call.site.place, callers, self._tracked)
            call.links = (len(self._exits), places)
        return [op for place in call.links[1] if (op := self.pending.get(place))]


def _marked(found: list[Op], *, recognised: bool) -> list[Op]:
    for cut in (cut for op in found for cut in op.detached_leaves if cut.escapes):
        cut.note_reentry(Reentry.OBSERVED if recognised else Reentry.INFERRED_FROM_SOURCE)
    return found


def _address(tensor: Tensor) -> int:
    values = norms.values_of(tensor)
    return 0 if values is None else values.data_ptr()


def _array_types() -> tuple[type, ...]:
    numpy = sys.modules.get("numpy")
    return (numpy.ndarray, numpy.floating) if numpy else ()


def _is_foreign(value: object) -> bool:
    return type(value) is float or isinstance(value, _array_types())


def _first_number(value: Any) -> Any:
    """The first element of a float, list or array of floats; None for anything else."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if type(value) is float:
        return value
    if type(value) in _array_types() or isinstance(value, _array_types()[1:]):
        return value.flat[0] if value.size and value.dtype.kind == "f" else None
    return None
