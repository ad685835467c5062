"""What goes wrong when a batch is divided among micro-batches or ranks."""

from __future__ import annotations

import math

from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, labelled
from graphscope._compare.step import size_of
from graphscope._compare.tolerance import GROWTH, LEAST, apart, factor
from graphscope._report.graph import Node
from graphscope._report.names import listed


def same_on_all_ranks(pair: StepPair, output: Node | None) -> tuple[str, str] | None:
    """A sentence and a fix, if each rank gives this layer the same part of the batch."""
    step = pair.other
    for ours, theirs in pair.like_layers if output and len(step.records) > 1 else ():
        if not any(layer.output is output for layer in ours):
            continue
        firsts = {step.rank[layer.input]: layer.input for layer in reversed(ours)}
        first, *rest = (node.value for node in firsts.values())
        is_part = size_of(firsts[min(firsts)]) < size_of(theirs[0].input)
        if is_part and first and rest and all(each and not apart(first, each) for each in rest):
            fix = "give each rank its own share of the data, as DistributedSampler does"
            return "Every rank got the same batch.", fix
    return None


def loss_ratio(pair: StepPair) -> str:
    """A sentence, if one loss is a whole multiple of the other, as a sum is of a mean."""
    ours, theirs = (
        step.loss and step.loss / len(step.records) for step in (pair.other, pair.reference)
    )
    if not (ours and theirs and 0 < (ratio := ours / theirs) < math.inf):
        return ""
    times = max(ratio, 1 / ratio)
    if round(times) < 2 or not math.isclose(times, round(times), rel_tol=pair.forward_tolerance):
        return ""
    return f"Summed over the step, the loss is {ratio:.4g} times the reference's."


def weighted_otherwise(pair: StepPair, term: Node) -> Divergence | None:
    """Each part's gradient is a multiple of the reference's, and the multiples are not the same."""
    step = pair.other
    if term.shape != () or not pair.is_rebatched:
        return None
    layers = [each for each in step.layers if each.output in step.upstream and each.output.grad]
    last = [each.output for each in layers if each.weights == layers[-1].weights]
    factors = [_factor(pair, node) for node in last]
    known = [each / len(step.records) for each in factors if each]
    if len(known) < 2 or max(known) - min(known) <= GROWTH * pair.forward_tolerance * max(known):
        return None
    part = "rank" if len(step.records) > 1 else "micro-batch"
    weights = listed(f"{each:.3g}" for each in known)
    counterpart = next(
        (n for n in pair.reference.nodes if n.name == term.name and n.shape == ()), None
    )
    return Divergence(
        "the loss",
        f"The model's outputs agree, but each {part} averages over its own number of elements. "
        f"Their samples count {weights} times as much as in the reference.",
        f"sum the loss of each {part}, and divide by the number of elements in the whole batch",
        labelled(term.location, f"each {part} computes this by itself"),
        counterpart and counterpart.location,
        node=term,
    )


def _factor(pair: StepPair, node: Node) -> float | None:
    match = pair.matches.get(node)
    overlaps = [each for each in match.overlaps if each.part.node is node] if match else []
    sums = next(filter(None, (each.gradients() for each in overlaps)), None)
    if sums is None:
        return None
    is_equal = math.dist(*sums) <= LEAST * math.hypot(*sums[1])
    return 1.0 if is_equal else factor(*sums)
