"""Choosing the operations that a report's graph shows, and marking the findings on them."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.naming import cut_name, cut_site
from graphscope._facts.flow import Cut, CutKind, Op, OpGraph, Saved, ancestors
from graphscope._facts.places import Place, Site
from graphscope._report.claims import Claim, locate
from graphscope._report.finding import Severity
from graphscope._report.graph import Graph, Mark, Node, Role
from graphscope._source import lookup

_MAX_LOSSES = 3


def graph(analysis: Analysis, claims: Sequence[Claim]) -> Graph:
    facts = analysis.facts
    snapshots = {snapshot: snapshot.ops() for snapshot in facts.snapshots}
    upstream = functools.cache(lambda snapshot: ancestors(snapshots[snapshot], snapshot.roots))
    chosen: dict[OpGraph, None] = {}
    exits: dict[int, Cut] = {}
    marks: defaultdict[int, list[Mark]] = defaultdict(list)
    for number, claim in enumerate(claims):
        for target, text in claim.marks if claim.severity is not Severity.NOTE else ():
            found = {
                snapshot: _matches(target, snapshots[snapshot])
                for snapshot in (*chosen, *snapshots)
            }
            # Best is a snapshot in which it leads to the loss.
            leading = {
                s: [op for op in ops if op.id in upstream(s)] for s, ops in found.items() if ops
            }
            snapshot = next((s for s in leading if leading[s]), next(iter(leading), None))
            if snapshot:
                chosen[snapshot] = None
                hits = leading[snapshot] or found[snapshot][-1:]
                if isinstance(target, Cut) and target.kind.is_region:
                    hits = [_way_out(hits[-1], snapshots[snapshot], upstream(snapshot))]
                    exits[hits[0].id] = target
                for op in hits:
                    marks[op.id].append(Mark(number, text))
    if not any(snapshot.roots for snapshot in chosen):
        by_line = {
            _loss_line(snapshot, snapshots[snapshot]): snapshot for snapshot in reversed(snapshots)
        }
        firsts = [snapshot for snapshot in snapshots if snapshot in by_line.values()]
        chosen |= dict.fromkeys(([s for s in firsts if s.roots] or firsts)[:_MAX_LOSSES])

    ops = {op.id: op for op in facts.leaves.ops.values()}
    saved: dict[int, list[Saved]] = {}
    for snapshot in chosen:
        ops |= snapshots[snapshot]
        saved |= snapshot.saved
    losses = {root for snapshot in chosen for root in snapshot.roots}
    shown = {facts.leaves.ops[leaf.index].id for leaf in analysis.leaves(analysis.parameters)}
    ends = (
        [*losses, *marks]
        if losses
        else [i for i, op in ops.items() if op.leaves and op.leaf is None]
    )
    kept = ancestors(ops, ends) | shown
    for each, cut in exits.items():
        ops[each] = replace(ops[each], cut=cut, site=cut_site(cut), module=None)
    return _build(analysis, [ops[i] for i in sorted(kept)], losses, marks, saved)


def _loss_line(snapshot: OpGraph, ops: dict[int, Op]) -> Site | None:
    return ops[snapshot.roots[0]].site if snapshot.roots else None


def _matches(target: Op | Cut | Site | None, ops: dict[int, Op]) -> list[Op]:
    if isinstance(target, Op):
        return [target] if target.id in ops else []
    if isinstance(target, Cut) and target.kind is CutKind.BACKWARD_NONE:
        return [op for op in ops.values() if op.site == target.effect and op.leaves]
    if isinstance(target, Cut):
        return [op for op in ops.values() if op.cut is target]
    return [op for op in ops.values() if target and op.site == target]


def _way_out(last: Op, ops: dict[int, Op], upstream: set[int]) -> Op:
    """The last operation of a region: its cut is drawn there, once."""
    for op in ops.values():
        if last.id in op.parents and op.id in upstream and op.gradless:
            last = op
    return last


def _build(
    analysis: Analysis,
    ops: list[Op],
    losses: set[int],
    marks: dict[int, list[Mark]],
    saved: dict[int, list[Saved]],
) -> Graph:
    names, present = analysis.names, {op.id for op in ops}
    places: dict[Place, int] = {}
    modules: dict[str, str] = {}
    variable_at = functools.cache(lookup.result_name)
    # Of the operations that one call ran, only the last made what the variable holds.
    inner = {p for op in ops for p in op.parents if _same_call(analysis.ops.get(p), op)}
    nodes = []
    for op in ops:
        role, name, module = Role.OPERATION, op.name, op.module
        if op.leaf is not None:
            role = Role.PARAMETER if analysis.parameters >> op.leaf & 1 else Role.LEAF
            name, module = names.leaf(op.leaf), analysis.facts.leaves.all[op.leaf].module
        for each in module.lineage() if module else ():
            modules[names.path(each)] = each.class_name
        site = op.site if role is not Role.PARAMETER else None
        named = site and op.leaf is None and op.id not in inner
        nodes.append(
            Node(
                op.id,
                role,
                name,
                tuple(parent for parent in dict.fromkeys(op.parents) if parent in present),
                None if op.shape is None else tuple(op.shape),
                names.path(module),
                places.setdefault(site.place, len(places)) if site else None,
                variable_at(site.place) if site and named else None,
                live=bool(op.leaves),
                cut=cut_name(op.cut) if op.cut and op.cut.kind.cuts else None,
                is_loss=op.id in losses,
                data=None if op.data is None else tuple(op.data),
                saved=tuple(
                    each._replace(shape=tuple(each.shape)) for each in saved.get(op.id, ())
                ),
                marks=tuple(dict.fromkeys(marks.get(op.id, ()))),
            )
        )
    truncated = any(op.leaves and not present.issuperset(op.parents) for op in ops)
    return Graph(tuple(nodes), tuple(map(locate, places)), modules, truncated)


def _same_call(earlier: Op | None, later: Op) -> bool:
    if earlier is None or earlier.site is None or later.site is None:
        return False
    is_loop = earlier.site == later.site and earlier.module is later.module
    return earlier.site.place == later.site.place and not is_loop
