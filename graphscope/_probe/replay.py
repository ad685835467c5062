"""A backward pass of our own, which leaves no trace.

`autograd.grad` would fire the program's hooks, fill `retain_grad` and recompute checkpoints. A node
that is called directly does none of that, and frees nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphscope._facts.flow import Op
from graphscope._facts.graph import Dag, in_order
from graphscope._probe.isolation import Copier, Unsafe, isolated
from graphscope._probe.notes import NOTE, OpNote
from graphscope._record.intercept import compat, nodes
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.tensors import is_plain
from graphscope._record.state.pack_hooks import SAVES

HOOKED = (
    "its saved tensors are behind hooks, as under checkpointing, and reading them would run those "
    "again"
)
SHARDED = "its tensors are sharded, or of a subclass"


class PassedGradient(NamedTuple):
    """A gradient on its way from one node to an input of the next."""

    consumer: Node | None  # None for a seed
    node: Node
    slot: int
    gradient: Tensor


class Replay(Dag[Op]):
    """The operations behind one backward, with their nodes. Keep it no longer than that.

    `obstacles` gathers why a replay had to stop at some node.
    """

    def __init__(self, roots: Sequence[Node], key: object, *, may_read_slots: bool) -> None:
        """`may_read_slots` says that a slot shows its hooks, or that none can have any."""
        self._may_read_slots = may_read_slots
        self.op_of: dict[Node, Op | None] = {v.node: v.op for v in nodes.walk(roots, key)}
        self.by_id = {op.id: op for op in self.op_of.values() if op}
        self.order = in_order(roots, nodes.inputs)
        notes = (node.metadata.get((NOTE, key)) for node in self.order)
        self.notes: dict[Op, OpNote] = {note.op: note for note in notes if note}
        self.obstacles: dict[str, Op | None] = {}
        self.blocked = 0  # how often any replay has had to stop
        self._refusals: dict[Node, str | None] = {}

    @property
    def is_sharded(self) -> bool:
        return any(op.module and op.module.sharded for op in self.by_id.values())

    def replay(
        self, seeds: Iterable[PassedGradient], runs: Callable[[Op], bool], *, exact: bool = False
    ) -> Iterator[PassedGradient]:
        """Yield each gradient that these seeds give rise to, from the nodes that it `runs`.

        Unless it is `exact`, a BatchNorm counts as keeping its rows apart.
        """
        pending: defaultdict[Node, dict[int, Tensor]] = defaultdict(dict)
        for seed in seeds:
            _accumulate(pending[seed.node], seed)
        for node in self.order:
            got, op = pending.pop(node, None), self.op_of[node]
            if not got or op is None or not runs(op):
                continue
            try:
                made = self._call(node, got, exact)
            except Unsafe as reason:
                self.obstacles.setdefault(str(reason), op)
                self.blocked += 1
                continue
            for (following, slot), gradient in zip(nodes.pin(node), made, strict=False):
                if following is not None and gradient is not None:
                    edge = PassedGradient(
                        node, following, slot, nodes.fitted(gradient, following, slot)
                    )
                    if following in self.op_of:
                        _accumulate(pending[following], edge)
                    yield edge

    def _call(self, node: Node, got: dict[int, Tensor], exact: bool) -> Sequence[Tensor | None]:
        gradients = [got.get(slot) for slot in range(len(compat.gradients_expected_by(node)))]
        function, name = compat.function_of(node), nodes.name_of(node)
        if "BatchNorm" in name and not exact and (function is None or name == "SyncBatchNorm"):
            return gradients[:1]
        if name in compat.PASS_THROUGH:
            return gradients
        if node not in self._refusals:
            self._refusals[node] = self._refusal(node)
        if reason := self._refusals[node]:
            raise Unsafe(reason)
        if function:
            return _call_copy(node, function, gradients)
        try:
            made = node(*gradients)
        except RuntimeError as error:  # the program's own backward is about to meet this too
            raise Unsafe(f"the backward of {name} raised {type(error).__name__}") from None
        return made if isinstance(made, tuple) else (made,)

    def _refusal(self, node: Node) -> str | None:
        """Why it is not safe to run this node once more."""
        function, name, op = compat.function_of(node), nodes.name_of(node), self.op_of[node]
        note = self.notes.get(op) if op else None
        if name == compat.CHECKPOINT or (note and note.hooked):
            return HOOKED
        # Only a note can say that the hooks around an operation were graphscope's own, or none.
        is_unknown = note is None and op is not None and op.site is not None and not function
        if is_unknown and (SAVES in node.metadata or not self._may_read_slots):
            return HOOKED
        if SAVES not in node.metadata and name != "CopySlices" and any(compat.unpack_hooks(node)):
            return HOOKED
        if name == compat.COMPILED:
            return "it is compiled (eager=True runs it eagerly)"
        if not function and (not compat.is_built_in(node) or (name == "CopySlices" and not note)):
            return "it is not one of torch's own operations"
        if getattr(function, "clear_saved_tensors_on_access", False):
            return "its saved tensors can be read only once"
        for _, saved in compat.saved_values(node):
            if isinstance(saved, Tensor) and _is_elsewhere(saved):
                return SHARDED
        return None


def _is_elsewhere(saved: Tensor) -> bool:
    """FSDP frees a weight's memory until a hook gathers it again. Reading it now would crash."""
    if is_plain(saved):
        return bool(saved.numel()) and not saved.untyped_storage().nbytes()
    return type(saved) not in (Tensor, torch.nn.Parameter)


def _call_copy(node: Node, function: Any, got: list[Tensor | None]) -> Sequence[Tensor | None]:
    try:
        with isolated():
            copy = Copier()
            gradients = [
                torch.zeros(e.shape, dtype=e.dtype, device=e.device) if g is None else g.clone()
                for g, e in zip(got, compat.gradients_expected_by(node), strict=True)
            ]
            answers = copy(function.backward)(copy.context(node), *gradients)
            answers = answers if isinstance(answers, tuple | list) else (answers,)
            # Only tensors have an edge, but both lists show which arguments need a gradient.
            wanted = iter(a for a, n in zip(answers, node.needs_input_grad, strict=False) if n)
            return [
                None if following is None else _checked(next(wanted), following, slot)
                for following, slot in nodes.pin(node)
            ]
    except Unsafe as reason:
        raise Unsafe(f"{function.__name__}.backward cannot be run again, as {reason}") from None


def _checked(gradient: Tensor | None, node: Node, slot: int) -> Tensor | None:
    """A user's backward may return anything. Here that is its failure, and not ours."""
    return None if gradient is None else nodes.fitted(gradient, node, slot)


def _accumulate(slots: dict[int, Tensor], edge: PassedGradient) -> None:
    known = slots.get(edge.slot)
    slots[edge.slot] = edge.gradient if known is None else known + edge.gradient
