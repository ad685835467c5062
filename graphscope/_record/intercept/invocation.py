"""One intercepted call, as its observer sees it."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeAlias

from graphscope._record.intercept.frames import CallSite
from graphscope._record.intercept.operators import Operator


@dataclass(slots=True)
class Invocation:
    """The function, where it was called from, and its arguments."""

    operator: Operator
    call: CallSite
    frame: FrameType
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass(slots=True)
class Raised:
    """Sent in place of a result. Throwing the exception in would add to its traceback."""

    error: BaseException


# An observer looks at the arguments, yields once while torch does the work, and gets the result.
Observation: TypeAlias = Generator[None, Any, None]
Observer: TypeAlias = Callable[[Invocation], Observation]
