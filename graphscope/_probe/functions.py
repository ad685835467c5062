"""The detector that tests each custom Function's backward."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from graphscope._facts import probing
from graphscope._facts.probing import Forward, TestedFunction, WeightedLoss
from graphscope._probe.differences import Sample, compare, has_context, in_double
from graphscope._probe.isolation import Copier, Unsafe
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat
from graphscope._record.intercept.frames import stack
from graphscope._record.intercept.variables import local_variables
from graphscope._record.state.shared import State

_MAX_FUNCTIONS = 32

Arguments = list[tuple[str, Any]]  # by name: a copy, or the `Unsafe` that says why there is none


class Functions(Detector):
    """Copies the arguments of a Function's first call, and tests it once its node is met."""

    doing = "testing a custom backward"
    writes = (TestedFunction, WeightedLoss)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._arguments: dict[CodeType, Arguments] = {}  # by the forward, until it is tested
        self._tested: set[CodeType] = set()
        self._losses: set[CodeType] = set()  # that return a scalar, and ignore its gradient

    @on(events.FirstComputed)
    def computed(self, event: events.FirstComputed) -> None:
        if not self.state.in_function() or len(self._arguments) >= _MAX_FUNCTIONS:
            return
        forwards = _forwards(torch.autograd.Function)
        frame = next((f for f in stack(event.invocation.frame) if f.f_code in forwards), None)
        if frame and frame.f_code not in self._arguments and frame.f_code not in self._tested:
            with compat.unobserved():
                self._arguments[frame.f_code] = _copy_arguments(frame)

    @on(events.FunctionApplied)
    def applied(self, event: events.FunctionApplied) -> None:
        code = _code_of(event.function)
        if code is None:
            return
        if code not in self._tested:
            self._tested.add(code)
            try:
                with compat.unobserved():
                    self._test(event, code)
            except Unsafe as reason:
                self.facts.gap(probing.unprobed(f"{event.function.__name__}.backward", str(reason)))
        if code in self._losses:
            self._watch_weight(event)

    def _test(self, event: events.FunctionApplied, code: CodeType) -> None:
        function, needs = event.function, event.node.needs_input_grad
        arguments = self._arguments.pop(code, [])
        del arguments[: has_context(function) + inspect.ismethod(function.forward)]  # cls, ctx
        if len(arguments) < len(needs):
            raise Unsafe("the arguments of its forward were not seen")
        for _, value in arguments:
            if isinstance(value, Unsafe):
                raise value
        names, args = zip(*arguments, strict=True)
        if any(n and not isinstance(a, Tensor) for n, a in zip(needs, args, strict=False)):
            raise Unsafe("the arguments of its forward were not seen")
        comparison, slopes = compare(function, Sample(list(names), args, needs))
        if Forward.SCALAR in comparison.forward and any(s.ignores_upstream for s in slopes):
            self._losses.add(code)
        self.facts.count(
            TestedFunction(
                event.op.site,
                function.__name__,
                event.backward.place,
                event.op,
                slopes,
                comparison.forward,
                comparison.numbers,
            )
        )

    def _watch_weight(self, event: events.FunctionApplied) -> None:
        """A loss may ignore its incoming gradient for as long as that is 1."""
        incident = WeightedLoss(event.backward)

        def judge(numbers: Sequence[float | None]) -> None:
            if numbers[0]:
                self.facts.count(incident)

        def arrived(made: Sequence[Any], got: Sequence[Any]) -> None:
            if got[0] is not None and not self.facts.incidents[WeightedLoss][incident]:
                with compat.unobserved():
                    self.later([(got[0] - 1).abs().sum()], judge)

        self.hook(event.node, arrived)

    def release(self) -> None:
        super().release()
        self._arguments.clear()


def _code_of(function: Any) -> CodeType | None:
    return getattr(inspect.unwrap(function.forward), "__code__", None)


def _forwards(base: type) -> set[CodeType | None]:
    subclasses: list[type] = base.__subclasses__()
    return {_code_of(each) for each in subclasses}.union(*map(_forwards, subclasses))


def _copy_arguments(frame: FrameType) -> Arguments:
    """As they are at the forward's first operation, which is before it can have rebound them."""
    code, variables = frame.f_code, local_variables(frame)
    given = [(name, variables.get(name)) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        name = code.co_varnames[code.co_argcount + code.co_kwonlyargcount]
        given += [(f"{name}[{i}]", value) for i, value in enumerate(variables.get(name, ()))]
    return [(name, _copy(value)) for name, value in given]


def _copy(value: object) -> object:
    try:
        return Copier(in_double)(value)
    except Unsafe as reason:
        return reason.with_traceback(None)
