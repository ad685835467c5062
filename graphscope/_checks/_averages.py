"""Moving averages of weights, and those among them that average a weight with itself."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._facts import operations
from graphscope._facts.flow import LeafSet, Op, union
from graphscope._facts.graph import OpGraph
from graphscope._facts.places import Site
from graphscope._source import files

_MIXES = operations.named("add lerp foreach_add foreach_lerp")
_SCALES = operations.SAME_NUMBERS | operations.named("mul foreach_mul")


def self_averages(analysis: Analysis) -> Iterator[tuple[Op, LeafSet]]:
    """One operation for each line that does it, with the leaves that stand on both its sides."""
    pairs: defaultdict[Site, dict[tuple[int, int], Op]] = defaultdict(dict)
    for graph in analysis.graphs:
        for op in graph.by_id.values():
            if op.name in _MIXES and op.site and not op.leaves and op not in graph.upstream:
                match [_weight(graph, each) for each in graph.inputs(op)]:
                    case [int(one), int(other)]:
                        pairs[op.site][one, other] = op
    for site, mixed in pairs.items():
        shared = [pair for pair in mixed if pair[0] == pair[1]]
        # `p - decay * p` looks the same, but never pairs two weights.
        if shared and (len(shared) < len(mixed) or _pairs_two_models(site)):
            yield mixed[shared[0]], union(1 << index for index, _ in shared)


def _weight(graph: OpGraph, op: Op) -> int | None:
    """The leaf of which this value is a multiple."""
    scaled = graph.ancestors([op], lambda each: each.leaf is None and each.name in _SCALES)
    sources = [
        each
        for each in scaled
        if each.shape and (each.leaf is not None or each.name not in _SCALES)
    ]
    return sources[0].leaf if len(sources) == 1 else None


def _pairs_two_models(site: Site) -> bool:
    """Whether the line is in a loop over `zip(a.parameters(), b.parameters())`."""
    found = files.find(site.place)
    loops = (n for n in found[0].ancestors(found[1]) if isinstance(n, ast.For)) if found else ()
    return any(ast.unparse(loop.iter).count("parameters()") == 2 for loop in loops)
