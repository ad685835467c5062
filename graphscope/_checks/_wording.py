"""The wording that several checks share."""

from __future__ import annotations

from graphscope._analysis import chain
from graphscope._analysis.analysis import Analysis
from graphscope._analysis.keepers import Keeper
from graphscope._analysis.naming import cut_name, cut_operation, cut_phrase, cut_site, lineage
from graphscope._facts.flow import Cut, CutKind, LeafSet, Module, Op
from graphscope._facts.incidents import Overwrite
from graphscope._facts.non_finite import Outlier
from graphscope._facts.places import Site
from graphscope._report.claims import Claim
from graphscope._report.hints import FixHint, Mistake
from graphscope._report.names import shape_text
from graphscope._source import lookup

_OUTSIDE = "compute this with torch operations on the tensor itself"
# Advice, by the name of the operation that cuts the graph.
_ADVICE = {
    "item": "compute the loss from the tensor itself, and call .item() only for logging",
    "float": "compute the loss from the tensor itself, with functions from torch instead of math",
    "detach": "remove .detach() here; detach a separate copy for logging or caching",
    "data": "use the tensor itself, not its .data",
    "tensor": "use the tensor as it is, or torch.stack([...]) to combine several",
    "Parameter": (
        "keep the computed tensor as a plain attribute or variable; to share a parameter, assign "
        "that parameter itself"
    ),
    "Variable": "use the tensor as it is: Variable is not needed",
    "state_dict": "use named_parameters(); state_dict() holds detached tensors",
    "set_grad_enabled": "use `with torch.set_grad_enabled(...)`, which restores the mode",
    "CheckpointFunction": "pass use_reentrant=False to checkpoint",
}
_ADVICE_BY_KIND = {
    CutKind.BACKWARD_NONE: "return a gradient for each input that requires one, in forward's order",
    CutKind.EXPLICIT: _OUTSIDE,
    CutKind.FIRST_ORDER: "pass create_graph=True, so that the result can be differentiated",
    CutKind.NO_GRAD: (
        "compute this outside no_grad; if it is meant to stay fixed, freeze it instead"
    ),
    CutKind.INFERENCE: "compute this outside inference_mode",
    CutKind.SAMPLE: "use .rsample(), which keeps the path to the distribution's parameters",
    CutKind.SAMPLER: "draw the noise separately: mean + std * torch.randn_like(std)",
    CutKind.FUNCTION: "pass each tensor that needs a gradient to apply() as an argument",
    CutKind.DISCRETE: "train on the scores or probabilities; keep the hard decision for metrics",
    CutKind.FROZEN: "do not freeze the parameters that should train during the forward pass",
}
_MISTAKES: dict[CutKind, Mistake] = {
    CutKind.SAMPLE: Mistake.PLAIN_SAMPLE,
    CutKind.FIRST_ORDER: Mistake.FIRST_ORDER_GRADIENT,
    CutKind.FUNCTION: Mistake.FUNCTION_CALL,
}


def switch(cut: Cut) -> str | None:
    """The condition in the program that enables an explicit cut. Such a cut is often intended."""
    is_explicit = cut.kind is CutKind.EXPLICIT and cut.name in ("detach", "data")
    return lookup.switch_of(cut.site.place) if cut.site and is_explicit else None


def advice(cut: Cut) -> str:
    if condition := switch(cut):
        return (
            f"check {condition}, which enables this cut; if the cut is intended, freeze the layers "
            "before it, or leave them out of the optimizer"
        )
    if cut.escapes and cut.kind is CutKind.EXPLICIT and cut.name in ("detach", "data"):
        return f"keep this value inside torch: {_OUTSIDE}, without {cut_name(cut)}"
    return _ADVICE.get(cut_operation(cut)) or _ADVICE_BY_KIND[cut.kind]


def act(cut: Cut) -> str:
    """What the cut does, as a clause."""
    phrase = cut_phrase(cut)
    match cut.kind:
        case CutKind.BACKWARD_NONE:
            return f"{phrase} returns None for an input that needs a gradient"
        case CutKind.FIRST_ORDER:
            return "`autograd.grad` without `create_graph=True` returns a constant"
        case CutKind.NO_GRAD | CutKind.INFERENCE:
            return f"{phrase} keeps the computation off the graph"
        case CutKind.FUNCTION if cut.name == "CheckpointFunction":
            return "reentrant `checkpoint` passes no gradient to the layers inside it"
        case CutKind.FUNCTION:
            return f"{phrase} passes no gradient to what its forward uses"
        case CutKind.SAMPLER:
            return f"{phrase} has a derivative of zero"
        case CutKind.DISCRETE:
            return f"{phrase} has no derivative"
        case CutKind.FROZEN:
            return "the parameters were frozen during the forward pass"
    subject = lookup.subject_name(cut.site.place) if cut.site and not cut.site.torch_frame else None
    return f"{phrase} takes {f'`{subject}`' if subject else 'a value'} off the graph"


def missing_grad(analysis: Analysis, mask: LeafSet, since: int | None = None) -> str:
    """`` `encoder` gets no gradient``."""
    who, many = chain.who(analysis, mask)
    if since:
        return f"{who} {'have' if many else 'has'} got no gradient since step {since}"
    return f"{who} {'get' if many else 'gets'} no gradient"


def only_a_penalty(since: int | None = None) -> str:
    """The words that follow those of `missing_grad`, if a weight penalty still reaches them."""
    return (
        ", except that of a weight penalty"
        if since
        else " from the data, only that of a weight penalty"
    )


def label(cut: Cut) -> str:
    labels = {
        CutKind.NO_GRAD: "gradients are switched off here",
        CutKind.INFERENCE: "gradients are switched off here",
        CutKind.BACKWARD_NONE: "None is returned here",
        CutKind.FROZEN: "frozen here",
    }
    return labels.get(cut.kind, "the gradient stops here")


def effect(cut: Cut) -> list[tuple[Site | None, str]]:
    site = cut_site(cut)
    if cut.effect is None or site is None or cut.effect.place[:2] == site.place[:2]:
        return []
    text = "applied here" if cut.kind is CutKind.BACKWARD_NONE else "so this has no graph"
    return [(cut.effect, text)]


def rewrap_after(analysis: Analysis, cut: Cut, mask: LeafSet) -> Cut | None:
    """The new leaf that received the gradient instead of these leaves, because of this cut."""
    marks = [each for each in analysis.cuts if each.kind is CutKind.REWRAP]
    for op in analysis.ops.values():
        if op.leaf is not None and cut in op.detached_leaves and op.site:
            for mark in marks:
                if mark.site == op.site and mark.in_loss & mask:
                    return mark
    return None


def hint(cut: Cut, rewrap: Cut | None) -> FixHint | None:
    site = cut_site(cut)
    if site is None or site.caller:
        return None  # a library's line, or a wrapper's, has other callers too
    if switch(cut):
        return None
    if cut.kind is CutKind.EXPLICIT:
        new_leaf = rewrap.site.place if rewrap and rewrap.site else None
        return FixHint(Mistake.EXPLICIT_CUT, site.place, (new_leaf,))
    return FixHint(_MISTAKES[cut.kind], site.place) if cut.kind in _MISTAKES else None


def subject(analysis: Analysis, overwrite: Overwrite) -> str:
    """The user's name for the tensor."""
    if overwrite.leaf is not None:
        return f"`{analysis.names.leaf(overwrite.leaf)}`"
    write = overwrite.first_write
    name = lookup.subject_name(write.place) if write and not write.torch_frame else None
    return f"`{name}`" if name else f"a {shape_text(overwrite.shape)} tensor"


def built_layer(op: Op) -> Module | None:
    """The outermost enclosing layer from torch, such as a TransformerEncoder around attention."""
    layer = None
    for module in lineage(op.module):
        if module.classes or module.class_name == "Sequential":
            break
        if not module.is_collection:
            layer = module
    return layer


def carried_advice(analysis: Analysis, carried: Op, keeper: Keeper | None) -> str:
    """The advice for a graph that is carried into a later step, whichever error torch raises.

    Detaching a value that is computed only once would stop its layers from training.
    """
    name = f"`{keeper.holder.name}`" if keeper else "it"
    if not analysis.is_remade(carried):
        return (
            f"compute {name} again in each step, or detach it if the layers that computed it "
            "should not train through it"
        )
    if keeper and keeper.accumulates:
        return f"empty {name} after each backward, or detach what should stay in it"
    return f"detach {name} between two steps, or reset it if a step should not start from it"


def blame_outlier(analysis: Analysis, claim: Claim, outlier: Outlier) -> None:
    """Point a claim about a spike or a NaN at the input that left its usual range."""
    source, (low, high) = outlier.source, outlier.usual
    variable = source and analysis.facts.flow.variables.get(source.id)
    name = f"`{variable}`" if variable else analysis.names.value(source, "an input")
    element = f" at {list(outlier.index)}" if outlier.index else ""
    claim.message += (
        f". In step {outlier.step:,}, {name} held {outlier.worst:.4g}{element}. "
        f"Until then it had been between {low:.2g} and {high:.2g}"
    )
    claim.site = (source and source.site) or outlier.user.site
    claim.label = "this value is far outside its usual range"
    claim.onset, claim.inferred = outlier.step, False
    if outlier.user.site != claim.site:
        claim.spans.insert(0, (outlier.user.site, "used here"))
    if source is None or source.is_data:
        claim.fix = "find that element in the data, and clean or scale it"
