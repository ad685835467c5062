"""The detector that measures each loss term's own gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from graphscope._facts import probing
from graphscope._facts.losses import LossTerm, TermFacts
from graphscope._facts.probing import TermGradient, TermGradients
from graphscope._probe.replay import PassedGradient, Replay
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, norms
from graphscope._record.intercept.compat import AccumulateGrad
from graphscope._record.state.shared import State

_MAX_TERMS = 16  # in a trace: each costs a backward pass


class TermNorms(Detector):
    """Replays the backward of each term alone, the first time that its line makes one."""

    doing = "measuring the gradient of each loss term"
    writes = (TermGradients,)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._tried: set[tuple[object, int]] = set()

    @on(events.BeforeBackward)
    def before_backward(self, event: events.BeforeBackward) -> None:
        terms = self.facts.section(TermFacts)
        new = {
            (line, index): term
            for line, group in terms.by_line.items()
            for index, term in enumerate(group)
            if (line, index) not in self._tried and term in terms.latest
        }
        if len(self._tried) + len(new) > _MAX_TERMS:
            what = "the gradient of every loss term"
            self.facts.gap(probing.unprobed(what, f"there are over {_MAX_TERMS}"))
        chosen = list(new)[: _MAX_TERMS - len(self._tried)]
        if not chosen:
            return
        self._tried.update(chosen)
        self.read_now()  # the terms' weights
        graph = Replay(event.backward.nodes, self.state.key)
        for key in () if graph.is_sharded else chosen:
            with compat.unobserved():
                found = self._norms(graph, new[key], event.backward.loss.scale)
            if found is not None:
                self.facts.section(TermGradients).of[key] = TermGradient(new[key], found)

    def _norms(self, graph: Replay, term: LossTerm, scale: float) -> dict[int, float] | None:
        """By leaf; None if any part is unknown. Without a scaler's `scale`, float16 underflows."""
        totals: dict[int, Tensor] = {}
        seeds: list[PassedGradient] = []
        for addend in term.addends:
            if not addend.stages:
                return None
            op, _, weight = addend.stages[0] if addend.added_by else (addend.origin, None, 1.0)
            if op is None or not op.leaves:
                continue
            if weight is not None and op.leaf is not None:
                totals[op.leaf] = torch.tensor(weight * scale)
            elif weight is not None and (own := list(self._seeds(graph, op.id, weight * scale))):
                seeds += own
            else:
                return None
        graph.obstacles.clear()
        for edge in graph.replay(seeds, lambda op: True, exact=True):
            source = self.state.op_of_edge(edge.node)
            if type(edge.node) is AccumulateGrad and source and source.leaf is not None:
                known, new = totals.get(source.leaf), edge.gradient
                totals[source.leaf] = new if known is None else known.to_dense() + new
        if graph.obstacles:
            return None
        sizes = (norms.values_of(g.coalesce() if g.is_sparse else g) for g in totals.values())
        found = {leaf: _norm(each) / scale for leaf, each in zip(totals, sizes, strict=True)}
        return found if scale == 1 or math.isfinite(sum(found.values())) else None

    def _seeds(self, graph: Replay, op: int, weight: float) -> Iterator[PassedGradient]:
        """Only where it is beyond doubt which of the operation's results the term is."""
        made = [n for n in graph.order if (own := self.state.op_of_node(n)) and own.id == op]
        if len(made) == 1 and len(expected := compat.gradients_expected_by(made[0])) == 1:
            shape, dtype, device = expected[0].shape, expected[0].dtype, expected[0].device
            yield PassedGradient(
                None, made[0], 0, torch.full(shape, weight, dtype=dtype, device=device)
            )


def _norm(values: Tensor | None) -> float:
    if values is None:
        return float("nan")
    return float(torch.linalg.vector_norm(values.float() if values.itemsize < 4 else values))
