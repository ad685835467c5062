"""Does one sample's output depend on another sample's input, and from which operation on?

Nobody says which axis holds the samples. So each leading axis of the data is tried, and the model
keeps its samples apart if one element of the output depends on just the matching row of any.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from graphscope._facts import operations
from graphscope._facts.flow import Op, Shape
from graphscope._facts.graph import OpGraph
from graphscope._facts.probing import Mixing
from graphscope._probe.dependence import Dependence, Support
from graphscope._probe.future import Shift
from graphscope._probe.notes import Clues, OpNote
from graphscope._probe.step import Output, Step

_SEEDS = (0.6, 0.3)  # how far into the output: first and last rows survive most mistakes
_NEARBY = 6  # operations between a product of samples with samples and its softmax


class _Row(NamedTuple):
    """The seeded element, taken as sample `number` of `samples`."""

    samples: int
    number: int

    def holds(self, support: Support) -> bool:
        """Whether the gradient is in this sample alone, along some axis that may be flattened."""
        samples, number = self
        for size, indices in zip(support.shape, support.indices, strict=True):
            rest, remainder = divmod(size, samples)
            if not remainder and len(indices) <= rest:
                strides = (d for d in range(1, rest + 1) if not rest % d)
                if any(all(i // d % samples == number for i in indices) for d in strides):
                    return True
        return False


class MixingProbe:
    """Tests one output of one step. `Structure` runs it."""

    def __init__(self, step: Step, output: Output, shifts: list[Shift], clues: Clues) -> None:
        self.in_doubt = False
        self.obstacle = ""  # why there was nothing to test
        self._step = step
        self._output = output
        self._shifts = shifts
        self._clues = clues
        self._shape: Shape = tuple(output.edge.gradient.shape)
        self._entries = step.entries_of(output)
        loss = output.loss
        self._loss_calls = sum(
            (op.site, op.name) == (loss.site, loss.name) for op in step.graph.notes
        )

    def run(self) -> list[Mixing]:
        gradient = self._output.edge.gradient
        if not self._entries or self._has_one_sample():
            self.obstacle = "it found no batch of several samples among the model's inputs"
            return []
        for fraction in _SEEDS:
            if (element := _element(gradient, fraction)) is None:
                self.in_doubt = True
                break
            seed = torch.zeros_like(gradient)
            seed[element] = 1
            dependence = Dependence(self._step, self._output, seed)
            self.in_doubt |= dependence.has_idle_branch
            if found := self._explain(dependence, element):
                return found
            del seed, dependence
        return []

    def _has_one_sample(self) -> bool:
        if any(len(shift.entry.op.shape or ()) < 3 for shift in self._shifts):
            return True  # its rows follow one another in time
        main = max(
            self._entries, key=lambda e: (math.prod(e.op.shape or ()), len(e.op.shape or ()))
        )
        return 1 in self._axes(main).values()

    def _batch_axis(self, entry: OpNote) -> int | None:
        """The axis of an entry's data that is known to hold the samples."""
        assert entry.data is not None
        leading = entry.data.shape[: 2 if len(entry.op.shape or ()) > 2 else 1]
        times = [shift.axis for shift in self._shifts if shift.entry is entry]
        # Windows of a series that follow one another look shifted along the batch too.
        is_time = times == [1] or (times == [0] and not entry.data.is_floating_point())
        if len(leading) == 2 and is_time:
            return 1 - times[0]
        axes = [axis for axis, size in enumerate(leading) if size in self._clues.batch_sizes]
        return 0 if axes == [0] else None

    def _axes(self, entry: OpNote) -> dict[int, int]:
        """The axes of an entry's data that may hold the samples, with their sizes."""
        assert entry.data is not None
        shape, result = entry.data.shape, entry.op.shape or ()
        if (known := self._batch_axis(entry)) is not None:
            return {known: shape[known]}
        if entry.op.name.startswith("conv"):
            return {0: shape[0]}
        if entry.call:
            return dict(enumerate(shape[:-1]))
        leading = zip(shape, result[: max(1, len(result) - 1)], strict=False)
        return {axis: size for axis, (size, same) in enumerate(leading) if size == same}

    def _rows(self, samples: int, element: tuple[int, ...]) -> list[_Row]:
        """Which sample the element may belong to."""
        shape = self._shape
        has_classes = self._output.loss.name in ("cross_entropy", "nll_loss")
        leading = 2 if len(shape) > 2 and not has_classes else 1
        indices = [element[axis] for axis in range(leading) if shape[axis] == samples]
        if not indices and shape[0] > samples and not shape[0] % samples:
            indices = [element[0] // (shape[0] // samples), element[0] % samples]
        return [_Row(samples, index) for index in indices]

    def _apart(self, entry: OpNote, support: Support, element: tuple[int, ...]) -> set[int]:
        """The sizes of the entry's axes along which only the element's own row has a gradient."""
        axes, found = self._axes(entry), set()
        # Rows that were flattened or picked out may be in any order, so there any one will do.
        is_rearranged = self._shape[0] not in axes.values()
        for axis, size in axes.items():
            own = [i for i, length in zip(element, self._shape, strict=True) if length == size]
            # A loss that is taken for each sample in turn has no axis of samples left.
            own = list(range(size)) if size == self._loss_calls else own
            rows = support.indices[axis]
            if len(rows) == 1 and (rows[0] in own if own else is_rearranged or size == 1):
                found.add(size)
        return found

    def _explain(self, dependence: Dependence, element: tuple[int, ...]) -> list[Mixing]:
        apart: set[int] = set()
        mixed: dict[int, list[OpNote]] = {}
        for entry in self._entries:
            gradient = dependence.at(entry)
            if gradient is None or (support := Support(gradient)).is_empty:
                continue
            if found := self._swapped(entry, gradient):
                return [found]
            own = self._apart(entry, support, element)
            apart |= {n for n in own if n > 1 and self._rows(n, element)}
            for samples in () if own else dict.fromkeys(self._axes(entry).values()):
                mixed.setdefault(samples, []).append(entry)
        readings = []
        for samples, entries in mixed.items():
            if apart <= {samples}:
                # A flattened output is `[B*T]` or `[T*B]`. Keep the layout in which samples stay
                # separate nearest to the input.
                ways = [
                    (dependence.sources(entries, r.holds), r) for r in self._rows(samples, element)
                ]
                if ways := [(sources, row) for sources, row in ways if sources]:
                    sources, row = min(ways, key=lambda way: way[0][0][0].id)
                    readings.append(list(self._describe(dependence, sources, row, entries)))
        # If both axes are mixed, the one that a sequence layer runs along is time.
        readings.sort(key=lambda found: any(m.name in operations.SEQUENCE_LAYERS for m in found))
        return readings[0] if readings else []

    def _swapped(self, entry: OpNote, gradient: Tensor) -> Mixing | None:
        """Find a view that traded the first two axes of the data, before the graph began."""
        swap = self._clues.swap_of(entry)
        if swap is None or gradient.shape[:2] != swap.before[1::-1]:
            return None
        samples, length = swap.before[:2]
        as_viewed, as_given = Support(gradient), Support(gradient.reshape(samples, length, -1))
        is_kept = len(as_viewed.indices[1]) == 1 and not self._shape[0] % samples
        if not is_kept or len(as_given.indices[0]) == 1 or len(as_given.indices[1]) == 1:
            return None
        return Mixing(swap.site, swap.name, entry.op, swap.before, samples, True, self._output.loss)

    def _describe(
        self,
        dependence: Dependence,
        sources: list[tuple[Op, Op | None]],
        row: _Row,
        entries: list[OpNote],
    ) -> Iterator[Mixing]:
        graph, samples = self._step.graph, row.samples
        is_batch = any(self._batch_axis(entry) is not None for entry in entries)
        for op, operand in sources:
            op = dependence.pooling(op, operand, samples) or op
            swaps = self._swaps(op, samples) if op.name in operations.REGROUPS else []
            op = swaps[-1] if swaps else op
            if note := graph.notes.get(op):
                yield Mixing(
                    op.site,
                    op.name,
                    op,
                    note.operand,
                    samples,
                    is_batch,
                    self._output.loss,
                    precedes_layer=self._precedes_layer(op),
                    is_context=len(entries) < len(self._entries) and self._is_sole_use(op),
                    is_pairwise=self._is_pairwise(op, samples),
                    standardises=self._standardises(op, samples),
                    keeps_statistics=note.keeps_statistics,
                    batch_first=note.batch_first,
                    others=tuple(dict.fromkeys(s.site for s in swaps if s.site != op.site)),
                )

    def _precedes_layer(self, op: Op) -> bool:
        graph = self._step.graph
        later = graph.ancestors_among(self._output.op, lambda each: each.id > op.id)
        return any(e.id > op.id and e in graph.notes and graph.notes[e].has_weights for e in later)

    def _is_sole_use(self, op: Op) -> bool:
        step = self._step
        others = {
            p for each in step.from_data if each is not op for p in step.inputs_from_data(each)
        }
        return others.isdisjoint(step.inputs_from_data(op))

    def _swaps(self, last: Op, samples: int) -> list[Op]:
        """A view that trades two axes is often undone by another. The first is the cause."""
        notes = self._step.graph.notes

        def swaps(op: Op) -> bool:
            before, after = notes[op].operand[:2], (op.shape or ())[:2]
            return samples in before and before != after and tuple(after) == before[::-1]

        behind = self._step.graph.ancestors_among(last, self._step.from_data.__contains__)
        found = [
            op for op in behind[1:] if op.name in operations.REGROUPS and op in notes and swaps(op)
        ]
        return [last, *sorted(found, key=lambda op: -op.id)]

    def _is_pairwise(self, op: Op, samples: int) -> bool:
        step = self._step
        for each in step.graph.ancestors_among(op, step.from_data.__contains__)[1 : _NEARBY + 1]:
            if (each.shape or ()).count(samples) < 2 and each.name not in operations.PRODUCTS:
                continue
            parents = step.inputs_from_data(each)
            grows = any((p.shape or ()).count(samples) < 2 for p in parents)
            is_square = (each.shape or ()).count(samples) >= 2
            if is_square and len(parents) > 1 and (grows or each.name in operations.PRODUCTS):
                return True
        return False

    def _standardises(self, op: Op, samples: int) -> bool:
        """Whether the module takes two statistics over the samples: a centre and a scale."""
        if op.name not in operations.POOLS or op.site is None:
            return False
        pools = {
            note.op.site
            for note in self._step.graph.notes.values()
            if note.op.name in operations.POOLS
            and note.op.module is op.module
            and note.op.shape
            and note.operand.count(samples) > note.op.shape.count(samples)
        }
        return len(pools) > 1 or op.name in ("var_mean", "std_mean")


def _element(gradient: Tensor, fraction: float) -> tuple[int, ...] | None:
    """An element that the loss takes an interest in, about this far along the first axis."""
    element: list[int] = []
    counts = gradient.abs() > 0
    while counts.dim():
        choices = counts.reshape(len(counts), -1).any(1).cpu().nonzero().flatten().tolist()
        if not choices:
            return None
        element.append(choices[int(len(choices) * fraction)])
        counts = counts[element[-1]]
        fraction = 1 - fraction  # or one axis's index would pass for a multiple of the other's
    return tuple(element)


# What is done to a batch before its first trained layer, where no gradient can follow it.


def may_mix_samples(graph: OpGraph, entries: Iterable[Op]) -> Iterator[Op]:
    """The operations before these entries that could move values from one sample to another."""

    def is_of_the_batch(op: Op) -> bool:
        """What comes before the batch is stacked or drawn works on samples, or on a data set."""
        rows = {(each.shape or ())[:1] for each in (op, *graph.inputs(op)[:1])}
        draws = op.name in operations.PICKS | operations.SLICES and len(rows) > 1
        return not (op.leaves or draws or op.name in operations.STACKS)

    data = (each for entry in entries for each in graph.inputs(entry) if not each.leaves)
    for op in graph.ancestors(data, is_of_the_batch):
        if op.site and op.sees_data and is_of_the_batch(op) and _may_mix(graph, op):
            yield op


def _may_mix(graph: OpGraph, op: Op) -> bool:
    operand = next(iter(graph.inputs(op)), None)
    if operand is None or not operand.shape or op.shape is None:
        return False
    if op.name in operations.REGROUPS:
        origin = graph.origins(op, operations.REGROUPS)[0]
        return _scrambles(origin.shape or (), op.shape)
    pools_rows = op.name in operations.POOLS and op.shape[:1] != operand.shape[:1]
    return pools_rows or op.name in operations.SEQUENCE_LAYERS | operations.ATTENDS


def _scrambles(before: Shape, after: Shape) -> bool:
    """Whether a reshape changes the first axis, and does more than merge or split axes."""
    borders = [set(itertools.accumulate(each, operator.mul)) - {1} for each in (before, after)]
    return before[:1] != after[:1] and not (borders[0] <= borders[1] or borders[1] <= borders[0])
