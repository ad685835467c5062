"""What one element of an output depends on: where its gradient is not zero, edge by edge."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.linalg import vector_norm

from graphscope._facts import operations
from graphscope._facts.flow import Op, Shape
from graphscope._probe.isolation import on_this_thread
from graphscope._probe.notes import OpNote, SequenceCall
from graphscope._probe.step import Output, Step
from graphscope._record.intercept import compat, tensors
from graphscope._record.intercept.tensors import is_plain

# Of the largest element. Below it lies the round-off of an FFT, or of a maximum that cancels.
_NEGLIGIBLE = 1e-5


class Support:
    """The indices, along each axis, at which a gradient is not zero."""

    def __init__(self, gradient: Tensor) -> None:
        self.shape: Shape = tuple(gradient.shape)
        # No `abs()`: with a language model's logits, a copy is a third of the step's peak.
        if not vector_norm(gradient, math.inf).isfinite():
            gradient = gradient.nan_to_num(0.0, 0.0, 0.0)
        axes = range(gradient.dim())
        others = [[each for each in axes if each != axis] for axis in axes]
        self._peaks = [vector_norm(gradient, math.inf, d) if d else gradient.abs() for d in others]

    @functools.cached_property
    def indices(self) -> list[list[int]]:
        peaks = [each.cpu().double() for each in self._peaks]
        return [(p > p.max() * _NEGLIGIBLE).nonzero().flatten().tolist() for p in peaks]

    @property
    def is_empty(self) -> bool:
        return bool(self.shape) and not self.indices[0]


Test = Callable[[Support], bool]


class Dependence:
    """One replay, seeded in part of an output. The probes of mixing and of the future read it."""

    def __init__(self, step: Step, output: Output, seed: Tensor) -> None:
        self._step = step
        self._into: defaultdict[Op, list[tuple[Op, Support]]] = defaultdict(list)
        self._at_data: dict[Op, Tensor] = {}
        graph = step.graph
        entries = {entry.op: entry for entry in step.entries}
        seed /= vector_norm(seed, math.inf)  # in place, to spare a copy
        first = output.edge._replace(consumer=None, gradient=seed)
        arrivals: defaultdict[Op, dict[tuple[object, int], Tensor]] = defaultdict(dict)
        inner = {op for op in step.from_data if step.inputs_from_data(op)}
        for edge in itertools.chain([first], graph.replay([first], inner.__contains__)):
            consumer, op = graph.op_of.get(edge.consumer), graph.op_of.get(edge.node)
            if op is None or op is consumer or op not in step.from_data:
                continue
            if not is_plain(edge.gradient) or not edge.gradient.numel():
                continue
            if consumer:
                self._into[op].append((consumer, Support(edge.gradient)))
            if op in entries:
                key = edge.node, edge.slot
                known = arrivals[op].get(key)
                arrivals[op][key] = edge.gradient if known is None else known + edge.gradient
        for op, gradients in arrivals.items():
            if (gradient := _at_data(entries[op], list(gradients.values()))) is not None:
                self._at_data[op] = gradient

    def at(self, entry: OpNote) -> Tensor | None:
        """The gradient of an entry's data, or else of its result, whose leading axes are those."""
        return self._at_data.get(entry.op)

    @property
    def has_idle_branch(self) -> bool:
        """Whether a layer on the path has only zeros as weights, and so hides what it reads."""
        notes = self._step.graph.notes
        return any(note.op in self._into and note.by_zeros for note in notes.values())

    def sources(self, entries: list[OpNote], is_sound: Test) -> list[tuple[Op, Op | None]]:
        """Where sound gradients turn into what these entries got, the latest first.

        With each operation comes the operand that it sent the unsound gradient to.
        """
        found: dict[Op, Op | None] = {}
        todo: list[tuple[Op, Op | None]] = [(entry.op, None) for entry in entries]
        seen = {entry.op for entry in entries}
        for op, operand in todo:
            unsound = [c for c, each in self._into[op] if not (each.is_empty or is_sound(each))]
            if not unsound:
                found[op] = operand
            todo += [(consumer, op) for consumer in dict.fromkeys(unsound) if consumer not in seen]
            seen.update(unsound)
        return sorted(found.items(), key=lambda pair: -pair[0].id)

    def pooling(self, op: Op, operand: Op | None, length: int) -> Op | None:
        """The reduction over an axis of this length, whose result `op` hands back to all of it."""
        if op.name not in operations.SPREADS:
            return None
        notes = self._step.graph.notes
        while operand is not None:
            note, after = notes.get(operand), (operand.shape or ()).count(length)
            if note and operand.name in operations.REDUCES and note.operand.count(length) > after:
                return operand
            parents = self._step.inputs_from_data(operand)
            operand = parents[-1] if parents and not after else None
        return None


def _at_data(entry: OpNote, gradients: list[Tensor]) -> Tensor | None:
    if entry.call is None:
        return next((g for g in gradients if g.shape == entry.op.shape), None)
    try:
        return _through(entry.call, gradients)
    except RuntimeError:
        return None


def _through(call: SequenceCall, gradients: list[Tensor]) -> Tensor | None:
    """Make the call again, with no dropout, and with data that requires grad."""
    first = call.args[0]
    weights = (each for each in tensors.gather(call.args[1:]) if each.is_floating_point())
    data = first.to(next(weights, first).dtype).detach().requires_grad_()  # autocast may have cast
    args = compat.map_tensors(lambda each: data if each is first else each, call.args)
    with (
        torch.enable_grad(),
        on_this_thread(),
        _own_saves(),
        warnings.catch_warnings(action="ignore"),
    ):
        results = tensors.gather([compat.sequence_function(call.name)(*args, **call.kwargs)])
        pairs = [(r, g.to(r.dtype)) for g in gradients for r in _matching(results, g)]
        if not pairs:
            return None
        outputs, seeds = zip(*pairs, strict=True)
        gradient: Tensor = torch.autograd.grad(outputs, data, seeds)[0]
        return gradient


def _matching(results: list[Tensor], gradient: Tensor) -> list[Tensor]:
    """An LSTM's two states have one shape, and depend on the same inputs."""
    return [result for result in results if result.shape == gradient.shape][:1]


@contextlib.contextmanager
def _own_saves() -> Iterator[None]:
    """The program's saved-tensor hooks, if it has any on, must not see what we compute."""
    if compat.foreign_hooks() is None:
        yield
    else:
        with saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            yield
