"""Layers or units that should be independent are identical, and stay identical.

## What it finds

- A container holds the same layer or parameter several times, because `[Layer()] * n` builds the
  layer only once.
- The units of a hidden layer have equal weights and get equal gradients in every step, because the
  layer was initialised with a constant, or was widened by copying without noise.
- Two layers of one optimizer are equal and get equal gradients, such as twin heads that were made
  by `deepcopy`.
- The target network of a moving average shares tensors with the trained network.

The check does not report tied embeddings. Nor does it report parts that start equal but get
different gradients, such as a head or a branch that starts at zero, or equal experts behind a
router. `[layer] * n`, with a layer that was built earlier, looks deliberate and gets only a note.
Equal units also get only a note if they make up less than a tenth of their layer, or if they began
at zero together with other units that have since become different.

## Why it matters

The model has fewer parameters than it seems to have. Training never separates equal units, so a
layer of them behaves like a single unit.

## Broken

```python
model = nn.Sequential(*[nn.Linear(4, 4)] * 3)  # <-
model(torch.randn(16, 4)).square().mean().backward()
```

## Fixed

```python
model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(3)])
model(torch.randn(16, 4)).square().mean().backward()
```

## When it can be wrong

If you share a layer on purpose, build it on a line of its own. graphscope needs two updates to
detect equal units. It compares the weights of 16 inputs of each unit, for up to 16,384 units of a
layer.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator

from graphscope._analysis import chain, states
from graphscope._analysis.analysis import Analysis
from graphscope._analysis.chain import started_at_zero
from graphscope._analysis.naming import definition
from graphscope._facts import operations
from graphscope._facts.flow import Cut, LeafSet, Module, Op, union
from graphscope._facts.graph import OpGraph
from graphscope._facts.history import ParameterState
from graphscope._facts.models import LayerFacts, Repeat, SymmetryFacts
from graphscope._facts.places import Site
from graphscope._facts.training import Leaf
from graphscope._report.claims import Claim
from graphscope._report.finding import Kind, Severity
from graphscope._source import construction, files, lookup

KIND = Kind("tied-by-accident", rank=144)

_MANY = 0.1  # of a layer's units


def check(analysis: Analysis) -> Iterator[Claim]:
    for repeat in analysis.section(LayerFacts).repeats:
        member = repeat.member
        mask = member.bit if isinstance(member, Leaf) else analysis.leaves_in(member)
        if mask & analysis.reached:
            yield from _repeated(analysis, repeat, mask)
    yield from _equal_units(analysis)
    yield from _twins(analysis)
    for op, mask in _self_averages(analysis):
        yield Claim(
            KIND,
            Severity.WARNING,
            f"this moving average has {chain.who(analysis, mask)[0]} on both sides, so the "
            "target never lags behind",
            site=op.site,
            label="averages a weight with itself",
            fix="build the target network with copy.deepcopy",
            parameters=analysis.parameter_names(mask),
            marks=_marks(analysis, mask, "in both networks"),
        )


def _repeated(analysis: Analysis, repeat: Repeat, mask: LeafSet) -> Iterator[Claim]:
    holder, name, member, times = repeat
    built = {module: site for site, module in analysis.section(LayerFacts).built.items()}
    kind = "Parameter" if isinstance(member, Leaf) else member.class_name
    made = member.defined if isinstance(member, Leaf) else built.get(member)
    defined = built.get(holder) or _definition(holder)
    if name and (written := lookup.attribute_definition(holder.classes, name)):
        defined = Site(written[0])
    seen = made and construction.repetition_around(made.place)
    place = seen or (defined and construction.repetition_near(defined.place, kind))
    who = f"`{name}`" if name else analysis.names.module(holder)
    message = f"{who} holds one {kind} {times} times"
    claim = Claim(
        KIND,
        Severity.NOTE,
        message,
        site=made or defined,
        label="built once" if made else "defined here",
        fix="nothing, if they are meant to share their weights; else build a "
        "new one for each place",
        parameters=analysis.parameter_names(mask),
        marks=_marks(analysis, mask, f"used {times} times"),
    )
    if place:
        caller = next(site.caller for site in (made, defined) if site)
        claim.severity, claim.site = Severity.WARNING, Site(place, None, caller)
        claim.message += ": this repeats the same object instead of building new ones"
        claim.label, claim.inferred = "built once", not seen
        claim.fix = f"build each one: [{kind}(...) for _ in range(n)]"
    yield claim


def _definition(container: Module) -> Site | None:
    """The definition of the nearest module that has a name in the source."""
    named = (each for each in container.lineage() if not each.name.isdigit())
    return definition(next(named, container))[0]


def _equal_units(analysis: Analysis) -> Iterator[Claim]:
    symmetry = analysis.section(SymmetryFacts)
    groups: defaultdict[tuple[Site | None, bool], LeafSet] = defaultdict(int)
    overflowed = states.having(analysis, ParameterState.NON_FINITE)  # all infinities are equal
    for index, (units, copies, _) in symmetry.equal.items():
        leaf = analysis.facts.leaves.all[index]
        if copies and not leaf.bit & overflowed and _is_hidden(analysis, leaf):
            # If training has separated some units that began at zero, it can separate the rest.
            have_parted = leaf.bit & started_at_zero(analysis) and units - copies > 1
            groups[_origin(symmetry, leaf), copies >= _MANY * units and not have_parted] |= leaf.bit
    for (site, are_many), mask in groups.items():
        first = analysis.leaves(mask)[0]
        units, copies, steps = symmetry.equal[first.index]
        yield Claim(
            KIND,
            Severity.WARNING if are_many else Severity.NOTE,
            f"only {units - copies} of the {units} units of {_who(analysis, first)} "
            f"{'differ' if units - copies > 1 else 'is distinct'}: the others are copies, "
            f"and still get equal gradients after {steps} steps",
            site=site or definition(first.module or first)[0],
            label="made equal here" if site else "defined here, and initialised before the block",
            fix="initialise it at random, or add a little noise to the copies",
            parameters=analysis.parameter_names(mask),
            marks=_marks(analysis, mask, "equal units"),
        )


def _is_hidden(analysis: Analysis, leaf: Leaf) -> bool:
    """Whether the units feed another weight. Output units of unseen classes are equal anyway."""
    leaves = analysis.facts.leaves
    weights = {leaves.ops[each.index].id for each in leaves.all if len(each.shape) > 1}
    weights.discard(leaves.ops[leaf.index].id)
    for graph in analysis.graphs:
        layers = [op for op in graph.by_id.values() if weights.intersection(op.parents)]
        before = set(graph.ancestors(each for op in layers for each in graph.inputs(op)))
        uses = [op for op in graph.users(leaves.ops[leaf.index]) if op in graph.upstream]
        if uses and all(op in before and op.name != "embedding" for op in uses):
            return True
    return False


def _twins(analysis: Analysis) -> Iterator[Claim]:
    symmetry, leaves = analysis.section(SymmetryFacts), analysis.facts.leaves.all
    groups: defaultdict[Site | None, list[tuple[Leaf, Leaf]]] = defaultdict(list)
    for copy, original in ((leaves[a], leaves[b]) for a, b in symmetry.twins.items()):
        if copy.module and copy.name == "weight" and not symmetry.equal[copy.index].copies:
            groups[_origin(symmetry, copy)].append((copy, original))
    for site, pairs in groups.items():
        copy, original = pairs[0]
        mask = union(each.bit for each, _ in pairs)
        yield Claim(
            KIND,
            Severity.WARNING,
            f"{_who(analysis, copy)} is a copy of {_who(analysis, original)} and gets the same "
            "gradients, so the two stay equal",
            site=site or definition(copy.module or copy)[0],
            label="made equal here" if site else "defined here, and initialised before the block",
            fix="build or initialise each one separately",
            parameters=analysis.parameter_names(mask),
            marks=_marks(analysis, mask, "a copy"),
        )


def _origin(symmetry: SymmetryFacts, leaf: Leaf) -> Site | None:
    """The line that gave a weight its initial values."""
    return symmetry.initialised.get(leaf.index) or (leaf.defined and leaf.defined.plain)


def _who(analysis: Analysis, leaf: Leaf) -> str:
    return analysis.names.part(leaf.module if leaf.module and leaf.name == "weight" else leaf)


def _marks(
    analysis: Analysis, mask: LeafSet, text: str
) -> list[tuple[Op | Cut | Site | None, str]]:
    return [(analysis.facts.leaves.ops[leaf.index], text) for leaf in analysis.leaves(mask)]


# Moving averages of weights, and those among them that average a weight with itself.

_MIXES = operations.named("add lerp foreach_add foreach_lerp")
_SCALES = operations.SAME_NUMBERS | operations.named("mul foreach_mul")


def _self_averages(analysis: Analysis) -> Iterator[tuple[Op, LeafSet]]:
    """One operation for each line that averages a weight with itself, and those weights."""
    pairs: defaultdict[Site, dict[tuple[int, int], Op]] = defaultdict(dict)
    for graph in analysis.graphs:
        for op in graph.by_id.values():
            if op.name in _MIXES and op.site and not op.leaves and op not in graph.upstream:
                match [_weight(graph, each) for each in graph.inputs(op)]:
                    case [int(one), int(other)]:
                        pairs[op.site][one, other] = op
    for site, mixed in pairs.items():
        shared = [pair for pair in mixed if pair[0] == pair[1]]
        # `p - decay * p` looks the same, but never pairs two weights.
        if shared and (len(shared) < len(mixed) or _pairs_two_models(site)):
            yield mixed[shared[0]], union(1 << index for index, _ in shared)


def _weight(graph: OpGraph, op: Op) -> int | None:
    """The leaf of which this value is a multiple."""
    scaled = graph.ancestors([op], lambda each: each.leaf is None and each.name in _SCALES)
    sources = [
        each
        for each in scaled
        if each.shape and (each.leaf is not None or each.name not in _SCALES)
    ]
    return sources[0].leaf if len(sources) == 1 else None


def _pairs_two_models(site: Site) -> bool:
    """Whether the line is in a loop over `zip(a.parameters(), b.parameters())`."""
    found = files.find(site.place)
    loops = (n for n in found[0].ancestors(found[1]) if isinstance(n, ast.For)) if found else ()
    return any(ast.unparse(loop.iter).count("parameters()") == 2 for loop in loops)
