"""Running a program with its weights held equal to another run's, and measuring each backward."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import GradientEdge
from torch.optim import optimizer as optimizer_hooks

from graphscope._facts import operations
from graphscope._facts.graph import in_order
from graphscope._fix.measurements import (
    Gradients,
    MeasuredBackward,
    MeasuredGradient,
    Measurements,
    Setup,
)
from graphscope._fix.trial.variables import Inventory, sketch_of
from graphscope._patching import patched
from graphscope._record.intercept import compat
from graphscope._record.intercept.compat import Node
from graphscope._record.intercept.nodes import edges, fitted, name_of

_BACKWARDS_PER_STEP = 8  # the limit for a program that has no optimizer
_VISIT = "graphscope.trial"  # in a node's metadata: (backward, steps by then, graph retained)


@contextlib.contextmanager
def loss_scalers(factor: float | None = None) -> Iterator[set[GradScaler]]:
    """Collect the program's GradScalers, and hold them at `factor` if one is given.

    A measured program finds only zeros in `.grad`, so its scaler would never back off by itself.
    """
    scalers, original = set(), GradScaler.scale

    def scale(scaler: GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled():
            scalers.add(scaler)
            if factor:
                scaler.load_state_dict(scaler.state_dict() | {"scale": factor})
        return original(scaler, outputs)

    with patched(GradScaler, "scale", scale):
        yield scalers


class Measurer:
    """Takes the `Measurements` of one run, in the trial's child process.

    An edit changes gradients, and through them all that follows. So the program never sees one:
    after each backward it finds zeros in `.grad`, and each optimizer step is replaced by a small
    move that is the same in every run. Whatever differs between two runs is then the edit's own.
    """

    def __init__(self, setup: Setup, steps: int, at_limit: Callable[[], None]) -> None:
        self.measurements = Measurements()
        self._setup = setup
        self._limit = steps
        self._at_limit = at_limit
        self._backward = torch.autograd.backward
        self._in_backward = False
        self._since = 0  # the sequence number at the last backward
        self._names: dict[int, str] = {}  # of the leaves, by id
        self._pending: dict[int, tuple[int, ...]] = {}  # the backwards that are in a leaf's .grad
        self._weights: list[list[tuple[Tensor, Tensor]]] = []  # one step may call another

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(torch.autograd, "backward", self._measure))
            stack.enter_context(optimizer_hooks.register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(optimizer_hooks.register_optimizer_step_post_hook(self._after_step))
            if self._setup.copy_saved:
                stack.enter_context(_saved_tensors_copied())
            stack.enter_context(loss_scalers(self._setup.loss_scale))
            yield

    def finish(self, error: str | None) -> Measurements:
        self.measurements.error = error
        self.measurements.variables = self._inventory().variables
        return self.measurements

    def _inventory(self, current: Sequence[Node] | None = None) -> Inventory:
        inventory = Inventory(sys._getframe())
        latest = len(self.measurements.backwards) - 1
        nodes = set(current or ())
        for name, tensor in inventory.listed.items():
            node: Node = tensor.grad_fn
            visited_last = node.metadata.get(_VISIT, (None,))[0] == latest
            if not (visited_last if current is None else node in nodes):
                inventory.variables.old_graphs.add(name)
        return inventory

    def _measure(
        self,
        tensors: Any,
        grad_tensors: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        **options: Any,
    ) -> None:
        """In place of `torch.autograd.backward`, which `Tensor.backward` calls too."""
        if self._in_backward:  # a reentrant checkpoint's
            return self._backward(tensors, grad_tensors, retain_graph, create_graph, **options)
        done = self.measurements.backwards
        if not self.measurements.steps and len(done) == _BACKWARDS_PER_STEP * self._limit:
            self._at_limit()
        losses = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        roots = [loss.grad_fn for loss in losses]
        nodes: list[Node] = in_order((root for root in roots if root is not None), edges)
        inventory = self._inventory(nodes)
        leaves = inventory.leaves
        self._names = {id(leaf): name for name, leaf in leaves.items()}
        reached = (getattr(node, "variable", None) for node in nodes)
        if any(isinstance(p, torch.nn.Parameter) and id(p) not in self._names for p in reached):
            inventory.variables.complete = False
        record = MeasuredBackward(list(map(sketch_of, losses)), inventory.variables)
        retains = create_graph if retain_graph is None else retain_graph

        self._forget_cleared(list(leaves.values()))
        earlier = {name: leaf.grad for name, leaf in leaves.items()}
        for leaf in leaves.values():
            leaf.grad = None
        done.append(record)
        self._in_backward = True
        try:
            # A loss that is cut off altogether raises. With no gradients, the run can go on.
            if any(loss.requires_grad for loss in losses):
                if self._setup.by_term and isinstance(tensors, Tensor):
                    record.terms = _by_term(tensors, grad_tensors, nodes, leaves)
                with self._truncated(nodes):
                    keep = retains or self._setup.truncate
                    self._backward(tensors, grad_tensors, keep, create_graph, **options)
        finally:
            self._in_backward = False
        record.total = _gradients(leaves, [leaf.grad for leaf in leaves.values()], roots, nodes)
        if self._setup.by_term and not record.terms:
            record.terms = [record.total]

        for name, leaf in leaves.items():
            if leaf.grad is None:
                leaf.grad = earlier[name]
            else:
                leaf.grad = _blank(leaf.grad)
                self._pending[id(leaf)] = (*self._pending.get(id(leaf), ()), len(done) - 1)
        for node in nodes:
            node.metadata.setdefault(_VISIT, (len(done) - 1, len(self.measurements.steps), retains))
        self._since = compat.sequence_number()
        return None

    @contextlib.contextmanager
    def _truncated(self, nodes: list[Node]) -> Iterator[None]:
        """Give the gradients that a `detach` at the end of each window would."""

        def is_spent(node: Node) -> bool:
            _, steps, retained = node.metadata.get(_VISIT, (0, len(self.measurements.steps), True))
            return not retained or steps < len(self.measurements.steps)

        def zeros(gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
            return tuple(each if each is None else torch.zeros_like(each) for each in gradients)

        with contextlib.ExitStack() as hooks:
            if self._setup.truncate:
                for node in _earlier_window(nodes, is_spent, self._since):
                    hooks.enter_context(node.register_prehook(zeros))
            yield

    def _forget_cleared(self, leaves: list[Tensor]) -> None:
        for leaf in leaves:
            if leaf.grad is None or not (leaf.grad.is_sparse or _is_blank(leaf.grad)):
                self._pending.pop(id(leaf), None)

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        held = [] if self._weights else [p for g in optimizer.param_groups for p in g["params"]]
        self._forget_cleared(held)
        self._weights.append([(leaf, leaf.detach().clone()) for leaf in held])

    def _after_step(self, *_: object) -> None:
        weights = self._weights.pop()
        if self._weights:
            return
        steps, movable = self.measurements.steps, self._setup.movable
        applied = {}
        for leaf, before in weights:
            name = self._names.get(id(leaf))
            moves = name is not None and (movable is None or name in movable)
            leaf.data.copy_(_moved(before, len(steps)) if moves else before)
            if name is not None:
                applied[name] = self._pending.get(id(leaf), ())
            if leaf.grad is not None and id(leaf) in self._pending:
                leaf.grad = _blank(leaf.grad)  # Nesterov momentum writes to it
        steps.append(applied)
        if len(steps) == self._limit:
            self._at_limit()


def _by_term(
    loss: Tensor, gradient: Tensor | None, nodes: list[Node], leaves: dict[str, Tensor]
) -> list[Gradients]:
    found = []
    try:
        terms = _terms(loss, torch.ones_like(loss) if gradient is None else gradient)
        for edge, seed in terms if len(terms) > 1 else ():
            wanted = list(leaves.values())
            parts = torch.autograd.grad([edge], wanted, [seed], True, allow_unused=True)
            found.append(_gradients(leaves, parts, [edge.node], nodes))
    except RuntimeError:  # a reentrant checkpoint allows no `grad`: the loss counts as one term
        return []
    return found


def _gradients(
    leaves: dict[str, Tensor], values: Sequence[Tensor | None], roots: list[Node], nodes: list[Node]
) -> Gradients:
    paths = _paths(roots, nodes)
    return {
        name: MeasuredGradient(sketch_of(value), paths[id(leaf)])
        for (name, leaf), value in zip(leaves.items(), values, strict=True)
        if value is not None
    }


def _blank(gradient: Tensor) -> Tensor:
    """Negative zeros: clipping and unscaling keep their sign, and `zero_()` does not."""
    return torch.zeros_like(gradient).neg_()


def _is_blank(gradient: Tensor) -> bool:
    return bool(gradient.real.signbit().any())


def _moved(weight: Tensor, step: int) -> Tensor:
    """Weights that stood still would hide a stale copy, and all that is behind a zero layer."""
    wave = torch.arange(weight.numel(), device=weight.device).float().mul_(1.7).add_(step).sin_()
    return weight + 0.01 * wave.view(weight.shape) * (weight.abs() + 0.1)


@contextlib.contextmanager
def _saved_tensors_copied() -> Iterator[None]:
    """What `allow_mutation_on_saved_tensors` is for, but that misses a write to a part of a
    saved tensor, and one that a custom Function makes after `save_for_backward`."""
    save = FunctionCtx.save_for_backward

    def save_copies(context: FunctionCtx, *tensors: Any) -> None:
        copies: list[Any] = [each if each is None else each.clone() for each in tensors]
        save(context, *copies)

    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t),
        patched(FunctionCtx, "save_for_backward", save_copies),
    ):
        yield


# Reading an autograd graph: its paths, its loss terms, and where an earlier window begins.

_MAX_TERMS = 16
_JOINS_TERMS = operations.ADDS | operations.STACKS


def _paths(roots: Iterable[Node], nodes: list[Node]) -> Counter[int]:
    """How many paths lead to each leaf, by its id. An edit that opens one makes it more."""
    to_node, to_leaf = Counter(roots), Counter[int]()
    for node in nodes:
        for each in edges(node):
            to_node[each] += to_node[node]
        if hasattr(node, "variable"):
            to_leaf[id(node.variable)] += to_node[node]
    return to_leaf


def _terms(loss: Tensor, gradient: Tensor) -> list[tuple[GradientEdge, Tensor]]:
    """The addends of a loss, each with the gradient that it gets from above.

    A measured run has no recorder, so this reads autograd's nodes, by the same table of operations.
    """
    found: list[tuple[GradientEdge, Tensor]] = []
    queue = deque([(torch.autograd.graph.get_gradient_edge(loss), gradient)])
    while queue:
        edge, seed = queue.popleft()
        node: Node = edge.node
        name, count = name_of(node).lower(), len(edges(node))
        divisible = name in _JOINS_TERMS or (name in operations.LINEAR and count == 1)
        if not divisible or len(found) + len(queue) + count > _MAX_TERMS:
            found.append((edge, seed))
            continue
        with torch.no_grad():
            passed = node(seed)  # a direct call fires no hook and frees nothing
            parts = passed if isinstance(passed, tuple) else (passed,)
            for (below, number), part in zip(node.next_functions, parts, strict=True):
                if below is not None and part is not None:
                    queue.append((GradientEdge(below, number), fitted(part, below, number)))
    return found


def _earlier_window(nodes: list[Node], is_spent: Callable[[Node], bool], since: int) -> set[Node]:
    """The spent nodes, and those that were built on them before the sequence number `since`."""
    earlier = set()
    for node in reversed(nodes):
        old = compat.sequence_number_of(node) < since  # never a leaf's node, which has the highest
        if old and (is_spent(node) or any(each in earlier for each in edges(node))):
            earlier.add(node)
    return earlier
