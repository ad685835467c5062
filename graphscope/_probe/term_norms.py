"""The detector that measures each loss term's gradient, and its cosine with that of the others."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from graphscope._facts import probing
from graphscope._facts.chain import Loss
from graphscope._facts.losses import LossTerm, TermFacts
from graphscope._facts.probing import TermGradient, TermGradients
from graphscope._probe.replay import SHARDED, PassedGradient, Replay
from graphscope._record import events
from graphscope._record.detector import Detector, on
from graphscope._record.intercept import compat, norms
from graphscope._record.intercept.compat import AccumulateGrad

_MAX_TERMS = 16  # of one loss: each costs up to two backward passes

Gradients: TypeAlias = dict[int, Tensor]  # by leaf


class TermNorms(Detector):
    """In full steps, replays the backward of each term alone, and that of all the other terms."""

    doing = "measuring the gradient of each loss term"
    writes = (TermGradients,)

    @on(events.BeforeBackward)
    def before_backward(self, event: events.BeforeBackward) -> None:
        this, terms = event.backward, self.facts.section(TermFacts).latest
        if not (this.is_loss and terms and self.state.schedule.is_full):
            return
        if len(terms) > _MAX_TERMS:
            self._skip(f"a loss has over {_MAX_TERMS}")
        self.read_now()  # the terms' weights
        graph = Replay(this.nodes, self.state.key, may_read_slots=self.state.may_read_slots())
        with compat.unobserved():
            for term in () if graph.is_sharded else terms[:_MAX_TERMS]:
                self._measure(graph, term, [each for each in terms if each is not term], this.loss)
        why = SHARDED if graph.is_sharded else next(iter(graph.obstacles), None)
        if why and any(term.key not in self.facts.section(TermGradients).of for term in terms):
            self._skip(why)

    def _skip(self, why: str) -> None:
        if len(self.facts.section(TermFacts).latest) > 1:  # a sole term has the loss's gradient
            self.facts.gap(probing.unprobed("the gradient of every loss term", why))

    def _measure(self, graph: Replay, term: LossTerm, others: list[LossTerm], loss: Loss) -> None:
        own = self._gradients(graph, [term], loss.scale)
        if own is None:
            return
        norm = _norm(own.values()) / loss.scale
        if loss.scaled and not math.isfinite(norm):
            return  # the scaler is still looking for its scale
        rivals = [each for each in others if each.leaves & term.leaves]
        rest = self._gradients(graph, rivals, loss.scale) if rivals and norm else None
        measured = self.facts.section(TermGradients).of
        now = TermGradient(loss.step, norm, _cosine(own, rest) if rest else None)
        if norm == 0 and term.leaves and (value := term.value):
            earlier = measured.get(term.key)
            now.idle_values = [*(earlier.idle_values if earlier else ()), value]
            if earlier and not earlier.idle_values:
                self.examine_next_steps()
        measured[term.key] = now

    def _gradients(self, graph: Replay, terms: list[LossTerm], scale: float) -> Gradients | None:
        """The gradient of these terms, or None if any part of it is unknown.

        It includes a GradScaler's `scale`, because float16 would underflow without that.
        """
        totals: Gradients = {}
        seeds: list[PassedGradient] = []
        for addend in (addend for term in terms for addend in term.addends):
            if not addend.stages:
                return None
            op, _, weight = addend.stages[0]
            if op is None or not op.leaves:
                continue
            if weight is not None and op.leaf is not None:
                totals[op.leaf] = totals.get(op.leaf, 0) + torch.tensor(weight * scale)
            elif weight is not None and (own := list(self._seeds(graph, op.id, weight * scale))):
                seeds += own
            else:
                return None
        blocked = graph.blocked
        for edge in graph.replay(seeds, lambda op: True, exact=True):
            source = self.state.op_of_edge(edge.node)
            if type(edge.node) is AccumulateGrad and source and source.leaf is not None:
                known, new = totals.get(source.leaf), edge.gradient
                totals[source.leaf] = new if known is None else known.to_dense() + new
        # An input that requires grad, as that of a PDE's residual does, is not trained.
        trained = self.facts.leaves.parameters | self.facts.grads.held or -1
        totals = {leaf: gradient for leaf, gradient in totals.items() if trained >> leaf & 1}
        return totals if graph.blocked == blocked else None

    def _seeds(self, graph: Replay, op: int, weight: float) -> Iterator[PassedGradient]:
        """The gradient that starts a term's replay, if its operation has only one result."""
        made = [n for n in graph.order if (own := self.state.op_of_node(n)) and own.id == op]
        if len(made) == 1 and len(expected := compat.gradients_expected_by(made[0])) == 1:
            shape, dtype, device = expected[0].shape, expected[0].dtype, expected[0].device
            # Cast afterwards, because `full` refuses a scale that overflows float16.
            seed = torch.full(shape, weight, device=device).to(dtype)
            yield PassedGradient(None, made[0], 0, seed)


def _norm(gradients: Iterable[Tensor]) -> float:
    sizes = norms.resolve(
        [norms.norm(each.coalesce() if each.is_sparse else each) for each in gradients]
    )
    return math.hypot(*(math.nan if size is None else size for size in sizes))


def _cosine(own: Gradients, rest: Gradients) -> float | None:
    """The cosine between two gradients, on the parameters that both reach."""
    shared = sorted(own.keys() & rest.keys())
    sizes = [_norm(side[leaf] for leaf in shared) for side in (own, rest)]
    if not all(0 < size < math.inf for size in sizes):
        return None
    total = 0.0
    for leaf in shared:
        one, other = own[leaf].to_dense(), rest[leaf].to_dense()
        wide = torch.promote_types(one.dtype, torch.float32)
        product = (one.to(wide) / sizes[0]).conj() * (other.to(one.device, wide) / sizes[1])
        total += float(product.sum().real)
    return max(-1.0, min(total, 1.0))
