"""`graphscope explain`: a kind's page of the manual."""

from __future__ import annotations

import difflib
import sys
from argparse import Namespace

from rich.markdown import Markdown

from graphscope import _checks
from graphscope._cli.misuse import MisuseError
from graphscope._render import terminal


def main(options: Namespace) -> int:
    kinds = _checks.kinds()
    if options.kind is None:
        for kind in sorted(kinds):
            print(f"{kind:<22} {_checks.page(kind).splitlines()[2]}")
        return 0
    if options.kind not in kinds:
        close = difflib.get_close_matches(options.kind, kinds, n=1, cutoff=0.4)
        hint = (
            f"Did you mean {close[0]}?" if close else f"The kinds are {', '.join(sorted(kinds))}."
        )
        raise MisuseError(f"there is no kind {options.kind!r}. {hint}")
    page = _checks.page(options.kind)
    terminal.emit(Markdown(page)) if sys.stdout.isatty() else print(page, end="")
    return 0
