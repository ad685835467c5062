"""Which values of a step deserve a look: the activations, a layer's worst call, and outliers."""

from __future__ import annotations

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from graphscope._facts import operations
from graphscope._facts.stats import Stats
from graphscope._report.graph import Graph, Node, Role

K = TypeVar("K", bound=Hashable)

ACTIVATIONS = operations.named("""
    relu relu6 leaky_relu rrelu prelu threshold elu selu celu gelu silu mish glu softplus softsign
    tanh hardtanh sigmoid hardsigmoid hardswish hardshrink softshrink
""")
_DEVIATIONS = 7  # median absolute deviations, which are about 5 standard deviations
_LEAST_PEERS = 3


@dataclass(frozen=True)
class WorstCall:
    """Which of a layer's calls in a step its row shows, counted from 1."""

    number: int
    calls: int
    step: int | None


def by_layer(graph: Graph) -> dict[str, list[Node]]:
    """The output of each call, by its module; and each functional activation, as `fc.relu()`."""
    found = defaultdict(list)
    for call, node in graph.outputs.items():
        found[graph.calls[call].module].append(node)
    computed = (node for node in graph if node.role is Role.OPERATION)
    firsts = {call: node for node in reversed([*computed]) for call in graph.enclosing_calls(node)}
    lines: defaultdict[str, defaultdict[str, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in graph:
        # A module that does nothing else, such as `nn.ReLU`, has its own row.
        is_module = node.call is not None and firsts.get(node.call) is graph.outputs[node.call]
        if node.role is Role.OPERATION and node.name in ACTIVATIONS and not is_module:
            name = f"{node.module}.{node.name.removesuffix('_')}()".removeprefix(".")
            lines[name][str(node.location)].append(node)
    for name, places in lines.items():
        for place, nodes in places.items():
            found[f"{name} at {place}" if len(places) > 1 else name] = nodes
    return dict(found)


def is_activation_row(name: str) -> bool:
    return "()" in name


def worst(nodes: Iterable[Node]) -> Node | None:
    """The one with the most non-finite elements, or else the one that passes the least gradient."""

    def badness(node: Node) -> tuple[float, float, float]:
        assert node.value is not None
        return node.value.non_finite, _flatness(node.name, node.value), node.value.norm

    return max((node for node in nodes if node.value), key=badness, default=None)


def _flatness(operation: str, value: Stats) -> float:
    """How much of its slope a tanh or a sigmoid has lost; of anything else, the share of zeros."""
    if operation in ("tanh", "tanh_"):
        return value.mean**2 + value.std**2
    if operation in ("sigmoid", "sigmoid_"):
        return 4 * ((value.mean - 0.5) ** 2 + value.std**2)
    return value.zeros


def outliers(values: Mapping[K, float], least: float) -> set[K]:
    """Those that are at least `least` from the median, and far outside the spread of the rest."""
    finite = {key: value for key, value in values.items() if math.isfinite(value)}
    if len(finite) < _LEAST_PEERS:
        return set()
    middle = statistics.median(finite.values())
    spread = statistics.median(abs(value - middle) for value in finite.values())
    limit = max(_DEVIATIONS * spread, least)
    return {key for key, value in finite.items() if abs(value - middle) > limit}


def outlying_outputs(peers: Mapping[K, Stats]) -> set[K]:
    """Among the outputs of the same part of each layer."""
    stds = {key: each.std for key, each in peers.items() if 0 < each.std < math.inf}
    usual_std = statistics.median(stds.values()) if stds else math.inf
    return (
        outliers({key: each.zeros for key, each in peers.items()}, 0.15)
        | outliers({key: math.log(std) for key, std in stds.items()}, math.log(1.2))
        | outliers({key: each.mean for key, each in peers.items()}, usual_std / 2)
    )


def outlying_nodes(graph: Graph) -> set[int]:
    """The ids of the values that are not finite, and of activations unlike their other layers'."""
    found = {node.id for node in graph if node.value and node.value.non_finite}
    layers: defaultdict[Hashable, defaultdict[str, list[Node]]]
    layers = defaultdict(lambda: defaultdict(list))
    for node in graph:
        if node.value and node.role is Role.OPERATION and node.name in ACTIVATIONS:
            layers[node.where, node.name, re.sub(r"\d+", "", node.module)][node.module].append(node)
    for calls in layers.values():
        shown = filter(None, map(worst, calls.values()))
        found |= outlying_outputs({node.id: node.value for node in shown if node.value})
    return found
