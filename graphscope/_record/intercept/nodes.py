"""Autograd's nodes: what is stored on them, and how to walk them safely."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from graphscope._facts import graph as graphs
from graphscope._facts.flow import Op
from graphscope._record.intercept import compat, tensors
from graphscope._record.intercept.compat import Node, function_of, raw_slots, saved_values
from graphscope._record.intercept.tensors import is_plain

PINNED = "graphscope.next_functions"
_SUFFIX = re.compile(r"Backward\d*$")


def pin(node: Node) -> tuple[tuple[Node, int], ...]:
    """Return the node's edges, and store them on it.

    Once Python has seen a node, freeing it recurses, and a graph 40,000 deep overflows the C
    stack. Edges held in a Python container are freed by the interpreter, which unrolls that.
    """
    edges: tuple[tuple[Node, int], ...] = node.next_functions
    node.metadata[PINNED] = edges
    return edges


def edges(node: Node) -> list[Node]:
    """The nodes that feed this one."""
    return [each for each, _ in pin(node) if each is not None]


def inputs(node: Node) -> list[Node]:
    """The same without those of leaves."""
    return [n for n, _ in pin(node) if n is not None and type(n) is not compat.AccumulateGrad]


def node_of(tensor: Tensor) -> Node | None:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that was modified where torch forbids it
        base = compat.base_of(tensor)
        return None if base is None else base.grad_fn


def name_of(node: Node) -> str:
    """`Tanh` for `TanhBackward0`."""
    return _SUFFIX.sub("", node.name().rpartition("::")[2])


class Visit(NamedTuple):
    """A node that a walk has come to, and the operation that used its result."""

    node: Node
    op: Op | None  # that made it; a node inside a composite operation inherits it
    consumer: Op | None


def walk(
    roots: Iterable[Node], key: object, enter: Callable[[Op], bool] = lambda op: True
) -> Iterator[Visit]:
    """Visit each node behind the roots once, nearest first."""
    todo = deque(Visit(root, root.metadata.get(key), None) for root in roots)
    seen = {visit.node for visit in todo}
    while todo:
        visit = todo.popleft()
        if visit.op and not enter(visit.op):
            continue
        yield visit
        for node in inputs(visit.node):
            if node not in seen:
                seen.add(node)
                op = node.metadata.get(key, visit.op)
                placed = visit.op is not None and visit.op.site is not None and op is not visit.op
                todo.append(Visit(node, op, visit.op if placed else visit.consumer))


def by_op(roots: Iterable[Node], key: object) -> dict[Op, list[Node]]:
    """Each operation's nodes: `walk` at a third of the cost, which a recurrence would feel."""
    graph: defaultdict[Any, list[Node]] = defaultdict(list)
    todo = [(root, None) for root in roots]
    seen = {None, *(root for root, _ in todo)}
    for node, outer in todo:
        metadata = node.metadata
        op = metadata.get(key, outer)
        graph[op].append(node)
        for edge, _ in metadata.get(PINNED) or pin(node):
            if edge not in seen and type(edge) is not compat.AccumulateGrad:
                seen.add(edge)
                todo.append((edge, op))
    graph.pop(None, None)
    return graph


def own_nodes(last: Node, key: object) -> Iterator[Node]:
    """The nodes of the operation that ended in this one. Call it before that has its Op."""
    return graphs.walk([last], lambda node: [n for n in inputs(node) if key not in n.metadata])


def fitted(gradient: Tensor, node: Node, slot: int) -> Tensor:
    """What the engine does between two nodes: it sums over broadcast axes, and casts."""
    expected = compat.gradients_expected_by(node)[slot]
    if expected.is_nested_tensor or not is_plain(gradient):
        return gradient
    if gradient.shape != tuple(expected.shape):
        gradient = gradient.sum_to_size(expected.shape)
    if gradient.is_complex() and not expected.dtype.is_complex:
        gradient = gradient.real
    return gradient.to(expected.device, expected.dtype)


# What a node keeps alive for its backward.

_CHECKPOINT = "torch.utils.checkpoint"


def kept_by(node: Node) -> list[Tensor]:
    """Read with no check, no recompute, and no call of anyone's unpack hook."""
    kept = []
    for name, value in saved_values(node):
        if isinstance(value, Tensor):
            if not _is_wrapped_number(name, value):
                kept.append(value)
        elif type(value).__module__ == _CHECKPOINT:
            kept += _checkpoint_inputs(raw_slots(node, name)[0].unpack_hook)
        else:
            kept += _packed(value)
    function = function_of(node)
    if function and function.__module__ != _CHECKPOINT:
        kept += tensors.gather(vars(node).values())  # as in `ctx.mask = mask`
    return kept


def _is_wrapped_number(slot: str, value: Tensor) -> bool:
    """The 2 of `x * 2`. The seed that fused attention saves looks alike, in another slot."""
    return slot in ("self", "other") and not value.dim() and value.element_size() == 8


def _checkpoint_inputs(unpack: Callable[[Any], Tensor] | None) -> list[Tensor]:
    """A checkpointed call keeps these in place of all that its operations would have saved."""
    frame = _captured(unpack and inspect.unwrap(unpack), "frame")
    if frame is None:
        return []
    keywords = _captured(inspect.unwrap(frame.recompute_fn), "kwargs") or {}
    slots = getattr(frame, "saved_args", ())
    given = [slot.data if type(slot).__name__ == "SavedTensor" else slot for slot in slots]
    if saver := getattr(getattr(frame, "input_saver", None), "grad_fn", None):  # older releases
        given += kept_by(saver)
    return tensors.gather([*given, *keywords.values()])


def _captured(function: Any, name: str) -> Any:
    """A variable of the function's closure."""
    names = function.__code__.co_freevars if hasattr(function, "__code__") else ()
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def _packed(value: object) -> list[Tensor]:
    """What a pack hook returned. `save_on_cpu` gives the device that it has moved a tensor off."""
    match value:
        case (device, Tensor() as tensor) if type(device) is type(tensor.device):
            return [tensor] if device == tensor.device else []
    return tensors.gather([value])
