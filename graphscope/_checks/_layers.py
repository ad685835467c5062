"""Which layer to name for an operation that ran deep inside torch's own."""

from __future__ import annotations

from graphscope._facts.flow import Module, Op


def built_layer(op: Op) -> Module | None:
    """The outermost of torch's layers around it: a TransformerEncoder, and not its attention."""
    layer = None
    for module in op.module.lineage() if op.module else ():
        if module.classes or module.class_name == "Sequential":
            break
        if not module.is_collection:
            layer = module
    return layer
