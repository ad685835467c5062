"""The user's variables that hold each result of a step, and the copies that `keep=` has made."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from graphscope._facts.flow import Op
from graphscope._facts.graph import OpGraph
from graphscope._facts.places import Place
from graphscope._source.assignments import Assignments, Position


class Holders(NamedTuple):
    """The variables that hold one result."""

    variable: str | None = None  # in the function that computed it
    aliases: tuple[str, ...] = ()  # in the functions that it was returned to, and any others


class _Variable(NamedTuple):
    name: str
    file: str
    function: str


def holders(step: OpGraph, ops: Sequence[Op]) -> dict[int, Holders]:
    """By the id of each result of these operations, which are in the order in which they ran."""
    assignments = Assignments()
    positions = dict(_positions(ops))
    held: dict[int, list[_Variable]] = {}
    latest: dict[_Variable, int] = {}
    found = {}
    for op in ops:
        if op.site is None or op.leaf is not None:
            continue
        for number in _results(op):
            variables = []
            if number in positions:
                assigned = assignments.variables(_places(step, op), positions[number])
                variables = [_Variable(name, at.file, at.function) for at, name in assigned]
            if number == op.id and op.overwrites in held:  # those variables now hold the new value
                variables += [each for each in held[op.overwrites] if latest[each] == op.overwrites]
            held[number] = variables
            latest |= dict.fromkeys(variables, number)
            here = op.site.place.file, op.site.place.function
            own = next((each.name for each in variables if each[1:] == here), None)
            # A subscript such as `out["key"]` is left out, because a report must mask strings.
            others = (each.name for each in variables if each.name != own and "[" not in each.name)
            found[number] = Holders(own, tuple(dict.fromkeys(others)))
    return found


def copies(step: OpGraph) -> Iterator[tuple[int, tuple[Any, Any]]]:
    """Each kept result's value and gradient, the latter without a `GradScaler`'s factor."""
    for number, kept in step.kept.items():
        scale = kept.loss.scale if kept.loss else 1.0
        yield number, (kept.tensor, kept.grad if scale == 1 else kept.grad / scale)


def _results(op: Op) -> list[int]:
    return [each.id for each in op.results] or [op.id]


def _places(step: OpGraph, op: Op) -> Iterator[Place]:
    """The operation's expression, and then the calls that led to it, as far as they are known."""
    assert op.site is not None
    yield op.site.place
    if op.id in step.callers:
        yield from step.callers[op.id]
        return
    # A default trace knows only the calls of modules. All that torch's own run share one place.
    places = [place for place, _ in itertools.groupby(site.place for site in op.sites)]
    for inner, outer in itertools.pairwise(places):
        if inner.function.rpartition(".")[2] != "forward":
            return
        yield outer


def _positions(ops: Sequence[Op]) -> Iterator[tuple[int, Position]]:
    """The results that an expression returned, and not only used along the way."""
    computed = (op for op in ops if op.site and op.leaf is None)
    for _, run in itertools.groupby(computed, lambda op: op.site and op.site.place):
        for evaluation in _evaluations(list(run)):
            used = {number for op in evaluation for number in op.operands or op.parents}
            # A result keeps its position through what is done to it afterwards, as a transpose.
            rank: dict[int, int] = {}
            for op in evaluation:
                inherited = (rank[each] for each in op.operands or op.parents if each in rank)
                is_one_of_several = bool(op.results) or not op.dtype
                for number in _results(op):
                    rank[number] = number if is_one_of_several else next(inherited, number)
            ends = sorted(rank.keys() - used, key=lambda number: (rank[number], number))
            yield from ((number, Position(at, len(ends))) for at, number in enumerate(ends))


def _evaluations(ops: list[Op]) -> Iterator[list[Op]]:
    """Split the operations of one expression where a loop comes round to it again."""
    start, first = 0, ops[0]
    for at, op in enumerate(ops[1:], 1):
        is_called = bool(op.dtype)  # unlike the nodes that `autograd.grad` leaves behind
        is_again = (op.name, op.site, op.module) == (first.name, first.site, first.module)
        # `max` has one operation for its values and another, off the graph, for its indices.
        is_sibling = op.parents == ops[at - 1].parents and bool(op.leaves) != bool(first.leaves)
        if is_called and is_again and not is_sibling:
            yield ops[start:at]
            start = at
    yield ops[start:]
