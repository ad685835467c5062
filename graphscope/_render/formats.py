"""Writing the picture to a file, in the format that its suffix names."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from graphscope._patching import collector_paused
from graphscope._render import dot, layout, page
from graphscope._report.report import Report
from graphscope._report.storage import write_atomically

SUFFIXES = (".svg", ".png", ".pdf", ".dot", ".html")


def suffix_of(path: str | os.PathLike[str]) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        known = ", ".join(SUFFIXES)
        raise ValueError(f"Cannot draw to {os.fspath(path)!r}: the suffix must be one of {known}.")
    return suffix


@collector_paused()
def write(report: Report, path: Path, view: str) -> Path:
    """If Graphviz cannot lay the picture out, write its source beside `path` and say so."""
    suffix = suffix_of(path)
    if suffix == ".html" and view in dot.VIEWS:  # the page holds both; `draw` refuses any other
        content = page.build(report).encode()
    elif suffix == ".dot":
        content = dot.draw(report, view).source.encode()
    else:
        try:
            content = layout.run(dot.draw(report, view).source, suffix[1:])
        except layout.LayoutError as error:
            fallback = write(report, path.with_suffix(".dot"), view)
            print(f"graphscope wrote {fallback}, not {path.name}. {error}", file=sys.stderr)
            return fallback
    write_atomically(path, content)
    return path
