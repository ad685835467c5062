"""Testing each custom Function's backward."""

from __future__ import annotations

import contextlib
import inspect
import math
from collections.abc import Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphscope._facts import operations, probing
from graphscope._facts.probing import Forward, Slope, TestedFunction, WeightedLoss
from graphscope._probe.isolation import Copier, FakeCtx, Unsafe, isolated, names_in, uses
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat
from graphscope._record.intercept.frames import Owner, owner_of, stack
from graphscope._record.intercept.tensors import is_plain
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
        if frame is None or owner_of(frame.f_code.co_filename) is Owner.TORCH:
            return
        if frame.f_code not in self._arguments and frame.f_code not in self._tested:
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
        comparison, slopes = compare(function, ForwardArguments(list(names), args, needs))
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
                    self.after_device_sync([(got[0] - 1).abs().sum()], judge)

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
    """Copy a forward's arguments at its first operation, before it can have rebound them."""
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


# A custom Function's backward against finite differences of its forward, both on copies.

_MAX_ELEMENTS = 1 << 22
_DIRECTIONS = 4
# Relative to each element, so that none crosses zero and leaves a domain.
_STEPS = {torch.float64: 1e-4, torch.float32: 1e-2}
_AGREE = 0.02  # two estimates that are this close are the same

Tensors = list[Tensor]
_ROUNDS = operations.named(
    "round floor ceil trunc sign sgn argmax argmin heaviside bucketize one_hot"
)


class ForwardArguments(NamedTuple):
    """Copies of the arguments that a forward was called with, without its `ctx`."""

    names: list[str]
    args: tuple[Any, ...]
    needs: tuple[bool, ...]


def in_double(tensor: Tensor) -> Tensor:
    """On the CPU, which has float64 whatever the device has. MPS cannot move and cast at once."""
    if not is_plain(tensor) or tensor.is_complex():
        raise Unsafe("it takes a sparse, nested or complex tensor")
    if tensor.numel() > _MAX_ELEMENTS:
        raise Unsafe(f"it takes a tensor of over {_MAX_ELEMENTS:,} elements")
    return tensor.cpu().to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


class Comparison:
    """Tests one Function on one sample. `compare` runs it, and it may raise `Unsafe`."""

    def __init__(self, function: Any, sample: ForwardArguments, dtype: torch.dtype) -> None:
        self._dtype, self._step = dtype, _STEPS[dtype]
        self._function = function
        self._sample = sample
        self._random = torch.Generator().manual_seed(0)
        self._outputs = self._forward(sample.args)
        self._upstream = [self._noise(output) for output in self._outputs]
        self.forward = self._traits()
        self.numbers = self._numbers()

    def slopes(self) -> Iterator[Slope]:
        """One for each input in which the forward is smooth. Read `forward` after them."""
        for position, needed in enumerate(self._sample.needs):
            if needed and (slope := self._slope(position)):
                yield slope

    def _slope(self, position: int) -> Slope | None:
        upstream, argument = self._upstream, self._sample.args[position]
        gradient = self._backward(upstream, position)
        if gradient is None or not gradient.isfinite().all():
            return None  # other kinds report these
        directions = [self._direction(argument) for _ in range(_DIRECTIONS)]
        changes = [self._change(position, direction, self._step) for direction in directions]
        finer = self._change(position, directions[0], self._step / 4)
        reversed_ = self._answer([-2 * each for each in upstream], position)
        ignores = bool(gradient.any()) and torch.equal(gradient, reversed_)
        name, is_flat = self._sample.names[position], not any(each.any() for each in finer)
        if is_flat or _apart(_flat(changes[0]), _flat(finer)) > _AGREE:
            self.forward |= Forward.DISCRETE
            # A surrogate may have any slope, but the chain rule holds for it too.
            is_elementwise = gradient.numel() > 1 and gradient.shape == upstream[0].shape
            return Slope(name, ignores_upstream=True) if ignores and is_elementwise else None

        def along(upstream: Tensors, gradient: Tensor) -> tuple[Tensor, Tensor]:
            claimed = torch.stack([(gradient * each).sum() for each in directions])
            return claimed, torch.stack([_flat(upstream) @ _flat(each) for each in changes])

        claimed, measured = along(upstream, gradient)
        factor = float(claimed @ measured / (measured @ measured))
        sloped = [u * (change != 0) for u, change in zip(upstream, changes[0], strict=True)]
        ones = [torch.ones_like(each) for each in upstream]
        return Slope(
            name,
            _apart(claimed, measured),
            factor if _apart(claimed, factor * measured) < _AGREE else None,
            ignores_upstream=ignores,
            passes_upstream=any(_is_same(gradient, each) for each in upstream),
            is_linear=_apart(reversed_, -2 * gradient) < _AGREE,
            error_where_sloped=_apart(*along(sloped, self._answer(sloped, position))),
            error_for_ones=_apart(*along(ones, self._answer(ones, position))),
        )

    def _cast(self, tensor: Tensor) -> Tensor:
        copy = in_double(tensor)
        return copy.to(self._dtype) if copy.is_floating_point() else copy

    def _forward(self, args: tuple[Any, ...]) -> Tensors:
        return self._run(args)[0]

    def _run(self, args: tuple[Any, ...]) -> tuple[Tensors, FakeCtx, list[Any]]:
        """The differentiable results, the `ctx`, and all the results."""
        function, copy = self._function, Copier(self._cast)
        context = FakeCtx(needs_input_grad=self._sample.needs, non_differentiable=())
        with isolated():
            args = copy(args)
            if has_context(function):
                result = copy(function.forward)(context, *args)
            else:
                result = copy(function.forward)(*args)
                copy(function.setup_context)(context, args, result)
        results = list(result) if isinstance(result, tuple) else [result]
        outputs = [each.double() for each in results if _is_differentiable(each, context)]
        if not outputs:
            raise Unsafe("a copy of it returned no tensor to differentiate")
        return outputs, context, results

    def _backward(self, upstream: Tensors, position: int) -> Tensor | None:
        """Run the backward after a fresh forward, because it may overwrite what was saved."""
        _, context, results = self._run(self._sample.args)
        given = iter(upstream)
        gradients = [
            next(given).to(each.dtype, copy=True)
            if _is_differentiable(each, context)
            else torch.zeros_like(each) if isinstance(each, Tensor) else None
            for each in results
        ]  # fmt: skip
        with isolated():
            answers = Copier(self._cast)(self._function.backward)(context, *gradients)
            answer = (answers if isinstance(answers, tuple | list) else [answers])[position]
            shape = self._sample.args[position].shape
            return None if answer is None else answer.double().sum_to_size(shape)

    def _answer(self, upstream: Tensors, position: int) -> Tensor:
        answer = self._backward(upstream, position)
        return torch.zeros_like(self._sample.args[position]) if answer is None else answer

    def _change(self, position: int, direction: Tensor, step: float) -> Tensors:
        """The derivative of each result along a direction, by central differences."""
        args = self._sample.args
        after, before = (
            self._forward((*args[:position], args[position] + s * direction, *args[position + 1 :]))
            for s in (step, -step)
        )
        if [each.shape for each in after + before] != [each.shape for each in 2 * self._outputs]:
            raise Unsafe("the shape of its result depends on its input's values")
        return [(a - b) / (2 * step) for a, b in zip(after, before, strict=True)]

    def _noise(self, like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=self._random, dtype=torch.float64, device="cpu")

    def _direction(self, argument: Tensor) -> Tensor:
        direction = self._noise(argument) * (argument.abs() if argument.any() else 1)
        is_square = argument.dim() > 1 and argument.shape[-1] == argument.shape[-2]
        # A matrix function may be defined on symmetric matrices alone.
        is_symmetric = is_square and torch.allclose(argument, argument.mT, atol=1e-6)
        return (direction + direction.mT) / 2 if is_symmetric else direction

    def _traits(self) -> Forward:
        code = inspect.unwrap(self._function.forward).__code__
        tensors = [each for each in self._sample.args if isinstance(each, Tensor)]
        traits = {
            Forward.IDENTITY: any(
                torch.equal(self._outputs[0], self._cast(each).double()) for each in tensors
            ),
            Forward.DISCRETE: not _ROUNDS.isdisjoint(
                n.strip("_") for n in _names_behind(self._function.forward)
            ),
            Forward.ITERATES: uses(code, "JUMP_BACKWARD"),
            Forward.SCALAR: all(output.numel() == 1 for output in self._outputs),
        }
        return Forward(sum(trait.value for trait, holds in traits.items() if holds))

    def _numbers(self) -> tuple[float, ...]:
        """Arguments that the forward makes no use of, so that they are there for the backward."""
        unused = []
        for position, value in enumerate(self._sample.args):
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if is_number or (isinstance(value, Tensor) and value.numel() == 1):
                args = list(self._sample.args)
                args[position] = 2 * value
                with contextlib.suppress(Unsafe):
                    if torch.equal(self._forward(tuple(args))[0], self._outputs[0]):
                        unused.append(float(value))
        return tuple(unused)


def compare(function: Any, sample: ForwardArguments) -> tuple[Comparison, tuple[Slope, ...]]:
    try:
        comparison = Comparison(function, sample, torch.float64)
        return comparison, tuple(comparison.slopes())
    except Unsafe:  # it may make float32 tensors of its own, which a product does not promote
        comparison = Comparison(function, sample, torch.float32)
        return comparison, tuple(comparison.slopes())


def has_context(function: Any) -> bool:
    """Whether its forward takes the `ctx`, and not a `setup_context` beside it."""
    return function.setup_context is torch.autograd.Function.setup_context


def _names_behind(forward: Any) -> set[str]:
    """The names that a forward mentions, with those that its helper functions mention."""
    names: set[str] = set()
    functions = [inspect.unwrap(forward)]
    for function in functions:
        new = names_in(function.__code__) - names
        names |= new
        functions += filter(inspect.isfunction, map(function.__globals__.get, new))
    return names


def _is_differentiable(result: object, context: FakeCtx) -> bool:
    is_float = isinstance(result, Tensor) and result.is_floating_point()
    return is_float and not any(result is each for each in context.non_differentiable)


def _is_same(gradient: Tensor, upstream: Tensor) -> bool:
    return gradient.shape == upstream.shape and torch.allclose(gradient, upstream)


def _flat(tensors: Tensors) -> Tensor:
    return torch.cat([each.flatten() for each in tensors])


def _apart(first: Tensor, second: Tensor) -> float:
    """Their distance, over the larger. It is infinite where either is not finite."""
    distance, size = float((first - second).norm()), float(max(first.norm(), second.norm()))
    return math.inf if not math.isfinite(distance) else distance / size if size else 0.0
