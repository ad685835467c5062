"""The graph of one step, and the walks that every graph in the package shares."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from graphscope._facts.flow import Module, Op, Shape
from graphscope._facts.places import Place, Site
from graphscope._facts.stats import Measured

T = TypeVar("T", bound=Hashable)


def walk(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield the starts, and then all that can be reached from them: each once, nearest first."""
    seen = dict.fromkeys(starts)
    todo = list(seen)
    for each in todo:
        yield each
        for neighbour in neighbours(each):
            if neighbour not in seen:
                seen[neighbour] = None
                todo.append(neighbour)


def in_order(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> list[T]:
    """The same as `walk`, but each comes after all that lead to it, as in a backward pass."""
    edges: dict[T, list[T]] = {}
    for each in walk(starts, edges.__getitem__):  # which yields each before it asks about it
        edges[each] = list(neighbours(each))
    waiting = Counter(neighbour for each in edges.values() for neighbour in each)
    order = [each for each in edges if not waiting[each]]
    for each in order:
        for neighbour in edges[each]:
            waiting[neighbour] -= 1
            if not waiting[neighbour]:
                order.append(neighbour)
    return order


class Vertex(Protocol):
    """An `Op` of the recorder, or a `Node` of a report."""

    @property
    def id(self) -> int: ...

    @property
    def parents(self) -> tuple[int, ...]: ...

    def __hash__(self) -> int: ...


V = TypeVar("V", bound=Vertex)


def _always(vertex: object) -> bool:
    return True


class Dag(Generic[V]):
    """Walks over whatever a subclass has in `by_id`. A parent that is not in it is passed over.

    `ancestors` and `descendants` yield their starts too. They yield a vertex for which `through`
    is false, and go no further from it.
    """

    by_id: Mapping[int, V]

    def inputs(self, vertex: V) -> list[V]:
        by_id = self.by_id
        return [by_id[parent] for parent in vertex.parents if parent in by_id]

    def users(self, vertex: V) -> list[V]:
        return self._users.get(vertex.id, [])

    def ancestors(self, ends: Iterable[V], through: Callable[[V], object] = _always) -> Iterator[V]:
        return walk(ends, lambda each: self.inputs(each) if through(each) else ())

    def ancestors_among(self, end: V, among: Callable[[V], object]) -> list[V]:
        """Unlike `ancestors`, it leaves out those at which it stops. `end` comes first."""
        return list(walk([end], lambda each: filter(among, self.inputs(each))))

    def descendants(
        self, starts: Iterable[V], through: Callable[[V], object] = _always
    ) -> Iterator[V]:
        return walk(starts, lambda each: self.users(each) if through(each) else ())

    @functools.cached_property
    def _users(self) -> dict[int, list[V]]:
        users: dict[int, list[V]] = {}
        for vertex in self.by_id.values():
            for parent in dict.fromkeys(vertex.parents):
                users.setdefault(parent, []).append(vertex)
        return users


@dataclass(frozen=True)
class Saved:
    """A tensor that an operation keeps for backward."""

    slot: str
    shape: Shape
    version: int | None  # None if it was read in an earlier turn of the same line
    size: int


class _Loss(Protocol):
    scale: float


@dataclass(eq=False)
class Kept:
    """The copies of one result and of its gradient that `keep=` asked for. They are tensors."""

    tensor: Any
    grad: Any = None
    loss: _Loss | None = None  # whose `GradScaler` factor is still in `grad`


@dataclass(eq=False)
class OpGraph(Dag[Op]):
    """Every operation of one step, with the older values that they took as operands."""

    step: int = 1
    start: int = 0  # no operation with a smaller id ran in it
    by_id: dict[int, Op] = field(default_factory=dict)
    roots: list[Op] = field(default_factory=list)  # of each backward and `autograd.grad`
    losses: list[Op] = field(default_factory=list)  # those whose gradients went into `.grad`
    left_out: int = 0  # of the step's first operations, for the cap
    saved: dict[int, list[Saved]] = field(default_factory=dict)  # where that was read
    values: dict[int, Measured] = field(default_factory=dict)  # by result, under values=True
    applied: set[int] = field(default_factory=set)  # the leaves among those whose gradient is known
    kept: dict[int, Kept] = field(default_factory=dict)  # by result, under keep=
    # Under values=True or keep=, the calls that each operation's result may be returned through.
    callers: dict[int, tuple[Place, ...]] = field(default_factory=dict)

    def copy(self) -> OpGraph:
        """With the operations in the order in which they ran."""
        return replace(self, by_id=dict(sorted(self.by_id.copy().items())), roots=self.roots[:])

    def extend(self, later: OpGraph) -> None:
        self.by_id |= later.by_id
        self.roots += later.roots
        self.losses += later.losses
        self.saved |= later.saved
        self.callers |= later.callers
        for number, kept in later.kept.items():
            if number not in self.kept or self.kept[number].grad is None:
                self.kept[number] = kept
        # A leaf is in both. Its gradient is the one that its own optimizer applied.
        for number, measured in later.values.items():
            if number in later.applied or number not in self.values:
                self.values[number] = measured
        self.left_out += later.left_out

    @functools.cached_property
    def upstream(self) -> Set[Op]:
        """Those whose values went into something that was differentiated, nearest to it first."""
        return dict.fromkeys(self.ancestors(self.roots)).keys()

    @functools.cached_property
    def tail(self) -> list[Op]:
        """The last layers, and all between them and the loss, in the order in which they ran."""
        found = self.ancestors(self.roots, lambda op: not (op.is_data or self.is_layer(op)))
        return sorted((op for op in found if not op.is_data), key=lambda op: op.id)

    def is_layer(self, op: Op) -> bool:
        """Whether it takes a parameter that is more than a single number."""
        return any(each.leaf is not None and each.shape for each in self.inputs(op))

    def origins(self, op: Op, through: Container[str]) -> list[Op]:
        """The nearest operations behind this value that have none of these names."""
        found = self.ancestors([op], lambda each: each.name in through)
        return [each for each in found if each.name not in through or not self.inputs(each)]


class Keeper(NamedTuple):
    """The line and the module whose operation was the first to save a storage."""

    site: Site | None
    module: Module | None
    leaf: int | None  # whose values the storage holds: it may turn out to be a parameter


@dataclass
class MemoryFacts:
    """The detector `Memory` writes it."""

    # The most that each kept in any one of the graphs that were measured.
    kept: Counter[Keeper] = field(default_factory=Counter)
