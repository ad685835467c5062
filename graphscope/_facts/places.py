"""Where in the source something happened."""

from __future__ import annotations

import functools
import itertools
import os
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

_INSTALLED = {"site-packages", "dist-packages", "transformers_modules", "diffusers_modules"}


class Place(NamedTuple):
    """A stretch of source. Columns count UTF-8 bytes, as code objects and `ast` do."""

    file: str
    line: int
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None
    function: str = "<module>"


class Site(NamedTuple):
    """The innermost line outside torch, whether the user wrote it or installed it.

    So the analysis is the same for a library and for a checkout of it. Only when a finding is
    published does the user's own call take the first place.
    """

    place: Place
    torch_frame: Place | None = None  # the line of torch that acted on its behalf
    # The user's line that led there, if `place` is installed code or only forwards its arguments.
    caller: Place | None = None

    @property
    def via(self) -> str:
        """The function of torch that acted, or "" if the line itself did."""
        return self.torch_frame.function if self.torch_frame else ""

    @property
    def plain(self) -> Site:
        """Without torch's line, where that would tell the user nothing."""
        return Site(self.place, None, self.caller)

    @property
    def own(self) -> Place:
        """The user's own line."""
        return self.caller or self.place

    @property
    def installed(self) -> bool:
        return is_installed(self.place.file)


@functools.lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    """Whether a package manager or a model hub put the file there."""
    parts = PurePath(file).parts
    if not _INSTALLED.isdisjoint(parts) or ("torch", "hub") in itertools.pairwise(parts):
        return True
    home = os.environ.get("TORCH_HOME")
    return bool(home and PurePath(file).is_relative_to(os.path.join(home, "hub")))


@dataclass(frozen=True)
class ClassSource:
    """Where to look for a class's statements, should one of its attributes come under suspicion."""

    file: str
    name: str
    installed: bool
