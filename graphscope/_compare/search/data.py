"""Divergences that come before the model: in the data, or in the random draws."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, labelled
from graphscope._compare.search import batches
from graphscope._compare.search.suspects import Suspects
from graphscope._compare.step import Layer, size_of
from graphscope._compare.wording import difference, inside, name_of, other_settings, sentence
from graphscope._facts.graph import walk
from graphscope._report.graph import Node, Role
from graphscope._report.names import shape_text

_MAX_DRAWS = 200  # that are lined up with the reference's


def difference_of(pair: StepPair, node: Node, twin: Node | None) -> str:
    """Completes a sentence whose subject is the node."""
    if node in pair.reordered:
        return "has the reference's values in another order"
    if twin and size_of(twin) != size_of(node) and not pair.is_rebatched:
        ours, theirs = (shape_text(each.shape or ()) for each in (node, twin))
        return f"has the shape {ours}, and {theirs} in the reference"
    return difference(node.value, twin.value if twin else None)


def other_draws(pair: StepPair, first: Node) -> Divergence | None:
    """A draw that only one run makes shifts all that follow it."""
    ours, theirs = pair.other.record_of(first).draws, pair.reference.records[0].draws
    is_drawn = first.role is Role.DATA or any(draw.id == first.id for draw in ours)
    if not is_drawn or len(ours) == len(theirs) or not any(each.id <= first.id for each in ours):
        return None
    if pair.is_rebatched and first.role is Role.DATA and len(pair.ranks) == 1:
        return None  # each part of a batch may draw for itself
    names = difflib.SequenceMatcher(
        a=[draw.name for draw in theirs[:_MAX_DRAWS]], b=[draw.name for draw in ours[:_MAX_DRAWS]]
    )
    _, at, _, here, _ = next((o for o in names.get_opcodes() if o[0] != "equal"), ("", 0, 0, 0, 0))
    fix = "give that draw a torch.Generator of its own, or make it under torch.random.fork_rng()"
    later = labelled(first.location, "so this is another value")
    if len(ours) < len(theirs):
        how = "The reference draws random numbers where this run does not, which shifts the rest."
        return Divergence("the random draws", how, fix, later, theirs[at].location, node=first)
    # Among draws that look alike, it is that of a line which had made none while the runs agreed.
    new = (draw for draw in ours if pair.number > 1 and draw.location not in pair.history.drawn_at)
    extra = next(new, ours[min(here, len(ours) - 1)])
    if extra.id > first.id or (extra.id == first.id and first.role is Role.OPERATION):
        return None
    how = "This run draws random numbers where the reference does not, which shifts the rest."
    place = labelled(extra.location, f"`{extra.name}` draws here")
    return Divergence("the random draws", how, fix, place, None, [later], first)


def other_data(pair: StepPair, first: Node, suspects: Suspects, layer: Node | None) -> Divergence:
    step, twin, among = pair.other, suspects.counterpart(first), set(suspects.ours)
    onward = list(walk([first], lambda node: (each for each in step.users[node] if each in among)))
    used = next((node for node in onward if node.role is Role.OPERATION), layer)
    lines = [node.location for node in (*onward, used) if node]
    how = sentence(f"{name_of(first)} {difference_of(pair, first, twin)}")
    if twin and twin.name == first.name and not pair.is_rebatched:
        for setting in other_settings(first.settings, twin.settings, with_defaults=True)[:1]:
            how += f" `{first.name}` has {setting}."
    fix = "give both runs the same data, in the same order"
    how, fix = batches.same_on_all_ranks(pair, layer) or (how, fix)
    place = pair.lines.likeliest(line for line in lines[: len(onward)] or lines)
    return Divergence(
        "the data",
        how,
        fix,
        labelled(place or lines[-1], "made here" if first.location else "first used here"),
        twin and twin.location,
        [
            labelled(first.location, "made here"),
            labelled(used and used.location, "the model takes it here"),
        ],
        first,
    )


def too_little(pair: StepPair, layers: Sequence[Layer], twin: Node) -> Divergence:
    """All that this run gives the layer has an equal, but the reference gives it more."""
    name = layers[0].output.module or layers[0].output.name
    how = f"The reference also applies `{name}` to values that this run does not give it."
    return _other_amount(pair, layers[0], twin, how)


def too_much(pair: StepPair, layer: Layer, twin: Node) -> Divergence:
    name = layer.output.module or layer.output.name
    how = f"This run also applies `{name}` to samples that the reference does not give it."
    return _other_amount(pair, layer, twin, how)


def _other_amount(pair: StepPair, layer: Layer, twin: Node, how: str) -> Divergence:
    step, is_data = pair.other, layer.input.role is Role.DATA
    fix = "give both runs the same batches, and call the layer as often"
    how, fix = batches.same_on_all_ranks(pair, layer.output) or (how, fix)
    made = step.ancestors([layer.input], lambda _: True)[::-1] if is_data else []
    cuts = [n for n in made if any(size_of(each) > size_of(n) for each in step.inputs[n])]
    lines = [*(node.location for node in (*cuts, *made)), *step.lines_of(layer.output)]
    return Divergence(
        "the data" if is_data else f"the forward pass{inside(layer.output)}",
        how,
        fix,
        labelled(pair.lines.likeliest(lines), "this is what it gets"),
        twin.location,
        node=layer.input,
    )
