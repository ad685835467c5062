"""Where a variable was last assigned, in a script or in any cell of a notebook."""

from __future__ import annotations

import linecache
import re
import sys

from graphscope._facts.places import Place, Site
from graphscope._source import files, lookup


def assignment(name: str, seen_at: Place | None) -> Site | None:
    """A notebook's cells share their variables, so the latest cell that assigns it counts."""
    if seen_at is None:
        return None
    found = lookup.variable_definition(seen_at, name)
    if found is None and (here := number(seen_at.file)):
        numbered = ((number(file), file) for file in list(linecache.cache))
        earlier = sorted((pair for pair in numbered if 0 < pair[0] <= here), reverse=True)
        places = (lookup.variable_definition(Place(file, sys.maxsize), name) for _, file in earlier)
        found = next(filter(None, places), None)
    return Site(found) if found else None


def number(file: str) -> int:
    """The 3 of `In[3]`, or 0 for a file that is no numbered cell."""
    digits = re.search(r"\d+", files.cell_name(file) or "")
    return int(digits[0]) if digits else 0
