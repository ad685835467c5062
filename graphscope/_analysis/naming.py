"""The user's words for leaves, modules, values and cuts, and where they were defined."""

from __future__ import annotations

import linecache
import re
import sys
from collections import Counter

from graphscope._facts import operations
from graphscope._facts.flow import Cut, CutKind, LeafSet, Module, Op, bits
from graphscope._facts.places import Place, Site
from graphscope._facts.record import Facts
from graphscope._facts.training import Leaf, Optimizer
from graphscope._source import files, lookup

_CALLS = {
    "tensor": "torch.tensor(...)",
    "as_tensor": "torch.as_tensor(...)",
    "array": "np.asarray(...)",
    "float": "float(...)",
    "int": "int(...)",
    "data": ".data",
    "deepcopy": "copy.deepcopy(...)",
    "Parameter": "nn.Parameter(...)",
    "Variable": "Variable(...)",
    "state_dict": "state_dict()",
    "set_grad_enabled": "set_grad_enabled(False)",
    "CheckpointFunction": "checkpoint(...)",
    "grad": "autograd.grad(...)",
}
_COMPARISONS = operations.named("gt ge lt le eq ne")


def lineage(module: Module | None) -> list[Module]:
    """The module and then its ancestors, or nothing for a leaf or an operation that has none."""
    return list(module.lineage()) if module else []


def root_of(module: Module) -> Module:
    *_, root = module.lineage()
    return root


class Names:
    """What to call each leaf, module and value. No two leaves get the same name."""

    def __init__(self, facts: Facts, shown: LeafSet) -> None:
        self._facts = facts
        listed = [facts.leaves.all[index] for index in bits(shown)]
        roots = dict.fromkeys(root_of(leaf.module) for leaf in listed if leaf.module)
        # With one model, names are those of named_parameters(); with more, they need its variable.
        self._sole_root = next(iter(roots)) if len(roots) == 1 else None
        self._root_names = dict(
            zip(roots, numbered_apart([r.name or r.class_name for r in roots]), strict=True)
        )
        self._paths: dict[Module, str] = {}
        ordered = [*listed, *(leaf for leaf in facts.leaves.all if not leaf.bit & shown)]
        names = numbered_apart([self._plain_name(leaf) for leaf in ordered])
        self._leaves = {leaf.index: name for leaf, name in zip(ordered, names, strict=True)}

    @property
    def model_variable(self) -> str:
        """The variable of the only model, which the names of its parts leave out."""
        return self._sole_root.name if self._sole_root else ""

    def leaf(self, index: int) -> str:
        return self._leaves[index]

    def of(self, mask: LeafSet) -> tuple[str, ...]:
        return tuple(self._leaves[index] for index in bits(mask))

    def member(self, owner: Module | Leaf, attribute: str) -> str:
        """The name of a leaf, or of the buffer `attribute` of a module."""
        return (
            self.leaf(owner.index)
            if isinstance(owner, Leaf)
            else _joined(self.path(owner), attribute)
        )

    def qualified(self, leaf: Leaf) -> str:
        """The name with its model's variable in front, even if there is only one model."""
        root = root_of(leaf.module) if leaf.module else None
        prefix = f"{root.name}." if root and root is self._sole_root and root.name else ""
        return prefix + self._leaves[leaf.index]

    def path(self, module: Module | None) -> str:
        if module is None or module is self._sole_root:
            return ""
        if module not in self._paths:
            if module.parent is None:
                path = self._root_names.get(module) or module.name or module.class_name
            else:
                path = _joined(self.path(module.parent), module.name)
            self._paths[module] = path
        return self._paths[module]

    def module(self, module: Module) -> str:
        """A module's name for a message, such as `body.3` (Tanh)."""
        path = self.path(module) or module.name
        if path[:1].isdigit() and self._sole_root and self._sole_root.name:
            path = f"{self._sole_root.name}.{path}"
        return (
            f"`{path}` ({module.class_name})"
            if path and path != module.class_name
            else module.class_name
        )

    def part(self, owner: Module | Leaf) -> str:
        return self.module(owner) if isinstance(owner, Module) else f"`{self.leaf(owner.index)}`"

    def _plain_name(self, leaf: Leaf) -> str:
        if leaf.module:
            suffix = " (replaced)" if leaf.bit & self._facts.leaves.retired else ""
            return _joined(self.path(leaf.module), leaf.name) + suffix
        made = lookup.result_name(leaf.defined.place) if leaf.defined and not leaf.name else None
        return leaf.name or made or ("unnamed parameter" if leaf.is_parameter else "unnamed tensor")

    def value(self, op: Op | None, otherwise: str = "a tensor") -> str:
        if op and op.leaf is not None:
            return f"`{self.leaf(op.leaf)}`"
        name = lookup.result_name(op.site.place) if op and op.site else None
        if name:
            return f"one of `{name}`" if ", " in name and "[" not in name else f"`{name}`"
        if op and op.module and op.module.parent:
            return f"the output of {self.module(op.module)}"
        return otherwise

    def actor(self, op: Op | None) -> str:
        """What ran an operation: a layer of torch's, or else the operation itself."""
        if op is None:
            return "an operation"
        if op.module and not op.module.classes:
            return self.module(op.module)
        return f"`{op.name}`"


def optimizer_name(optimizer: Optimizer) -> str:
    return f"`{optimizer.name}`" if optimizer.name else f"the {optimizer.class_name} optimizer"


def cut_operation(cut: Cut) -> str:
    """The operation that the user called, where torch did the cutting on its behalf."""
    via = cut.site.via if cut.site else ""
    if "state_dict" in via:
        return "state_dict"
    if via.endswith("__deepcopy__"):
        return "deepcopy"
    if cut.kind is CutKind.NO_GRAD and cut.site:
        switch = files.line(*cut.site.place[:2])
        return "set_grad_enabled" if "set_grad_enabled" in switch else "no_grad"
    return cut.name


def cut_name(cut: Cut) -> str:
    """The cut as the user would have written it, such as `.item()`."""
    if (operation := cut_operation(cut)) != cut.name or operation == "CheckpointFunction":
        return _CALLS[operation]
    match cut.kind:
        case CutKind.NO_GRAD | CutKind.INFERENCE | CutKind.FROZEN:
            return cut.name
        case CutKind.FUNCTION:
            return f"{cut.name}.apply"
        case CutKind.BACKWARD_NONE:
            return f"{cut.name}.backward"
        case CutKind.SAMPLER:
            return f"torch.{cut.name}(...)"
        case CutKind.DISCRETE if cut.name in _COMPARISONS:
            return "comparison"
        case CutKind.DISCRETE if cut.name in operations.CONVERTS:
            return "integer cast"
    return _CALLS.get(cut.name, f".{cut.name}()")


def cut_phrase(cut: Cut) -> str:
    name = cut_name(cut)
    return {"comparison": "a comparison", "integer cast": "an integer cast"}.get(name, f"`{name}`")


def cut_site(cut: Cut) -> Site | None:
    """The line to change, which for some cuts only the source can tell."""
    if cut.site is None:
        return None
    found: Place | None = None
    if cut.kind is CutKind.BACKWARD_NONE:
        found = lookup.last_return(cut.site.place)
    elif cut.kind is CutKind.INFERENCE:
        own = (place for place in cut.callers if place.file == cut.site.place.file)
        found = lookup.enclosing_mode(own, "inference_mode")
    return Site(found, None, cut.site.caller) if found else cut.site


def definition(thing: Module | Leaf) -> tuple[Site | None, bool]:
    """Where a layer or a parameter was defined, and whether installed code did that."""
    parent = thing.parent if isinstance(thing, Module) else thing.module
    attribute = thing.name.partition("[")[0]
    written = lookup.attribute_definition(parent.classes, attribute) if parent else None
    if thing.defined:
        return thing.defined.plain, thing.defined.installed
    if written:
        return Site(written[0]), written[1]
    if parent:
        return definition(parent)
    place = lookup.variable_definition(thing.named_in, thing.name) if thing.named_in else None
    return (Site(place) if place else None), False


def _joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def numbered_apart(names: list[str]) -> list[str]:
    """The second `x` becomes `x#2`."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name}#{seen[name]}")
    return numbered


def assignment(name: str, seen_at: Place | None) -> Site | None:
    """The line that last assigned a variable, which in a notebook may be in an earlier cell."""
    if seen_at is None:
        return None
    found = lookup.variable_definition(seen_at, name)
    if found is None and (here := cell_number(seen_at.file)):
        numbered = ((cell_number(file), file) for file in list(linecache.cache))
        earlier = sorted((pair for pair in numbered if 0 < pair[0] <= here), reverse=True)
        places = (lookup.variable_definition(Place(file, sys.maxsize), name) for _, file in earlier)
        found = next(filter(None, places), None)
    return Site(found) if found else None


def cell_number(file: str) -> int:
    """The 3 of `In[3]`, or 0 for a file that is no numbered cell."""
    digits = re.search(r"\d+", files.cell_name(file) or "")
    return int(digits[0]) if digits else 0
