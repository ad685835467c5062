"""Flat copies and master weights: an optimizer holds them in place of the model's parameters."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphscope._analysis.naming import root_of
from graphscope._facts.flow import LeafSet, bits, union
from graphscope._facts.record import Facts


class Copies(NamedTuple):
    """`stand_ins` take the updates that are meant for `originals`."""

    stand_ins: LeafSet
    originals: LeafSet


def copies(facts: Facts) -> Copies:
    held, flat = facts.grads.held, facts.leaves.flat
    parts = union(mask for index, mask in flat.items() if held >> index & 1)
    masters, models = _masters(facts)
    return Copies(union(1 << index for index in flat) | masters, parts | models)


def _masters(facts: Facts) -> Copies:
    """They are handed their gradients, and have room for all of a model that no optimizer holds."""
    grads, leaves = facts.grads, facts.leaves.all
    in_graph = facts.flow.used_in_forward | facts.paths.had_any_path
    masters = grads.held & grads.ever_assigned & ~in_graph
    if not masters:
        return Copies(0, 0)
    loose = facts.leaves.trainable & ~(grads.held | facts.leaves.retired)
    roots = {
        index: root_of(leaf.module)
        for index in bits(loose)
        if (leaf := leaves[index]).module and leaf.is_parameter and leaf.copy_of is None
    }
    learning = {root for index, root in roots.items() if facts.paths.got_gradient >> index & 1}
    models = union(1 << index for index, root in roots.items() if root in learning)

    def size(mask: LeafSet) -> int:
        return sum(math.prod(leaves[index].shape) for index in bits(mask))

    ranks = facts.ending.rank[1] if facts.ending.rank else 1
    return (
        Copies(masters, models)
        if models and size(masters) * ranks >= size(models)
        else Copies(0, 0)
    )
