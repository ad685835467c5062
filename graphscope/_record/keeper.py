"""`keep=`: copies of the tensors that the user has named, and of their gradients."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from graphscope._facts.chain import Loss
from graphscope._facts.flow import Module, ModuleCall, Op
from graphscope._facts.graph import Kept, OpGraph
from graphscope._facts.places import Place
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, nodes, norms, tensors, variables
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.frames import Owner, owner_of, stack
from graphscope._record.state.shared import State
from graphscope._source.assignments import Assignments, Position

_MOST_RESULTS = 8  # positions in a tuple that are tried, to see whether an expression is returned


class Keeper(Detector):
    """Fills in `OpGraph.callers`, so that names are exact, and with any `names`, `OpGraph.kept`.

    What a name means is known only when the step is over. So this copies each tensor that the name
    may come to mean, and drops a copy as soon as a later tensor has taken its place.
    """

    doing = "keeping tensors"
    writes = (Kept,)

    def __init__(self, state: State, names: Sequence[str] = ()) -> None:
        """`names` holds every spelling of each name."""
        super().__init__(state)
        self._names = frozenset(names)
        self._assignments = Assignments()
        self._is_returned = functools.cache(self._may_be_returned)
        self._loss: Loss | None = None  # whose backward is running
        self._start_step(self.state.log.graph)

    def _start_step(self, graph: OpGraph) -> None:
        self._graph = graph
        self._met: set[int] = set()  # the results that have been considered
        self._claims: dict[object, list[int]] = {}  # the results that each line or module has kept
        self._calls: dict[Module, ModuleCall] = {}  # the latest of each named module
        self._taken: set[tuple[ModuleCall, int]] = set()  # results that were used outside a call
        self._is_named: dict[Module, bool] = {}

    @on(events.OpRecorded)
    def recorded(self, event: events.OpRecorded) -> None:
        op, frame = event.op, event.invocation.frame
        if self._graph is not self.state.log.graph:
            self._start_step(self.state.log.graph)
        if op.site and self._is_returned(op.site.place):
            self._graph.callers[op.id] = self._callers(frame, op.site.place)
        if not self._names:
            return
        calls = [call for call in op.calls if self._names_module(call.module, frame)]
        for number, operand in zip(op.operands or op.parents, event.operands, strict=False):
            self._taken.update((call, number) for call in self._calls.values() if call not in calls)
            if number not in self._met and not any(operand is each for each in event.outputs):
                self._meet(number, operand, frame)
        numbers = [each.id for each in op.results] or [op.id]
        if not op.is_data:  # a batch may get its name later, as the target of a `for`
            self._met.update(numbers)
        for call in calls:
            if self._calls.get(call.module) is not call:
                self._calls[call.module] = call
                self._claim(call.module, [])
            self._claims[call.module] += numbers
        is_assigned = op.overwrites in self._graph.kept or self._is_assigned(op, len(numbers))
        if is_assigned:
            self._claim((op.site, op.module, op.name, bool(op.leaves)), numbers)
        if calls or is_assigned:
            for number, output, node in zip(numbers, event.outputs, event.nodes, strict=False):
                self._keep(number, output, node)

    def _may_be_returned(self, place: Place) -> bool:
        destinations = (self._assignments.destination(place, each) for each in _positions())
        return any(each.returned for each in destinations)

    def _callers(self, frame: FrameType, own: Place) -> tuple[Place, ...]:
        """As far out as a result can be returned."""
        callers = []
        for place in self.state.frames.callers(frame):
            if place != own:
                callers.append(place)
                if not self._is_returned(place):
                    break
        return tuple(callers)

    def _is_assigned(self, op: Op, count: int) -> bool:
        """Its position among the results of its expression is not known yet, so each is tried."""
        places = [op.site.place, *self._graph.callers.get(op.id, ())] if op.site else []
        found = (self._assignments.variables(places, each) for each in _positions(count))
        return any(name in self._names for _, name in itertools.chain(*found))

    def _names_module(self, module: Module, frame: FrameType) -> bool:
        if module not in self._is_named:
            if module.parent is None:  # its variable is not known before the first backward
                held = map(id, self._named_values(frame))
                models = {id(each) for each, fact in self.state.modules() if fact is module}
                self._is_named[module] = not models.isdisjoint(held) or module.name in self._names
            else:
                self._is_named[module] = self._names_path(module)
        return self._is_named[module]

    def _names_path(self, module: Module, *attribute: str) -> bool:
        """A name may begin with the variable that holds the model."""
        *inner, _ = module.lineage()
        path = ".".join([*(each.name for each in reversed(inner)), *attribute])
        return any(f".{name}".endswith(f".{path}") for name in self._names)

    def _named_values(self, frame: FrameType) -> Iterator[object]:
        for each in stack(frame):
            if owner_of(each.f_code.co_filename) is Owner.USER:
                for scope in (variables.local_variables(each), each.f_globals):
                    yield from (scope[name] for name in self._names if name in scope)

    def _meet(self, number: int, tensor: Tensor, frame: FrameType) -> None:
        """A parameter, a buffer, or a value that was made unseen or in an earlier step."""
        self._met.add(number)
        if number in self._graph.kept:
            return
        leaf = self.state.leaf_of(tensor)
        if leaf and leaf.module:
            is_named = self._names_path(leaf.module, leaf.name)
        else:
            is_named = self._names_buffer(tensor) or any(
                value is tensor for value in self._named_values(frame)
            )
        if is_named:
            self._claim(number, [number])
            is_result = leaf is None and tensor.requires_grad and compat.base_of(tensor) is None
            self._keep(number, tensor, nodes.node_of(tensor) if is_result else None)

    def _names_buffer(self, tensor: Tensor) -> bool:
        return any(
            buffer is tensor and self._names_path(fact, name)
            for module, fact in self.state.modules()
            for name, buffer in compat.own_buffers(module).items()
        )

    def _claim(self, claimant: object, numbers: list[int]) -> None:
        """These results take the place of those that the claimant kept before."""
        earlier, self._claims[claimant] = self._claims.get(claimant, ()), numbers
        for number in set(earlier).difference(*self._claims.values()) if earlier else ():
            self._graph.kept.pop(number, None)

    def _keep(self, number: int, tensor: Tensor, node: Node | None) -> None:
        kept = self._graph.kept[number] = Kept(_copy(tensor))
        if node is not None:
            # A weak reference, or a copy that has been dropped would live as long as its node.
            reached = functools.partial(self._reached, weakref.ref(kept), tensor.output_nr)
            self.hook_before(node, reached)

    def _reached(self, reference: weakref.ref[Kept], slot: int, gradients: Sequence[Any]) -> None:
        kept, gradient = reference(), gradients[slot] if slot < len(gradients) else None
        if kept and self._loss and gradient is not None:
            _add_gradient(kept, gradient, self._loss)

    @on(events.BeforeBackward)
    def before_backward(self, event: events.BeforeBackward) -> None:
        this = event.backward
        self._loss = this.loss if this.is_loss else None
        if self._graph is not self.state.log.graph:
            self._start_step(self.state.log.graph)
        roots = [end.id for end in this.ends if end]
        for module, call in self._calls.items():  # of a call's results, only its output is wanted
            made = self._claims[module]
            wanted = [each for each in made if (call, each) in self._taken or each in roots]
            self._claim(module, wanted or made)
        if "loss" in self._names:  # in a step with no other, `autograd.grad` has the loss
            self._claim(("loss", this.accumulates), roots)
            for end, output in zip(this.ends, this.outputs, strict=True):
                if end and end.id not in self._graph.kept:
                    self._keep(end.id, output, nodes.node_of(output))

    @on(events.GradientSeen)
    def gradient_seen(self, event: events.GradientSeen) -> None:
        number, previous = self.facts.leaves.ops[event.leaf.index].id, self.state.log.previous
        kept = self._graph.kept.get(number)
        if previous and number not in self._met:  # a generator runs before the critic's update
            kept = previous.kept.get(number)
        if kept and not event.is_arrival:  # all of `.grad`, as the update uses it
            kept.grad = kept.loss = None
        if kept:
            _add_gradient(kept, event.gradient, self._loss if event.is_arrival else None)


def _positions(count: int = _MOST_RESULTS) -> list[Position]:
    among = max(count, _MOST_RESULTS)
    return [Position(), *(Position(at, among) for at in range(among))]


def _copy(tensor: Tensor) -> Tensor | None:
    """None for a tensor whose elements cannot be read without running the program's own code."""
    if norms.values_of(tensor) is None:
        return None
    with compat.no_dispatch():
        return compat.local_shard(tensor).detach().clone()


def _add_gradient(kept: Kept, gradient: Tensor, loss: Loss | None) -> None:
    # The node of a write to a view is its base's, and gets the gradient of all of that.
    copy = _copy(gradient)
    if kept.tensor is not None and copy is not None and tensors.shape_of(copy) == kept.tensor.shape:
        with compat.no_dispatch():
            kept.grad, kept.loss = copy if kept.grad is None else kept.grad + copy, loss
