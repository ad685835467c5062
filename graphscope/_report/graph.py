"""The graph of one step, as users ask it and as a report saves it."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, final, overload

from graphscope._facts.graph import Dag, Saved, walk
from graphscope._facts.stats import Stats
from graphscope._report.finding import Location
from graphscope._report.names import did_you_mean, printable, shape_text, spellings


class Role(enum.StrEnum):
    """What a node is."""

    OPERATION = "operation"
    PARAMETER = "parameter"
    LEAF = "leaf"  # requires grad, and is no parameter
    DATA = "data"  # owes nothing to any leaf


@dataclass(frozen=True)
class Mark:
    """What a finding says of a node."""

    finding: int  # its index
    text: str


@dataclass(frozen=True)
class Call:
    """One call of a module."""

    module: str
    parent: int | None  # an index into the graph's calls
    where: int | None  # an index into its locations


@final
@dataclass(frozen=True, eq=False)
class Node:
    """One result of an operation, or a leaf."""

    id: int
    role: Role
    name: str
    parents: tuple[int, ...] = ()  # the ids of its inputs
    shape: tuple[int, ...] | None = None
    module: str = ""  # the path of the module that ran or holds it
    where: int | None = None  # an index into the graph's locations
    variable: str | None = None
    live: bool = True  # on autograd's graph
    cut: str | None = None  # how it left the graph
    is_loss: bool = False
    saved: tuple[Saved, ...] = ()
    marks: tuple[Mark, ...] = ()
    dtype: str = ""
    grad_fn: str | None = None
    call: int | None = None  # an index into the graph's calls
    caller: int | None = None  # the user's line, if `where` is in a library
    checkpoint: int | None = None  # the call of `checkpoint` that it ran in, under values=True
    backward: int | None = None  # where its custom backward returns
    value: Stats | None = None
    grad: Stats | None = None
    settings: dict[str, str] | None = None  # for `diff`: its arguments that are not tensors
    uses_tf32: bool = False
    agrees: bool | None = None  # in a `diff`: whether the reference has an equal value
    data: tuple[int, ...] | None = None  # formats 1 and 2: the shape of an operand that is data
    aliases: tuple[str, ...] = ()  # other variables that hold it, such as a caller's
    location: Location | None = field(default=None, init=False)

    @property
    def tensor(self) -> Any:
        """A detached copy of the value if `keep=` named it, or else None."""
        return self._graph.copies.get(self.id, (None, None))[0]

    @property
    def tensor_grad(self) -> Any:
        """The same for its gradient, summed over the backward passes of the step."""
        return self._graph.copies.get(self.id, (None, None))[1]

    @property
    def inputs(self) -> list[Node]:
        return self._graph.inputs(self)

    @property
    def users(self) -> list[Node]:
        return list(self._graph.users(self))

    @property
    def _graph(self) -> Graph:
        """Not a field, as pandas would copy the whole graph into each row."""
        graph: Graph = vars(self)["graph"]
        return graph

    def __repr__(self) -> str:
        made = f"{self.variable} = {self.name}" if self.variable else self.name
        kind = f"{self.dtype}{shape_text(self.shape)}" if self.shape is not None else self.dtype
        parts = [made, kind, self.grad_fn or ("" if self.live else "no grad")]
        parts += [f"in {self.module}" * bool(self.module and self.role is Role.OPERATION)]
        parts += [f"at {self.location}" * bool(self.location)]
        parts += [f"{n} {s}" for n, s in (("value", self.value), ("grad", self.grad)) if s]
        return printable(f"<{'  '.join(filter(None, parts))}>")


class Nodes(list[Node]):
    """A list that prints one node on each line."""

    def __repr__(self) -> str:
        return "[" + ",\n ".join(map(repr, self)) + "]"


@dataclass(frozen=True, eq=False, repr=False)
class Graph(Dag[Node], Sequence[Node]):
    """The operations of one step, in the order in which they ran."""

    nodes: tuple[Node, ...] = ()
    locations: tuple[Location, ...] = ()
    modules: dict[str, str] = field(default_factory=dict)  # each path's class
    truncated: bool = False  # some inputs are not in it
    calls: tuple[Call, ...] = ()
    step: int | None = None
    left_out: int = 0  # operations, for the cap
    variable: str = ""  # that holds the model, if the names of its parts leave that out
    # By a node's id, its value and its gradient. Being no argument, this is never saved.
    copies: dict[int, tuple[Any, Any]] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        """Its nodes are copies that know their graph."""
        nodes = tuple(map(self._adopted, self.nodes))
        vars(self).update(nodes=nodes, by_id={node.id: node for node in nodes})

    def _adopted(self, node: Node) -> Node:
        own = object.__new__(Node)  # several times faster than `copy.copy`
        location = None if node.where is None else self.locations[node.where]
        vars(own).update(vars(node), graph=self, location=location)
        return own

    def __len__(self) -> int:
        return len(self.nodes)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    @overload
    def __getitem__(self, key: int | str) -> Node: ...

    @overload
    def __getitem__(self, key: slice) -> tuple[Node, ...]: ...

    def __getitem__(self, key: int | str | slice) -> Node | tuple[Node, ...]:
        """By position; or the last node of a variable, a module or a parameter."""
        if not isinstance(key, str):
            return self.nodes[key]
        for name in spellings(key):
            if node := self._named.get(name):
                return node
        hint = did_you_mean(key, self._named)
        raise KeyError(f"No variable, module or parameter of this step is called {key!r}.{hint}")

    def at(self, line: str) -> list[Node]:
        """The nodes that a line made, such as `"model.py:11"` or `"Cell In[3], line 2"`."""
        spelt = re.fullmatch(r"(.+?)(?::|, line )(\d+)", line)
        if spelt is None:
            raise ValueError(f'at() takes a file and a line, such as "model.py:11", not {line!r}')
        file, number = spelt[1].replace("\\", "/"), int(spelt[2])

        def is_there(place: Location | None) -> bool:
            if place is None or place.line != number:
                return False
            paths = sorted((f"/{place.file}".replace("\\", "/"), f"/{file}"), key=len)
            return file in (place.cell, (place.cell or "")[5:]) or paths[1].endswith(paths[0])

        # A line that calls a module makes that call's result, though the operation is elsewhere.
        calling = {
            n
            for n, c in enumerate(self.calls)
            if c.where is not None and is_there(self.locations[c.where])
        }
        results = {node for call, node in self.outputs.items() if call in calling}
        return Nodes(node for node in self.nodes if node in results or is_there(node.location))

    def path(self, start: Node | str, end: Node | str) -> list[Node]:
        """The shortest way from `start` to `end` along which a gradient can flow back, or `[]`."""
        first, last = (self[each] if isinstance(each, str) else each for each in (start, end))
        if not all(self.by_id.get(node.id) is node for node in (first, last)):
            raise ValueError("path() takes names, or nodes of this very graph")
        behind = (node for node in self.ancestors([last], lambda node: node.live) if node.live)
        nearness = {node: rank for rank, node in enumerate(behind)}
        way = Nodes([first] if first in nearness else [])
        while way and way[-1] is not last:
            users = (user for user in self.users(way[-1]) if user in nearness)
            way.append(min(users, key=nearness.__getitem__))
        return way

    @functools.cached_property
    def on_gradient_path(self) -> frozenset[int]:
        """The nodes that a loss has a path to."""
        losses = (node for node in self.nodes if node.is_loss)
        return frozenset(n.id for n in self.ancestors(losses, lambda node: node.live) if n.live)

    @functools.cached_property
    def upstream_of_loss(self) -> frozenset[Node]:
        """The nodes whose values go into a loss, whether or not a gradient comes back to them."""
        return frozenset(self.ancestors(node for node in self.nodes if node.is_loss))

    def enclosing_calls(self, node: Node) -> list[int]:
        """The calls that it ran in, the innermost first."""
        innermost = [] if node.call is None else [node.call]
        return list(walk(innermost, lambda call: {self.calls[call].parent} - {None}))  # type: ignore[arg-type,return-value]

    @functools.cached_property
    def outputs(self) -> dict[int, Node]:
        """What each call returned: of its nodes, the last that something outside it takes."""
        inside = {node: set(self.enclosing_calls(node)) for node in self.nodes}
        best: dict[int, tuple[tuple[bool, bool], Node]] = {}
        for node, calls in inside.items():
            for call in calls:
                leaves_it = any(call not in inside[user] for user in self.users(node))
                rank = leaves_it or node.is_loss, node.live
                if call not in best or rank >= best[call][0]:
                    best[call] = rank, node
        return {
            call: node for call, (_, node) in sorted(best.items(), key=lambda pair: pair[1][1].id)
        }

    @functools.cached_property
    def _named(self) -> dict[str, Node]:
        named = {node.module: node for node in self.nodes if node.role is Role.OPERATION}
        named |= {self.calls[call].module: node for call, node in self.outputs.items()}
        named |= {n.name: n for n in self.nodes if n.role in (Role.PARAMETER, Role.LEAF)}
        named |= {n.name: n for n in self.nodes if n.where is None and n.name != "data"}  # buffers
        if losses := [node for node in self.nodes if node.is_loss]:
            named.setdefault("loss", losses[-1])
        if self.variable:
            named |= {f"{self.variable}.{name}".rstrip("."): node for name, node in named.items()}
        for node in self.nodes:
            # Older reports give all the names of an unpacked tuple to each of its results.
            own = node.variable.split(", ") if node.variable else []
            named |= dict.fromkeys([*own, *node.aliases], node)
        named.pop("", None)
        return named
