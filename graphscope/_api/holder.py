"""Finding the user's name for a trace, so that advice can be typed as it stands."""

from __future__ import annotations

from types import FrameType

from graphscope._record.intercept.frames import Owner, owner_of, stack
from graphscope._record.intercept.variables import local_variables


def holder_of(trace: object, frame: FrameType) -> str:
    """The variable that holds the trace or its callback, or "" if the program has none."""
    for each in stack(frame):
        if owner_of(each.f_code.co_filename) is not Owner.USER:
            continue
        for name, value in (dict(each.f_globals) | local_variables(each)).items():
            if not str(name)[:1].isalpha():  # IPython keeps results in `_` and `_3`
                continue
            if value is trace:
                return name
            is_callback = str(type(value).__module__).startswith("graphscope.integrations")
            if is_callback and getattr(value, "trace", None) is trace:
                return f"{name}.trace"
    return ""
