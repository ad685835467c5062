"""Where the gradients diverge, given that the forward passes agree.

The search begins at the last weight whose gradient differs, walks towards the loss up to the last
value whose gradient differs, and blames what takes that value. If the gradients still agree when
backward ends, it looks at the lines that change `.grad` afterwards.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from graphscope._compare import forward
from graphscope._compare.matching import Way
from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, labelled
from graphscope._compare.step import Step, size_of
from graphscope._compare.tolerance import CEILING, GROWTH, LEAST, factor
from graphscope._compare.wording import (
    Setting,
    difference,
    difference_of_sums,
    inside,
    listed,
    name_of,
    other_settings,
)
from graphscope._facts.graph import walk
from graphscope._facts.stats import UNRELATED, Stats, distance
from graphscope._facts.values import BACKWARD
from graphscope._report.finding import Location
from graphscope._report.first_steps import Access
from graphscope._report.graph import Node, Role

_MAX_SENDERS = 32
_LEAVES = (Role.PARAMETER, Role.LEAF)
_AFTERWARDS = "what is done to `.grad` after backward"


def cancellation(pair: StepPair, node: Node, twin: Node) -> float:
    """How much larger than a bias's gradient the terms are that it is the sum of.

    The terms of a bias in front of a normalisation add up to zero, and leave only round-off.
    """
    sizes = [
        each.norm
        for each in (_after_backward(pair.other, node), _after_backward(pair.reference, twin))
        if each
    ]
    if len(node.shape or ()) > 1 or not pair.other.is_weight(node):
        return 1.0
    users = walk([node], lambda n: pair.other.users[n] if n in pair.other.made_of else ())
    terms = max(
        (n.grad.norm for n in users if n.grad and n.grad.finite and n is not node), default=0.0
    )
    return max(terms / max(sizes), 1.0) if any(sizes) and math.isfinite(max(sizes)) else 1.0


def _edits(step: Step, node: Node) -> Sequence[Access]:
    return step.record_of(node).edits.get(node.name, ())


def _after_backward(step: Step, node: Node) -> Stats | None:
    return next((edit.stats for edit in _edits(step, node) if edit.stats), node.grad)


def agrees_after_backward(pair: StepPair, node: Node, twin: Node) -> bool:
    ours, theirs = _after_backward(pair.other, node), _after_backward(pair.reference, twin)
    allowed = min(pair.gradient_tolerance(node, twin), CEILING) * cancellation(pair, node, twin)
    return bool(ours and theirs and distance(ours, theirs) <= allowed)


def search(pair: StepPair, differing: Sequence[tuple[Node | None, Node | None]]) -> Divergence:
    """`differing` has each weight whose gradient differs, with its twin. Either may be lacking."""
    names = tuple(dict.fromkeys(node.name for node, _ in differing if node))
    paired = [(node, twin) for node, twin in differing if node and twin]
    wrong = [
        node
        for node, twin in differing
        if node and not (twin and agrees_after_backward(pair, node, twin))
    ]
    if not names:
        theirs = listed(f"`{twin.name}`" for _, twin in differing if twin)
        how = f"The reference trains {theirs}, and this run uses no such weights."
        return Divergence("the backward pass", how, "use the same layers in both runs")
    found = _in_operations(pair, wrong) if wrong else None
    if found is None and paired:
        node, twin = next(((n, t) for n, t in reversed(paired) if n in wrong), paired[0])
        found = _in_grad(pair, node, twin) if wrong else _in_edits(pair, node, twin)
    found = found or _at_weight(pair, wrong[-1], None)
    found.parameters = names
    return found


# In the operations


class _Gradients:
    """Whether the gradient of each value is that of its twin."""

    def __init__(self, pair: StepPair) -> None:
        self._pair = pair
        # Ranks average their gradients afterwards, so each has a multiple of the reference's.
        ours, theirs = (
            [n for n in range(1, len(step.records) + 1) if len(step.records) % n == 0]
            for step in (pair.other, pair.reference)
        )
        self._factors = {m / n for m in ours for n in theirs}

    def sums(self, node: Node) -> list[tuple[Node, Sequence[float], Sequence[float]]]:
        """Each twin that has a gradient, with the sums of both gradients."""
        match = self._pair.matches.get(node)
        if match and node.grad and match.way is Way.WHOLE:
            return [(n, node.grad.sketch, n.grad.sketch) for n in match.twins if n.grad]
        found: list[tuple[Node, Sequence[float], Sequence[float]]] = []
        for overlap in match.overlaps if match else ():
            if sums := overlap.gradients():
                is_part = overlap.part.node is node
                twin = (overlap.whole if is_part else overlap.part).node
                found.append((twin, sums[0], sums[1]) if is_part else (twin, sums[1], sums[0]))
        return found

    def agrees(self, node: Node) -> bool | None:
        """None if there is nothing to go by."""
        pair = self._pair
        if not node.live or size_of(node) == 1 or pair.other.is_weight(node):
            return None
        if node.grad is None:
            has_one = any(twin.grad and twin.grad.norm for twin in pair.twins(node))
            is_cut_off = not any(user.grad for user in pair.other.users[node])
            return False if has_one and is_cut_off and pair.other.users[node] else None
        found = self.sums(node)
        return any(self._are_equal(node, *each) for each in found) if found else None

    def _are_equal(
        self, node: Node, twin: Node, ours: Sequence[float], theirs: Sequence[float]
    ) -> bool:
        tolerance = min(self._pair.gradient_tolerance(node, twin), CEILING)
        return len(ours) == len(theirs) and any(
            _apart(ours, [times * each for each in theirs]) <= tolerance for times in self._factors
        )


def _apart(ours: Sequence[float], theirs: Sequence[float]) -> float:
    size = max(math.hypot(*ours), math.hypot(*theirs))
    return min(math.dist(ours, theirs) / size, UNRELATED) if size else 0.0


def _in_operations(pair: StepPair, weights: Sequence[Node]) -> Divergence | None:
    step, gradients = pair.other, _Gradients(pair)
    onward = walk(weights, lambda n: step.users[n] if gradients.agrees(n) is not True else ())
    last = max(
        (n for n in onward if gradients.agrees(n) is False), key=lambda n: n.id, default=None
    )
    if last is None:
        return None
    senders = _senders(pair, gradients, last)
    if found := _hidden_in_forward(pair, senders):
        return found
    compared = gradients.sums(last)
    how = "is missing" if last.grad is None else "matches none in the reference"
    if compared and len(compared[-1][1]) == len(compared[-1][2]):
        _, ours, theirs = compared[-1]
        how = difference_of_sums(ours, theirs, _apart(ours, theirs))
    blamed = senders[0] if senders else last
    custom = step.location(blamed, blamed.backward)
    lines = [line for node in senders for line in step.lines_of(node)[:1]]
    place = custom or (blamed.location if blamed.cut else pair.lines.likeliest(lines))
    fix = "compare how this line passes the gradient on with the reference"
    draws = _draws_in(step, blamed)
    if custom and draws and _draws_in_backward(step) and not _draws_in_backward(pair.reference):
        place, draws = draws[0], [custom]
        how += ". The custom backward draws new random numbers, and the reference's does not"
        fix = "restore the generator's state for the recompute, as torch.utils.checkpoint does"
    elif custom:
        fix = "check this custom backward with torch.autograd.gradcheck"
    elif blamed.cut:
        fix = f"{blamed.cut} stops the gradient here: use it in both runs, or in neither"
    if blamed.checkpoint is not None and all(twin.checkpoint is None for twin in pair.twins(last)):
        place = step.location(blamed, blamed.checkpoint)  # the reference recomputes nothing
        fix = "make sure that the recompute in backward does exactly what the forward did"
    users = (user for twin in pair.twins(last) for user in pair.reference.users[twin])
    return Divergence(
        f"the backward pass{inside(blamed)}",
        f"The forward passes agree, but the gradient of {name_of(last)} {how}.",
        fix,
        labelled(place or last.location, "its gradient comes from here"),
        next((user.location for user in users if user.location), None),
        [
            *(labelled(line, "random numbers are drawn here") for line in draws),
            *(labelled(line, "or through here") for line in lines[:3]),
            labelled(last.location, "made here"),
        ],
        blamed,
        rank=step.rank[blamed],
        is_numerical=last.grad is not None,
    )


def _senders(pair: StepPair, gradients: _Gradients, value: Node) -> list[Node]:
    """What stands between a value and the right gradients, the likeliest culprit first."""
    step = pair.other

    def onward(node: Node) -> list[Node]:
        is_open = node is value or (node.live and gradients.agrees(node) is None)
        return [user for user in step.users[node] if user in step.upstream] if is_open else []

    found = list(itertools.islice(walk([value], onward), 1, _MAX_SENDERS))
    # A custom backward may overwrite the gradient that it shares with another operand.
    found += [n for user in step.users[value] for n in step.inputs[user] if n.backward is not None]

    def is_own_cut(node: Node) -> bool:
        return bool(node.cut) and not any(twin.cut for twin in pair.twins(node))

    # What the reference does too, with the same gradient, is the least likely.
    return sorted(
        (node for node in dict.fromkeys(found) if node.live or node.cut),
        key=lambda n: (
            n.backward is None,
            not is_own_cut(n),
            not n.live,
            gradients.agrees(n) is True,
        ),
    )


def _hidden_in_forward(pair: StepPair, senders: Sequence[Node]) -> Divergence | None:
    """Other targets or settings may change a mean, such as the loss, by less than its tolerance."""
    sums = [node for node in senders if size_of(node) == 1 and node.live]
    if not sums:
        return None
    suspects = forward.Suspects(pair, sums, pair.reference.losses)
    for node in suspects.ours:
        twin = suspects.counterpart(node)
        if twin and twin.name == node.name and node.role is Role.OPERATION and node in senders:
            settings = other_settings(node.settings, twin.settings, with_defaults=True)
            if settings := [each for each in settings if not each.name.isdecimal()]:
                return forward.other_setting(pair, node, twin, settings[0])
        if twin and node not in pair.matches and size_of(node) > 1:
            return forward.search(pair, [node], pair.reference.losses)
    return None


def _draws_in(step: Step, node: Node) -> list[Location | None]:
    computed = (each.id for each in node.inputs if each.role is Role.OPERATION)
    start = max(computed, default=node.id)
    return [draw.location for draw in step.record_of(node).draws if start < draw.id <= node.id][:1]


def _draws_in_backward(step: Step) -> bool:
    return any(draw.name == BACKWARD for record in step.records for draw in record.draws)


# In `.grad`


def _in_grad(pair: StepPair, node: Node, twin: Node) -> Divergence:
    """Every value has the right gradient, and yet `.grad` differs when backward ends."""
    step = pair.other
    ours, theirs = _after_backward(step, node), _after_backward(pair.reference, twin)
    if not (ours and theirs and ours.size == theirs.size):
        return _at_weight(pair, node, twin)
    tolerance = min(pair.gradient_tolerance(node, twin), CEILING)
    if found := _not_reduced(pair, node, theirs, tolerance) or _left_over(
        pair, node, twin, tolerance
    ):
        return found
    # The ranks' gradients may be summed in one place, and averaged in another.
    times = factor(ours.sketch, theirs.sketch, tolerance)
    if times and len(pair.ranks) > 1:
        return Divergence(
            "the reduction of the gradients",
            f"The reduced gradient of {name_of(node)} is {times:.4g} times the reference's.",
            "average the ranks' gradients exactly once: DDP and FSDP already do that",
            labelled(_backward(step, node), "the gradients are reduced here"),
            _backward(pair.reference, twin),
            node=node,
        )
    return _at_weight(pair, node, twin)


def _backward(step: Step, node: Node) -> Location | None:
    return next(reversed(step.record_of(node).backwards), None)


def _not_reduced(pair: StepPair, node: Node, theirs: Stats, tolerance: float) -> Divergence | None:
    step = pair.other
    ranks = [rank[node.name] for rank in step.weights if node.name in rank]
    parts = [each.sketch for each in (_after_backward(step, n) for n in ranks) if each]
    if len(parts) < 2 or all(_apart(parts[0], each) <= tolerance for each in parts):
        return None
    total = [sum(each) for each in zip(*parts, strict=True)]
    if not any(
        _apart([each / n for each in total], theirs.sketch) <= tolerance for n in (1, len(parts))
    ):
        return None
    if all(
        each.grad and ranks[0].grad and distance(each.grad, ranks[0].grad) <= tolerance
        for each in ranks
    ):
        return _in_edits(pair, node, pair.twins(node)[0])  # the program reduces them by itself
    used = max(step.users[node], key=lambda user: user.id, default=node)
    call = next(reversed(step.lines_of(used)), None)
    return Divergence(
        "the reduction of the gradients",
        f"The gradient of {name_of(node)} was not reduced: each rank has that of its own samples.",
        "call the model through its DistributedDataParallel wrapper, and outside no_sync() in the "
        "last backward pass of a step; or all-reduce the gradients",
        labelled(call, "the model is called here"),
        None,
        [labelled(_backward(step, node), "this backward did not reduce it")],
        node,
    )


def _left_over(pair: StepPair, node: Node, twin: Node, tolerance: float) -> Divergence | None:
    """The gradients differ by just the gradient of the step before."""
    previous = pair.history.previous
    ours, theirs = _after_backward(pair.other, node), _after_backward(pair.reference, twin)
    earlier = previous and previous.other.weights[pair.other.rank[node]].get(node.name)
    if not (earlier and earlier.grad and ours and theirs and earlier.grad.size == ours.size):
        return None
    for run, larger, smaller in (("this run", ours, theirs), ("the reference", theirs, ours)):
        total = [a + b for a, b in zip(smaller.sketch, earlier.grad.sketch, strict=True)]
        if _apart(larger.sketch, total) <= tolerance:
            return Divergence(
                "the backward pass",
                f"In {run}, the gradient of {name_of(node)} still holds that of the step before.",
                "clear the gradients once in each step, in both runs",
                labelled(_backward(pair.other, node), "backward adds to `.grad` here"),
                _backward(pair.reference, twin),
                node=node,
            )
    return None


def _at_weight(pair: StepPair, node: Node, twin: Node | None) -> Divergence:
    step = pair.other
    users = [user for user in step.users[node] if user in step.upstream] or step.users[node]
    lines = [line for user in users for line in step.lines_of(user)[:1]]
    fix = "look for a hook on this parameter, or for another use of it"
    if twin is None and node.name in pair.weights.only_ours:
        how, fix = "has no counterpart in the reference", "use the same layers in both runs"
        how = f"This run trains {name_of(node)}, which {how}."
    elif twin and not (node.grad and twin.grad):
        lacking = twin if node.grad else node
        run = "this run" if node.grad else "the reference"
        how = f"{name_of(node)} gets a gradient only in {run}."
        fix = (
            "give it the same requires_grad in both runs"
            if not lacking.live
            else "check where its gradient is cleared, or cut off"
        )
    else:
        theirs = twin and _after_backward(pair.reference, twin)
        how = f"The forward passes agree, but the gradient of {name_of(node)} "
        how += f"{difference(_after_backward(step, node), theirs)}."
    return Divergence(
        f"the backward pass{inside(node)}",
        how,
        fix,
        labelled(pair.lines.likeliest(lines), "it is used here"),
        next((n.location for n in pair.reference.users[twin] if n.location), None)
        if twin
        else None,
        [labelled(_backward(step, node), "backward is called here")],
        node,
        rank=step.rank[node],
        is_numerical=bool(twin and node.grad and twin.grad),
    )


# After backward


def _changes(step: Step, node: Node) -> list[tuple[Access, Stats, Stats]]:
    """Each line that changed the gradient, with the gradient before and after it."""
    found, before, latest = [], None, None
    edits = _edits(step, node)
    for edit, stats in [*((each, each.stats) for each in edits), (None, node.grad)]:
        if stats and before and latest and distance(stats, before) > LEAST:
            found.append((latest, before, stats))
        before, latest = stats or before, edit
    return found


def _in_edits(pair: StepPair, node: Node, twin: Node) -> Divergence:
    ours, theirs = _changes(pair.other, node), _changes(pair.reference, twin)
    tolerance = min(pair.gradient_tolerance(node, twin), CEILING)
    bounds = [e for e in _edits(pair.reference, twin) if e.settings]
    for edit in _edits(pair.other, node):
        for other in bounds:
            for setting in other_settings(edit.settings, other.settings)[:1]:
                return other_bound(edit, other, setting)
    # The first line after the last state of the gradient that the reference has too.
    states = [
        each for each in (_after_backward(pair.reference, twin), *(c[2] for c in theirs)) if each
    ]
    shared = [
        n
        for n, (_, before, _) in enumerate(ours)
        if any(distance(before, s) <= tolerance for s in states)
    ]
    change = ours[shared[-1] if shared else 0] if ours else None
    result = f"the gradient of {name_of(node)} {difference(node.grad, twin.grad)}"
    counterpart = theirs[-1][0].location if theirs else None
    if change is None:
        how = f"The gradients agree after backward. Only the reference changes them, so {result}."
        stepped = (group.stepped for group in pair.other.record_of(node).groups)
        lines = [*(edit.location for edit in _edits(pair.other, node)), *stepped]
        place = labelled(next(iter(lines), _backward(pair.other, node)), "they are unchanged here")
        return Divergence(
            _AFTERWARDS,
            how,
            "change them in both runs, or in neither",
            place,
            counterpart,
            node=node,
        )
    edit = change[0]
    how, fix = f"After this line, {result}.", "change the gradients in the same way in both runs"
    if agrees_after_backward(pair, node, twin):
        how = f"The gradients agree after backward. {how}"
    if reason := _on_ranks(pair, node, change, tolerance):
        how, fix = f"{how} {reason[0]}", reason[1]
    readers = (each.location for each in _edits(pair.other, node) if each is not edit)
    return Divergence(
        _AFTERWARDS,
        how,
        fix,
        labelled(edit.location, "it is changed here"),
        counterpart,
        [labelled(line, "and read here") for line in readers],
        node,
        rank=pair.other.rank[node],
    )


def _on_ranks(
    pair: StepPair, node: Node, change: tuple[Access, Stats, Stats], tolerance: float
) -> tuple[str, str] | None:
    """A sentence and a fix for the two usual faults of a job's own code."""
    (edit, before, after), step = change, pair.other
    count = len(step.records)
    times = factor(after.sketch, before.sketch, tolerance)
    if count > 1 and times and math.isclose(times, count, rel_tol=tolerance):
        how = (
            f"It was reduced twice: the {count} ranks already had the same gradient, and add it up."
        )
        return how, "remove this reduction, because DDP and FSDP reduce the gradients in backward"
    if len(factors := _shard_factors(step, node.name, edit)) > 1 and max(factors) - min(
        factors
    ) > GROWTH * LEAST * max(factors):
        how = (
            f"The ranks multiply their shards by {listed(f'{each:.3g}' for each in factors)}, "
            "as when each takes the clipping norm of its own shard."
        )
        return how, "use torch.nn.utils.clip_grad_norm_, which takes the norm of all the shards"
    return None


def _shard_factors(step: Step, name: str, edit: Access) -> list[float]:
    """The number that this line multiplies each rank's own shard of a gradient by."""
    factors = []
    for record in step.shards:
        final = (node.grad for node in record.graph if node.name == name and node.role in _LEAVES)
        states = [(each.location, each.stats) for each in record.edits.get(name, ())]
        at = max((n for n, (line, _) in enumerate(states) if line == edit.location), default=0)
        before = next((stats for _, stats in states[at::-1] if stats), None)
        after = next(filter(None, (*(stats for _, stats in states[at + 1 :]), *final)), None)
        if before and after and before.shard and before.norm:
            factors.append(after.norm / before.norm)
    return factors


def other_bound(edit: Access, twin: Access, setting: Setting) -> Divergence:
    return Divergence(
        _AFTERWARDS,
        f"The gradients are clipped with {setting}.",
        f"give {setting.name} the same value in both runs",
        labelled(edit.location, "clipped here"),
        twin.location,
    )
