"""Where the forward passes diverge: in the random draws, the data, a setting or an operation."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, Evidence, labelled
from graphscope._compare.search import batches, data, routes, settings
from graphscope._compare.search.suspects import Suspects
from graphscope._compare.step import COMPILED, only_rearranges, size_of
from graphscope._compare.tolerance import factor
from graphscope._compare.wording import inside, name_of, sentence
from graphscope._report.finding import Location, line_of
from graphscope._report.graph import Node, Role
from graphscope._report.names import listed

_MAX_FURTHER = 2  # lines of each sort that are given besides the one that is blamed
_FIRST, _CHANGED = "the first value that differs", "the reference does not have this line"


def search(
    pair: StepPair, ends: Sequence[Node], twins: Sequence[Node], layer: Node | None = None
) -> Divergence:
    """`ends` should equal `twins`, and do not. `layer` is the operation that they belong to."""
    suspects = Suspects(pair, ends, twins)
    first = suspects.first()
    if first is None:
        return routes.other_route(pair, ends[0], layer or ends[0], twins[0])
    if found := data.other_draws(pair, first):
        return found
    if first.role is not Role.OPERATION:
        return data.other_data(pair, first, suspects, layer)
    twin = suspects.counterpart(first)
    return (
        _in_compiled_code(pair, first)
        or batches.weighted_otherwise(pair, first)
        or settings.in_arguments(pair, first, twin)
        or routes.missing_operation(pair, first, twin, suspects)
        or _in_operation(pair, first, twin, suspects)
    )


def _in_compiled_code(pair: StepPair, node: Node) -> Divergence | None:
    """A compiled region is one node, or shows its operations under names like `relu.default`."""
    ours, theirs = (
        each.run.compiled if each.run else None for each in (pair.other, pair.reference)
    )
    if not (node.name == COMPILED or "." in node.name) or theirs or not ours:
        return None
    return Divergence(
        "compiled code",
        "The result of the compiled code matches no value in the reference.",
        "compare with --eager (eager=True): if the runs then agree, compiling changes the result",
        labelled(ours, "compiled here"),
        spans=[labelled(node.location, _FIRST)],
        node=node,
        evidence=Evidence.DISTANCE,
    )


def _in_operation(pair: StepPair, first: Node, twin: Node | None, suspects: Suspects) -> Divergence:
    step = pair.other
    given = [
        each for each in step.inputs[first] if each in pair.matches and each not in step.made_of
    ]
    is_alike = twin is not None and twin.name == first.name
    # This run alone may scale a value that both have.
    unscaled = (each for node in given for each in pair.twins(node)[-1:])
    near = [twin] if is_alike else [twin, *unscaled, *suspects.theirs]
    scaled = next((each for each in near if each and _is_multiple(first, each)), None)
    compared = scaled or (twin if is_alike or first in pair.reordered else None)
    how = _sentences(pair, first, given, compared)
    if twin and not compared:
        how += f" The reference applies `{twin.name}` there."

    own, *calls = step.lines_of(first) or [None]  # type: ignore[list-item]
    open_ = (node for node in suspects.ours if size_of(node) > 1 or node not in pair.matches)
    further = [line for node in open_ for line in step.lines_of(node)[:1]]
    place = pair.lines.likeliest([own, *further, *calls])
    # Until a value has a counterpart again, it may be a harmless step on the way to the fault.
    later = (n for n in suspects.ours if n.id > first.id and not (is_alike or only_rearranges(n)))
    changed = [line for line in further if pair.lines.lacks(line)]
    counterpart = compared or twin
    return Divergence(
        f"the forward pass{inside(first)}",
        how,
        "compare this line with the reference's",
        labelled(place, _FIRST if place is own else _CHANGED),
        counterpart and counterpart.location,
        [
            labelled(own, _FIRST),
            *_further(changed, place, _CHANGED),
            *_further((node.location for node in later), place, "or it may be here"),
            *(labelled(each, "called from here") for each in calls[:1] + calls[1:][-1:]),
            *(labelled(node.location, "this still agrees") for node in given[:2]),
        ],
        first,
        evidence=Evidence.STRUCTURE if scaled or first in pair.reordered else Evidence.DISTANCE,
    )


def _sentences(pair: StepPair, first: Node, given: list[Node], compared: Node | None) -> str:
    total = batches.loss_ratio(pair) if first.shape == () else ""
    if first in pair.matches:  # each part of the loss has an equal, but their sum has none
        return total or "Summed over the step, the loss differs from the reference's."
    result = f"{name_of(first)} {data.difference_of(pair, first, compared)}"
    named = sorted({name_of(node) for node in given if node.variable not in (None, first.variable)})
    inputs = f"{listed(named)} agree{'s' * (len(named) == 1)}" if named else "its inputs agree"
    step = pair.other
    do_all_agree = all(each in given or each in step.made_of for each in step.inputs[first])
    text = f"{inputs}, but {result}" if named or (given and do_all_agree) else result
    return f"{sentence(text)} {total}".strip()


def _further(
    lines: Iterable[Location | None], place: Location | None, label: str
) -> list[Location | None]:
    by_line = {line_of(each): each for each in lines if each}
    others = (each for key, each in by_line.items() if key != line_of(place))
    return [labelled(each, label) for each in itertools.islice(others, _MAX_FURTHER)]


def _is_multiple(node: Node, twin: Node) -> bool:
    if not (node.value and twin.value and node.value.size == twin.value.size):
        return False
    return bool(factor(node.value.sketch, twin.value.sketch))
