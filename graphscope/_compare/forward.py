"""Where the forward passes diverge: in the data, the random draws, a setting or an operation.

A value with no equal is harmless if the runs agree again after it, as with a fused operation
against a spelt-out one. So the search walks back from the first result that differs, stops at
values that agree, and blames the earliest value on the way.
"""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Iterable, Sequence

from graphscope._compare import batches
from graphscope._compare.matching import Way
from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, labelled
from graphscope._compare.step import COMPILED, Layer, only_rearranges, size_of
from graphscope._compare.tolerance import CEILING, GROWTH, SINGLE, factor
from graphscope._compare.wording import (
    Setting,
    difference,
    inside,
    listed,
    name_of,
    other_settings,
    sentence,
)
from graphscope._facts.graph import walk
from graphscope._report.finding import Location
from graphscope._report.graph import Node, Role

_MAX_FURTHER = 2  # lines that are given besides the one that is blamed
_MAX_DRAWS = 200
_MAX_DETOUR = 16  # operations that only the reference has


class Suspects:
    """The values with no equal that lead to a result that differs, in each run."""

    def __init__(self, pair: StepPair, ends: Sequence[Node], twins: Sequence[Node]) -> None:
        self._pair = pair
        starts = [node for node in ends if self._is_open(node) or node.is_loss]
        self.ours = pair.other.ancestors(starts, self._is_open)
        self.theirs = pair.reference.ancestors(twins, self._is_unshared)

    def _is_open(self, node: Node) -> bool:
        """Whether the search goes on through it: it has no equal, or only a doubtful one."""
        pair, match = self._pair, self._pair.matches.get(node)
        if match is None or pair.other.is_weight(node):
            return not pair.other.is_weight(node)
        if size_of(node) == 1 and node.role is Role.OPERATION:  # one number agrees by chance
            return match.way is Way.LOOSELY or pair.other.round_off[node] > SINGLE
        return match.way is Way.LOOSELY and only_rearranges(node)

    def _is_unshared(self, twin: Node) -> bool:
        pair = self._pair
        is_sum = size_of(twin) == 1 and twin.role is Role.OPERATION
        return (is_sum or twin not in pair.shared) and not pair.reference.is_weight(twin)

    def first(self) -> Node | None:
        unmatched = [node for node in self.ours if node not in self._pair.matches]
        found = itertools.chain(filter(self._is_cause, unmatched), unmatched[-1:], self.ours[-1:])
        return next(found, None)

    def _is_cause(self, node: Node) -> bool:
        """A transpose changes no number, and a mask may be built in only one of the runs."""
        if node.value is None:
            return False
        if node.role is not Role.OPERATION:
            return self.counterpart(node) is not None
        return node in self._pair.reordered or not only_rearranges(node)

    def counterpart(self, node: Node) -> Node | None:
        """The reference's value that stands where this one does."""
        pair = self._pair
        if twin := pair.reordered.get(node):
            return twin
        given = {twin for each in pair.other.inputs[node] for twin in pair.twins(each)}
        is_data = node.role is not Role.OPERATION

        def fit(twin: Node) -> tuple[bool, ...]:
            follows = not given.isdisjoint(pair.reference.inputs[twin])
            is_named = bool(node.variable) and twin.variable == node.variable
            same_name, same_shape = twin.name == node.name, twin.shape == node.shape
            return follows and same_name, same_name and is_named, follows, same_name, same_shape

        def may_be(twin: Node) -> bool:
            if is_data != (twin.role is not Role.OPERATION):
                return False
            if not is_data:
                return any(fit(twin)[:3])
            if twin in pair.shared or twin.dtype != node.dtype:
                return False
            return twin.shape == node.shape or (pair.is_rebatched and twin.name == node.name)

        return max(filter(may_be, self.theirs), key=fit, default=None)


def search(
    pair: StepPair, ends: Sequence[Node], twins: Sequence[Node], layer: Node | None = None
) -> Divergence:
    """`ends` should equal `twins`, and do not. `layer` is the operation that they belong to."""
    suspects = Suspects(pair, ends, twins)
    first = suspects.first()
    if first is None:
        found = _other_route(pair, ends[0], layer or ends[0], twins[0])
    elif draws := _other_draws(pair, first):
        found = draws
    elif first.role is not Role.OPERATION:
        found = _other_data(pair, first, suspects, layer)
    else:
        found = _other_operation(pair, first, suspects)
    found.rank = pair.other.rank[first or ends[0]]
    return found


def _other_draws(pair: StepPair, first: Node) -> Divergence | None:
    """A draw that only one run makes shifts all that follow it."""
    ours, theirs = pair.other.record_of(first).draws, pair.reference.records[0].draws
    is_drawn = first.role is Role.DATA or any(draw.id == first.id for draw in ours)
    if not is_drawn or len(ours) == len(theirs) or not any(each.id <= first.id for each in ours):
        return None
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
    new = (d for d in ours if pair.number > 1 and d.location not in pair.history.drawn_at)
    extra = next(new, ours[min(here, len(ours) - 1)])
    if (extra.id >= first.id and first.role is Role.OPERATION) or (
        pair.number == 1 and extra.id > first.id
    ):
        return None
    how = "This run draws random numbers where the reference does not, which shifts the rest."
    place = labelled(extra.location, f"`{extra.name}` draws here")
    return Divergence("the random draws", how, fix, place, None, [later], first)


def _other_data(pair: StepPair, first: Node, suspects: Suspects, layer: Node | None) -> Divergence:
    twin, among = suspects.counterpart(first), set(suspects.ours)
    onward = list(walk([first], lambda node: (n for n in pair.other.users[node] if n in among)))
    used = next((node for node in onward if node.role is Role.OPERATION), layer)
    lines = [
        line for node in (*onward, *filter(None, [used])) for line in pair.other.lines_of(node)[:1]
    ]
    how = sentence(f"{name_of(first)} {_difference(pair, first, twin)}")
    if twin and twin.name == first.name and not pair.is_rebatched:
        settings = other_settings(first.settings, twin.settings, with_defaults=True)
        how += f" `{first.name}` has {settings[0]}." if settings else ""
    fix = "give both runs the same data, in the same order"
    if same := batches.same_on_all_ranks(pair, [layer] if layer else []):
        how, fix = same
    place = pair.lines.likeliest(lines)
    return Divergence(
        "the data",
        how,
        fix,
        labelled(place, "made here" if first.location else "first used here"),
        twin and twin.location,
        [
            *(labelled(line, "made here") for line in lines[:1]),
            labelled(used and used.location, "the model takes it here"),
        ],
        first,
    )


def _difference(pair: StepPair, node: Node, twin: Node | None) -> str:
    if node in pair.reordered:
        return "has the reference's values in another order"
    if (
        twin
        and twin.shape != node.shape
        and not pair.is_rebatched
        and size_of(twin) != size_of(node)
    ):
        return (
            f"has the shape {list(node.shape or ())}, and {list(twin.shape or ())} in the reference"
        )
    return difference(node.value, twin and twin.value)


def _other_operation(pair: StepPair, first: Node, suspects: Suspects) -> Divergence:
    step, twin = pair.other, suspects.counterpart(first)
    # A compiled region is one node, or else shows its operations under names like `relu.default`.
    is_compiled = first.name == COMPILED or "." in first.name
    ours, theirs = (each.run.compiled if each.run else None for each in (step, pair.reference))
    if is_compiled and ours and not theirs:
        return _in_compiled_code(first, ours)
    if (
        first.shape == ()
        and pair.is_rebatched
        and (weighted := batches.weighted_otherwise(pair, first))
    ):
        return weighted
    is_same_operation = twin is not None and twin.name == first.name
    if twin and is_same_operation and first not in pair.matches:
        settings = other_settings(first.settings, twin.settings, with_defaults=True)
        # The shapes and the divisors of a part of a batch are other ones as a matter of course.
        settings = [
            s for s in settings if not (pair.is_rebatched and s.name.isdecimal() and not s.is_float)
        ]
        if settings and not only_rearranges(first):
            return other_setting(pair, first, twin, settings[0])
    given = [n for n in step.inputs[first] if n in pair.matches and n not in step.made_of]
    lines = step.lines_of(first)
    if not is_same_operation and lines and not pair.lines.lacks(lines[0]):
        later = (each for each in suspects.theirs if each.name == first.name)
        for one, other in itertools.product(given, itertools.islice(later, 1)):
            if _detour(pair, one, other):
                return _other_route(pair, one, first, other)
    if not is_same_operation and not _is_multiple(first, twin):
        # This run alone may scale a value that both have.
        unscaled = (each for node in given for each in pair.twins(node)[-1:])
        alike = (each for each in suspects.theirs if each.shape == first.shape)
        compared = next((n for n in (*unscaled, *alike) if _is_multiple(first, n)), None)
    else:
        compared = twin
    named = {name_of(node) for node in given if node.variable not in (None, first.variable)}
    inputs = (
        f"{listed(sorted(named))} agree{'s' * (len(named) == 1)}" if named else "its inputs agree"
    )
    result = f"{name_of(first)} {_difference(pair, first, compared or pair.reordered.get(first))}"
    how = sentence(f"{inputs}, but {result}" if given and first not in pair.matches else result)
    if first.shape == () and (total := batches.loss_ratio(pair)):
        how = total if first in pair.matches else f"{how} {total}"
    elif twin and not is_same_operation and not compared and first not in pair.reordered:
        how += f" The reference applies `{twin.name}` there."
    others = [
        step.lines_of(node)
        for node in suspects.ours
        if size_of(node) > 1 or node not in pair.matches
    ]
    further = [each[0] for each in others if each]
    place = pair.lines.likeliest([*lines[:1], *further, *lines[1:]])
    changed = list(filter(pair.lines.lacks, further))
    is_sure = is_same_operation and not only_rearranges(first)
    onward = (
        n.location for n in suspects.ours if n.id > first.id and not (is_sure or only_rearranges(n))
    )
    return Divergence(
        f"the forward pass{inside(first)}",
        how,
        "compare this line with the reference's",
        labelled(place, "the first value that differs" if lines[:1] == [place] else _CHANGED),
        (twin or compared or first).location if twin or compared else None,
        [
            *(labelled(each, "the first value that differs") for each in lines[:1]),
            *(labelled(each, _CHANGED) for each in _distinct(changed, place)),
            *(labelled(each, "or it may be here") for each in _distinct(onward, place)),
            *(labelled(each, "called from here") for each in lines[1:2] + lines[2:][-1:]),
            *(labelled(node.location, "this still agrees") for node in given[:2]),
        ],
        first,
        is_numerical=not (compared and _is_multiple(first, compared))
        and first not in pair.reordered,
    )


_CHANGED = "the reference does not have this line"


def _distinct(lines: Iterable[Location | None], place: Location | None) -> list[Location]:
    by_line = {(each.file, each.line): each for each in lines if each}
    by_line.pop((place.file, place.line) if place else ("", 0), None)
    return list(by_line.values())[:_MAX_FURTHER]


def _is_multiple(node: Node, twin: Node | None) -> bool:
    if not (twin and node.value and twin.value and node.value.size == twin.value.size):
        return False
    return bool(factor(node.value.sketch, twin.value.sketch, CEILING / GROWTH))


def _in_compiled_code(node: Node, compiled: Location) -> Divergence:
    return Divergence(
        "compiled code",
        "The result of the compiled code matches no value in the reference.",
        "compare with --eager (eager=True): if the runs then agree, compiling changes the result",
        labelled(compiled, "compiled here"),
        node=node,
        is_numerical=True,
    )


def other_setting(pair: StepPair, node: Node, twin: Node, setting: Setting) -> Divergence:
    """If the module has an attribute with the same two values, the setting was made there."""
    subject, place, counterpart = f"`{node.name}`", node.location, twin.location
    spans, label = [], "called here"
    if found := _module_setting(pair, node.module, twin.module, setting):
        setting, built, built_twin = found
        subject = f"`{pair.other.record_of(node).graph.modules.get(node.module, node.module)}`"
        if built:
            spans = [labelled(place, "used here")]
            place, counterpart, label = built, built_twin or counterpart, "built here"
    argument = "this argument" if setting.name.isdecimal() else setting.name
    return Divergence(
        f"the forward pass{inside(node)}",
        f"{subject} has {setting}.",
        f"give {argument} the same value in both runs",
        labelled(place, label),
        counterpart,
        [*spans, *(labelled(line, "called from here") for line in pair.other.lines_of(node)[1:2])],
        node,
        rank=pair.other.rank[node],
    )


def _module_setting(
    pair: StepPair, path: str, twin_path: str, like: Setting | None = None
) -> tuple[Setting, Location | None, Location | None] | None:
    ours = pair.other.run and pair.other.run.modules.get(path)
    theirs = pair.reference.run and pair.reference.run.modules.get(twin_path)
    if not (ours and theirs):
        return None
    for each in other_settings(ours.settings, theirs.settings):
        if like is None or each[1:] == like[1:]:
            return (
                (each, None, None) if each.name == "training" else (each, ours.built, theirs.built)
            )
    if (
        like
        and like.name in ours.settings
        and pair.other.record_of(pair.other.nodes[0]).graph.modules.get(path) is not None
    ):
        return like, ours.built, theirs.built
    return None


def _detour(pair: StepPair, given: Node, twin: Node) -> Node | None:
    """The reference's first operation between the equal of `given` and `twin`."""
    equals, reference = set(pair.twins(given)), pair.reference
    between = walk([twin], lambda n: (e for e in reference.inputs[n] if e not in pair.shared))
    near = sorted(itertools.islice(between, _MAX_DETOUR), key=lambda node: node.id)
    found = [n for n in near if n not in pair.shared and not equals.isdisjoint(reference.inputs[n])]
    return found[0] if found else None


def _other_route(pair: StepPair, given: Node, user: Node, twin: Node) -> Divergence:
    """`user` takes a value that the reference has too, but does not use in that place."""
    step, missing = pair.other, _detour(pair, given, twin)
    taken = labelled(user.location, "so this differs")
    if missing is None:
        how = f"`{user.name}` is given {name_of(given)}, and {name_of(twin)} in the reference."
        place = pair.lines.likeliest([*step.lines_of(user), *step.lines_of(given)])
        return Divergence(
            f"the forward pass{inside(user)}",
            how,
            "pass the same value in both runs",
            labelled(place, "it takes another value"),
            twin.location,
            [labelled(given.location, "made here")],
            user,
        )
    # The reference's line is so many calls of modules deep, and so is the one that lacks it.
    made = step.lines_of(given)
    skipped = len(made) - len(pair.reference.lines_of(missing))
    nearest = made[skipped : skipped + 1] if skipped >= 0 and given.role is Role.OPERATION else []
    place = pair.lines.likeliest([*nearest, *step.lines_of(user), *made])
    how = sentence(
        f"{name_of(given)} agrees, but the reference then puts it through `{missing.name}`"
    )
    found = Divergence(
        f"the forward pass{inside(missing)}",
        how,
        f"apply `{missing.name}` in both runs, or in neither",
        labelled(place, "it goes on unchanged"),
        missing.location,
        [taken],
        given,
    )
    # A dropout with a rate of 0, or in eval mode, runs no operation.
    if missing.module not in (given.module, user.module) and (
        setting := _module_setting(pair, missing.module, missing.module)
    ):
        found.how += f" `{missing.module}` has {setting[0]}."
        if setting[1]:
            found.spans.insert(0, found.location)
            found.location, found.counterpart = labelled(setting[1], "built here"), setting[2]
    return found


def missing_output(pair: StepPair, twin: Node) -> Divergence:
    """The reference goes on from a value with which the other run ends."""
    theirs = pair.reference.ancestors([twin], lambda node: node not in pair.shared)
    sources = {each for node in theirs for each in pair.reference.inputs[node]}
    equals = [
        n
        for n in pair.other.nodes
        if n in pair.other.predictions and not sources.isdisjoint(pair.twins(n))
    ]
    if not equals:
        how = sentence(f"only the reference computes {name_of(twin)}")
        return Divergence(
            "the outputs", how, "compute the same outputs in both runs", counterpart=twin.location
        )
    found = _other_route(pair, equals[-1], equals[-1], twin)
    found.spans, found.rank = [], pair.other.rank[equals[-1]]
    return found


def fewer_calls(
    pair: StepPair, layers: Sequence[Layer], nodes: Sequence[Node], twin: Node
) -> Divergence:
    """All that this run gives the layer has an equal, but the reference gives it more."""
    if partial := [node for node in nodes if node not in pair.matches]:
        return search(pair, partial, [twin], layers[-1].output)
    layer, step = layers[0], pair.other
    name = layer.output.module or layer.output.name
    how = f"The reference also applies `{name}` to values that this run does not give it."
    fix = "give both runs the same batches, and call the layer as often"
    if same := batches.same_on_all_ranks(pair, [each.output for each in layers]):
        how, fix = same
    is_data = layer.input.role is Role.DATA
    made = [n for n in step.ancestors([layer.input], lambda n: is_data) if n.location]
    cuts = [n for n in made if any(size_of(each) > size_of(n) for each in step.inputs[n])]
    lines = [
        *(n.location for n in cuts[::-1] + made[::-1] if n.location and is_data),
        *step.lines_of(layer.output),
    ]
    return Divergence(
        "the data" if is_data else f"the forward pass{inside(layer.output)}",
        how,
        fix,
        labelled(
            lines[0] if same and lines else pair.lines.likeliest(lines), "this is all that it gets"
        ),
        twin.location,
        node=layer.input,
    )
