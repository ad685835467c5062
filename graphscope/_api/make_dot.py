"""torchviz's drawing, with what it leaves out.

torchviz recurses, and unpacks what nodes saved. So it is shown a shadow of the graph: plain objects
that look like the nodes, end before its stack does, and never raise.
"""

from __future__ import annotations

import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import graphviz
from torch import Tensor

from graphscope._analysis.missing_grads import cover
from graphscope._analysis.naming import cut_phrase, cut_site
from graphscope._api.trace import Trace
from graphscope._facts.flow import Op
from graphscope._facts.graph import in_order
from graphscope._facts.places import Site
from graphscope._record.detectors.overwrites import failing_slots
from graphscope._record.identify import identify
from graphscope._record.intercept import compat, nodes
from graphscope._record.intercept.compat import Node
from graphscope._record.state.shared import State
from graphscope._render import layout
from graphscope._report.claims import locate
from graphscope._report.names import counted, printable

_MAX_DEPTH = 800
_ALARM = {
    "color": "#b91c1c",
    "fontcolor": "#b91c1c",
    "fillcolor": "#fdeeee",
    "fontname": "Courier New",
}


def make_dot(
    var: Tensor | tuple[Tensor, ...],
    params: Mapping[str, Tensor] | None = None,
    show_attrs: bool = False,
    show_saved: bool = False,
    max_attr_chars: int = 50,
    *,
    trace: Trace | None = None,
) -> graphviz.Digraph:
    """Draw the graph behind `var` as `torchviz.make_dot` does, and mark what is wrong with it.

    Those of `params` that `var` does not reach are added, and so is each saved tensor that has
    been overwritten. With the `trace` in which `var` was made, they also get their lines.
    """
    outputs = var if isinstance(var, tuple) else (var,)
    named = dict(params or {})
    if not all(isinstance(each, Tensor) for each in (*outputs, *named.values())):
        raise TypeError(
            "make_dot() draws a tensor or a tuple of them, and params maps names to tensors"
        )
    if trace is not None and (not isinstance(trace, Trace) or trace._session.recorder is None):
        raise TypeError("trace= takes the graphscope.trace() in which the tensor was computed")
    state = trace._session.recorder.state if trace and trace._session.recorder else None
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of distutils
        import torchviz

        with compat.no_torch_function():
            shadows = _Shadows(outputs, state, attributes=show_attrs or show_saved)
            dot: graphviz.Digraph = torchviz.make_dot(
                tuple(map(shadows.tensor, outputs)),
                {_literal(name): tensor for name, tensor in named.items()},
                show_attrs=show_attrs,
                show_saved=show_saved,
                max_attr_chars=max_attr_chars,
            )
            shadows.annotate(dot, named)
    return layout.Digraph.of(dot)


def _literal(text: object) -> str:
    return str(graphviz.escape(printable(str(text))))


def _where(site: Site | None) -> str:
    return _literal(locate(site.place)) if site else ""


class _Shadows:
    """Stand-ins for the tensors and nodes of one graph, which `make_dot` hands to torchviz."""

    def __init__(
        self, outputs: tuple[Tensor, ...], state: State | None, *, attributes: bool
    ) -> None:
        self._outputs = outputs
        self._state = state
        self._attributes = attributes
        self._tensors: dict[int, Any] = {}
        bases = [base for each in outputs if (base := compat.base_of(each)) is not None]
        roots = [node for each in (*outputs, *bases) if (node := nodes.node_of(each)) is not None]
        self._depths = _depths(roots)
        limit = min(_MAX_DEPTH, sys.getrecursionlimit() - len(inspect.stack(0)) - 50)
        deep = [n for n, depth in self._depths.items() if depth > limit and not _is_leaf(n)]
        rest = _shadow(f"... {counted(len(deep), 'more operation')}")
        self._of: dict[Node, Any] = dict.fromkeys(deep, rest)
        self._of |= {node: self._node(node) for node in self._depths if node not in self._of}
        for node, shadow in self._of.items():
            feeding = (self._of[edge] for edge, _ in nodes.pin(node) if edge is not None)
            shadow.next_functions += [(each, 0) for each in feeding if each is not shadow]
        rest.next_functions = list(dict.fromkeys(rest.next_functions))

    def _op(self, node: Node) -> Op | None:
        return self._state.flow.op_of(node) if self._state else None

    def _node(self, node: Node) -> Any:
        op = self._op(node)
        line = _where(op.site) if op else ""
        shadow = _shadow(type(node).__name__ + (f"\n{line}" if line else ""))
        if _is_leaf(node):
            shadow.variable = node.variable
        elif compat.function_of(node):
            shadow.saved_tensors = [
                v for _, v in compat.saved_values(node) if isinstance(v, Tensor)
            ]
        elif self._attributes:
            vars(shadow).update(compat.saved_attributes(node))
        return shadow

    def tensor(self, tensor: Tensor) -> Any:
        node, base = nodes.node_of(tensor), compat.base_of(tensor)
        if node is None and base is None:
            return tensor
        if id(tensor) not in self._tensors:
            shadow = self._tensors[id(tensor)] = _shadow("Tensor")
            shadow.size, shadow.grad_fn = tensor.size, self._of.get(node)
            compat.pose_as_view(shadow, None if base is None else self.tensor(base))
        return self._tensors[id(tensor)]

    def annotate(self, dot: graphviz.Digraph, named: dict[str, Tensor]) -> None:
        reached = {id(node.variable) for node in self._depths if _is_leaf(node)}
        reached |= set(map(id, self._outputs))
        for name, tensor in named.items():
            if id(tensor) not in reached and nodes.node_of(tensor) not in self._depths:
                label = f"{_literal(name)}\n{tuple(tensor.shape)}\n{self._reason(tensor)}"
                look = _ALARM if tensor.requires_grad else {"fillcolor": "white"}
                dot.node(
                    f"unreached{id(tensor)}", graphviz.nohtml(label), style="filled,dashed", **look
                )
        for node, shadow in self._of.items():
            for number, text in enumerate(self._conflicts(node)):
                name = f"overwritten{id(node)}_{number}"
                dot.node(name, text, penwidth="2", **_ALARM)
                dot.edge(name, str(id(shadow)), color=_ALARM["color"], dir="none")

    def _reason(self, tensor: Tensor) -> str:
        if not tensor.requires_grad:
            return "does not require grad"
        leaf = self._state.leaves.find(tensor) if self._state else None
        for output in self._outputs if self._state and leaf else ():
            root = identify(self._state, output)[0] if self._state else None
            for blame in cover(root.detached_leaves, leaf.bit) if root and leaf else ():
                how = _literal(cut_phrase(blame.cut).replace("`", ""))
                return f"not reached: cut by {how}\n{_where(cut_site(blame.cut))}"
        return "not reached by the loss"

    def _conflicts(self, node: Node) -> Iterator[str]:
        records = self._state.storages.known if self._state else {}
        for memory, shape, was, now in failing_slots(records, node, self._op(node)):
            text = f"overwritten: {shape}\nsaved at version {was}, now {now}"
            lines = [_where(write.site) for write in memory.writes_since(was)] if memory else []
            yield text + "".join(f"\nwritten at {line}" for line in lines)


def _shadow(name: str) -> Any:
    shadow = type(name, (), {})()  # torchviz labels a node with the name of its class
    shadow.next_functions = []
    return shadow


def _is_leaf(node: Node) -> bool:
    return type(node) is compat.AccumulateGrad


def _depths(roots: list[Node]) -> dict[Node, int]:
    """Each node's longest distance from a root, which bounds how deep torchviz goes for it."""
    depths = dict.fromkeys(in_order(roots, nodes.edges), 0)
    for node in depths:
        for edge in nodes.edges(node):
            depths[edge] = max(depths[edge], depths[node] + 1)
    return depths
