"""Whether a module's code uses an attribute, on some path through it that was not taken."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

from graphscope._facts.graph import walk
from graphscope._facts.places import ClassSource
from graphscope._source import construction
from graphscope._source.files import Function


def is_optional(classes: Iterable[ClassSource], attribute: str, ran: Container[str]) -> bool:
    """For an attribute that nothing used. `ran` has the names of the functions that were seen."""
    methods: defaultdict[str, list[Function]] = defaultdict(list)
    for _, method in construction.methods(classes):
        methods[method.name].append(method)

    def mentions(name: str) -> Iterator[ast.Attribute]:
        inside = (node for method in methods.get(name, ()) for node in ast.walk(method))
        return (n for n in inside if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Load))

    entries = [name for name in methods if name == "forward" or name in ran]
    reached = walk(entries, lambda name: (each.attr for each in mentions(name)))
    return any(each.attr == attribute for name in reached for each in mentions(name))
