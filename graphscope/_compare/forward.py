"""Where the forward passes part: in the weights, the data, the random draws, or an operation.

A value with no counterpart is harmless if the runs agree again after it, as with a fused operation
against a spelt-out one. So the search walks back from what differs, and stops at what agrees.
"""

from __future__ import annotations

import difflib
import itertools
import math
import re
from collections.abc import Collection, Container

from graphscope._compare.pairing import SAME, StepPair, factor
from graphscope._compare.parting import (
    Parting,
    difference,
    inside,
    labelled,
    lines_of,
    listed,
    name_of,
)
from graphscope._report.graph import Node, Role

_MAX_SUSPECTS = 3  # further lines
_MIXES_POSITIONS = re.compile("conv|attention|softmax|pool|mean|cumsum|lstm|gru|rnn|_norm")
_SEED = "load the same ones, or set the same seed"


def loss_differs(pair: StepPair, slack: float = 1) -> bool:
    one, other = pair.reference.loss, pair.other.loss
    if one is None or other is None:  # a forward pass alone, or one that crashed
        last = _last_layer(pair)
        return last is not None and not pair.agrees(last) and pair.counterpart(last) is not None
    if not (math.isfinite(one) and math.isfinite(other)):
        return str(one) != str(other)
    return not math.isclose(one, other, rel_tol=slack * pair.tolerance, abs_tol=pair.round_off)


def _last_layer(pair: StepPair) -> Node | None:
    """The last result, if both runs got to their end; else the last that a weight went into."""
    computed = [node for node in pair.graph if node.role is Role.OPERATION and node.value]
    if pair.reference.loss is None:
        return computed[-1] if computed and pair.other.loss is None else None
    layers = (n for n in reversed(computed) if any(i.role is Role.PARAMETER for i in n.inputs))
    return next(layers, None)


def search(pair: StepPair, earlier: Container[object], *, by_loss: bool) -> Parting | None:
    """Without `by_loss` the losses agree, and the cause may be in forward all the same.

    A residual stream and a mean can dilute a gross difference to less than the tolerance.
    `earlier` has the ids of the nodes, and the lines of the draws, of the steps that agreed.
    """
    graph = pair.graph
    ends = [node for node in graph if node.is_loss] or list(filter(None, [_last_layer(pair)]))
    upstream = sorted(graph.ancestors(ends), key=lambda node: node.id)
    paired = (n for n in reversed(upstream) if n.live and n.shape and pair.apart(n) < SAME)
    last = next((node for node in paired if node.role is Role.OPERATION), None)
    noise = max(10 * pair.round_off if pair.round_off < 1e-6 else pair.tolerance, 3 * pair.drift)
    tolerance = pair.tolerance
    if last and pair.apart(last) > 2 * noise:
        tolerance = min(tolerance, max(noise, pair.apart(last) / 30))
        ends = ends if by_loss and pair.apart(last) < tolerance else [*ends[: -1 + by_loss], last]
    elif not by_loss:
        return None
    suspects = _suspects(pair, ends, tolerance)
    first = _first_gross(pair, suspects, tolerance, earlier) or (
        ends[-1] if by_loss and ends else None
    )
    if first is None:
        return None
    while source := _passed_on(pair, first, noise):
        tolerance = max(noise, pair.apart(source) / 30)
        finer = _suspects(pair, [source], tolerance)
        if (cause := _first_gross(pair, finer, tolerance, earlier)) is None:
            break
        first, suspects = cause, finer | suspects
    first = next((n for n in upstream if n.id < first.id and _was_diluted(pair, n, first)), first)
    weights = (n for n in (suspects if pair.number == 1 else first.inputs) if n in suspects)
    if parting := _other_weights(pair, [n for n in weights if n.role is Role.PARAMETER]):
        return parting
    if first.role is Role.DATA or any(draw.id == first.id for draw in pair.other.draws):
        if parting := _other_draws(pair, first, earlier):
            return parting
        if first.role is Role.DATA:
            return _other_data(pair, first, suspects)
    return _other_operation(pair, first, suspects)


def _first_gross(
    pair: StepPair, suspects: Collection[Node], tolerance: float, earlier: Container[object]
) -> Node | None:
    """Round-off creeps over a tolerance. A fault gets there in one operation."""
    gross = (n for n in suspects if pair.apart(n) > min(10 * tolerance, 2 * pair.tolerance))
    return next((n for n in gross if n.role is not Role.PARAMETER and n.id not in earlier), None)


def _passed_on(pair: StepPair, node: Node, noise: float) -> Node | None:
    """Its input, if that is nearly as far from the reference as it is, and further than noise."""
    least = max(10 * noise, pair.apart(node) / 100)
    inputs = (n for n in node.inputs if n.role is Role.OPERATION and least < pair.apart(n) < SAME)
    return max(inputs, key=pair.apart, default=None) if pair.apart(node) < SAME else None


def _was_diluted(pair: StepPair, node: Node, blamed: Node) -> bool:
    """The same operation, on inputs that agree, gives nearly the same. It is a cause by itself."""
    apart = pair.apart(node)
    if not (node.role is Role.OPERATION and node.shape and 5 * pair.tolerance < apart < SAME):
        return False
    # The reference may spell out an operation that differs here just as it does where it is blamed.
    twins = (n for n in pair.match(node).things if n not in pair.shared)
    is_twin = any(node.name in (twin.name, blamed.name) for twin in twins)
    return is_twin and all(pair.apart(each) < apart / 100 for each in node.inputs)


def _suspects(pair: StepPair, ends: list[Node], tolerance: float) -> dict[Node, None]:
    """In their order, the nodes that lead to these ends by a way on which nothing agrees."""

    def differs(node: Node) -> bool:
        is_sum = node.shape == () and node.live  # of which the loss is made
        return node in ends or is_sum or pair.apart(node) > tolerance

    found = filter(differs, pair.graph.ancestors(ends, differs))
    return dict.fromkeys(sorted(found, key=lambda node: node.id))


def _other_weights(pair: StepPair, weights: list[Node]) -> Parting | None:
    """One with no counterpart of its size has been split or joined, and is not to blame."""
    theirs = (n for n in pair.reference.graph if n.role is Role.PARAMETER and n not in pair.shared)
    sizes = {node.value.size for node in theirs if node.value}
    names = tuple(
        n.name for n in weights if n.value and n.value.size in sizes and not pair.agrees(n)
    )
    if not names:
        return None
    if pair.number == 1:
        return Parting(
            "the initial weights", "The initial weights differ.", _SEED, parameters=names
        )
    how = "The parameters changed after the last update, or a little at a time in each."
    return Parting(
        "the weights", how, "look for a load, a copy or a weight decay", parameters=names
    )


def _other_draws(pair: StepPair, first: Node, earlier: Container[object]) -> Parting | None:
    """A draw that only one run makes shifts all that follow it."""
    ours, theirs = pair.other.draws, pair.reference.draws
    if len(ours) == len(theirs) or not any(draw.id <= first.id for draw in ours):
        return None
    names = difflib.SequenceMatcher(
        a=[d.name for d in theirs[:200]], b=[d.name for d in ours[:200]]
    )
    _, at, _, here, _ = next((o for o in names.get_opcodes() if o[0] != "equal"), ("", 0, 0, 0, 0))
    if pair.number == 1 and here >= len(ours) - 1 and ours[-1].id > first.id:
        return None
    fix = "give that draw a torch.Generator of its own, or make it under torch.random.fork_rng()"
    later = labelled(first.location, "so this is another value")
    if len(ours) < len(theirs):
        how = "The reference draws random numbers where this run does not, which shifts the rest."
        return Parting("the random draws", how, fix, later, theirs[at].location, node=first)
    # Among draws that look alike, it is that of a line which had made none while the runs agreed.
    new = (draw for draw in ours if pair.number > 1 and draw.location not in earlier)
    extra = next(new, ours[min(here, len(ours) - 1)])
    how = "This run draws random numbers where the reference does not, which shifts the rest."
    place = labelled(extra.location, f"`{extra.name}` draws here")
    return Parting("the random draws", how, fix, place, None, [later], first)


def _other_data(pair: StepPair, first: Node, suspects: Collection[Node]) -> Parting:
    graph, twin = pair.graph, pair.counterpart(first)
    onward = [node for node in graph.descendants([first]) if node in suspects]
    used = next((node for node in onward if node.role is Role.OPERATION), None)
    sizes = {node.value.size for node in pair.reference.graph if node.value}
    if used and used.value and used.value.size not in sizes:
        mixers = [n for n in suspects if _MIXES_POSITIONS.search(n.name) and n.live and n.shape]
        first, *rest = sorted(mixers, key=_is_careful) or [used]
        return Parting(
            "the forward pass",
            "Their batches have other shapes, so no single values could be paired. If that is "
            "padding, it probably gets in where positions are mixed.",
            "mask the padding before each of these lines, or give both runs the same batches",
            labelled(
                first.location, "this mixes positions" if mixers else "the batch comes in here"
            ),
            spans=[labelled(node.location, "and so does this") for node in rest[:_MAX_SUSPECTS]],
            node=first,
        )
    place = next(filter(None, (node.location for node in onward)), None)
    name = f"`{first.variable}`" if first.variable else "This input"
    return Parting(
        "the data",
        f"{name} {difference(first.value, twin and twin.value)}.",
        "give both runs the same batches, in the same order",
        labelled(place, "made here" if first.location else "first used here"),
        twin and twin.location,
        [labelled(used.location, "the model takes it here")] if used else [],
        first,
    )


def _is_careful(mixer: Node) -> bool:
    """It is given a mask, or keeps to one position."""
    is_masked = any(each.dtype == "bool" for n in mixer.inputs for each in (n, *n.inputs))
    return is_masked or mixer.name in ("layer_norm", "rms_norm")


def _other_operation(pair: StepPair, first: Node, suspects: Collection[Node]) -> Parting:
    graph, twin = pair.graph, pair.counterpart(first)
    if twin and not pair.reordered(first) and (parting := _other_route(pair, first, twin)):
        return parting
    given = [n for n in first.inputs if n.role is not Role.PARAMETER and pair.agrees(n)]
    named = [name_of(node) for node in given if node.variable not in (None, first.variable)]
    if not (twin and (twin.name == first.name or _is_multiple(first, twin))):
        # This run alone may scale a value that both have.
        unscaled = (each for node in given for each in pair.match(node).things[-1:])
        twin = next((each for each in unscaled if _is_multiple(first, each)), twin)
    inputs = f"{listed(named)} agree{'s' * (len(set(named)) == 1)}" if named else "Its inputs agree"
    result = f"{name_of(first)} {difference(first.value, twin and twin.value)}"
    how = f"{inputs}; {result}." if given else f"{result[0].upper()}{result[1:]}."
    if first.shape == () and (times := _whole_ratio(pair.other.loss, pair.reference.loss)):
        how += f" Summed over the step, the loss is {times:.4g} times the reference's."
    elif twin is None and first.live:
        how += " The reference may lack this operation."
    place, *calls = lines_of(graph, first) or [None]  # type: ignore[list-item]
    # Until a value has a counterpart again, it may be a harmless step on the way to the fault.
    onward = (n for n in graph.descendants([first], suspects.__contains__) if n in suspects)
    is_named_alike = twin and (
        twin.name == first.name or (first.variable and twin.variable == first.variable)
    )
    is_sure = is_named_alike or pair.reordered(first)
    later = {n.location.line: n.location for n in itertools.islice(onward, 12) if n.location}
    more = [] if is_sure else [each for each in later.values() if place and each.line != place.line]
    return Parting(
        f"the forward pass{inside(first)}",
        how,
        "compare this line's arguments and settings with the reference's",
        labelled(place or next(iter(more), None), "the first value that differs"),
        twin and twin.location,
        [
            *(labelled(each, "or it may be here") for each in more[: _MAX_SUSPECTS - 1]),
            *(labelled(each, "called from here") for each in calls[:1] + calls[1:][-1:]),
            *(labelled(node.location, "this still agrees") for node in given[:2]),
        ],
        first,
    )


def _is_multiple(node: Node, twin: Node) -> bool:
    return bool(node.value and twin.value and factor(node.value, twin.value))


def _whole_ratio(one: float | None, other: float | None) -> float | None:
    """Their ratio, if one is a whole multiple of the other, as a sum is of a mean."""
    if not (one and other and 0 < (ratio := one / other) < math.inf):
        return None
    times = max(ratio, 1 / ratio)
    return ratio if times > 1.5 and abs(times - round(times)) < 1e-3 else None


def _other_route(pair: StepPair, first: Node, twin: Node) -> Parting | None:
    """The same layer is given another value, which the reference has too, but goes on from."""
    ours = [n for n in first.inputs if n.role is Role.OPERATION and n.live]
    theirs = [n for n in twin.inputs if n.role is Role.OPERATION and n not in pair.shared]
    if twin.name != first.name or len(ours) != 1 or len(theirs) != 1 or not pair.agrees(ours[0]):
        return None
    (given,), equals = ours, pair.match(ours[0]).things
    reference = pair.reference.graph
    between = reference.ancestors(theirs, lambda node: node not in pair.shared)
    extra = [n for n in between if n not in pair.shared and any(i in equals for i in n.inputs)]
    if not extra:
        return None
    missing = extra[0]
    # The reference's line is so many calls of modules deep, and so is the one that lacks it.
    lines, depth = lines_of(pair.graph, given), len(reference.enclosing_calls(missing))
    skipped = len(pair.graph.enclosing_calls(given)) - depth
    place = lines[min(skipped, len(lines) - 1)] if lines and skipped >= 0 else first.location
    return Parting(
        f"the forward pass{inside(missing)}",
        f"This value agrees, but the reference puts it through `{missing.name}` before it goes on.",
        f"add the reference's `{missing.name}`",
        labelled(place, "it goes on as it is"),
        missing.location,
        [labelled(first.location, "so this differs")],
        given,
    )
