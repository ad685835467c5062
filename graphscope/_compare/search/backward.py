"""Where the gradients diverge, given that the forward passes agree.

The search begins at the weights whose gradients differ, walks towards the loss up to the last
value whose gradient differs, and blames what takes that value.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from graphscope._compare.matching import Way
from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, Evidence, labelled
from graphscope._compare.search import forward, grad_edits, settings
from graphscope._compare.search.suspects import Suspects
from graphscope._compare.step import Step, size_of
from graphscope._compare.tolerance import sums_apart
from graphscope._compare.wording import (
    difference,
    difference_of_sums,
    inside,
    name_of,
    other_settings,
)
from graphscope._facts.graph import walk
from graphscope._facts.values import BACKWARD
from graphscope._report.finding import Location
from graphscope._report.graph import Node, Role
from graphscope._report.names import listed

_MAX_SENDERS = 32


def search(pair: StepPair, differing: Sequence[tuple[Node | None, Node | None]]) -> Divergence:
    """`differing` has each weight whose gradient differs, with its twin. Either may be lacking."""
    ours = {node: twin for node, twin in differing if node}
    if not ours:
        theirs = listed(f"`{twin.name}`" for _, twin in differing if twin)
        how = f"The reference trains {theirs}, and this run uses no such weights."
        return Divergence("the backward pass", how, "use the same layers in both runs")
    wrong = [n for n, twin in ours.items() if not (twin and pair.agrees_after_backward(n, twin))]
    if wrong:
        node, twin = wrong[-1], ours[wrong[-1]]
        found = _in_operations(pair, wrong)
        found = found or (grad_edits.in_accumulation(pair, node, twin) if twin else None)
        found = found or _at_weight(pair, node, twin)
    else:
        found = grad_edits.in_edits(pair, [(node, twin) for node, twin in ours.items() if twin])
    found.parameters = tuple(dict.fromkeys(node.name for node in ours))
    return found


class _Sums(NamedTuple):
    """The sketches of the gradients of a value and of its twin, or of the rows that they share."""

    twin: Node
    ours: Sequence[float]
    theirs: Sequence[float]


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

    def sums(self, node: Node) -> list[_Sums]:
        match = self._pair.matches.get(node)
        if match and node.grad and match.way is Way.WHOLE:
            return [_Sums(n, node.grad.sketch, n.grad.sketch) for n in match.twins if n.grad]
        found = []
        for overlap in match.overlaps if match else ():
            if (sums := overlap.gradients()) and overlap.part.node is node:
                found.append(_Sums(overlap.whole.node, *sums))
            elif sums:
                found.append(_Sums(overlap.part.node, sums[1], sums[0]))
        return found

    def agrees(self, node: Node) -> bool | None:
        """None if there is nothing to go by."""
        pair, users = self._pair, self._pair.other.users[node]
        if not node.live or size_of(node) == 1 or pair.other.is_weight(node):
            return None
        if node.grad is None:
            has_one = any(twin.grad and twin.grad.norm for twin in pair.twins(node))
            return False if has_one and users and not any(user.grad for user in users) else None
        found = self.sums(node)
        return any(self._are_equal(node, each) for each in found) if found else None

    def _are_equal(self, node: Node, sums: _Sums) -> bool:
        tolerance = self._pair.equal_gradients_within(node, sums.twin)
        multiples = ([times * each for each in sums.theirs] for times in self._factors)
        return any(sums_apart(sums.ours, theirs) <= tolerance for theirs in multiples)


def _in_operations(pair: StepPair, weights: Sequence[Node]) -> Divergence | None:
    step, gradients = pair.other, _Gradients(pair)
    onward = walk(weights, lambda n: step.users[n] if gradients.agrees(n) is not True else ())
    wrong = [node for node in onward if gradients.agrees(node) is False]
    if not wrong:
        return None
    last = max(wrong, key=lambda node: node.id)
    senders = _senders(pair, gradients, last)
    if found := _hidden_in_forward(pair, senders):
        return found
    how = "is missing"
    for _, ours, theirs in gradients.sums(last)[-1:]:
        how = difference_of_sums(ours, theirs, sums_apart(ours, theirs))
    blamed = senders[0] if senders else last
    lines = [line for node in senders for line in step.lines_of(node)[:1]]
    users = (user for twin in pair.twins(last) for user in pair.reference.users[twin])
    found = Divergence(
        f"the backward pass{inside(blamed)}",
        f"The forward passes agree, but the gradient of {name_of(last)} {how}.",
        "compare how this line passes the gradient on with the reference",
        labelled(pair.lines.likeliest([*lines, last.location]), _COMES_FROM),
        next((user.location for user in users if user.location), None),
        [
            *(labelled(line, "or through here") for line in lines[:3]),
            labelled(last.location, "made here"),
        ],
        blamed,
        evidence=Evidence.DISTANCE if last.grad else Evidence.STRUCTURE,
    )
    _name_the_mechanism(pair, found, blamed, last)
    return found


_COMES_FROM = "its gradient comes from here"


def _name_the_mechanism(pair: StepPair, found: Divergence, blamed: Node, value: Node) -> None:
    """Advice about a custom backward, a cut or a recompute is only given where there is one."""
    step = pair.other
    draw = _draw_in(step, blamed)
    if blamed.checkpoint is not None and all(twin.checkpoint is None for twin in pair.twins(value)):
        found.move_to(step.location(blamed, blamed.checkpoint), "only this run recomputes it")
        found.fix = "make sure that the recompute in backward does exactly what the forward did"
    elif blamed.backward is not None:
        found.move_to(step.location(blamed, blamed.backward), _COMES_FROM)
        found.fix = "check this custom backward with torch.autograd.gradcheck"
        if draw and _draws_in_backward(step) and not _draws_in_backward(pair.reference):
            found.move_to(draw, "backward draws this again")
            found.how += " Only this run's backward draws new random numbers."
            found.fix = "restore the generator's state for the recompute, as checkpoint() does"
    elif blamed.cut and not any(twin.cut for twin in pair.twins(blamed)):
        found.move_to(blamed.location, "the gradient stops here")
        found.fix = "stop the gradient here in both runs, or in neither"
    found.spans.append(labelled(draw, "random numbers are drawn here"))


def _senders(pair: StepPair, gradients: _Gradients, value: Node) -> list[Node]:
    """What stands between a value and the right gradients, the likeliest culprit first."""
    step = pair.other

    def onward(node: Node) -> list[Node]:
        is_open = node is value or (node.live and gradients.agrees(node) is None)
        return [user for user in step.users[node] if user in step.upstream] if is_open else []

    def unlikeliness(node: Node) -> tuple[bool, ...]:
        """What the reference does too, with the same gradient, is the least likely."""
        is_own_cut = node.cut and not any(twin.cut for twin in pair.twins(node))
        return node.backward is None, not is_own_cut, not node.live, gradients.agrees(node) is True

    found = list(itertools.islice(walk([value], onward), 1, _MAX_SENDERS))
    # A custom backward may overwrite the gradient that it shares with another operand.
    found += [n for user in step.users[value] for n in step.inputs[user] if n.backward is not None]
    return sorted(
        (node for node in dict.fromkeys(found) if node.live or node.cut), key=unlikeliness
    )


def _hidden_in_forward(pair: StepPair, senders: Sequence[Node]) -> Divergence | None:
    """Other targets or settings may change a mean, such as the loss, by less than its tolerance."""
    sums = [node for node in senders if size_of(node) == 1 and node.live]
    suspects = Suspects(pair, sums, pair.reference.losses)
    for node in suspects.ours:
        twin = suspects.counterpart(node)
        if twin and twin.name == node.name and node in senders:
            for setting in other_settings(node.settings, twin.settings, with_defaults=True):
                if not setting.is_positional:
                    return settings.blame(pair, node, twin, setting)
        if twin and node not in pair.matches and size_of(node) > 1:
            return forward.search(pair, [node], pair.reference.losses)
    return None


def _draw_in(step: Step, node: Node) -> Location | None:
    computed = (each.id for each in node.inputs if each.role is Role.OPERATION)
    start = max(computed, default=node.id)
    draws = step.record_of(node).draws
    return next((draw.location for draw in draws if start < draw.id <= node.id), None)


def _draws_in_backward(step: Step) -> bool:
    return any(draw.name == BACKWARD for record in step.records for draw in record.draws)


def _at_weight(pair: StepPair, node: Node, twin: Node | None) -> Divergence:
    """No value on the way from this weight to the loss is known to have a wrong gradient."""
    step, name = pair.other, name_of(node)
    users = [user for user in step.users[node] if user in step.upstream] or step.users[node]
    used = (user.location for user in pair.reference.users[twin]) if twin else ()
    theirs = pair.reference.after_backward(twin) if twin else None
    found = Divergence(
        f"the backward pass{inside(node)}",
        f"The forward passes agree, but the gradient of {name} "
        f"{difference(step.after_backward(node), theirs)}.",
        "compare the uses of this parameter, and its hooks, with the reference's",
        labelled(pair.lines.likeliest(user.location for user in users), "it is used here"),
        next(filter(None, used), None),
        [labelled(step.last_backward(node), "backward is called here")],
        node,
    )
    if node.name in pair.weights.only_ours:
        found.how = f"This run trains {name}, which has no counterpart in the reference."
        found.fix = "use the same layers in both runs"
    elif twin and not (node.grad and twin.grad):
        found.how = (
            f"{name} gets a gradient only in {'this run' if node.grad else 'the reference'}."
        )
        is_frozen = not (twin if node.grad else node).live
        found.fix = "give it the same requires_grad in both runs" if is_frozen else found.fix
    else:
        found.evidence = Evidence.DISTANCE
    return found
