"""Patches that show where a checkpointed function starts and ends, in both of its runs.

No mode sees the second run, because torch takes a mode off its stack for the whole of `backward`.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, Protocol

from torch.utils import checkpoint

from graphscope._patching import patched
from graphscope._record.intercept import compat


class Watcher(Protocol):
    """Follows one call of `checkpoint`. None of its methods may raise."""

    def begin(self, frame: FrameType, arguments: Sequence[object]) -> None:
        """The function is about to run. The first run is the forward pass."""

    def end(self, result: object, error: BaseException | None) -> None: ...


@contextlib.contextmanager
def watching(watcher_for: Callable[[bool], Watcher | None]) -> Iterator[None]:
    """`watcher_for` is asked at each call of `checkpoint`, and told whether it is reentrant."""
    original: Callable[..., Any] = checkpoint.CheckpointFunction.forward

    @functools.wraps(original)
    def forward(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
        watcher = watcher_for(True)
        try:
            return original(ctx, _watched(function, watcher) if watcher else function, *args)
        except BaseException as error:
            _hide_this_frame(error)
            raise

    # A checkpoint that is not reentrant has these hooks in force during its forward pass.
    make_hooks = getattr(checkpoint, compat.CHECKPOINT_HOOKS)

    def hooks(frame: Any) -> Any:
        watcher = watcher_for(False)
        if watcher is None:
            return make_hooks(frame)
        frame.recompute_fn = _watched(frame.recompute_fn, watcher)
        return _WatchedHooks(make_hooks(frame), watcher)

    with (
        patched(checkpoint.CheckpointFunction, "forward", staticmethod(forward)),
        patched(checkpoint, compat.CHECKPOINT_HOOKS, hooks),
    ):
        yield


def _watched(function: Callable[..., Any], watcher: Watcher) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        watcher.begin(sys._getframe(), args)
        try:
            result = function(*args)
        except BaseException as error:
            watcher.end(None, error)
            _hide_this_frame(error)
            raise
        watcher.end(result, None)
        return result

    run.__wrapped__ = function  # type: ignore[attr-defined]
    return run


def _hide_this_frame(error: BaseException) -> None:
    """The traceback is then the same as without a trace."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


class _WatchedHooks(NamedTuple):
    """torch's saved-tensor hooks for one forward pass, which also tell a watcher of that pass."""

    hooks: contextlib.AbstractContextManager[None]
    watcher: Watcher

    def __enter__(self) -> None:
        self.hooks.__enter__()
        self.watcher.begin(sys._getframe(), ())

    def __exit__(self, *error: Any) -> None:
        self.watcher.end(None, error[1])
        self.hooks.__exit__(*error)
