"""Printing, whatever the program has done to its standard streams."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import TextIO


def write(text: str | Callable[[TextIO], str], *, errors: bool = False) -> None:
    """Write to stdout; to stderr if it is gone, or for `errors`. `text` may depend on which."""
    for stream in (None if errors else sys.stdout, sys.stderr, sys.__stderr__):
        if stream is None:
            continue
        with contextlib.suppress(ValueError):  # it is closed
            words = text if isinstance(text, str) else text(stream)
            encoding = getattr(stream, "encoding", None) or "utf-8"
            print(
                words.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True
            )
            return
