"""The operations that lead to the losses, for the checks on how a loss is put together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from graphscope._analysis.analysis import Analysis, once
from graphscope._facts.flow import Op


@dataclass
class LossGraph:
    """One backward's operations, which can be followed both ways."""

    ops: dict[int, Op]
    roots: list[Op]

    def parents(self, op: Op) -> list[Op]:
        return [self.ops[each] for each in op.parents if each in self.ops]

    def behind(self, ends: Iterable[Op], passes: Callable[[Op], object]) -> Iterator[Op]:
        """Yield the ends and their ancestors, and go no further than an operation that fails."""
        todo = list(ends)
        seen = set(todo)
        for op in todo:
            yield op
            for parent in self.parents(op) if passes(op) else ():
                if parent not in seen:
                    seen.add(parent)
                    todo.append(parent)

    def origins(self, op: Op, through: frozenset[str]) -> list[Op]:
        """The nearest operations behind this value that have none of these names."""
        found = self.behind([op], lambda each: each.name in through)
        return [each for each in found if each.name not in through or not self.parents(each)]

    def is_plain(self, op: Op) -> bool:
        """Whether it is no layer: it takes no parameter, or only one that is a single number."""
        return not any(parent.leaf is not None and parent.shape for parent in self.parents(op))

    @cached_property
    def tail(self) -> list[Op]:
        """The last layers, and all between them and the loss, in the order in which they ran."""
        return sorted(self.behind(self.roots, self.is_plain), key=lambda op: op.id)

    @cached_property
    def users(self) -> dict[Op, list[Op]]:
        """Of each value, within the tail."""
        users: defaultdict[Op, list[Op]] = defaultdict(list)
        for op in self.tail:
            for parent in self.parents(op):
                users[parent].append(op)
        return users


@once
def graphs(analysis: Analysis) -> list[LossGraph]:
    ops = analysis.ops
    ends = (snapshot.roots for snapshot in analysis.facts.snapshots if snapshot.roots)
    return [LossGraph(ops, [ops[root] for root in roots]) for roots in ends]
