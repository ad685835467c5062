"""Quoting a setting that differs, at the line where it was set."""

from __future__ import annotations

from graphscope._compare.lines import code_of
from graphscope._compare.pairing import StepPair
from graphscope._compare.result import Divergence, Evidence, labelled
from graphscope._compare.step import only_rearranges
from graphscope._compare.wording import Setting, inside, other_settings
from graphscope._report.first_steps import ModuleRecord
from graphscope._report.graph import Node
from graphscope._report.names import prefixes


def in_arguments(pair: StepPair, node: Node, twin: Node | None) -> Divergence | None:
    """Both runs apply this operation to equal inputs, and with other arguments."""
    if twin is None or twin.name != node.name or node in pair.matches or only_rearranges(node):
        return None
    for setting in other_settings(node.settings, twin.settings, with_defaults=True):
        # The shapes and the divisors of a part of a batch are other ones as a matter of course.
        if not (pair.is_rebatched and setting.is_positional and not setting.is_float):
            return blame(pair, node, twin, setting)
    return None


def blame(pair: StepPair, node: Node, twin: Node, setting: Setting) -> Divergence:
    """If its module has an attribute with the same two values, the setting was made there."""
    found = Divergence(
        f"the forward pass{inside(node)}",
        f"`{node.name}` has {setting}.",
        setting.fix,
        labelled(node.location, "used here"),
        twin.location,
        [labelled(line, "called from here") for line in pair.other.lines_of(node)[1:2]],
        node,
        evidence=Evidence.SETTING,
    )
    if modules := _modules(pair, node.module, twin.module):
        attributes = other_settings(modules[0].settings, modules[1].settings)
        own = next((each for each in attributes if each[1:] == setting[1:]), None)
        # One of torch's modules passes on what it was built with, also strings and tuples.
        if own or (_is_torchs(pair, node) and not setting.is_positional):
            name = pair.other.record_of(node).graph.modules.get(node.module, node.module)
            found.how = f"`{name}` has {own or setting}."
            found.fix = (own or setting).fix
            _move_to_module(pair, found, own or setting, node.module, twin.module)
    return found


def _is_torchs(pair: StepPair, node: Node) -> bool:
    """The operations of one of torch's own modules have the line of the module's call."""
    graph = pair.other.record_of(node).graph
    where = graph.calls[node.call].where if node.call is not None else None
    return where is not None and where == node.where


def add_attribute(pair: StepPair, found: Divergence, path: str) -> None:
    """For a module that runs an operation in one run only, as a dropout with a rate of 0 does."""
    # Modules that have no names are numbered, so the same path may mean another one in each run.
    ours = (node for node in pair.other.nodes if node.module == path and pair.other.is_weight(node))
    is_same = all(twin.module == path for node in ours for twin in pair.twins(node))
    if is_same and (modules := _modules(pair, path, path)):
        for setting in other_settings(modules[0].settings, modules[1].settings)[:1]:
            found.how += f" `{path}` has {setting}."
            found.fix = setting.fix
            found.evidence = Evidence.SETTING
            _move_to_module(pair, found, setting, path, path)


def _modules(pair: StepPair, path: str, twin: str) -> tuple[ModuleRecord, ModuleRecord] | None:
    ours = pair.other.run.modules.get(path) if pair.other.run else None
    theirs = pair.reference.run.modules.get(twin) if pair.reference.run else None
    return (ours, theirs) if ours and theirs else None


def _move_to_module(
    pair: StepPair, found: Divergence, setting: Setting, path: str, twin: str
) -> None:
    if setting.name == "training":
        found.fix = "call train() or eval() alike in both runs"
        return
    # A constructor that reads the same in both runs was given the value by one further out.
    outwards = (["", *prefixes(each), each][::-1] for each in (path, twin))
    for depth, paths in enumerate(zip(*outwards, strict=False)):
        modules = _modules(pair, *paths)
        ours, theirs = (each.built for each in modules) if modules else (None, None)
        is_changed = bool(ours and theirs and code_of(ours.source) != code_of(theirs.source))
        if ours and (is_changed or not depth):
            found.move_to(ours, "the value probably comes from here" if depth else "built here")
            found.counterpart = theirs or found.counterpart
        if is_changed:
            return
