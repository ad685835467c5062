"""Putting a job's DTensors together again, from the sketches of its ranks' shards."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeAlias

from graphscope._facts.stats import Stats, joined
from graphscope._report.first_steps import Access, Change, StepRecord
from graphscope._report.graph import Node

# Gives what is to stand in place of a summary. The key is the same on each rank.
_Visit: TypeAlias = Callable[[Hashable, Stats], Stats | None]


def assembled(records: Sequence[StepRecord]) -> list[StepRecord]:
    """The records of one step, by rank, with the summary of each shard replaced by the whole's."""
    shards: dict[tuple[int, Hashable], Stats] = {}
    for rank, record in enumerate(records):
        _rewritten(record, lambda key, stats, rank=rank: shards.setdefault((rank, key), stats))  # type: ignore[misc]
    if not shards:
        return list(records)

    def whole(key: Hashable, stats: Stats) -> Stats | None:
        assert stats.shard is not None
        parts = [shards.get((rank, key)) for rank in stats.shard.ranks]
        return _whole([each for each in parts if each]) if all(parts) else None

    return [_rewritten(record, whole) for record in records]


def _whole(parts: list[Stats]) -> Stats | None:
    shard = parts[0].shard
    assert shard is not None
    if len({(each.shard and each.shard.size, len(each.sketch)) for each in parts}) > 1:
        return None
    sketch = tuple(map(sum, zip(*(each.sketch for each in parts), strict=True)))
    together = replace(joined(parts), sketch=sketch, size=shard.size)
    if not shard.is_partial:
        return together
    # Of a sum, only the mean and the sketch follow from its terms. The sketch estimates the norm.
    norm, mean = math.hypot(*sketch), sum(each.mean * each.size for each in parts) / shard.size
    variance = max(norm * norm - mean * mean * shard.size, 0.0) / max(shard.size - 1, 1)
    return replace(together, mean=mean, norm=norm, std=math.sqrt(variance))


def _rewritten(record: StepRecord, visit: _Visit) -> StepRecord:
    turns = Counter[Hashable]()

    def of(name: Hashable, stats: Stats | None) -> Stats | None:
        if stats is None or stats.shard is None:
            return stats
        turns[name] += 1
        return visit((name, turns[name]), stats)

    def node(each: Node) -> Node:
        if not any(stats and stats.shard for stats in (each.value, each.grad)):
            return each
        name = each.name, each.module, each.location and each.location.line
        return replace(
            each, value=of((name, "value"), each.value), grad=of((name, "grad"), each.grad)
        )

    def accesses(name: Hashable, each: Sequence[Access]) -> tuple[Access, ...]:
        return tuple(replace(one, stats=of((name, one.location.line), one.stats)) for one in each)

    def change(name: Hashable, each: Change) -> Change:
        before, after = (of((name, "weighted"), one) for one in each.weighted or (None, None))
        return replace(
            each,
            stats=of((name, "after"), each.stats),
            before=of((name, "before"), each.before),
            weighted=(before, after) if before and after else None,
            writes=accesses((name, "write"), each.writes),
        )

    nodes = tuple(map(node, record.graph))
    return replace(
        record,
        graph=record.graph if nodes == record.graph.nodes else replace(record.graph, nodes=nodes),
        updates={name: change(name, each) for name, each in record.updates.items()},
        buffers={name: change((name, "buffer"), each) for name, each in record.buffers.items()},
        edits={name: accesses((name, "edit"), each) for name, each in record.edits.items()},
    )
