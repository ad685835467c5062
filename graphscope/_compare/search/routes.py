"""Divergences in which no value is wrong: one run skips an operation, or passes another value."""

from __future__ import annotations

import itertools

from graphscope._compare.lines import Lines
from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, labelled
from graphscope._compare.search import settings
from graphscope._compare.search.suspects import Suspects
from graphscope._compare.wording import inside, name_of, sentence
from graphscope._facts.graph import walk
from graphscope._report.graph import Node, Role

_MAX_DETOUR = 16  # operations that only the reference has


def missing_operation(
    pair: StepPair, first: Node, twin: Node | None, suspects: Suspects
) -> Divergence | None:
    """The reference has this line too, but does something else to its input first."""
    if (twin and twin.name == first.name) or not first.location or pair.lines.lacks(first.location):
        return None
    later = next((each for each in suspects.theirs if each.name == first.name), None)
    for given in pair.other.inputs[first]:
        if later and given not in pair.other.made_of and _detour(pair, given, later):
            return other_route(pair, given, first, later)
    return None


def missing_output(pair: StepPair, twin: Node) -> Divergence:
    """The reference goes on from a value with which the other run ends."""
    reference = pair.reference
    unshared = reference.ancestors([twin], lambda node: node not in pair.shared)
    sources = {each for node in unshared for each in reference.inputs[node]}
    predictions = (node for node in pair.other.nodes if node in pair.other.predictions)
    equals = [node for node in predictions if not sources.isdisjoint(pair.twins(node))]
    if equals and _detour(pair, equals[-1], twin):
        found = other_route(pair, equals[-1], equals[-1], twin)
        found.spans = []
        return found
    how = sentence(f"only the reference computes {name_of(twin)}")
    return Divergence(
        "the outputs", how, "compute the same outputs in both runs", None, twin.location
    )


def other_route(pair: StepPair, given: Node, user: Node, twin: Node) -> Divergence:
    """`user` takes a value that the reference has too, but the reference has `twin` there."""
    step, missing = pair.other, _detour(pair, given, twin)
    if missing and _is_additional(pair, given):
        how = f"Only this run computes {name_of(given)} here, and passes it to `{user.name}`."
        place = labelled(given.location, "the reference does not have this line")
        where, fix = f"the forward pass{inside(given)}", "use this line in both runs, or in neither"
        return Divergence(where, how, fix, place, twin.location, [], given)
    made, used = step.lines_of(given), step.lines_of(user)
    if missing is None:
        names = name_of(given), name_of(twin)
        how = f"`{user.name}` is given {names[0]}, and {names[1]} in the reference."
        if names[0] == names[1] or given is user:
            how = f"The reference has the value of {names[0]} too, but in another place."
        return Divergence(
            f"the forward pass{inside(user)}",
            how,
            "pass the same value in both runs",
            labelled(pair.lines.likeliest([*used, *made]), "it takes another value"),
            twin.location,
            [labelled(given.location, "made here")],
            user,
        )
    # The reference's line is so many calls of modules deep, and so is the one that lacks it.
    depth = len(made) - len(pair.reference.lines_of(missing))
    nearest = made[depth : depth + 1] if depth >= 0 and given.role is Role.OPERATION else []
    how = f"{name_of(given)} agrees, but the reference then puts it through `{missing.name}`"
    found = Divergence(
        f"the forward pass{inside(missing)}",
        sentence(how),
        f"apply `{missing.name}` in both runs, or in neither",
        labelled(pair.lines.likeliest([*nearest, *used, *made]), "it goes on unchanged"),
        missing.location,
        [labelled(user.location, "so this differs")],
        given,
    )
    if missing.module not in (given.module, user.module):
        settings.add_attribute(pair, found, missing.module)
    return found


def _is_additional(pair: StepPair, node: Node) -> bool:
    """Whether a new line makes it, and the line that makes its equal is in both programs."""
    if not (node.location and pair.lines.lacks(node.location)):
        return False
    own = Lines(pair.other.records)
    return all(twin.location and not own.lacks(twin.location) for twin in pair.twins(node))


def _detour(pair: StepPair, given: Node, twin: Node) -> Node | None:
    """The reference's first operation between the equal of `given` and `twin`."""
    equals, inputs = set(pair.twins(given)), pair.reference.inputs
    between = walk([twin], lambda node: (each for each in inputs[node] if each not in pair.shared))
    near = sorted(itertools.islice(between, _MAX_DETOUR), key=lambda node: node.id)
    unshared = (node for node in near if node not in pair.shared)
    return next((node for node in unshared if not equals.isdisjoint(inputs[node])), None)
