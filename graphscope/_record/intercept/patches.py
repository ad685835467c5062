"""The few things that no hook of torch's shows, or that a mode would change."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from graphscope._patching import patched
from graphscope._record.intercept import compat
from graphscope._record.intercept.mode import Mode, pop_all_modes, push_all_modes

_PLAIN = (Tensor, torch.nn.Parameter)


@contextlib.contextmanager
def keep_fast_paths() -> Iterator[None]:
    """Any mode turns off the transformer fast path, and that changes a model's outputs in eval.

    The layers ask `torch.overrides.has_torch_function`. Only their two modules get another one:
    Dynamo remembers for good whatever it first finds in `torch.overrides` itself.
    """
    view = _torch_without_our_modes()
    with (
        compat.scripted_as(_has_torch_function, torch.overrides.has_torch_function),
        patched(torch.nn.modules.activation, "torch", view),
        patched(torch.nn.modules.transformer, "torch", view),
    ):
        yield


@functools.cache  # Dynamo guards on this object, and would compile again for each new one
def _torch_without_our_modes() -> ModuleType:
    return _with(torch, overrides=_with(torch.overrides, has_torch_function=_has_torch_function))


def _with(module: ModuleType, **replaced: object) -> ModuleType:
    view = ModuleType(module.__name__)
    vars(view).update(replaced, __getattr__=functools.partial(getattr, module))
    return view


def _has_torch_function(arguments: Any) -> bool:
    """What torch would answer if our modes were not there."""
    if is_compiling() and compat.mode_count() == 1:
        return any(type(each) not in _PLAIN and isinstance(each, Tensor) for each in arguments)
    if is_compiling() or any(
        type(compat.mode_at(i)) is not Mode for i in range(compat.mode_count())
    ):
        return torch.overrides.has_torch_function(arguments)
    modes = pop_all_modes()
    try:
        return torch.overrides.has_torch_function(arguments)
    finally:
        push_all_modes(modes)


compat.hide_from_dynamo(_has_torch_function)


def watch(
    cls: type, method: str, before: Callable[..., None]
) -> contextlib.AbstractContextManager[None]:
    """Have `before` called with the same arguments, ahead of a method that no hook shows."""
    original = getattr(cls, method)

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        before(*args, **kwargs)
        return original(*args, **kwargs)

    return patched(cls, method, watched)


def watch_scaler_step(
    ended: Callable[[torch.amp.GradScaler, Any], None],
) -> contextlib.AbstractContextManager[None]:
    """A scaler that finds an overflow does not call the optimizer, so no hook shows that turn."""
    original = torch.amp.GradScaler.step

    @functools.wraps(original)
    def step(scaler: torch.amp.GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(scaler, optimizer, *args, **kwargs)
        ended(scaler, optimizer)
        return result

    return patched(torch.amp.GradScaler, "step", step)


def watch_constructor(
    cls: type, made: Callable[[Tensor, object, str], None]
) -> contextlib.AbstractContextManager[None]:
    """`nn.Parameter(x)` and `Variable(x)` leave the graph without a call that a mode is shown."""
    original = cls.__new__

    @functools.wraps(original)
    def new(kind: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = original(kind, *args, **kwargs)
        made(tensor, args[0] if args else kwargs.get("data"), cls.__name__)
        return tensor

    compat.hide_from_dynamo(new)
    return patched(cls, "__new__", staticmethod(new))


def follow_new_threads(mode: Mode) -> contextlib.AbstractContextManager[None]:
    """A thread does not inherit the modes of the one that starts it."""
    original = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def bootstrap(thread: threading.Thread) -> None:
        mode.install()
        try:
            original(thread)
        finally:
            mode.uninstall()

    return patched(threading.Thread, "_bootstrap_inner", bootstrap)


def watch_backward(
    begins: Callable[[Any], None] | None = None, ran: Callable[[], None] | None = None
) -> contextlib.AbstractContextManager[None]:
    """For when no mode is on. `ran` is not called for one inside another, as a checkpoint's is."""
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if begins:
            begins(tensors)
        original(tensors, *args, **kwargs)
        if ran and not compat.is_inside_backward():
            ran()

    compat.hide_from_dynamo(backward)
    return patched(torch.autograd, "backward", backward)


def watch_optimizer_calls(
    zeroing: Callable[[FrameType], None], ended: Callable[[], None]
) -> contextlib.AbstractContextManager[object]:
    """torch runs `zero_grad` and `step` in a profiler's range, which is closed even on an error.

    `zeroing` is given the frame of `Optimizer.zero_grad`, and `ended` is called after either.
    """
    ranges = torch.autograd.profiler.record_function
    enter, leave = ranges.__enter__, ranges.__exit__

    def entered(self: Any) -> Any:
        if not is_compiling() and self.name.startswith("Optimizer.zero_grad#"):
            zeroing(sys._getframe(1))
        return enter(self)  # type: ignore[no-untyped-call]

    def left(self: Any, *error: Any) -> None:
        leave(self, *error)
        if not is_compiling() and self.name.startswith("Optimizer."):
            ended()

    compat.hide_from_dynamo(entered)
    compat.hide_from_dynamo(left)
    both = contextlib.ExitStack()
    both.enter_context(patched(ranges, "__enter__", entered))
    both.enter_context(patched(ranges, "__exit__", left))
    return both
