"""The table of parameters, and the sentences on what could not be seen."""

from __future__ import annotations

from collections.abc import Iterator

from graphscope._analysis.analysis import Analysis
from graphscope._analysis.naming import cut_phrase, cut_site, root_of
from graphscope._analysis.starvation import Fate, cover
from graphscope._facts.flow import Cut, Module
from graphscope._facts.training import Leaf
from graphscope._report.claims import locate
from graphscope._report.rows import FROZEN, ParameterRow


def rows(analysis: Analysis) -> Iterator[ParameterRow]:
    facts = analysis.facts
    unreached = analysis.parameters & ~analysis.reached
    reasons: dict[int, str] = {}
    by_cuts = cover({cut: cut.in_loss for cut in facts.cuts.values()}, unreached)
    explanations = [
        *((each.idle, "not the tensor that the model uses") for each in analysis.mismatches),
        *((blame.mask, _behind(blame.cut)) for blame in (*analysis.blames, *by_cuts)),
        *((each.mask, _FATES[each.fate]) for each in analysis.unreachable),
    ]
    for mask, reason in reversed(explanations):
        reasons |= {leaf.index: reason for leaf in analysis.leaves(mask)}
    for leaf in analysis.leaves(analysis.parameters):
        name, shape = analysis.names.leaf(leaf.index), tuple(leaf.shape)
        if leaf.bit & analysis.reached:
            steps = leaf.steps if facts.steps else leaf.backwards
            yield ParameterRow(name, shape, max(steps, 1), leaf.norm, None)
        elif not leaf.bit & (facts.trainable | facts.trainable_now):
            yield ParameterRow(name, shape, 0, None, FROZEN)
        else:
            yield ParameterRow(
                name, shape, 0, None, reasons.get(leaf.index) or _other(analysis, leaf)
            )


_FATES = {
    Fate.NEVER_CALLED: "never called",
    Fate.DROPPED: "its result never reaches the loss",
    Fate.UNSEEN: "no path from the loss",
    Fate.IDLE: "idle: not called, though its siblings were",
}


def _behind(cut: Cut) -> str:
    site = cut_site(cut)
    return f"cut off by {cut_phrase(cut)}" + (f" at {locate(site.place)}" if site else "")


def _other(analysis: Analysis, leaf: Leaf) -> str:
    facts = analysis.facts
    if not facts.backwards:
        return "no backward ran"
    if facts.failed_backwards and not facts.full_backwards:
        return "the backward failed"
    if leaf.bit & facts.had_any_path & ~facts.had_path and not facts.full_backwards:
        return "not among the inputs that the backward asked about"
    used = leaf.bit & (facts.used | facts.used_in_forward)
    return _FATES[Fate.UNSEEN if used or facts.blind else Fate.NEVER_CALLED]


def gaps(analysis: Analysis) -> Iterator[str]:
    facts = analysis.facts
    if not facts.backwards and not facts.ledger.ever_assigned:
        advice = "Put loss.backward() inside it, with the forward pass."
        reason = "An exception ended it first." if facts.cut_short else advice
        yield f"No backward ran in the block, so no gradient was checked. {reason}"
    yield from facts.gaps
    compiled = _regions(analysis, [module for module in analysis.under if module.compiled])
    if facts.compiled and not compiled:
        lines = sorted({str(locate(site.place)) for site in facts.compiled})
        compiled = f"the code whose result is used at {', '.join(lines[:3])}"
    if compiled:
        yield (
            f"torch.compile ran {compiled}, where cuts and writes cannot "
            "be seen. To look inside, run it eagerly: set TORCH_COMPILE_DISABLE=1, or call "
            'torch.compiler.set_stance("force_eager").'
        )
    scripted = _regions(analysis, [module for module in analysis.under if module.scripted])
    if scripted:
        yield (
            f"TorchScript ran {scripted}, where cuts and writes cannot be seen. "
            "To look inside, run it eagerly: set PYTORCH_JIT=0."
        )
    if facts.transformed:
        yield (
            "Operations inside torch.func transforms (vmap, grad, jacrev) cannot be seen. "
            "To look inside, trace the function once without its transform."
        )
    if facts.unseen and not (compiled or scripted or facts.transformed):
        yield (
            "Part of the graph was built out of sight: by TorchScript (PYTORCH_JIT=0 runs it "
            "eagerly), compiled code (TORCH_COMPILE_DISABLE=1), a C++ extension, or a thread that "
            "was started before the block. Cuts and writes there cannot be seen."
        )


def _regions(analysis: Analysis, modules: list[Module]) -> str:
    ran = [m for m in modules if analysis.under[root_of(m)] & analysis.parameters]
    outermost = [m for m in ran if not any(up in ran for up in list(m.lineage())[1:])]
    listed = ", ".join(map(analysis.names.module, outermost[:4]))
    return listed + (f" and {len(outermost) - 4} more" if len(outermost) > 4 else "")
